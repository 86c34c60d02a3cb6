"""The compiled loops, for calls from `@njit` code.

They check nothing: each docstring gives the preconditions, and breaking one corrupts memory.
Arrays must be C-contiguous and aligned.
"""

from typing import Any

import numpy as np

from fastloader_kernels._compile import AnyInts, ByteRows, ByteRowsOut, Ints, MasksOut, RowsOut, kernel
from fastloader_kernels.audio import frame_boundaries_into, pool_matrix_into
from fastloader_kernels.columns import copy_entries, repeat_entries_into
from fastloader_kernels.extents import FIRST
from fastloader_kernels.order import derive_key, draw_below, permute_index, unpermute_index
from fastloader_kernels.packing import locate_packed
from fastloader_kernels.patterns import match_pattern_into
from fastloader_kernels.pieces import PIECE, SEGMENT, Pieces, lay_out
from fastloader_kernels.rows import copy_segments, describe_segments, gather_windows_into

__all__ = [
    "PIECE",
    "copy_entries_into",
    "derive_key",
    "draw_below",
    "frame_boundaries_into",
    "gather_windows_into",
    "locate_packed",
    "match_pattern_into",
    "pack_rows_into",
    "permute_index",
    "pool_matrix_into",
    "repeat_entries_into",
    "unpermute_index",
]


@kernel
def pack_rows_into(
    tokens: AnyInts,
    pieces: Pieces,
    inputs: RowsOut,
    targets: RowsOut,
    segment_ids: RowsOut,
    positions: RowsOut,
    loss_mask: MasksOut,
) -> int:
    """Fills each row that `pieces` (dtype `PIECE`) names with its pieces side by side, then padding.

    Needs outputs of one shape; the pieces of a row adjacent and no longer in sum than the row; and
    `0 <= start` and `start + length < len(tokens)`. Returns the first piece with an id beyond int32, or -1.
    """
    extents: Any = np.zeros((3, 2), np.int64)
    addresses: Any = np.zeros((2, 1), np.int64)  # of the tokens, and of no loss mask
    segments, found = np.empty(len(pieces), SEGMENT), np.zeros(len(pieces), np.int64)
    extents[FIRST, 1], addresses[0, 0] = len(tokens), tokens.ctypes.data
    lay_out(pieces, inputs.shape[1], 0, 1, segments)
    describe_segments(
        extents, addresses[1], segments, found, loss_mask, loss_mask[:0], segment_ids, positions, positions[:0]
    )
    return copy_segments(tokens, extents, addresses[0], segments, found, inputs, targets)


@kernel
def copy_entries_into(entries: ByteRows, starts: Ints, slots: Ints, counts: Ints, out: ByteRowsOut) -> None:
    """Copies `counts[i]` entries from `entries[starts[i]:]` to `out[slots[i]:]`.

    Needs both arrays as uint8 `[n, bytes in an entry]`, and every range within its array.
    """
    extents: Any = np.zeros((3, 2), np.int64)
    addresses: Any = np.zeros(1, np.int64)
    extents[FIRST, 1], addresses[0] = len(entries), entries.ctypes.data
    copy_entries(extents, addresses, starts, slots, counts, out)
