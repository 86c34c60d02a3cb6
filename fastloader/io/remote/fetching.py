"""Turns wanted byte ranges into requests, and copies ranges out of the replies.

A read first looks in what an iterator has fetched ahead for this thread, and requests the rest itself. So read-ahead
that guessed wrong, or had no room, costs time but never changes the bytes.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.io.remote.requests import Fetcher, Readable, Request
from fastloader.ranges import disjoint, expand, overlaps, packed_starts
from fastloader_kernels.files import copy_ranges

Item = TypeVar("Item")
Result = TypeVar("Result")

# Unwanted bytes between two ranges that may be fetched to save a request: within a block, and anywhere else.
MAX_GAP, _NEAR = 1 << 18, 1 << 16
MAX_THREADS = 256
_MAX_REQUEST = 4 << 20
_LARGE = 1 << 19  # a range of this size is worth a request of its own


class Wanted(NamedTuple):
    """Byte ranges, numbered as in `Readable`, and the objects that hold them. A lower `needs[i]` means sooner."""

    files: Sequence[Readable]
    starts: Ints
    stops: Ints
    needs: Ints

    @staticmethod
    def join(parts: Sequence["Wanted"]) -> "Wanted":
        arrays = (np.concatenate([part[i] for part in parts]) for i in (1, 2, 3))
        return Wanted([file for part in parts for file in part.files], *arrays)


def _joins(starts: Ints, stops: Ints, waste: float, allowed: Any = True) -> Mask:
    """Whether to merge each range with the next: closest first, while the gaps stay within `waste` times the ranges."""
    gaps, small = starts[1:] - stops[:-1], stops - starts < _LARGE
    candidates = np.flatnonzero(allowed & (gaps <= _NEAR) & small[1:] & small[:-1])
    candidates = candidates[np.argsort(gaps[candidates], kind="stable")]
    joins = np.zeros(len(gaps), bool)
    joins[candidates[np.cumsum(gaps[candidates]) <= waste * (stops - starts).sum()]] = True
    return joins


def _requests(files: Sequence[Readable], starts: Ints, stops: Ints, parts: Iterable[Ints | None]) -> list[Request]:
    files = sorted(files, key=lambda file: file.base)
    which = np.searchsorted([file.base for file in files], starts, "right") - 1
    ranges = zip(which.tolist(), starts.tolist(), stops.tolist(), parts, strict=False)
    return [Request(files[i], start, stop, own) for i, start, stop, own in ranges]


def make_requests(wanted: Wanted, waste: float) -> list[Request]:
    """Returns disjoint requests that cover the ranges, soonest needed first. `waste` is as for `_joins`."""
    kept, starts, stops = disjoint(wanted.starts, wanted.stops)
    if len(kept) == 0:
        return []
    firsts = np.flatnonzero(np.append(True, ~_joins(starts, stops, waste)))
    needs = np.minimum.reduceat(wanted.needs[kept], firsts)
    starts, stops = starts[firsts], np.maximum.reduceat(stops, firsts)

    owners, nth = expand(-(-(stops - starts) // _MAX_REQUEST))
    order = np.argsort(needs[owners], kind="stable")
    owners, starts = owners[order], (starts[owners] + nth * _MAX_REQUEST)[order]
    return _requests(wanted.files, starts, np.minimum(starts + _MAX_REQUEST, stops[owners]), itertools.repeat(None))


def make_lasting_requests(wanted: Wanted, waste: float, by_block: Mask) -> tuple[list[Request], Ints]:
    """Returns requests that keep exactly the wanted bytes, soonest needed first, and the `needs` value of each.

    Only ranges with the same need are merged. Where `by_block[need]` is true, they are merged across any gap up to
    `MAX_GAP`, if most were given in stored order. The blocks of a shuffled selection would each fetch the same gaps.
    """
    kept, starts, stops = disjoint(wanted.starts, wanted.stops)
    if len(kept) == 0:
        return [], kept
    order = np.argsort(wanted.needs[kept], kind="stable")
    kept, starts, stops = kept[order], starts[order], stops[order]
    needs, ranks = wanted.needs[kept], np.cumsum(np.bincount(kept))[kept]
    same = np.diff(needs) == 0
    in_order = np.bincount(needs[1:], np.where(np.diff(ranks) == 1, 1, -1) * same, len(by_block)) > 0
    across = same & (by_block & in_order)[needs[1:]] & (starts[1:] - stops[:-1] <= MAX_GAP)
    opens = np.append(True, ~(_joins(starts, stops, waste, same) | across))

    # Each run is cut into cells, of twice the usual size if it has gaps. A request takes what is wanted of one cell.
    runs, firsts = np.cumsum(opens) - 1, np.flatnonzero(opens)
    has_gaps = np.add.reduceat(stops - starts, firsts) < np.maximum.reduceat(stops, firsts) - starts[firsts]
    origins, sizes = starts[firsts][runs], (_MAX_REQUEST * (1 + has_gaps))[runs]
    cells = (starts - origins) // sizes
    owners, nth = expand((stops - 1 - origins) // sizes - cells + 1)
    edges = origins[owners] + (cells[owners] + nth) * sizes[owners]
    parts = np.stack([np.maximum(starts[owners], edges), np.minimum(stops[owners], edges + sizes[owners])])
    firsts = np.flatnonzero(np.append(True, (np.diff(edges) != 0) | (np.diff(runs[owners]) != 0)))
    ends = np.append(firsts[1:], len(owners))
    own = (parts[:, a:b].copy() if b - a > 1 else None for a, b in zip(firsts.tolist(), ends.tolist(), strict=True))
    return _requests(wanted.files, parts[0, firsts], parts[1, ends - 1], own), needs[owners[firsts]]


def bounds(requests: Sequence[Request]) -> tuple[Ints, Ints, Ints]:
    """The ranges that some requests keep, in order: the index of each one's request, its start and its stop."""
    starts, stops = np.array([r.start for r in requests], np.int64), np.array([r.stop for r in requests], np.int64)
    if not (parts := {i: r.parts for i, r in enumerate(requests) if r.parts is not None}):
        return np.arange(len(requests)), starts, stops
    counts = np.ones(len(requests), np.int64)
    counts[list(parts)] = [own.shape[1] for own in parts.values()]
    owners = np.repeat(np.arange(len(requests)), counts)
    starts, stops, in_parts = starts[owners], stops[owners], counts[owners] > 1
    starts[in_parts], stops[in_parts] = np.concatenate(list(parts.values()), axis=1)
    return owners, starts, stops


