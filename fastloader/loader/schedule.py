"""Decides which rows each step takes.

Steps take consecutive *positions*. A row's position is its number less the skipped rows before it.
"""

import bisect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int
from fastloader.samplers.base import Ints

Ramp = int | Mapping[int, int] | Mapping[str, int]
Ranges = Iterable[tuple[int, int]]


def ramp_of(name: str, ramp: Ramp) -> tuple[list[int], list[int]]:
    """The steps at which the value of the argument `name` changes, and the values."""
    if isinstance(ramp, list | tuple):
        raise BadTypeError(f"{name} must be an integer, or a dict {{first_step: value}}, but is {ramp!r}.")
    if not isinstance(ramp, Mapping):
        return [0], [check_int(name, ramp)]
    given: dict[int, int] = {}
    for key, value in ramp.items():
        is_digits = (
            isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20
        )  # JSON's keys are strings
        if (step := check_int(f"A step in {name}", int(key) if is_digits else key, 0)) in given:
            raise BadValueError(f"{name} gives step {step} twice, in {ramp}. Keep one.")
        given[step] = check_int(f"{name} from step {step}", value)
    if 0 not in given:
        raise BadValueError(f"{name} must give a value from step 0, but is {ramp}.")
    steps = [0]
    for step in sorted(given):
        if given[step] != given[steps[-1]]:
            steps.append(step)
    return steps, [given[step] for step in steps]


def _merged(skip_rows: Ranges) -> list[tuple[int, int]]:
    try:
        given = [(start, stop) for start, stop in skip_rows]
    except (TypeError, ValueError):
        raise BadTypeError(f"skip_rows must be a list of (start, stop) pairs, but is {skip_rows!r}.") from None
    checked = [(check_int("A start in skip_rows", a, 0), check_int("Its stop in skip_rows", b, a)) for a, b in given]
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(checked):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        elif start < stop:
            merged.append((start, stop))
    return merged


class Schedule:
    """Maps steps to rows, given ramps and skips. `end_row` is where a finite pass ends.

    `sizes` lists the batch sizes. If steps differ in length, `lengths` maps each size to the length of its rows.
    """

    def __init__(self, batch_size: Ramp, skip_rows: Ranges, end_row: int | None = None) -> None:
        self.first_steps, self.sizes = ramp_of("batch_size", batch_size)
        self.lengths: dict[int, int] = {}
        self._positions = [0]
        for step, following, size in zip(self.first_steps, self.first_steps[1:], self.sizes, strict=False):
            self._positions.append(self._positions[-1] + (following - step) * size)
        self.skips = _merged(skip_rows)
        self._skipped = np.cumsum([0] + [stop - start for start, stop in self.skips])
        self._gaps = np.array([start for start, _ in self.skips], np.int64) - self._skipped[:-1]
        self.n_positions = MAX_COUNT if end_row is None else self._positions_before(end_row)

    def _positions_before(self, row: int) -> int:
        return row - sum(min(stop, row) - start for start, stop in self.skips if start < row)

    def batch_size_at(self, step: int) -> int:
        return self.sizes[bisect.bisect_right(self.first_steps, step) - 1]

    def position(self, step: int) -> int:
        i = bisect.bisect_right(self.first_steps, step) - 1
        return self._positions[i] + (step - self.first_steps[i]) * self.sizes[i]

    def place(self, position: int) -> tuple[int, int]:
        """The step that takes a position, and the position's index within that step."""
        i = bisect.bisect_right(self._positions, position) - 1
        steps, index = divmod(position - self._positions[i], self.sizes[i])
        return self.first_steps[i] + steps, index

    def rows(self, positions: Ints) -> Ints:
        return positions + self._skipped[np.searchsorted(self._gaps, positions, "right")] if self.skips else positions

    def row(self, position: int) -> int:
        return position + int(self._skipped[bisect.bisect_right(self._gaps, position)])

    def position_of(self, row: int) -> int | None:
        """Returns the row's position, or None if no step takes it."""
        position = self._positions_before(row)
        return position if self.row(position) == row and position < self.n_positions else None

    def row_after(self, n_positions: int) -> int:
        """The row after those at the first `n_positions` positions. It may be a skipped one."""
        return self.row(n_positions - 1) + 1 if n_positions else 0

    def n_taken(self, step: int) -> int:
        """The number of rows in all earlier steps."""
        return min(self.position(step), self.n_positions)

    def next_row(self, step: int) -> int:
        """The row after those of all earlier steps."""
        return self.row_after(self.n_taken(step))

    def place_of_row(self, row: int) -> tuple[int, int]:
        """The step that takes a row or, if the row is skipped, the next one that is not, and its index in that step."""
        return self.place(self._positions_before(row))

    def step_of_row(self, row: int) -> int:
        return self.place_of_row(row)[0]

    def past(self, step: int, next_row: int) -> dict[str, Any]:
        """The batch sizes and skips that applied before `step`. `next_row` is the first row not yet taken."""
        sizes = (
            f"{size} from step {first}"
            for first, size in zip(self.first_steps, self.sizes, strict=True)
            if first < step
        )
        skips = (f"{start}:{stop}" for start, stop in self.skips if start < next_row)
        return {"batch_size": ", ".join(sizes), "skip_rows": ", ".join(skips)}


def first_row(step: int, batch_size: Ramp, *, skip_rows: Ranges = ()) -> int:
    """The number of the first row of a step, as the phases of a `Mix` and `skip_rows` take it."""
    schedule = Schedule(batch_size, skip_rows)
    return schedule.row(schedule.position(check_int("step", step, 0)))
