"""Copies pieces out of token memory into the fields of rows.

Token memory is described by a *shard table*, int64 `[shards + 1, 3]`: each shard's first position,
the address of its tokens, and the address of its loss mask (a byte a token) or 0. The last entry
holds only the total. Shards are not empty, and pieces may cross them.

Loops run over slices from index 0, because Numba does not vectorise `tokens[start + j]`.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import AnyInts, Ints, MasksOut, RowsOut, Table, helper, kernel
from fastloader_kernels._machine import LINE, fence, pointer, prefetch, stream_line, widen_line
from fastloader_kernels.pieces import CUT, RESET, Pieces, last_at_most

FIRST, TOKENS, MASK = range(3)

_STREAM_BYTES = 8 << 20  # targets this large will not stay in the cache anyway


def table_of(tokens: NDArray[Any], mask: NDArray[Any] | None = None) -> NDArray[np.int64]:
    """The shard table of one contiguous array. The caller keeps the arrays alive."""
    first = [0, tokens.ctypes.data, 0 if mask is None else mask.ctypes.data]
    return np.array([first, [len(tokens), 0, 0]], np.int64)


@helper
def _copy_pairs(tokens: Any, inputs: Any, targets: Any, upcoming: int, stream: bool) -> bool:
    """Widens `tokens[:-1]` and `tokens[1:]`, and says whether every id fitted int32.

    The processor cannot guess where the next piece lies, so that memory, at address `upcoming`, is fetched
    meanwhile. With `stream`, targets go straight to memory, which saves reading what they overwrite.
    Streaming the inputs too measures slower.
    """
    n = len(inputs)
    y_at: Any = np.int64(targets.ctypes.data)
    head = min(n, -y_at // 4 % LINE)
    tail = n - (n - head) % LINE
    if stream:  # two loops, because LLVM would merge two stores in one into an ordinary store
        for j in range(head, tail, LINE):
            prefetch(upcoming + j * tokens.itemsize)
            widen_line(inputs, j, tokens, j)
            stream_line(targets, j, tokens, j + 1)
    else:
        for j in range(head, tail, LINE):
            prefetch(upcoming + j * tokens.itemsize)
            widen_line(inputs, j, tokens, j)
            widen_line(targets, j, tokens, j + 1)
    for j in range(head + n - tail):
        at = j if j < head else j - head + tail
        inputs[at], targets[at] = tokens[at], tokens[at + 1]
    lost = False
    for j in range(n + 1):  # compiled away for narrow dtypes
        lost |= tokens[j] != np.int32(tokens[j])
    return not lost


@kernel
def gather_windows_into(tokens: AnyInts, starts: Ints, inputs: RowsOut, targets: RowsOut) -> int:
    """Fills row `i` of `inputs` from `starts[i]` and of `targets` from one token later.

    Needs both outputs `[len(starts), seq_len]` and `0 <= starts[i] < len(tokens) - seq_len`.
    Returns the first row with an id beyond int32, or -1.
    """
    for i in range(len(starts)):
        upcoming = np.int64(tokens.ctypes.data) + starts[min(i + 1, len(starts) - 1)] * tokens.itemsize
        if not _copy_pairs(tokens[starts[i] :], inputs[i], targets[i], upcoming, False):
            return i
    return -1


@helper
def _closes_row(pieces: Pieces, i: int) -> bool:
    return i + 1 == len(pieces) or pieces[i + 1]["row"] != pieces[i]["row"]


@helper
def _set(values: Any, value: Any) -> None:
    for j in range(len(values)):
        values[j] = value


@kernel
def copy_pieces(like: AnyInts, table: Table, pieces: Pieces, inputs: RowsOut, targets: RowsOut) -> int:
    """Writes the pieces of each row side by side, then padding. `like` gives the tokens' dtype.

    Needs `start + length` below the table's total, and the pieces of a row to fit it.
    Returns the first piece with an id beyond int32, or -1.
    """
    firsts, stream = table[:-1, FIRST], targets.nbytes >= _STREAM_BYTES
    at = 0
    for i in range(len(pieces)):
        row, start, left = pieces[i]["row"], pieces[i]["start"], pieces[i]["length"]
        later = pieces[min(i + 1, len(pieces) - 1)]["start"]
        shard = last_at_most(firsts, later)
        upcoming = table[shard, TOKENS] + (later - firsts[shard]) * like.itemsize
        shard = last_at_most(firsts, start)
        while left:
            held = table[shard + 1, FIRST] - start
            address = table[shard, TOKENS] + (start - firsts[shard]) * like.itemsize
            tokens = numba.carray(pointer(address), held, like.dtype)
            n = min(left, held - 1)
            if not _copy_pairs(tokens, inputs[row, at : at + n], targets[row, at : at + n], upcoming, stream):
                return i
            if n < left:  # this pair has its input in one shard and its target in the next
                shard += 1
                target = numba.carray(pointer(table[shard, TOKENS]), 1, like.dtype)[0]
                if target != np.int32(target):
                    return i
                inputs[row, at + n] = tokens[n]
                targets[row, at + n] = target
                n += 1
            at, start, left = at + n, start + n, left - n
        if _closes_row(pieces, i):
            _set(inputs[row, at:], pieces[i]["pad_id"])
            _set(targets[row, at:], pieces[i]["pad_id"])
            at = 0
    fence()
    return -1


@helper
def _copy_mask(table: Table, start: int, out: Any) -> None:
    shard = last_at_most(table[:-1, FIRST], start)
    while len(out):
        n = min(len(out), table[shard + 1, FIRST] - start)
        if table[shard, MASK]:
            mask = numba.carray(pointer(table[shard, MASK] + start - table[shard, FIRST]), n, np.uint8)
            for j in range(n):
                out[j] = mask[j] != 0
        else:
            _set(out[:n], True)
        out, start, shard = out[n:], start + n, shard + 1


@kernel
def describe_pieces(
    table: Table,
    pieces: Pieces,
    loss_mask: MasksOut,
    reset: MasksOut,
    segment_ids: RowsOut,
    positions: RowsOut,
    cu_seqlens: RowsOut,
) -> None:
    """Writes the fields that describe what `copy_pieces` wrote. An output with no rows is left out.

    Needs `segment_ids` and `positions` both or neither, and no more pieces in a row than `cu_seqlens` holds.
    """
    at = segment = 0
    for i in range(len(pieces)):
        piece = pieces[i]
        row, end = piece["row"], at + piece["length"]
        if len(reset) and at == 0:
            _set(reset[row], False)
        if end > at:
            segment += 1
            if len(loss_mask):
                _copy_mask(table, piece["start"] + 1, loss_mask[row, at:end])
                if piece["flags"] & CUT:
                    loss_mask[row, end - 1] = False
            if len(reset) and piece["flags"] & RESET:
                reset[row, at] = True
            if len(segment_ids):
                ids, counts = segment_ids[row, at:end], positions[row, at:end]
                for j in range(len(ids)):
                    ids[j] = segment
                    counts[j] = j
            if len(cu_seqlens):
                cu_seqlens[row, segment] = end
        at = end
        if _closes_row(pieces, i):
            if len(loss_mask):
                _set(loss_mask[row, at:], False)
            if len(segment_ids):
                _set(segment_ids[row, at:], 0)
                _set(positions[row, at:], 0)
            if len(cu_seqlens):
                cu_seqlens[row, 0] = 0
                _set(cu_seqlens[row, segment + 1 :], at)
            at = segment = 0


_NO_MASKS, _NO_ROWS = np.empty((0, 0), np.bool_), np.empty((0, 0), np.int32)


def fill_rows(like: NDArray[Any], table: Table, pieces: Pieces, out: Any) -> int:
    """Runs both kernels for the fields that the mapping `out` has. Returns what `copy_pieces` does."""
    failed = copy_pieces(like, table, pieces, out["inputs"], out["targets"])
    if "loss_mask" in out:  # every other describing field comes with this one
        masks = out["loss_mask"], out.get("reset", _NO_MASKS)
        numbers = (out.get(name, _NO_ROWS) for name in ("segment_ids", "positions", "cu_seqlens"))
        describe_pieces(table, pieces, *masks, *numbers)
    return failed


def packed_fields(seq_len: int, max_segments: int | None) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each field of a packed row."""
    fields: dict[str, tuple[tuple[int, ...], Any]] = dict.fromkeys(
        ("inputs", "targets", "segment_ids", "positions"), ((seq_len,), np.int32)
    )
    fields["loss_mask"] = (seq_len,), np.bool_
    if max_segments is not None:
        fields["cu_seqlens"] = (max_segments + 1,), np.int32
    return fields
