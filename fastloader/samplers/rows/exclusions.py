"""The ranges of tokens that a token sampler blanks, each from some row of that sampler on."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastloader.errors import MAX_COUNT
from fastloader.ranges import Overlaps, overlaps
from fastloader.samplers.base import Arrays, Ints
from fastloader.samplers.rows.assembler import Narrow
from fastloader_kernels.excluding import FROM_ROW, START, STOP, blank_narrow, blank_segments
from fastloader_kernels.pieces import Segments


class Exclusions:
    """`ranges` is `[n, 3]`, as in `fastloader_kernels.excluding`. Where ranges overlap, the earliest row holds."""

    def __init__(self, ranges: Ints, n_tokens: int) -> None:
        ranges = ranges[np.lexsort((ranges[:, FROM_ROW], ranges[:, START]))]
        later, earlier = ranges[1:, :FROM_ROW], ranges[:-1, :FROM_ROW]
        if (later != earlier)[later[:, START] < earlier[:, STOP]].any():  # copies may be parts of documents
            edges = np.unique(ranges[:, :FROM_ROW])
            parts = overlaps(edges[:-1], edges[1:], ranges[:, START], ranges[:, STOP])
            ranges = np.column_stack([parts.starts, parts.stops, ranges[parts.ranges, FROM_ROW]])
            ranges = ranges[np.lexsort((ranges[:, FROM_ROW], ranges[:, START]))]
        self.ranges, self._n_tokens = ranges[np.diff(ranges[:, START], prepend=-1) > 0], n_tokens

    @staticmethod
    def join(parts: Sequence["Exclusions | None"], bases: Ints, n_tokens: int) -> "Exclusions | None":
        """Joins the exclusions of corpora that start at `bases` within `n_tokens` tokens."""
        moved = [part.ranges + np.array([base, base, 0]) for part, base in zip(parts, bases, strict=True) if part]
        return Exclusions(np.concatenate(moved), n_tokens) if moved else None

    @cached_property
    def _index(self) -> tuple[Ints, Ints, int]:
        bits = (self._n_tokens // (len(self.ranges) + 1)).bit_length()
        ranges = np.append(self.ranges, [[MAX_COUNT] * 3], axis=0)
        return ranges, np.searchsorted(ranges[:, STOP], np.arange((self._n_tokens >> bits) + 2) << bits, "right"), bits

    def apply(self, segments: Segments, numbers: Ints, out: Arrays, narrow: Narrow | None, *, shift: bool) -> None:
        """Blanks rows that were just filled from `segments`. `numbers[i]` is the row number of segment `i`."""
        common = *self._index, segments, np.empty(len(segments), np.int64), numbers
        if narrow is not None:
            blank_narrow(*common, narrow.targets_at, narrow.ids, out["loss_mask"])
            return
        ids = (out["inputs"], out["targets"]) if shift else (out["tokens"], out["tokens"])
        blank_segments(*common, int(shift), *ids, out["loss_mask"])

    @cached_property
    def _by_column(self) -> Ints:
        return np.ascontiguousarray(self.ranges.T)

    def within(self, starts: Ints, stops: Ints, numbers: Ints) -> Overlaps:
        """The blanked parts of some ranges of tokens. `numbers[i]` is the row number of range `i`."""
        parts = overlaps(self._by_column[START], self._by_column[STOP], starts, stops)
        is_due = self._by_column[FROM_ROW, parts.intervals] <= numbers[parts.ranges]
        return Overlaps(*(array[is_due] for array in parts))

    def covers(self, position: int, row_number: int) -> bool:
        i = int(np.searchsorted(self.ranges[:, STOP], position, "right"))
        return i < len(self.ranges) and bool(
            self.ranges[i, START] <= position and self.ranges[i, FROM_ROW] <= row_number
        )
