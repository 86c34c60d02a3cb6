"""Finds the tokens that corpora share: the same positions of one file or array, through whatever views and openings.

It reads only extent tables. Each table is summarized once, and after that a corpus that shares nothing costs a little
for each store, and nothing for each extent.
"""

import weakref
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus.extents import Extents
from fastloader.corpus.stores import TOKENS, StoredArray
from fastloader.ranges import disjoint, overlaps, packed_starts
from fastloader_kernels.extents import FIRST, OFFSET, STORE

_CHUNK = 1 << 14  # extents that are looked at, or skipped, together


def _medium(array: StoredArray) -> tuple[Hashable, int]:
    """Returns what holds an array (a file, memory or a user's class), and the position of its first entry there."""
    holder: Hashable = "memory" if array.address else id(array)
    holder, byte = (array.file.identity, array.first_byte) if array.file else (holder, array.address)
    position, misalignment = divmod(byte, array.dtype.itemsize)
    return (holder, array.dtype.itemsize, misalignment), position


def _placed(extents: Extents, bases: Ints, at: int, n: int | None = None) -> tuple[Ints, Ints]:
    """Where `n` extents from `at`, or a chunk, start and stop, if each store starts at its entry of `bases`."""
    table = extents.table[:, at : at + (n or _CHUNK) + 1]
    starts = bases[table[STORE, :-1]] + table[OFFSET, :-1]
    return starts, starts + np.diff(table[FIRST])


class _Summary:
    """The parts of its stores that a corpus may use.

    Attributes:
        media, firsts: the result of `_medium` for each store.
        bases: where each store starts, if they are laid end to end.
        lows, highs: where each chunk of extents starts and stops among those.
        starts, stops: for each store, a range of it that covers all that is used.
        is_disjoint: no two extents have a pair in common.
    """

    def __init__(self, extents: Extents) -> None:
        self.media, self.firsts = zip(*(_medium(store.arrays[TOKENS]) for store in extents.stores), strict=True)
        sizes = np.array([store.n_tokens for store in extents.stores])
        self.bases, self.is_disjoint, hulls = packed_starts(sizes), True, [(0, 0)]
        for at in range(0, len(extents), _CHUNK):
            starts, stops = _placed(extents, self.bases, at)
            self.is_disjoint &= bool(starts[0] >= hulls[-1][1] - 1 and np.all(starts[1:] >= stops[:-1] - 1))
            hulls.append((starts.min(), stops.max()))
        if not self.is_disjoint:  # they are not in stored order, so sort them to find out
            starts, stops = _placed(extents, self.bases, 0, len(extents))
            starts.sort()
            stops.sort()
            self.is_disjoint = bool(np.all(starts[1:] >= stops[:-1] - 1))
        self.lows, self.highs = np.array(hulls[1:]).T
        self.starts, self.stops = np.clip([self.lows.min() - self.bases, self.highs.max() - self.bases], 0, sizes)


_summaries: weakref.WeakKeyDictionary[Extents, _Summary] = weakref.WeakKeyDictionary()


class Copies:
    """Numbers the stored tokens of some corpora so that copies, and only they, have the same *stored position*.

    Attributes:
        shared: the indices of the corpora that may hold a copy, of another's tokens or of their own.
    """

    def __init__(self, corpora: Sequence[Extents]) -> None:
        self._corpora = corpora
        self._summaries = found = [_summaries.get(own) or _summaries.setdefault(own, _Summary(own)) for own in corpora]
        numbers: dict[Hashable, int] = {}
        media = np.array([numbers.setdefault(medium, len(numbers)) for own in found for medium in own.media])
        firsts = np.array([first for own in found for first in own.firsts])
        starts, stops = np.concatenate([own.starts for own in found]), np.concatenate([own.stops for own in found])
        np.maximum.at(sizes := np.zeros(len(numbers), np.int64), media, firsts + stops)
        bases = packed_starts(sizes)[media] + firsts

        order = np.argsort(bases + starts)
        gaps = (bases + starts)[order] - np.append(0, np.maximum.accumulate((bases + stops)[order])[:-1])
        bases[order] -= np.cumsum(np.maximum(gaps, 0))  # so that positions stay small, unlike addresses in memory
        overlapping = (gaps < 0) | np.append(gaps[1:] < 0, False)
        counts = np.array([len(own.media) for own in found])
        owners = set(np.repeat(np.arange(len(found)), counts)[order[overlapping]].tolist())
        self.shared = [i for i, own in enumerate(found) if i in owners or not own.is_disjoint]
        self._bases = [bases[at : at + n] for at, n in zip(packed_starts(counts), counts, strict=True)]

    def chunks(self, i: int) -> Iterator[tuple[Ints, Ints]]:
        """The stored positions at which the extents of corpus `i` start and stop, a chunk at a time."""
        return (_placed(self._corpora[i], self._bases[i], at) for at in range(0, len(self._corpora[i]), _CHUNK))

    def stored(self, i: int, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Returns the stored positions of some ranges of corpus `i`, as ranges."""
        table = self._corpora[i].table
        parts = overlaps(table[FIRST, :-1], table[FIRST, 1:], starts, stops)
        extents = table[:, parts.intervals]
        moves = self._bases[i][extents[STORE]] + extents[OFFSET] - extents[FIRST]
        return parts.starts + moves, parts.stops + moves

    def holding(self, i: int, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Returns the ranges of corpus `i` that hold sorted, disjoint ranges of stored positions.

        One token of a longer range does not count: a document of `remaining` may end with the first of the next.
        """
        extents, own, bases = self._corpora[i], self._summaries[i], self._bases[i]
        parts = overlaps(starts, stops, bases + own.starts, bases + own.stops)
        moves = (own.bases - bases)[parts.ranges]
        _, firsts, ends = disjoint(parts.starts + moves, parts.stops + moves)
        touched = np.searchsorted(ends, own.lows, "right") < np.searchsorted(firsts, own.highs)
        found = [np.empty((2, 0), np.int64)]
        for at in (np.flatnonzero(touched) * _CHUNK).tolist():
            lows, highs = _placed(extents, bases, at)
            order = np.argsort(lows) if len(starts) > _CHUNK else np.arange(len(lows))  # a long search is faster so
            parts = overlaps(starts, stops, lows[order], highs[order])
            counts = (parts.stops - parts.starts > 1) | (stops[parts.intervals] - starts[parts.intervals] == 1)
            moves = (extents.table[FIRST, at : at + len(lows)] - lows)[order[parts.ranges]]
            found.append(np.stack([parts.starts + moves, parts.stops + moves])[:, counts])
        return tuple(np.concatenate(found, axis=1))
