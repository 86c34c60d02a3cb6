"""Works out which requests the coming steps need from object stores, without reading a token.

There are two kinds. A request for *pieces* serves one window of steps. A *lasting* request, for a block of
`BlockShuffle` or for part of a corpus that fits the budget, is kept until the last step that may use it, which the
order tells in advance.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastloader.arrays import Mask
from fastloader.corpus.documents import Documents
from fastloader.corpus.extents import Extents
from fastloader.errors import MAX_COUNT
from fastloader.io.remote.fetching import Wanted, bounds, make_lasting_requests, make_requests
from fastloader.io.remote.requests import Request
from fastloader.loader.building import Builder
from fastloader.loader.readahead.budget import Budget
from fastloader.ranges import expand, overlaps
from fastloader.samplers.base import Ints, Route
from fastloader.samplers.rows.blocks import BlockOrder, Ranges
from fastloader.samplers.rows.piece_sampler import PieceSampler, token_routes

_CHUNK_TOKENS, _CHUNK_BYTES = 1 << 20, 16 << 20  # what is kept whole is fetched in chunks of at most this
_SMALL_BYTES = 8 << 20  # one this small arrives about as quickly as the pieces of one batch
_FOR_EVER = 1 << 50  # a row past this is as good as never reached
# How many unwanted bytes may be fetched, for each wanted one, to merge requests, besides the gaps in a block.
_PIECE_WASTE, _LASTING_WASTE = 1 / 8, 1 / 4


def size_of(requests: list[Request]) -> int:
    return sum(request.n_bytes for request in requests)


class _Held:
    """Lasting requests that all expire after the same step. The ranges that they keep are disjoint."""

    def __init__(self) -> None:
        self.n_bytes, self._requests = 0, list[Request]()
        self._owners, self._starts, self._stops = bounds([])

    def add(self, requests: list[Request]) -> None:
        owners, starts, stops = bounds(requests)
        order = np.argsort(starts := np.concatenate([self._starts, starts]), kind="stable")
        self._starts, self._stops = starts[order], np.concatenate([self._stops, stops])[order]
        self._owners = np.concatenate([self._owners, owners + len(self._requests)])[order]
        self._requests += requests
        self.n_bytes += size_of(requests)

    def cover(self, wanted: Wanted, by_block: Mask) -> tuple[list[Request], list[Request], Ints]:
        """Returns the held requests that `wanted` touches, new ones for the rest, and when each is needed.

        The ranges of a block all have one need. `by_block[need]` says whether a need is such a one.
        """
        touched = np.unique(self._owners[overlaps(self._starts, self._stops, wanted.starts, wanted.stops).intervals])
        firsts, ends = np.append(0, self._stops), np.append(self._starts, np.iinfo(np.int64).max)
        gaps = overlaps(firsts[firsts < ends], ends[firsts < ends], wanted.starts, wanted.stops)
        rest = Wanted(wanted.files, gaps.starts, gaps.stops, wanted.needs[gaps.ranges])
        return [self._requests[i] for i in touched.tolist()], *make_lasting_requests(rest, _LASTING_WASTE, by_block)


@dataclasses.dataclass
class Needs:
    """What a window of steps reads.

    Attributes:
        reused: lasting requests that were made for earlier windows.
        lasting: new ones, in order of need, each with the last step that may use it.
        pieces: requests for this window alone, in order of need.
        to_prepare: block orders, each with a row from every block that the window uses.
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
        n = int(np.searchsorted(np.cumsum([request.n_bytes for request in self.new]), n_bytes, "right"))
        return dataclasses.replace(self, pieces=self.pieces[:n], lasting=self.lasting[: max(0, n - len(self.pieces))])


