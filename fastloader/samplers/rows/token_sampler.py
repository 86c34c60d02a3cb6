"""The base of the samplers of token rows: a locator finds each row's pieces, and an assembler copies them out."""

import abc
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastloader.corpus import Contents, Corpus, contents_of
from fastloader.corpus.documents import Documents, Listed
from fastloader.errors import INT32_MAX, INT32_MIN, check_int, check_seed
from fastloader.pickling import without_cached
from fastloader.samplers.base import Arrays, Ints, Sampler, Span, as_row_numbers, check_fill, check_find, copy_with
from fastloader.samplers.routes import Filter, Footprint, Ranges, Route
from fastloader.samplers.rows.assembler import Assembler, Narrow
from fastloader.samplers.rows.blocks import BlockOrder
from fastloader.samplers.rows.exclusions import Exclusions
from fastloader.samplers.rows.locators import KernelLocator, Locator
from fastloader_kernels.pieces import Pieces

_MAX_JOINED_EXTENTS = 1 << 16  # joining copies the table, so a large selection is better read on its own


class PieceReader(NamedTuple):
    """Fills the rows of one or more samplers. `sources` and `numbers` are as for `Locator.locate`."""

    locator: Locator
    assembler: Assembler
    exclusions: Exclusions | None

    @staticmethod
    def of(samplers: Sequence["PieceSampler"]) -> "PieceReader":
        """One reader for samplers that have the same `reader_kind`."""
        assembler = Assembler([s.contents for s in samplers], samplers[0].gives_targets)
        locators = [s.locator for s in samplers]
        locator = locators[0].join(locators, assembler.bases) if len(locators) > 1 else locators[0]
        n_tokens = int(assembler.bases[-1]) + samplers[-1].contents.n_tokens
        return PieceReader(
            locator, assembler, Exclusions.join([s.exclusions for s in samplers], assembler.bases, n_tokens)
        )

    def wants_announce(self) -> bool:
        return self.assembler.wants_prefetch()

    def announce(self, sources: Ints, numbers: Ints) -> None:
        self.assembler.prefetch(self.locator.locate(sources, numbers))

    def fill(self, sources: Ints, numbers: Ints, out: Arrays) -> None:
        self.assemble(self.locator.locate(sources, numbers), numbers, out)

    def assemble(self, pieces: Pieces, numbers: Ints, out: Arrays, narrow: Narrow | None = None) -> None:
        self.assembler.fill(pieces, out, narrow)
        if self.exclusions is not None:
            self.exclusions.apply(pieces, numbers, out, narrow, shift=self.assembler.shift)

    def costs(self, sources: Ints, numbers: Ints) -> Ints:
        """The sum of each row's squared segment lengths."""
        return self.locator.costs(sources, numbers, int(not self.assembler.shift))


