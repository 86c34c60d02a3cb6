"""Filtered views: what they ask of a bucket under `BlockShuffle`, and the time to count their copies."""

import os
import time
import weakref
from unittest import mock

import numpy as np

import fastloader as fl
from benchmarks.buckets import BATCH_SIZE, DELAY, EOS_ID, SEQ_LEN, link_shards, load_kernels
from benchmarks.harness import Table, at_most, in_new_process, interleave, memory, once, reset_peak_memory
from fastloader.io.remote.requests import Request
from tests.support.object_server import ObjectServer, clean_environment

BLOCKS, N_GROUPS, BUDGET = fl.BlockShuffle(width=64), 3, 256 << 20
N_DOCUMENTS, N_VIEWS, ROUNDS = 10_000_000, 10, 3


def read_filtered(url, options, share):
    """Reads whole groups of blocks. `held` follows the life of every array that a request keeps."""
    load_kernels()
    corpus = fl.open_corpus(url, storage_options=options, dtype="uint16", eos_id=EOS_ID)
    sampler = fl.Packed(
        corpus.select(np.random.default_rng(0).random(corpus.n_documents) < share), SEQ_LEN, shuffle=BLOCKS
    )
    n_blocks, changes, keep = N_GROUPS * sampler.blocks.group_size, [], Request.keep

    def counting(request, reply):
        keep(request, reply)
        changes.append(request.data.nbytes)
        weakref.finalize(request.data, changes.append, -request.data.nbytes)

    n_steps = n_blocks * BLOCKS.block_tokens // (BATCH_SIZE * SEQ_LEN) - 1
    loader = fl.Loader(sampler, BATCH_SIZE, output="numpy", stop_step=n_steps, read_ahead_bytes=BUDGET)
    before, started = reset_peak_memory(), time.perf_counter()
    with mock.patch.object(Request, "keep", counting), iter(loader) as batches:
        for _ in batches:
            pass
        stats, seconds = batches.stats, time.perf_counter() - started
    return {
        "requests": stats.requests / n_blocks,
        "fetched": stats.bytes_fetched / (2 * stats.tokens),
        "held": int(np.cumsum(changes).max()) / 1e6,
        "memory": memory("VmHWM") - before,
        "rate": stats.tokens / seconds / 1e6,
    }


def from_a_bucket(data):
    clean_environment(os.environ)
    url = link_shards(root := data.folder / "filters", "shards", 8, data.path, data.path.with_suffix(".idx"))
    data.warm()
    with ObjectServer(root, DELAY) as server:
        shares = {"all": 1, "a half": 0.5, "a tenth": 0.1}
        found = {name: in_new_process(read_filtered, url, server.options, share) for name, share in shares.items()}
    yield Table(
        f"Packed over a filter, from a bucket: BlockShuffle of width {BLOCKS.width}, {N_GROUPS} groups, and "
        f"a budget of {BUDGET / 1e6:.0f} MB",
        [
            "documents kept",
            "requests a block",
            "bytes fetched for each used",
            "peak held",
            "peak memory",
            "tokens a second",
        ],
        [
            [name, *"{requests:.1f}|{fetched:.2f}|{held:.0f} MB|{memory:.0f} MB|{rate:.0f} M".format(**own).split("|")]
            for name, own in found.items()
        ],
    )
    for name in "a half", "a tenth":
        yield at_most(f"Requests a block under `BlockShuffle`, with {name} kept", 8, found[name]["requests"], "")
        yield at_most(f"Bytes held with {name} kept, of the budget", 1, found[name]["held"] * 1e6 / BUDGET, "%")


def copies(data):
    """The first call of `repeats` also summarizes each view, so it is timed on its own."""
    random, length = np.random.default_rng(0), 256
    paths = [data.sparse(f"filters-{i}.bin", N_DOCUMENTS * length) for i in range(N_VIEWS)]
    files = [fl.open_corpus(path, dtype="uint16", doc_len=length, check_tokens=False) for path in paths]

    def mix_of(corpora):
        sources = {str(i): fl.Packed(corpus, SEQ_LEN, shuffle=BLOCKS) for i, corpus in enumerate(corpora)}
        return fl.Mix(sources, dict.fromkeys(sources, 1))

    def calls(mix):
        loader = fl.Loader(mix, BATCH_SIZE, output="numpy")
        return {
            "repeats": lambda: loader.repeats(100_000),
            "exclude": lambda: fl.Exclude(mix, {"0": range(0, 1000, 100)}, everywhere=True),
        }

    calls(mix_of([files[0].select([1, 1, 3])]))["repeats"]()  # loads the kernel
    cases = {
        "random halves of one file": lambda: (files[0].select(random.random(N_DOCUMENTS) < 0.5) for _ in files),
        "files that share nothing": lambda: files,
    }
    rows, firsts = [], {}
    for name, make in cases.items():
        own = calls(mix_of(make()))
        firsts[name] = once(own["repeats"])
        timings = interleave(own, once, ROUNDS)
        rows.append([name, f"{firsts[name]:.3g} s", *map(str, timings.values())])
    for path in paths:
        path.unlink()
    yield Table(
        f"Copies among {N_VIEWS} sources, of files with {N_DOCUMENTS:,} documents",
        ["sources", "first `repeats`", "later `repeats`", "`Exclude(everywhere=True)` of 10 documents"],
        rows,
    )
    yield at_most("`repeats` on 10 M documents in 10 overlapping views", 5, firsts["random halves of one file"], " s")
    yield at_most("`repeats` on 10 such files that share nothing", 10, firsts["files that share nothing"] * 1e3, " ms")


def run(data):
    yield from from_a_bucket(data)
    yield from copies(data)
