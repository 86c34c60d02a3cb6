"""Writers of other tools' token files, and the documents that the tests of files and buckets store in them."""

import gzip
import struct

import numpy as np
import pytest

import fastloader as fl
from helpers import assert_same, take

modes = pytest.mark.parametrize("read", ["mmap", "pread"])
DOCUMENTS = [[5, 6, 7, 0], [8, 0], [300, 301, 302, 303, 0]]
LENGTHS = [(i * i * 7 + i) % 61 + 1 for i in range(300)]
MANY_DOCUMENTS = [np.append(np.arange(n - 1) + 100 * i + 1, 0) for i, n in enumerate(LENGTHS)]
BLOCKS = fl.BlockShuffle(block_tokens=160, width=8)


def write(path, values, dtype=np.uint16):
    np.asarray(values, dtype).tofile(path)
    return path


def documents(corpus):
    return [corpus.document(i).tolist() for i in range(corpus.n_documents)]


def megatron(prefix, sequences, edges, dtype=np.uint16, code=8, pointers=None, extra=b""):
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    pointers = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize if pointers is None else pointers
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(edges))
    arrays = lengths.tobytes() + np.array([*pointers, *edges], np.int64).tobytes()
    prefix.with_suffix(".idx").write_bytes(header + arrays + extra)
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def llmc(path, tokens, magic=20240520, version=1, dtype=np.uint16, count=None):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(tokens) if count is None else count
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def write_shard(kind, prefix, documents):
    tokens, ends = np.concatenate(documents).astype(np.uint16), np.cumsum([len(document) for document in documents])
    if kind == "megatron":
        megatron(prefix, documents, range(len(documents) + 1))
    elif kind == "llm.c":
        llmc(prefix.with_suffix(".bin"), np.where(np.roll(tokens, 1), np.roll(tokens, 1), 50256))
    elif kind == "npy":
        np.save(prefix, np.resize(tokens, (50, 40)).astype(np.int64))
    elif kind == "datatrove":
        for suffix, array in (".ds", tokens), (".ds.index", ends), (".ds.loss", tokens % 7 > 0):
            array.tofile(f"{prefix}{suffix}")
    elif kind == "olmo":
        tokens.tofile(prefix.with_suffix(".npy"))
        lines = "".join(f"{end - len(document)},{end},x\n" for end, document in zip(ends, documents, strict=True))
        prefix.with_suffix(".csv.gz").write_bytes(gzip.compress(lines.encode()))
    else:
        tokens.tofile(prefix.with_suffix(".bin"))


def assert_same_run(make, corpora, batch_size=8, **options):
    ours, theirs = (iter(fl.Loader(make(corpus), batch_size, output="numpy", **options)) for corpus in corpora)
    assert_same(take(ours, 30), take(theirs, 30))
    assert ours.get_state() == theirs.get_state()
