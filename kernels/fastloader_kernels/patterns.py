"""Finds a sequence of token ids in the rows of a batch."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, MasksOut, Rows, array, kernel

Ids = Annotated[NDArray[np.int32], array(np.int32)]


@kernel
def match_pattern_into(inputs: Rows, pattern: Ids, segment_ids: Rows, lengths: Ints, out: MasksOut) -> None:
    """Sets `out` to true at the last token of each match, including overlapping matches, and to false elsewhere.

    A match must lie within the first `lengths[i]` tokens of row `i`. It must also lie within one non-zero segment,
    unless `segment_ids` has no rows. Requires a non-empty pattern and arrays of equal shape.
    """
    width = len(pattern)
    for i in range(len(inputs)):
        out[i] = False
        # Make one pass per id of the pattern. This vectorises, whereas a comparison that exits early does not.
        ends = out[i, width - 1 : max(lengths[i], width - 1)]
        ends[:] = True
        for k in range(width):
            tokens, wanted = inputs[i, k:], pattern[k]
            for j in range(len(ends)):
                ends[j] &= tokens[j] == wanted
            if len(segment_ids):
                here, last = segment_ids[i, k:], segment_ids[i, width - 1 :]
                for j in range(len(ends)):
                    ends[j] &= (here[j] == last[j]) & (last[j] != 0)
