"""Pieces and recipes: the two records that all token kernels share.

A row is built in two stages. A locating kernel turns row numbers into *pieces*, runs of consecutive
(input, target) pairs, and the kernels of `rows` copy the pieces out. A *recipe* holds one sampler's
settings, with its arrays as addresses, so that one call can locate the rows of a thousand samplers.
"""

from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import array, helper
from fastloader_kernels._machine import pointer

# The pieces of a row are adjacent and in order. A row of nothing but padding has one piece of length 0.
PIECE = np.dtype([(name, np.int64) for name in ("row", "start", "length", "flags", "pad_id")])
CUT = 1  # flag: the last target is another document's, and is not learned
RESET = 2  # flag: a recurrent model clears its state before the first input

_COMMON = ("rows_per_epoch", "seq_len", "n_tokens", "pad_id", "shuffle", "edges_at", "n_edges")
_WINDOWS = ("edge_flags", "choices", "cumulative_at", "lanes", "stream_len")
_PACKING = ("overflow", "leading", "patterns_at", "n_patterns", "runs_at", "n_runs", "classes_at")
_INDEX = ("order_at", "order_width", "blocks_at", "n_blocks", "holes_at", "n_holes")
# `base` is added to every start: where the sampler's corpus lies in a table of several.
RECIPE = np.dtype(
    [("seed", np.uint64)] + [(name, np.int64) for name in ("base", *_COMMON, *_WINDOWS, *_PACKING, *_INDEX)]
)

Pieces = Annotated[NDArray[Any], array(PIECE)]
PiecesOut = Annotated[NDArray[Any], array(PIECE, writable=True)]
Recipes = Annotated[NDArray[Any], array(RECIPE)]


def make_recipe(**settings: int) -> NDArray[Any]:
    """One recipe, zero where not given. The caller keeps the arrays that it points to alive."""
    recipe = np.zeros(1, RECIPE)
    for name, value in settings.items():
        recipe[name] = value
    return recipe


def locate(
    locator: Any, recipes: Recipes, sources: NDArray[np.int64], rows: NDArray[np.int64], room: int
) -> NDArray[Any]:
    """Runs a locating kernel, again with more room if it needs more than `room` pieces.

    Row `i` is number `rows[i]` of `recipes[sources[i]]`, and is left out where `sources[i]` is negative.
    """
    while True:
        pieces = np.empty(room, PIECE)
        room = locator(recipes, sources, rows, pieces)
        if room <= len(pieces):
            return pieces[:room]


@helper
def ints_at(address: int, size: int) -> Any:
    return numba.carray(pointer(address), size, np.int64)


@helper
def last_at_most(values: Any, value: int) -> int:
    """The last index of sorted `values` whose entry is at most `value`, or -1."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        if values[middle] <= value:
            low = middle + 1
        else:
            high = middle
    return low - 1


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
