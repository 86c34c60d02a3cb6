"""What is left of a token sampler's epoch, as a corpus. It reads no tokens.

Pair `i` is token `i` and the one after it. The work is done on sorted, disjoint ranges of pairs: those of the rows
still to come, less the excluded ones, cut where documents end. Time and memory are linear in the pieces of an epoch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastloader.corpus import Contents
from fastloader.corpus.views import Stretches, select
from fastloader.errors import BadTypeError, BadValueError
from fastloader.ranges import overlaps
from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader_kernels.excluding import FROM_ROW, START, STOP
from fastloader_kernels.pieces import FLAG_BITS
from fastloader_kernels.stretches import cut_at_documents

_CHUNK = 1 << 15  # rows located at once


class _Pairs(NamedTuple):
    starts: Ints
    stops: Ints

    def joined(self) -> "_Pairs":
        """Merges ranges that touch or overlap."""
        apart = np.append(self.starts[1:] > self.stops[:-1], True)[: len(self.starts)]
        return _Pairs(self.starts[np.roll(apart, 1)], self.stops[apart])

    def complement(self, n_pairs: int) -> "_Pairs":
        starts, stops = np.append(0, self.stops), np.append(self.starts, n_pairs)
        return _Pairs(starts[nonempty := starts < stops], stops[nonempty])


def _in_chunks(rows: Sequence[range]) -> Iterator[Ints]:
    return (np.arange(at, min(at + _CHUNK, own.stop)) for own in rows for at in own[::_CHUNK])


def _unseen_documents(sampler: PieceSampler, epoch: range, to_come: Sequence[range]) -> Contents:
    """For one document a row. Each is kept whole, even if it is truncated or has no pair."""
    corpus = sampler.contents
    offsets = corpus.require_documents("remaining()").offsets
    unseen, sizes = np.zeros(len(offsets) - 1, bool), np.diff(offsets)
    for numbers in _in_chunks(to_come):
        unseen[sampler.locator.locate(np.zeros_like(numbers), numbers)["flags"] >> FLAG_BITS] = True
    if sampler.exclusions is not None:
        ranges = sampler.exclusions.ranges[sampler.exclusions.ranges[:, FROM_ROW] < epoch.stop]
        unseen[np.searchsorted(offsets, ranges[:, START], "right") - 1] = False
    if not sizes[unseen].any():
        raise BadValueError(f"No token of {corpus.name} remains in this epoch. Use the corpus itself.")
    return select(corpus, unseen)


def _pairs_in(sampler: PieceSampler, rows: Sequence[range]) -> _Pairs:
    found = _Pairs(*sampler.pairs_in(_in_chunks(rows)))
    # The pieces of an epoch are disjoint, so their starts and their stops can be sorted apart.
    found.starts.sort()
    found.stops.sort()
    return found.joined()


def _unseen(sampler: PieceSampler, epoch: range, to_come: Sequence[range]) -> _Pairs:
    n_pairs = sampler.contents.n_tokens - 1
    # Where an epoch holds every pair but wholly masked pieces, the smaller side is listed. Those pieces stay in, so
    # that an unseen answer keeps its prompt.
    if sampler.__traits__().complete and (sampler.contents.has_loss_mask or 2 * sum(map(len, to_come)) > len(epoch)):
        edges = [epoch.start, *(edge for own in to_come for edge in (own.start, own.stop)), epoch.stop]
        found = _pairs_in(sampler, list(map(range, edges[::2], edges[1::2]))).complement(n_pairs)
    else:
        found = _pairs_in(sampler, to_come)
    if sampler.exclusions is not None:
        ranges = sampler.exclusions.ranges[sampler.exclusions.ranges[:, FROM_ROW] < epoch.stop]
        allowed = _Pairs(ranges[:, START] - 1, ranges[:, STOP]).joined().complement(n_pairs)
        found = _Pairs(*overlaps(*allowed, *found)[2:])
    return found


def remainder(sampler: Sampler, epoch: range, to_come: Sequence[range], *, partial: bool) -> Contents:
    """Returns a view of the pairs in the rows `to_come`, which are sorted ranges within `epoch`."""
    if not isinstance(sampler, PieceSampler):
        raise BadTypeError(f"{type(sampler).__name__} does not take its rows from a corpus, so it has no remainder.")
    if not (traits := sampler.__traits__()).disjoint:
        raise BadTypeError(
            f"{type(sampler).__name__} may draw with replacement, so no part of an epoch remains. "
            "Use Windows or Packed or, in a sampler of your own that repeats no pair, declare the trait disjoint."
        )
    if traits.one_document and traits.sides == 1:
        return _unseen_documents(sampler, epoch, to_come)
    corpus, unseen = sampler.contents, _unseen(sampler, epoch, to_come)
    if not partial:
        corpus.require_documents("partial=False")
    offsets = corpus.documents.offsets if corpus.documents else np.array([0, corpus.n_tokens])
    # A pair that joins two documents is learned if a separator starts the second, or the rows have no segments.
    gap = int(not corpus.separator_starts_document and ("segment_ids" in sampler.fields or traits.sides == 2))
    n, n_cut = cut_at_documents(*unseen, offsets, gap, partial, *np.empty((3, 0), np.int64))
    starts, counts, ids = (np.empty(n, np.int64) for _ in range(3))
    cut_at_documents(*unseen, offsets, gap, partial, starts, counts, ids)
    if len(ids) == 0:
        raise BadValueError(
            f"No {'pair' if partial else 'whole document'} of {corpus.name} remains in this epoch. "
            f"Use the corpus itself{'' if partial else ', or pass partial=True'}."
        )
    if traits.sides == 2:
        return select(corpus, ids)
    return Stretches(corpus, starts, counts, ids, cut=n_cut > 0, joins=not (gap or corpus.separator_starts_document))
