"""Training from a bucket: a loopback server that adds 50 ms to each request. Each run has a process of its own."""

import asyncio
import logging
import os
import shutil
import tempfile
import time

import numpy as np
import obstore.store

import fastloader as fl
from benchmarks import bucket_peers
from benchmarks.data import write_megatron_index
from benchmarks.harness import Table, Timing, at_least, at_most, in_new_process, interleave, memory, reset_peak_memory
from tests.support.object_server import ObjectServer, clean_environment

DELAY, BATCH_SIZE, SEQ_LEN, EOS_ID = 0.05, 64, 2048, 50256
ROUNDS, PEER_BATCHES, RESUME_STEP, LONG_DELAY = 3, 4000, 1000, 1


def link_shards(root, name, n, *files):
    """A folder in the bucket with `n` hard links to each file, so a large corpus takes no more disk or page cache."""
    shutil.rmtree(folder := root / "data" / name, ignore_errors=True)
    folder.mkdir(parents=True)
    for i in range(n):
        for file in files:
            os.link(file, folder / f"{i}{file.suffix}")
    return f"s3://data/{name}"


def bare_loop(options, size, in_flight, seconds=4):
    """Requests a second, for random ranges of one object."""
    store = obstore.store.S3Store("data", **options, client_options={"allow_http": True})
    meta, random, done = store.head("one/0.bin"), np.random.default_rng(0), []

    async def read(deadline):
        while time.perf_counter() < deadline:
            start = int(random.integers(meta["size"] - size))
            reply = await store.get_async(
                "one/0.bin", options={"range": (start, start + size), "if_match": meta["e_tag"]}
            )
            done.append(len(await reply.bytes_async()))

    async def read_for(seconds):
        started, done[:] = time.perf_counter(), []
        await asyncio.gather(*(read(started + seconds) for _ in range(in_flight)))
        return len(done) / (time.perf_counter() - started)

    async def main():
        await read_for(0.5)
        return await read_for(seconds)

    rate = asyncio.run(main())
    time.sleep(0.2)  # the process aborts if it exits while one of obstore's threads still wants the GIL
    return rate


def make_sampler(corpus, kind, by_block):
    shuffle = fl.BlockShuffle() if by_block else True
    if kind != "Mix":
        return getattr(fl, kind)(corpus, SEQ_LEN, shuffle=shuffle)
    first, rest = corpus.split(1 / 3)
    sources = dict(
        zip("abc", (make_sampler(part, "Packed", by_block) for part in (first, *rest.split(0.5))), strict=True)
    )
    return fl.Mix(sources, {"a": 4, "b": 2, "c": 1})


def load_kernels():
    """Peers' imports are not timed either."""
    logging.getLogger("fastloader").setLevel(logging.ERROR)
    corpus = fl.Corpus.from_arrays(np.zeros(1 << 16, np.uint16), doc_len=1 << 10)
    for kind in "Windows", "Packed", "Mix":
        for by_block in False, True:
            next(iter(fl.Loader(make_sampler(corpus, kind, by_block), 2, output="numpy", prefetch=0)))
    from fastloader_kernels.files import copy_ranges

    copy_ranges(*np.empty((3, 0), np.int64), np.empty(0, np.uint8))


def stream(url, options, kind, by_block, n_steps, settings):
    """Runs a loader to its end. Rates leave out the first batch, and `seconds` runs from `open_corpus`."""
    load_kernels()
    before, opened = reset_peak_memory(), time.perf_counter()
    corpus = fl.open_corpus(url, storage_options=options, dtype="uint16", eos_id=EOS_ID)
    state, first = settings.pop("state", None), settings.get("start_step", 0)
    settings = {"batch_size": BATCH_SIZE, "stop_step": None if state else first + n_steps, **settings}
    with iter(fl.Loader(make_sampler(corpus, kind, by_block), output="numpy", **settings)) as batches:
        if state:
            batches.set_state(state)
        next(batches)
        started, early = time.perf_counter(), batches.stats
        for _ in range(n_steps - 1):
            next(batches)
        ended, stats = time.perf_counter(), batches.stats
    return {
        "seconds": ended - opened,
        "requests a second": (stats.requests - early.requests) / (ended - started),
        "bytes a second": (stats.bytes_fetched - early.bytes_fetched) / (ended - started),
        "tokens a second": (stats.tokens - early.tokens) / (ended - started),
        "requests": stats.requests,
        "fetched for each used": stats.bytes_fetched / (2 * stats.tokens),
        "memory": memory("VmHWM") - before,
    }


