"""The tables that tell a kernel where the tokens of a corpus are.

The *extent table*, int64 `[3, extents + 1]`, cuts the corpus into runs of tokens that lie side by side in one
store. For each run it has the position in the corpus (`FIRST`), the store's number (`STORE`) and the position in that
store (`OFFSET`). The last column holds only the total. No extent is empty, and a piece may cross several.

An *address table*, int64 `[stores]`, has the address of one array in each store: its tokens, or another array with an
entry for each token, such as the loss mask. The address is 0 where a store has no such array.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import ZERO, Ints, IntsOut, Table, helper, kernel
from fastloader_kernels._machine import LINE, prefetch
from fastloader_kernels.pieces import Segments

FIRST, STORE, OFFSET = range(3)
_BURST = 32


def whole_store(n_tokens: int) -> Table:
    """The extent table of all of store 0."""
    return np.array([[0, n_tokens], [0, 0], [0, 0]], np.int64)


def address_of(array: NDArray[Any] | None) -> Ints:
    """The address table of one store, from a contiguous array that the caller keeps alive."""
    return np.array([0 if array is None else array.ctypes.data], np.int64)


@kernel
def _search(extents: Table, segments: Segments, found: IntsOut) -> None:
    """Fills `found`, which starts as zeros, with the extent in which each segment's tokens start.

    A selection can have millions of extents, so most steps of a binary search miss the cache. Running all the
    searches side by side lets the processor overlap the misses.
    """
    size = extents.shape[1] - 1
    while size > 1:
        half = size >> 1
        for i in range(len(segments)):
            found[i] += half * (extents[FIRST, found[i] + half] <= segments[i]["start"])
        size -= half


def find_extents(extents: Table, segments: Segments) -> Ints:
    """Returns the extent of each segment's first token. For a corpus of one extent, no kernel is compiled."""
    found = np.zeros(len(segments), np.int64)
    if extents.shape[1] > 2:
        _search(extents, segments, found)
    return found


@helper
def run_at(extents: Table, extent: int, start: int, stop: int) -> tuple[int, int, int]:
    """The store, offset and length of the part of tokens `[start, stop)` that lies in `extent`, which holds `start`."""
    offset = extents[OFFSET, extent] + start - extents[FIRST, extent]
    end = extents[FIRST, extent + 1]
    return extents[STORE, extent], offset, (stop if stop < end else end) - start


@helper
def touch_ahead(extents: Table, addresses: Ints, segments: Segments, found: Ints, i: int, itemsize: int) -> Any:
    """To be called before copying each segment `i`. Returns the address of the next one's tokens, or any address.

    Looking up a page takes longer than copying a short segment. So every `_BURST` segments, this prefetches the start
    and end of as many later ones. Lookups overlap only in such a burst: between the stores of a copy, each one waits.
    """
    stop = i + 2 * _BURST if i % _BURST == 0 else i + 2
    upcoming = ZERO
    for k in range(np.uint64(i + 1), np.uint64(stop if stop < len(segments) else len(segments))):
        segment, extent = segments[k], np.uint64(found[k])
        offset = extents[OFFSET, extent] + segment["start"] - extents[FIRST, extent]
        address = addresses[np.uint64(extents[STORE, extent])] + offset * itemsize
        upcoming = upcoming or address
        prefetch(address)
        prefetch(address + LINE)
        prefetch(address + 2 * LINE)
        prefetch(address + segment["length"] * itemsize)
    return upcoming
