"""A store is one array of tokens with an optional loss mask: in memory, in a file, or in an object store."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus.shard import Shard
from fastloader.io.local import LocalFile, copy_mapped
from fastloader.io.remote.objects import RemoteFile


class Store(abc.ABC):
    """Reads take many ranges of several stores at once: `counts[i]` tokens at `offsets[i]` of `stores[which[i]]`."""

    n_tokens: int
    dtype: np.dtype[Any]
    has_mask: bool
    addresses: tuple[int, int] | None = None  # of the tokens, and of the mask or 0, if kernels can read them in place
    is_remote = False
    runs_user_code = False
    local_files: Sequence[LocalFile] = ()
    # For the tokens and then the mask, if they are in a bucket: the file, the array's first byte, and bytes per token.
    remote_arrays: Sequence[tuple[RemoteFile, int, int]] = ()

    @property
    def kind(self) -> Hashable:
        """Stores of equal kinds can be read in one call."""
        return type(self), self.dtype

    @classmethod
    @abc.abstractmethod
    def read(cls, stores: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        """The ranges' tokens, end to end."""

    @classmethod
    @abc.abstractmethod
    def read_mask(cls, stores: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> Mask:
        """The ranges' masks, end to end. Every store has one."""

    def prefetch(self, offsets: Ints, counts: Ints) -> None:  # noqa: B027
        """Starts reading these ranges from disk, without waiting."""


def _local_files(shard: Shard) -> list[LocalFile]:
    return [file for file in (shard.file, shard.mask) if file and not file.is_remote]


class MemoryStore(Store):
    """Arrays in memory, or mapped files. A map stays readable after its file is replaced."""

    def __init__(self, tokens: NDArray[Any], mask: NDArray[Any] | None, *, mapped: Sequence[LocalFile] = ()) -> None:
        self.local_files = mapped
        self._tokens, self._mask, self._copy = tokens, mask, copy_mapped if mapped else np.copyto
        self.n_tokens, self.dtype, self.has_mask = len(tokens), tokens.dtype, mask is not None
        self.addresses = tokens.ctypes.data, 0 if mask is None else mask.ctypes.data

    @classmethod
    def map(cls, shard: Shard) -> "MemoryStore":
        tokens = shard.file.map(random=True)[shard.header_bytes :].view(shard.dtype)
        mask = shard.mask.map(random=True) if shard.mask else shard.derived_mask
        return cls(tokens, mask, mapped=_local_files(shard))

    @staticmethod
    def _gather(stores: Sequence["MemoryStore"], arrays: list[Any], which: Ints, offsets: Ints, counts: Ints) -> Any:
        out, at = np.empty(counts.sum(), arrays[0].dtype), 0
        for i, offset, n in zip(which.tolist(), offsets.tolist(), counts.tolist(), strict=True):
            stores[i]._copy(out[at : at + n], arrays[i][offset : offset + n])
            at += n
        return out

    @classmethod
    def read(cls, stores: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        return np.asarray(cls._gather(stores, [store._tokens for store in stores], which, offsets, counts))

    @classmethod
    def read_mask(cls, stores: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> Mask:
        masks = [np.asarray(store._mask).view(np.uint8) for store in stores]
        return np.asarray(cls._gather(stores, masks, which, offsets, counts) != 0)


class ShardStore(Store):
    """A shard whose ranges are read when they are needed: by `pread`, or by requests to an object store."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.is_remote, self.local_files = shard, shard.file.is_remote, _local_files(shard)
        self.n_tokens, self.dtype, self.has_mask = shard.n_tokens, shard.dtype, shard.has_mask
        arrays = (shard.file, shard.header_bytes, shard.dtype.itemsize), (shard.mask, 0, 1)
        self.remote_arrays = [(file, start, width) for file, start, width in arrays if file and file.is_remote]

    @property
    def kind(self) -> Hashable:
        return type(self), self.dtype, self.is_remote, self.shard.derived_mask is None

    @classmethod
    def read(cls, stores: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        dtype, headers = stores[0].dtype, np.array([store.shard.header_bytes for store in stores])
        files, at = [store.shard.file for store in stores], headers[which] + offsets * dtype.itemsize
        return files[0].gather(files, which, at, counts * dtype.itemsize).view(dtype)

    @classmethod
    def read_mask(cls, stores: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> Mask:
        if masks := [mask for store in stores if (mask := store.shard.derived_mask) is not None]:
            ranges = zip(which.tolist(), offsets.tolist(), counts.tolist(), strict=True)
            return np.concatenate([masks[i][offset : offset + n] for i, offset, n in ranges])
        files = [store.shard.mask for store in stores if store.shard.mask]
        return np.not_equal(files[0].gather(files, which, offsets, counts), 0)

    def prefetch(self, offsets: Ints, counts: Ints) -> None:
        shard, width = self.shard, self.dtype.itemsize
        shard.file.prefetch(shard.header_bytes + offsets * width, counts * width)
        if shard.mask:
            shard.mask.prefetch(offsets, counts)
