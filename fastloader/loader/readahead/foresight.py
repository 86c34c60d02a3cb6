"""Works out which requests the coming steps need from object stores, without reading a token.

There are two kinds. A request for *pieces* serves one window of steps. A *lasting* request, for a block of
`BlockShuffle` or for part of a corpus that fits the budget, is kept until the last step that may use it, which the
order tells in advance.
"""

import dataclasses
from collections import defaultdict

import numpy as np

from fastloader.errors import MAX_COUNT
from fastloader.io.remote.fetching import Wanted, bounds, make_requests
from fastloader.io.remote.requests import Request
from fastloader.loader.building import Builder
from fastloader.loader.readahead.budget import Budget
from fastloader.ranges import expand, overlaps
from fastloader.samplers.base import Ints, Route
from fastloader.samplers.rows.blocks import BlockOrder, Ranges
from fastloader.samplers.rows.piece_sampler import PieceSampler, token_routes

_CHUNK_TOKENS = 1 << 20  # a corpus that is kept whole is fetched in chunks of at most this
_SMALL_BYTES = 8 << 20  # one this small arrives about as quickly as the pieces of one batch
_FOR_EVER = 1 << 50  # a row past this is as good as never reached
# How many unwanted bytes may be fetched, for each wanted one, to merge requests. Blocks have gaps only in a selection.
_PIECE_WASTE, _LASTING_WASTE = 1 / 8, 1 / 4


def size_of(requests: list[Request]) -> int:
    return sum(request.stop - request.start for request in requests)


class _Held:
    """Disjoint lasting requests that all expire after the same step."""

    def __init__(self) -> None:
        self.n_bytes, self._requests = 0, np.empty(0, object)
        self._starts, self._stops = bounds([])

    def add(self, requests: list[Request]) -> None:
        starts, stops = bounds(requests)
        order = np.argsort(starts := np.concatenate([self._starts, starts]), kind="stable")
        self._starts, self._stops = starts[order], np.concatenate([self._stops, stops])[order]
        self._requests = np.concatenate([self._requests, np.array(requests, object)])[order]
        self.n_bytes += size_of(requests)

    def cover(self, wanted: Wanted) -> tuple[list[Request], list[Request], Ints]:
        """Returns the held requests that `wanted` touches, new ones for the rest, and when each is needed."""
        touched = np.unique(overlaps(self._starts, self._stops, wanted.starts, wanted.stops).intervals)
        firsts, ends = np.append(0, self._stops), np.append(self._starts, np.iinfo(np.int64).max)
        gaps = overlaps(firsts[firsts < ends], ends[firsts < ends], wanted.starts, wanted.stops)
        rest = Wanted(wanted.files, gaps.starts, gaps.stops, wanted.needs[gaps.ranges])
        # Merge only within a block, whose ranges have one need, and never across a request that is held.
        return self._requests[touched].tolist(), *make_requests(
            rest, _LASTING_WASTE, np.stack([gaps.intervals, rest.needs])
        )


@dataclasses.dataclass
class Needs:
    """What a window of steps reads.

    Attributes:
        reused: lasting requests that were made for earlier windows.
        lasting: new ones, in order of need, each with the last step that may use it.
        pieces: requests for this window alone, in order of need.
        to_prepare: block orders, each with one row from every block that the window uses.
    """

    reused: list[Request] = dataclasses.field(default_factory=list)
    lasting: list[tuple[Request, int]] = dataclasses.field(default_factory=list)
    pieces: list[Request] = dataclasses.field(default_factory=list)
    to_prepare: list[tuple[BlockOrder, Ints]] = dataclasses.field(default_factory=list)

    @property
    def new(self) -> list[Request]:
        return self.pieces + [request for request, _ in self.lasting]

    def trimmed(self, n_bytes: int) -> "Needs":
        """With only as many of the new requests as fit, those for pieces first."""
        n = int(np.searchsorted(np.cumsum([request.stop - request.start for request in self.new]), n_bytes, "right"))
        return dataclasses.replace(self, pieces=self.pieces[:n], lasting=self.lasting[: max(0, n - len(self.pieces))])


