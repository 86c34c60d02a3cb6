"""Bounds the connections of the whole process, since each one counts as an open file.

A quarter of the limit on open files is for requests in flight, and under a third for idle connections.
"""

import contextlib
import resource
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

_lock = threading.RLock()
_waiting: "deque[Future[None]]" = deque()
_in_flight = 0


def allowance() -> int:
    """Returns the number of connections that may be busy. About as many again may be idle."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else max(1, limit // 4)


@contextlib.contextmanager
def turn() -> Iterator["Future[None] | None"]:
    """Holds a place for one request. If none is free, it yields a future to wait for. Places go in order of arrival."""
    global _in_flight
    waiter: Future[None] | None = None
    most = allowance()
    with _lock:
        if _in_flight < most:
            _in_flight += 1
        else:
            _waiting.append(waiter := Future())
    try:
        yield waiter
    finally:
        with _lock:
            if waiter is None or not waiter.cancel():
                while _waiting and not _waiting[0].set_running_or_notify_cancel():
                    _waiting.popleft()
                if _waiting:
                    _waiting.popleft().set_result(None)
                else:
                    _in_flight -= 1
