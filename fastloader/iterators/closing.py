"""Iterators that stop their background work when they are closed or dropped, or the interpreter exits."""

import concurrent.futures.thread  # its exit hook must be registered before ours
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

import grain

from fastloader.errors import BadValueError
from fastloader.state.compare import Snapshot

Result = TypeVar("Result")

# The wait has a limit, because the garbage collector may close an iterator on a thread that holds a lock which a
# worker needs.
_CLOSE_SECONDS = 10

_live: "weakref.WeakSet[ClosingIterator]" = weakref.WeakSet()


def _close_all() -> None:
    for iterator in list(_live):
        iterator.close()


def _note_fork() -> None:
    for iterator in list(_live):
        iterator._after_fork()


# Thread pools finish their whole queue before `atexit` hooks run. Only this hook comes earlier.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_note_fork)


class Gate:
    """Runs background work, so that closing can wait for the work that has started and cancel the rest."""

    def __init__(self) -> None:
        self.is_open = True
        self._changed = threading.Condition()
        self._inside: set[int] = set()

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        # No lock is needed. A thread registers before it reads `is_open`, so either `wait` sees the thread, or the
        # thread sees that the gate is shut.
        self._inside.add(thread := threading.get_ident())
        try:
            if not self.is_open:
                raise concurrent.futures.CancelledError
            return function(*args)
        finally:
            self._inside.discard(thread)
            if not self.is_open:
                with self._changed:
                    self._changed.notify_all()

    def wait(self) -> None:
        """Once the gate is shut, waits until no other thread is inside."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._inside <= {threading.get_ident()}, _CLOSE_SECONDS):
                logging.getLogger("fastloader").warning(
                    "A worker is still busy %s seconds after its iterator was closed. Leave its files unchanged until "
                    "it has finished.",
                    _CLOSE_SECONDS,
                )

    def forget_threads(self) -> None:
        self._changed, self._inside = threading.Condition(), set()


class ClosingIterator(grain.DatasetIterator):
    """A context manager that also closes when it is dropped, and before the interpreter exits.

    A subclass holds `_lock` while it changes its position, so that many threads may share it. `close` does not take
    the lock, so it can interrupt a `next` that is waiting.
    """

    _closed = True  # so that closing does nothing if __init__ failed
    _forked = False

    def __init__(self) -> None:
        self._lock, self._gate = threading.RLock(), Gate()
        super().__init__()
        _live.add(self)

    def snapshot(self) -> Snapshot:
        raise NotImplementedError

    def _release(self) -> None:
        """Stops background work, without waiting for it."""

    def _survives_fork(self) -> bool:
        """Whether a forked child can use this iterator. It cannot use its threads, or files with a shared offset."""
        raise NotImplementedError

    def _after_fork(self) -> None:
        """Runs in the child. If another thread held the lock, it left the position half changed."""
        self._forked = self._forked or not (self._lock.acquire(blocking=False) and self._survives_fork())
        self._lock = threading.RLock()
        self._gate.forget_threads()

    def close(self) -> None:
        """Stops background work, and waits for what is running, so that the files may be changed afterwards."""
        if not self._closed:
            self._closed, self._gate.is_open = True, False
            if not self._forked:  # in a forked child, the workers' locks may never be released
                self._release()
                self._gate.wait()

    def _check_open(self) -> None:
        if self._closed:
            raise BadValueError("This iterator is closed. Make a new one with iter().")
        if self._forked:
            raise BadValueError(
                "This iterator was started before a fork, and the child cannot use its threads or open files. Make a "
                "new one there, or start workers with the 'spawn' method."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
