"""The base of iterators whose state is a position in their input. An error leaves that position unchanged."""

import abc
import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

from fastloader.errors import MAX_COUNT, BadValueError
from fastloader.iterators.closing import ClosingIterator
from fastloader.state.compare import STATE_VERSION, Snapshot, State, check_layout, check_settings, damaged

_INNER_STATES = {"atomizer", "batches", "chunks", "samples"}  # entries of a position that their owners validate


def _checksum(position: State) -> str | None:
    """Returns a checksum that survives a JSON round trip. None if `position` is not JSON, as a user's may not be."""
    try:
        return f"{zlib.crc32(json.dumps(json.loads(json.dumps(position)), sort_keys=True).encode()):08x}"
    except (TypeError, ValueError):
        return None


def _is_like(saved: Any, model: Any) -> bool:
    """Whether a saved position has the entries and types of a real one, and no negative count."""
    if isinstance(model, dict):
        return (
            isinstance(saved, Mapping)
            and saved.keys() == model.keys()
            and all(_is_like(saved[name], model[name]) for name in model.keys() - _INNER_STATES)
        )
    if type(model) is int:
        return type(saved) is int and 0 <= saved <= MAX_COUNT
    return isinstance(saved, type(model))


class StreamIterator(ClosingIterator):
    """An iterator whose `_position` determines every later item. Positions are immutable: `_advance` replaces it."""

    _position: Any
    _stale = False  # after an error the input may be past `_position`, and must be restored
    _started = False

    @abc.abstractmethod
    def _advance(self) -> Any: ...

    @abc.abstractmethod
    def _settings(self) -> State: ...

    @abc.abstractmethod
    def _encode(self, position: Any) -> State: ...

    @abc.abstractmethod
    def _restore(self, encoded: State) -> None: ...

    def _evidence(self) -> str | None:
        """Returns a stronger digest of the input than the settings hold. It is compared only if both sides have one."""
        return None

    def _survives_fork(self) -> bool:
        return not self._started

    def __next__(self) -> Any:
        if self._closed or self._forked:
            self._check_open()
        self._lock.acquire()  # a third of the cost of `with`, which shows in a step of microseconds
        before, self._started = self._position, True
        try:
            if self._stale:
                self._restore(self._encode(before))
                self._stale = False
            return self._advance()
        except StopIteration:
            raise
        except BaseException as error:
            self._position, self._stale = before, True
            if isinstance(error, Exception):
                self._check_open()  # closing on another thread may be the cause
            raise
        finally:
            self._lock.release()

    def _state(self, position: Any) -> State:
        encoded = self._encode(position)
        # Most edits to a position produce another valid one, so only a checksum can reveal them.
        checks = {"checksum": _checksum(encoded), "evidence": self._evidence()}
        state = {"version": STATE_VERSION, "settings": self._settings(), "position": encoded}
        return state | {name: value for name, value in checks.items() if value}

    def get_state(self) -> State:
        return self.snapshot()()  # type: ignore[no-any-return]

    def snapshot(self) -> Snapshot:
        with self._lock:
            return functools.partial(self._state, self._position)

    def set_state(self, state: State) -> None:
        settings = self._settings()
        check_layout(state, settings["stream"], settings=dict, position=dict)
        saved, own = state["settings"].get("world_size"), settings.get("world_size")
        if saved and own and saved != own:
            raise BadValueError(
                f"world_size was {saved!r} but is {own}, and a stream's state resumes only on the same number of "
                "ranks. To resume on any number, write a corpus with `prepare`, and use a Loader."
            )
        check_settings(state["settings"], settings)
        if "evidence" in state and self._evidence() not in (None, state["evidence"]):
            raise BadValueError(
                f"The state comes from other data: {settings['stream']} has another dataset, split or revision, a file "
                "with other content, or files in another order. Restore the data to resume, or start without the state."
            )
        if "checksum" in state and state["checksum"] != _checksum(state["position"]):
            raise damaged(settings["stream"])
        with self._lock:
            self._check_open()
            if not _is_like(state["position"], self._encode(self._position)):
                raise damaged(settings["stream"])
            before, self._stale = self._position, True
            try:
                self._restore(state["position"])
            except BaseException:
                self._position = before
                raise
            self._stale = False
