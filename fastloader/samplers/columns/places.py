"""Works out which entry of a column each slot of some rows gets. It reads no entries."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.ranges import overlaps
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader_kernels.columns import COUNT, EMPTY, N_EMPTY, ROW, SLOT, TABLE_ROWS, list_slots
from fastloader_kernels.pieces import FLAG_BITS, Segments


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

    def __init__(self, sampler: PieceSampler, numbers: Ints, segments: Segments, where: Ints) -> None:
        self._sampler, self._segments = sampler, segments
        self._numbers, self._where, self._sides = numbers, where, sampler.__traits__().sides
        list_slots(
            segments, where, sampler.seq_len, self._sides, table := np.empty((TABLE_ROWS, len(segments)), np.int64)
        )
        self._rows, self._slots, self._counts = table[ROW], table[SLOT], table[COUNT]
        self._padding = Runs(table[EMPTY:N_EMPTY].ravel(), table[N_EMPTY:].ravel(), where)

    def _excluded(self, starts: Ints, counts: Ints, slots: Ints) -> list[Runs]:
        """The parts of these runs, one for each segment, whose tokens are excluded."""
        if (exclusions := self._sampler.exclusions) is None:
            return []
        parts = exclusions.within(starts, starts + counts, self._numbers[self._segments["row"] // self._sides])
        return [Runs((slots - starts)[parts.ranges] + parts.starts, parts.stops - parts.starts, parts.starts)]

    def of_tokens(self, per: str) -> tuple[Runs, list[Runs]]:
        starts = self._segments["start"] + (per == "target" and self._sampler.gives_targets)
        return Runs(self._slots, self._counts, starts), [
            self._padding,
            *self._excluded(starts, self._counts, self._slots),
        ]

    @cached_property
    def of_documents(self) -> tuple[Runs, list[Runs]]:
        """A slot gets the entry of its input's document. A segment may cross several."""
        (runs, blank), offsets = self.of_tokens("input"), self._sampler.known_documents.offsets
        if not self._sampler.gives_targets:  # a last slot is only a target, and may hold the next document's separator
            ends = self._segments["length"] > 0
            last = Runs(self._slots + self._counts - 1, ends * 1, self._segments["start"] + self._counts - 2)
            runs = runs._replace(counts=runs.counts - ends)
            runs = Runs(*map(np.concatenate, zip(runs, last, strict=True)))
            blank += self._excluded(last.entries, last.counts, last.slots)
        parts = overlaps(offsets[:-1], offsets[1:], runs.entries, runs.entries + runs.counts)
        slots = (runs.slots - runs.entries)[parts.ranges] + parts.starts
        return Runs(slots, parts.stops - parts.starts, parts.intervals), blank

    def of_segments(self, size: int) -> tuple[Runs, list[Runs]]:
        """Each row has `size` entries, and each segment gets one: that of its first token's document."""
        segments, starts, offsets = self._segments, self._segments["start"], self._sampler.known_documents.offsets
        if self._sampler.__traits__().one_document:  # whose piece names it, even if it is empty
            slots, used, documents = self._rows, np.ones(len(segments), bool), segments["flags"] >> FLAG_BITS
            has_tokens = offsets[documents] < offsets[documents + 1]
        else:
            slots, used = self._rows * size + segments["number"] - 1, self._counts > 0
            documents, has_tokens = np.searchsorted(offsets, starts, "right") - 1, used
        blank = self._excluded(starts, has_tokens.astype(np.int64), slots)
        if not used.all() or size > 1:
            every = (self._where[:, None] * size + np.arange(size)).ravel()
            empty = np.setdiff1d(every, slots[used], assume_unique=True)
            blank.append(Runs(empty, np.ones_like(empty), empty))
        return Runs(slots[used], np.ones_like(slots[used]), documents[used]), blank
