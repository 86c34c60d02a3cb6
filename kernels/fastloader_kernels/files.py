"""System calls and copies for many byte ranges at once, so that a batch costs one release of the GIL. POSIX only."""

import mmap

import numba
import numpy as np

from fastloader_kernels._compile import Bytes, BytesOut, Ints, IntsOut, Table, helper, kernel, lean_kernel
from fastloader_kernels._machine import array_at, prefetch
from fastloader_kernels.extents import run_at
from fastloader_kernels.pieces import Segments

_int, _long = numba.types.int32, numba.types.int64
_madvise = numba.types.ExternalFunction("madvise", _int(_long, _long, _int))
_pread = numba.types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_stat = numba.types.ExternalFunction("stat", _int(_long, _long))
_PAGE, _WILLNEED, _ADVICE = mmap.PAGESIZE, mmap.MADV_WILLNEED, 1 << 17


@helper
def _will_need(address: int, n_bytes: int) -> None:
    _madvise(address - address % _PAGE, n_bytes + address % _PAGE, np.int32(_WILLNEED))


@lean_kernel
def prefetch_segments(extents: Table, addresses: Ints, widths: Ints, segments: Segments, found: Ints) -> None:
    """Asks the system to start reading the mapped pages of one array that the segments need, without waiting.

    `widths` has the bytes in an entry of that array, for each store.
    """
    for i in range(len(segments)):
        extent, start, stop = found[i], segments[i]["start"], segments[i]["start"] + segments[i]["length"] + 1
        while start < stop:
            store, offset, n = run_at(extents, extent, start, stop)
            if addresses[store]:
                _will_need(addresses[store] + offset * widths[store], n * widths[store])
            extent, start = extent + 1, start + n


@lean_kernel
def prefetch_ranges(addresses: Ints, sizes: Ints) -> None:
    """Asks the system to start reading ranges of mapped files, in parts no larger than its smallest read-ahead."""
    for i in range(len(sizes)):
        for at in range(0, sizes[i], _ADVICE):
            _will_need(addresses[i] + at, sizes[i] - at if sizes[i] - at < _ADVICE else _ADVICE)


@kernel
def copy_ranges(addresses: Ints, sizes: Ints, destinations: Ints, out: BytesOut) -> None:
    """Copies `sizes[i]` bytes from `addresses[i]` to `out[destinations[i]:]`."""
    for i in range(len(sizes)):
        if i + 1 < len(sizes):  # the processor cannot guess where the next range is
            for at in range(0, min(sizes[i + 1], 2 * _PAGE), 64):
                prefetch(addresses[i + 1] + at)
        source, part = array_at(addresses[i], sizes[i], np.uint8), out[destinations[i] :]
        for j in range(len(source)):
            part[j] = source[j]


@kernel
def hash_statuses(paths: Bytes, starts: Ints, hashes: IntsOut) -> None:
    """Hashes what `stat` says of each zero-terminated path at `starts`. The result is odd, so never 0.

    The layout of `struct stat` differs between systems, so all of it is hashed and none is interpreted.
    """
    status = np.empty(64, np.uint64)
    for i in range(len(starts)):
        status[:] = 0
        _stat(np.int64(paths.ctypes.data) + starts[i], np.int64(status.ctypes.data))
        mixed = np.uint64(0)
        for word in status:
            mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(32)
        hashes[i] = np.int64(mixed) | 1


@kernel
def read_ranges(descriptors: Ints, offsets: Ints, sizes: Ints, destinations: Ints, out: BytesOut) -> int:
    """Reads byte ranges of open files into `out`. Returns the first that was not read whole, or -1."""
    for i in range(len(offsets)):
        address = np.int64(out.ctypes.data) + destinations[i]
        if _pread(np.int32(descriptors[i]), address, sizes[i], offsets[i]) != sizes[i]:
            return i
    return -1
