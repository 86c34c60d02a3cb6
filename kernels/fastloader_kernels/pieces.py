"""Pieces and recipes: the two records that all token kernels share.

A row is built in two stages. A locating kernel turns row numbers into *pieces*, runs of consecutive
(input, target) pairs, and the kernels of `rows` copy the pieces out. A *recipe* holds one sampler's
settings, with its arrays as addresses, so that one call can locate the rows of a thousand samplers.
"""

from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import array, helper

# The pieces of a row are adjacent and in order. A row of nothing but padding has one piece of length 0.
PIECE = np.dtype([(name, np.int64) for name in ("row", "start", "length", "flags", "pad_id")])
CUT = 1  # flag: the last target is another document's, and is not learned
RESET = 2  # flag: a recurrent model clears its state before the first input
# A count to start from. Numba gives a plain 0 a type of its own, for which it would compile `emit` a second time.
NO_PIECES = cast(int, np.int64(0))

_COMMON = ("base", "rows_per_epoch", "seq_len", "pad_id")  # `base`: where the corpus lies in a table of several
_WINDOWS = ("n_tokens", "shuffle", "boundary_flags", "choices", "lanes", "stream_len")
_EQUAL = ("doc_len", "n_documents", "windows_per_document")  # in place of offsets, if documents have one length
_BLOCKS = ("block_rows", "width")
_PACKING = ("overflow", "separator_starts_document", "order_width", "numbers_only")
_ARRAYS = ("offsets", "cumulative", "patterns", "runs", "classes", "order", "full_before", "kept_before_masked")
_PLACES = [field for name in _ARRAYS for field in (f"{name}_at", f"n_{name}")]
RECIPE = np.dtype(
    [("seed", np.uint64)] + [(name, np.int64) for name in (*_COMMON, *_WINDOWS, *_EQUAL, *_BLOCKS, *_PACKING, *_PLACES)]
)

Pieces = Annotated[NDArray[Any], array(PIECE)]
PiecesOut = Annotated[NDArray[Any], array(PIECE, writable=True)]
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

    Row `i` is number `rows[i]` of `recipes[sources[i]]`, and is left out where `sources[i]` is negative.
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


@helper
def closes_row(pieces: Pieces, i: int) -> bool:
    return i + 1 == len(pieces) or pieces[i + 1]["row"] != pieces[i]["row"]
