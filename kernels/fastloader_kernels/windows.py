"""Locates rows that are one stretch of the corpus: windows, and the rows of recurrent streams."""

from typing import Any

import numpy as np

from fastloader_kernels._compile import Ints, helper, kernel
from fastloader_kernels.order import derive_key, draw_below, permute_each, permute_index
from fastloader_kernels.pieces import CUT, RESET, PiecesOut, Recipes, emit, ints_at, last_at_most


@helper
def emit_stretch(pieces: PiecesOut, n: int, recipe: Any, row: int, start: int, length: int, flags: int) -> int:
    """Emits a row as one piece or, where `boundary_flags` is not negative, as one piece a document."""
    offsets = ints_at(recipe["offsets_at"], recipe["n_offsets"])
    stop = start + length
    while True:
        end = stop
        if recipe["boundary_flags"] >= 0 and length:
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
            return n
        start, flags = end, 0


@kernel
def locate_windows(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Windows drawn from `choices` starts or, where that is 0, laid back to back. Returns the count."""
    indices, sizes, keys = np.empty_like(rows), np.empty_like(rows), np.empty(len(rows), np.uint64)
    for i in range(len(rows)):
        recipe = recipes[max(0, sources[i])]
        epoch = rows[i] // recipe["rows_per_epoch"]
        indices[i], keys[i] = rows[i] - epoch * recipe["rows_per_epoch"], derive_key(recipe["seed"], epoch)
        sizes[i] = recipe["rows_per_epoch"] if recipe["shuffle"] and sources[i] >= 0 else 1
    permute_each(indices, sizes, keys)

    n = 0
    for i in range(len(rows)):
        if sources[i] < 0:
            continue
        recipe = recipes[sources[i]]
        start = indices[i] * recipe["seq_len"]
        if recipe["choices"]:
            start = draw_below(recipe["choices"], indices[i], keys[i])
            if recipe["windows_per_document"]:
                start += start // recipe["windows_per_document"] * recipe["seq_len"]
            elif recipe["cumulative_at"]:  # only windows inside documents were counted
                cumulative = ints_at(recipe["cumulative_at"], recipe["n_offsets"])
                document = last_at_most(cumulative, start)
                start += ints_at(recipe["offsets_at"], recipe["n_offsets"])[document] - cumulative[document]
        length = min(recipe["seq_len"], recipe["n_tokens"] - 1 - start)
        n = emit_stretch(pieces, n, recipe, i, start, length, 0)
    return n


@kernel
def locate_streams(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Rows of `choices` streams, dealt `lanes` at a time. Returns the count of pieces."""
    n = 0
    for i in range(len(rows)):
        if sources[i] < 0:
            continue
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
        n = emit_stretch(pieces, n, recipe, i, start, length, RESET if part == 0 and length else 0)
    return n
