"""Copies pieces out of token memory into the fields of rows. `extents` describes the tables that these take.

Loops run over slices from index 0, or over unsigned indices, because Numba does not vectorise `tokens[start + j]`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import AnyInts, Ints, MasksOut, RowsOut, Table, helper, lean_kernel
from fastloader_kernels._machine import LINE, array_at, copy_line, fence, prefetch, stream_line
from fastloader_kernels.extents import (
    MASK,
    PAGES_AHEAD,
    TOKENS,
    addresses_of,
    run_at,
    touch_piece,
    whole_store,
)
from fastloader_kernels.pieces import CUT, RESET, Pieces, closes_row

STREAM_BYTES = 8 << 20  # an output this large will not stay in the cache anyway
_PAIRS = LINE // 4


@helper
def _copy_pairs(tokens: Any, inputs: Any, targets: Any, at: int, upcoming: int, stream: bool) -> bool:
    """Widens `tokens[:-1]` and `tokens[1:]` into slots from `at` on, and says whether every id fitted int32.

    The processor cannot guess where the next piece lies, so that memory, at address `upcoming`, is fetched
    meanwhile. With `stream`, targets are written with non-temporal stores, which skip reading the old contents
    into the cache. Doing so for the inputs too is slower.
    """
    n = len(tokens) - 1
    y_at: Any = np.int64(targets.ctypes.data)
    head = (-y_at // 4 - at) % _PAIRS
    head = head if head < n else n
    tail = n - (n - head) % _PAIRS
    if stream:  # two loops, because LLVM would merge two stores in one into an ordinary store
        for j in range(head, tail, _PAIRS):
            prefetch(upcoming + j * tokens.itemsize)
            copy_line(inputs, at + j, tokens, j)
            stream_line(targets, at + j, tokens, j + 1)
    else:
        for j in range(head, tail, _PAIRS):
            prefetch(upcoming + j * tokens.itemsize)
            copy_line(inputs, at + j, tokens, j)
            copy_line(targets, at + j, tokens, j + 1)
    for j in range(head + n - tail):
        k = j if j < head else j - head + tail
        inputs[at + k], targets[at + k] = tokens[k], tokens[k + 1]
    lost = False
    for j in range(n + 1):  # compiled away for narrow dtypes
        lost |= tokens[j] != np.int32(tokens[j])
    return not lost


@lean_kernel
def gather_windows_into(tokens: AnyInts, starts: Ints, inputs: RowsOut, targets: RowsOut) -> int:
    """Fills row `i` of `inputs` from `starts[i]` and of `targets` from one token later.

    Needs both outputs `[len(starts), seq_len]` and `0 <= starts[i] < len(tokens) - seq_len`.
    Returns the first row with an id beyond int32, or -1.
    """
    for i in range(len(starts)):
        upcoming = np.int64(tokens.ctypes.data) + starts[min(i + 1, len(starts) - 1)] * tokens.itemsize
        if not _copy_pairs(
            tokens[starts[i] : starts[i] + inputs.shape[1] + 1], inputs[i], targets[i], 0, upcoming, False
        ):
            return i
    return -1


@helper
def set_all(values: Any, value: Any) -> None:
    for j in range(len(values)):
        values[j] = value


@lean_kernel
def copy_pieces(
    like: AnyInts, extents: Table, addresses: Table, pieces: Pieces, found: Ints, inputs: RowsOut, targets: RowsOut
) -> int:
    """Writes the pieces of each row side by side, then padding. `like` gives the tokens' dtype.

    `found` is what `find_extents` gives.
    Stores at address 0 are skipped, so a corpus of several dtypes takes one call for each.
    Needs `start + length` below the table's total, and the pieces of a row to fit it.
    Returns the first piece with an id beyond int32, or -1.
    """
    stream = targets.nbytes >= STREAM_BYTES
    at = 0
    for i in range(len(pieces)):
        touch_piece(extents, addresses, pieces, found, i + PAGES_AHEAD, like.itemsize)
        upcoming = touch_piece(extents, addresses, pieces, found, i + 1, like.itemsize)
        start, length = pieces[i]["start"], pieces[i]["length"]
        x, y = inputs[pieces[i]["row"]], targets[pieces[i]["row"]]
        extent, done = found[i], 0
        while length and done <= length:
            store, offset, n = run_at(extents, extent, start + done, start + length + 1)
            if addresses[store, TOKENS]:
                tokens = array_at(addresses[store, TOKENS] + offset * like.itemsize, n, like)
                first = at + done
                if not _copy_pairs(tokens, x, y, first, upcoming, stream):
                    return i
                # Where a piece crosses extents, one pair has its input in one and its target in the next.
                if done:
                    y[first - 1] = tokens[0]
                if done + n <= length:
                    x[first + n - 1] = tokens[n - 1]
            extent, done = extent + 1, done + n
        at += length
        if closes_row(pieces, i):
            pad_id = pieces[i]["pad_id"]
            for j in range(np.uint64(at), np.uint64(len(x))):
                x[j] = y[j] = pad_id
            at = 0
    fence()
    return -1


@lean_kernel
def copy_unshifted(like: AnyInts, extents: Table, addresses: Table, pieces: Pieces, found: Ints, out: RowsOut) -> int:
    """`copy_pieces` for rows that hold all `length + 1` tokens of each piece, once. No piece may be empty."""
    at = 0
    for i in range(len(pieces)):
        row, start, extent = pieces[i]["row"], pieces[i]["start"], found[i]
        stop = start + pieces[i]["length"] + 1
        while start < stop:
            store, offset, n = run_at(extents, extent, start, stop)
            if addresses[store, TOKENS]:
                tokens = array_at(addresses[store, TOKENS] + offset * like.itemsize, n, like)
                slots, lost = out[row, at : at + n], False
                for j in range(n):
                    slots[j] = tokens[j]
                    lost |= tokens[j] != np.int32(tokens[j])
                if lost:
                    return i
            extent, start, at = extent + 1, start + n, at + n
        if closes_row(pieces, i):
            set_all(out[row, at:], pieces[i]["pad_id"])
            at = 0
    return -1


@helper
def _copy_mask(extents: Table, addresses: Table, extent: int, start: int, out: Any) -> None:
    """Copies the mask from position `start`, which is in `extent` or just past its end."""
    while len(out):
        store, offset, n = run_at(extents, extent, start, start + len(out))
        if addresses[store, MASK]:
            mask = array_at(addresses[store, MASK] + offset, n, np.uint8)
            for j in range(n):
                out[j] = mask[j] != 0
        else:
            set_all(out[:n], True)
        out, start, extent = out[n:], start + n, extent + 1


@lean_kernel
def describe_pieces(
    extents: Table,
    addresses: Table,
    pieces: Pieces,
    found: Ints,
    lead: int,
    loss_mask: MasksOut,
    reset: MasksOut,
    segment_ids: RowsOut,
    positions: RowsOut,
    cu_seqlens: RowsOut,
) -> None:
    """Writes the fields that describe what `copy_pieces` wrote. An output with no rows is left out.

    `lead` is 0 or, after `copy_unshifted`, 1: the slots of each piece that come before its first target.
    Needs no more pieces in a row than `cu_seqlens` holds.
    """
    at = segment = 0
    for i in range(len(pieces)):
        piece = pieces[i]
        row, end = piece["row"], at + lead + piece["length"]
        if len(reset) and at == 0:
            set_all(reset[row], False)
        if end > at:
            segment += 1
            if len(loss_mask):
                if lead:
                    loss_mask[row, at] = False
                _copy_mask(extents, addresses, found[i], piece["start"] + 1, loss_mask[row, at + lead : end])
                if piece["flags"] & CUT:
                    loss_mask[row, end - 1] = False
            if len(reset) and piece["flags"] & RESET:
                reset[row, at] = True
            if len(segment_ids):
                set_all(segment_ids[row, at:end], segment)
            if len(positions):
                counts = positions[row, at:end]
                for j in range(len(counts)):
                    counts[j] = j
            if len(cu_seqlens):
                cu_seqlens[row, segment] = end
        at = end
        if closes_row(pieces, i):
            if len(loss_mask):
                set_all(loss_mask[row, at:], False)
            if len(segment_ids):
                set_all(segment_ids[row, at:], 0)
            if len(positions):
                set_all(positions[row, at:], 0)
            if len(cu_seqlens):
                cu_seqlens[row, 0] = 0
                set_all(cu_seqlens[row, segment + 1 :], at)
            at = segment = 0


_NO_MASKS, _NO_ROWS = np.empty((0, 0), np.bool_), np.empty((0, 0), np.int32)


def describe_rows(extents: Table, addresses: Table, pieces: Pieces, found: Ints, out: Any, shift: bool = True) -> None:
    """Runs `describe_pieces` for the fields that the mapping `out` has."""
    if "loss_mask" in out:  # a row without this field has none of the others
        masks = out["loss_mask"], out.get("reset", _NO_MASKS)
        numbers = (out.get(name, _NO_ROWS) for name in ("segment_ids", "positions", "cu_seqlens"))
        describe_pieces(extents, addresses, pieces, found, int(not shift), *masks, *numbers)


def fill_rows(tokens: NDArray[Any], mask: NDArray[Any] | None, pieces: Pieces, out: Any) -> int:
    """Runs both kernels on pieces of one array. Returns what `copy_pieces` does."""
    located = whole_store(len(tokens)), addresses_of(tokens, mask), pieces, np.zeros(len(pieces), np.int64)
    describe_rows(*located, out)
    return copy_pieces(tokens, *located, out["inputs"], out["targets"])


def packed_fields(seq_len: int, max_segments: int | None, shift: bool = True) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each field of a packed row."""
    names = *(("inputs", "targets") if shift else ("tokens",)), "segment_ids", "positions"
    fields: dict[str, tuple[tuple[int, ...], Any]] = dict.fromkeys(names, ((seq_len,), np.int32))
    fields["loss_mask"] = (seq_len,), np.bool_
    if max_segments is not None:
        fields["cu_seqlens"] = (max_segments + 1,), np.int32
    return fields
