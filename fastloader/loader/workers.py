"""Groups steps into tasks for the worker threads, and runs one task."""

import dataclasses
import os
import sys
import time
from typing import Any, NamedTuple

from fastloader.errors import OutageError
from fastloader.loader.building import Builder, bytes_in_a_row
from fastloader.loader.output.host import Output
from fastloader.loader.readahead.fetching import ReadAhead
from fastloader.samplers.rows.piece_sampler import token_samplers

# A task costs a few hundred microseconds under the GIL, so it builds as many steps as fit these limits.
_TASK_BYTES, _MAX_TASK_STEPS = 32 << 20, 64
_REMOTE_BATCH_BYTES = 96 << 20  # for all tasks together, which leaves memory for the HTTP client
_DEVICE_BYTES, _FEWEST_HELD = 192 << 20, 3  # by default, what waits on one device: these bytes, or else these batches
# Each batch holds the GIL for about as long as writing this many bytes takes. So batches of n times this size can keep
# n workers busy, and more would only queue for the GIL.
_WORKER_BYTES, _FEWEST_WORKERS, _MOST_WORKERS = 512 << 10, 4, 16
# jaxlib releases the GIL for each array that it places. With batches this small, two workers spend longer handing it to
# each other than they gain.
_ONE_WORKER_BYTES = 256 << 10


def _one_worker_is_quickest(builder: Builder) -> bool:
    """Whether JAX batches are tiny and not divided among devices, and their tokens need no wait for a disk."""
    for shape in builder.shapes.all:
        fields = builder.fillers[shape.length].sampler.fields  # compact rows take about as long to build as these
        if shape.n_shares > 1 or shape.size * bytes_in_a_row(fields) > _ONE_WORKER_BYTES:
            return False
    corpora = {inner.contents for _, inner in token_samplers(builder.sampler)}
    n_bytes = sum(corpus.n_tokens * corpus.dtype.itemsize for corpus in corpora)
    stays_cached = 0 < n_bytes <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return stays_cached and all(corpus.extents.addresses is not None for corpus in corpora)


class Workers(NamedTuple):
    """How many threads build steps, how many tasks they may be ahead, and how many steps a task has."""

    threads: int
    tasks_ahead: int
    steps_per_task: int

    @property
    def steps_ahead(self) -> int:
        return (self.tasks_ahead + 1) * self.steps_per_task

    @staticmethod
    def choose(builder: Builder, workers: int | None, prefetch: int | None, *, to_jax: bool) -> "Workers":
        row_bytes = {shape: builder.fillers[shape.length].row_bytes for shape in builder.shapes.all}
        batch_bytes = max(1, *(n * len(builder.slots[shape.size]) for shape, n in row_bytes.items()))
        runs_user_code = builder.sampler.runs_user_code or builder.transform is not None
        is_remote = any(footprint.remote_bytes for footprint in builder.order.footprints)
        if workers is None and to_jax and not (runs_user_code or is_remote) and _one_worker_is_quickest(builder):
            workers = 1
        elif workers is None:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            useful = 0 if builder.transform else batch_bytes // _WORKER_BYTES  # a transform's size is not known
            workers = min(cores, max(useful, _FEWEST_WORKERS), _MOST_WORKERS)
        task_bytes = _TASK_BYTES
        if runs_user_code:
            task_bytes = 0  # user code may be slow, and then the first batch should not wait for 63 others
        elif is_remote:
            task_bytes = _REMOTE_BATCH_BYTES // (workers + 2)
        group = min(max(1, task_bytes // batch_bytes), _MAX_TASK_STEPS)
        if prefetch is None:
            share_bytes = max(1, *(n * shape.size // shape.n_shares for shape, n in row_bytes.items()))
            held = max(_FEWEST_HELD, _DEVICE_BYTES // share_bytes)
            group = max(1, min(group, held // (workers + 2)))
            prefetch = min(group * (workers + 1), held - group)
        steps_per_task = max(1, min(group, prefetch // (workers + 1)))
        tasks_ahead = prefetch // steps_per_task
        return Workers(min(workers, tasks_ahead), tasks_ahead, steps_per_task)


class Tasks:
    """Divides steps `[first, stop)` into tasks. The first few have one step each, for a quick first batch."""

    def __init__(self, workers: Workers, first: int, stop: int) -> None:
        self._steps_per_task, self._first, self._stop = workers.steps_per_task, first, stop
        self._singles = min(workers.tasks_ahead + 1, stop - first)
        self.count = self._singles + -(-(stop - first - self._singles) // workers.steps_per_task)

    def start(self, task: int) -> int:
        """The task's first step."""
        extra = max(0, task - self._singles) * (self._steps_per_task - 1)
        return min(self._first + task + extra, self._stop)


@dataclasses.dataclass
class Result:
    """The batches of consecutive steps, each with its tokens and bytes, then any error that the next step raised."""

    batches: list[tuple[Any, int, int]] = dataclasses.field(default_factory=list)
    error: BaseException | None = None
    build_seconds: float = 0.0
    place_seconds: float = 0.0


def run_steps(builder: Builder, output: Output, ahead: ReadAhead, step: int, stop: int) -> Result:
    """Builds and places steps `[step, stop)`, as many in one call as have the same shape and read-ahead."""
    result, at_once = Result(), sys.maxsize
    while step < stop:
        shape, change = builder.shapes.at(step)
        end = min(stop, change, step + at_once)
        try:
            with ahead.serving(step, end) as end:
                started = time.perf_counter()
                host = builder.build(step, end - step)
                built = time.perf_counter()
                batches = output.place(host, shape)
        except Exception as error:
            # Find the step at fault, so that those before it still arrive. After an outage that would take too long.
            if end - step > 1 and not isinstance(error, OutageError):
                at_once = 1
                continue
            result.error = error
            break
        result.build_seconds += built - started
        result.place_seconds += time.perf_counter() - built
        tokens, n_bytes = builder.n_tokens(host[0], shape), sum([array.nbytes for array in host[0].values()])
        result.batches += [(batch, tokens, n_bytes) for batch in batches]
        step = end
    return result