class Fetched:
    """Copies bytes out of the replies to `requests`, which were submitted to `fetcher`. It keeps them in memory."""

    def __init__(self, fetcher: Fetcher, requests: Sequence[Request] = ()) -> None:
        self.fetcher, self._requests = fetcher, requests
        if not requests:  # as for every iterator over local files
            return
        owners, starts, stops = bounds(requests)
        places = packed_starts(stops - starts)
        places -= places[np.diff(owners, prepend=-1) > 0][owners]
        kept, self._starts, self._stops = disjoint(starts, stops)
        self._numbers, self._moves = (
            owners[kept],
            (places - starts)[kept],
        )  # from a byte's number to its place in `data`
        self._addresses = np.zeros(len(requests), np.int64)  # 0 until a reader has waited for the request

    def copy(self, starts: Ints, stops: Ints, at: Ints, out: NDArray[np.uint8]) -> Ints:
        """Copies range `i` to `out[at[i]:]`, waiting as needed. Returns the indices of incomplete ranges."""
        if not self._requests:
            return np.flatnonzero(starts < stops)
        parts = overlaps(self._starts, self._stops, starts, stops)
        if len(parts.ranges):
            numbers = self._numbers[parts.intervals]
            if len(unseen := np.unique(numbers[self._addresses[numbers] == 0])):
                self.fetcher.wait(requests := [self._requests[number] for number in unseen.tolist()])
                self._addresses[unseen] = [request.address for request in requests]
            origins = self._addresses[numbers] + parts.starts + self._moves[parts.intervals]
            destinations = at[parts.ranges] + parts.starts - starts[parts.ranges]
            copy_ranges(origins, parts.stops - parts.starts, destinations, out)
        return np.flatnonzero(np.bincount(parts.ranges, parts.stops - parts.starts, len(starts)) < stops - starts)


_current: contextvars.ContextVar[Fetched | None] = contextvars.ContextVar("fetched", default=None)


@contextlib.contextmanager
def using(fetched: Fetched) -> Iterator[None]:
    """Makes this thread's reads copy from `fetched` where they can, and request the rest through its fetcher."""
    token = _current.set(fetched)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def current() -> Iterator[Fetched]:
    """Yields what `using` set. Outside `using`, it yields a new fetcher, whose requests are cancelled on exit."""
    if (fetched := _current.get()) is not None:
        yield fetched
    else:
        with contextlib.closing(Fetcher()) as fetcher:
            yield Fetched(fetcher)


def fetch_ranges(files: Sequence[Readable], which: Ints, offsets: Ints, sizes: Ints) -> NDArray[np.uint8]:
    """Returns `sizes[i]` bytes at `offsets[i]` of `files[which[i]]`, concatenated. All requests run at once."""
    starts = np.array([file.base for file in files], np.int64)[which] + offsets
    stops, at, out = starts + sizes, packed_starts(sizes), np.empty(sizes.sum(), np.uint8)
    with current() as ahead:
        if len(rest := ahead.copy(starts, stops, at, out)):
            requests = make_requests(Wanted(files, starts[rest], stops[rest], rest), waste=1 / 8)
            ahead.fetcher.submit(requests, urgent=True)
            Fetched(ahead.fetcher, requests).copy(starts[rest], stops[rest], at[rest], out)
    return out


def fetch_each(file: Readable, ranges: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
    """Returns a few `(offset, size)` ranges of a header or index. Each takes one request, and all run at once."""
    requests = [Request(file, file.base + offset, file.base + offset + size) for offset, size in ranges]
    with current() as ahead:
        ahead.fetcher.submit(requests, urgent=True)
        ahead.fetcher.wait(requests)
    return [np.asarray(request.data) for request in requests]


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], threads: int = MAX_THREADS) -> list[Result]:
    """Maps `function` over `items` on threads, for work that mostly waits. An error drops the unstarted items."""
    if len(items) < 2 or threads < 2:
        return [function(item) for item in items]
    pool, context = ThreadPoolExecutor(threads, "fastloader-reads"), contextvars.copy_context()
    try:
        return list(pool.map(lambda item: context.copy().run(function, item), items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
