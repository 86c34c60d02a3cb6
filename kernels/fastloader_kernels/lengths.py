"""Groups an epoch's examples into steps of one length each, as docs/reference/order.md defines."""

import numpy as np

from fastloader_kernels._compile import AnyIntsOut, Bytes, BytesOut, Ints, IntsOut, Word, kernel
from fastloader_kernels.order import permute_each

_AT_ONCE = 4096


@kernel
def group_steps(
    groups: Bytes, shuffle: bool, key: Word, sizes: Ints, starts: Ints, queues: IntsOut, rows: AnyIntsOut, out: BytesOut
) -> None:
    """Writes the epoch's row indices to `rows`, step after step, and each step's group to `out`.

    The example of rank `r` is in group `groups[r]`, whose steps have `sizes[group]` rows. A group's rows wait from
    `queues[starts[group]]` on. `rows` and `out` must have room for the unfinished groups, which come last.
    """
    n, n_rows, n_steps, waiting = len(groups), 0, 0, np.zeros(len(sizes), np.int64)
    ranks, limits, keys = np.empty(_AT_ONCE, np.int64), np.empty(_AT_ONCE, np.int64), np.empty(_AT_ONCE, np.uint64)
    for first in range(0, n, _AT_ONCE):
        count = min(_AT_ONCE, n - first)
        for i in range(count):
            ranks[i], limits[i], keys[i] = first + i, n, key
        if shuffle:
            permute_each(ranks[:count], limits, keys)
        for i in range(count):  # a loop of its own, so that the cache misses overlap
            ranks[i] = groups[ranks[i]]
        for i in range(count):
            group = ranks[i]
            queues[starts[group] + waiting[group]] = first + i
            waiting[group] += 1
            if waiting[group] == sizes[group]:
                for j in range(sizes[group]):
                    rows[n_rows + j] = queues[starts[group] + j]
                out[n_steps], n_steps, n_rows, waiting[group] = group, n_steps + 1, n_rows + sizes[group], 0
    for group in range(len(sizes)):
        if waiting[group]:
            for j in range(waiting[group]):
                rows[n_rows + j] = queues[starts[group] + j]
            out[n_steps], n_steps, n_rows = group, n_steps + 1, n_rows + waiting[group]
