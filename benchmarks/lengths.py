"""`Loader(lengths=)`: how full its steps are, what that saves a small model, and what listing the steps costs.

The examples are the Alpaca and DPO samples in LLaMA-Factory's source package, in SmolLM2's template and tokens.
"""

import functools
import subprocess
import sys
import tarfile
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np

import fastloader as fl
from benchmarks.conversations import MODEL
from benchmarks.harness import Table, at_most, duration, interleave, once

PACKAGE, VERSION = "llamafactory", "0.9.5"
SHORTEST, BATCH_SIZE, COPIES = 64, 8, 100
TRAINED, TRAINING_BATCH, CLASSES, WIDTH, HEADS = 128, 2, 256, 64, 2
MANY = 10_000_000


def real(data, name, **options):
    if not (out := data.folder / "lengths" / name).joinpath("manifest.json").exists():
        if not (archive := out.parent / f"{PACKAGE}-{VERSION}.tar.gz").exists():
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", PACKAGE]
            subprocess.run([*pip, "--dest", out.parent, f"{PACKAGE}=={VERSION}"], check=True)
        with tarfile.open(archive) as files:
            text = files.extractfile(f"{PACKAGE}-{VERSION}/data/{name}.json").read()
        out.with_suffix(".json").write_bytes(text)
        fl.prepare(out.with_suffix(".json"), out, tokenizer=MODEL, chat=True, val=0, test=0, **options)
    return fl.open_corpus(out)


def doubling(corpus):
    """From `SHORTEST` to the first length that holds every document."""
    longest = int(corpus.document_lengths.max()) - 1
    return [SHORTEST << i for i in range(((longest - 1) // SHORTEST).bit_length() + 1)]


def fill(sampler, lengths):
    """The share of an epoch's slots that hold a token. Zero rows count as empty."""
    loader = fl.Loader(sampler, BATCH_SIZE, lengths=lengths, epochs=1, output="numpy")
    counts = np.array([(np.count_nonzero(batch["inputs"] > 0), batch["inputs"].size) for batch in loader]).sum(0)
    return f"{counts[0] / counts[1]:.0%}"


def with_lengths_of(sizes):
    return fl.Corpus.from_arrays(np.ones(sizes.sum(), np.uint8), np.append(0, np.cumsum(sizes)))


def fills(cases):
    header = ["rows", "examples", "lengths", "without `lengths`", "with", f"with, each example {COPIES} times"]
    table = Table(f"Slots that are not padding, keeping every example, at batch_size={BATCH_SIZE}", header)
    for name, (kind, corpus) in cases.items():
        lengths, sizes = doubling(corpus), corpus.document_lengths
        one, many = (kind(with_lengths_of(np.tile(sizes, n)), lengths[-1]) for n in (1, COPIES))
        cells = fill(one, None), fill(one, lengths), fill(many, lengths)
        table.rows.append([name, f"{one.rows_per_epoch:,}", f"{lengths[0]} to {lengths[-1]:,}", *cells])
    return table


@jax.jit
def gradient(weights, batch):
    """Of one transformer layer's summed loss. Padding is on the right, so causal attention needs no other mask."""

    def loss(weights):
        x = weights["embed"][batch["inputs"] % CLASSES]
        q, k, v = jnp.split((x @ weights["qkv"]).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += jax.nn.gelu(x @ weights["up"]) @ weights["down"]
        scores = jnp.take_along_axis(
            jax.nn.log_softmax(x @ weights["embed"].T), batch["targets"][..., None] % CLASSES, -1
        )
        return -jnp.sum(scores[..., 0], where=batch["loss_mask"])

    return jax.value_and_grad(loss)(weights)


def training(corpus):
    """The weights are not updated, so that both epochs must have the same loss."""
    shapes = {
        "embed": (CLASSES, WIDTH),
        "qkv": (WIDTH, 3 * WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
    }
    weights = {name: 0.1 * jax.random.normal(jax.random.key(len(name)), shape) for name, shape in shapes.items()}
    lengths = doubling(corpus := corpus.select(range(TRAINED)))
    rows = fl.Padded(corpus, lengths[-1])
    options = {"without `lengths`": None, f"lengths {lengths[0]} to {lengths[-1]:,}": lengths}
    loaders = {name: fl.Loader(rows, TRAINING_BATCH, lengths=own, epochs=1) for name, own in options.items()}
    losses, compiling = [], {}

    def epoch(loader):
        losses.append(sum(float(gradient(weights, batch)[0]) for batch in loader))

    epochs = {name: functools.partial(epoch, loader) for name, loader in loaders.items()}
    for name, loader in loaders.items():  # the second reuses the longest length from the first
        batches = {batch["inputs"].shape: batch for batch in loader}.values()
        seconds = sum(once(gradient.lower(weights, batch).compile) for batch in batches)
        compiling[name] = seconds + sum(compiling.values())
    timings = interleave(epochs, once, 3)
    assert np.allclose(losses, losses[0], rtol=1e-4)
    return Table(
        f"One transformer layer of width {WIDTH}, an epoch of {TRAINED} Alpaca examples, batch_size={TRAINING_BATCH}",
        ["loader", "steps", "compiling, once", "an epoch"],
        [[name, len(loader), duration(compiling[name]), str(timings[name])] for name, loader in loaders.items()],
    )


def listing(data, corpus):
    """From a sampler to a step's row numbers. The tokens are a sparse file, and are never read."""
    lengths, sizes = doubling(corpus), np.random.default_rng(0).choice(corpus.document_lengths, MANY)
    tokens = np.memmap(path := data.sparse("lengths.bin", int(sizes.sum())), np.uint16, "r")
    path.unlink()
    rows = fl.Padded(fl.Corpus.from_arrays(tokens, np.append(0, np.cumsum(sizes))), lengths[-1])

    def first():
        (loader := fl.Loader(rows, BATCH_SIZE, lengths=lengths, output="numpy")).row_numbers(1)
        return loader

    tracemalloc.start()
    loader = first()
    peak = tracemalloc.get_traced_memory()[1] / MANY
    tracemalloc.stop()
    steps = iter(range(loader.steps_per_epoch, 1 << 60, loader.steps_per_epoch))
    cases = {"a new loader and its first epoch": first, "each later epoch": lambda: loader.row_numbers(next(steps))}
    timings = interleave(cases, once, 5)
    yield Table("Listing the steps of 10 M examples", ["what", "time"], [[n, str(t)] for n, t in timings.items()])
    yield at_most("An epoch's steps for 10 M examples, time", 2, timings[next(iter(cases))].median, " s")
    yield at_most("An epoch's steps for 10 M examples, peak memory for each", 16, peak, " bytes")


def run(data):
    examples, pairs = real(data, "alpaca_en_demo"), real(data, "dpo_en_demo", preferences=True)
    yield fills({"`Padded`, Alpaca": (fl.Padded, examples), "`Preferences`, DPO": (fl.Preferences, pairs)})
    yield training(examples)
    yield from listing(data, examples)
