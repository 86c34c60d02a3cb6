"""Turns wanted byte ranges into requests, and copies ranges out of the replies.

A read first looks in what an iterator has fetched ahead for this thread, and requests the rest itself. So read-ahead
that guessed wrong, or had no room, costs time but never changes the bytes.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.io.remote.requests import Fetcher, Readable, Request
from fastloader.ranges import disjoint, expand, overlaps, packed_starts
from fastloader_kernels.files import copy_ranges

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_GAP = 1 << 16  # unwanted bytes between two ranges that may be fetched to save a request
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


def make_requests(wanted: Wanted, waste: float, labels: Ints | None = None) -> tuple[list[Request], Ints]:
    """Returns disjoint requests that cover the ranges, soonest needed first, and the `needs` value of each.

    Neighbours are merged, closest first, while the bytes between them stay within `waste` times the bytes wanted.
    `labels` has shape `[n, ranges]`. Two ranges are never merged if their columns in it differ.
    """
    kept, starts, stops = disjoint(wanted.starts, wanted.stops)
    if len(kept) == 0:
        return [], kept
    gaps, small = starts[1:] - stops[:-1], stops - starts < _LARGE
    close = (gaps <= MAX_GAP) & small[1:] & small[:-1]
    if labels is not None:
        close &= ~np.diff(labels[:, kept]).any(0)
    candidates = np.flatnonzero(close)
    candidates = candidates[np.argsort(gaps[candidates], kind="stable")]
    opens = np.ones(len(kept), bool)
    opens[1 + candidates[np.cumsum(gaps[candidates]) <= waste * (stops - starts).sum()]] = False
    firsts = np.flatnonzero(opens)
    needs = np.minimum.reduceat(wanted.needs[kept], firsts)
    starts, stops = starts[firsts], np.maximum.reduceat(stops, firsts)

    owners, nth = expand(-(-(stops - starts) // _MAX_REQUEST))
    order = np.argsort(needs[owners], kind="stable")
    owners, starts = owners[order], (starts[owners] + nth * _MAX_REQUEST)[order]
    stops = np.minimum(starts + _MAX_REQUEST, stops[owners])
    files = sorted(wanted.files, key=lambda file: file.base)
    which = np.searchsorted([file.base for file in files], starts, "right") - 1
    ranges = zip(which.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return [Request(files[i], start, stop) for i, start, stop in ranges], needs[owners]


def bounds(requests: Sequence[Request]) -> tuple[Ints, Ints]:
    return np.array([r.start for r in requests], np.int64), np.array([r.stop for r in requests], np.int64)


class Fetched:
    """Copies bytes out of the replies to `requests`, which were submitted to `fetcher`. It keeps them in memory."""

    def __init__(self, fetcher: Fetcher, requests: Sequence[Request] = ()) -> None:
        self.fetcher, self._requests = fetcher, requests
        if not requests:  # as for every iterator over local files
            return
        starts, stops = bounds(requests)
        self._numbers, self._starts, self._stops = disjoint(starts, stops)
        self._skipped = self._starts - starts[self._numbers]
        self._addresses = np.zeros(len(self._numbers), np.int64)  # 0 until a reader has waited for the request

    def copy(self, starts: Ints, stops: Ints, at: Ints, out: NDArray[np.uint8]) -> Ints:
        """Copies range `i` to `out[at[i]:]`, waiting as needed. Returns the indices of incomplete ranges."""
        if not self._requests:
            return np.flatnonzero(starts < stops)
        parts = overlaps(self._starts, self._stops, starts, stops)
        if len(parts.ranges):
            unseen = np.unique(parts.intervals[self._addresses[parts.intervals] == 0])
            if len(unseen):
                requests = [self._requests[number] for number in np.sort(self._numbers[unseen]).tolist()]
                self.fetcher.wait(requests)
                addresses = [self._requests[number].address for number in self._numbers[unseen].tolist()]
                self._addresses[unseen] = addresses + self._skipped[unseen]
            origins = self._addresses[parts.intervals] + parts.starts - self._starts[parts.intervals]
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
            requests, _ = make_requests(Wanted(files, starts[rest], stops[rest], rest), waste=1 / 8)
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
