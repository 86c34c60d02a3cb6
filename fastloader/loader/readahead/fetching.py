"""Fetches from object stores ahead of an iterator's workers, within a budget of bytes.

One thread goes through the coming steps a *window* at a time. It lists the window's requests, and submits them as
the budget has room. A worker builds the steps of one window at a time, and reads through it. What a window lacks, the
worker requests itself, so the budget decides only how many requests there are and how early.
"""

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Iterator

import numpy as np

from fastloader.io.remote.fetching import Fetched, in_parallel, using
from fastloader.io.remote.requests import Fetcher, Traffic
from fastloader.iterators.closing import Gate
from fastloader.loader.building import Builder
from fastloader.loader.readahead.budget import Budget
from fastloader.loader.readahead.foresight import Foresight, Needs, size_of

_WINDOW_ROWS, _WINDOW_PIECES = 1 << 14, 1 << 12
_MAX_PIECES = 4 * _WINDOW_PIECES  # several seconds of requests; more would only cost memory
_RATE_SECONDS = 2
_PREPARING_THREADS = 16  # how many sources of a mixture search their indexes at once


@dataclasses.dataclass
class _Window:
    steps: range
    fetched: Fetched
    n_pieces: int
    piece_bytes: int
    prepared: list[object] = dataclasses.field(default_factory=list)


class ReadAhead:
    """Serves `steps`, of which the workers may be building `prefetch` at once.

    It does not refer to the iterator, which can therefore be dropped. Call `close` then.
    """

    def __init__(
        self, builder: Builder, steps: range, prefetch: int, budget: Budget, traffic: Traffic, gate: Gate
    ) -> None:
        self._builder, self._steps, self._prefetch, self._budget = builder, steps, prefetch, budget
        self._traffic, self._fetcher = traffic, Fetcher(traffic)
        self._nothing = Fetched(self._fetcher)
        self._changed, self._planning = threading.Condition(), budget.is_remote and budget.n_bytes > 0
        self._windows: deque[_Window] = deque()
        self._unbuilt = steps.start  # the first step that is not built
        self._built: dict[int, int] = {}  # later runs of steps that are, as start: stop
        self._steady: tuple[float, int] | None = None  # the time and count of requests once prefetching had filled up
        if self._planning:
            # A daemon, so that a request which hangs cannot hold up the exit.
            threading.Thread(target=self._run, args=(gate,), name="fastloader-read-ahead", daemon=True).start()

    def close(self) -> None:
        self._fetcher.close()
        self._stop_planning()
        self._windows = deque()

    def _stop_planning(self) -> None:
        with self._changed:
            self._planning = False
            self._changed.notify_all()

    @contextlib.contextmanager
    def serving(self, step: int, stop: int) -> Iterator[int]:
        """A worker builds steps inside this context. It yields where to stop: at `stop`, or at the window's end."""
        with self._changed:
            self._changed.wait_for(
                lambda: not self._planning or (self._windows and self._windows[-1].steps.stop > step)
            )
            window = next((own for own in self._windows if step in own.steps), None)
        stop = min(stop, window.steps.stop) if window else stop
        with using(window.fetched if window else self._nothing):
            yield stop
        del window
        if self._budget.is_remote:
            self._note_built(step, stop)

    def _note_built(self, step: int, stop: int) -> None:
        with self._changed:
            self._built[step] = stop
            while self._unbuilt in self._built:
                self._unbuilt = self._built.pop(self._unbuilt)
            while self._windows and self._windows[0].steps.stop <= self._unbuilt:
                self._windows.popleft()
            self._changed.notify_all()
            # Requests that were made for later steps are left out, since they come in bursts.
            now, n = time.monotonic(), self._traffic.requests - sum(window.n_pieces for window in self._windows)
            if self._steady is None and self._unbuilt > self._steps.start + 2 * self._prefetch:
                self._steady = now, self._traffic.requests
            elif self._steady is not None and now - self._steady[0] > _RATE_SECONDS:
                self._budget.check_request_rate((n - self._steady[1]) / (now - self._steady[0]))

    def _lead(self) -> int:
        """How many steps past the first unbuilt one may be fetched for.

        It is 0 until the first step is built, so that it has the network to itself. Then the lead grows with the steps
        built, so that a short run fetches little that it does not use.
        """
        n_built = self._unbuilt - self._steps.start
        lead = max(self._prefetch + 1, n_built // 4) if n_built else 0
        most = self._budget.rows_ahead
        return lead if most is None else min(lead, most // max(self._builder.slots))

    def _run(self, gate: Gate) -> None:
        foresight, step, size = Foresight(self._builder, self._budget), self._steps.start, 1
        try:
            with using(self._nothing):
                while step < self._steps.stop and self._planning:
                    size = min(
                        size, self._lead() // 2, _WINDOW_ROWS // max(self._builder.slots), self._steps.stop - step
                    )
                    size = gate.run(self._plan_window, foresight, step, max(1, size))
                    step, size = step + size, 2 * size
        except Exception:  # a worker meets the same error at its own step, where `next` can raise it
            self._stop_planning()

    def _plan_window(self, foresight: Foresight, step: int, size: int) -> int:
        """Submits the requests of up to `size` steps. Returns how many steps it took."""
        with self._changed:
            self._changed.wait_for(lambda: not self._planning or step + size <= self._unbuilt + 1 + self._lead())
        room = self._budget.n_bytes - foresight.held_bytes(step)
        while self._planning:
            needs = foresight.needs(step, step + size, first=step == self._steps.start)
            modest = len(needs.pieces) <= _WINDOW_PIECES and size_of(needs.pieces) <= self._budget.n_bytes // 4
            if size == 1 or (modest and size_of(needs.new) <= room):
                self._submit(foresight, needs.trimmed(room), range(step, step + size))
                break
            size //= 2
        return size

    def _submit(self, foresight: Foresight, needs: Needs, steps: range) -> None:
        """Submits the requests as room comes free, and then hands the window to the workers."""
        new, n_submitted = needs.new, 0
        ends = np.cumsum([request.n_bytes for request in new])
        window = _Window(steps, Fetched(self._fetcher, needs.reused + new), len(needs.pieces), size_of(needs.pieces))
        with self._changed:
            while True:
                if not self._planning:
                    return
                # A window keeps alive all the requests that it uses, so they count until all its steps are built.
                foresight.drop_before(oldest := (self._windows[0] if self._windows else window).steps.start)
                used = foresight.held_bytes(oldest) + sum(own.piece_bytes for own in self._windows)
                if not self._windows or sum(own.n_pieces for own in (window, *self._windows)) <= _MAX_PIECES:
                    n_fitting = max(n_submitted, int(np.searchsorted(ends, self._budget.n_bytes - used, "right")))
                    self._fetcher.submit(new[n_submitted:n_fitting], urgent=False)
                    if (n_submitted := n_fitting) == len(new):
                        break
                self._changed.wait()
            self._windows.append(window)
            self._changed.notify_all()
        foresight.keep(needs)
        window.prepared += in_parallel(lambda job: job[0].prepare(job[1]), needs.to_prepare, _PREPARING_THREADS)
