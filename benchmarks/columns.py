"""Columns: a teacher's top 32 for each token, and numbers for each document, from a disk and from a bucket."""

import itertools
import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import grain
import numpy as np

import fastloader as fl
from benchmarks.data import write_megatron_index
from benchmarks.harness import Table, at_least, at_most, duration, interleave, memory, once, per_call, tuned
from benchmarks.packing import BATCH_SIZE, SEQ_LEN
from tests.support.object_server import ObjectServer, clean_environment

N_TOKENS, TOP = 12_000_000, 32
DTYPES = {"top_ids": np.uint16, "top_logits": np.float16}
ENTRY_BYTES, CORES = TOP * 4, len(os.sched_getaffinity(0))


def write_files(data, folder):
    """The first documents of the corpus, and two columns for them."""
    whole = data.corpus()
    part = whole.select(range(np.searchsorted(whole.document_offsets, N_TOKENS)))
    folder.mkdir(parents=True, exist_ok=True)
    part.tokens(0, part.n_tokens).tofile(folder / "tokens.bin")
    write_megatron_index(folder / "tokens.idx", part.document_lengths)
    values = np.random.default_rng(0).integers(0, 1 << 14, (part.n_tokens, TOP), np.uint16)
    for name, dtype in DTYPES.items():
        np.save(folder / f"{name}.npy", values.view(dtype))
    os.sync()


def with_columns(place, **options):
    corpus = fl.open_corpus(f"{place}/tokens.bin", **options)
    return corpus.attach({name: f"{place}/{name}.npy" for name in DTYPES}, per="input", **options)


def bare_copy(arrays):
    """Each core copies its share of a batch's bytes, from one run of each array to a buffer that it reuses."""
    size, pool = BATCH_SIZE * SEQ_LEN // CORES, ThreadPoolExecutor(CORES)
    starts = itertools.cycle(range(0, len(arrays[0]) - size, size))
    buffers = [[np.empty_like(array[:size]) for array in arrays] for _ in range(CORES)]

    def copy(own):
        for start in itertools.islice(starts, 8):
            for out, array in zip(own, arrays, strict=True):
                np.copyto(out, array[start : start + size])

    batches = (batch for _ in itertools.count() for batch in [list(pool.map(copy, buffers))] * 8)
    return batches.__next__


def numpy_lookup(corpus, arrays):
    """It packs positions in place of tokens, which saves it all arithmetic on spans."""
    tokens, positions = corpus.tokens(0, corpus.n_tokens), np.arange(corpus.n_tokens, dtype=np.int32)
    packed = fl.Packed(fl.Corpus.from_arrays(positions, corpus.document_offsets), SEQ_LEN)

    def look_up(rows, keys):
        for name, array in zip(DTYPES, arrays, strict=True):
            rows[name] = array.take(rows["inputs"], 0)
            rows[name][~rows["loss_mask"]] = 0
        return rows | {name: tokens.take(rows[name]) * rows["loss_mask"] for name in ("inputs", "targets")}

    fields = packed.fields | {name: fl.Field((SEQ_LEN, TOP), dtype) for name, dtype in DTYPES.items()}
    return fl.Map(packed, look_up, name="lookup", fields=fields)


def grain_packer(corpus, arrays, bins):
    """It is handed the pieces ready cut, with no threads in its way."""
    tokens, pieces = corpus.tokens(0, corpus.n_tokens).astype(np.int32), []
    for first, last in itertools.pairwise(corpus.document_offsets.tolist()):
        for start in range(first, last - 1, SEQ_LEN):
            own = slice(start, min(start + SEQ_LEN, last - 1))
            pieces.append({"inputs": tokens[own], "targets": tokens[1:][own]})
            pieces[-1] |= {name: array[own] for name, array in zip(DTYPES, arrays, strict=True)}
    source = grain.MapDataset.source(pieces).shuffle(0).repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    packed = grain.experimental.FirstFitPackIterDataset(
        source,
        length_struct=dict.fromkeys(pieces[0], SEQ_LEN),
        num_packing_bins=bins,
        meta_features=["targets", *DTYPES],
    )
    return iter(packed.batch(BATCH_SIZE)).__next__


def batches_of(sampler):
    return iter(fl.Loader(sampler, BATCH_SIZE, output="numpy")).__next__


