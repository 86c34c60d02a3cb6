"""The time to the first batch, and memory over a long run. Each is measured in a fresh process."""

import os
import tempfile

import fastloader as fl
from benchmarks.harness import ROUNDS, Table, Timing, at_most, in_new_process, memory, once, ready


def first_batch(path, kind, step):
    loader, sampler = fl.Loader, getattr(fl, kind)  # imports JAX and Grain
    return once(lambda: ready(loader(sampler(fl.open_corpus(path, dtype="uint16"), 2048), 64, start_step=step))())


def growth(path, read):
    take = ready(fl.Loader(fl.RandomWindows(fl.open_corpus(path, dtype="uint16", read=read), 1024), 12))
    readings = []
    for steps in 5_000, 100_000:
        for _ in range(steps):
            take()
        readings.append((memory("RssAnon"), memory("VmRSS")))
    return [after - before for before, after in zip(*readings, strict=True)]


def run(data):
    data.warm()
    assert data.real.n_documents  # prepares it
    cases = {
        "Windows, the corpus, step 0": (data.path, "Windows", 0),
        "Windows, 10^12 tokens, step 10^12": (data.sparse("huge.bin", 10**12), "Windows", 10**12),
        "Packed, the real text, step 0": (data.folder / "real", "Packed", 0),
    }
    warm, cold = {name: Timing() for name in cases}, {name: Timing() for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as empty:
                env = {**os.environ, "NUMBA_CACHE_DIR": empty}
                cold[name].append(in_new_process(first_batch, *case, env=env))
                warm[name].append(in_new_process(first_batch, *case, env=env))
    (data.folder / "huge.bin").unlink()
    rows = [[name, str(warm[name]), str(cold[name])] for name in cases]
    yield Table("From the imports to the first batch", ["", "warm compile cache", "compiling"], rows)
    for label, goal, timings in ("warm", 1, warm), ("cold", 2.5, cold):
        slowest = max(timing.median for name, timing in timings.items() if "Windows" in name)
        yield at_most(f"First batch of windows, {label} compile cache", goal, slowest, " s")
    *_, packed = cases
    yield at_most("First packed batch, cold over warm compile cache", 5, cold[packed].median / warm[packed].median, "x")
    yield at_most(
        "Growth of anonymous memory over 100,000 steps", 10, in_new_process(growth, data.path, "mmap")[0], " MB"
    )
    yield at_most(
        'Growth of resident memory, with read="pread"', 10, in_new_process(growth, data.path, "pread")[1], " MB"
    )
