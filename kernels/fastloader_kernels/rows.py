"""Writes segments to the fields of rows. `extents` describes the tables that these kernels take.

Loops run over slices from index 0, or over unsigned indices, because Numba does not vectorise `tokens[start + j]`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import (
    FALSE,
    ZERO,
    AnyInts,
    Ints,
    MasksOut,
    RowsOut,
    Table,
    TableOut,
    helper,
    lean_kernel,
)
from fastloader_kernels._machine import LINE, array_at, copy_line, fence, prefetch, stream_line
from fastloader_kernels.extents import address_of, run_at, touch_ahead, whole_store
from fastloader_kernels.pieces import CUT, RESET, Pieces, Segments, segments_of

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
    head = ((-y_at >> 2 + targets.itemsize // 8) - at) % _PAIRS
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
def copy_segments(
    like: AnyInts, extents: Table, addresses: Ints, segments: Segments, found: Ints, inputs: RowsOut, targets: RowsOut
) -> int:
    """Writes the tokens of each segment, and the padding after it. `like` is any array of the tokens' dtype.

    `found` is the result of `find_extents`. Stores at address 0 are skipped, so a corpus of several dtypes takes one
    call for each. Requires `start + length` below the extent table's total.
    Returns the first segment with an id beyond int32, or -1.
    """
    stream = targets.nbytes >= STREAM_BYTES
    for i in range(len(segments)):
        upcoming = touch_ahead(extents, addresses, segments, found, i, like.itemsize)
        segment = segments[i]
        start, length, x, y = segment["start"], segment["length"], inputs[segment["row"]], targets[segment["row"]]
        extent, done = found[i], 0
        while length and done <= length:
            store, offset, n = run_at(extents, extent, start + done, start + length + 1)
            if addresses[store]:
                tokens = array_at(addresses[store] + offset * like.itemsize, n, like)
                first = segment["slot"] + done
                if not _copy_pairs(tokens, x, y, first, upcoming, stream):
                    return i
                # Where a piece crosses extents, one pair has its input in one and its target in the next.
                if done:
                    y[first - 1] = tokens[0]
                if done + n <= length:
                    x[first + n - 1] = tokens[n - 1]
            extent, done = extent + 1, done + n
        pad_id = segment["pad_id"]
        for j in range(np.uint64(segment["end"]), np.uint64(segment["limit"])):
            x[j] = y[j] = pad_id
    fence()
    return -1


@lean_kernel
def copy_wide(
    like: AnyInts, extents: Table, addresses: Ints, segments: Segments, found: Ints, inputs: TableOut, targets: TableOut
) -> int:
    """`copy_segments` for rows of int64. It still refuses an id beyond int32."""
    rows: Any = inputs, targets
    return copy_segments(like, extents, addresses, segments, found, rows[0], rows[1])


@lean_kernel
def copy_unshifted(
    like: AnyInts, extents: Table, addresses: Ints, segments: Segments, found: Ints, out: RowsOut
) -> int:
    """`copy_segments` for rows that hold all `length + 1` tokens of each piece, once."""
    for i in range(len(segments)):
        touch_ahead(extents, addresses, segments, found, i, like.itemsize)
        segment = segments[i]
        row, start, at, extent = out[segment["row"]], segment["start"], segment["slot"], found[i]
        stop = start + segment["end"] - at
        while start < stop:
            store, offset, n = run_at(extents, extent, start, stop)
            if addresses[store]:
                tokens = array_at(addresses[store] + offset * like.itemsize, n, like)
                slots, lost = row[at : at + n], False
                for j in range(n):
                    slots[j] = tokens[j]
                    lost |= tokens[j] != np.int32(tokens[j])
                if lost:
                    return i
            extent, start, at = extent + 1, start + n, at + n
        set_all(row[segment["end"] : segment["limit"]], segment["pad_id"])
    return -1


@helper
def _copy_mask(extents: Table, masks: Ints, extent: int, start: int, out: Any) -> None:
    """Copies the loss mask from position `start`, which is in `extent` or just past its end."""
    while len(out):
        store, offset, n = run_at(extents, extent, start, start + len(out))
        if masks[store]:
            mask = array_at(masks[store] + offset, n, np.uint8)
            for j in range(n):
                out[j] = mask[j] != 0
        else:
            set_all(out[:n], not FALSE)
        out, start, extent = out[n:], start + n, extent + 1


@lean_kernel
def describe_segments(
    extents: Table,
    masks: Ints,
    segments: Segments,
    found: Ints,
    loss_mask: MasksOut,
    reset: MasksOut,
    segment_ids: RowsOut,
    positions: RowsOut,
    cu_seqlens: RowsOut,
) -> None:
    """Writes the fields that describe the tokens. An output with no rows is left out, but `loss_mask` is required.

    `masks` is the address table of the loss mask. Requires no more segments in a row than `cu_seqlens` holds.
    """
    for i in range(len(segments)):
        segment = segments[i]
        row, slot, end, limit = segment["row"], segment["slot"], segment["end"], segment["limit"]
        first_target = end - segment["length"]  # in an unshifted row, a segment's first token is not predicted
        set_all(loss_mask[row, slot:first_target], FALSE)
        _copy_mask(extents, masks, found[i], segment["start"] + 1, loss_mask[row, first_target:end])
        set_all(loss_mask[row, end:limit], FALSE)
        if end > slot and segment["flags"] & CUT:
            loss_mask[row, end - 1] = False
        if len(reset):
            set_all(reset[row, slot:limit], FALSE)
            if end > slot and segment["flags"] & RESET:
                reset[row, slot] = True
        if len(segment_ids):
            set_all(segment_ids[row, slot:end], segment["number"])
            set_all(segment_ids[row, end:limit], ZERO)
        if len(positions):
            counts = positions[row, slot:end]
            for j in range(len(counts)):
                counts[j] = j
            set_all(positions[row, end:limit], ZERO)
        if len(cu_seqlens):
            cu_seqlens[row, 0], cu_seqlens[row, segment["number"]] = 0, limit
            if limit == loss_mask.shape[1]:  # the row's last segment
                set_all(cu_seqlens[row, segment["number"] :], end)


_NO_MASKS, _NO_ROWS = np.empty((0, 0), np.bool_), np.empty((0, 0), np.int32)


def describe_rows(extents: Table, masks: Ints, segments: Segments, found: Ints, out: Any) -> None:
    """Runs `describe_segments` for the fields that the mapping `out` has."""
    if "loss_mask" in out:  # a row without this field has none of the others
        numbers = (out.get(name, _NO_ROWS) for name in ("segment_ids", "positions", "cu_seqlens"))
        describe_segments(extents, masks, segments, found, out["loss_mask"], out.get("reset", _NO_MASKS), *numbers)


def fill_rows(tokens: NDArray[Any], mask: NDArray[Any] | None, pieces: Pieces, out: Any) -> int:
    """Fills all fields from pieces of one array. Returns the first piece with an id beyond int32, or -1."""
    extents, found = whole_store(len(tokens)), np.zeros(len(pieces), np.int64)
    segments = segments_of(pieces, out["inputs"].shape[1])
    describe_rows(extents, address_of(mask), segments, found, out)
    return copy_segments(tokens, extents, address_of(tokens), segments, found, out["inputs"], out["targets"])


def packed_fields(seq_len: int, max_segments: int | None, shift: bool = True) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each field of a packed row."""
    names = *(("inputs", "targets") if shift else ("tokens",)), "segment_ids", "positions"
    fields: dict[str, tuple[tuple[int, ...], Any]] = dict.fromkeys(names, ((seq_len,), np.int32))
    fields["loss_mask"] = (seq_len,), np.bool_
    if max_segments is not None:
        fields["cu_seqlens"] = (max_segments + 1,), np.int32
    return fields