class PieceSampler(Sampler):
    """A subclass sets `fields` and `rows_per_epoch`, and defines `_make_locator`, `_settings` and `find`."""

    rows_per_epoch: int
    exclusions: Exclusions | None = None

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, pad_id: int) -> None:
        contents_of(corpus)  # checks it
        self.corpus = corpus
        self.seq_len = check_int("seq_len", seq_len, 1, INT32_MAX)
        self.seed = check_seed(seed)
        self.pad_id = check_int("pad_id", pad_id, INT32_MIN, INT32_MAX)

    @abc.abstractmethod
    def _make_locator(self) -> Locator: ...

    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The subclass's part of the identity."""

    def learned_per_epoch(self) -> int | None:
        """How many targets of an epoch have a true mask, or None if that would need a scan."""
        return None

    def with_exclusions(self, exclusions: Exclusions | None) -> Self:
        return copy_with(self, "piece_reader", exclusions=exclusions)

    def _kernel_locator(self, kernel: Any, **settings: Any) -> KernelLocator:
        common = {name: getattr(self, name) for name in ("seed", "pad_id", "seq_len", "rows_per_epoch")}
        return KernelLocator(kernel, [{**common, "n_tokens": self.contents.n_tokens, **settings}])

    @cached_property
    def contents(self) -> Contents:
        return contents_of(self.corpus)

    @cached_property
    def locator(self) -> Locator:
        return self._make_locator()

    @cached_property
    def blocks(self) -> BlockOrder | None:
        """The order of the rows, under `BlockShuffle`."""
        return None

    @cached_property
    def piece_reader(self) -> PieceReader:
        return PieceReader.of([self])

    @property
    def gives_targets(self) -> bool:
        """False if rows hold unshifted `tokens`, in which a piece takes one slot more than it has pairs."""
        return True

    @property
    def reader_kind(self) -> Hashable:
        """A `Mix` fills the rows of all sources of one kind with one `PieceReader`."""
        extents = self.contents.extents
        if len(extents) > _MAX_JOINED_EXTENTS:
            return id(self)
        return self.locator.kind, "in place" if extents.addresses is not None else self.contents.dtype.str

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return self.contents.extents.runs_user_code

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def _pieces(self, row_numbers: Any) -> Pieces:
        numbers = as_row_numbers(row_numbers)
        return self.locator.locate(np.zeros(len(numbers), np.int64), numbers)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        self.piece_reader.fill(np.zeros(len(numbers), np.int64), numbers, out)

    def announce(self, row_numbers: Ints) -> None:
        if self.piece_reader.wants_announce():
            self.piece_reader.assembler.prefetch(self._pieces(row_numbers))

    def lengths(self, row_numbers: Ints) -> Ints:
        pieces = self._pieces(row_numbers)
        return np.bincount(pieces["row"], pieces["length"] + (not self.gives_targets), len(row_numbers)).astype(
            np.int64
        )

    def identity(self, n_rows: int) -> dict[str, Any]:
        common = {"seq_len": self.seq_len, "seed": self.seed, "corpus": dict(self.contents.identity)}
        return {**self._settings(), **common}

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.contents.extents.remote_bytes, self.blocks.group_share if self.blocks else 0)

    def footprints(self) -> list[Footprint]:
        return [self.footprint]

    def route_rows(self, row_numbers: Ints, wanted: Filter) -> Iterator[Route]:
        if wanted(self.footprint):
            yield Route(self, np.arange(len(row_numbers)), row_numbers, lambda row: row)

    def pairs_in(self, row_numbers: Iterable[Ints]) -> tuple[Ints, Ints]:
        """The start and stop of the pairs of each piece of some rows of one epoch, in any order."""
        starts, stops = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for numbers in row_numbers:
            pieces = (found := self._pieces(numbers))[found["length"] > 0]
            starts.append(pieces["start"].copy())
            stops.append(pieces["start"] + pieces["length"])
        return np.concatenate(starts), np.concatenate(stops)

    def piece_ranges(self, row_numbers: Ints) -> Ranges:
        pieces = self._pieces(row_numbers)
        return Ranges(pieces["row"], pieces["start"], pieces["length"] + 1)

    @cached_property
    def _documents(self) -> Documents:
        """The documents that `spans` and `find` refer to. A corpus with none known is document 0."""
        return self.contents.documents or Listed(np.array([0, self.contents.n_tokens]))

    def _document_settings(self) -> dict[str, Any]:
        """Tells a kernel where documents start."""
        documents = self._documents
        return {"doc_len": documents.length} if documents.length else {"offsets": documents.offsets}

    def _to_find(self, document: int, epoch: int, source: str | None) -> tuple[int, int, int]:
        """Checks the arguments of `find`. Returns where the document starts and stops, and the epoch."""
        document, epoch = check_find(document, self._documents.count, epoch, source)
        start, stop = self._documents.entries(document, document + 2).tolist()
        return start, stop, epoch

    def spans(self, row_number: int) -> list[Span]:
        pieces = self._pieces([row_number])
        start, n_pairs = int(pieces["start"][0]), int(pieces["length"].sum())
        stop, spans = start + n_pairs + (n_pairs > 0), []
        while start < stop:
            spans.append(span := self._span(start, stop))
            start += span.stop - span.start
        return spans

    def _span(self, start: int, stop: int) -> Span:
        """The part of tokens `[start, stop)` that lies in the same document as `start`."""
        document = self._documents.at(start)
        first, last = self._documents.entries(document, document + 2).tolist()
        return Span(None, document, start - first, min(stop, last) - first)
