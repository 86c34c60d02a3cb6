"""`PieceReader`: takes row numbers through all the stages that token samplers share, to the filled rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus import Contents
from fastloader.samplers.base import Arrays
from fastloader.samplers.rows.assembler import Assembler, Narrow
from fastloader.samplers.rows.exclusions import Exclusions
from fastloader.samplers.rows.locators import Locator
from fastloader_kernels.pieces import SEGMENT, Segments, add_left_padding, align_segments, move_to_row_ends, segments_of


class RowShape(NamedTuple):
    """Where pieces go in a row. The last four are the sampler's traits of those names."""

    seq_len: int
    shift: bool
    sides: int
    align: int
    pads_left: bool
    counts_slots: bool


class PieceReader:
    """Fills the rows of one token sampler, or of several whose rows have one shape. Thread-safe.

    In the methods, row `i` is number `numbers[i]` of sampler `members[i]`. Without `members`, all are sampler 0's.
    """

    def __init__(
        self, locator: Locator, corpora: list[Contents], exclusions: Exclusions | None, shape: RowShape
    ) -> None:
        self.locator, self._corpora, self._exclusions, self._shape = locator, corpora, exclusions, shape
        self._seq_len, self._shift, self._sides = shape[:3]

    @staticmethod
    def join(readers: Sequence["PieceReader"]) -> "PieceReader":
        """Returns one reader for samplers that have the same `reader_kind`. Their corpora then lie end to end."""
        if len(readers) == 1:
            return readers[0]
        corpora = [reader._corpora[0] for reader in readers]
        edges = np.cumsum([0, *(corpus.n_tokens for corpus in corpora)])
        locator = readers[0].locator.join([reader.locator for reader in readers], edges[:-1])
        exclusions = Exclusions.join([reader._exclusions for reader in readers], edges[:-1], int(edges[-1]))
        return PieceReader(locator, corpora, exclusions, readers[0]._shape)

    @cached_property
    def assembler(self) -> Assembler:
        return Assembler(self._corpora, self._shift)

    def segments(self, numbers: Ints, members: Ints | None = None) -> Segments:
        pieces = self.locator.locate(np.zeros(len(numbers), np.int64) if members is None else members, numbers)
        segments = segments_of(pieces, self._seq_len, int(not self._shift), self._sides)
        if self._shape.align > 1:
            align_segments(segments, self._shape.align)
        elif self._shape.pads_left:
            move_to_row_ends(segments)
        return segments

    def prefetch(self, numbers: Ints, members: Ints | None = None) -> None:
        """Starts reading the rows' tokens from disk, without waiting."""
        self.assembler.prefetch(self.segments(numbers, members))

    def fill(
        self,
        numbers: Ints,
        out: Arrays,
        members: Ints | None = None,
        where: Ints | None = None,
        narrow: Narrow | None = None,
    ) -> Segments:
        """Writes the rows to the sorted rows `where` of `out`, or to all. Returns their segments.

        With `narrow`, the tokens go there instead. To the kernels, each side of a preference pair is a row.
        """
        segments, sides = self.segments(numbers, members), self._sides
        row_numbers = numbers if self._exclusions is None else numbers[segments["row"] // sides]
        if where is not None and len(where) and where[-1] >= len(where):
            segments["row"] = (where[:, None] * sides + np.arange(sides)).reshape(-1)[segments["row"]]
        if sides > 1:
            out = {
                name: out[name].reshape(-1, self._seq_len) for name in out.keys() & {"inputs", "targets", "loss_mask"}
            }
        written = segments
        if self._shape.pads_left:
            add_left_padding(segments, written := np.empty(2 * len(segments), SEGMENT))
        self.assembler.fill(written, out, narrow)
        if self._exclusions is not None:
            self._exclusions.apply(segments, row_numbers, out, narrow, shift=self._shift)
        if self._shape.counts_slots and "length" in out:
            slots, starts = segments["end"] - segments["slot"], segments["start"]
            if self._exclusions is not None:
                slots[self._exclusions.within(starts, starts + 1, row_numbers).ranges] = 0
            out["length"][segments["row"]] = slots
        if (align := self._shape.align) > 1 and "cu_seqlens" in out:  # the last segment counts its gap too
            own = np.s_[:] if where is None else where
            out["cu_seqlens"][own] += -out["cu_seqlens"][own] % align
        return segments

    def costs(self, numbers: Ints, members: Ints | None = None) -> Ints:
        """Returns the sum of each row's squared segment lengths."""
        return self.locator.costs(np.zeros_like(numbers) if members is None else members, numbers, int(not self._shift))
