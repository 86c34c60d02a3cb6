"""Writes rows with their tokens at the stored width. `fastloader.samplers.compact.row_format` describes such a row."""

from typing import Any

import numpy as np

from fastloader_kernels._compile import AnyInts, AnyRowsOut, ByteRowsOut, Ints, Table, helper, lean_kernel
from fastloader_kernels._machine import LINE, array_at, copy_line, fence, prefetch, stream_line
from fastloader_kernels.extents import PAGES_AHEAD, TOKENS, run_at, touch_piece
from fastloader_kernels.pieces import Pieces, closes_row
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
    addresses: Table,
    pieces: Pieces,
    found: Ints,
    seq_len: int,
    targets_at: int,
    out: AnyRowsOut,
) -> int:
    """`copy_pieces` for compact rows, padded with 0. Returns the first piece with an id that `out` cannot hold, or -1.

    A row's inputs start at column 0, and its targets at `targets_at`. That is 1 if the pieces of each row follow each
    other in the corpus, `seq_len + 1` if they do not, and 0 for unshifted rows.
    """
    shift, stream, at = int(targets_at > 0), out.nbytes >= STREAM_BYTES, 0
    for i in range(len(pieces)):
        touch_piece(extents, addresses, pieces, found, i + PAGES_AHEAD, like.itemsize)
        upcoming = touch_piece(extents, addresses, pieces, found, i + 1, like.itemsize)
        row, start, length = out[pieces[i]["row"]], pieces[i]["start"], pieces[i]["length"]
        extent, done = found[i], 0
        while length and done <= length:
            store, offset, n = run_at(extents, extent, start + done, start + length + 1)
            if addresses[store, TOKENS]:
                tokens = array_at(addresses[store, TOKENS] + offset * like.itemsize, n, like)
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
        at += length + 1 - shift
        if closes_row(pieces, i):
            set_all(row[at + (targets_at == 1 and at > 0) : seq_len + shift], 0)
            if targets_at > 1:
                set_all(row[targets_at + at : targets_at + seq_len], 0)
            at = 0
    fence()
    return -1


@lean_kernel
def describe_compact(pieces: Pieces, lead: int, starts_at: int, length_at: int, pad_at: int, out: ByteRowsOut) -> None:
    """Writes each row's length and `pad_id`, and sets a bit where each piece starts, unless `starts_at` is negative.

    The places are in bytes, and the bits must be 0 at first. `lead` is as for `describe_pieces`.
    """
    at = 0
    for i in range(len(pieces)):
        row, end = out[pieces[i]["row"]], at + lead + pieces[i]["length"]
        if starts_at >= 0 and end > at:
            row[starts_at + (at >> 3)] |= np.uint8(1 << (at & 7))
        at = end
        if closes_row(pieces, i):
            for byte in range(4):
                row[length_at + byte], row[pad_at + byte] = at >> 8 * byte, pieces[i]["pad_id"] >> 8 * byte
            at = 0
