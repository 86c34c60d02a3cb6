"""The shape of each step's batch, and the order in which its rows lie in host memory.

A *share* is the run of places that one device or rank holds. Place `j` goes to micro-batch `j % m`, row `j // m`, so a
share keeps its rows whatever `m` is. In host memory a share's rows are sorted by micro-batch, so that each device is
sent one contiguous array.
"""

import bisect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastloader.errors import BadValueError
from fastloader.loader.schedule import Ramp, Schedule, ramp_of


class Shape(NamedTuple):
    """`size` rows on all hosts together, in `n_shares` equal shares. `length` is set only with `lengths=`."""

    size: int
    n_shares: int
    microbatches: int | None = None
    length: int | None = None

    def leading(self, n_rows: int) -> tuple[int, ...]:
        """The axes that come before those of a row, in an array of `n_rows` rows."""
        return (n_rows,) if self.microbatches is None else (self.microbatches, n_rows // self.microbatches)

    def in_host_order(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Sorts each share's rows by micro-batch. `rows` holds whole shares, in the order of their places."""
        if self.microbatches is None:
            return rows
        n_rows = self.size // self.n_shares // self.microbatches
        by_place = rows.reshape(len(rows) // n_rows // self.microbatches, n_rows, self.microbatches, *rows.shape[1:])
        return by_place.swapaxes(1, 2).reshape(rows.shape)

    def stacked(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Rearranges whole shares in host order as `[microbatches, rows, ...]`. One share needs no copy."""
        if self.microbatches is None:
            return rows
        share = self.size // self.n_shares
        by_share = rows.reshape(len(rows) // share, *self.leading(share), *rows.shape[1:])
        return by_share.swapaxes(0, 1).reshape(*self.leading(len(rows)), *rows.shape[1:])


class Shapes:
    def __init__(self, schedule: Schedule, n_shares: int, microbatches: Ramp | None) -> None:
        counts: Sequence[int | None]
        firsts, counts = ([0], [None]) if microbatches is None else ramp_of("microbatches", microbatches)
        self._schedule, self._steps = schedule, sorted({*firsts, *schedule.first_steps})
        # With lengths, every size is a multiple of the smallest.
        sizes = [min(schedule.sizes) if schedule.lengths else schedule.batch_size_at(step) for step in self._steps]
        self._shapes = [
            Shape(size, n_shares, counts[bisect.bisect_right(firsts, step) - 1])
            for step, size in zip(self._steps, sizes, strict=True)
        ]
        for step, (size, _, count, _) in zip(self._steps, self._shapes, strict=True):
            if count is not None and size % (count * n_shares):
                raise BadValueError(
                    (f"From step {step}, " if step else "")
                    + f"batch_size={size} is not divisible into microbatches={count}"
                    + (f" on each of the {n_shares} devices or ranks that split the batch" if n_shares > 1 else "")
                    + f". Choose a multiple of {count * n_shares}, or other microbatches. They can change with the "
                    "batch size, as {first_step: m}."
                )
        by_length = [own._replace(size=size, length=n) for own in self._shapes for size, n in schedule.lengths.items()]
        self.all = by_length or self._shapes
        self.has_microbatches = microbatches is not None
        self.description = ", ".join(f"{n} from step {step}" for step, n in zip(firsts, counts, strict=True) if n)

    def at(self, step: int) -> tuple[Shape, int]:
        """The shape of a step's batch, and the next step at which that may change."""
        i = bisect.bisect_right(self._steps, step)
        if lengths := self._schedule.lengths:
            size, (_, n_shares, count, _) = self._schedule.batch_size_at(step), self._shapes[i - 1]
            return Shape(size, n_shares, count, lengths[size]), step + 1
        return self._shapes[i - 1], self._steps[i] if i < len(self._steps) else sys.maxsize
