"""`Loader`: the rows of a sampler, as steps."""

import functools
import math
import os
import sys
from typing import Any

import grain
import jax
import numpy as np

from fastloader.errors import (
    MAX_COUNT,
    BadTypeError,
    BadValueError,
    OutOfRangeError,
    check_choice,
    check_int,
    check_optional_int,
    require,
)
from fastloader.loader.building import Builder, Transform
from fastloader.loader.iterator import Indexed, LoaderIterator
from fastloader.loader.placement import Placement
from fastloader.loader.schedule import BatchSize, Ranges, Schedule
from fastloader.samplers.base import Arrays, Ints, Sampler, Span, allocate, check_sampler, is_built_in
from fastloader_kernels import unpermute
from fastloader_kernels.order import STEP_SEED

# A task costs a few hundred microseconds under the GIL, so one builds as many steps as fill this.
_TASK_BYTES, _MAX_TASK_STEPS = 32 << 20, 64
_MAX_WORKERS = 4


def _share(batch_size: int, rank: int, world_size: int) -> Ints:
    if batch_size % world_size:
        raise BadValueError(f"batch_size={batch_size} is not divisible by world_size={world_size}. Choose a multiple.")
    return np.arange(batch_size * rank // world_size, batch_size * (rank + 1) // world_size)


def _host_batch(builder: Builder, start: int, index: int) -> Arrays:
    return builder.build(start + index, 1)[0]


class Loader(grain.IterDataset):
    """Batches of a sampler's rows. Each is a pure function of the data, the settings and its step.

    Args:
        batch_size: rows in the global batch, or `{first_step: size}` for a ramp.
        sharding: a JAX sharding or device. Its spec applies whole to `[batch, seq_len]` fields, and only
            its batch axis to the others. Each process builds only the rows that its devices need.
        start_step, stop_step: iterate over `[start_step, stop_step)`. The default is endless.
        epochs: stop after this many. The last batch is filled with zero rows, and every batch gets `valid`.
        drop_remainder: with `epochs`, leave out a partial last batch instead, and `valid` too.
        skip_rows: `(start, stop)` ranges of rows to leave out.
        output: "jax", or "numpy" or "torch" for host arrays.
        rank, world_size: with host arrays, take this contiguous share of each batch.
        transform: `transform(batch, row_numbers)` returns a new dict of host arrays. It runs in the workers,
            so it must be row-wise, and draw any randomness from the row numbers.
        workers: threads that build batches.
        prefetch: batches built ahead. With 0, each is built when it is asked for.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: BatchSize,
        *,
        sharding: Any = None,
        start_step: int = 0,
        stop_step: int | None = None,
        epochs: int | None = None,
        drop_remainder: bool = False,
        skip_rows: Ranges = (),
        output: str = "jax",
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        workers: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        super().__init__()
        self.sampler = check_sampler("sampler", sampler)
        self._plan_steps(batch_size, skip_rows, start_step, stop_step, epochs, drop_remainder)
        slots = self._plan_output(check_choice("output", output, ("jax", "numpy", "torch")), sharding, rank, world_size)
        if transform is not None and not callable(transform):
            raise BadTypeError(f"transform must be a function of (batch, row_numbers), but is {transform!r}.")
        self._builder = Builder(sampler, self._schedule, slots, epochs is not None and not drop_remainder, transform)
        if self._placement and transform is None:  # so that a length which the mesh cannot split fails now
            self._placement.spec(allocate(self._builder.fields, 0), self._schedule.sizes[0])
        self._plan_workers(check_optional_int("workers", workers), check_optional_int("prefetch", prefetch, 0))

    def _plan_steps(
        self, batch_size: BatchSize, skip_rows: Ranges, start: int, stop: int | None, epochs: int | None, drop: bool
    ) -> None:
        n_rows, lanes, end_row = self.sampler.rows_per_epoch, self.sampler.lanes, None
        if epochs is not None:
            if n_rows is None:
                raise BadValueError(f"epochs={epochs} needs a sampler with epochs, and a Mix has none. Use stop_step.")
            end_row = check_int("epochs", epochs, 1, MAX_COUNT // n_rows) * int(n_rows)
        self._schedule = schedule = Schedule(batch_size, skip_rows, end_row)
        if lanes is not None and (schedule.sizes != [lanes] or schedule.skips):
            raise BadValueError(
                f"This sampler has lanes={lanes}, each of which continues itself, but batch_size={batch_size} and "
                f"skip_rows={schedule.skips}. Pass batch_size={lanes}, with no ramp and no skips."
            )
        self._start = check_int("start_step", start, 0)
        self._finite = stop is not None or epochs is not None
        whole_steps, extra_rows = schedule.place(schedule.n_positions)
        self._end = whole_steps + bool(extra_rows and epochs and not drop)  # no step from here on has rows
        if self._end == 0:
            raise BadValueError(
                f"epochs={epochs} gives {schedule.n_positions} rows, too few for a batch of {schedule.sizes[0]}. "
                "Lower batch_size, or leave out drop_remainder."
            )
        self._stop = self._end if stop is None else min(self._end, check_int("stop_step", stop, self._start))

    def _plan_output(self, output: str, sharding: Any, rank: int | None, world_size: int | None) -> dict[int, Ints]:
        self._output, self._placement = output, None
        if output == "jax":
            if (rank, world_size) != (None, None):
                raise BadValueError("rank and world_size are for output='numpy' or 'torch'. With JAX, pass sharding.")
            self._placement = Placement(sharding)
            return {size: self._placement.slots(size) for size in self._schedule.sizes}
        if sharding is not None:
            raise BadValueError(f"sharding is for output='jax'. With output={output!r}, pass rank and world_size.")
        if (rank is None) != (world_size is None):
            raise BadValueError(f"rank={rank} and world_size={world_size}: pass both, or neither.")
        if output == "torch":
            require("torch", "output='torch'", "torch")
        world_size = check_int("world_size", 1 if world_size is None else world_size)
        rank = check_int("rank", rank or 0, 0, world_size - 1)
        return {size: _share(size, rank, world_size) for size in self._schedule.sizes}

    def _plan_workers(self, workers: int | None, prefetch: int | None) -> None:
        row_bytes = sum(math.prod(field.shape) * field.dtype.itemsize for field in self._builder.fields.values())
        batch_bytes = max(1, row_bytes * max(len(slots) for slots in self._builder.slots.values()))
        group = 1  # the user's code may be slow, and then the first batch should not wait for 63 others
        if is_built_in(self.sampler) and self._builder.transform is None:
            group = min(max(1, _TASK_BYTES // batch_bytes), _MAX_TASK_STEPS)
        if workers is None:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            workers = min(cores, _MAX_WORKERS)
        if prefetch is None:
            prefetch = group * (workers + 1)
        self._steps_per_task = max(1, min(group, prefetch // (workers + 1)))
        self._tasks_ahead = prefetch // self._steps_per_task
        self._threads = min(workers, self._tasks_ahead)

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self)

    def __len__(self) -> int:
        if not self._finite:
            raise BadTypeError("This loader is endless, so it has no len(). Pass epochs or stop_step.")
        return max(0, self._stop - self._start)

    def __bool__(self) -> bool:
        return self._stop > self._start

    @property
    def steps_per_epoch(self) -> int | None:
        """Rounded up. None for a `Mix` or a ramp."""
        n_rows, sizes = self.sampler.rows_per_epoch, self._schedule.sizes
        return None if n_rows is None or len(sizes) > 1 else -(-int(n_rows) // sizes[0])

    def _checked(self, step: int) -> tuple[int, int]:
        """A step that has rows, and its batch size."""
        if (step := check_int("step", step, 0)) >= self._end:
            raise OutOfRangeError(f"The rows end after {self._end} steps, so there is no step {step}.")
        return step, self._schedule.run(step)[0]

    def _deliver(self, batches: list[Arrays], batch_size: int) -> list[dict[str, Any]]:
        if self._placement is not None:
            return self._placement.place(batches, batch_size)
        if self._output == "torch":
            return [{name: _to_torch(name, array) for name, array in batch.items()} for batch in batches]
        return batches

    def batch_at(self, step: int) -> dict[str, Any]:
        """What iteration gives at a step."""
        step, size = self._checked(step)
        return self._deliver(self._builder.build(step, 1), size)[0]

    def spec(self, step: int = 0) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape, dtype and sharding of each field, for compiling ahead of time."""
        step, size = self._checked(step)
        batch = self._builder.build(step, 1)[0] if self._builder.transform else allocate(self._builder.fields, 0)
        if self._placement is not None:
            return self._placement.spec(batch, size)
        n_rows = len(self._builder.slots[size])
        return {
            name: jax.ShapeDtypeStruct(
                (n_rows, *array.shape[1:]), _torch_dtype(name, array) if self._output == "torch" else array.dtype
            )
            for name, array in batch.items()
        }

    def row_numbers(self, step: int) -> Ints:
        """The sampler's rows in a step's global batch, with -1 for the zero rows that fill the last."""
        step, size = self._checked(step)
        return np.asarray(self._builder.row_numbers(step, 1, np.arange(size))[0])

    def explain(self, step: int) -> list[list[Span]]:
        """For each row of a step's global batch, the spans of documents that it holds."""
        return [self.sampler.spans(row) if row >= 0 else [] for row in self.row_numbers(step).tolist()]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[tuple[int, int]]:
        """The sorted `(step, row in batch)` pairs that hold a document, in one epoch of its source."""
        found = []
        for row in self.sampler.find(document, epoch=epoch, source=source):
            if (position := self._schedule.position_of(int(row))) is not None:
                step, index = self._schedule.place(position)
                if self.sampler._periodic:
                    index = int(unpermute(index, self._schedule.run(step)[0], seed=STEP_SEED, epoch=step))
                if step < self._end:
                    found.append((step, index))
        return sorted(found)

    def as_map_dataset(self) -> Any:
        """A `grain.MapDataset` of this process's NumPy batches, from `start_step` on."""
        length = len(self) if self._finite else sys.maxsize
        return Indexed(functools.partial(_host_batch, self._builder, self._start), length)


def _torch_dtype(name: str, array: Any) -> Any:
    """PyTorch's losses want ids as int64."""
    return np.dtype(np.int64) if name in ("inputs", "targets") and array.dtype == np.int32 else array.dtype


def _to_torch(name: str, array: Any) -> Any:
    import torch

    return torch.from_numpy(np.require(array, _torch_dtype(name, array), ["C", "W"]))
