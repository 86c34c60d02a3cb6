"""A function of an index, as a Grain dataset."""

from collections.abc import Callable
from typing import Any

import grain


class Indexed(grain.MapDataset):
    """Item `i` is `function(i)`, for `i` in `range(length)`."""

    def __init__(self, function: Callable[[int], Any], length: int, *, has_microbatches: bool = False) -> None:
        super().__init__()
        self._function, self._length, self.has_microbatches = function, length, has_microbatches

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        # Grain's `repeat` relies on an index past the end wrapping around.
        return self._function(int(index) % self._length)