class Foresight:
    """Lists needs window by window, and remembers the lasting requests. For use on one thread."""

    def __init__(self, builder: Builder, budget: Budget) -> None:
        self._builder, self._budget = builder, budget
        self._held: dict[int, _Held] = {}

    def held_bytes(self, step: int) -> int:
        """The size of the lasting requests that may still be used at this step or later."""
        return sum(held.n_bytes for last, held in self._held.items() if last >= step)

    def drop_before(self, step: int) -> None:
        self._held = {last: held for last, held in self._held.items() if last >= step}

    def keep(self, needs: Needs) -> None:
        """Notes that these requests are being made."""
        by_step = defaultdict(list)
        for request, last in needs.lasting:
            by_step[last].append(request)
        for last, requests in by_step.items():
            self._held.setdefault(last, _Held()).add(requests)

    def needs(self, step: int, stop: int, *, first: bool) -> Needs:
        """Lists what steps `[step, stop)` read. To start quickly, the `first` window fetches as little as it can."""
        needs, pieces, lasting = Needs(), [], defaultdict(list)
        rows = self._builder.own_rows(step, stop)
        for sampler, route in token_routes(self._builder.sampler, rows, lambda footprint: footprint.remote_bytes > 0):
            blocks, (footprint,) = sampler.blocks, sampler.__footprints__()
            resident = self._budget.keeps(footprint)
            small = resident and footprint.remote_bytes <= _SMALL_BYTES
            if first and not small and not (blocks and blocks.reads_blocks_to_locate):
                continue  # the worker requests its own pieces
            if blocks is not None:
                ranges, last_rows = blocks.ranges(route.numbers)
                needs.to_prepare += [] if blocks.reads_blocks_to_locate else [(blocks, route.numbers[ranges.rows])]
            elif resident:
                ranges = _chunks_of(sampler, route.numbers)
            else:
                pieces.append(_bytes_of(sampler, route, sampler.piece_ranges(route.numbers)))
                continue
            if resident:
                lasting[self._last_step(route, MAX_COUNT)].append(_bytes_of(sampler, route, ranges))
            for last in () if resident else np.unique(last_rows).tolist():
                own = Ranges(*(array[last_rows == last] for array in ranges))
                lasting[self._last_step(route, last)].append(_bytes_of(sampler, route, own))

        order: list[int] = []
        for last, parts in lasting.items():
            reused, new, own_needs = (self._held.get(last) or _Held()).cover(Wanted.join(parts))
            needs.reused += reused
            needs.lasting += [(request, last) for request in new]
            order += own_needs.tolist()
        needs.lasting = [needs.lasting[i] for i in np.argsort(order, kind="stable")]
        if pieces:
            needs.pieces = make_requests(Wanted.join(pieces), _PIECE_WASTE)[0]
        return needs

    def _last_step(self, route: Route, last_row: int) -> int:
        row = route.outer_row(last_row)
        return self._builder.schedule.step_of_row(row) if row < _FOR_EVER else MAX_COUNT


def _bytes_of(sampler: PieceSampler, route: Route, ranges: Ranges) -> Wanted:
    return sampler.contents.extents.remote_ranges(ranges.starts, ranges.counts, route.where[ranges.rows])


def _chunks_of(sampler: PieceSampler, row_numbers: Ints) -> Ranges:
    """The chunks that hold the rows' pieces. In a scattered selection a chunk is about one extent, so one request."""
    pieces, extents = sampler.piece_ranges(row_numbers), sampler.contents.extents
    size = min(_CHUNK_TOKENS, -(-extents.n_tokens // len(extents)))
    first = pieces.starts // size
    owners, nth = expand((pieces.starts + pieces.counts - 1) // size - first + 1)
    chunks, earliest = np.unique(first[owners] + nth, return_index=True)
    return Ranges(pieces.rows[owners[earliest]], chunks * size, np.minimum(size, extents.n_tokens - chunks * size))
