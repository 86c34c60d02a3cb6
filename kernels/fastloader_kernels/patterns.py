"""Finds a sequence of ids in rows."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, MasksOut, Rows, array, kernel

Ids = Annotated[NDArray[np.int32], array(np.int32)]


@kernel
def match_pattern_into(inputs: Rows, pattern: Ids, segment_ids: Rows, lengths: Ints, out: MasksOut) -> None:
    """Sets `out` true at the last token of each match, overlapping ones too, and false elsewhere.

    A match lies in the first `lengths[i]` tokens of row `i` and, unless `segment_ids` has no rows, in
    one non-zero segment. Needs a pattern that is not empty, and equal shapes.
    """
    width = len(pattern)
    for i in range(len(inputs)):
        out[i] = False
        # One pass for each id of the pattern vectorises, which a comparison that exits early does not.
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
