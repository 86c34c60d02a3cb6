"""Writes rows with their tokens at the stored width. `fastloader.samplers.compact` describes such a row."""

from typing import Any

import numba
import numpy as np

from fastloader_kernels._compile import AnyInts, AnyRowsOut, ByteRowsOut, Ints, Table, helper, kernel
from fastloader_kernels._machine import LINE, copy_line, pointer, prefetch
from fastloader_kernels.extents import TOKENS, address_of_piece, run_at
from fastloader_kernels.pieces import Pieces, closes_row
from fastloader_kernels.rows import set_all


@helper
def _copy(tokens: Any, out: Any, upcoming: int) -> None:
    """Copies to the start of `out`, and meanwhile fetches as many tokens from the address `upcoming`."""
    whole = len(tokens) - len(tokens) % LINE
    for j in range(0, whole, LINE):
        prefetch(upcoming + j * tokens.itemsize)
        copy_line(out, j, tokens, j)
    for j in range(whole, len(tokens)):
        out[j] = tokens[j]


@kernel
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
    shift, at = int(targets_at > 0), 0
    for i in range(len(pieces)):
        upcoming = address_of_piece(extents, addresses, pieces, found, i + 1, like.itemsize)
        row, start, length = out[pieces[i]["row"]], pieces[i]["start"], pieces[i]["length"]
        extent, done = found[i], 0
        while length and done <= length:
            store, offset, n = run_at(extents, extent, start + done, start + length + 1)
            if addresses[store, TOKENS]:
                tokens = numba.carray(pointer(addresses[store, TOKENS] + offset * like.itemsize), n, like.dtype)
                _copy(tokens, row[at + done :], upcoming)
                if targets_at > 1:
                    skipped = int(done == 0)
                    _copy(tokens[skipped:], row[targets_at + at + done + skipped - 1 :], upcoming)
                lost = False
                for j in range(n):  # compiled away where nothing can be lost
                    lost |= tokens[j] != out.dtype.type(tokens[j])
                if lost:
                    return i
            extent, done = extent + 1, done + n
        at += length + 1 - shift
        if closes_row(pieces, i):
            set_all(row[at + shift * (at > 0) : seq_len + shift], 0)
            if targets_at > 1:
                set_all(row[targets_at + at : targets_at + seq_len], 0)
            at = 0
    return -1


@kernel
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
