"""Placing batches on devices: checks every placed field, and then times both routes beside Grain and `jax.device_put`.

It runs on all local accelerators or, if there are none, on eight CPU devices. It needs no network and no other package.
"""

import contextlib
import functools
import itertools
import os
from unittest import mock

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from benchmarks.harness import Table, at_least, interleave, ready
from benchmarks.packing import cut_into_pieces, grain_batches
from fastloader.loader.memory import Pool

BATCH_SIZE, SEQ_LEN, MICROBATCHES = 64, 1024, 4
N_DOCUMENTS, GRAIN_DOCUMENTS = 100_000, 5_000
CHECKED_STEPS, KEPT_EVERY = 400, 23
OURS, PUBLIC, PLAIN = "fastloader", "fastloader, public route", "NumPy output and one jax.device_put"
TO_DEVICE, GRAIN = "NumPy output and fl.to_device", "Grain's packer and one jax.device_put"


def random_corpus(data):
    """About 100 million random 16-bit ids in a mapped file. Document lengths are log-normal, with a median of 600."""
    random, folder = np.random.default_rng(0), data.folder / "random"
    if not (folder / "manifest.json").exists():
        lengths = random.lognormal(np.log(600), 1, N_DOCUMENTS).astype(int) + 2
        fl.write_corpus(folder, (random.integers(50257, size=n, dtype=np.uint16) for n in lengths))
    corpus = fl.open_corpus(folder)
    corpus.tokens(0, corpus.n_tokens)  # into the page cache
    return corpus


def cases(devices):
    """Each kind of step by name, with its sharding and the loader's other options."""

    def sharding(n_rows, n_chunks=1):
        mesh = Mesh(np.array(devices[: n_rows * n_chunks]).reshape(n_rows, n_chunks), ("data", "sequence"))
        return NamedSharding(mesh, P("data", "sequence") if n_chunks > 1 else P("data"))

    most = 1 << min(len(devices), BATCH_SIZE // MICROBATCHES).bit_length() - 1
    for n in sorted({1, most}):
        on = f"{n} device{'s' * (n > 1)}"
        yield f"plain, {on}", sharding(n), {}
        yield f"compact, {on}", sharding(n), {"compact": True}
        yield f"micro-batches, {on}", sharding(n), {"microbatches": MICROBATCHES}
    if most > 1:
        yield f"split sequence, {most // 2} x 2 devices", sharding(most // 2, 2), {}


def on_route(route, make, *args, **options):
    with mock.patch.dict(os.environ, FASTLOADER_PLACEMENT=route):
        return make(*args, **options)


@contextlib.contextmanager
def noting_buffers(addresses):
    def take(pool, n_rows, take=Pool.take):
        arrays = take(pool, n_rows)
        addresses.append((pool, next(iter(arrays.values())).ctypes.data))
        return arrays

    with mock.patch.object(Pool, "take", take):
        yield


def check(sampler, sharding, options, route, n_steps=CHECKED_STEPS):
    """Compares each device's part of each field with the host's. Returns the arrays compared and the buffers reused.

    A batch is handed to a jitted copy and dropped at once, as in training, so its buffer is reused while transfers and
    later steps are still running. Some are kept until the end instead, and must not have changed by then.
    """
    copy, addresses, n_compared = jax.jit(lambda batch: jax.tree.map(jax.numpy.copy, fl.expand(batch))), [], 0
    host = fl.Loader(sampler, BATCH_SIZE, output="numpy", microbatches=options.get("microbatches"))
    loader = on_route(route, fl.Loader, sampler, BATCH_SIZE, sharding=sharding, prefetch=8, **options)
    kept = {}
    with iter(loader) as batches:
        for first in range(0, n_steps, 100):
            found = {}
            with noting_buffers(addresses):
                for step in range(first, min(first + 100, n_steps)):
                    if step % KEPT_EVERY:
                        found[step] = copy(next(batches))
                    else:
                        kept[step] = next(batches)
            if first + 100 >= n_steps:
                found |= {step: fl.expand(batch) for step, batch in kept.items()}
            for step, batch in found.items():
                for name, expected in host.batch_at(step).items():
                    for shard in batch[name].addressable_shards:
                        if shard.data.dtype != expected.dtype or not np.array_equal(shard.data, expected[shard.index]):
                            raise AssertionError(f"{name} of step {step} is wrong on {shard.device}, {route} route.")
                    n_compared += 1
    n_reused = len(addresses) - len(set(addresses))
    assert n_reused, "no buffer was reused, so this checked too little"
    return n_compared, n_reused


def contenders(sampler, pieces, sharding, options):
    """Each gives the same fields with the same sharding. The peers have no compact form, so they send plain fields."""
    ours = functools.partial(fl.Loader, sampler, BATCH_SIZE, sharding=sharding, **options)
    count = options.get("microbatches")
    host = fl.Loader(sampler, BATCH_SIZE, output="numpy", microbatches=count)
    target = sharding.update(spec=P(None, *sharding.spec)) if count else sharding

    def place(batch):
        return jax.device_put({n: a.reshape(count, -1, SEQ_LEN) for n, a in batch.items()} if count else batch, target)

    found = {
        OURS: on_route("direct", ours),
        PUBLIC: on_route("public", ours),
        PLAIN: (jax.device_put(batch, target) for batch in host),
        GRAIN: map(place, grain_batches(grain.experimental.FirstFitPackIterDataset, pieces, 64, BATCH_SIZE, SEQ_LEN)),
    }
    if not options:
        found[TO_DEVICE] = on_route("direct", fl.to_device, host, sharding)
    takes = {name: ready(batches) for name, batches in found.items()}
    for name, take in takes.items():
        batch = fl.expand(take())
        assert len(batch) == 5, name
        assert all(
            a.size == BATCH_SIZE * SEQ_LEN and a.sharding.is_equivalent_to(target, a.ndim) for a in batch.values()
        )
    return takes


def run(data):
    jax.config.update("jax_num_cpu_devices", 8)
    devices, corpus = jax.local_devices(), random_corpus(data)
    sampler, where = fl.Packed(corpus, SEQ_LEN), f"{len(devices)} x {devices[0].device_kind}"
    checked = Table(f"Placed fields that equal the host's, on {where}", ["step", "route", "fields", "buffers reused"])
    for (name, sharding, options), route in itertools.product(cases(devices), ("direct", "public")):
        checked.rows.append([name, route, *check(sampler, sharding, options, route)])
    yield checked

    pieces = cut_into_pieces(map(corpus.document, range(GRAIN_DOCUMENTS)), SEQ_LEN)
    columns = OURS, PUBLIC, TO_DEVICE, PLAIN, GRAIN
    table = Table(f"Packed, {BATCH_SIZE} x {SEQ_LEN:,}: time until a batch is ready, on {where}", ["step", *columns])
    for name, sharding, options in cases(devices):
        timings = interleave(contenders(sampler, pieces, sharding, options))
        table.rows.append([name, *(str(timings.get(column, "")) for column in columns)])
        goal = 4 if options.get("compact") and len(sharding.device_set) >= 8 else 1.5
        for route, column, least in ("Direct", OURS, goal), ("Public", PUBLIC, 0.9):
            ratio = timings[PLAIN].median / timings[column].median
            yield at_least(f"{route} route against one jax.device_put: {name}", least, ratio)
    yield table