def medians(runs):
    """Runs the functions in turn. Each returns a dict of figures."""
    results = interleave(runs, lambda function: function(), ROUNDS)
    return {name: {key: Timing(r[key] for r in own).median for key in own[0]} for name, own in results.items()}


def rates(server, url):
    def ours(*args):
        return lambda: in_new_process(stream, url, server.options, *args)

    def bare(size, in_flight):
        def run():
            rate = in_new_process(bare_loop, server.options, size, in_flight)
            return {"requests a second": rate, "bytes a second": rate * size}

        return run

    found = medians(
        {
            "bare obstore, 2 kB reads, 256 at once": bare(2048, 256),
            "Packed, global order, budget of 256 MB": ours("Packed", False, 150, {"read_ahead_bytes": 1 << 28}),
            "bare obstore, 2 MB reads, 64 at once": bare(2 << 20, 64),
            "Packed, BlockShuffle": ours("Packed", True, 24_000, {}),
            "Windows, BlockShuffle": ours("Windows", True, 24_000, {}),
        }
    )
    table = Table(
        "From a bucket, 64 x 2,048",
        ["", "requests a second", "MB a second", "M tokens a second", "bytes fetched for each used"],
    )
    for name, run in found.items():
        own = (
            [f"{run['tokens a second'] / 1e6:,.1f}", f"{run['fetched for each used']:.2f}"]
            if "memory" in run
            else ["", ""]
        )
        table.rows.append([name, f"{run['requests a second']:,.0f}", f"{run['bytes a second'] / 1e6:,.1f}", *own])
    yield table
    small, pieces, large, packed, windows = found.values()
    share = pieces["requests a second"] / small["requests a second"]
    yield at_least("From a bucket in global order, against the bare request rate", 0.7, share, "%")
    yield at_most(
        "From a bucket in global order, bytes fetched for each used", 1.3, pieces["fetched for each used"], "x"
    )
    for name, goal, run in ("Packed", 0.35, packed), ("Windows", 0.5, windows):
        share = run["bytes a second"] / large["bytes a second"]
        yield at_least(f"From a bucket, {name} with BlockShuffle, against the bare download", goal, share, "%")


def ranks(server, url):
    """Rows and requests do not depend on the delay or on the other ranks, so the ranks run one after another."""
    table = Table("Eight ranks together, 256 x 2,048", ["", "bytes fetched for each used", "requests a row"])
    cases = {
        "Packed, global order": ("Packed", False, 16),
        "Packed, BlockShuffle": ("Packed", True, 2048),
        "Mix of three Packed, BlockShuffle": ("Mix", True, 7 * 512),
    }
    server.configure(delay=0)
    worst = 0
    for name, (kind, by_block, n_steps) in cases.items():
        shares = [{"batch_size": 256, "rank": rank, "world_size": 8} for rank in range(8)]
        runs = [in_new_process(stream, url, server.options, kind, by_block, n_steps, share) for share in shares]
        worst = max(worst, ratio := np.mean([run["fetched for each used"] for run in runs]))
        table.rows.append([name, f"{ratio:.2f}", f"{sum(run['requests'] for run in runs) / (256 * n_steps):.3f}"])
    server.reset()
    yield table
    yield at_most("Eight ranks together, most bytes fetched for each used", 1.3, worst, "x")


def huge(data, server, root):
    """Sparse shards of zeros, with an index of real document lengths or with none."""
    table = Table(
        "Packed with BlockShuffle on 1,000 shards, at step 10^9",
        ["corpus", "from opening to the first batch", "peak memory over 10,000 steps"],
    )
    delays, excess = [], []
    for n_tokens, indexed in (10**10, True), (10**10, False), (10**11, True):
        lengths = np.resize(data.real.document_lengths, int(n_tokens / data.real.document_lengths.mean()))
        files = [data.sparse("shard.bin", int(lengths.sum())), data.folder / "shard.idx"]
        write_megatron_index(files[1], lengths)
        url, far = link_shards(root, "huge", 1000, *files[: 1 + indexed]), {"start_step": 10**9}
        first = Timing(
            in_new_process(stream, url, server.options, "Packed", True, 1, far)["seconds"] for _ in range(ROUNDS)
        )
        peak = in_new_process(stream, url, server.options, "Packed", True, 10_000, far)["memory"]
        name = f"{n_tokens // 10**9} T tokens, {'Megatron' if indexed else 'no'} index"
        table.rows.append([name, str(first), f"{peak:,.0f} MB"])
        delays += [first.median / DELAY] * (n_tokens == 10**10)
        excess.append(peak - (1 << 30) / 1e6)
        shutil.rmtree(root / "data" / "huge")
        for file in files:
            file.unlink()
    yield table
    yield at_most("10 T tokens in a bucket, from opening to the first batch", 60, max(delays), " request delays")
    yield at_most("10 T and 100 T tokens in a bucket, peak memory beyond the budget", 200, max(excess), " MB")


