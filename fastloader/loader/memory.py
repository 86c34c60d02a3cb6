"""Recycles the memory of batches, but only once nothing refers to it.

Page faults on fresh memory cost more than the kernels do. But JAX on CPU aliases host arrays, and users keep views,
so a buffer returns to the pool only when its `_Lease` is garbage collected. A finalizer on an array would fire too
early, because NumPy sets a view's `base` to the owner of the memory, not to the array that it was made from.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastloader.samplers.base import Arrays
from fastloader.samplers.fields import Field

_ALIGNMENT = 64  # JAX copies anything less aligned


class _Lease:
    __slots__ = ("__array_interface__", "_buffer", "_free")

    def __init__(self, buffer: tuple[Any, dict[str, Any]], free: deque[Any]) -> None:
        self._buffer, self._free, self.__array_interface__ = buffer, free, buffer[1]

    def __del__(self) -> None:
        self._free.append(self._buffer)


class Pool:
    """Hands out the fields of a number of rows. Thread-safe, and never waits: if it is empty, it allocates."""

    def __init__(self, fields: Mapping[str, Field], n_rows: int, spare: int) -> None:
        self.n_rows, self._layout, self._size = n_rows, [], 0
        for name, field in fields.items():
            self._layout.append((name, field.shape, field.dtype, self._size))
            self._size += n_rows * math.prod(field.shape) * field.dtype.itemsize
            self._size += -self._size % _ALIGNMENT
        self._free: deque[Any] = deque(maxlen=spare)

    def take(self, n_rows: int) -> Arrays:
        """Returns uninitialized arrays for `n_rows` rows, which may be fewer than `self.n_rows`."""
        try:
            buffer = self._free.pop()  # the latest is the likeliest to be in the processor's cache
        except IndexError:
            memory = np.empty(self._size + _ALIGNMENT, np.uint8)
            data = memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT, False
            buffer = memory, {"version": 3, "shape": (self._size,), "typestr": "|u1", "data": data}
        whole = np.asarray(_Lease(buffer, self._free))
        return {name: np.ndarray((n_rows, *shape), dtype, whole, offset) for name, shape, dtype, offset in self._layout}
