"""System calls for many spans at once, so that a batch costs one release of the GIL. POSIX only."""

import mmap

import numba
import numpy as np

from fastloader_kernels._compile import BytesOut, Ints, Table, helper, kernel
from fastloader_kernels.pieces import Pieces, last_at_most
from fastloader_kernels.rows import FIRST, MASK, TOKENS

_int, _long = numba.types.int32, numba.types.int64
_madvise = numba.types.ExternalFunction("madvise", _int(_long, _long, _int))
_pread = numba.types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_PAGE, _WILLNEED = mmap.PAGESIZE, mmap.MADV_WILLNEED


@helper
def _will_need(address: int, n_bytes: int) -> None:
    _madvise(address - address % _PAGE, n_bytes + address % _PAGE, np.int32(_WILLNEED))


@kernel
def announce_pieces(table: Table, itemsize: int, pieces: Pieces) -> None:
    """Has the system start reading the pages that hold the pieces, all at once and without waiting."""
    for piece in pieces:
        start, stop = piece["start"], piece["start"] + piece["length"] + 1
        shard = last_at_most(table[:-1, FIRST], start)
        while start < stop:
            n, offset = min(stop, table[shard + 1, FIRST]) - start, start - table[shard, FIRST]
            _will_need(table[shard, TOKENS] + offset * itemsize, n * itemsize)
            if table[shard, MASK]:
                _will_need(table[shard, MASK] + offset, n)
            start, shard = start + n, shard + 1


@kernel
def read_ranges(descriptors: Ints, offsets: Ints, sizes: Ints, destinations: Ints, out: BytesOut) -> int:
    """Reads byte ranges of open files into `out`. Returns the first that was not read whole, or -1."""
    for i in range(len(offsets)):
        address = np.int64(out.ctypes.data) + destinations[i]
        if _pread(np.int32(descriptors[i]), address, sizes[i], offsets[i]) != sizes[i]:
            return i
    return -1