def saved_state(data, kind):
    local = make_sampler(data.corpus(), kind, True)
    return iter(fl.Loader(local, BATCH_SIZE, output="numpy", start_step=RESUME_STEP)).get_state()


def round_trips(data, server, url):
    """With a long delay, the time to resume counts the requests that wait for one another."""
    server.configure(delay=LONG_DELAY)
    found = {}
    for kind in "Windows", "Packed":
        with tempfile.TemporaryDirectory() as cache:
            arguments = url, server.options, kind, True, 1, {"state": saved_state(data, kind)}
            run = in_new_process(stream, *arguments, env=os.environ | {"FASTLOADER_CACHE_DIR": cache})
        found[kind] = int(run["seconds"] / LONG_DELAY)
    server.reset()
    title = "From opening a Megatron dataset in a bucket to the batch after a resume, with BlockShuffle"
    yield Table(title, ["sampler", "round trips in a row"], [[kind, str(n)] for kind, n in found.items()])
    yield at_most("From a bucket, round trips before the batch of windows after a resume", 3, found["Windows"], "")


def against_peers(data, server, root, url):
    peers, failed = bucket_peers.available(data.folder, data.path, root)
    state = saved_state(data, "Windows")

    def ours(n_steps, settings):
        return lambda: in_new_process(stream, url, server.options, "Windows", True, n_steps, settings)["seconds"]

    whole, resumed = {"fastloader": ours(PEER_BATCHES, {})}, {"fastloader": ours(1, {"state": state})}
    labels = {"fastloader": "fastloader, Windows with BlockShuffle"}
    for name, peer in peers.items():
        fastest = min(peer.settings, key=lambda setting: peer.throughput(server, setting, PEER_BATCHES // 4))
        soonest = min(peer.settings, key=lambda setting: peer.resume(server, setting, RESUME_STEP))
        whole[name] = lambda peer=peer, setting=fastest: peer.throughput(server, setting, PEER_BATCHES)
        resumed[name] = lambda peer=peer, setting=soonest: peer.resume(server, setting, RESUME_STEP)
        labels[name] = f"{name} {peer.version} ({fastest}{'' if soonest == fastest else f'; resuming with {soonest}'})"
    whole, resumed = (interleave(runs, lambda function: function(), 3) for runs in (whole, resumed))
    rows = [
        [label, f"{PEER_BATCHES * BATCH_SIZE * SEQ_LEN / whole[name].median / 1e6:,.0f}", str(resumed[name])]
        for name, label in labels.items()
    ]
    rows += [[name, f"would not run: {reason.splitlines()[-1]}", ""] for name, reason in failed.items()]
    header = ["loader", "M tokens a second, from opening", "from opening to the batch after a resume"]
    yield Table(f"{PEER_BATCHES:,} batches of windows from a bucket, with an empty cache", header, rows)
    for what, goal, timings in ("tokens a second", 2, whole), ("time to resume", 5, resumed):
        if peers:
            ratio = min(timings[name].median for name in peers) / timings["fastloader"].median
            yield at_least(f"From a bucket, {what}, against the best of Streaming, LitData and Zephon", goal, ratio)


def run(data):
    clean_environment(os.environ)
    data.warm()
    root, files = data.folder / "objects", [data.path, *filter(os.path.exists, [data.path.with_suffix(".idx")])]
    one, many = link_shards(root, "one", 1, *files), link_shards(root, "many", 16, *files)
    with ObjectServer(root, DELAY) as server:
        yield from rates(server, many)
        yield from ranks(server, many)
        yield from huge(data, server, root)
        yield from round_trips(data, server, f"{one}/0.bin")
        yield from against_peers(data, server, root, f"{one}/0.bin")
