"""`write_corpus` of a selection: against copying and checksumming as many bytes, and what it reads from a bucket."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, in_new_process, interleave, memory, once, reset_peak_memory
from tests.support.object_server import ObjectServer, clean_environment

N_TOKENS, CHARACTERS, DELAY = 1 << 29, 3000, 0.05
CORES, FILE_BYTES, READ_BYTES = len(os.sched_getaffinity(0)), 1 << 25, 1 << 20


def source(data):
    """1 GiB of real text with origins and a kept column, sharded, in documents about as long as web pages."""
    if not (path := data.folder / "copying" / "bucket" / "source").joinpath("manifest.json").exists():
        texts = (json.loads(line)["text"] for line in data.text.read_bytes().splitlines())
        pages = (text[at : at + CHARACTERS] for text in texts for at in range(0, len(text), CHARACTERS))
        path.parent.mkdir(parents=True, exist_ok=True)
        records = path.parent / "pages.jsonl"
        records.write_text("".join(json.dumps({"text": page, "score": len(page) / 7}) + "\n" for page in pages))
        fl.prepare(records, path.parent / "pages", keep="score", val=0, test=0, overwrite=True)
        once_over = fl.open_corpus(path.parent / "pages")
        fl.write_corpus(path, fl.concatenate([once_over] * -(-N_TOKENS // once_over.n_tokens)), sharded=True)
    return path


def random_share(corpus, share):
    return corpus.select(np.random.default_rng(0).random(corpus.n_documents) < share)


def plain_copy(path, n_bytes, out):
    """Reads, hashes, writes and syncs `n_bytes` of the token files, in files of the size of a shard, on every core."""
    parts = [(f, at) for f in sorted(path.glob("shards/*.tokens")) for at in range(0, f.stat().st_size, FILE_BYTES)]
    sizes = np.array([min(FILE_BYTES, file.stat().st_size - at) for file, at in parts])
    sizes = np.diff(np.minimum(np.cumsum(sizes), n_bytes), prepend=0)

    def copy(i):
        (file, start), digest, buffer = parts[i], hashlib.sha256(), memoryview(bytearray(READ_BYTES))
        with file.open("rb", 0) as reader, (out / str(i)).open("wb", 0) as writer:
            reader.seek(start)
            for at in range(0, sizes[i], READ_BYTES):
                reader.readinto(data := buffer[: sizes[i] - at])
                digest.update(data)
                writer.write(data)
            os.fsync(writer.fileno())

    out.mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(copy, np.flatnonzero(sizes)))


def peak_of_one_worker(path, out):
    """The whole process's, with the view."""
    reset_peak_memory()
    fl.write_corpus(out, random_share(fl.open_corpus(path), 0.5), sharded=True, workers=1)
    return memory("VmHWM")


def run(data):
    clean_environment(os.environ)
    corpus, out = fl.open_corpus(path := source(data)), data.folder / "copying" / "out"
    half = random_share(corpus, 0.5)
    shuffled = corpus.select(np.random.default_rng(0).permutation(corpus.n_documents)[: half.n_documents])

    def fresh(function):
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        return function()

    contenders = {
        "copy, SHA-256 and fsync of as many bytes": lambda: plain_copy(path, 2 * half.n_tokens, out),
        "write_corpus, in stored order": lambda: fl.write_corpus(out, half, sharded=True, workers=CORES),
        "write_corpus, shuffled": lambda: fl.write_corpus(out, shuffled, sharded=True, workers=CORES),
    }
    timings = interleave(contenders, lambda function: fresh(lambda: once(function)), 5)
    rows = [[name, str(own), f"{2 * half.n_tokens / own.median / 1e6:,.0f}"] for name, own in timings.items()]
    title = f"Writing a random half of 1 GiB, in documents of {corpus.n_tokens // corpus.n_documents} tokens, sharded"
    yield Table(title, ["", "time", "MB/s"], rows)
    peak = fresh(lambda: in_new_process(peak_of_one_worker, path, out))

    table = Table("Writing a selection from a bucket, at 50 ms a request", ["kept", "time", "requests", "source read"])
    stored, reads = sum(file.stat().st_size for file in path.rglob("*") if file.is_file()), []
    with ObjectServer(path.parent.parent, DELAY) as server:
        for share in 0.9, 0.5, 0.1:
            server.clear()

            def copy(share=share):
                view = random_share(fl.open_corpus("s3://bucket/source/train", storage_options=server.options), share)
                fl.write_corpus(out, view, sharded=True)

            seconds, counts = fresh(lambda: once(copy)), server.counts()
            reads.append(counts["bytes"] / stored)
            table.rows.append([f"{share:.0%}", f"{seconds:.1f} s", f"{counts['requests']:,}", f"{reads[-1]:.2f}x"])
    shutil.rmtree(out)
    yield table
    plain, ours, _ = (timing.median for timing in timings.values())
    yield at_least("Writing a random half, against copying and checksumming as many bytes", 0.7, plain / ours, "%")
    yield at_most("Memory of a process with one worker, writing that half", 500, peak, " MB")
    yield at_most("Bytes read from a bucket for a selection in stored order, against its size", 1.1, max(reads), "x")
