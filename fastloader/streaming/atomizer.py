"""Cuts bytes into short spans of text."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.samplers.base import Ints
from fastloader_kernels.spans import find_spans


class Packet(NamedTuple):
    """Bytes `[start, end)` of all that the atomizer was given since its last reset."""

    payload: bytes
    start: int
    end: int


def span_edges(data: bytes, max_span_bytes: int, flush: bool) -> Ints:
    """0, then the end of each finished span. With `flush`, what is left is a span too."""
    edges = np.empty(len(data) + 2, np.int64)
    edges[0] = 0
    n = find_spans(np.frombuffer(data, np.uint8), max_span_bytes, edges[1:])
    if flush and edges[n] < len(data):
        n += 1
        edges[n] = len(data)
    return edges[: n + 1]


class SpanAtomizer:
    """Lossless, and independent of how its input is chunked.

    A span ends after a newline, after ASCII punctuation, after a space or tab that follows other text in
    the span, or at `max_span_bytes`, backed off to a whole character.
    """

    def __init__(self, max_span_bytes: int = 32) -> None:
        self.max_span_bytes = check_int("max_span_bytes", max_span_bytes, 4, 2**31 - 1)
        self.reset()

    def reset(self) -> None:
        """Forgets any unfinished span, and counts from 0 again."""
        self._pending, self._offset = b"", 0

    def encode_bytes(self, data: bytes, reset: bool = False, flush: bool = False) -> list[Packet]:
        """The spans that `data` finishes. `reset` comes first, and `flush` ends the last span too."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise BadTypeError(f"data must be bytes, but is a {type(data).__name__}. Encode it as UTF-8.")
        if reset:
            self.reset()
        data, offset = self._pending + bytes(data), self._offset
        edges = span_edges(data, self.max_span_bytes, flush).tolist()
        self._pending, self._offset = data[edges[-1] :], offset + edges[-1]
        return [Packet(data[start:end], offset + start, offset + end) for start, end in pairwise(edges)]

    def get_state(self) -> dict[str, Any]:
        return {"max_span_bytes": self.max_span_bytes, "pending": self._pending.hex(), "offset": self._offset}

    def set_state(self, state: dict[str, Any]) -> None:
        if state["max_span_bytes"] != self.max_span_bytes:
            raise BadValueError(
                f"The state has max_span_bytes={state['max_span_bytes']}, but this atomizer has "
                f"{self.max_span_bytes}. Make them equal."
            )
        self._pending, self._offset = bytes.fromhex(state["pending"]), state["offset"]
