"""Packing from a `save_to_disk` folder in place, against the same documents in our own format."""

import os
import shutil

import datasets
import numpy as np
import pyarrow as pa

import fastloader as fl
from benchmarks.harness import Table, at_least, duration, interleave, once
from benchmarks.packing import BATCH_SIZE, SEQ_LEN

N_TOKENS = 1 << 26  # far beyond the processor's caches in either format, and quick to write


def write_both(corpus, folder, masked):
    """Like `datasets.map` over a tokenizer: int32 ids, an attention mask and, if `masked`, int64 labels."""
    offsets = corpus.document_offsets[: max(2, np.searchsorted(corpus.document_offsets, N_TOKENS))]
    tokens = corpus.tokens(0, int(offsets[-1])).astype(np.int32)
    columns, documents = (
        {"input_ids": tokens, "attention_mask": np.ones(len(tokens), np.int8)},
        np.split(tokens, offsets[1:-1]),
    )
    if masked:
        masks = [np.arange(len(document)) >= len(document) // 4 for document in documents]
        columns["labels"] = np.where(np.concatenate(masks), tokens, np.int64(-100))
        documents = zip(documents, masks, strict=True)
    fl.write_corpus(folder / "own", documents)
    table = pa.table(
        {name: pa.ListArray.from_arrays(offsets.astype(np.int32), values) for name, values in columns.items()}
    )
    datasets.Dataset(table, fingerprint="benchmark").save_to_disk(folder / "arrow")


def run(data):
    datasets.disable_progress_bars()
    header = ["columns", "our format", "Arrow in place", "opening Arrow: first", "again"]
    table, shares, folder = Table("Packed 64 x 2,048 from Arrow: time a batch", header), {}, data.folder / "arrow"
    corpus = fl.open_corpus(data.path, dtype="uint16", eos_id=50256)
    for name, masked in ("ids and attention_mask", False), ("with labels", True):
        shutil.rmtree(folder, ignore_errors=True)
        write_both(corpus, folder, masked)
        os.sync()  # or writing back would compete with the timed reads
        opening = [duration(once(lambda: fl.open_corpus(folder / "arrow"))) for _ in range(2)]
        samplers = [fl.Packed(fl.open_corpus(folder / path), SEQ_LEN, overflow="split") for path in ("own", "arrow")]
        np.testing.assert_equal(*(sampler.rows(range(BATCH_SIZE)) for sampler in samplers))
        loaders = [fl.Loader(sampler, BATCH_SIZE, output="numpy") for sampler in samplers]
        timings = interleave({i: iter(loader).__next__ for i, loader in enumerate(loaders)})
        table.rows.append([name, *map(str, timings.values()), *opening])
        shares[name] = timings[0].median / timings[1].median
    shutil.rmtree(folder)
    yield table
    for name, share in shares.items():
        yield at_least(f"Packed from Arrow in place, against our own format: {name}", 0.7, share, "%")
