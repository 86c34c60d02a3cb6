"""Changing a run: the time that `usage` and `remaining` take, and what an exclusion costs."""

import os
import shutil
import tempfile

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, in_new_process, interleave, memory, once, reset_peak_memory
from benchmarks.packing import BATCH_SIZE, SEQ_LEN, sparse_corpus


def _halfway(corpus):
    loader = fl.Loader(fl.Packed(corpus, SEQ_LEN), BATCH_SIZE, output="numpy")
    return loader, loader.steps_per_epoch // 2


def remaining_memory(folder):
    """The peak of added memory in bytes, for each piece of the epoch."""
    corpus = fl.open_corpus(folder)
    _halfway(corpus.select(range(1000)))[0].remaining(1)  # loads the kernels
    (loader, step), n_pieces = _halfway(corpus), int((-(-(corpus.document_lengths - 1) // SEQ_LEN)).sum())
    before = reset_peak_memory()
    fl.Windows(loader.remaining(step), SEQ_LEN, segments=True).rows([0])
    return 1e6 * (memory("VmHWM") - before) / n_pieces


def _remaining(data):
    table, ratios = Table("remaining, halfway through an epoch", ["documents", "planning", "remaining"]), []
    for n_documents in 1_000_000, 10_000_000:
        folder = sparse_corpus(data, "remaining", np.resize(data.real.document_lengths, n_documents))
        corpus = fl.open_corpus(folder)
        loader, step = _halfway(corpus)

        def plan(corpus=corpus):
            with tempfile.TemporaryDirectory(dir=data.folder) as os.environ["FASTLOADER_CACHE_DIR"]:
                return once(lambda: fl.Packed(corpus, SEQ_LEN))

        def rest(loader=loader, step=step):
            return once(lambda: loader.remaining(step))

        cache = os.environ["FASTLOADER_CACHE_DIR"]
        timings = interleave({"plan": plan, "rest": rest}, lambda measure: measure(), rounds=5)
        os.environ["FASTLOADER_CACHE_DIR"] = cache
        table.rows.append([f"{n_documents:,}", *map(str, timings.values())])
        ratios.append(timings["rest"].median / timings["plan"].median)
        each = in_new_process(remaining_memory, folder)
        shutil.rmtree(folder)
    yield table
    yield at_most("remaining, against planning the same corpus", 10, max(ratios), "x")
    yield at_most("remaining, peak memory for each piece", 64, each, " bytes")


def _excluding(data):
    random, tokens = np.random.default_rng(0), data.tokens()
    data.warm()
    table = Table("Packed 64 x 2,048: time a batch", ["documents", "all", "a million excluded"])
    ends = np.cumsum(random.geometric(1 / 128, len(tokens) // 128))
    short = fl.Corpus.from_arrays(tokens, np.concatenate([[0], ends[ends < len(tokens)], [len(tokens)]]))
    for name, corpus in ("real lengths", fl.concatenate([data.corpus()] * 40)), ("128 tokens on average", short):
        rows = fl.Packed(corpus, SEQ_LEN)
        samplers = rows, fl.Exclude(rows, random.choice(corpus.n_documents, 1_000_000, replace=False))
        timings = interleave(
            {i: iter(fl.Loader(s, BATCH_SIZE, output="numpy")).__next__ for i, s in enumerate(samplers)}
        )
        table.rows.append([f"{corpus.n_documents:,}, {name}", *map(str, timings.values())])
        yield at_least(
            f"With a million documents excluded, against none: {name}", 0.9, timings[0].median / timings[1].median, "%"
        )
    yield table


def run(data):
    sources = {f"s{i}": fl.Packed(data.real.select(range(9 * i, 9 * i + 9)), SEQ_LEN) for i in range(1000)}
    loader = fl.Loader(
        fl.Mix(sources, {name: i + 1 for i, name in enumerate(sources)}, by="tokens"), 512, output="numpy"
    )
    seconds = interleave({"usage": lambda: str(loader.usage(10**9))}, once)["usage"].median
    yield at_most("usage at step 10^9 over 1,000 sources", 1000, 1e3 * seconds, " ms")
    yield from _excluding(data)
    yield from _remaining(data)
