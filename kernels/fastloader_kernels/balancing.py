"""Assigns the rows of a step to devices, so that all devices have about the same cost in every micro-batch."""

import numpy as np

from fastloader_kernels._compile import Table, TableOut, helper, kernel

_LOAD, _SHARE, _ROWS = range(3)  # the columns of the heap


@helper
def _before(heap: Table, a: int, b: int) -> bool:
    return bool((heap[a, _LOAD], heap[a, _SHARE]) < (heap[b, _LOAD], heap[b, _SHARE]))


@helper
def _swap(heap: TableOut, a: int, b: int) -> None:
    for column in range(3):
        heap[a, column], heap[b, column] = heap[b, column], heap[a, column]


@helper
def _sink_first(heap: TableOut, n: int) -> None:
    at = 0
    while 2 * at + 1 < n:
        child = 2 * at + 1
        if child + 1 < n and _before(heap, child + 1, child):
            child += 1
        if not _before(heap, child, at):
            break
        _swap(heap, at, child)
        at = child


@kernel
def deal_rows(costs: Table, order: Table, n_shares: int, microbatches: int, out: TableOut) -> None:
    """Sets `out[s, place]` to the index of the row of step `s` that goes to that place, as order.md defines.

    `order[s]` lists the step's rows, costliest first. The batch size must be a multiple of `n_shares * microbatches`.
    """
    size = costs.shape[1]
    quantile, share = size // microbatches, size // n_shares
    heap = np.empty((n_shares, 3), np.int64)  # a min-heap, by load, of the shares that still have room
    for step in range(len(costs)):
        for microbatch in range(microbatches):
            n = n_shares
            for i in range(n):
                heap[i, _LOAD], heap[i, _SHARE], heap[i, _ROWS] = 0, i, 0
            for rank in range(microbatch * quantile, (microbatch + 1) * quantile):
                row = order[step, rank]
                out[step, heap[0, _SHARE] * share + heap[0, _ROWS] * microbatches + microbatch] = row
                heap[0, _LOAD] += costs[step, row]
                heap[0, _ROWS] += 1
                if heap[0, _ROWS] * microbatches == share:
                    n -= 1
                    _swap(heap, 0, n)
                _sink_first(heap, n)
