"""Mixtures, streams and ranks, at 256 x 2,048."""

import os
import shutil

import fastloader as fl
from benchmarks.harness import (
    Table,
    Timing,
    at_least,
    at_most,
    in_new_process,
    interleave,
    memory,
    once,
    ready,
    reset_peak_memory,
)

BATCH_SIZE, SEQ_LEN = 256, 2048


def mix(samplers):
    sources = {f"s{i}": sampler for i, sampler in enumerate(samplers)}
    return fl.Mix(sources, {name: 1 + i % 5 for i, name in enumerate(sources)})


def parts(corpus, n):
    """`n` views that cover the corpus, so that a mixture reads as much memory as one source does."""
    if n == 1:
        return [corpus]
    left, right = corpus.split(n // 2 / n)
    return parts(left, n // 2) + parts(right, n - n // 2)


def huge_mixture(folder):
    loader, before = fl.Loader, reset_peak_memory()
    paths = [f"{folder}/{i}.bin" for i in range(1000)]
    seconds = once(
        lambda: ready(loader(mix(fl.Windows(fl.open_corpus(path), SEQ_LEN) for path in paths), BATCH_SIZE))()
    )
    return seconds, memory("VmHWM") - before


def run(data):
    corpus, samplers = data.corpus(), {}
    for kind in fl.Windows, fl.Packed:
        samplers[kind.__name__] = kind(corpus, SEQ_LEN)
        for n in 8, 1000:
            samplers[f"Mix of {n:,} {kind.__name__}"] = mix(kind(part, SEQ_LEN) for part in parts(corpus, n))
    samplers["Streams"] = fl.Streams(corpus, SEQ_LEN, BATCH_SIZE)
    contenders = {name: ready(fl.Loader(sampler, BATCH_SIZE)) for name, sampler in samplers.items()}
    for name, options in ("whole batch", {}), ("one rank of 64", {"rank": 5, "world_size": 64}):
        loader = fl.Loader(samplers["Mix of 8 Packed"], BATCH_SIZE, output="numpy", **options)
        contenders[f"Mix of 8 Packed to NumPy, {name}"] = iter(loader).__next__
    for take in contenders.values():
        take()
    timings = interleave(contenders)
    yield Table(
        "Mixtures, streams and ranks, 256 x 2,048",
        ["sampler", "time a batch"],
        [[n, str(t)] for n, t in timings.items()],
    )
    seconds = {name: timing.median for name, timing in timings.items()}
    for kind in "Windows", "Packed":
        for n, goal in (8, 0.8), (1000, 0.25):
            name = f"Mix of {n:,} {kind}"
            yield at_least(f"{name}, against one source", goal, seconds[kind] / seconds[name], "%")
    yield at_least("Streams, against Windows", 0.7, seconds["Windows"] / seconds["Streams"], "%")
    *_, whole, share = seconds.values()
    yield at_most("One rank of 64, against the whole batch's time", 0.1, share / whole, "%")

    (data.folder / "sparse").mkdir(exist_ok=True)
    for i in range(1000):
        data.sparse(f"sparse/{i}.bin", 10**9)
    cache = data.folder / "sparse" / "cache"
    runs = [
        in_new_process(huge_mixture, cache.parent, env={**os.environ, "FASTLOADER_CACHE_DIR": str(cache)})
        for _ in range(3)
    ]
    assert not cache.exists(), "an index was written"
    shutil.rmtree(cache.parent)
    seconds, peak = (Timing(values).median for values in zip(*runs, strict=True))
    yield at_most("1,000 sources over 10^12 tokens, first batch", 5, seconds, " s")
    yield at_most("1,000 sources over 10^12 tokens, memory beyond the imports", 200, peak, " MB")
