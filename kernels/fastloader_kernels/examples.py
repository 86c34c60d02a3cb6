"""Locates the rows of `Padded` and `Preferences`. Example `e` is the recipe's `sides` documents from `e * sides` on."""

import numpy as np

from fastloader_kernels._compile import Ints, kernel
from fastloader_kernels._machine import array_at
from fastloader_kernels.packing import pairs_of, shuffle_rows
from fastloader_kernels.pieces import FLAG_BITS, NO_PIECES, PiecesOut, Recipes, emit


@kernel
def locate_examples(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Writes a piece for each document of each row, and returns their number.

    The recipe's `order` lists the examples in use, or is empty if all are. `lead` is as for `lay_out`. A document that
    does not fit keeps its start or, with `keep_end`, its end.
    """
    ranks, n = shuffle_rows(recipes, sources, rows)[0], NO_PIECES
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        offsets, lead = array_at(recipe["offsets_at"], recipe["n_offsets"], np.int64), recipe["lead"]
        example = array_at(recipe["order_at"], recipe["n_order"], np.int64)[ranks[i]] if recipe["n_order"] else ranks[i]
        for document in range(example * recipe["sides"], (example + 1) * recipe["sides"]):
            start = offsets[document]
            pairs = pairs_of(offsets, document, recipe["separator_starts_document"])
            pairs = offsets[document + 1] - start - 1 if lead else pairs
            length = pairs if pairs + lead < recipe["seq_len"] else recipe["seq_len"] - lead
            start += recipe["keep_end"] * (pairs - length) - (start == recipe["n_tokens"])  # an empty last document
            n = emit(pieces, n, recipe, i, start, length, document << FLAG_BITS)
    return n
