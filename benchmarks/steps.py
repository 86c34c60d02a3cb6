"""A whole training step on all local devices, from plain, compact and balanced batches, and from Grain's packer.

The model's attention skips the blocks that no segment spans, so a device's time depends on its rows. On CPU there is a
device for each core.
"""

import functools
import itertools
import os

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from benchmarks.harness import ready, training_table
from benchmarks.packing import cut_into_pieces, grain_batches

SEQ_LEN, BLOCK, WIDTH, CLASSES = 4096, 256, 16, 64
ROWS, MICROBATCHES = 1, 4  # on each device
GRAIN_DOCUMENTS = 20_000


def attention(x, ids):
    """Causal, within segments, for one row. `x` lies within ±1, so the softmax needs no running maximum."""
    blocks = x.reshape(-1, BLOCK, WIDTH), ids.reshape(-1, BLOCK), jnp.arange(SEQ_LEN).reshape(-1, BLOCK)

    @jax.checkpoint
    def for_queries(block):
        queries, own_ids, own_slots = block

        def add(totals, other):
            keys, ids, slots = other

            def attend():
                allowed = (own_ids[:, None] == ids) & (own_slots[:, None] >= slots)
                weights = jnp.where(allowed, jnp.exp(queries @ keys.T / WIDTH**0.5), 0)
                return totals[0] + weights @ keys, totals[1] + weights.sum(1, keepdims=True)

            needed = (slots[0] <= own_slots[0]) & ((ids[-1] == own_ids[0]) | (slots[0] == own_slots[0]))
            return lax.cond(needed, jax.checkpoint(attend), lambda: totals), None

        return jnp.divide(*lax.scan(add, (0 * queries, 0 * queries[:, :1]), blocks)[0])

    return lax.map(for_queries, blocks).reshape(x.shape)


def summed_loss(weights, rows):
    def of_row(row):
        x = jnp.tanh(weights["embed"][row["inputs"] % CLASSES] + weights["place"][row["positions"] % CLASSES])
        scores = jax.nn.log_softmax((x + attention(x, row["segment_ids"])) @ weights["out"])
        return -jnp.take_along_axis(scores, row["targets"][:, None] % CLASSES, -1)[:, 0] @ row["loss_mask"]

    return lax.map(of_row, rows).sum()


def make_step(mesh):
    """Devices add up their gradients after each micro-batch, as they must when the weights are sharded."""

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    def of_microbatch(weights, rows):
        return lax.psum((*jax.value_and_grad(summed_loss)(weights, rows), rows["loss_mask"].sum()), "data")

    @functools.partial(jax.jit, donate_argnums=0)
    def step(weights, batch):
        totals = lax.map(lambda microbatch: of_microbatch(weights, fl.expand(microbatch)), batch)
        loss, gradients, n_targets = jax.tree.map(lambda each: each.sum(0), totals)
        return jax.tree.map(lambda w, g: w - g / n_targets, weights, gradients), loss / n_targets

    return step


def from_grain(corpus, batch_size, sharding):
    """It packs and places on a thread of its own, from pieces that are ready cut and in memory."""
    pieces = cut_into_pieces(map(corpus.document, range(min(GRAIN_DOCUMENTS, corpus.n_documents))), SEQ_LEN)

    def place(batch):
        return jax.device_put({name: a.reshape(MICROBATCHES, -1, SEQ_LEN) for name, a in batch.items()}, sharding)

    packed = grain_batches(grain.experimental.FirstFitPackIterDataset, pieces, 64, batch_size, SEQ_LEN)
    return grain.experimental.ThreadPrefetchIterDataset(packed.map(place), prefetch_buffer_size=4)


def run(data):
    jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
    devices, corpus = jax.local_devices(), data.corpus()
    mesh, batch_size = Mesh(np.array(devices), ("data",)), len(devices) * ROWS * MICROBATCHES
    ours = functools.partial(
        fl.Loader,
        fl.Packed(corpus, SEQ_LEN),
        batch_size,
        sharding=NamedSharding(mesh, P("data")),
        microbatches=MICROBATCHES,
    )
    batches = {
        "plain": ours(),
        "compact": ours(compact=True),
        "balanced": ours(balance=True),
        "compact and balanced": ours(compact=True, balance=True),
        "Grain FirstFitPackIterDataset": iter(from_grain(corpus, batch_size, NamedSharding(mesh, P(None, "data")))),
    }
    shapes = {"embed": (CLASSES, WIDTH), "place": (CLASSES, WIDTH), "out": (WIDTH, CLASSES)}
    keys = map(jax.random.key, itertools.count())
    weights = jax.device_put({n: jax.random.normal(next(keys), s) for n, s in shapes.items()}, NamedSharding(mesh, P()))
    title = (
        f"A step with segmented attention, {MICROBATCHES} micro-batches of {batch_size // MICROBATCHES} x {SEQ_LEN:,}, "
        f"on {len(devices)} x {devices[0].device_kind}"
    )
    yield training_table(title, {name: ready(own) for name, own in batches.items()}, make_step(mesh), weights, 12)
    batches["Grain FirstFitPackIterDataset"].close()
