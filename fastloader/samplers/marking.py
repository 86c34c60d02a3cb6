"""Marks where a sequence of ids occurs in the rows of another sampler."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.arrays import as_int32, token_array
from fastloader.errors import BadValueError
from fastloader.fixed import fixed
from fastloader.samplers.base import Arrays, Ints, Sampler, check_fill
from fastloader.samplers.fields import Field
from fastloader.samplers.rows.piece_sampler import token_samplers
from fastloader.samplers.settings import same_shapes
from fastloader.samplers.traits import Traits, built_in
from fastloader.samplers.wrappers import Wrapper, same_kind_of_rows
from fastloader_kernels.patterns import match_pattern_into


def _checked_pattern(marker: Wrapper, pattern: ArrayLike) -> NDArray[np.int32]:
    ids, seq_len = token_array("pattern", pattern), marker.fields["inputs"].shape[0]
    if not 0 < len(ids) <= seq_len:
        raise BadValueError(f"pattern must be 1 to {seq_len} ids, but is {ids.tolist()}.")
    return as_int32("pattern", ids).copy()


@fixed(fields=same_shapes, pattern=_checked_pattern, sampler=same_kind_of_rows)
class MarkPattern(Wrapper):
    """Adds `event_mask`, true at the last input token of each match of `pattern`.

    Overlapping matches count. A match never crosses a row, a segment or padding.
    """

    def __init__(self, sampler: Sampler, pattern: ArrayLike) -> None:
        super().__init__(sampler)
        inputs = sampler.fields.get("inputs")
        if inputs is None or len(inputs.shape) != 1 or inputs.dtype != np.int32 or "event_mask" in sampler.fields:
            raise BadValueError(
                f"MarkPattern needs a sampler with int32 'inputs' and no 'event_mask', but got {sampler.fields}."
            )
        if sampler.fields.get("segment_ids", inputs) != inputs:
            raise BadValueError(f"segment_ids must be {inputs} like inputs, but is {sampler.fields['segment_ids']}.")
        if "segment_ids" not in sampler.fields and any(own.__traits__().has_gaps for _, own in token_samplers(sampler)):
            raise BadValueError(
                "With side='left' or align=, MarkPattern needs segment_ids to tell where the padding is, but a wrapper "
                "drops them. Keep that field, or put MarkPattern inside the wrapper."
            )
        self.pattern = _checked_pattern(self, pattern)
        self.fields["event_mask"] = Field(inputs.shape, bool, axes=inputs.axes)

    @built_in
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        marks, inputs = out["event_mask"], out["inputs"]
        super().fill(numbers, out)
        lengths = np.full(len(numbers), inputs.shape[1])
        if "segment_ids" not in out and (own := self.sampler.lengths(numbers)) is not None:
            np.clip(own, 0, lengths, out=lengths)
        match_pattern_into(inputs, self.pattern, out.get("segment_ids", inputs[:0]), lengths, marks)

    def __traits__(self) -> Traits:
        return Traits(wraps=True, keeps_slots=True)

    def identity(self, n_rows: int) -> dict[str, Any]:
        return {**super().identity(n_rows), "pattern": self.pattern.tolist()}
