"""Locates the rows of `Preferences`. Preference pair `p` is documents `2p` and `2p + 1`."""

import numpy as np

from fastloader_kernels._compile import Ints, kernel
from fastloader_kernels._machine import array_at
from fastloader_kernels.order import derive_key, permute_index
from fastloader_kernels.packing import pairs_of
from fastloader_kernels.pieces import FLAG_BITS, PiecesOut, Recipes, emit


@kernel
def locate_preferences(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Writes two pieces a row, chosen first, and returns their number. The recipe's `order` lists the pairs in use."""
    n = 0
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        offsets, size = array_at(recipe["offsets_at"], recipe["n_offsets"], np.int64), recipe["rows_per_epoch"]
        epoch = rows[i] // size
        rank = permute_index(rows[i] - epoch * size, size, derive_key(recipe["seed"], epoch))
        chosen = 2 * array_at(recipe["order_at"], size, np.int64)[rank]
        for document in range(chosen, chosen + 2):
            length = min(pairs_of(offsets, document, recipe["separator_starts_document"]), recipe["seq_len"])
            n = emit(pieces, n, recipe, i, offsets[document], length, document << FLAG_BITS)
    return n
