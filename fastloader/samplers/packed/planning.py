"""Makes the packing plan of a whole corpus or loads it from the cache, and finds a document's rows in it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import SCAN_TOKENS, Ints, Mask
from fastloader.corpus import Contents
from fastloader.io.cache import CacheKey, cached
from fastloader_kernels.binpack import COUNT, FIRST_RANK, FIRST_ROW, FIRST_RUN, LENGTH
from fastloader_kernels.order import derive_key, unpermute_index
from fastloader_kernels.packing import OVERFLOWS, STRIDE, Plan, build_index, cut_documents, plan_equal_lengths

# Below these sizes, planning is quicker than reading the cache.
_CACHE_DOCUMENTS, _CACHE_MASK_TOKENS = 100_000, 1 << 24


def cuts(
    offsets: Ints, first: int, stop: int, seq_len: int, overflow: str, separator_starts_document: bool
) -> tuple[Ints, Ints]:
    """Returns how many full pieces each of documents `[first, stop)` has, and the length of its remainder."""
    full, remainders = np.empty((2, stop - first), np.int64)
    cut_documents(offsets, first, seq_len, OVERFLOWS.index(overflow), separator_starts_document, full, remainders)
    return full, remainders


def list_pieces(full: Ints, remainders: Ints, starts: Ints, seq_len: int) -> tuple[Ints, Ints, Ints]:
    """Lists the document, start and length of each piece, in order, for documents that begin at `starts`."""
    counts = full + (remainders > 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return owners, starts[owners] + nth * seq_len, np.where(nth < full[owners], seq_len, remainders[owners])


def count_learned(mask: Mask, starts: Ints, lengths: Ints) -> Ints:
    """How many targets of each piece have a true mask."""
    running = np.cumsum(mask, dtype=np.int64)
    return np.asarray(running[starts + lengths] - running[starts])


def masks_in_turn(corpus: Contents, offsets: Ints) -> Iterator[tuple[int, int, Mask]]:
    """Yields `(first, stop, mask)` for runs of documents, a few million tokens each. The mask covers one more token."""
    first = 0
    while first < len(offsets) - 1:
        stop = max(first + 1, int(np.searchsorted(offsets, offsets[first] + SCAN_TOKENS, "right")) - 1)
        yield first, stop, corpus.loss_mask(int(offsets[first]), min(int(offsets[stop]) + 1, corpus.n_tokens))
        first = stop


def _scan_mask(corpus: Contents, offsets: Ints, seq_len: int, overflow: str) -> tuple[Mask, Ints, Ints]:
    """Finds the pieces whose targets are all masked, which are left out.

    Returns whether to keep each document's remainder, the ranks of the full pieces that are left out, and two totals:
    the targets to learn, and the pieces left out.
    """
    keep_remainder, masked_piece_ranks, totals = np.zeros(len(offsets) - 1, bool), [], np.zeros(2, np.int64)
    n_full = 0
    for first, stop, mask in masks_in_turn(corpus, offsets):
        full, remainders = cuts(offsets, first, stop, seq_len, overflow, corpus.separator_starts_document)
        owners, starts, lengths = list_pieces(full, remainders, offsets[first:stop] - offsets[first], seq_len)
        learned, is_full = count_learned(mask, starts, lengths), lengths == seq_len
        keep_remainder[first + owners[~is_full]] = learned[~is_full] > 0
        masked_piece_ranks.append(n_full + np.flatnonzero(learned[is_full] == 0))
        totals += learned.sum(), np.sum(learned == 0)
        n_full += int(full.sum())
    return keep_remainder, np.concatenate(masked_piece_ranks), totals


def cached_if_large(kind: str, corpus: Contents, settings: Any, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns `build()`, which makes a pass over the documents and mask. For a large corpus the result is cached."""
    many = corpus.require_documents(kind).count >= _CACHE_DOCUMENTS
    key = corpus.cache_key if many or (corpus.has_loss_mask and corpus.n_tokens > _CACHE_MASK_TOKENS) else None
    return cached(kind, CacheKey(key.files, (key.settings, settings)), build) if key else build()


