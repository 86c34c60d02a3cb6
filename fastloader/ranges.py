"""Arithmetic on many half-open ranges at once. Extent tables and requests to object stores are both built on it."""

from typing import NamedTuple

import numpy as np

from fastloader.arrays import Ints


class Overlaps(NamedTuple):
    """Overlap `k` is `[starts[k], stops[k])`, the intersection of range `ranges[k]` and interval `intervals[k]`."""

    ranges: Ints
    intervals: Ints
    starts: Ints
    stops: Ints


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For consecutive groups of these sizes, returns each item's group and its index within that group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - packed_starts(counts)[groups]


def packed_starts(counts: Ints) -> Ints:
    """Returns where ranges of these lengths start when they are laid end to end."""
    return np.cumsum(counts) - counts


def overlaps(firsts: Ints, ends: Ints, starts: Ints, stops: Ints) -> Overlaps:
    """Intersects ranges, in any order, with the sorted, disjoint and non-empty intervals `[firsts, ends)`.

    The overlaps come in the order of the ranges. Positions that lie in no interval are left out.
    """
    low = np.searchsorted(ends, starts, "right")
    ranges, nth = expand(np.where(starts < stops, np.searchsorted(firsts, stops) - low, 0))
    intervals = low[ranges] + nth
    begin, end = np.maximum(starts[ranges], firsts[intervals]), np.minimum(stops[ranges], ends[intervals])
    return Overlaps(ranges, intervals, begin, end)


def disjoint(starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    """Sorts ranges, trims their overlaps and drops the empty ones. Returns their original indices, starts and stops."""
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], stops[order]
    np.maximum(starts[1:], np.maximum.accumulate(stops)[:-1], out=starts[1:])
    kept = starts < stops
    return order[kept], starts[kept], stops[kept]
