"""Hands tasks to the workers, and collects their outcomes in order. This is all that the calling process does."""

import concurrent.futures
import contextlib
import multiprocessing.forkserver
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from fastloader.errors import BadTypeError, StorageError
from fastloader.prepare.copying import CopyJob, CopyTask, copy_task
from fastloader.prepare.outcomes import Outcome
from fastloader.prepare.processes import ProcessPool, usable_cores
from fastloader.prepare.tally import Tally
from fastloader.prepare.tasks import FileTask, RecordTask, Task
from fastloader.prepare.worker import Job, run_task
from fastloader.prepare.workspace import FINISHED, RUNNING

_MAX_HELD_CHARACTERS = 1 << 27  # of records that the caller has read, and that wait for a worker
_STOP_SECONDS = 15
_MAX_THREADS = 8  # in a pool, or for one task: parsing holds the GIL, so more would only wait
_MAX_SUBMITTED = 4096  # tasks submitted to an executor of unknown size
_MIN_BYTES_FOR_PROCESSES = 1 << 24  # less than this is done before they would have started


@contextlib.contextmanager
def worker_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, BrokenExecutor) and type(error).__name__ != "KilledWorker":  # the second is Dask's
            raise
        raise StorageError(
            "A worker ended abruptly, perhaps for lack of memory. Run it again, if need be with fewer workers: "
            "finished work is kept."
        ) from error


def check_executor(executor: object) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise BadTypeError(f"executor must be a concurrent.futures.Executor, but is {executor!r}.")


def start_early(executor: Executor | None, total_bytes: int | None) -> None:
    """If processes will be used, lets their fork server do its imports while the caller goes on."""
    if isinstance(executor, ProcessPool) and (total_bytes is None or total_bytes >= _MIN_BYTES_FOR_PROCESSES):
        multiprocessing.forkserver.ensure_running()


@contextlib.contextmanager
def workers_for(
    executor: Executor | None, workers: int | None, total_bytes: int | None
) -> Iterator[tuple[Executor, int | None]]:
    """Yields the executor to use, and its number of workers if that is known."""
    if isinstance(executor, ProcessPool) and total_bytes is not None and total_bytes < _MIN_BYTES_FOR_PROCESSES:
        executor = None
    with worker_errors():
        if executor is not None:
            yield executor, workers
            return
        with ThreadPoolExecutor(workers := workers or min(usable_cores(), _MAX_THREADS)) as pool:
            yield pool, workers


@dataclass(eq=False)
class _Entry:
    task: Any  # a `Task`, or a `CopyTask` if the job is a `CopyJob`
    key: str
    future: "Future[Outcome] | None" = None  # None for a pipe, which is read here when its turn comes


