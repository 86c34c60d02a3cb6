"""`annotate` with a trivial model, against writing and checksumming the same bytes."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, in_new_process, interleave, memory, once, reset_peak_memory
from benchmarks.packing import BATCH_SIZE, SEQ_LEN

N_TOKENS, TOP_K = 6_000_000, 32  # 128 bytes a token, in three shards


def first_documents(folder):
    corpus = fl.open_corpus(folder)
    return corpus.select(range(int(np.searchsorted(corpus.document_offsets, N_TOKENS, "right")) - 1))


def trivial_model():
    """It returns JAX arrays that are already computed, so all the time is `annotate`'s own."""
    import jax.numpy as jnp

    ids = np.random.default_rng(0).integers(50257, size=(BATCH_SIZE, SEQ_LEN, TOP_K), dtype=np.uint16)
    results = {"top_ids": jnp.asarray(ids), "top_scores": jnp.asarray(ids, jnp.bfloat16)}
    return lambda batch: results


def annotate(corpus, model, out):
    fl.annotate(corpus, model, out, name="trivial", seq_len=SEQ_LEN, batch_size=BATCH_SIZE)


def added_memory(folder, out):
    """The peak in MB."""
    corpus, model = first_documents(folder), trivial_model()
    annotate(corpus.select([0]), model, f"{out}/warm")
    before = reset_peak_memory()
    annotate(corpus, model, f"{out}/whole")
    return memory("VmHWM") - before


def run(data):
    os.environ["TQDM_DISABLE"] = "1"
    assert data.real.n_tokens
    corpus, model, out = first_documents(data.folder / "real"), trivial_model(), data.folder / "annotations"
    shutil.rmtree(out, ignore_errors=True)
    annotate(corpus, model, out)
    files = [path.read_bytes() for path in (out / "columns").iterdir()]
    n_bytes = sum(map(len, files))

    def write(number):
        hashlib.sha256(files[number]).hexdigest()
        with (out / str(number)).open("wb") as file:
            file.write(files[number])
            os.fsync(file.fileno())

    def write_all(threads):
        out.mkdir()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, range(len(files))))

    def measure(function):
        shutil.rmtree(out)
        os.sync()
        return once(function)

    contenders = {
        "annotate": lambda: annotate(corpus, model, out),
        "SHA-256, write and fsync, on one thread": lambda: write_all(1),
        "the same, on a thread for each core": lambda: write_all(len(os.sched_getaffinity(0))),
    }
    timings = interleave(contenders, measure, 5)
    rows = [[name, str(timing), f"{n_bytes / timing.median / 1e6:,.0f}"] for name, timing in timings.items()]
    title = f"Storing 128 bytes for each of {corpus.n_tokens:,} tokens, from Packed 64 x 2,048"
    yield Table(title, ["writer", "time", "MB a second"], rows)
    ours, *bare = (timing.median for timing in timings.values())
    yield at_least("annotate with a trivial model, against writing and checksumming", 0.5, min(bare) / ours, "%")
    shutil.rmtree(out)
    shard = 2 * max(map(len, files)) / 1e6
    peak = in_new_process(added_memory, data.folder / "real", out)
    yield at_most("annotate's peak of added memory, in shards", 1.5, peak / shard, "x")
    shutil.rmtree(out)
