"""Pre-trains with Flax NNX and Optax on a mesh: a mixture by tokens, a ramp, accumulation, Orbax and exact validation.

    python pretrain.py WEB CODE CHECKPOINTS STOP_STEP [STEP:DOCUMENT,DOCUMENT...]

WEB and CODE were prepared with `--tokenizer bytes`. Run it again with a later STOP_STEP, on any number of devices, and
it carries on. The last argument drops those documents of WEB from that step on. For several hosts, call
`jax.distributed.initialize()` first.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl

web, code, checkpoints, stop_step, *drops = sys.argv[1:]
VOCABULARY, WIDTH, SEQ_LEN = 257, 32, 64
RAMP, MICROBATCHES = {0: 16, 10: 32}, {0: 1, 10: 2}

mesh = Mesh(np.array(jax.devices()), ("data",))
by_rows, replicated = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

folders = {"web": web, "code": code}
sources = {name: fl.Packed(fl.open_corpus(f"{folder}/train"), SEQ_LEN) for name, folder in folders.items()}
weights = {0: {"web": 0.8, "code": 0.2}, fl.first_row(30, RAMP): {"web": 0.5, "code": 0.5}}
rows = fl.Mix(sources, weights, by="tokens")
for step, documents in (drop.split(":") for drop in drops):
    rows = fl.Exclude(rows, {"web": list(map(int, documents.split(",")))}, from_row=fl.first_row(int(step), RAMP))
train = fl.Loader(
    rows, RAMP, sharding=by_rows, stop_step=int(stop_step), microbatches=MICROBATCHES, balance=True, compact=True
)
train.check_hosts()
print(train.usage(int(stop_step)))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.place = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(SEQ_LEN, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.out = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, batch):
        x, ids = self.embed(batch["inputs"]) + self.place(batch["positions"]), batch["segment_ids"]
        mask = nnx.combine_masks(nnx.make_attention_mask(ids, ids, jnp.equal), nnx.make_causal_mask(ids))
        return self.out(x + self.attention(x, mask=mask))


graph, params = nnx.split(Model(nnx.Rngs(0)))
optimizer = optax.adamw(1e-2)


@jax.jit
def summed_loss(params, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(batch), batch["targets"])
    return jnp.sum(losses, where=batch["loss_mask"])


@jax.jit
def train_step(state, batch):
    def accumulate(totals, microbatch):
        return jax.tree.map(jnp.add, totals, jax.value_and_grad(summed_loss)(params, microbatch)), None

    (params, moments), batch = state, fl.expand(batch)
    totals, _ = jax.lax.scan(accumulate, (0.0, jax.tree.map(jnp.zeros_like, params)), batch)
    loss, gradients = jax.tree.map(lambda total: total / batch["loss_mask"].sum(), totals)
    updates, moments = optimizer.update(gradients, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


state, last_loss = jax.device_put((params, optimizer.init(params)), replicated), np.inf
with iter(train) as batches, ocp.CheckpointManager(Path(checkpoints).absolute()) as manager:
    if manager.latest_step() is not None:
        wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state), loader=ocp.args.JsonRestore())
        saved = manager.restore(manager.latest_step(), args=wanted)
        state = saved.state
        batches.set_state(saved.loader)
    for batch in batches:
        state, loss = train_step(state, batch)
        print(f"step {batches.step - 1} loss {loss:.4f}")
        if loss > 1.5 * last_loss:
            print(train.show(batches.step - 1), file=sys.stderr)
        last_loss = loss
    items = {"state": ocp.args.StandardSave(state), "loader": ocp.args.JsonSave(batches.get_state())}
    manager.save(batches.step, args=ocp.args.Composite(**items))

for name, folder in folders.items():
    corpus = fl.open_corpus(f"{folder}/val")
    val = fl.Loader(fl.Packed(corpus, SEQ_LEN), 32, sharding=by_rows, epochs=1)
    total, n_targets = sum(float(summed_loss(state[0], batch)) for batch in val), val.usage(len(val))[None].tokens
    bits = total / np.log(2) / corpus.n_bytes
    print(f"{name}: {total / n_targets:.4f} over {n_targets} targets, {bits:.3f} bits per byte")
