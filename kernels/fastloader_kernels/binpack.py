"""Bin packing on a histogram of lengths, so that the cost does not grow with the number of pieces.

Rows that hold the same piece lengths form a *group*, and pieces are added to many rows of a group in one step. The
groups form a tree: each node has its parent's contents plus `COUNT` pieces of `LENGTH`. Node 0 is the empty rows.

The result has one *pattern* for each group that still has rows. A pattern is a list of *runs*, and a run is `COUNT`
pieces of one `LENGTH`.

A piece takes the room of its `size`: its length rounded up to a multiple of `align`, which divides the row's length.
"""

import functools
import heapq
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import ZERO, Ints, IntsOut, Table, TableOut, helper, kernel, lean_kernel

_PARENT, _LENGTH, _COUNT, _ROWS, _FREE, _SEGMENTS, _LONGEST, _NEXT = range(8)  # columns of the nodes
_NO_ROOM, _NO_FIT = -1, -2  # the node table is full; the pieces do not fit in the given number of rows
# Worst fit stops at this many nodes. It only gets here when `max_segments` is so large that continuing would take
# minutes and save no rows.
_MAX_SPREAD_NODES = 1 << 19

FIRST_ROW, FIRST_RUN = range(2)  # columns of the patterns; an extra last entry holds the totals
LENGTH, COUNT, FIRST_RANK = range(3)  # columns of the runs


@helper
def _start(nodes: TableOut, rows: int, seq_len: int) -> None:
    nodes[0] = 0
    nodes[0, _ROWS] = rows
    nodes[0, _FREE] = seq_len
    nodes[0, _NEXT] = -1


@helper
def _branch(nodes: TableOut, new: int, parent: int, rows: int, length: int, size: int, count: int) -> None:
    """Adds `count` pieces of `length` to each of `rows` rows of `parent`, and moves those rows to group `new`."""
    nodes[parent, _ROWS] -= rows
    nodes[new, _PARENT] = parent
    nodes[new, _LENGTH] = length
    nodes[new, _COUNT] = count
    nodes[new, _ROWS] = rows
    nodes[new, _FREE] = nodes[parent, _FREE] - size * count
    nodes[new, _SEGMENTS] = nodes[parent, _SEGMENTS] + count
    nodes[new, _LONGEST] = nodes[parent, _LONGEST] if parent else length  # pieces come longest first


