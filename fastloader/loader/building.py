"""Builds this process's rows of any steps, in host memory."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastloader.errors import BadTypeError, BadValueError
from fastloader.loader.memory import Pool
from fastloader.loader.order import StepOrder
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays, Ints, Sampler, fill_scattered
from fastloader.samplers.fields import Field, Role, role_of

Transform = Callable[[Arrays, Ints], Mapping[str, Any]]

_SPARE_BUFFERS = 8


def bytes_in_a_row(fields: Mapping[str, Field]) -> int:
    return sum(math.prod(field.shape) * field.dtype.itemsize for field in fields.values())


class Filler:
    """Fills pooled host arrays with rows of one length. `rows` writes them, and is `sampler` or its compact form."""

    def __init__(self, sampler: Sampler, rows: Sampler, with_valid: bool) -> None:
        self.sampler, self.rows, self._with_valid = sampler, rows, with_valid
        self.fields = dict(rows.fields) | ({"valid": Field((), bool, axes=())} if with_valid else {})
        self.row_bytes = bytes_in_a_row(self.fields)
        self._pool: Pool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def drop_spare_memory(self) -> None:
        self._pool = None

    def filled(self, numbers: Ints) -> Arrays:
        pool = self._pool
        if pool is None or pool.n_rows < len(numbers):
            pool = self._pool = Pool(self.fields, len(numbers), _SPARE_BUFFERS)
        elif pool.n_rows > 2 * len(numbers):  # a short run of steps must not hold a large buffer
            pool = Pool(self.fields, len(numbers), 0)
        arrays, real = pool.take(len(numbers)), numbers >= 0
        if real.all():
            self.rows.announce(numbers)
            self.rows.fill(numbers, {name: arrays[name] for name in self.rows.fields})
        else:
            for name, array in arrays.items():
                array[~real] = self.rows.ignored_values.get(name, 0)
            if real.any():
                self.rows.announce(numbers[real])
                fill_scattered(self.rows, numbers[real], np.flatnonzero(real), arrays)
        if self._with_valid:
            arrays["valid"][:] = real
        return arrays


class Builder:
    """Builds the batches of any steps, with `fillers[shape.length]`.

    `slots[batch_size]` lists, in order, the places of the global batch that this process holds.
    """

    def __init__(
        self, order: StepOrder, slots: dict[int, Ints], fillers: dict[int | None, Filler], transform: Transform | None
    ) -> None:
        self.order, self.slots, self.fillers, self.transform = order, slots, fillers, transform
        self.sampler, self.schedule, self.shapes = order.sampler, order.schedule, order.shapes

    def drop_spare_memory(self) -> None:
        for filler in self.fillers.values():
            filler.drop_spare_memory()

    def own_rows(self, step: int, stop: int) -> Ints:
        """The row numbers that this process builds in steps `[step, stop)`, step by step."""
        found = []
        while step < stop:
            shape, change = self.shapes.at(step)
            end = min(stop, change)
            found.append(self.order.rows_of_process(step, end - step, self.slots[shape.size]).reshape(-1))
            step = end
        rows = np.concatenate(found)
        return rows[rows >= 0]

    def n_tokens(self, batch: Arrays, shape: Shape) -> int:
        """Counts the input tokens, padding included, in a batch from `build`."""
        filler = self.fillers[shape.length]
        if self.transform is None:
            n_rows = len(next(iter(batch.values())))
            sizes = {name: n_rows * math.prod(field.shape) for name, field in filler.sampler.fields.items()}
        else:
            sizes = {name: array.size for name, array in batch.items()}
        return sizes.get("inputs") or sum(n for name, n in sizes.items() if Role.INPUT in role_of(name, filler.fields))

    def build(self, step: int, n_steps: int) -> list[Arrays]:
        """The batches of consecutive steps of one shape, from one call to the sampler. Rows are flat, in host order."""
        shape = self.shapes.at(step)[0]
        slots = self.slots[shape.size]
        by_step = self.order.row_numbers(step, n_steps, slots if self.transform else shape.in_host_order(slots))
        arrays = self.fillers[shape.length].filled(by_step.reshape(-1))
        if n_steps == 1:
            batches = [arrays]
        else:
            stacks = [array.reshape(*by_step.shape, *array.shape[1:]) for array in arrays.values()]
            batches = [dict(zip(arrays, values, strict=True)) for values in zip(*stacks, strict=True)]
        if self.transform is None:
            return batches
        batches = [
            _checked(self.transform(batch, rows), arrays, len(rows))
            for batch, rows in zip(batches, by_step, strict=True)
        ]
        return [{name: shape.in_host_order(array) for name, array in batch.items()} for batch in batches]


def _checked(result: Any, pooled: Arrays, n_rows: int) -> Arrays:
    """Checks what a transform returned. Arrays that it made are copied, because it may write to them again."""
    if not isinstance(result, Mapping) or not result:
        raise BadTypeError(f"transform must return a dict of arrays, but returned {result!r:.80}.")
    batch = {name: np.asarray(value) for name, value in result.items()}
    for name, array in batch.items():
        if array.shape[:1] != (n_rows,) or array.dtype.hasobject:
            raise BadValueError(
                f"transform returned {name!r} as {array.dtype}{list(array.shape)}. Every field must be numeric "
                f"and have one entry for each of the {n_rows} rows."
            )
        if not any(np.may_share_memory(array, own) for own in pooled.values()):
            batch[name] = array.copy()
    return batch
