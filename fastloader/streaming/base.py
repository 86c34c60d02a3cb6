"""What the stateful iterators share: exact states, recovery from errors, and a prompt exit."""

import abc
import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours)
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import grain
import numpy as np

from fastloader.errors import BadTypeError, BadValueError
from fastloader.streaming.state import STATE_VERSION, State, check_layout, check_settings

Snapshot = Callable[[], Any]  # a state that is cheap to take, and turned into JSON only on demand

_live: "weakref.WeakSet[ClosingIterator]" = weakref.WeakSet()


def _close_all() -> None:
    for iterator in list(_live):
        iterator.close()


# Thread pools finish their whole queue before `atexit` hooks run. Only this hook comes earlier.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


class ClosingIterator(grain.DatasetIterator):
    """A context manager that also closes when it is dropped, and before the interpreter exits."""

    _closed = True  # until it is whole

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


class StreamIterator(ClosingIterator):
    """All that decides the future is in `_position`, which is replaced and never changed."""

    _position: Any
    _stale = False  # an error left what is upstream ahead of `_position`

    @abc.abstractmethod
    def _advance(self) -> Any: ...

    @abc.abstractmethod
    def _settings(self) -> State: ...

    @abc.abstractmethod
    def _encode(self, position: Any) -> State: ...

    @abc.abstractmethod
    def _restore(self, encoded: State) -> None: ...

    def __next__(self) -> Any:
        self._check_open()
        before = self._position
        try:
            if self._stale:
                self._restore(self._encode(before))
                self._stale = False
            return self._advance()
        except StopIteration:
            raise
        except BaseException:
            self._position, self._stale = before, True
            raise

    def _state(self, position: Any) -> State:
        return {"version": STATE_VERSION, "settings": self._settings(), "position": self._encode(position)}

    def get_state(self) -> State:
        return self._state(self._position)

    def snapshot(self) -> Snapshot:
        return functools.partial(self._state, self._position)

    def set_state(self, state: State) -> None:
        settings = self._settings()
        check_layout(state, settings["stream"], settings=dict, position=dict)
        check_settings(state["settings"], settings)
        before, self._stale = self._position, True
        try:
            self._restore(state["position"])
        except BaseException:
            self._position = before
            raise
        self._stale = False


def check_iterable(name: str, source: Any) -> Any:
    if isinstance(source, str | bytes | dict) or not isinstance(source, Iterable):
        raise BadTypeError(f"{name} must be an iterable or a Grain dataset, but is a {type(source).__name__}.")
    return source


def cannot_go_back() -> BadValueError:
    return BadValueError(
        "The input is an iterator, which cannot go back. Restore the state on a new one, or pass a list or a Grain "
        "dataset."
    )


class Cursor:
    """Iterates anything, with a state: a Grain iterator's own, or else the number of items taken."""

    def __init__(self, source: Any) -> None:
        self._source, self._taken = source, 0
        self._indexed = isinstance(source, Sequence | np.ndarray | grain.MapDataset)
        self.iterator: Any = None if self._indexed else iter(source)
        self._stateful = isinstance(self.iterator, grain.DatasetIterator)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._indexed:
            item = next(self.iterator)
            self._taken += 1
            return item
        while self._taken < len(self._source):
            item = self._source[self._taken]
            self._taken += 1
            if item is not None or not isinstance(self._source, grain.MapDataset):  # None: Grain filtered it out
                return item
        raise StopIteration

    def snapshot(self) -> Snapshot:
        if isinstance(self.iterator, StreamIterator):
            return self.iterator.snapshot()
        state = self.iterator.get_state() if self._stateful else {"taken": self._taken}
        return lambda: state

    def restore(self, state: Any) -> None:
        if self._stateful:
            self.iterator.set_state(state)
            return
        if not isinstance(state, dict) or not isinstance(taken := state.get("taken"), int):
            raise BadValueError(
                "The state comes from a Grain dataset, but the input is a plain iterable. Pass the same."
            )
        if not self._indexed:
            if self.iterator is not self._source:
                self.iterator, self._taken = iter(self._source), 0
            elif taken < self._taken or getattr(self.iterator, "gi_frame", True) is None:
                raise cannot_go_back()
            self._taken += sum(1 for _ in itertools.islice(self.iterator, taken - self._taken))
        if taken > (len(self._source) if self._indexed else self._taken):
            raise BadValueError(f"The state is {taken} items in, but the input has fewer. Pass the same input.")
        self._taken = taken

    def close(self) -> None:
        if self._stateful and self.iterator is not self._source:
            self.iterator.close()
