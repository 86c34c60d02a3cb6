"""Builds this process's rows of any steps, in host memory."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastloader.errors import BadTypeError, BadValueError
from fastloader.loader.memory import Pool
from fastloader.loader.ordering import StepOrder
from fastloader.loader.schedule import Schedule
from fastloader.samplers.base import Arrays, Field, Ints, Sampler

Transform = Callable[[Arrays, Ints], Mapping[str, Any]]

_SPARE_BUFFERS = 8


class Builder:
    """`slots` gives, for each batch size, the sorted places in the global batch that this process fills."""

    def __init__(
        self,
        sampler: Sampler,
        schedule: Schedule,
        slots: dict[int, Ints],
        with_valid: bool,
        transform: Transform | None,
    ) -> None:
        self.sampler, self.schedule, self.slots, self.transform = sampler, schedule, slots, transform
        self.footprints = sampler.footprints()
        self.order, self.fields = StepOrder(sampler, schedule, self.footprints), dict(sampler.fields)
        if with_valid:
            if "valid" in self.fields:
                raise BadValueError("The sampler has a field 'valid', which epochs= adds itself. Rename it.")
            self.fields["valid"] = Field((), bool, axes=())
        self._with_valid = with_valid
        self._pool: Pool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def _own_by_step(self, step: int, n_steps: int) -> Ints:
        return self.order.row_numbers(step, n_steps, self.slots[self.schedule.batch_size_at(step)[0]])

    def own_rows(self, step: int, stop: int) -> Ints:
        """The row numbers that this process builds in steps `[step, stop)`, in order."""
        found = []
        while step < stop:
            end = min(stop, self.schedule.batch_size_at(step)[1])
            found.append(self._own_by_step(step, end - step).reshape(-1))
            step = end
        rows = np.concatenate(found)
        return rows[rows >= 0]

    def build(self, step: int, n_steps: int) -> list[Arrays]:
        """The batches of consecutive steps of one size, from one call to the sampler."""
        by_step = self._own_by_step(step, n_steps)
        numbers, pool = by_step.reshape(-1), self._pool
        if pool is None or pool.n_rows < len(numbers):
            pool = self._pool = Pool(self.fields, len(numbers), _SPARE_BUFFERS)
        elif pool.n_rows > 2 * len(numbers):  # a short run of steps must not hold a large buffer
            pool = Pool(self.fields, len(numbers), 0)
        arrays = out = pool.take(len(numbers))
        if self._with_valid:
            n_real = np.count_nonzero(np.greater_equal(numbers, 0, out=arrays["valid"]))
            numbers, out = numbers[:n_real], {name: arrays[name][:n_real] for name in self.sampler.fields}
            for name, array in arrays.items():
                array[n_real:] = self.sampler.ignored_values.get(name, 0)
        if len(numbers):
            self.sampler.announce(numbers)
            self.sampler.fill(numbers, out)
        if n_steps == 1:
            batches = [arrays]
        else:
            stacks = [array.reshape(*by_step.shape, *array.shape[1:]) for array in arrays.values()]
            batches = [dict(zip(arrays, values, strict=True)) for values in zip(*stacks, strict=True)]
        if self.transform is None:
            return batches
        return [_checked(self.transform(batch, rows), len(rows)) for batch, rows in zip(batches, by_step, strict=True)]


def _checked(result: Any, n_rows: int) -> Arrays:
    if not isinstance(result, Mapping) or not result:
        raise BadTypeError(f"transform must return a dict of arrays, but returned {result!r:.80}.")
    batch = {name: np.asarray(value) for name, value in result.items()}
    for name, array in batch.items():
        if array.shape[:1] != (n_rows,) or array.dtype.hasobject:
            raise BadValueError(
                f"transform returned {name!r} as {array.dtype}{list(array.shape)}. Every field must be numeric "
                f"and have one entry for each of the {n_rows} rows."
            )
    return batch
