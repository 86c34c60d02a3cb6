"""The schedule of a mixture: maps each row of the mixture to a source and a row number within that source.

A phase is a range of rows with fixed weights. Each phase has a binary tree whose leaves are the sources, and each node
sends a fixed fraction of its rows to the left. A source's deficit is the rows that its weights entitled it to in
earlier phases, minus the rows that it supplied.

All arithmetic is in integers, so every machine computes the same schedule. docs/reference/order.md defines it.
"""

import bisect
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from fastloader.arrays import digest_of
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int
from fastloader.samplers.base import Ints
from fastloader_kernels.mixing import FRACTION, GIVEN, OFFSET, SOURCE, deal_rows

Value = TypeVar("Value")

_ONE = 1 << 63  # fractions, offsets and deficits are fixed-point numbers in which this is 1.0


def whole_weights(weights: Any, known: Mapping[str, int], first_row: int) -> dict[str, int]:
    """Returns the positive weights, sorted by name and scaled to integers with no common factor."""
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
        raise BadValueError(f"The weights {where}are all zero. Give at least one source a positive weight.")
    return _whole(exact)


def _whole(exact: Mapping[str, Fraction]) -> dict[str, int]:
    scale = math.lcm(*(value.denominator for value in exact.values()))
    whole = {name: value.numerator * (scale // value.denominator) for name, value in sorted(exact.items())}
    factor = math.gcd(*whole.values())
    return {name: weight // factor for name, weight in whole.items()}


def _nodes(weights: list[int], deficits: list[int]) -> tuple[list[int], list[int]]:
    """Returns each tree node's fraction and offset. The offset favours the side with the larger deficit."""
    weight, deficit = [0, *accumulate(weights)], [0, *accumulate(deficits)]
    fractions, offsets, todo = [0] * len(weights), [0] * len(weights), [(0, len(weights))]
    while todo:
        low, high = todo.pop()
        if high - low > 1:
            middle = (low + high) // 2
            left, both = weight[middle] - weight[low], weight[high] - weight[low]
            owed = deficit[middle] - deficit[low] - (deficit[high] - deficit[low]) * left // both
            fractions[middle] = max(1, left * _ONE // both)
            offsets[middle] = min(max(_ONE // 2 + owed, 0), _ONE - 1)
            todo += (low, middle), (middle, high)
    return fractions, offsets


def _leaf_counts(fractions: list[int], offsets: list[int], n_rows: int) -> list[int]:
    """Returns how many of a phase's first `n_rows` rows go to each leaf."""
    counts, todo = [0] * len(fractions), [(0, len(fractions), n_rows)]
    while todo:
        low, high, n = todo.pop()
        if high - low == 1:
            counts[low] = n
        elif n:
            middle = (low + high) // 2
            left = (n * fractions[middle] + offsets[middle]) >> 63
            todo += (low, middle, left), (middle, high, n - left)
    return counts


def _phases(weights: Any) -> dict[int, Any]:
    """Returns the weights by first row. A row may be a string of digits, as a key of JSON is."""
    if not isinstance(weights, Mapping):
        raise BadTypeError(f"weights must be {{name: weight}} or {{first_row: {{name: weight}}}}, not {weights!r}.")
    if not any(isinstance(value, Mapping) for value in weights.values()):
        return {0: weights}
    phases = {}
    for key, own in weights.items():
        row = check_int("A phase's first row", int(key) if isinstance(key, str) and key.isdecimal() else key, 0)
        if row in phases:
            raise BadValueError(f"Two phases start at row {row}, of which one has the key {key!r}. Keep one.")
        phases[row] = own
    if min(phases) != 0:
        raise BadValueError(f"The first phase must start at row 0, but starts at row {min(phases)}.")
    return phases


def in_force(values: Mapping[int, Value], row: int) -> Value:
    """Looks up a row in `{first_row: value}`."""
    return values[max(first for first in values if first <= row)]


def _rows_before(fractions: list[int] | Ints, offsets: list[int] | Ints, leaf: int, n: int) -> int:
    """Returns how many rows of a phase come before row `n` of a leaf."""
    path, low, high = [], 0, len(fractions)
    while high - low > 1:
        path.append(middle := (low + high) // 2)
        low, high = (low, middle) if leaf < middle else (middle, high)
    for middle in reversed(path):  # find the first row at which this side has received n + 1 rows
        fraction, offset = int(fractions[middle]), int(offsets[middle])
        n = ((n + 1) * _ONE - offset - 1) // fraction if leaf < middle else (n * _ONE + offset) // (_ONE - fraction)
    return n


class Dealer:
    """With `rows_per_token`, which gives that ratio for some sources by name, the weights are fractions of tokens.

    A ratio is `{first_row: ratio}`, in rows of its source. Where one changes, a phase is cut in two.

    Attributes:
        starts: the first row of each phase that was given.
        row_weights: `{first_row: {name: weight}}` for every phase, as shares of rows.
    """

    def __init__(
        self,
        names: Sequence[str],
        weights: Mapping[Any, Any],
        rows_per_token: Callable[[list[str]], Mapping[str, Mapping[int, Fraction]]] | None = None,
    ) -> None:
        phases, index = _phases(weights), {name: i for i, name in enumerate(names)}
        self.starts, self.row_weights = sorted(phases), dict[int, dict[str, int]]()
        given, owed, start = [0] * len(names), [0] * len(names), 0
        trees, self._descriptions, given_before = [], [], [given.copy()]
        as_given = {first: whole_weights(phases[first], index, first) for first in self.starts}
        ratios = rows_per_token(sorted(set().union(*as_given.values()))) if rows_per_token else {}
        while start < MAX_COUNT:
            following = bisect.bisect_right(self.starts, start)
            whole = as_given[self.starts[following - 1]]
            stop = self.starts[following] if following < len(self.starts) else MAX_COUNT
            text = " ".join(f"{name}={weight}" for name, weight in whole.items())
            short = text if len(text) <= 80 else hashlib.sha256(text.encode()).hexdigest()[:16]
            if ratios:
                now = {name: in_force(ratios[name], given[index[name]]) for name in whole}
                whole = _whole({name: weight * now[name] for name, weight in whole.items()})
                short += f" by tokens ({digest_of([str(ratio) for ratio in now.values()])})"
            sources, total = [index[name] for name in whole], sum(whole.values())
            fractions, offsets = _nodes(list(whole.values()), [owed[source] for source in sources])
            for leaf, (name, source) in enumerate(zip(whole, sources, strict=True)):
                for row in (row for row in ratios.get(name, ()) if row > given[source]):
                    stop = min(stop, start + _rows_before(fractions, offsets, leaf, row - given[source]))
            trees.append(np.array([fractions, offsets, sources, [given[source] for source in sources]], np.int64).T)
            counts = _leaf_counts(fractions, offsets, stop - start)
            for source, weight, count in zip(sources, whole.values(), counts, strict=True):
                given[source] += count
                owed[source] += (stop - start) * _ONE * weight // total - count * _ONE
            given_before.append(given.copy())
            self._descriptions.append(f"from row {start}: {short}")
            self.row_weights[start], start = whole, stop
        self._starts = list(self.row_weights)
        # [phase, source]: rows supplied before each phase, then the totals at MAX_COUNT rows.
        self._given_before = np.array(given_before, np.int64)
        self._first_rows = np.array(self._starts, np.int64)
        self._first_leaves = np.cumsum([0] + [len(tree) for tree in trees])
        self._trees = np.ascontiguousarray(np.concatenate(trees))

    def deal(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns each row's source index, and its row number within that source."""
        sources, numbers = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        deal_rows(self._first_rows, self._first_leaves, self._trees, rows, sources, numbers)
        return sources, numbers

    def describe(self, n_rows: int) -> str:
        """Describes the weights of the phases that overlap the first `n_rows` rows."""
        return "; ".join(self._descriptions[: bisect.bisect_left(self._starts, n_rows)])

    def _tree(self, phase: int) -> Ints:
        return self._trees[self._first_leaves[phase] : self._first_leaves[phase + 1]]

    def given(self, n_rows: int) -> list[int]:
        """Returns how many of the first `n_rows` rows come from each source."""
        phase = bisect.bisect_right(self._starts, n_rows) - 1
        tree, given = self._tree(phase), self._given_before[phase].copy()
        counts = _leaf_counts(tree[:, FRACTION].tolist(), tree[:, OFFSET].tolist(), n_rows - self._starts[phase])
        given[tree[:, SOURCE]] += counts
        return list(given.tolist())

    def row_of(self, source: int, number: int) -> int | None:
        """The inverse of `deal`. Returns None if the mixture never uses row `number` of this source."""
        phase = int(np.searchsorted(self._given_before[:, source], number, "right")) - 1
        if phase == len(self._starts):
            return None
        tree = self._tree(phase)
        leaf = int(np.argmax(tree[:, SOURCE] == source))
        n = number - int(tree[leaf, GIVEN])
        return self._starts[phase] + _rows_before(tree[:, FRACTION], tree[:, OFFSET], leaf, n)
