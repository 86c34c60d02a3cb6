"""Consecutive packets of any atomizer, as (current, target) pairs."""

import copy
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import grain

from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.iterators.cursor import Cursor, check_iterable
from fastloader.iterators.state import State
from fastloader.iterators.stream import Snapshot, StreamIterator


class _Counts(NamedTuple):
    bytes_seen: int = 0
    packets_seen: int = 0
    shard: int = 0
    epoch: int = 0
    ended_shard: bool = False


class _Start(NamedTuple):
    """What stood just before one chunk was fed, from where its packets can be made again."""

    chunks: Snapshot
    atomizer: Any
    counts: _Counts


@dataclass
class _Seen:
    """What one iterator has handed out. The dataset shows that of its latest iterator."""

    ring: deque[Any]
    counts: _Counts = field(default_factory=_Counts)
    used: int = 0  # packets of the chunk that `counts` ends with

    def stats(self) -> dict[str, int]:
        bytes_seen, before, shard, epoch, _ = self.counts
        return {"bytes_seen": bytes_seen, "packets_seen": before + self.used, "shard": shard, "epoch": epoch}


class _Shows:
    _seen: _Seen

    def recent_packets(self) -> list[Any]:
        """The latest packets, oldest first. They are training data: do not evaluate on them."""
        return list(self._seen.ring)

    def recent_pairs(self) -> list[tuple[Any, Any]]:
        """The pairs among `recent_packets()`."""
        return list(pairwise(self._seen.ring))

    def stats(self) -> dict[str, int]:
        """`bytes_seen` by the atomizer, `packets_seen` in pairs, and the current `shard` and `epoch`."""
        return self._seen.stats()


class PacketPairs(_Shows, grain.IterDataset):
    """Yields `(current, target)` packets, across shards and epochs.

    Args:
        chunks: a `TextChunks`.
        atomizer: has `encode_bytes(data, reset=False, flush=False)` and `reset()`. With `get_state` and
            `set_state`, a state is restored at once and iterators are independent. Without them, restoring
            replays the stream from its start, and only one iterator may run at a time.
        recent: how many packets `recent_packets()` keeps.
        reset: reset the atomizer when an iterator starts. It is flushed, never reset, at each shard's end.
    """

    def __init__(self, chunks: Any, atomizer: Any, *, recent: int = 2048, reset: bool = True) -> None:
        super().__init__()
        if not all(callable(getattr(atomizer, name, None)) for name in ("encode_bytes", "reset")):
            raise BadTypeError(
                f"atomizer must have encode_bytes() and reset(), as fl.SpanAtomizer() does: {atomizer!r}."
            )
        self._chunks, self._atomizer, self._reset = check_iterable("chunks", chunks), atomizer, reset
        self._seen = _Seen(deque(maxlen=check_int("recent", recent, 0)))

    def __iter__(self) -> "_PairIterator":
        self._seen = _Seen(deque(maxlen=self._seen.ring.maxlen))
        if self._reset:
            self._atomizer.reset()
        return _PairIterator(self._chunks, self._atomizer, self._seen, reset=self._reset)


class _PairIterator(_Shows, StreamIterator):
    """The position is the start of the chunk that gave the latest packet, and how many of its packets are used."""

    def __init__(self, chunks: Any, atomizer: Any, seen: _Seen, *, reset: bool) -> None:
        self._atomizer, self._seen, self._cursor = atomizer, seen, Cursor(chunks)
        self._reset = reset
        self._stateful = hasattr(self._atomizer, "get_state") and hasattr(self._atomizer, "set_state")
        self._packets: list[Any] = []
        self._first = self._following = self._start(_Counts())
        self._position = self._first, 0
        super().__init__()

    def _start(self, counts: _Counts) -> _Start:
        state = copy.deepcopy(self._atomizer.get_state()) if self._stateful else None
        return _Start(self._cursor.snapshot(), state, counts)

    def _feed(self) -> None:
        """Feeds chunks until one gives packets."""
        first_epoch = self._following.counts.epoch
        while True:
            start, (shard, data, ends_shard) = self._following, next(self._cursor)
            if self._stateful:  # another iterator may have used it meanwhile
                self._atomizer.set_state(copy.deepcopy(start.atomizer))
            packets = list(self._atomizer.encode_bytes(data, reset=False, flush=ends_shard))
            before = start.counts
            epoch = before.epoch + (before.ended_shard and shard <= before.shard)
            counts = _Counts(before.bytes_seen + len(data), before.packets_seen, shard, epoch, ends_shard)
            self._following = self._start(counts._replace(packets_seen=counts.packets_seen + len(packets)))
            self._seen.counts, self._seen.used = counts, 0
            if packets:
                self._packets, self._position = packets, (start, 0)
                return
            if epoch > first_epoch + 1:
                raise BadValueError("The atomizer gave no packet in a whole epoch. It must return some when flushed.")

    def _take(self) -> Any:
        if self._position[1] == len(self._packets):
            self._feed()
        start, used = self._position
        self._position, self._seen.used = (start, used + 1), used + 1
        self._seen.ring.append(self._packets[used])
        return self._packets[used]

    def _advance(self) -> tuple[Any, Any]:
        used = self._position[1]
        return self._packets[used - 1] if used else self._take(), self._take()

    def _settings(self) -> State:
        return {"stream": "PacketPairs", "atomizer": type(self._atomizer).__name__}

    def _encode(self, position: tuple[_Start, int]) -> State:
        start, used = position
        atomizer = copy.deepcopy(start.atomizer)
        return {"chunks": start.chunks(), "atomizer": atomizer, "counts": start.counts._asdict(), "used": used}

    def _restore(self, encoded: State) -> None:
        counts = _Counts(**encoded["counts"])
        self._cursor.restore(encoded["chunks"])  # checks that the data is the same
        if self._stateful:
            self._atomizer.set_state(copy.deepcopy(encoded["atomizer"]))
            self._following = self._start(counts)
        elif self._reset:
            self._cursor.restore(self._first.chunks())
            self._atomizer.reset()
            self._following = self._first
            while self._following.counts.packets_seen < counts.packets_seen:
                self._feed()
        else:
            raise BadValueError("With reset=False, restoring needs an atomizer with get_state() and set_state().")
        self._packets, self._position = [], (self._following, 0)
        self._seen.ring.clear()
        self._seen.counts, self._seen.used = counts, 0
        for _ in range(encoded["used"]):
            self._take()

    def _release(self) -> None:
        self._cursor.close()
