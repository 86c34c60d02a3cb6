"""Writes rows with their tokens at the stored width. `fastloader.samplers.compact.row_format` describes such a row."""

from typing import Any

import numpy as np

from fastloader_kernels._compile import AnyInts, AnyRowsOut, ByteRowsOut, Ints, Table, helper, lean_kernel
from fastloader_kernels._machine import LINE, array_at, copy_line, fence, prefetch, stream_line
from fastloader_kernels.extents import run_at, touch_ahead
from fastloader_kernels.pieces import Segments
from fastloader_kernels.rows import STREAM_BYTES, set_all


@helper
def _copy(tokens: Any, out: Any, upcoming: int, stream: bool) -> None:
    """Copies to the start of `out`. `upcoming` and `stream` are as for `_copy_pairs`."""
    n, step = len(tokens), LINE // out.itemsize
    out_at: Any = np.int64(out.ctypes.data)
    head = -out_at % LINE // out.itemsize
    head = head if head < n else n
    tail = n - (n - head) % step
    for j in range(head):
        out[j] = tokens[j]
    if stream:
        for j in range(head, tail, step):
            prefetch(upcoming + j * tokens.itemsize)
            stream_line(out, j, tokens, j)
    else:
        for j in range(head, tail, step):
            prefetch(upcoming + j * tokens.itemsize)
            copy_line(out, j, tokens, j)
    out, tokens = out[tail:], tokens[tail:]
    for j in range(len(tokens)):
        out[j] = tokens[j]


@lean_kernel
def copy_narrow(
    like: AnyInts,
    extents: Table,
    addresses: Ints,
    segments: Segments,
    found: Ints,
    seq_len: int,
    targets_at: int,
    out: AnyRowsOut,
) -> int:
    """`copy_segments` for compact rows, padded with 0. Returns the first segment with an id that `out` cannot hold.

    A row's inputs start at column 0, and its targets at `targets_at`. That is 1 if the pieces of each row follow each
    other in the corpus, `seq_len + 1` if they do not, and 0 for unshifted rows.
    """
    stream = out.nbytes >= STREAM_BYTES
    for i in range(len(segments)):
        upcoming = touch_ahead(extents, addresses, segments, found, i, like.itemsize)
        segment = segments[i]
        row, start, length = out[segment["row"]], segment["start"], segment["length"]
        at, end, limit = segment["slot"], segment["end"], segment["limit"]
        extent, done = found[i], 0
        while end > at and done <= length:
            store, offset, n = run_at(extents, extent, start + done, start + length + 1)
            if addresses[store]:
                tokens = array_at(addresses[store] + offset * like.itemsize, n, like)
                # Where targets lie apart, the slot after a piece's inputs is the next piece's, which the call for
                # another dtype may have written already.
                _copy(tokens[: length - done + (targets_at <= 1)], row[at + done :], upcoming, stream)
                if targets_at > 1:
                    skipped = int(done == 0)
                    _copy(tokens[skipped:], row[targets_at + at + done + skipped - 1 :], upcoming, stream)
                lost = False
                for j in range(n):  # compiled away where nothing can be lost
                    lost |= tokens[j] != out.dtype.type(tokens[j])
                if lost:
                    return i
            extent, done = extent + 1, done + n
        # A shifted row has one more column, for the last target. With `targets_at=1` that target follows the inputs.
        set_all(row[end + (targets_at == 1 and end > 0) : limit + (targets_at > 0 and limit == seq_len)], 0)
        if targets_at > 1:
            set_all(row[targets_at + end : targets_at + limit], 0)
    fence()
    return -1


@lean_kernel
def describe_compact(segments: Segments, starts_at: int, length_at: int, pad_at: int, out: ByteRowsOut) -> None:
    """Writes each row's length and `pad_id`, and sets a bit where each segment starts, unless `starts_at` is negative.

    The three offsets are in bytes, and the bits must be 0 at first.
    """
    for i in range(len(segments)):
        segment = segments[i]
        row, slot, end = out[segment["row"]], segment["slot"], segment["end"]
        if starts_at >= 0 and end > slot:
            row[starts_at + (slot >> 3)] |= np.uint8(1 << (slot & 7))
        for byte in range(4):  # the row's last segment writes last
            row[length_at + byte], row[pad_at + byte] = end >> 8 * byte, segment["pad_id"] >> 8 * byte


@lean_kernel
def mark_filled(segments: Segments, align: int, filled_at: int, length_at: int, out: ByteRowsOut) -> None:
    """Runs after `describe_compact`. Sets the bit of each filled slot, and rounds each length up to `align`."""
    for i in range(len(segments)):
        segment = segments[i]
        row, slot, end = out[segment["row"]], segment["slot"], segment["end"]
        bits = row[filled_at:]
        if end > slot:
            first, last = slot >> 3, (end - 1) >> 3
            head, tail = 255 << (slot & 7), 255 >> (-end & 7)
            set_all(bits[first + 1 : last], 255)
            bits[first] |= np.uint8(head & tail if first == last else head)
            bits[last] |= np.uint8(head & tail if first == last else tail)
        for byte in range(4):
            row[length_at + byte] = (end + -end % align) >> 8 * byte
