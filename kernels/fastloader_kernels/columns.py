"""Copies the entries of columns into rows. An entry is any number of bytes, so one kernel serves every dtype.

`out` is `[slots, width]` bytes: all slots of all rows, end to end. Run `i` is the `counts[i]` slots from `slots[i]`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import ByteRows, ByteRowsOut, Ints, Table, TableOut, helper, lean_kernel
from fastloader_kernels._machine import LINE, array_at, copy_line, fence, prefetch, stream_line
from fastloader_kernels.extents import FIRST, run_at
from fastloader_kernels.pieces import Segments, last_at_most
from fastloader_kernels.rows import STREAM_BYTES, set_all

# The rows of the table from `list_slots`: a segment's row, its run, and the runs of padding before and after it.
ROW, SLOT, COUNT, EMPTY, N_EMPTY, TABLE_ROWS = 0, 1, 2, 3, 5, 7
_AHEAD = 4096  # bytes
_NEVER: Any = np.False_  # Numba gives a plain False a type of its own, for which it would compile `_copy` again


def as_bytes(array: NDArray[Any], width: int) -> NDArray[np.uint8]:
    """Views a contiguous array as `[entries, width]` bytes."""
    return array.reshape(-1).view(np.uint8).reshape(-1, width)


@helper
def _copy(source: Any, out: Any, upcoming: int, stream: bool) -> None:
    """The processor does not fetch across pages, so this does: in `source`, and then at the address `upcoming`."""
    n = len(source)
    out_at: Any = np.int64(out.ctypes.data)
    source_at: Any = np.int64(source.ctypes.data)
    head = -out_at % LINE if n >= LINE else n
    tail = n - (n - head) % LINE
    for j in range(head):
        out[j] = source[j]
    if stream:  # two loops, because LLVM would merge two stores in one into an ordinary store
        for j in range(head, tail, LINE):
            ahead = source_at if j + _AHEAD < n else upcoming - n
            prefetch(ahead + j + _AHEAD)
            stream_line(out, j, source, j)
    else:
        for j in range(head, tail, LINE):
            copy_line(out, j, source, j)
    for j in range(np.uint64(tail), np.uint64(n)):
        out[j] = source[j]


@lean_kernel
def list_slots(segments: Segments, where: Ints, seq_len: int, sides: int, out: TableOut) -> None:
    """Writes a column of `out` for each segment, whose row `i` goes to row `where[i]`. Each side is a row of slots."""
    for i in range(len(segments)):
        segment = segments[i]
        out[ROW, i] = where[segment["row"] // sides] * sides + segment["row"] % sides
        first, opens = out[ROW, i] * seq_len, i == 0 or segments[i - 1]["row"] != segment["row"]
        out[SLOT, i], out[COUNT, i] = first + segment["slot"], segment["end"] - segment["slot"]
        out[EMPTY, i], out[N_EMPTY, i] = first, segment["slot"] * opens
        out[EMPTY + 1, i], out[N_EMPTY + 1, i] = first + segment["end"], segment["limit"] - segment["end"]


@lean_kernel
def copy_entries(extents: Table, addresses: Ints, starts: Ints, slots: Ints, counts: Ints, out: ByteRowsOut) -> None:
    """Fills run `i` with consecutive entries from position `starts[i]`. `extents` describes the two tables."""
    width, stream = out.shape[1], out.nbytes >= STREAM_BYTES
    source = target = size = 0  # each copy waits until the next is found, whose memory it then prefetches
    for i in range(len(counts)):
        extent, done = last_at_most(extents[FIRST], starts[i]), 0
        while done < counts[i]:
            store, offset, n = run_at(extents, extent, starts[i] + done, starts[i] + counts[i])
            upcoming = addresses[store] + offset * width
            prefetch(upcoming)
            _copy(array_at(source, size, np.uint8), array_at(target, size, np.uint8), upcoming, stream)
            source, target, size = upcoming, np.int64(out.ctypes.data) + (slots[i] + done) * width, n * width
            extent, done = extent + 1, done + n
    _copy(array_at(source, size, np.uint8), array_at(target, size, np.uint8), source, stream)
    fence()


@lean_kernel
def repeat_entries_into(entries: ByteRows, slots: Ints, counts: Ints, out: ByteRowsOut) -> None:
    """Fills every slot of run `i` with `entries[i]`, or with `entries[0]` if there is only one entry."""
    width = out.shape[1]
    for i in range(len(counts)):
        source = np.int64(entries.ctypes.data) + (i if len(entries) > 1 else 0) * width
        size, target = counts[i] * width, np.int64(out.ctypes.data) + slots[i] * width
        if width == 4 and (source | target) % 4 == 0:  # the usual case, which vectorises
            set_all(array_at(target, counts[i], np.uint32), array_at(source, 1, np.uint32)[0])
            continue
        done, n = 0, width
        while done < size:  # after the first entry, it doubles what it has written
            _copy(array_at(source, n, np.uint8), array_at(target + done, n, np.uint8), source, _NEVER)
            source, done = target, done + n
            n = done if done < size - done else size - done