def make_plan(
    corpus: Contents, seq_len: int, overflow: str, max_segments: int | None, shift: bool, align: int
) -> tuple[Plan, Ints]:
    """Returns the plan, and the totals of `_scan_mask` or zeros. `seq_len` is the most pairs in a piece."""
    documents = corpus.require_documents("Packed")
    settings = seq_len, overflow, corpus.separator_starts_document, max_segments
    if documents.length and documents.count > 1 and not corpus.has_loss_mask:
        return plan_equal_lengths(corpus.n_tokens, documents.length, *settings, shift, align), np.zeros(2, np.int64)
    offsets = documents.offsets

    def build() -> dict[str, NDArray[Any]]:
        keep_remainder, masked_piece_ranks, totals = np.empty(0, bool), offsets[:0], np.zeros(2, np.int64)
        if corpus.has_loss_mask:
            keep_remainder, masked_piece_ranks, totals = _scan_mask(corpus, offsets, seq_len, overflow)
        index = build_index(offsets, *settings, keep_remainder, masked_piece_ranks, shift, align)
        return {**index, "mask_totals": totals}

    key = settings if align == 1 else (*settings, align)
    arrays = cached_if_large("plan" if shift else "unshifted-plan", corpus, key, build)
    mask_totals = arrays.pop("mask_totals")
    return Plan(offsets, seq_len, overflow, corpus.separator_starts_document, max_segments, **arrays), mask_totals


def _ranks(plan: Plan, document: int) -> list[tuple[int, range]]:
    """The lengths of a document's pieces, and their ranks among the pieces of that length."""
    if plan.doc_len:
        full, remainders = cuts(plan.offsets, 0, 2, plan.seq_len, plan.overflow, plan.separator_starts_document)
        own, before = int(document == plan.n_documents - 1), document * int(full[0])
        length, rank = int(remainders[own]), document if remainders[own] == remainders[0] else 0
        return [(plan.seq_len, range(before, before + full[own])), (length, range(rank, rank + (length > 0)))]
    first = document // STRIDE * STRIDE
    full, remainders = cuts(
        plan.offsets, first, document + 1, plan.seq_len, plan.overflow, plan.separator_starts_document
    )
    ends = plan.full_before[document // STRIDE] + np.array([full[:-1].sum(), full.sum()])
    ends -= np.searchsorted(plan.kept_before_masked + np.arange(len(plan.kept_before_masked)), ends)
    length = int(remainders[-1])
    owners = plan.order[plan.classes[length] : plan.classes[length + 1]]
    mine = np.searchsorted(owners, owners.dtype.type(document), "left")
    listed = bool(mine < len(owners) and owners[mine] == document)
    return [(plan.seq_len, range(*ends)), (length, range(mine, mine + listed))]


def rows_holding(plan: Plan, document: int, seed: int, epoch: int, shuffle: bool) -> list[int]:
    """The sorted numbers of an epoch's rows that hold a piece of a document."""
    key, rows = np.uint64(derive_key(np.uint64(seed), epoch)), set()
    for length, ranks in _ranks(plan, document):
        runs = np.flatnonzero(plan.runs[:, LENGTH] == length)
        runs = runs[np.argsort(plan.runs[runs, FIRST_RANK])]
        size, class_key = plan.classes[length + 1] - plan.classes[length], np.uint64(derive_key(key, length))
        for rank in ranks:
            slot = unpermute_index(rank, size, class_key) if shuffle else rank
            run = runs[np.searchsorted(plan.runs[runs, FIRST_RANK], slot, "right") - 1]
            pattern = np.searchsorted(plan.patterns[:, FIRST_RUN], run, "right") - 1
            row = plan.patterns[pattern, FIRST_ROW] + (slot - plan.runs[run, FIRST_RANK]) // plan.runs[run, COUNT]
            rows.add(epoch * plan.n_rows + (unpermute_index(row, plan.n_rows, key) if shuffle else int(row)))
    return sorted(rows)
