"""The base of iterators whose state is a position in their input. An error leaves that position unchanged."""

import abc
import functools
from collections.abc import Callable
from typing import Any

from fastloader.iterators.closing import ClosingIterator
from fastloader.iterators.state import STATE_VERSION, State, check_layout, check_settings

Snapshot = Callable[[], Any]  # a state that is cheap to take, and turned into JSON only on demand


class StreamIterator(ClosingIterator):
    """`_position` determines every later item. It is immutable: `_advance` assigns a new one."""

    _position: Any
    _stale = False  # after an error the input may be past `_position`, and must be restored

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