@lean_kernel
def _best_fit(histogram: Ints, max_segments: int, align: int, waiting: IntsOut, nodes: TableOut) -> int:
    """Best-fit-decreasing. Returns the number of nodes, or `_NO_ROOM`.

    Groups with space for the current length are on a stack, with the least free space on top. The other groups are in
    `waiting`, as linked lists indexed by free space. As the length decreases, each group that now has enough space has
    less than every group on the stack, so it is pushed on top and no search is needed.
    """
    seq_len = len(histogram) - 1
    _start(nodes, 1 << 62, seq_len)
    top, n = ZERO, ZERO + 1
    for length in range(seq_len, 0, -1):
        while waiting[length] >= 0:
            group = waiting[length]
            waiting[length] = nodes[group, _NEXT]
            nodes[group, _NEXT] = top
            top = group
        left, size = histogram[length], length + -length % align
        while left:
            if n == len(nodes):
                return _NO_ROOM
            count = min(min(nodes[top, _FREE] // size, max_segments - nodes[top, _SEGMENTS]), left)
            rows = min(nodes[top, _ROWS], left // count)
            _branch(nodes, n, top, rows, length, size, count)
            left -= rows * count
            if nodes[top, _ROWS] == 0:
                top = nodes[top, _NEXT]
            free = nodes[n, _FREE]
            if nodes[n, _SEGMENTS] < max_segments:
                if free >= length:
                    nodes[n, _NEXT] = top
                    top = n
                else:
                    nodes[n, _NEXT] = waiting[free]
                    waiting[free] = n
            n += 1
    nodes[0, _ROWS] = 0
    return n


@kernel
def _worst_fit(histogram: Ints, max_segments: int, align: int, n_rows: int, nodes: TableOut) -> int:
    """Worst-fit-decreasing into `n_rows` rows. Returns the number of nodes, `_NO_ROOM` or `_NO_FIT`."""
    seq_len = len(histogram) - 1
    _start(nodes, n_rows, seq_len)
    emptiest = [(-seq_len, 0)]
    n = 1
    for length in range(seq_len, 0, -1):
        left = histogram[length]
        while left:
            if not emptiest or -emptiest[0][0] < length or n == _MAX_SPREAD_NODES:
                return _NO_FIT
            if n == len(nodes):
                return _NO_ROOM
            group = emptiest[0][1]
            rows = min(nodes[group, _ROWS], left)
            _branch(nodes, n, group, rows, length, length + -length % align, 1)
            left -= rows
            if nodes[group, _ROWS] == 0:
                heapq.heappop(emptiest)
            if nodes[n, _SEGMENTS] < max_segments:
                heapq.heappush(emptiest, (-nodes[n, _FREE], n))
            n += 1
    nodes[0, _ROWS] = 0
    return n


@lean_kernel
def _tabulate(nodes: Table, ranks: IntsOut, patterns: TableOut, runs: TableOut) -> int:
    """Writes a pattern for each group that has rows, and as many runs as fit. Returns the total number of runs."""
    pattern = row = run = 0
    for group in range(len(nodes)):
        rows = nodes[group, _ROWS]
        if rows == 0:
            continue
        patterns[pattern, FIRST_ROW] = row
        patterns[pattern, FIRST_RUN] = run
        node = group
        while node:
            node, run = nodes[node, _PARENT], run + 1
        node, at = group, run
        while node and run <= len(runs):
            at -= 1
            length = nodes[node, _LENGTH]
            runs[at, LENGTH] = length
            runs[at, COUNT] = nodes[node, _COUNT]
            runs[at, FIRST_RANK] = ranks[length]
            ranks[length] += rows * nodes[node, _COUNT]
            node = nodes[node, _PARENT]
        pattern, row = pattern + 1, row + rows
    patterns[pattern, FIRST_ROW] = row
    patterns[pattern, FIRST_RUN] = run
    return run


def _grow(fit: Callable[[TableOut], int], histogram: Ints) -> NDArray[np.int64] | None:
    """Calls `fit` with larger node tables until one is large enough. Returns None if the pieces do not fit."""
    room = 64 + 16 * int(np.count_nonzero(histogram))
    while (n := fit(nodes := np.empty((room, 8), np.int64))) == _NO_ROOM:
        room *= 4
    return None if n == _NO_FIT else nodes[:n]


def _table(nodes: Table, seq_len: int) -> tuple[Table, Table]:
    patterns = np.empty((np.count_nonzero(nodes[:, _ROWS]) + 1, 2), np.int64)
    ranks = np.zeros(seq_len + 1, np.int64)
    runs = np.empty((_tabulate(nodes, ranks, patterns, np.empty((0, 3), np.int64)), 3), np.int64)
    _tabulate(nodes, ranks, patterns, runs)
    return patterns, runs


def _spread(nodes: Table, seq_len: int, cap: int, align: int, longest: int) -> Table:
    """Uses worst fit to repack the rows whose pieces are all at most `longest`, if that takes fewer rows."""
    chosen, rest = nodes.copy(), nodes.copy()
    chosen[nodes[:, _LONGEST] > longest, _ROWS] = 0
    rest[:, _ROWS] -= chosen[:, _ROWS]
    patterns, runs = _table(chosen, seq_len)
    rows_of_run = np.repeat(np.diff(patterns[:, FIRST_ROW]), np.diff(patterns[:, FIRST_RUN]))
    histogram = np.zeros(seq_len + 1, np.int64)
    np.add.at(histogram, runs[:, LENGTH], rows_of_run * runs[:, COUNT])

    sizes = -(-np.arange(seq_len + 1) // align) * align
    low = max(-(-int(histogram @ sizes) // seq_len), -(-int(histogram.sum()) // cap))
    high = int(patterns[-1, FIRST_ROW])
    middle = high - 1  # usually no row can be saved, and trying one fewer first shows that at once
    while low < high:
        fitted = _grow(functools.partial(_worst_fit, histogram, cap, align, middle), histogram)
        if fitted is None:
            low = middle + 1
        else:
            fitted[fitted[:, _PARENT] > 0, _PARENT] += len(rest)
            nodes, high = np.concatenate([rest, fitted]), middle
        middle = (low + high) // 2
    return nodes


def pack_histogram(histogram: Ints, max_segments: int | None, align: int) -> tuple[Table, Table]:
    """Packs `histogram[n]` pieces of each length `n` into rows, and returns the patterns and runs.

    Rows are `len(histogram) - 1` long. A piece's rank is its index among the pieces of the same length. For each run of
    a pattern, the pattern's row `j` takes the pieces with ranks `FIRST_RANK + j * COUNT + range(COUNT)`.
    """
    seq_len = len(histogram) - 1
    cap = min(max_segments or seq_len, seq_len)
    best = _grow(lambda out: _best_fit(histogram, cap, align, np.full(seq_len + 1, -1), out), histogram)
    assert best is not None
    # Best fit leaves the shortest pieces for the last rows, which then reach `max_segments` while half empty. With a
    # small `max_segments` it is best to repack all rows, and with a large one only the rows of short pieces, so try
    # both.
    if np.any((best[:, _SEGMENTS] == cap) & (best[:, _FREE] > 0)):
        limits = sorted({seq_len, min(seq_len, 2 * seq_len // cap)})
        plans = [_spread(best, seq_len, cap, align, longest) for longest in limits]
        best = min(plans, key=lambda nodes: int(nodes[:, _ROWS].sum()))
    return _table(best, seq_len)
