"""Megatron: bare tokens in `.bin`, with sequences and documents in `.idx`."""

import functools
import struct
from typing import Any

import numpy as np

from fastloader.corpus.arrays import SCAN_TOKENS, Ints
from fastloader.corpus.shard import Shard, sidecar
from fastloader.corpus.storage import File
from fastloader.errors import BadValueError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: np.uint8, 2: np.int8, 3: np.int16, 4: np.int32, 5: np.int64, 8: np.uint16}


def _refuse(index: File, fault: str) -> BadValueError:
    return BadValueError(f"{index.path} {fault}. Copy it again, or build the Megatron dataset again.")


def _read_offsets(n_sequences: int, n_edges: int, itemsize: int, index: File) -> Ints:
    data = index.map()
    lengths = np.ndarray(n_sequences, "<i4", data, _HEADER.size)
    pointers = np.ndarray(n_sequences, "<i8", data, _HEADER.size + 4 * n_sequences)
    edges = np.ndarray(n_edges, "<i8", data, _HEADER.size + 12 * n_sequences)
    starts = np.zeros(n_sequences + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=starts[1:])
    for at in range(0, n_sequences, SCAN_TOKENS):
        part = slice(at, min(at + SCAN_TOKENS, n_sequences))
        if (wrong := (pointers[part] != starts[part] * itemsize) | (lengths[part] < 0)).any():
            raise _refuse(index, f"gives sequence {at + wrong.argmax()} an offset or length that is out of order")
    if n_edges == 0 or edges.min() < 0 or edges.max() > n_sequences:
        raise _refuse(index, f"has document edges out of the range of its {n_sequences} sequences")
    return starts.take(edges)


def probe(file: File, dtype: np.dtype[Any] | None) -> Shard | None:
    if file.path.suffix != ".bin" or (index := sidecar(file.path.with_suffix(".idx"))) is None:
        return None
    magic, version, code, n_sequences, n_edges = _HEADER.unpack(index.read(0, 34).ljust(34, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise _refuse(index, f"is no Megatron index of version 1: it starts with {magic!r}, version {version}")
    if code not in _DTYPES:
        raise _refuse(
            index, f"has dtype code {code}, {'a float' if code in (6, 7) else 'unknown'}, but ids are integers"
        )
    size = _HEADER.size + 12 * n_sequences + 8 * n_edges
    if index.size not in (size, size + n_sequences):  # multimodal files add a byte a sequence
        raise _refuse(index, f"has {index.size} bytes, but its header promises {size}")
    stored, n_tokens = np.dtype(_DTYPES[code]), 0
    if n_sequences:
        (length,) = struct.unpack("<i", index.read(_HEADER.size + 4 * n_sequences - 4, 4))
        (pointer,) = struct.unpack("<q", index.read(_HEADER.size + 12 * n_sequences - 8, 8))
        n_tokens = pointer // stored.itemsize + length
    read = functools.partial(_read_offsets, n_sequences, n_edges, stored.itemsize)
    return Shard("Megatron", file, stored, n_tokens, index=index, read_index=read)
