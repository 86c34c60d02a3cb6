import gc
import os
import threading
import time
import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from fastloader.loader import workers as tasks
from helpers import counting, take


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)


def held_on_a_device(loader, seq_len):
    """The most bytes alive on one device once the workers have nothing left to do, at several points within a task."""
    most = 0
    with iter(loader) as batches:
        for n_steps in 30, 1, 2:
            take(batches, n_steps)
            readings = []
            while len(readings) < 4 or len(set(readings[-4:])) > 1:
                time.sleep(0.02)
                ours = [a for a in jax.live_arrays() if a.shape[-1:] == (seq_len,)]
                readings.append(sum(a.nbytes // len(a.sharding.device_set) for a in ours))
            most = max(most, *readings)
            del ours
    return most


@pytest.mark.parametrize("workers", [None, 1, 12])
@pytest.mark.parametrize("batch_size, n_devices", [(2, 1), (64, 8), (200, 1)])
@pytest.mark.slow
def test_the_bytes_on_a_device_are_bounded(batch_size, n_devices, workers, many_cores, monkeypatch):
    monkeypatch.setattr(tasks, "_DEVICE_BYTES", bound := 1 << 20)
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")[:n_devices]), ("data",)), P("data"))
    loader = fl.Loader(fl.Windows(counting(9999), 509), batch_size, sharding=sharding, workers=workers)
    gc.collect()
    share = 8 * 509 * batch_size // n_devices
    assert 0 < held_on_a_device(loader, 509) <= max(bound, 3 * share)


@pytest.mark.parametrize("row_bytes, n_workers", [(1 << 10, 4), (4 << 20, 8), (9 << 20, 16)])
def test_larger_batches_get_more_workers_on_a_large_host(row_bytes, n_workers, many_cores):
    together, threads = threading.Barrier(n_workers, timeout=60), set()

    class Waiting(fl.Sampler):
        fields = {"x": fl.Field((row_bytes,), np.uint8)}  # noqa: RUF012

        def fill(self, row_numbers, out):
            threads.add(threading.get_ident())
            together.wait()

    assert len(list(fl.Loader(Waiting(), 1, output="numpy", stop_step=2 * n_workers))) == 2 * n_workers
    assert len(threads) == n_workers


@pytest.mark.parametrize(
    "n_bytes, read, batch_size, options, n_workers",
    [
        (1 << 20, "mmap", 32, {}, 1),
        (1 << 20, "mmap", 33, {}, 4),
        (1 << 20, "mmap", 33, {"compact": True}, 4),
        (1 << 42, "mmap", 32, {}, 4),
        (1 << 20, "pread", 32, {}, 4),
        (1 << 20, "mmap", 32, {"output": "numpy"}, 4),
        (1 << 20, "mmap", 32, {"transform": lambda batch, rows: batch}, 4),
        (1 << 20, "mmap", 32, {"workers": 3}, 3),
    ],
)
def test_tiny_jax_batches_get_one_worker(n_bytes, read, batch_size, options, n_workers, many_cores, tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(n_bytes)
    rows = fl.Windows(fl.open_corpus(tmp_path / "a.bin", read=read, check_tokens=False), 1024)
    assert fl.Loader(rows, batch_size, **options)._workers.threads == n_workers


def test_a_loader_keeps_no_buffers_once_its_iterator_is_closed():
    loader = fl.Loader(fl.Windows(counting(9999), 512), 64, output="numpy", stop_step=200)
    loader.batch_at(0)
    tracemalloc.start()
    try:
        with iter(loader) as batches:
            assert sum(1 for _ in batches) == 200
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
