"""Stores: the arrays that a corpus's extents point into, in memory, in files or in an object store.

A store holds the tokens of one shard, and any other arrays that have an entry for each of those tokens. They share the
tokens' extents, so views, reads and read-ahead treat them all alike. The loss mask is such an array.
"""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.corpus.shard import Shard
from fastloader.io.local import copy_mapped
from fastloader.io.paths import AnyFile

TOKENS, LOSS_MASK = "tokens", "loss_mask"  # a mask has a byte for each token, and any value but 0 means "learn it"


class StoredArray(abc.ABC):
    """One array of a store.

    Attributes:
        address: where kernels can read the array in place, or 0 if they cannot.
        file, first_byte: where it is stored, if in a file.
    """

    dtype: np.dtype[Any]
    address = 0
    file: AnyFile | None = None
    first_byte = 0
    runs_user_code = False

    @property
    def is_remote(self) -> bool:
        return self.file is not None and self.file.is_remote

    @property
    def kind(self) -> Hashable:
        """Arrays of equal kinds can be read in one call."""
        return type(self), self.dtype, self.is_remote

    @classmethod
    @abc.abstractmethod
    def read(cls, arrays: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        """Returns `counts[i]` entries at `offsets[i]` of `arrays[which[i]]`, concatenated."""

    def prefetch(self, offsets: Ints, counts: Ints) -> None:
        """Starts reading these ranges from disk, without waiting."""
        if self.file is not None:
            self.file.prefetch(self.first_byte + offsets * self.dtype.itemsize, counts * self.dtype.itemsize)


class MemoryArray(StoredArray):
    """An array in memory, or a map of `file`. A map stays readable after its file is replaced."""

    def __init__(self, values: NDArray[Any], file: AnyFile | None = None, first_byte: int = 0) -> None:
        self._values, self.dtype, self.address = values, values.dtype, values.ctypes.data
        self.file, self.first_byte = file, first_byte

    @classmethod
    def read(cls, arrays: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        out, at = np.empty(counts.sum(), arrays[0].dtype), 0
        for i, offset, n in zip(which.tolist(), offsets.tolist(), counts.tolist(), strict=True):
            (copy_mapped if arrays[i].file else np.copyto)(out[at : at + n], arrays[i]._values[offset : offset + n])
            at += n
        return out

    def prefetch(self, offsets: Ints, counts: Ints) -> None:
        """`read` requests the pages itself, and the file may no longer have its name."""


class FileArray(StoredArray):
    """An array whose ranges are read when they are needed: by `pread`, or by requests to an object store."""

    file: AnyFile

    def __init__(self, file: AnyFile, first_byte: int, dtype: np.dtype[Any]) -> None:
        self.file, self.first_byte, self.dtype = file, first_byte, dtype

    def mapped(self, n: int) -> MemoryArray:
        """Maps `n` entries, or as many as the file holds from `first_byte` on. They need not be aligned."""
        data = self.file.map(random=True)[self.first_byte :]
        n = min(n, len(data) // self.dtype.itemsize)
        return MemoryArray(data[: n * self.dtype.itemsize].view(self.dtype), self.file, self.first_byte)

    @classmethod
    def read(cls, arrays: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        dtype, files = arrays[0].dtype, [array.file for array in arrays]
        firsts = np.array([array.first_byte for array in arrays])[which] + offsets * dtype.itemsize
        return files[0].gather(files, which, firsts, counts * dtype.itemsize).view(dtype)


class Store:
    """Arrays of `n_tokens` entries by name, of which `TOKENS` is one. Stores are compared by identity."""

    def __init__(self, n_tokens: int, arrays: dict[str, StoredArray]) -> None:
        self.n_tokens, self.arrays, self.dtype = n_tokens, arrays, arrays[TOKENS].dtype

    @staticmethod
    def in_memory(tokens: NDArray[Any], mask: NDArray[Any] | None) -> "Store":
        masks = {} if mask is None else {LOSS_MASK: MemoryArray(mask)}
        return Store(len(tokens), {TOKENS: MemoryArray(tokens), **masks})

    @staticmethod
    def of_shard(shard: Shard, shift: int, *, mapped: bool) -> "Store":
        files = {TOKENS: FileArray(shard.file, shard.header_bytes + shift, shard.dtype)}
        if shard.mask:
            files[LOSS_MASK] = FileArray(shard.mask, 0, np.dtype(np.uint8))
        arrays: dict[str, StoredArray] = {n: a.mapped(shard.n_tokens) if mapped else a for n, a in files.items()}
        if shard.derived_mask is not None:
            arrays[LOSS_MASK] = MemoryArray(shard.derived_mask)
        return Store(shard.n_tokens, arrays)

    def without(self, name: str) -> "Store":
        return Store(self.n_tokens, {other: array for other, array in self.arrays.items() if other != name})
