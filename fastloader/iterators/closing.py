"""Iterators that stop their background work when they are closed or dropped, or the interpreter exits."""

import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours)
import threading
import weakref
from typing import Self

import grain

from fastloader.errors import BadValueError

_live: "weakref.WeakSet[ClosingIterator]" = weakref.WeakSet()


def _close_all() -> None:
    for iterator in list(_live):
        iterator.close()


# Thread pools finish their whole queue before `atexit` hooks run. Only this hook comes earlier.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


class ClosingIterator(grain.DatasetIterator):
    """A context manager that also closes when it is dropped, and before the interpreter exits."""

    _closed = True  # so that closing does nothing if __init__ failed

    def __init__(self) -> None:
        super().__init__()
        _live.add(self)

    def _release(self) -> None:
        """Stops background work, without waiting for it."""

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._release()

    def _check_open(self) -> None:
        if self._closed:
            raise BadValueError("This iterator is closed. Make a new one with iter().")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
