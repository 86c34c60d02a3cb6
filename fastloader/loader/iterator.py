"""The loader's iterator. Its whole state is one step number; Grain's threads build the steps after it."""

import asyncio
import dataclasses
import json
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import grain
import jax

from fastloader.errors import file_errors
from fastloader.iterators.closing import ClosingIterator
from fastloader.iterators.state import State
from fastloader.loader.resuming import state_at, step_of

if TYPE_CHECKING:
    from fastloader.loader.loader import Loader

_STATE_FILE = "state.json"


@dataclasses.dataclass
class LoaderStats:
    """Of this process's rows. `tokens` counts the slots of `inputs`. Seconds add up over the workers."""

    batches: int = 0
    tokens: int = 0
    bytes: int = 0
    build_seconds: float = 0.0
    place_seconds: float = 0.0
    wait_seconds: float = 0.0  # for which `next` kept its caller waiting


@dataclasses.dataclass
class _Task:
    """Consecutive steps, each with its tokens and bytes, and then the error that the next one raised."""

    batches: list[tuple[dict[str, Any], int, int]] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    build_seconds: float = 0.0
    place_seconds: float = 0.0


class Indexed(grain.MapDataset):
    """A function of `range(length)`."""

    def __init__(self, function: Callable[[int], Any], length: int) -> None:
        super().__init__()
        self._function, self._length = function, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        # Grain's `repeat` relies on an index past the end wrapping round.
        return self._function(int(index) % self._length)


def _run(loader: "Loader", step: int, stop: int) -> _Task:
    """Builds and places steps `[step, stop)`, as many at once as have one size."""
    task, at_once = _Task(), sys.maxsize
    while step < stop:
        size, change = loader._schedule.run(step)
        n_steps = min(stop - step, change - step, at_once)
        try:
            started = time.perf_counter()
            host = loader._builder.build(step, n_steps)
            built = time.perf_counter()
            batches = loader._deliver(host, size)
        except Exception as error:
            if n_steps > 1:  # find the step at fault, so that those before it still arrive
                at_once = 1
                continue
            task.error = error
            break
        task.build_seconds += built - started
        task.place_seconds += time.perf_counter() - built
        tokens = host[0]["inputs"].size if "inputs" in host[0] else 0
        n_bytes = sum([array.nbytes for array in host[0].values()])
        task.batches += [(batch, tokens, n_bytes) for batch in batches]
        step += n_steps
    return task


class LoaderIterator(ClosingIterator):
    def __init__(self, loader: "Loader") -> None:
        self._loader, self._step, self._totals = loader, loader._start, LoaderStats()
        self._tasks: Any = None
        self._ready: deque[tuple[dict[str, Any], int, int]] = deque()
        self._error: BaseException | None = None
        super().__init__()

    @property
    def step(self) -> int:
        """The step that `next` gives next."""
        return self._step

    @property
    def stats(self) -> LoaderStats:
        return dataclasses.replace(self._totals)

    def start_prefetch(self) -> None:
        """Starts building now, rather than at the first `next`."""
        self._check_open()
        loader, first = self._loader, self._step
        if self._tasks is None and first < loader._stop:
            group, stop = loader._steps_per_task, loader._stop
            singles = min(loader._tasks_ahead + 1, stop - first)  # so that the first batch comes at once

            def start(task: int) -> int:
                return min(first + task + max(0, task - singles) * (group - 1), stop)

            n_tasks = singles + -(-(stop - first - singles) // group)
            tasks = Indexed(lambda task: _run(loader, start(task), start(task + 1)), n_tasks)
            options = grain.ReadOptions(num_threads=loader._threads, prefetch_buffer_size=loader._tasks_ahead)
            self._tasks = iter(tasks.to_iter_dataset(options))
            self._tasks.start_prefetch()

    def _wait(self) -> None:
        started = time.perf_counter()
        self.start_prefetch()
        if self._step >= self._loader._stop:
            raise StopIteration
        while not self._ready:
            if isinstance(self._error, StopIteration):  # it would pass for the end of the data
                raise RuntimeError(f"Building step {self._step} raised StopIteration.") from self._error
            if self._error is not None:
                raise self._error
            task = next(self._tasks)
            self._ready.extend(task.batches)
            self._error = task.error
            self._totals.build_seconds += task.build_seconds
            self._totals.place_seconds += task.place_seconds
        self._totals.wait_seconds += time.perf_counter() - started

    def __next__(self) -> dict[str, Any]:
        step, totals = self._step, self._totals
        try:
            if not self._ready:
                self._wait()
            batch, tokens, n_bytes = self._ready.popleft()
            totals.batches += 1
            totals.tokens += tokens
            totals.bytes += n_bytes
            self._step = step + 1
            return batch
        except BaseException:  # Ctrl-C too: Grain has lost a task, so start again from this step
            self._step = step
            self._release()
            raise

    def _release(self) -> None:
        tasks, self._tasks, self._error = self._tasks, None, None
        self._ready.clear()
        if tasks is not None:
            tasks.close()

    def get_state(self) -> State:
        """Plain JSON, the same on every host."""
        return state_at(self._loader.sampler, self._loader._schedule, self._step)

    def set_state(self, state: State) -> None:
        """Resumes from a state saved on any number of hosts. One whose past differs is refused."""
        step = step_of(self._loader.sampler, self._loader._schedule, state)
        self._release()
        self._step = step

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax. Grain would write a file for each process, which no other count can restore."""
        text = json.dumps(self.get_state(), indent=2)
        primary = not jax.distributed.is_initialized() or jax.process_index() == 0

        async def write() -> None:
            path = await directory.await_creation() / _STATE_FILE
            if primary:
                await asyncio.to_thread(path.write_text, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        async def read() -> None:
            with file_errors(path := directory / _STATE_FILE):
                text = await asyncio.to_thread(path.read_text)
            self.set_state(json.loads(text))

        return read()
