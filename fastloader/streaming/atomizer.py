"""Splits a stream of bytes into short spans of text, called packets."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.samplers.base import Ints
from fastloader_kernels.spans import find_spans


class Packet(NamedTuple):
    """A span of text. `start` and `end` (exclusive) are byte offsets into the input since the last reset."""

    payload: bytes
    start: int
    end: int


def span_edges(data: bytes, max_span_bytes: int, flush: bool) -> Ints:
    """Returns 0 followed by the end offset of each complete span. With `flush`, the remaining bytes form a span."""
    edges = np.empty(len(data) + 2, np.int64)
    edges[0] = 0
    n = find_spans(np.frombuffer(data, np.uint8), max_span_bytes, edges[1:])
    if flush and edges[n] < len(data):
        n += 1
        edges[n] = len(data)
    return edges[: n + 1]


class SpanAtomizer:
    """Splits bytes into packets. No byte is lost, and the packets do not depend on how the input is chunked.

    A span ends after a newline, after ASCII punctuation, after a space or tab that follows other text in the span, or
    at `max_span_bytes`. In the last case, it ends early if it would otherwise split a UTF-8 character.
    """

    def __init__(self, max_span_bytes: int = 32) -> None:
        self.max_span_bytes = check_int("max_span_bytes", max_span_bytes, 4, 2**31 - 1)
        self.reset()

    def reset(self) -> None:
        """Discards any unfinished span, and restarts the byte offsets at 0."""
        self._pending, self._offset = b"", 0

    def encode_bytes(self, data: bytes, reset: bool = False, flush: bool = False) -> list[Packet]:
        """Returns the packets that `data` completes.

        `reset` calls `reset()` first. `flush` also returns the unfinished last span.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise BadTypeError(f"data must be bytes, but is a {type(data).__name__}. Encode it as UTF-8.")
        if reset:
            self.reset()
        data, offset = self._pending + bytes(data), self._offset
        limit = check_int("max_span_bytes", self.max_span_bytes, 4, 2**31 - 1)  # it may have been assigned since
        edges = span_edges(data, limit, flush).tolist()
        self._pending, self._offset = data[edges[-1] :], offset + edges[-1]
        return [Packet(data[start:end], offset + start, offset + end) for start, end in pairwise(edges)]

    def get_state(self) -> dict[str, Any]:
        return {"max_span_bytes": self.max_span_bytes, "pending": self._pending.hex(), "offset": self._offset}

    def set_state(self, state: dict[str, Any]) -> None:
        try:
            limit, pending, offset = state["max_span_bytes"], bytes.fromhex(state["pending"]), state["offset"]
        except (LookupError, TypeError, ValueError):
            raise BadValueError(
                f"This is not a state of SpanAtomizer: {state!r:.80}. Pass what get_state() returned."
            ) from None
        if limit != self.max_span_bytes:
            raise BadValueError(
                f"The state has max_span_bytes={limit}, but this atomizer has {self.max_span_bytes}. "
                "Use the same value."
            )
        self._pending, self._offset = pending, check_int("The state's offset", offset, 0)
