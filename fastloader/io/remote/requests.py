"""Runs ranged reads on one background event loop, many at a time and in order of need."""

import asyncio
import atexit
import contextvars
import functools
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.errors import OutageError, StorageError
from fastloader.io.remote.client import check_process
from fastloader.io.remote.connections import allowance, turn
from fastloader.ranges import packed_starts
from fastloader_kernels.files import copy_ranges

_MAX_IN_FLIGHT, _MAX_BYTES_IN_FLIGHT = 256, 128 << 20


class Readable(Protocol):
    """An object in a bucket, as the fetcher sees it.

    The bytes of all objects are numbered in one sequence, so that arrays of integers can describe ranges in any of
    them. Byte `i` of this object has the number `base + i`.
    """

    @property
    def path(self) -> Any: ...

    @property
    def base(self) -> int: ...

    async def get(self, offset: int, size: int) -> NDArray[np.uint8]: ...


@dataclass
class Traffic:
    """Counts the requests to buckets, and the bytes that they returned. A retry is not counted again."""

    requests: int = 0
    bytes_fetched: int = 0


class Request:
    """Bytes `[start, stop)`, numbered as in `Readable`. Once it has ended, either `address` or `error` is set.

    With `parts`, which has the starts and the stops of some ranges, `data` keeps only those, end to end. It has
    `n_bytes`.
    """

    __slots__ = ("address", "awaited", "data", "error", "file", "n_bytes", "parts", "start", "stop")

    def __init__(self, file: Readable, start: int, stop: int, parts: Ints | None = None) -> None:
        self.file, self.start, self.stop, self.parts = file, start, stop, parts
        self.n_bytes = stop - start if parts is None else int((parts[1] - parts[0]).sum())
        self.data: NDArray[np.uint8] | None = None
        self.error: Exception | None = None
        self.address, self.awaited = 0, False

    def keep(self, reply: NDArray[np.uint8]) -> None:
        if self.parts is None:
            self.data = reply
        else:
            sizes, data = self.parts[1] - self.parts[0], np.empty(self.n_bytes, np.uint8)
            copy_ranges(self.parts[0] - self.start + reply.ctypes.data, sizes, packed_starts(sizes), data)
            self.data = data


_loop_lock = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # A daemon, because thread pools that wait for requests are joined before `atexit` hooks run.
    thread = threading.Thread(target=loop.run_forever, name="fastloader-requests", daemon=True)
    thread.start()

    async def stop() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        loop.stop()

    @atexit.register
    def shut_down() -> None:
        if thread.is_alive():  # it is not in a forked child
            loop.call_soon_threadsafe(loop.create_task, stop())
            thread.join()
            loop.close()

    return loop


class Fetcher:
    """A queue of requests that can be cancelled together. Thread-safe.

    After an outage it starts nothing more, and all that is queued fails with the same error. Otherwise a long queue
    would wait out the retries once for every few hundred requests.
    """

    def __init__(self, traffic: Traffic | None = None) -> None:
        self._traffic = traffic or Traffic()
        self._changed = threading.Condition()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._failure: Exception | None = None
        self._closed, self._most_running = False, min(_MAX_IN_FLIGHT, allowance())
        self._urgent: deque[Request] = deque()
        self._ahead: deque[Request] = deque()
        # Only the event loop's thread touches these two.
        self._running: dict[Request, asyncio.Task[None]] = {}
        self._bytes_running = 0

    def submit(self, requests: Sequence[Request], *, urgent: bool) -> None:
        """Queues requests. Urgent ones, which a caller is about to wait for, go before all that is read ahead."""
        if requests:
            check_process(requests[0].file.path)
            with _loop_lock:
                self._loop = _event_loop()
            (self._urgent if urgent else self._ahead).extend(requests)
            # In an empty context. The caller's would keep what it has fetched alive through all later requests.
            self._loop.call_soon_threadsafe(self._start, context=contextvars.Context())

    def wait(self, requests: Iterable[Request]) -> None:
        """Returns when all have their data, or raises the error of one."""
        for request in reversed(list(requests)):  # the last usually ends last, so this thread wakes once
            if not request.address:
                with self._changed:
                    request.awaited = True
                    while not (request.address or request.error or self._closed):
                        self._changed.wait()
                if not request.address:
                    raise request.error or StorageError(f"The read of {request.file.path} was cancelled.")

    def close(self) -> None:
        """Cancels all requests, without waiting."""
        self._closed = True
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        self._urgent.clear()
        self._ahead.clear()
        for task in self._running.values():
            task.cancel()
        self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _start(self) -> None:
        while not self._closed and (queue := self._urgent or self._ahead):
            if self._failure is not None:
                self._end(queue.popleft(), self._failure)
                continue
            size = queue[0].stop - queue[0].start
            if len(self._running) >= self._most_running or self._bytes_running + size > _MAX_BYTES_IN_FLIGHT:
                return
            request = queue.popleft()
            self._traffic.requests += 1
            self._bytes_running += size
            self._running[request] = asyncio.create_task(self._run(request))

    async def _run(self, request: Request) -> None:
        size, failure = request.stop - request.start, None
        try:
            with turn() as waiter:
                if waiter:
                    await asyncio.wrap_future(waiter)
                    if self._failure:
                        raise self._failure
                request.keep(await request.file.get(request.start - request.file.base, size))
            self._traffic.bytes_fetched += size
        except Exception as error:
            failure = error
            if isinstance(error, OutageError):
                self._failure = error
        finally:
            self._bytes_running -= size
            del self._running[request]
        self._end(request, failure)
        self._start()

    def _end(self, request: Request, error: Exception | None) -> None:
        if request.data is not None:
            request.address = request.data.ctypes.data
        request.error = error
        if request.awaited:
            self._wake()
