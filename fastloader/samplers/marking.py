"""Marks where a sequence of ids occurs in the rows of another sampler."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastloader.corpus.arrays import as_int32, token_array
from fastloader.errors import BadValueError
from fastloader.samplers.base import Arrays, Field, Ints, Sampler, Span, check_fill, check_sampler, is_built_in
from fastloader_kernels.patterns import match_pattern_into


class MarkPattern(Sampler):
    """Adds `event_mask`, true at the last input token of each match of `pattern`.

    Overlapping matches count. A match never crosses a row, a segment or padding.
    """

    def __init__(self, sampler: Sampler, pattern: ArrayLike) -> None:
        self.sampler = check_sampler("sampler", sampler)
        inputs = sampler.fields.get("inputs")
        if inputs is None or len(inputs.shape) != 1 or inputs.dtype != np.int32 or "event_mask" in sampler.fields:
            raise BadValueError(
                f"MarkPattern needs a sampler with int32 'inputs' and no 'event_mask', but got {sampler.fields}."
            )
        if sampler.fields.get("segment_ids", inputs) != inputs:
            raise BadValueError(f"segment_ids must be {inputs} like inputs, but is {sampler.fields['segment_ids']}.")
        ids = token_array("pattern", pattern)
        if not 0 < len(ids) <= inputs.shape[0]:
            raise BadValueError(f"pattern must be 1 to {inputs.shape[0]} ids, but is {ids.tolist()}.")
        self.pattern = as_int32("pattern", ids).copy()
        self.fields = {**sampler.fields, "event_mask": Field(inputs.shape, bool)}
        self.rows_per_epoch, self.lanes = sampler.rows_per_epoch, sampler.lanes
        self._periodic, self._built_in = sampler._periodic, is_built_in(sampler)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        marks, inputs = out.pop("event_mask"), out["inputs"]
        self.sampler.fill(numbers, out)
        lengths = np.full(len(numbers), inputs.shape[1])
        if "segment_ids" not in out and (own := self.sampler.lengths(numbers)) is not None:
            np.clip(own, 0, lengths, out=lengths)
        match_pattern_into(inputs, self.pattern, out.get("segment_ids", inputs[:0]), lengths, marks)

    def identity(self, n_rows: int) -> dict[str, Any]:
        return {**self.sampler.identity(n_rows), "pattern": self.pattern.tolist()}

    def announce(self, row_numbers: Ints) -> None:
        self.sampler.announce(row_numbers)

    def lengths(self, row_numbers: Ints) -> Ints | None:
        return self.sampler.lengths(row_numbers)

    def spans(self, row_number: int) -> list[Span]:
        return self.sampler.spans(row_number)

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        return self.sampler.find(document, epoch=epoch, source=source)
