"""Yields consecutive packets from any atomizer as (current, target) pairs."""

import copy
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.fixed import fixed
from fastloader.iterators.cursor import Cursor, CursorIterator, check_iterable
from fastloader.iterators.dataset import Dataset
from fastloader.state.compare import Snapshot, State, damaged


class _Counts(NamedTuple):
    bytes_seen: int = 0
    packets_seen: int = 0
    shard: int = 0
    epoch: int = 0
    ended_shard: bool = False


class _ChunkStart(NamedTuple):
    """The state just before a chunk was fed to the atomizer, from which the chunk's packets can be recreated."""

    chunks: Snapshot
    atomizer: Any
    counts: _Counts


@dataclass
class _History:
    """The recent packets and counts of one iterator. The dataset reports its newest iterator's history."""

    recent: deque[Any]
    counts: _Counts = field(default_factory=_Counts)
    used: int = 0  # packets yielded from the current chunk, which `counts.packets_seen` does not include yet


class _HistoryMethods:
    """The methods that `PacketPairs` and its iterator have in common."""

    _history: _History

    def recent_packets(self) -> list[Any]:
        """Returns the latest packets, oldest first. They are training data, so do not evaluate on them."""
        return list(self._history.recent)

    def recent_pairs(self) -> list[tuple[Any, Any]]:
        """Returns the consecutive pairs in `recent_packets()`."""
        return list(pairwise(self._history.recent))

    def stats(self) -> dict[str, int]:
        """Returns `bytes_seen` (fed to the atomizer), `packets_seen` (yielded), and the current `shard` and `epoch`."""
        bytes_seen, before, shard, epoch, _ = self._history.counts
        return {"bytes_seen": bytes_seen, "packets_seen": before + self._history.used, "shard": shard, "epoch": epoch}


@fixed()
class PacketPairs(_HistoryMethods, Dataset):
    """Yields `(current, target)` packets. Pairs continue across shard and epoch boundaries.

    Args:
        chunks: a `TextChunks`.
        atomizer: an object with `encode_bytes(data, reset=False, flush=False)` and `reset()`. If it also has
            `get_state` and `set_state`, restoring is immediate and iterators are independent. Otherwise, restoring
            replays the stream from its start, and only one iterator may run at a time.
        recent: how many packets `recent_packets()` keeps.
        reset: reset the atomizer when an iterator starts. At the end of a shard it is flushed, but never reset.
    """

    def __init__(self, chunks: Any, atomizer: Any, *, recent: int = 2048, reset: bool = True) -> None:
        super().__init__()
        if not all(callable(getattr(atomizer, name, None)) for name in ("encode_bytes", "reset")):
            raise BadTypeError(
                f"atomizer must have encode_bytes() and reset(), as fl.SpanAtomizer() does: {atomizer!r}."
            )
        self._chunks, self._atomizer, self._reset = check_iterable("chunks", chunks), atomizer, reset
        self._history = _History(deque(maxlen=check_int("recent", recent, 0)))

    def __iter__(self) -> "_PairIterator":
        self._history = _History(deque(maxlen=self._history.recent.maxlen))
        if self._reset:
            self._atomizer.reset()
        return _PairIterator(self._chunks, self._atomizer, self._history, reset=self._reset)


class _PairIterator(_HistoryMethods, CursorIterator):
    """The position is the state before the current chunk, and the number of its packets yielded so far."""

    def __init__(self, chunks: Any, atomizer: Any, history: _History, *, reset: bool) -> None:
        self._atomizer, self._history, self._cursor = atomizer, history, Cursor(chunks)
        self._reset = reset
        self._stateful = hasattr(self._atomizer, "get_state") and hasattr(self._atomizer, "set_state")
        self._packets: list[Any] = []
        self._first_start = self._next_start = self._capture_start(_Counts())
        self._position = self._first_start, 0
        super().__init__()

    def _capture_start(self, counts: _Counts) -> _ChunkStart:
        state = copy.deepcopy(self._atomizer.get_state()) if self._stateful else None
        return _ChunkStart(self._cursor.snapshot(), state, counts)

    def _feed(self) -> None:
        """Feeds chunks to the atomizer until it returns packets."""
        first_epoch = self._next_start.counts.epoch
        while True:
            start, (shard, data, ends_shard) = self._next_start, next(self._cursor)
            if self._stateful:  # another iterator may have used the atomizer since the last call
                self._atomizer.set_state(copy.deepcopy(start.atomizer))
            packets = list(self._atomizer.encode_bytes(data, reset=False, flush=ends_shard))
            before = start.counts
            epoch = before.epoch + (before.ended_shard and shard <= before.shard)
            counts = _Counts(before.bytes_seen + len(data), before.packets_seen, shard, epoch, ends_shard)
            self._next_start = self._capture_start(counts._replace(packets_seen=counts.packets_seen + len(packets)))
            self._history.counts, self._history.used = counts, 0
            if packets:
                self._packets, self._position = packets, (start, 0)
                return
            if epoch > first_epoch + 1:
                raise BadValueError(
                    "The atomizer returned no packet in a whole epoch. It must return its pending data when flush=True."
                )

    def _next_packet(self) -> Any:
        if self._position[1] == len(self._packets):
            self._feed()
        start, used = self._position
        self._position, self._history.used = (start, used + 1), used + 1
        self._history.recent.append(self._packets[used])
        return self._packets[used]

    def _advance(self) -> tuple[Any, Any]:
        (start, used), packets, history = self._position, self._packets, self._history
        if not 0 < used < len(packets):
            return packets[used - 1] if used else self._next_packet(), self._next_packet()
        # The usual case inlines `_next_packet`, because a call is a large fraction of a pair's cost.
        self._position, history.used = (start, used + 1), used + 1
        history.recent.append(packet := packets[used])
        return packets[used - 1], packet

    def _settings(self) -> State:
        return {"stream": "PacketPairs", "atomizer": type(self._atomizer).__name__}

    def _encode(self, position: tuple[_ChunkStart, int]) -> State:
        start, used = position
        atomizer = copy.deepcopy(start.atomizer)
        return {"chunks": start.chunks(), "atomizer": atomizer, "counts": start.counts._asdict(), "used": used}

    def _restore(self, encoded: State) -> None:
        try:
            self._replay(encoded)
        except StopIteration:
            raise damaged("PacketPairs") from None

    def _replay(self, encoded: State) -> None:
        counts = _Counts(**encoded["counts"])
        self._cursor.restore(encoded["chunks"])  # checks that the data is the same
        if self._stateful:
            self._atomizer.set_state(copy.deepcopy(encoded["atomizer"]))
            self._next_start = self._capture_start(counts)
        elif self._reset:
            self._cursor.restore(self._first_start.chunks())
            self._atomizer.reset()
            self._next_start = self._first_start
            while self._next_start.counts.packets_seen < counts.packets_seen:
                self._feed()
        else:
            raise BadValueError("With reset=False, restoring needs an atomizer with get_state() and set_state().")
        self._packets, self._position = [], (self._next_start, 0)
        self._history.recent.clear()
        self._history.counts, self._history.used = counts, 0
        if encoded["used"]:
            self._feed()
        if encoded["used"] > len(self._packets):
            raise damaged("PacketPairs")
        for _ in range(encoded["used"]):
            self._next_packet()
