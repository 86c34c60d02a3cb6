"""The loader's iterator. Its whole state is one step number. Grain's threads build the steps after it."""

import asyncio
import dataclasses
import functools
import json
import time
from collections import deque
from collections.abc import Awaitable, Mapping
from typing import Any, NoReturn

import grain
import jax

from fastloader.errors import BadTypeError, BadValueError, OutageError, file_errors
from fastloader.io.remote.requests import Traffic
from fastloader.iterators.closing import ClosingIterator
from fastloader.loader.building import Builder
from fastloader.loader.datasets import Indexed
from fastloader.loader.output.host import Output
from fastloader.loader.readahead.budget import Budget
from fastloader.loader.readahead.fetching import ReadAhead
from fastloader.loader.resuming import state_at, step_of
from fastloader.loader.workers import Result, Tasks, Workers, run_steps
from fastloader.state.compare import Snapshot, State

_STATE_FILE, _STATE_KEY = "state.json", "fastloader_state"


def _parsed(text: str | bytes, origin: object) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError) as error:
        raise BadValueError(f"{origin} is damaged ({error}). Resume from another checkpoint.") from None


@dataclasses.dataclass
class LoaderStats:
    """Totals for this process's rows. `tokens` counts `inputs` with padding. Seconds are summed over the workers."""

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
        self, builder: Builder, output: Output, workers: Workers, budget: Budget, steps: range, *, finite: bool
    ) -> None:
        self._builder, self._output, self._workers, self._budget = builder, output, workers, budget
        self._step, self._stop, self._totals, self._traffic = steps.start, steps.stop, LoaderStats(), Traffic()
        self._results: Any = None  # Grain's iterator over the tasks' results, once it has started
        self._read_ahead: ReadAhead | None = None
        self._ready: deque[tuple[Any, int, int]] = deque()
        self._error: BaseException | None = None
        self._finite = finite
        super().__init__()

    def __repr__(self) -> str:
        where = f"step {self._step:,}" + f" of {self._stop:,}" * self._finite + ", closed" * self._closed
        return f"<LoaderIterator: at {where}, gave {self._totals.batches:,}, waited {self._totals.wait_seconds:.2f} s>"

    def __getstate__(self) -> NoReturn:
        raise BadTypeError("An iterator cannot be pickled or copied. Pickle its loader, and the result of get_state().")

    @property
    def step(self) -> int:
        """The step that `next` gives next."""
        return self._step

    @property
    def has_microbatches(self) -> bool:
        """Lets `to_device` refuse batches whose rows are not on the first axis."""
        return self._builder.shapes.has_microbatches

    @property
    def stats(self) -> LoaderStats:
        return dataclasses.replace(self._totals, **vars(self._traffic))

    def start_prefetch(self) -> None:
        """Starts building now, rather than at the first `next`."""
        with self._lock:
            self._check_open()
            if self._results is None and self._step < self._stop:
                self._start(self._step)

    def _start(self, step: int) -> None:
        builder, output, gate, steps = self._builder, self._output, self._gate, range(step, self._stop)
        tasks = Tasks(self._workers, step, self._stop)
        ahead = self._read_ahead = ReadAhead(
            builder, steps, self._workers.steps_ahead, self._budget, self._traffic, gate
        )

        def run(task: int) -> Result:
            return gate.run(run_steps, builder, output, ahead, tasks.start(task), tasks.start(task + 1))

        options = grain.ReadOptions(num_threads=self._workers.threads, prefetch_buffer_size=self._workers.tasks_ahead)
        self._results = iter(Indexed(run, tasks.count).to_iter_dataset(options))
        self._results.start_prefetch()

    def _wait(self) -> None:
        started = time.monotonic()
        self.start_prefetch()
        if self._step >= self._stop:
            raise StopIteration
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
        self._check_open()
        self._totals.wait_seconds += time.monotonic() - started

    def __next__(self) -> Any:
        self._lock.acquire()  # a third of the cost of `with`, which shows in a step of microseconds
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
        except BaseException as error:  # after any error or Ctrl-C, Grain has lost a task, so restart from here
            self._step = step
            self._release()
            if isinstance(error, Exception) and not isinstance(error, BadValueError):
                self._check_open()  # closing on another thread may be the cause
            raise
        finally:
            self._lock.release()

    def _release(self) -> None:
        running = self._read_ahead, self._results
        self._read_ahead = self._results = self._error = None
        self._ready.clear()
        self._builder.drop_spare_memory()
        for part in () if self._forked else running:  # after a fork, their locks may never be free
            if part is not None:
                part.close()

    def _survives_fork(self) -> bool:
        return self._results is None or not (self._workers.threads or self._budget.is_remote)

    def _after_fork(self) -> None:
        super()._after_fork()
        if self._forked:
            self._ready.clear()  # so that the first `next` is refused, not some later one

    def get_state(self) -> State:
        """Returns plain JSON, which is the same on every host."""
        return state_at(self._builder.sampler, self._builder.schedule, self._step)

    def snapshot(self) -> Snapshot:
        return functools.partial(state_at, self._builder.sampler, self._builder.schedule, self._step)

    def set_state(self, state: State) -> None:
        """Resumes from a state saved on any number of hosts. It is refused if the steps before it would differ."""
        if isinstance(state, Mapping) and _STATE_KEY in state:
            state = _parsed(state[_STATE_KEY], "The state_dict")
        with self._lock:
            if (early := self._step_to_start_early(state)) is not None:
                self._start(early)
            try:
                step = step_of(self._builder.sampler, self._builder.schedule, state)
            except BaseException:
                if early is not None:
                    self._release()
                raise
            if early is None:
                self._release()
            self._step, self._forked = step, False  # the next step starts threads of this process

    def _step_to_start_early(self, state: Any) -> int | None:
        """From a bucket, the first batch is fetched while a state is checked, unless that would run a user's code."""
        builder, step = self._builder, state.get("step") if isinstance(state, Mapping) else None
        is_idle = self._results is None and not (self._closed or self._forked)
        is_safe = builder.transform is None and not builder.sampler.runs_user_code
        is_valid = type(step) is int and 0 <= step < self._stop
        return step if self._budget.is_remote and self._workers.threads and is_idle and is_safe and is_valid else None

    def state_dict(self) -> dict[str, str]:
        """The state for PyTorch's checkpointers, as one string.

        `torch.distributed.checkpoint` loads only the keys that a new iterator has, and a state's keys vary by step.
        """
        return {_STATE_KEY: json.dumps(self.get_state())}

    def load_state_dict(self, state_dict: State) -> None:
        """PyTorch's name for `set_state`. Both take the result of `state_dict` or of `get_state`."""
        self.set_state(state_dict)

    async def save(self, directory: Any) -> Awaitable[None]:
        """Saves the state for Orbax. Grain writes a file for each process, so cannot restore on another number."""
        text = json.dumps(self.get_state(), indent=2)
        primary = jax.process_index() == 0

        async def write() -> None:
            path = await directory.await_creation() / _STATE_FILE
            if primary:
                await asyncio.to_thread(path.write_text, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        async def read() -> None:
            with file_errors(path := directory / _STATE_FILE):
                data = await asyncio.to_thread(path.read_bytes)
            self.set_state(_parsed(data, path))

        return read()