class _Data(NamedTuple):
    """A sampler's tokens, or one of its columns. A column with an entry for each document has `documents`."""

    extents: Extents
    is_column: bool = False
    documents: Documents | None = None

    def entries(self, tokens: Ranges) -> Ranges:
        if self.documents is None:
            return tokens
        ends = np.stack([tokens.starts, tokens.starts + tokens.counts - 1])
        first, last = np.minimum(np.searchsorted(self.documents.offsets, ends, "right"), self.documents.count) - 1
        return Ranges(tokens.rows, first, last - first + 1)

    def bytes_of(self, route: Route, entries: Ranges) -> Wanted:
        return self.extents.remote_ranges(entries.starts, entries.counts, route.where[entries.rows])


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
        by_block = np.zeros(len(rows), bool)
        for sampler, route, data in self._remote_data(rows):
            blocks, footprint = sampler.blocks, sampler.footprint_of(data.extents)
            resident = self._budget.keeps(footprint)
            small = resident and footprint.remote_bytes <= _SMALL_BYTES
            locates = blocks is not None and blocks.reads_blocks_to_locate
            if first and not small and (data.is_column or not locates):
                needs.to_prepare += [] if blocks is None or data.is_column else [(blocks, route.numbers)]
                continue  # the worker requests its own pieces
            if blocks is not None and (resident or self._budget.columns_by_block or not data.is_column):
                ranges, last_rows = blocks.ranges(route.numbers)
                needs.to_prepare += [] if locates else [(blocks, route.numbers[ranges.rows])]
                ranges, by_block[route.where] = data.entries(ranges), True
            elif data.is_column and locates and sampler.contents.extents.remote_bytes:
                continue  # its pieces are not known until the tokens have arrived
            elif resident:
                ranges = _chunks_of(data.extents, data.entries(sampler.piece_ranges(route.numbers)))
            else:
                pieces.append(data.bytes_of(route, data.entries(sampler.piece_ranges(route.numbers))))
                continue
            if resident:
                lasting[self._last_step(route, MAX_COUNT)].append(data.bytes_of(route, ranges))
            for last in () if resident else np.unique(last_rows).tolist():
                own = Ranges(*(array[last_rows == last] for array in ranges))
                lasting[self._last_step(route, last)].append(data.bytes_of(route, own))

        order: list[int] = []
        for last, parts in lasting.items():
            reused, new, own_needs = (self._held.get(last) or _Held()).cover(Wanted.join(parts), by_block)
            needs.reused += reused
            needs.lasting += [(request, last) for request in new]
            order += own_needs.tolist()
        needs.lasting = [needs.lasting[i] for i in np.argsort(order, kind="stable")]
        if pieces:
            needs.pieces = make_requests(Wanted.join(pieces), _PIECE_WASTE)
        return needs

    def _remote_data(self, rows: Ints) -> Iterator[tuple[PieceSampler, Route, _Data]]:
        """Follows rows to the tokens and columns that they read from object stores."""
        has_columns = self._budget.has_columns
        for sampler, route in token_routes(
            self._builder.sampler, rows, lambda own: has_columns or own.remote_bytes > 0
        ):
            found = [_Data(sampler.contents.extents)]
            for column in (c for writer in route.columns for c in writer.columns_of(sampler, route.source).values()):
                documents = sampler.known_documents if column.kind.per == "document" else None
                found.append(_Data(column.extents, is_column=True, documents=documents))
            yield from ((sampler, route, data) for data in found if data.extents.remote_bytes)

    def _last_step(self, route: Route, last_row: int) -> int:
        row = route.outer_row(last_row)
        return self._builder.schedule.step_of_row(row) if row < _FOR_EVER else MAX_COUNT


def _chunks_of(extents: Extents, pieces: Ranges) -> Ranges:
    """The chunks that hold some pieces. In a scattered selection a chunk is about one extent, so one request."""
    most = min(_CHUNK_TOKENS, max(1, _CHUNK_BYTES * extents.n_tokens // extents.remote_bytes))
    size = min(most, -(-extents.n_tokens // len(extents)))
    first = pieces.starts // size
    owners, nth = expand((pieces.starts + pieces.counts - 1) // size - first + 1)
    chunks, earliest = np.unique(first[owners] + nth, return_index=True)
    return Ranges(pieces.rows[owners[earliest]], chunks * size, np.minimum(size, extents.n_tokens - chunks * size))
