"""Gives any iterable a state that can be saved and restored."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import grain
import numpy as np

from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, FastloaderError
from fastloader.iterators.closing import ClosingIterator
from fastloader.iterators.stream import StreamIterator
from fastloader.state.compare import Snapshot, damaged


def check_iterable(name: str, iterable: Any) -> Any:
    if isinstance(iterable, str | bytes | dict) or not isinstance(iterable, Iterable):
        raise BadTypeError(f"{name} must be an iterable or a Grain dataset, but is a {type(iterable).__name__}.")
    return iterable


def cannot_go_back() -> BadValueError:
    return BadValueError(
        "The input is an iterator, which cannot go back. Restore the state on a new one, or pass a list or a Grain "
        "dataset."
    )


class Cursor:
    """Iterates over anything, with a state: that of a Grain iterator, or else the number of items taken."""

    def __init__(self, iterable: Any) -> None:
        self._iterable, self._taken = iterable, 0
        self._indexed = isinstance(iterable, Sequence | np.ndarray | grain.MapDataset)
        self.iterator: Any = None if self._indexed else iter(iterable)
        self._stateful = isinstance(self.iterator, grain.DatasetIterator)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._indexed:
            item = next(self.iterator)
            self._taken += 1
            return item
        while self._taken < len(self._iterable):
            item = self._iterable[self._taken]
            self._taken += 1
            if item is not None or not isinstance(self._iterable, grain.MapDataset):  # None: Grain filtered it out
                return item
        raise StopIteration

    def snapshot(self) -> Snapshot:
        if isinstance(self.iterator, ClosingIterator):
            return self.iterator.snapshot()
        state = self.iterator.get_state() if self._stateful else {"taken": self._taken}
        return lambda: state

    def restore(self, state: Any) -> None:
        if self._stateful:
            try:
                self.iterator.set_state(state)
            except FastloaderError:
                raise
            except (LookupError, TypeError, AttributeError) as error:  # Grain does not check its states
                raise BadValueError(
                    f"The input cannot restore its part of the state ({error!r}). Pass the same input, and what "
                    "get_state() returned, unchanged."
                ) from error
            return
        if not isinstance(state, dict) or not isinstance(taken := state.get("taken"), int):
            raise BadValueError(
                "The state comes from a Grain dataset, but the input is a plain iterable. Pass the same."
            )
        if not 0 <= taken <= MAX_COUNT:
            raise damaged("a stream")
        if not self._indexed:
            if self.iterator is not self._iterable:
                self.iterator, self._taken = iter(self._iterable), 0
            elif taken < self._taken or getattr(self.iterator, "gi_frame", True) is None:
                raise cannot_go_back()
            self._taken += sum(1 for _ in itertools.islice(self.iterator, taken - self._taken))
        if taken > (len(self._iterable) if self._indexed else self._taken):
            raise BadValueError(f"The state is {taken} items in, but the input has fewer. Pass the same input.")
        self._taken = taken

    def close(self) -> None:
        if self._stateful and self.iterator is not self._iterable:
            self.iterator.close()


class CursorIterator(StreamIterator):
    """A stream whose only resource is the input that it reads through `_cursor`."""

    _cursor: Cursor

    def _survives_fork(self) -> bool:
        return True  # if the input cannot survive a fork, it raises when it is read

    def _release(self) -> None:
        self._cursor.close()
