"""The gather against memcpy, the share of a worker's time under the GIL, and a cold page cache."""

import itertools
import os
import resource
import threading
import time

import numpy as np

import fastloader as fl
from benchmarks.harness import ROUNDS, Table, Timing, at_least, at_most, interleave, once, ready
from fastloader_kernels import _compile, cores

BATCH_SIZE, SEQ_LEN = 256, 2048


def gather(data):
    data.warm()
    tokens = data.tokens()
    tokens[::2048].sum()  # maps every page
    starts = itertools.cycle(np.random.default_rng(0).integers(len(tokens) - SEQ_LEN, size=(4000, BATCH_SIZE)))
    out, source = np.zeros((2, BATCH_SIZE, SEQ_LEN), np.int32), np.ones((2, BATCH_SIZE, SEQ_LEN), np.int32)
    cores.gather_windows_into(tokens, next(starts), *out)
    return interleave(
        {
            "gather": lambda: cores.gather_windows_into(tokens, next(starts), *out),
            "memcpy": lambda: np.copyto(out, source),
        }
    )


def gil_share(data):
    """The processor time that workers spend outside kernels. Some of that releases the GIL too."""
    inside, call = [], _compile.Kernel.__call__

    def timed(*args):
        started = time.thread_time()
        result = call(*args)
        inside.append(time.thread_time() - started)
        return result

    def worked():
        workers = [thread for thread in threading.enumerate() if thread.name.startswith("grain")]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in workers)

    take, shares = ready(fl.Loader(fl.Windows(data.corpus(), SEQ_LEN), BATCH_SIZE)), Timing()
    _compile.Kernel.__call__ = timed
    for _ in range(ROUNDS + 1):
        before, inside[:] = worked(), []
        for _ in range(3000):
            take()
        time.sleep(0.05)
        shares.append(1 - sum(inside) / (worked() - before))
    _compile.Kernel.__call__ = call
    return Timing(shares[1:]).median


def cold(data, n_batches=4):
    """Seconds a batch, and bytes read for each byte used, with nothing prefetched."""
    n_tokens = len(data.tokens())

    def mapped(seed):
        view = np.lib.stride_tricks.sliding_window_view(data.tokens(), SEQ_LEN + 1)
        random = np.random.default_rng(seed)
        return lambda: view[random.integers(n_tokens - SEQ_LEN, size=BATCH_SIZE)].astype(np.int32)

    def ours(read):
        def make(seed):
            sampler = fl.RandomWindows(fl.open_corpus(data.path, dtype="uint16", read=read), SEQ_LEN, seed=seed)
            return iter(fl.Loader(sampler, BATCH_SIZE, output="numpy", prefetch=0)).__next__

        make(0)()
        return make

    contenders = {"default memory map": mapped, "fastloader": ours("mmap"), 'fastloader, read="pread"': ours("pread")}
    seconds, read = {name: Timing() for name in contenders}, {name: Timing() for name in contenders}
    for seed, (name, make) in itertools.product(range(ROUNDS), contenders.items()):
        take = make(seed)
        with data.path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        seconds[name].append(sum(once(take) for _ in range(n_batches)) / n_batches)
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
        read[name].append(512 * blocks / (n_batches * BATCH_SIZE * (SEQ_LEN + 1) * 2))
        del take  # pages that are mapped cannot be evicted
    return seconds, read


def run(data):
    seconds, read = cold(data)
    rows = [[name, str(seconds[name]), f"{read[name].median:.1f}"] for name in seconds]
    yield Table("A cold page cache, 256 x 2,048", ["reader", "time a batch", "bytes read for each used"], rows)
    yield at_least(
        "Cold cache, against a default map", 5, seconds["default memory map"].median / seconds["fastloader"].median
    )
    yield at_most("Cold cache, bytes read for each used", 3, read["fastloader"].median, "x")
    timings = gather(data)
    yield Table("The gather kernel on one thread, 256 x 2,048", ["", "time"], [[n, str(t)] for n, t in timings.items()])
    share = timings["memcpy"].median / timings["gather"].median
    yield at_least("Gather, against a memcpy of its output", 0.5, share, "%")
    yield at_most("A worker's time outside kernels, so under the GIL, at 256 x 2,048", 0.1, gil_share(data), "%")
