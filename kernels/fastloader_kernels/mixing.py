"""Maps any row number of a mixture to a source, and to a row number within that source.

A phase is a range of rows with fixed weights. Each phase has a balanced binary tree over its sources, stored as
consecutive entries of one table. The node over leaves `[low, high)` splits at `middle = (low + high) // 2` and stores
its `FRACTION` and `OFFSET` in entry `middle`. Of the first `n` rows that reach it,
`(n * FRACTION + OFFSET) >> 63` go left.
"""

import numpy as np

from fastloader_kernels._compile import Ints, IntsOut, Table, helper, kernel
from fastloader_kernels._machine import multiply_high
from fastloader_kernels.pieces import last_at_most

FRACTION, OFFSET, SOURCE, GIVEN = range(4)  # GIVEN: how many rows the source supplied in earlier phases


@helper
def _sent_left(n: int, fraction: int, offset: int) -> int:
    """Computes `(n * fraction + offset) >> 63` in 128-bit arithmetic."""
    low = np.uint64(n) * np.uint64(fraction)
    total = low + np.uint64(offset)
    high = multiply_high(np.uint64(n), np.uint64(fraction)) + np.uint64(total < low)
    return np.int64((high << np.uint64(1)) | (total >> np.uint64(63)))  # type: ignore[return-value]


@kernel
def deal_rows(
    first_rows: Ints, first_leaves: Ints, trees: Table, rows: Ints, sources: IntsOut, source_rows: IntsOut
) -> None:
    """Writes each row's source to `sources`, and its row number within that source to `source_rows`.

    `first_leaves` has the index in `trees` at which each phase starts, followed by `len(trees)`.
    """
    for i in range(len(rows)):
        phase = last_at_most(first_rows, rows[i])
        tree = trees[first_leaves[phase] : first_leaves[phase + 1]]
        n, low, high = rows[i] - first_rows[phase], 0, len(tree)
        while high - low > 1:
            middle = (low + high) >> 1
            before = _sent_left(n, tree[middle, FRACTION], tree[middle, OFFSET])
            if _sent_left(n + 1, tree[middle, FRACTION], tree[middle, OFFSET]) > before:
                n, high = before, middle
            else:
                n, low = n - before, middle
        sources[i] = tree[low, SOURCE]
        source_rows[i] = tree[low, GIVEN] + n
