"""Megatron: bare tokens in `.bin`, with sequences and documents in `.idx`."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from fastloader.arrays import SCAN_TOKENS, Ints, check_offsets
from fastloader.corpus.documents import Documents
from fastloader.corpus.indexes import SortedColumn
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.cache import CacheKey
from fastloader.io.paths import AnyFile, sidecar

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: np.uint8, 2: np.int8, 3: np.int16, 4: np.int32, 5: np.int64, 8: np.uint16}
_CHUNK = 1 << 13  # entries read at once: few enough that the allocator reuses their memory


def _refuse(index: AnyFile, fault: str) -> BadValueError:
    return BadValueError(f"{index.path} {fault}. Copy it again, or build the Megatron dataset again.")


class _Index(Documents):
    """The file lists each sequence's length, then its byte offset, then the sequence at which each document starts."""

    def __init__(self, index: AnyFile, n_sequences: int, n_boundaries: int, itemsize: int, n_tokens: int) -> None:
        self._index, self._itemsize, self._n_tokens = index, itemsize, n_tokens
        self._pointers = SortedColumn(index, _HEADER.size + 4 * n_sequences, n_sequences, n_tokens * itemsize)
        self._boundaries = SortedColumn(index, _HEADER.size + 12 * n_sequences, n_boundaries, n_sequences)
        self.is_remote = index.is_remote
        self.cache_key, self.approximate_count = CacheKey([index], ("Megatron", n_tokens)), n_boundaries

    def _reader(self) -> Callable[[int, int], Any]:
        """A remote index is fetched whole. A local one is read in chunks, not mapped, since it may be overwritten."""
        if not self.is_remote:
            return self._index.read
        data = self._index.map()
        return lambda offset, size: data[offset : offset + size]

    def _load(self) -> Ints:
        read, n_sequences = self._reader(), self._pointers.size
        starts = np.zeros(n_sequences + 1, np.int64)
        for at in range(0, n_sequences, _CHUNK):
            n = min(_CHUNK, n_sequences - at)
            lengths = np.frombuffer(read(_HEADER.size + 4 * at, 4 * n), "<i4")
            pointers = np.frombuffer(read(_HEADER.size + 4 * n_sequences + 8 * at, 8 * n), "<i8")
            own = starts[at : at + n + 1]  # its first entry is where the last chunk ended
            own[1:] = lengths
            np.cumsum(own, out=own)
            if (wrong := (pointers != own[:-1] * self._itemsize) | (lengths < 0)).any():
                raise _refuse(
                    self._index, f"gives sequence {at + wrong.argmax()} an offset or length that is out of order"
                )
        offsets = np.empty(self._boundaries.size, np.int64)
        for at in range(0, len(offsets), _CHUNK):
            own = offsets[at : at + _CHUNK]
            boundaries = np.frombuffer(read(_HEADER.size + 12 * n_sequences + 8 * at, own.nbytes), "<u8")
            if boundaries.max() > n_sequences:  # unsigned, so a negative one is too large
                raise self._bad_boundaries()
            own[:] = starts[boundaries.view(np.int64)]
        return check_offsets(self._index.path, offsets, self._n_tokens)

    def _bad_boundaries(self) -> BadValueError:
        return _refuse(self._index, f"has document boundaries out of the range of its {self._pointers.size} sequences")

    def _count(self) -> int:
        return self._boundaries.size - 1

    def _entries(self, first: int, stop: int) -> Ints:
        sequences = self._boundaries.entries(first, stop)
        low, high = int(sequences[0]), int(sequences[-1])
        starts = self._pointers.entries(low, min(high + 1, self._pointers.size)) // self._itemsize
        offsets = np.append(starts, self._n_tokens)[sequences - low]
        if (first == 0 and offsets[0]) or (stop == self._boundaries.size and offsets[-1] != self._n_tokens):
            raise self._bad_boundaries()
        return offsets

    def _at(self, position: int) -> int:
        if position == self._n_tokens:
            return self._count()
        sequence = self._pointers.count_at_most(position * self._itemsize) - 1
        if sequence < 0 or not 0 <= (document := self._boundaries.count_at_most(sequence) - 1) < self._count():
            raise self._bad_boundaries()
        return document


def _refuse_other_modes(index: AnyFile, start: int, first: bytes) -> None:
    """Checks that each mode byte, from byte `start` on, is 0, which means text. `first` is the first chunk of them."""
    for at in range(start, index.size, SCAN_TOKENS):
        modes = np.frombuffer(first if at == start else index.read(at, SCAN_TOKENS), np.uint8)
        if modes.any():
            i = int(np.argmax(modes != 0))
            raise BadValueError(
                f"{index.path} gives sequence {at - start + i} mode {modes[i]}, so it is not text. Write the text as "
                "a dataset of its own or, if all the sequences are token ids, pass check_tokens=False."
            )


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    if file.path.suffix != ".bin" or (index := sidecar(file.path.with_suffix(".idx"))) is None:
        return None
    magic, version, code, n_sequences, n_boundaries = _HEADER.unpack(index.read(0, 34).ljust(34, b"\0"))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise _refuse(index, f"is not a Megatron index of version 1: it starts with {magic!r}, version {version}")
    if code not in _DTYPES:
        raise _refuse(
            index, f"has dtype code {code}, {'a float' if code in (6, 7) else 'unknown'}, but ids are integers"
        )
    if n_boundaries < 2 and n_sequences:
        raise _refuse(index, f"lists {n_sequences} sequences, but no document")
    size = _HEADER.size + 12 * n_sequences + 8 * n_boundaries
    if index.size not in (size, size + n_sequences):  # multimodal files add a byte a sequence
        raise _refuse(index, f"has {index.size} bytes, but its header promises {size}")
    stored, n_tokens = np.dtype(_DTYPES[code]), 0
    if n_sequences:
        # The last sequence's length and byte offset.
        last = [(_HEADER.size + 4 * n_sequences - 4, 4), (_HEADER.size + 12 * n_sequences - 8, 8)]
        modes = [(size, min(n_sequences, SCAN_TOKENS))] if index.size > size and hints.check_tokens else []
        data = index.read_each(last + modes)
        length, pointer = struct.unpack_from("<iq", data)
        if modes:
            _refuse_other_modes(index, size, data[12:])
        n_tokens = pointer // stored.itemsize + length
    documents = _Index(index, n_sequences, n_boundaries, stored.itemsize, n_tokens)
    return Shard("Megatron", file, stored, n_tokens, index=index, documents=documents)
