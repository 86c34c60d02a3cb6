"""`LocalFile`: one version of one file on a disk, read with `pread` or mapped.

A corpus may have more shards than a process may have open files, so no descriptor is kept for each file.
"""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import resource
import stat
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.errors import StorageError, file_errors
from fastloader.io.file import STREAM_BUFFER_BYTES, File
from fastloader.ranges import packed_starts
from fastloader_kernels.files import read_ranges

# Python's own `mmap` keeps a descriptor open for each map, which thousands of shards would exhaust.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAX_OPEN = 32  # files that one thread reads at once
_MAX_READ = 1 << 30  # one `pread` moves less than 2 GiB
_MAX_ADVICE = 1 << 17  # Linux cuts a request down to the device's read-ahead, which is at least this


@dataclass(frozen=True)
class LocalFile(File):
    """Reading it after the file was replaced or changed is an error. Get one with `at`."""

    path: Path
    size: int
    stamp: tuple[int, int]  # inode and modification time
    # ctime is in cache keys, so a rewrite with a restored mtime is noticed. Reads ignore it: `chmod` changes it.
    change_time: int = field(compare=False)
    is_pipe: bool = field(default=False, compare=False)
    device: int = field(default=0, compare=False)
    is_remote: ClassVar[Literal[False]] = False

    @staticmethod
    def at(path: Path, remedy: str = "Check the path and its permissions.") -> "LocalFile":
        try:
            status = path.stat()
        except OSError:
            if os.path.islink(path):
                remedy = f"It is a link to {os.readlink(path)}. Restore that, or remove the link."
            with file_errors(path, remedy):
                raise
        stamp, is_pipe = (status.st_ino, status.st_mtime_ns), not stat.S_ISREG(status.st_mode)
        return LocalFile(path.absolute(), status.st_size, stamp, status.st_ctime_ns, is_pipe, status.st_dev)

    def __repr__(self) -> str:
        """This is part of the keys of cached indexes."""
        return f"File(path={self.path!r}, size={self.size}, stamp={self.stamp}, change_time={self.change_time})"

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def version(self) -> object:
        return self.stamp[1], self.change_time

    @property
    def identity(self) -> Hashable:
        return self.device, self.stamp, self.size  # not the name, which may be a link's

    def here(self) -> "LocalFile":
        """Another mount of a shared file system may give it another inode."""
        found = LocalFile.at(self.path, "Check the path and its permissions, on every worker.")
        if (found.size, found.stamp[1]) != (self.size, self.stamp[1]):
            raise self.changed()
        return found

    def check(self) -> None:
        """Raises if the file has changed, as a read would."""
        _open(self)

    def changed(self) -> StorageError:
        return StorageError(f"{self.path} changed, or could not be read, after it was opened. Open it again.")

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        size = max(0, self.size - offset if size is None else min(size, self.size - offset))
        if size == 0 or self.is_pipe:
            return b""
        opened = _recently_opened(self)
        with contextlib.suppress(OSError):  # `read_into` raises it with the file's name, and retries a short read
            if size <= _MAX_READ and len(data := os.pread(opened.descriptor, size, offset)) == size:
                opened.check(self)
                return data
        out = np.empty(size, np.uint8)
        self.read_into(out, offset)
        return out.tobytes()

    def read_into(self, out: NDArray[Any], offset: int) -> None:
        opened, left = _recently_opened(self), out.reshape(-1).view(np.uint8)
        with file_errors(self.path):
            while len(left):
                if not (n := os.preadv(opened.descriptor, [left[:_MAX_READ].data], offset)):
                    raise self.changed()
                left, offset = left[n:], offset + n
        opened.check(self)  # afterwards, so that a write during the read is noticed too

    @classmethod
    def gather(cls, files: Sequence[Any], which: Ints, offsets: Ints, sizes: Ints) -> NDArray[np.uint8]:
        read_scattered(files, which, offsets, sizes, packed_starts(sizes), out := np.empty(sizes.sum(), np.uint8))
        return out

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:
        if hasattr(os, "posix_fadvise"):
            opened = _open(self)
            for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
                os.posix_fadvise(opened.descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def map(self, *, random: bool = False) -> NDArray[np.uint8]:
        """The array is read-only, and the file stays mapped for as long as any view of the array lives."""
        return np.asarray(_Map(self, random)) if self.size else np.empty(0, np.uint8)

    @contextlib.contextmanager
    def stream(self, likely_end: int | None = None) -> Iterator[io.BufferedReader]:
        remedy = "Check the path and its permissions, on every worker."
        with file_errors(self.path, remedy), io.FileIO(self.path) if self.is_pipe else _CheckedStream(self) as raw:
            yield io.BufferedReader(raw, STREAM_BUFFER_BYTES)


class _CheckedStream(io.FileIO):
    """Raises if the file has changed. It ignores the inode, which may differ on a worker's machine."""

    def __init__(self, file: LocalFile) -> None:
        super().__init__(file.path)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        n = super().readinto(buffer)
        self._check()
        return n

    def readall(self) -> bytes:
        data = super().readall()
        self._check()
        return data

    def _check(self) -> None:
        status = os.fstat(self.fileno())
        if (status.st_size, status.st_mtime_ns) != (self._file.size, self._file.stamp[1]):
            raise self._file.changed_since_listing()


class _Opened:
    """A descriptor that closes when its last reference goes, so it stays open while any thread reads it."""

    descriptor = -1

    def __init__(self, file: LocalFile) -> None:
        with file_errors(file.path):
            self.descriptor = os.open(file.path, os.O_RDONLY)

    def check(self, file: LocalFile) -> "_Opened":
        status = os.fstat(self.descriptor)
        if (status.st_size, (status.st_ino, status.st_mtime_ns)) != (file.size, file.stamp):
            raise file.changed()
        return self

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


_recently_opened = functools.lru_cache(maxsize=64)(_Opened)


def _open(file: LocalFile) -> _Opened:
    return _recently_opened(file).check(file)


def read_scattered(
    files: Sequence[LocalFile], which: Ints, offsets: Ints, sizes: Ints, at: Ints, out: NDArray[Any]
) -> None:
    """Reads `sizes[i]` bytes at `offsets[i]` of `files[which[i]]` to byte `at[i]` of `out`."""
    raw = out.reshape(-1).view(np.uint8)
    if len(numbers := set(which.tolist())) > _MAX_OPEN:
        for half in slice(len(which) // 2), slice(len(which) // 2, None):
            read_scattered(files, which[half], offsets[half], sizes[half], at[half], out)
        return
    opened = {number: _open(files[number]) for number in numbers}
    descriptors = np.array([opened[number].descriptor for number in which.tolist()], np.int64)
    if (failed := read_ranges(descriptors, offsets, sizes, at, raw)) >= 0:
        for i in range(failed, len(offsets)):  # retries a short read, and raises a real error with the file's name
            files[which[i]].read_into(raw[at[i] : at[i] + sizes[i]], int(offsets[i]))


class _Map:
    """A read-only map that NumPy can wrap. It is unmapped when the last array over it is freed."""

    address = -1

    def __init__(self, file: LocalFile, random: bool) -> None:
        opened, self.size = _Opened(file).check(file), file.size
        self.address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, opened.descriptor, 0)
        if self.address == -1:
            reason = os.strerror(ctypes.get_errno())
            raise StorageError(f"{file.path} cannot be mapped: {reason}. Pass read='pread'.")
        if random:  # otherwise each page fault reads megabytes around the few kilobytes that are wanted
            _libc.madvise(self.address, self.size, mmap.MADV_RANDOM)
        data = (self.address, True)
        self.__array_interface__ = {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": data}

    def __del__(self, unmap: Any = _libc.munmap) -> None:
        if self.address != -1:
            unmap(self.address, self.size)


def copy_mapped(out: NDArray[Any], mapped: NDArray[Any]) -> None:
    """Copies a slice of a mapped file. Our maps have read-ahead turned off, so the pages are requested first."""
    if mapped.nbytes > mmap.PAGESIZE:
        first = mapped.ctypes.data - mapped.ctypes.data % mmap.PAGESIZE
        end = mapped.ctypes.data + mapped.nbytes
        for address in range(first, end, _MAX_ADVICE):
            _libc.madvise(address, min(_MAX_ADVICE, end - address), mmap.MADV_WILLNEED)
    out[:] = mapped


class DiskWatch:
    """Decides when prefetching pages is worth its cost: at the start, and while the process keeps reading from disk.

    `mincore` would be more direct, but Linux reports as resident every page of a file that the caller
    may not write.
    """

    def __init__(self) -> None:
        self._seen = (-1, -1)
        self._cold_calls = 0

    def is_cold(self) -> bool:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        reads, faults = self._seen
        self._seen = usage.ru_inblock, usage.ru_majflt
        if usage.ru_inblock != reads:
            self._cold_calls = max(self._cold_calls, 4)
        elif usage.ru_majflt != faults:  # this file system does not count disk reads, so prefetching hides them
            self._cold_calls = 256
        self._cold_calls -= 1
        return self._cold_calls >= 0
