"""How `prepare` scales: the caller's share of the work, Dask workers, disk, memory, and opening many shards."""

import contextlib
import dataclasses
import os
import shutil
import threading
import time
from pathlib import Path

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, duration, in_new_process, interleave, memory, once
from fastloader.prepare.processes import ProcessPool, usable_cores
from fastloader.tokenizers.engine import use_one_thread


def _processor_seconds(process):
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _disk_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


def on_processes(source, out, sharded):
    """The caller's share of the processor time, and a worker's peak memory in MB."""
    with ProcessPool(usable_cores()) as pool:
        started = time.process_time()
        fl.prepare(source, out, executor=pool, workers=usable_cores(), sharded=sharded, progress=lambda *_: None)
        caller, workers = time.process_time() - started, list(pool._processes)
        return caller / (caller + sum(map(_processor_seconds, workers))), max(memory("VmHWM", w) for w in workers)


def _one_core(core):
    """Otherwise the tokenizer's own threads would give one worker all the cores."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [core])
    use_one_thread()


def on_dask(source, out, small):
    """The times with one worker and with two."""
    from distributed import Client, LocalCluster

    addresses = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    addresses["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster, Client(cluster) as client:
        workers = list(client.nthreads())
        for worker, core in zip(workers, sorted(os.sched_getaffinity(0)), strict=False):
            client.run(_one_core, core, workers=[worker])

        def measure(chosen, source=source):
            executor = client.get_executor(pure=False, workers=chosen)
            seconds = once(lambda: fl.prepare(source, out, executor=executor, sharded=True))
            shutil.rmtree(out)
            return seconds

        for worker in workers:  # loads the tokenizer
            measure([worker], small)
        return interleave({"one": workers[:1], "two": workers}, measure, rounds=5)


def _peak_disk(source, out, sharded):
    """Over the final size."""
    peaks, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            peaks.append(_disk_bytes(out))

    (watcher := threading.Thread(target=watch)).start()
    in_new_process(on_processes, source, out, sharded)
    done.set()
    watcher.join()
    return max(peaks) / _disk_bytes(out)


def _opening(data):
    """The requests and seconds that opening 10,000 shards takes. The manifest lists one real shard that often."""
    from benchmarks.buckets import DELAY, ObjectServer

    shutil.rmtree(root := data.folder / "many-shards", ignore_errors=True)
    one = fl.prepare(iter(["a b"]), root / "bucket", tokenizer="bytes", sharded=True, val=0, test=0)
    train = dataclasses.replace(one.splits["train"], n_documents=10_000, n_tokens=40_000, n_bytes=30_000)
    many = dataclasses.replace(one, splits={"train": train}, shards=one.shards * 10_000)
    (root / "bucket" / "manifest.json").write_text(many.to_json())
    with ObjectServer(root, DELAY) as server:
        seconds = once(lambda: fl.open_corpus("s3://bucket/train", storage_options=server.options))
        return server.counts()["requests"], seconds


def run(data):
    out, inputs, rows = data.folder / "prepared", data.large_inputs, {}
    source = inputs["one JSON Lines file"]
    shutil.rmtree(ten := data.folder / "ten-times", ignore_errors=True)
    ten.mkdir()
    with (archive := data.folder / "ten-times.jsonl.zst").open("wb") as file:
        for copy in range(10):
            (ten / f"{copy}.jsonl").hardlink_to(source)
            file.writelines(path.read_bytes() for path in sorted(inputs["8 zstd files"].iterdir()))
    cases = {(kind, True): path for kind, path in inputs.items() if kind != "8 JSON Lines files"}
    cases |= {("one JSON Lines file", False): source, ("ten times the JSON Lines", True): ten}
    for (kind, sharded), path in (cases | {("ten times, in one zstd file", True): archive}).items():
        shutil.rmtree(out, ignore_errors=True)
        rows[kind, sharded] = in_new_process(on_processes, path, out, sharded)
    archive.unlink()
    yield Table(
        "The caller's share of the processor time in prepare, and a worker process's peak memory",
        ["input", "output", "caller", "memory"],
        [
            [kind, "sharded" if s else "plain", f"{share:.1%}", f"{mb:.0f} MB"]
            for (kind, s), (share, mb) in rows.items()
        ],
    )
    yield at_most("prepare, the caller's share of processor time", 0.02, max(r[0] for r in rows.values()), "%")
    yield at_most("prepare, a worker's peak memory", 500, max(r[1] for r in rows.values()), " MB")

    shutil.rmtree(out)
    yield at_most("prepare, sharded, peak disk over the final size", 1.1, _peak_disk(source, out, True), "x")
    shutil.rmtree(out)
    one, two = (sorted(times)[len(times) // 2] for times in in_new_process(on_dask, source, out, data.text).values())
    yield Table("prepare on Dask, each worker on one core", ["one worker", "two"], [[duration(one), duration(two)]])
    yield at_least("prepare, two Dask workers against one", 1.8, one / two)

    requests, seconds = _opening(data)
    yield Table("Opening 10,000 shards in a bucket", ["requests", "time"], [[requests, duration(seconds)]])
    yield at_most("Opening 10,000 shards in a bucket", 9, requests, " requests")
