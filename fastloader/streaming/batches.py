"""Batches consecutive `SpanAtomizer` packets as padded byte arrays, without a Python object per packet."""

from typing import Any, NamedTuple

import numpy as np

from fastloader.errors import check_int
from fastloader.fixed import fixed
from fastloader.iterators.cursor import Cursor, CursorIterator, check_iterable
from fastloader.iterators.dataset import Dataset
from fastloader.samplers.base import Arrays, Ints
from fastloader.state.compare import Snapshot, State, damaged
from fastloader.streaming.atomizer import span_edges
from fastloader_kernels.spans import pad_spans


class _Buffer(NamedTuple):
    """Bytes that begin at the start of a span, and the boundaries of the complete spans in them."""

    data: bytes
    edges: Ints


@fixed()
class PacketBatches(Dataset):
    """Yields `inputs` and `targets`, uint8 `[batch_size, max_span_bytes]`, padded with zeros.

    `input_lengths` and `target_lengths` are int32 `[batch_size]`. The last batch is padded with rows of length 0.
    """

    def __init__(self, chunks: Any, batch_size: int, *, max_span_bytes: int = 32) -> None:
        super().__init__()
        self._chunks = check_iterable("chunks", chunks)
        self._batch_size = check_int("batch_size", batch_size)
        self._max_span_bytes = check_int("max_span_bytes", max_span_bytes, 4, 2**31 - 1)

    def __iter__(self) -> "_BatchIterator":
        return _BatchIterator(self._chunks, self._batch_size, self._max_span_bytes)


class _BatchIterator(CursorIterator):
    """The position has three parts, from which the current buffer can be rebuilt.

    They are the state of the chunk iterator before the last read, the text that was still unused at that point, and the
    number of pairs yielded since.
    """

    def __init__(self, chunks: Any, batch_size: int, max_span_bytes: int) -> None:
        self._cursor, self._batch_size, self._max_span_bytes = Cursor(chunks), batch_size, max_span_bytes
        self._start_buffer(_Buffer(b"", np.zeros(1, np.int64)))
        super().__init__()

    def _start_buffer(self, leftover: _Buffer) -> None:
        self._buffer, self._position = leftover, (self._cursor.snapshot(), leftover, 0)

    def _read_chunks(self) -> None:
        """Reads chunks until there are enough spans for a batch, or the input ends."""
        data, edges = self._buffer
        done, pending, found = [data[: edges[-1]]], data[edges[-1] :], [edges]
        n_spans, n_bytes = len(edges) - 1, int(edges[-1])
        for _, chunk, ends_shard in self._cursor:
            text = pending + chunk
            edges = span_edges(text, self._max_span_bytes, ends_shard)
            done.append(text[: edges[-1]])
            found.append(edges[1:] + n_bytes)
            pending, n_spans, n_bytes = text[edges[-1] :], n_spans + len(edges) - 1, n_bytes + int(edges[-1])
            if n_spans > self._batch_size:
                break
        self._buffer = _Buffer(b"".join([*done, pending]), np.concatenate(found))
        self._bytes = np.frombuffer(self._buffer.data + bytes(8), np.uint8)  # the kernel reads 8 bytes at a time

    def _advance(self) -> Arrays:
        (data, edges), used, size = self._buffer, self._position[2], self._batch_size
        if len(edges) - 1 - used <= size:
            self._start_buffer(_Buffer(data[edges[used] :], edges[used:] - edges[used]))
            self._read_chunks()
        chunks, leftover, used = self._position
        edges = self._buffer.edges[used : used + size + 2]
        if (n := len(edges) - 2) <= 0:
            raise StopIteration
        (inputs, targets), lengths = np.zeros((2, size, self._max_span_bytes), np.uint8), np.zeros((2, size), np.int32)
        pad_spans(self._bytes, edges[:-1], inputs, lengths[0])
        targets[: n - 1], lengths[1, : n - 1] = inputs[1:n], lengths[0, 1:n]
        last = self._bytes[edges[-2] : edges[-1]]
        targets[n - 1, : len(last)], lengths[1, n - 1] = last, len(last)
        self._position = chunks, leftover, used + n
        return {"inputs": inputs, "targets": targets, "input_lengths": lengths[0], "target_lengths": lengths[1]}

    def _settings(self) -> State:
        return {"stream": "PacketBatches", "batch_size": self._batch_size, "max_span_bytes": self._max_span_bytes}

    def _encode(self, position: tuple[Snapshot, _Buffer, int]) -> State:
        chunks, leftover, used = position
        edges = " ".join(map(str, leftover.edges.tolist()))
        return {"chunks": chunks(), "text": leftover.data.hex(), "edges": edges, "used": used}

    def _restore(self, encoded: State) -> None:
        try:
            data, edges = bytes.fromhex(encoded["text"]), np.array(encoded["edges"].split(), np.int64)
        except (ValueError, OverflowError):
            raise damaged("PacketBatches") from None
        widths = np.diff(edges)
        fits = np.all((widths >= 1) & (widths <= self._max_span_bytes))
        if edges[:1].tolist() != [0] or edges[-1] > len(data) or not fits:
            raise damaged("PacketBatches")
        self._cursor.restore(encoded["chunks"])
        self._start_buffer(_Buffer(data, edges))
        if used := encoded["used"]:
            self._read_chunks()
            self._position = (
                *self._position[:2],
                check_int("The state's 'used'", used, 0, len(self._buffer.edges) - 1),
            )
