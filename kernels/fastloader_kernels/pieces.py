"""Pieces, segments and recipes: the records that all token kernels share.

A row is built in three stages. A locating kernel turns row numbers into *pieces*, runs of consecutive (input, target)
pairs. `lay_out` turns each piece into a *segment*, which also says where in its row the piece goes. The kernels of
`rows`, `compact` and `excluding` then write each segment to those slots.

A *recipe* holds one sampler's settings, with its arrays as addresses, so that one call can locate the rows of a
thousand samplers.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import ZERO, array, helper, lean_kernel

# The pieces of a row are adjacent and in order. A row of nothing but padding has one piece of length 0.
# In an unshifted row, that would still be one token, so an empty document is a piece of length -1.
PIECE = np.dtype([(name, np.int64) for name in ("row", "start", "length", "flags", "pad_id")])
CUT = 1  # flag: the last target is another document's, and is not learned
RESET = 2  # flag: a recurrent model clears its state before the first input
FLAG_BITS = 8  # where a row holds one document, the bits of `flags` above these are its number
# A piece fills slots `[slot, end)` of its row, and `[end, limit)` is the padding after it. `limit` is the next piece's
# slot, or the length of the row. `number` is its segment id; an empty piece has that of the piece before it, or 0.
SEGMENT = np.dtype(PIECE.descr + [(name, np.int64) for name in ("slot", "end", "limit", "number")])
NO_PIECES = ZERO  # a count to start from

_COMMON = ("base", "rows_per_epoch", "seq_len", "pad_id")  # `base`: where the corpus lies in a table of several
_WINDOWS = ("n_tokens", "shuffle", "boundary_flags", "choices", "lanes", "stream_len")
_EQUAL = ("doc_len", "n_documents", "windows_per_document")  # in place of offsets, if documents have one length
_BLOCKS = ("block_rows", "width")
_PACKING = ("overflow", "separator_starts_document", "order_width", "numbers_only")
_EXAMPLES = ("sides", "lead", "keep_end")
_ARRAYS = ("offsets", "cumulative", "patterns", "runs", "classes", "order", "full_before", "kept_before_masked")
_PLACES = [field for name in _ARRAYS for field in (f"{name}_at", f"n_{name}")]
_NUMBERS = (*_COMMON, *_WINDOWS, *_EQUAL, *_BLOCKS, *_PACKING, *_EXAMPLES, *_PLACES)
RECIPE = np.dtype([("seed", np.uint64)] + [(name, np.int64) for name in _NUMBERS])

Pieces = Annotated[NDArray[Any], array(PIECE)]
PiecesOut = Annotated[NDArray[Any], array(PIECE, writable=True)]
Segments = Annotated[NDArray[Any], array(SEGMENT)]
SegmentsOut = Annotated[NDArray[Any], array(SEGMENT, writable=True)]
Recipes = Annotated[NDArray[Any], array(RECIPE)]


def make_recipe(settings: dict[str, Any]) -> NDArray[Any]:
    """One recipe, zero where not given. An array gives its address and size, so keep `settings` alive."""
    recipe = np.zeros(1, RECIPE)
    for name, value in settings.items():
        if isinstance(value, np.ndarray):
            recipe[f"{name}_at"], recipe[f"n_{name}"] = value.ctypes.data, len(value)
        else:
            recipe[name] = value
    return recipe


def locate(
    locator: Any, recipes: Recipes, sources: NDArray[np.int64], rows: NDArray[np.int64], capacity: int
) -> NDArray[Any]:
    """Runs a locating kernel, again with a larger array if it finds more than `capacity` pieces.

    Row `i` is number `rows[i]` of `recipes[sources[i]]`.
    """
    while True:
        pieces = np.empty(capacity, PIECE)
        capacity = locator(recipes, sources, rows, pieces)
        if capacity <= len(pieces):
            return pieces[:capacity]


@helper
def last_at_most(values: Any, value: int) -> int:
    """The last index of sorted `values` whose entry is at most `value`, or -1."""
    low, size = -1, len(values) + 1
    while size > 1:  # with no branch on the values, which the processor could not predict
        half = size >> 1
        low += half * (values[np.uint64(low + half)] <= value)
        size -= half
    return low


@helper
def emit(pieces: PiecesOut, n: int, recipe: Any, row: int, start: int, length: int, flags: int) -> int:
    """Writes piece `n` if there is room, and counts it either way."""
    if n < len(pieces):
        piece = pieces[n]
        piece["row"] = row
        piece["start"] = recipe["base"] + start
        piece["length"] = length
        piece["flags"] = flags
        piece["pad_id"] = recipe["pad_id"]
    return n + 1


@lean_kernel
def lay_out(pieces: Pieces, seq_len: int, lead: int, sides: int, segments: SegmentsOut) -> None:
    """Writes a segment for each piece. The pieces of a row go side by side from slot 0, and must fit the row.

    `lead` is how many more slots a piece takes than it has pairs: 1 in unshifted rows, and otherwise 0. With `sides=2`,
    every row has two pieces, and row `i` becomes rows `2i` and `2i + 1`.
    """
    slot = number = 0
    for i in range(len(pieces)):
        piece, segment = pieces[i], segments[i]
        end = slot + lead + piece["length"]
        number += end > slot
        segment["row"] = piece["row"] * sides + (i & (sides - 1))
        segment["start"], segment["length"] = piece["start"], piece["length"]
        segment["flags"], segment["pad_id"] = piece["flags"], piece["pad_id"]
        segment["slot"], segment["end"], segment["limit"], segment["number"] = slot, end, end, number
        slot = end
        if sides > 1 or i + 1 == len(pieces) or pieces[i + 1]["row"] != piece["row"]:
            segment["limit"], slot, number = seq_len, 0, 0


@lean_kernel
def align_segments(segments: SegmentsOut, align: int) -> None:
    """Moves each segment from `lay_out` on to the next multiple of `align`. They must still fit their rows."""
    for i in range(1, len(segments)):
        before, segment = segments[i - 1], segments[i]
        if segment["row"] == before["row"]:
            before["limit"] = slot = before["end"] + -before["end"] % align
            segment["slot"], segment["end"] = slot, slot + segment["end"] - segment["slot"]


@lean_kernel
def move_to_row_ends(segments: SegmentsOut) -> None:
    """Moves each row's only segment to the end of the row."""
    for i in range(len(segments)):
        segment = segments[i]
        segment["slot"], segment["end"] = segment["limit"] - segment["end"], segment["limit"]


@lean_kernel
def add_left_padding(segments: Segments, out: SegmentsOut) -> None:
    """Copies each row's only segment to `out`, after an empty one that reads no token and pads the slots before it."""
    for i in range(len(segments)):
        out[2 * i] = out[2 * i + 1] = segments[i]
        before = out[2 * i]
        before["length"], before["limit"] = -1, before["slot"]
        before["slot"] = before["end"] = before["number"] = 0


def segments_of(pieces: Pieces, seq_len: int, lead: int = 0, sides: int = 1) -> NDArray[Any]:
    """Runs `lay_out` into a new array."""
    lay_out(pieces, seq_len, lead, sides, segments := np.empty(len(pieces), SEGMENT))
    return segments
