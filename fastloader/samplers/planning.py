"""Makes, or loads from the cache, the packing plan of a corpus."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Corpus
from fastloader.corpus.arrays import SCAN_TOKENS, Ints, Mask
from fastloader.corpus.cache import cached
from fastloader_kernels.packing import OVERFLOWS, Plan, build_index, cut_documents

# Below these sizes, planning is quicker than a trip to the cache.
_CACHE_DOCUMENTS, _CACHE_MASK_TOKENS = 100_000, 1 << 24


def cuts(edges: Ints, first: int, stop: int, seq_len: int, overflow: str, leading: bool) -> tuple[Ints, Ints]:
    """For documents `[first, stop)`: how many full pieces each has, and its remainder's length."""
    full, remainders = np.empty((2, stop - first), np.int64)
    cut_documents(edges, first, seq_len, OVERFLOWS.index(overflow), leading, full, remainders)
    return full, remainders


def list_pieces(full: Ints, remainders: Ints, starts: Ints, seq_len: int) -> tuple[Ints, Ints, Ints]:
    """The document, start and length of each piece, in order, of documents that begin at `starts`."""
    counts = full + (remainders > 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return owners, starts[owners] + nth * seq_len, np.where(nth < full[owners], seq_len, remainders[owners])


def count_learned(mask: Mask, starts: Ints, lengths: Ints) -> Ints:
    """How many targets of each piece have a true mask."""
    running = np.cumsum(mask, dtype=np.int64)
    return np.asarray(running[starts + lengths] - running[starts])


def _scan_mask(corpus: Corpus, edges: Ints, seq_len: int, overflow: str) -> tuple[Mask, Ints, Ints]:
    """Which remainders have something to learn, the ranks of the full pieces that do not, and two totals:
    targets to learn, and pieces left out."""
    keep, gone, totals = np.zeros(len(edges) - 1, bool), [], np.zeros(2, np.int64)
    first = n_full = 0
    while first < len(keep):
        stop = max(first + 1, int(np.searchsorted(edges, edges[first] + SCAN_TOKENS, "right")) - 1)
        mask = corpus.loss_mask(int(edges[first]), min(int(edges[stop]) + 1, corpus.n_tokens))
        full, remainders = cuts(edges, first, stop, seq_len, overflow, corpus._leading)
        owners, starts, lengths = list_pieces(full, remainders, edges[first:stop] - edges[first], seq_len)
        learned, is_full = count_learned(mask, starts, lengths), lengths == seq_len
        keep[first + owners[~is_full]] = learned[~is_full] > 0
        gone.append(n_full + np.flatnonzero(learned[is_full] == 0))
        totals += learned.sum(), np.sum(learned == 0)
        first, n_full = stop, n_full + int(full.sum())
    return keep, np.concatenate(gone), totals


def make_plan(corpus: Corpus, seq_len: int, overflow: str, max_segments: int | None) -> tuple[Plan, Ints]:
    """The plan and, for a corpus with a mask, the totals of `_scan_mask`."""
    edges = corpus._edges("Packed")
    settings = seq_len, overflow, corpus._leading, max_segments

    def build() -> dict[str, NDArray[Any]]:
        keep, gone, totals = np.empty(0, bool), edges[:0], np.zeros(2, np.int64)
        if corpus.has_loss_mask:
            keep, gone, totals = _scan_mask(corpus, edges, seq_len, overflow)
        return {**build_index(edges, *settings, keep, gone), "mask_totals": totals}

    large = len(edges) > _CACHE_DOCUMENTS or (corpus.has_loss_mask and corpus.n_tokens > _CACHE_MASK_TOKENS)
    origin = corpus._origin
    arrays = cached("plan", origin[0], (origin[1], settings), build) if large and origin else build()
    mask_totals = arrays.pop("mask_totals")
    return Plan(edges, seq_len, overflow, corpus._leading, max_segments, **arrays), mask_totals
