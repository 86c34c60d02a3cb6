"""The schedule of a mixture: which source gives each row, and which of its own rows that is.

All arithmetic is in integers, so every machine deals alike. docs/order.md defines it.
"""

import bisect
import hashlib
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int
from fastloader.samplers.base import Ints
from fastloader_kernels.mixing import GIVEN, OFFSET, SHARE, SOURCE, deal_rows

_ONE = 1 << 63  # shares, offsets and deficits are multiples of 1 / _ONE


def _whole_weights(weights: Any, known: Mapping[str, int], first_row: int) -> dict[str, int]:
    """The positive weights, sorted by name, as integers with no common factor."""
    where = f"from row {first_row} " if first_row else ""
    if not isinstance(weights, Mapping):
        raise BadTypeError(f"The weights {where}must map source names to numbers, but are {weights!r}.")
    exact = {}
    for name, weight in weights.items():
        if name not in known:
            raise BadValueError(f"The weights {where}name {name!r}, but the sources are {', '.join(known)}.")
        try:
            if (value := Fraction(str(weight))).numerator < 0:
                raise ValueError
        except (ValueError, ZeroDivisionError):
            raise BadValueError(
                f"The weight of {name!r} {where}must be a finite number, 0 or more, not {weight!r}."
            ) from None
        if value.numerator:
            exact[name] = value
    if not exact:
        raise BadValueError(f"The weights {where}are all zero. Give some source a positive weight.")
    scale = math.lcm(*(value.denominator for value in exact.values()))
    whole = {name: value.numerator * (scale // value.denominator) for name, value in sorted(exact.items())}
    factor = math.gcd(*whole.values())
    return {name: weight // factor for name, weight in whole.items()}


def _nodes(weights: list[int], deficits: list[int]) -> tuple[list[int], list[int]]:
    """Each node's share and offset. The offset favours the side that is owed rows."""
    weight, deficit = [0, *accumulate(weights)], [0, *accumulate(deficits)]
    shares, offsets, todo = [0] * len(weights), [0] * len(weights), [(0, len(weights))]
    while todo:
        low, high = todo.pop()
        if high - low > 1:
            middle = (low + high) // 2
            left, both = weight[middle] - weight[low], weight[high] - weight[low]
            owed = deficit[middle] - deficit[low] - (deficit[high] - deficit[low]) * left // both
            shares[middle] = max(1, left * _ONE // both)
            offsets[middle] = min(max(_ONE // 2 + owed, 0), _ONE - 1)
            todo += (low, middle), (middle, high)
    return shares, offsets


def _leaf_counts(shares: list[int], offsets: list[int], n_rows: int) -> list[int]:
    """How many of a phase's first rows reach each leaf."""
    counts, todo = [0] * len(shares), [(0, len(shares), n_rows)]
    while todo:
        low, high, n = todo.pop()
        if high - low == 1:
            counts[low] = n
        elif n:
            middle = (low + high) // 2
            left = (n * shares[middle] + offsets[middle]) >> 63
            todo += (low, middle, left), (middle, high, n - left)
    return counts


class Dealer:
    def __init__(self, names: Sequence[str], weights: Mapping[Any, Any]) -> None:
        if not isinstance(weights, Mapping):
            raise BadTypeError(f"weights must be {{name: weight}} or {{first_row: {{name: weight}}}}, not {weights!r}.")
        phased = any(isinstance(value, Mapping) for value in weights.values())
        phases = {
            check_int("A phase's first row", row, 0): w for row, w in (weights if phased else {0: weights}).items()
        }
        self._starts = sorted(phases)
        if self._starts[0] != 0:
            raise BadValueError(f"The first phase must start at row 0, but starts at row {self._starts[0]}.")
        index = {name: i for i, name in enumerate(names)}
        given, owed = [0] * len(names), [0] * len(names)
        trees, self._descriptions, given_before = [], [], [given.copy()]
        for start, stop in zip(self._starts, [*self._starts[1:], MAX_COUNT], strict=True):
            whole = _whole_weights(phases[start], index, start)
            sources, total = [index[name] for name in whole], sum(whole.values())
            shares, offsets = _nodes(list(whole.values()), [owed[source] for source in sources])
            trees.append(np.array([shares, offsets, sources, [given[source] for source in sources]], np.int64).T)
            counts = _leaf_counts(shares, offsets, stop - start)
            for source, weight, count in zip(sources, whole.values(), counts, strict=True):
                given[source] += count
                owed[source] += (stop - start) * _ONE * weight // total - count * _ONE
            given_before.append(given.copy())
            text = " ".join(f"{name}={weight}" for name, weight in whole.items())
            short = text if len(text) <= 80 else hashlib.sha256(text.encode()).hexdigest()[:16]
            self._descriptions.append(f"from row {start}: {short}")
        self._given_before = np.array(given_before, np.int64)  # [phase, source], and at the end of time
        self._first_rows = np.array(self._starts, np.int64)
        self._first_leaves = np.cumsum([0] + [len(tree) for tree in trees])
        self._trees = np.ascontiguousarray(np.concatenate(trees))

    def deal(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's source, and its number in that source."""
        sources, numbers = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        deal_rows(self._first_rows, self._first_leaves, self._trees, rows, sources, numbers)
        return sources, numbers

    def describe(self, n_rows: int) -> str:
        """The phases that the first `n_rows` rows touch."""
        return "; ".join(self._descriptions[: bisect.bisect_left(self._starts, n_rows)])

    def _tree(self, phase: int) -> Ints:
        return self._trees[self._first_leaves[phase] : self._first_leaves[phase + 1]]

    def given(self, n_rows: int) -> list[int]:
        """How many of the first `n_rows` rows each source gave."""
        phase = bisect.bisect_right(self._starts, n_rows) - 1
        tree, given = self._tree(phase), self._given_before[phase].copy()
        counts = _leaf_counts(tree[:, SHARE].tolist(), tree[:, OFFSET].tolist(), n_rows - self._starts[phase])
        given[tree[:, SOURCE]] += counts
        return list(given.tolist())

    def row_of(self, source: int, number: int) -> int | None:
        """The inverse of `deal`. None if the source never comes to that row."""
        phase = int(np.searchsorted(self._given_before[:, source], number, "right")) - 1
        if phase == len(self._starts):
            return None
        tree = self._tree(phase)
        leaf = int(np.argmax(tree[:, SOURCE] == source))
        path, low, high = [], 0, len(tree)
        while high - low > 1:
            path.append(middle := (low + high) // 2)
            low, high = (low, middle) if leaf < middle else (middle, high)
        n = number - int(tree[leaf, GIVEN])
        for middle in reversed(path):  # the first row at which this side has had n + 1
            share, offset = int(tree[middle, SHARE]), int(tree[middle, OFFSET])
            if leaf < middle:
                n = ((n + 1) * _ONE - offset - 1) // share
            else:
                n = (n * _ONE + offset) // (_ONE - share)
        return self._starts[phase] + n