class Runner:
    """Keeps up to `max_submitted` tasks in the executor, each with `threads` threads.

    `on_progress` is called with the numbers of bytes and documents done.

    `limit` caps the documents. No task knows how many documents come before it. So each reads up to the whole
    limit, and the one in which the limit falls is run again with the exact remainder.
    """

    def __init__(
        self,
        job: Job | CopyJob,
        executor: Executor,
        max_submitted: int | None,
        threads: int,
        limit: int | None,
        on_progress: Callable[[int, int], None] | None,
    ) -> None:
        self._job, self._executor, self._limit = job, executor, limit
        self._perform: Callable[..., Outcome] = run_task if isinstance(job, Job) else copy_task
        self._max_submitted = max_submitted or _MAX_SUBMITTED
        self._threads, self._on_progress = min(threads, _MAX_THREADS), on_progress
        self._finished = (job.run.work / FINISHED).listing()[0].keys()
        self._queue: deque[_Entry] = deque()  # in the order of the input
        self._running: set[_Entry] = set()
        self._ended: SimpleQueue[_Entry] = SimpleQueue()
        self._n_bytes = self._n_documents = self._n_ended = self._held = 0  # the first three count ended tasks
        self._reports: dict[_Entry, list[int]] = {}
        self._last_look = time.monotonic()

    def _submit(self, task: Any, limit: int | None) -> _Entry:
        entry = _Entry(task, self._job.key(task, limit))
        if isinstance(task, FileTask) and task.files[0].is_pipe:
            return entry
        arguments = self._job, task, entry.key, limit, self._threads, entry.key in self._finished
        entry.future = self._executor.submit(self._perform, *arguments)
        self._running.add(entry)
        self._held += 0 if isinstance(task, FileTask) else task.n_characters
        entry.future.add_done_callback(lambda _: self._ended.put(entry))
        return entry

    def _has_room(self) -> bool:
        if self._limit is not None and (self._n_documents >= self._limit or len(self._running) > 2 * self._n_ended):
            return False  # starts slowly, since the first task may well be enough
        return len(self._running) < self._max_submitted and self._held < _MAX_HELD_CHARACTERS

    def _show_progress(self) -> None:
        if self._on_progress is None:
            return
        work, now = self._job.run.work, time.monotonic()
        if now - self._last_look >= work.report_seconds:
            self._last_look, reporting = now, (work / RUNNING).listing()[0]
            for entry in self._running:
                if entry.key in reporting and len(counts := (work.read(f"{RUNNING}/{entry.key}") or b"").split()) == 2:
                    self._reports[entry] = list(map(int, counts))
        n_bytes, n_documents = map(sum, zip((self._n_bytes, self._n_documents), *self._reports.values(), strict=True))
        self._on_progress(n_bytes, min(n_documents, self._limit or n_documents))

    def _wait(self) -> None:
        """Waits until a task ends, or it is time to show progress."""
        with contextlib.suppress(Empty):
            entry = self._ended.get(timeout=self._job.run.work.report_seconds)
            self._running.remove(entry)
            self._reports.pop(entry, None)
            if entry.future and not entry.future.cancelled() and entry.future.exception() is None:
                self._n_documents += entry.future.result().n_documents
            self._n_bytes, self._n_ended = self._n_bytes + entry.task.n_bytes, self._n_ended + 1
            if not isinstance(entry.task, FileTask):
                self._held -= entry.task.n_characters
                entry.task = RecordTask()  # frees the documents
        self._show_progress()

    def _outcome(self, entry: _Entry, tally: Tally) -> Outcome:
        remaining = self._limit and self._limit - tally.n_documents
        if entry.future is None:
            outcome = self._perform(self._job, entry.task, entry.key, remaining, _MAX_THREADS, False)
            self._n_documents += outcome.n_documents
            self._n_bytes += entry.task.n_bytes
            self._show_progress()
            return outcome
        outcome = entry.future.result()
        if isinstance(entry.task, FileTask) and remaining and self._limit != remaining <= outcome.n_documents:
            self._n_bytes -= entry.task.n_bytes
            entry = self._submit(entry.task, remaining)
            while entry in self._running:
                self._wait()
            return entry.future.result()  # type: ignore[union-attr]
        return outcome

    def _collect(self, tally: Tally, until: Callable[[], bool]) -> bool:
        """Adds outcomes to `tally` until the condition holds. Returns False as soon as the limit is reached."""
        while True:
            while self._queue and self._queue[0] not in self._running:
                if not tally.ignores((entry := self._queue.popleft()).task):
                    tally.add(entry.task, self._outcome(entry, tally))
                if tally.n_documents == self._limit:
                    return False
            if not self._queue or (self._ended.empty() and until()):
                return True
            self._wait()

    def run(self, tasks: Iterator[Task | CopyTask | None], tally: Tally) -> None:
        """Adds each outcome to `tally`, until the input or the limit ends. A None task waits for earlier ones."""
        until: Callable[[], bool] = self._has_room
        while self._collect(tally, until):
            try:
                task = next(tasks)
            except Exception as error:  # the end, or a failure of the user's iterable; earlier tasks are finished first
                if self._collect(tally, lambda: False) and not isinstance(error, StopIteration):
                    raise
                return
            if task is not None:
                self._queue.append(self._submit(task, self._limit))
            until = self._has_room if task is not None else (lambda: False)

    def wind_down(self, stop_workers: Callable[[], None]) -> None:
        """Waits for the tasks that are no longer wanted, so that none writes after the run has ended."""
        if busy := [entry.future for entry in self._running if entry.future]:
            stop_workers()
            # Not cancelled at once, since Dask calls a task cancelled while it is still running.
            for future in concurrent.futures.wait(busy, _STOP_SECONDS).not_done:
                future.cancel()
