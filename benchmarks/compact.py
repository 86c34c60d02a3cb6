"""Compact batches against plain ones and against peers, until their arrays are ready in JAX."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import fastloader as fl
from benchmarks import peers
from benchmarks.harness import Table, Target, Timing, at_least, at_most, interleave, per_call, ready, tuned
from benchmarks.windows import check_same_work

BATCH_SIZE, SEQ_LEN = SHAPE = 256, 2048
COPIES = 50  # for each thread and call, so that starting the threads does not count
BARE, NARROW, PYTORCH = "a bare copy of the same bytes", "tuned NumPy, sending 16 bits", "PyTorch DataLoader"


def bare_copy(data):
    """On every core: one memcpy a batch, from a random place in the corpus to a buffer that stays in the cache."""
    tokens, size = data.tokens(), BATCH_SIZE * (SEQ_LEN + 1)
    starts = itertools.cycle(np.random.default_rng(0).integers(len(tokens) - size, size=9973).tolist())
    pool, buffers = ThreadPoolExecutor(peers.CORES), np.zeros((peers.CORES, size), tokens.dtype)

    def copy(out):
        for start in itertools.islice(starts, COPIES):
            np.copyto(out, tokens[start : start + size])

    return lambda: list(pool.map(copy, buffers))


def bytes_a_token(loader):
    return sum(array.nbytes for array in jax.tree.leaves(loader.batch_at(0))) / (BATCH_SIZE * SEQ_LEN)


def run(data):
    corpus = data.corpus()
    loaders = {
        f"{kind.__name__}, {form}": fl.Loader(kind(corpus, SEQ_LEN), BATCH_SIZE, compact=form == "compact")
        for kind in (fl.Windows, fl.Packed)
        for form in ("plain", "compact")
    }
    for kind in "Windows", "Packed":
        expanded, plain = fl.expand(loaders[f"{kind}, compact"].batch_at(1)), loaders[f"{kind}, plain"].batch_at(1)
        assert jax.tree.all(jax.tree.map(np.array_equal, expanded, plain))

    contenders = {name: ready(loader) for name, loader in loaders.items()}
    expand = jax.jit(fl.expand)
    for kind in "Windows", "Packed":
        contenders[f"{kind}, compact and then expanded"] = ready(map(expand, loaders[f"{kind}, compact"]))
    for name in PYTORCH, "DataLoader, tuned collate_fn":
        make, counts = peers.available(data)[name]
        contenders[name] = tuned(lambda n: ready(make(data, *SHAPE, n)), counts)[1]  # noqa: B023
    narrow = contenders[NARROW] = ready(map(jax.device_put, peers.random_windows(data, *SHAPE)))
    check_same_work(NARROW, lambda: peers.place(np.asarray(narrow())), data, SHAPE)
    contenders[BARE] = bare_copy(data)
    timings = interleave(contenders, per_call, 15)
    timings[BARE] = Timing(seconds / (COPIES * peers.CORES) for seconds in timings[BARE])

    sent = {name: bytes_a_token(loader) for name, loader in loaders.items()}
    sent |= {name: sent[name.partition(" and")[0]] for name in timings if "expanded" in name}
    sent |= dict.fromkeys((NARROW, BARE), sent["Windows, compact"])
    rows = [[name, str(timing), f"{sent.get(name, sent['Windows, plain']):.2f}"] for name, timing in timings.items()]
    yield Table("Compact batches, 256 x 2,048", ["loader", "time a batch", "bytes a token"], rows)

    def speed(ours, other):
        return timings[other].median / timings[ours].median

    yield at_least("Compact windows, against PyTorch's DataLoader", 20, speed("Windows, compact", PYTORCH))
    yield at_least("Compact windows, against tuned NumPy that sends 16 bits", 2.5, speed("Windows, compact", NARROW))
    yield Target("Compact windows, against a bare copy", "none", f"{speed('Windows, compact', BARE):.0%}", True)
    yield at_least("Compact packed rows, against plain ones", 2, speed("Packed, compact", "Packed, plain"))
    yield at_most("Compact windows, sent for each token", 2.1, sent["Windows, compact"], " bytes")
    yield at_most("Compact packed rows, sent for each token", 5, sent["Packed, compact"], " bytes")
