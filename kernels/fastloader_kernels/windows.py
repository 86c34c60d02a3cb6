"""Locates rows that are one range of the corpus: windows, and the rows of recurrent streams.

Each kind of row has a separate kernel, so that a loader compiles only what it uses.
"""

import numpy as np

from fastloader_kernels._compile import Ints, lean_kernel
from fastloader_kernels._machine import array_at
from fastloader_kernels.order import derive_key, draw_below, permute_each, permute_index
from fastloader_kernels.pieces import CUT, NO_PIECES, RESET, Pieces, PiecesOut, Recipes, emit, last_at_most


@lean_kernel
def cut_at_documents(recipes: Recipes, sources: Ints, stretches: Pieces, pieces: PiecesOut) -> int:
    """Cuts each stretch at document boundaries, unless its recipe's `boundary_flags` is negative. Returns the count."""
    n = NO_PIECES
    for i in range(len(stretches)):
        row, flags = stretches[i]["row"], stretches[i]["flags"]
        recipe = recipes[sources[row]]
        offsets = array_at(recipe["offsets_at"], recipe["n_offsets"], np.int64)
        start = stretches[i]["start"] - recipe["base"]
        stop = start + stretches[i]["length"]
        while True:
            end = stop
            if recipe["boundary_flags"] >= 0 and start < stop:
                if recipe["doc_len"]:
                    first = start - start % recipe["doc_len"]
                    last = min(first + recipe["doc_len"], recipe["n_tokens"])
                else:
                    document = last_at_most(offsets, start)
                    first, last = offsets[document], offsets[document + 1]
                end = min(stop, last)
                if start == first:
                    flags |= recipe["boundary_flags"] & RESET
                if end == last:
                    flags |= recipe["boundary_flags"] & CUT
            n = emit(pieces, n, recipe, row, start, end - start, flags)
            if end == stop:
                break
            start, flags = end, 0
    return n


@lean_kernel
def locate_windows(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Locates back-to-back windows, of which the last may be partial.

    Returns the number of pieces, or the room that it needs if `pieces` is too short.
    """
    if len(pieces) < len(rows):
        return len(rows)
    # Until the pieces are written, their fields hold the arguments of the permutation.
    indices, sizes, keys = pieces["start"], pieces["length"], pieces["flags"]
    for i in range(len(pieces)):
        sizes[i] = 1
        if i < len(rows):
            recipe = recipes[sources[i]]
            size = recipe["rows_per_epoch"]
            epoch = rows[i] // size
            indices[i], keys[i] = rows[i] - epoch * size, derive_key(recipe["seed"], epoch)
            sizes[i] = size if recipe["shuffle"] else 1
    permute_each(indices, sizes, keys)

    n = NO_PIECES
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        seq_len = recipe["seq_len"]
        start = indices[i] * seq_len
        left = recipe["n_tokens"] - 1 - start
        n = emit(pieces, n, recipe, i, start, left if left < seq_len else seq_len, 0)
    return n


@lean_kernel
def locate_random_windows(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Locates windows whose starts are drawn from the recipe's `choices` candidates. Returns the number of pieces."""
    n = NO_PIECES
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        epoch = rows[i] // recipe["rows_per_epoch"]
        index = rows[i] - epoch * recipe["rows_per_epoch"]
        start = draw_below(recipe["choices"], index, derive_key(recipe["seed"], epoch))
        if recipe["windows_per_document"]:
            start += start // recipe["windows_per_document"] * recipe["seq_len"]
        elif recipe["cumulative_at"]:  # only windows inside documents were counted
            cumulative = array_at(recipe["cumulative_at"], recipe["n_offsets"], np.int64)
            document = last_at_most(cumulative, start)
            start += array_at(recipe["offsets_at"], recipe["n_offsets"], np.int64)[document] - cumulative[document]
        n = emit(pieces, n, recipe, i, start, recipe["seq_len"], 0)
    return n


@lean_kernel
def locate_streams(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Locates rows of the recipe's `choices` streams, which run `lanes` at a time. Returns the number of pieces."""
    n = NO_PIECES
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        seq_len, stream_len, lanes = recipe["seq_len"], recipe["stream_len"], recipe["lanes"]
        epoch, index = divmod(rows[i], recipe["rows_per_epoch"])
        step, lane = divmod(index, lanes)
        deal, part = divmod(step, (stream_len + seq_len - 1) // seq_len)
        stream = deal * lanes + lane
        start = length = 0
        if stream < recipe["choices"]:
            if recipe["shuffle"]:
                stream = permute_index(stream, recipe["choices"], derive_key(recipe["seed"], epoch))
            first = stream * (stream_len + 1)
            stop = min(first + stream_len, recipe["n_tokens"] - 1)
            start = min(first + part * seq_len, stop)
            length = min(seq_len, stop - start)
        n = emit(pieces, n, recipe, i, start, length, RESET if part == 0 and length else 0)
    return n