def token_columns(folder):
    corpus = with_columns(folder)
    arrays = [np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in DTYPES]
    bins, packer = tuned(lambda n: grain_packer(corpus, arrays, n), [64, 128], lambda take: per_call(take, calls=8))
    contenders = {
        "Columns": batches_of(fl.Columns(fl.Packed(corpus, SEQ_LEN), list(DTYPES))),
        "a bare copy of the columns' bytes": bare_copy(arrays),
        "a NumPy lookup in a Map": batches_of(numpy_lookup(corpus, arrays)),
        f"Grain FirstFitPackIterDataset, {bins} bins": packer,
    }
    ours, _, theirs, packed = (take() for take in contenders.values())
    for name, array in ours.items():
        assert np.array_equal(array, theirs[name]), name
    assert all(packed[name].shape == ours[name].shape for name in DTYPES)
    for _ in range(100):  # touches every page of the maps
        contenders["Columns"](), contenders["a bare copy of the columns' bytes"]()
    timings = interleave(contenders, lambda take: per_call(take, calls=16))
    n_bytes = BATCH_SIZE * SEQ_LEN * ENTRY_BYTES
    yield Table(
        "Packed 64 x 2,048 with 128 bytes of columns a token, to host arrays",
        ["loader", "time a batch", "GB of columns a second"],
        [[name, str(timing), f"{n_bytes / timing.median / 1e9:.1f}"] for name, timing in timings.items()],
    )
    ours, bare, lookup, packer = (timing.median for timing in timings.values())
    yield at_least("Token columns, against a bare copy", 0.7, bare / ours, "%")
    yield at_least("Token columns, against a NumPy lookup in a Map", 2.5, lookup / ours)
    yield at_least("Token columns, against Grain's packer", 10, packer / ours)


def document_columns(data):
    corpus = data.corpus()
    corpus = corpus.attach({"weight": np.ones(corpus.n_documents, np.float32)}, per="document")
    packed = fl.Packed(corpus, SEQ_LEN)
    samplers = {"plain": packed, "with `_document` and a float32": fl.Columns(packed, ["_document", "weight"])}
    timings = interleave({name: batches_of(sampler) for name, sampler in samplers.items()})
    yield Table("Packed 64 x 2,048 with document columns: time a batch", list(timings), [[*map(str, timings.values())]])
    plain, ours = (timing.median for timing in timings.values())
    yield at_least("Two document columns, against plain rows", 0.5, plain / ours, "%")


def attaching(data):
    """On sparse files, which take no disk."""
    table, times = Table("Attaching a mapped column", ["its size", "time, to the first row", "added memory"]), []
    for n_tokens in 10**6, 10**9:
        tokens, path = data.sparse("attached.bin", n_tokens), data.folder / "attached.npy"
        np.lib.format.open_memmap(path, "w+", np.uint8, (n_tokens, ENTRY_BYTES))
        corpus, held = fl.open_corpus(tokens, check_tokens=False), []

        def attach(corpus=corpus, path=path, held=held):
            held.append(sampler := fl.Columns(fl.Windows(corpus.attach({"x": path}, per="input"), SEQ_LEN), ["x"]))
            sampler.rows([0])

        attach()
        before = memory("RssAnon")
        times.append(interleave({0: attach}, once)[0].median)
        added = max(0, memory("RssAnon") - before) / (len(held) - 1)
        table.rows.append([f"{n_tokens * ENTRY_BYTES / 1e9:g} GB", duration(times[-1]), f"{added:.2f} MB"])
        tokens.unlink(), path.unlink()
    yield table
    yield at_most("Attaching a column 1,000 times as large, in time", 2, times[1] / times[0], "x")


class _Warnings(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage()


def from_a_bucket(root):
    """One epoch, with the default blocks and then with those that the warning names. The budget is scaled down as the
    corpus is, so that the columns do not fit it."""
    clean_environment(os.environ)
    logging.getLogger("fastloader").addHandler(warnings := _Warnings())
    header = ["block_tokens", "requests a batch", "bytes fetched over bytes used", "time a batch"]
    table, ratios, size = Table("Columns from a bucket under BlockShuffle, in a budget of 256 MB", header), [], 1 << 20
    with ObjectServer(root, delay=0.05) as server:
        corpus = with_columns("s3://data/columns", storage_options=server.options)
        for _ in range(2):
            packed = fl.Packed(corpus, SEQ_LEN, shuffle=fl.BlockShuffle(block_tokens=size, width=64))
            options = {"epochs": 1, "output": "numpy", "read_ahead_bytes": 256 << 20}
            with iter(fl.Loader(fl.Columns(packed, list(DTYPES)), BATCH_SIZE, **options)) as batches:
                seconds, stats = once(lambda batches=batches: sum(1 for _ in batches)), batches.stats
            ratios.append(stats.bytes_fetched / (corpus.n_tokens * (2 + ENTRY_BYTES)))
            each = f"{stats.requests / stats.batches:.0f}", f"{ratios[-1]:.2f}", duration(seconds / stats.batches)
            table.rows.append([f"{size:,}", *each])
            (size,) = map(int, re.findall(r"block_tokens=(\d+)", warnings.text))
    yield table
    yield at_most("Columns from a bucket under BlockShuffle, bytes fetched over bytes used", 1.3, max(ratios), "x")


def run(data):
    root = data.folder / "column-bucket"
    write_files(data, root / "data" / "columns")
    yield from token_columns(root / "data" / "columns")
    yield from document_columns(data)
    yield from attaching(data)
    yield from from_a_bucket(root)
    shutil.rmtree(root)
