"""The loader's iterator. Its whole state is one step number. Grain's threads build the steps after it."""

import asyncio
import dataclasses
import json
import os
import time
from collections import deque
from collections.abc import Awaitable
from typing import Any

import grain
import jax

from fastloader.corpus.remote.requests import Traffic
from fastloader.errors import BadValueError, OutageError, file_errors
from fastloader.iterators.closing import ClosingIterator
from fastloader.iterators.state import State
from fastloader.loader.budget import Budget
from fastloader.loader.building import Builder
from fastloader.loader.datasets import Indexed
from fastloader.loader.outputs import HostOutput
from fastloader.loader.placement import Placement
from fastloader.loader.readahead import ReadAhead
from fastloader.loader.resuming import state_at, step_of
from fastloader.loader.tasks import Result, Tasks, Workers, run_steps

_STATE_FILE = "state.json"


@dataclasses.dataclass
class LoaderStats:
    """For this process's rows. `tokens` is the size of `inputs`, with padding. Seconds are summed over the workers."""

    batches: int = 0
    tokens: int = 0
    bytes: int = 0
    build_seconds: float = 0.0
    place_seconds: float = 0.0
    wait_seconds: float = 0.0  # how long `next` kept its caller waiting
    requests: int = 0  # to object stores, including what was read ahead, but not retries
    bytes_fetched: int = 0


class LoaderIterator(ClosingIterator):
    def __init__(
        self, builder: Builder, output: Placement | HostOutput, workers: Workers, budget: Budget, steps: range
    ) -> None:
        self._builder, self._output, self._workers, self._budget = builder, output, workers, budget
        self._step, self._stop, self._totals, self._traffic = steps.start, steps.stop, LoaderStats(), Traffic()
        self._results: Any = None  # Grain's iterator over the tasks' results, once it has started
        self._read_ahead: ReadAhead | None = None
        self._process = os.getpid()  # in which it started
        self._ready: deque[tuple[dict[str, Any], int, int]] = deque()
        self._error: BaseException | None = None
        super().__init__()

    @property
    def step(self) -> int:
        """The step that `next` gives next."""
        return self._step

    @property
    def stats(self) -> LoaderStats:
        return dataclasses.replace(self._totals, **vars(self._traffic))

    def start_prefetch(self) -> None:
        """Starts building now, rather than at the first `next`."""
        self._check_open()
        if self._results is not None or self._step >= self._stop:
            return
        builder, output, tasks = self._builder, self._output, Tasks(self._workers, self._step, self._stop)
        ahead = ReadAhead(
            builder, range(self._step, self._stop), self._workers.steps_ahead, self._budget, self._traffic
        )
        self._process, self._read_ahead = os.getpid(), ahead

        def run(task: int) -> Result:
            return run_steps(builder, output, ahead, tasks.start(task), tasks.start(task + 1))

        options = grain.ReadOptions(num_threads=self._workers.threads, prefetch_buffer_size=self._workers.tasks_ahead)
        self._results = iter(Indexed(run, tasks.count).to_iter_dataset(options))
        self._results.start_prefetch()

    def _wait(self) -> None:
        started = time.monotonic()
        self.start_prefetch()
        if self._step >= self._stop:
            raise StopIteration
        if self._process != os.getpid() and (self._workers.threads or self._budget.is_remote):
            raise BadValueError(
                "This iterator was started before a fork, and its threads do not exist in the child. Make a new one "
                "there, or start workers with the 'spawn' method."
            )
        while not self._ready:
            if isinstance(self._error, OutageError) and self._error.time < started:  # it may be over by now
                self._release()
                self.start_prefetch()
            if isinstance(self._error, StopIteration):  # the caller would mistake it for the end of the data
                raise RuntimeError(f"Building step {self._step} raised StopIteration.") from self._error
            if self._error is not None:
                raise self._error
            result = next(self._results)
            self._ready.extend(result.batches)
            self._error = result.error
            self._totals.build_seconds += result.build_seconds
            self._totals.place_seconds += result.place_seconds
        self._totals.wait_seconds += time.monotonic() - started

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
        except BaseException:  # after any error or Ctrl-C, Grain has lost a task, so restart from this step
            self._step = step
            self._release()
            raise

    def _release(self) -> None:
        running = self._read_ahead, self._results
        self._read_ahead = self._results = self._error = None
        self._ready.clear()
        for part in running if self._process == os.getpid() else ():  # after a fork, their locks may never be free
            if part is not None:
                part.close()

    def get_state(self) -> State:
        """Plain JSON, the same on every host."""
        return state_at(self._builder.sampler, self._builder.schedule, self._step)

    def set_state(self, state: State) -> None:
        """Resumes from a state saved on any number of hosts. It is refused if the steps before it would differ."""
        step = step_of(self._builder.sampler, self._builder.schedule, state)
        self._release()
        self._step = step

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax. Grain would write a file for each process, and could not restore on another number."""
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
