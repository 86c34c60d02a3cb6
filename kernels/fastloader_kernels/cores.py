"""The compiled loops, for calls from `@njit` code.

They check nothing: each docstring gives the preconditions, and breaking one corrupts memory.
Arrays must be C-contiguous and aligned.
"""

from typing import Any

import numpy as np

from fastloader_kernels._compile import AnyInts, MasksOut, RowsOut, kernel
from fastloader_kernels.audio import frame_boundaries_into, pool_matrix_into
from fastloader_kernels.extents import FIRST, TOKENS
from fastloader_kernels.order import derive_key, draw_below, permute_index, unpermute_index
from fastloader_kernels.packing import locate_packed
from fastloader_kernels.patterns import match_pattern_into
from fastloader_kernels.pieces import PIECE, Pieces
from fastloader_kernels.rows import copy_pieces, describe_pieces, gather_windows_into

__all__ = [
    "PIECE",
    "derive_key",
    "draw_below",
    "frame_boundaries_into",
    "gather_windows_into",
    "locate_packed",
    "match_pattern_into",
    "pack_rows_into",
    "permute_index",
    "pool_matrix_into",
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
    addresses: Any = np.zeros((1, 3), np.int64)
    found = np.zeros(len(pieces), np.int64)
    extents[FIRST, 1] = len(tokens)
    addresses[0, TOKENS] = tokens.ctypes.data
    describe_pieces(
        extents, addresses, pieces, found, 0, loss_mask, loss_mask[:0], segment_ids, positions, positions[:0]
    )
    return copy_pieces(tokens, extents, addresses, pieces, found, inputs, targets)
