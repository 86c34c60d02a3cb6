"""A real jitted training step with the share of time spent waiting, and the time to resume."""

import functools
import itertools

import jax
import jax.numpy as jnp

import fastloader as fl
from benchmarks import peers
from benchmarks.harness import Table, interleave, once, ready, training_table, tuned

BATCH_SIZE, SEQ_LEN, WIDTH, CLASSES = 12, 1024, 32, 256
RESUME_STEP = 100_000


@functools.partial(jax.jit, donate_argnums=0)
def train_step(weights, batch):
    """A bigram perceptron. It is tiny so that its step is about as long, on a CPU, as a small model's on a GPU."""
    batch = fl.expand(batch)

    def loss(weights):
        logits = jnp.tanh(weights["embed"][batch["inputs"] % CLASSES]) @ weights["out"]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["targets"][..., None] % CLASSES, -1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda w, g: w - g, weights, gradients), value


def training(data):
    first = fl.Loader(fl.Windows(data.corpus(), SEQ_LEN), BATCH_SIZE)
    contenders = {
        "no loading: one batch again and again": ready(itertools.repeat(first.batch_at(0))),
        "fastloader": ready(first),
        "fastloader, compact": ready(fl.Loader(first.sampler, BATCH_SIZE, compact=True)),
    }
    for name, (make, counts) in peers.available(data).items():
        contenders[name] = tuned(lambda n: ready(make(data, BATCH_SIZE, SEQ_LEN, n)), counts)[1]  # noqa: B023
    weights = {"embed": jax.random.normal(jax.random.key(0), (CLASSES, WIDTH)), "out": jnp.zeros((WIDTH, CLASSES))}
    return training_table("A jitted training step, 12 x 1,024", contenders, train_step, weights, 24)


def resuming(data, batch_size=4):
    """From a new loader over open data, and a saved state, to the next batch. The batch is small enough
    for the step to lie in the first epoch, where every peer can resume."""

    def advanced(loader):
        batches = iter(loader)
        for _ in range(RESUME_STEP):
            next(batches)
        return batches

    def grain_style(make, state):
        def resume():
            batches = iter(make())
            batches.set_state(state)
            return next(batches)

        return resume

    def torch_style(make):
        batches = advanced(loader := make())
        state, expected = loader.state_dict(), next(batches)

        def resume():
            (loader := make()).load_state_dict(state)
            assert next(iter(loader)).equal(expected)

        return resume

    def ours(**options):
        return fl.Loader(fl.Windows(corpus, SEQ_LEN), batch_size, output="numpy", **options)

    corpus, found = data.corpus(), peers.available(data)
    contenders = {
        "fastloader": grain_style(ours, iter(ours(start_step=RESUME_STEP)).get_state()),
        "Grain": grain_style(lambda: peers.grain_dataset(data, batch_size, SEQ_LEN, 0), {"next_index": RESUME_STEP}),
        "PyTorch DataLoader, by skipping": lambda: next(
            advanced(peers.torch_loader(peers.Windows(data.tokens(), SEQ_LEN), batch_size, 0))
        ),
    }
    if "StatefulDataLoader" in found:
        contenders["StatefulDataLoader"] = torch_style(lambda: peers.stateful_loader(data, batch_size, SEQ_LEN, 0))
    if "Megatron GPTDataset" in found:
        rows = range(RESUME_STEP * batch_size, (RESUME_STEP + 1) * batch_size)
        contenders["Megatron GPTDataset, index cached"] = lambda: list(
            map(peers.megatron_dataset(data, SEQ_LEN).__getitem__, rows)
        )
    if "LitData TokensLoader" in found:
        contenders["LitData TokensLoader"] = torch_style(lambda: peers.litdata_loader(data, batch_size, SEQ_LEN, 0))
    timings = interleave(contenders, once, 5)
    return Table(
        "Resuming at step 100,000, 4 x 1,024",
        ["loader", "time to the next batch"],
        [[n, str(t)] for n, t in timings.items()],
    )


def run(data):
    yield training(data)
    if len(data.tokens()) > (RESUME_STEP + 1) * 4 * (SEQ_LEN + 1):
        yield resuming(data)
