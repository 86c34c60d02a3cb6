"""The two tables that tell a kernel where the tokens of a corpus are.

The *extent table*, int64 `[3, extents + 1]`, cuts the corpus into runs of tokens that lie side by side in one
store. For each run it has the position in the corpus (`FIRST`), the store's number (`STORE`) and the position in that
store (`OFFSET`). The last column holds only the total. No extent is empty, and a piece may cross several.

The *address table*, int64 `[stores, 3]`, has for each store the address of its tokens, the address of its loss mask
(a byte a token) or 0, and the bytes in a token.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, IntsOut, Table, helper, kernel
from fastloader_kernels._machine import prefetch
from fastloader_kernels.pieces import Pieces

FIRST, STORE, OFFSET = range(3)
TOKENS, MASK, ITEMSIZE = range(3)
PAGES_AHEAD = 4


def whole_store(n_tokens: int) -> Table:
    """The extent table of all of store 0."""
    return np.array([[0, n_tokens], [0, 0], [0, 0]], np.int64)


def addresses_of(tokens: NDArray[Any], mask: NDArray[Any] | None = None) -> Table:
    """The address table of one contiguous array. The caller keeps the arrays alive."""
    return np.array([[tokens.ctypes.data, 0 if mask is None else mask.ctypes.data, tokens.itemsize]], np.int64)


@kernel
def _search(extents: Table, pieces: Pieces, found: IntsOut) -> None:
    """Fills `found`, which starts as zeros, with the extent in which each piece starts.

    A selection can have millions of extents, so most steps of a binary search miss the cache. Running all the
    searches side by side lets the processor overlap the misses.
    """
    size = extents.shape[1] - 1
    while size > 1:
        half = size >> 1
        for i in range(len(pieces)):
            found[i] += half * (extents[FIRST, found[i] + half] <= pieces[i]["start"])
        size -= half


def find_extents(extents: Table, pieces: Pieces) -> Ints:
    """The extent in which each piece starts. A corpus of one extent needs no kernel, so none is compiled for it."""
    found = np.zeros(len(pieces), np.int64)
    if extents.shape[1] > 2:
        _search(extents, pieces, found)
    return found


@helper
def run_at(extents: Table, extent: int, start: int, stop: int) -> tuple[int, int, int]:
    """The store, offset and length of the part of tokens `[start, stop)` that lies in `extent`, which holds `start`."""
    offset = extents[OFFSET, extent] + start - extents[FIRST, extent]
    end = extents[FIRST, extent + 1]
    return extents[STORE, extent], offset, (stop if stop < end else end) - start


@helper
def touch_piece(extents: Table, addresses: Table, pieces: Pieces, found: Ints, i: int, itemsize: int) -> Any:
    """Prefetches both ends of piece `i`, or of the first if there is no such piece, and returns its address.

    Looking up a page takes longer than copying it, so that is started `PAGES_AHEAD` pieces early.
    """
    at = np.uint64(i * (i < len(pieces)))
    piece, extent = pieces[at], np.uint64(found[at])
    offset = extents[OFFSET, extent] + piece["start"] - extents[FIRST, extent]
    address = addresses[extents[STORE, extent], TOKENS] + offset * itemsize
    prefetch(address)
    prefetch(address + piece["length"] * itemsize)
    return address
