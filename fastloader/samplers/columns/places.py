"""Works out which entry of a column each slot of some rows gets. It reads no entries."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.ranges import overlaps
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader_kernels.pieces import FLAG_BITS


class Runs(NamedTuple):
    """Run `i` is `counts[i]` slots from `slots[i]`, numbered through all rows.

    `entries[i]` is the position of the first slot's token or, for a document column, the document of all its slots.
    """

    slots: Ints
    counts: Ints
    entries: Ints


class Places:
    """The places of rows `numbers` of a token sampler, which go to rows `where` of the output.

    Each method returns the runs that get entries, and a list of the runs that then get the fill.
    """

    def __init__(self, sampler: PieceSampler, numbers: Ints, where: Ints) -> None:
        self._sampler, self._segments = sampler, (segments := sampler.piece_reader.segments(numbers))
        sides = sampler.__traits__().sides
        rows, side = np.divmod(segments["row"], sides)
        self._numbers, self._rows = numbers[rows], where[rows] * sides + side
        self._all_rows = (where[:, None] * sides + np.arange(sides)).reshape(-1)
        self._slots, self._counts = self._rows * sampler.seq_len + segments["slot"], segments["end"] - segments["slot"]

    @cached_property
    def _padding(self) -> Runs:
        """The slots after each segment, and before the first of each row."""
        segments = self._segments
        before = segments["slot"] * (np.diff(self._rows, prepend=-1) != 0)
        slots = np.concatenate([self._slots + self._counts, self._slots - before])
        counts = np.concatenate([segments["limit"] - segments["end"], before])
        return Runs(slots[counts > 0], counts[counts > 0], counts[:0])

    def _excluded(self, starts: Ints, counts: Ints, slots: Ints) -> list[Runs]:
        """The parts of these runs, one for each segment, whose tokens are excluded."""
        if (exclusions := self._sampler.exclusions) is None:
            return []
        parts = exclusions.within(starts, starts + counts, self._numbers)
        return [Runs((slots - starts)[parts.ranges] + parts.starts, parts.stops - parts.starts, parts.starts)]

    def of_tokens(self, per: str) -> tuple[Runs, list[Runs]]:
        starts = self._segments["start"] + (per == "target" and self._sampler.gives_targets)
        used = self._counts > 0
        runs = Runs(self._slots[used], self._counts[used], starts[used])
        return runs, [self._padding, *self._excluded(starts, self._counts, self._slots)]

    @cached_property
    def of_documents(self) -> tuple[Runs, list[Runs]]:
        """A slot gets the entry of its input's document. A segment may cross several."""
        (runs, blank), offsets = self.of_tokens("input"), self._sampler.known_documents.offsets
        if not self._sampler.gives_targets:  # a last slot is only a target, and may hold the next document's separator
            ends = self._segments["length"] > 0
            last = Runs(self._slots + self._counts - 1, ends * 1, self._segments["start"] + self._counts - 2)
            runs = runs._replace(counts=runs.counts - ends[self._counts > 0])
            runs = Runs(*map(np.concatenate, zip(runs, last, strict=True)))
            blank += self._excluded(last.entries, last.counts, last.slots)
        parts = overlaps(offsets[:-1], offsets[1:], runs.entries, runs.entries + runs.counts)
        slots = (runs.slots - runs.entries)[parts.ranges] + parts.starts
        return Runs(slots, parts.stops - parts.starts, parts.intervals), blank

    def of_segments(self, size: int) -> tuple[Runs, list[Runs]]:
        """Each row has `size` entries, and each segment gets one: that of its first token's document."""
        segments, starts = self._segments, self._segments["start"]
        if self._sampler.__traits__().one_document:  # whose piece names it, even if it is empty
            slots, used, documents = self._rows, np.ones(len(segments), bool), segments["flags"] >> FLAG_BITS
            has_tokens = (
                np.diff(self._sampler.known_documents.offsets[np.stack([documents, documents + 1])], axis=0)[0] > 0
            )
        else:
            slots, used = self._rows * size + segments["number"] - 1, self._counts > 0
            documents, has_tokens = np.searchsorted(self._sampler.known_documents.offsets, starts, "right") - 1, used
        filled = np.zeros((self._all_rows.max() + 1) * size, bool)
        filled[slots[used]] = True
        empty = (every := (self._all_rows[:, None] * size + np.arange(size)).reshape(-1))[~filled[every]]
        blank = [Runs(empty, np.ones_like(empty), empty), *self._excluded(starts, has_tokens.astype(np.int64), slots)]
        return Runs(slots[used], np.ones_like(slots[used]), documents[used]), blank
