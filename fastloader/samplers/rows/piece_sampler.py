"""The base of all token samplers. A subclass says which pieces make up each row, and inherits every feature."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastloader.corpus import Contents, Corpus, contents_of
from fastloader.corpus.documents import Documents, Listed
from fastloader.corpus.evidence import INDEX_CHECKSUMS
from fastloader.corpus.extents import Extents
from fastloader.errors import INT32_MAX, INT32_MIN, BadValueError, check_int, check_seed
from fastloader.io.remote.fetching import in_parallel
from fastloader.pickling import without_cached
from fastloader.samplers.base import (
    Arrays,
    Ints,
    Route,
    Sampler,
    Span,
    as_row_numbers,
    check_fill,
    check_find,
    copy_with,
)
from fastloader.samplers.rows.blocks import BlockOrder, Ranges
from fastloader.samplers.rows.exclusions import Exclusions
from fastloader.samplers.rows.locators import FunctionLocator, KernelLocator, Limits, Locator
from fastloader.samplers.rows.reader import PieceReader, RowShape
from fastloader.samplers.traits import Footprint, Traits, built_in, transparent
from fastloader.samplers.tree import is_lasting, routes, under, walk
from fastloader_kernels.pieces import Pieces

_MAX_JOINED_EXTENTS = 1 << 16  # joining copies the table, so a large selection is better read on its own
_FIND_ROWS = 1 << 18  # located at once
_STATE_THREADS = 48


class FillAssignments:
    """Counts assignments to any token sampler's `fill`, so that a mixture notices one without asking every source."""

    count = 0


class PieceSampler(Sampler):
    """A subclass sets `fields` and `rows_per_epoch`, defines `_locate` or `_make_locator`, and extends `_settings`.

    All else is optional: `__traits__` allows `remaining` and smaller compact rows, `learned_per_epoch` gives `usage`
    its tokens, and a `find` of its own saves a scan.
    """

    rows_per_epoch: int
    exclusions: Exclusions | None = None

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, pad_id: int) -> None:
        contents_of(corpus)  # checks it
        self.corpus = corpus
        self.seq_len = check_int("seq_len", seq_len, 1, INT32_MAX)
        self.seed = check_seed(seed)
        self.pad_id = check_int("pad_id", pad_id, INT32_MIN, INT32_MAX)

    def _locate(self, row_numbers: Ints) -> tuple[Any, Any, Any]:
        """Returns the `(row, start, length)` arrays of the rows' pieces. `FunctionLocator` has the rules."""
        raise NotImplementedError(f"{type(self).__name__} must define _locate or _make_locator.")

    def _make_locator(self) -> Locator:
        """Override this in place of `_locate` to locate rows with a kernel."""
        traits, name = self.__traits__(), type(self).__name__
        if self.contents.has_loss_mask and "loss_mask" not in self.fields:
            raise BadValueError(
                f"{self.contents.name} has a loss mask, but {name} has no such field. Pass masked=True."
            )
        most = self.fields["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in self.fields else None
        full, lead = traits.full_rows or "loss_mask" not in self.fields, int(not self.gives_targets)
        limits = Limits(self.contents.n_tokens, self.seq_len, lead, most, full, traits.contiguous)
        return FunctionLocator(self._locate, self.pad_id, limits)

    def _settings(self) -> dict[str, Any]:
        """The identity, less `seq_len`, `seed` and the corpus's tokens. A subclass adds its own settings to these."""
        documents = self.contents.document_identity(scan=False) if self.contents.documents else {}
        return {**super().identity(0), "pad_id": self.pad_id, **documents}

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
        own = self.__traits__()
        shape = RowShape(self.seq_len, self.gives_targets, own.sides, own.align, own.pads_left, own.counts_slots)
        return PieceReader(self.locator, [self.contents], self.exclusions, shape)

    @property
    def gives_targets(self) -> bool:
        """False if rows hold unshifted `tokens`, in which a piece takes one slot more than it has pairs."""
        return "inputs" in self.fields or "tokens" not in self.fields

    @property
    def reader_kind(self) -> Hashable:
        """A `Mix` fills the rows of all sources of one kind with one `PieceReader`."""
        extents = self.contents.extents
        if len(extents) > _MAX_JOINED_EXTENTS:
            return id(self)
        stored, traits = "in place" if extents.addresses is not None else self.contents.dtype.str, self.__traits__()
        return self.locator.kind, self.seq_len, traits.align, traits.pads_left, stored

    def __traits__(self) -> Traits:
        return Traits(runs_user_code=self.contents.extents.runs_user_code)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "fill":
            FillAssignments.count += 1

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def _pieces(self, row_numbers: Any) -> Pieces:
        numbers = as_row_numbers(row_numbers)
        return self.locator.locate(np.zeros(len(numbers), np.int64), numbers)

    @transparent
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        self.piece_reader.fill(*check_fill(self.fields, row_numbers, out))

    @built_in
    def announce(self, row_numbers: Ints) -> None:
        if self.piece_reader.assembler.wants_prefetch():
            self.piece_reader.prefetch(as_row_numbers(row_numbers))

    def lengths(self, row_numbers: Ints) -> Ints:
        pieces = self._pieces(row_numbers)
        lengths = np.bincount(pieces["row"], pieces["length"] + (not self.gives_targets), len(row_numbers))
        return lengths.astype(np.int64)

    def identity(self, n_rows: int) -> dict[str, Any]:
        common = {"seq_len": self.seq_len, "seed": self.seed, "corpus": dict(self.contents.identity)}
        return {**self._settings(), **common}

    def __evidence__(self, n_rows: int) -> dict[str, Any]:
        """The first call reads samples of the corpus's shards."""
        corpus = dict(self.contents.evidence)
        if "documents" not in self._settings():  # the rows do not depend on where documents start
            corpus.pop(INDEX_CHECKSUMS, None)
        return {"rows_per_epoch": self.rows_per_epoch, **under("corpus", corpus)}

    def __footprints__(self) -> list[Footprint]:
        return [self.footprint_of(self.contents.extents)]

    def footprint_of(self, extents: Extents) -> Footprint:
        """What these rows ask of the storage of their tokens, or of a column."""
        if (blocks := self.blocks) is None:
            return Footprint(extents.remote_bytes, 0)
        width_bytes = blocks.width * extents.remote_bytes / self.contents.n_tokens
        return Footprint(extents.remote_bytes, blocks.group_fraction, width_bytes=width_bytes)

    def pairs_in(self, row_numbers: Iterable[Ints]) -> tuple[Ints, Ints]:
        """Returns the starts and stops of the ranges of pairs that these rows of one epoch hold, in any order."""
        starts, stops = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for numbers in row_numbers:
            pieces = (found := self._pieces(numbers))[found["length"] > 0]
            starts.append(pieces["start"].copy())
            stops.append(pieces["start"] + pieces["length"])
        return np.concatenate(starts), np.concatenate(stops)

    def piece_ranges(self, row_numbers: Ints) -> Ranges:
        """The tokens that these rows hold."""
        pieces = self._pieces(row_numbers)
        return Ranges(pieces["row"], pieces["start"], pieces["length"] + 1)

    @cached_property
    def _documents(self) -> Documents:
        """The documents that `spans` and `find` refer to. A corpus with none known is document 0."""
        return self.contents.documents or Listed(np.array([0, self.contents.n_tokens]))

    @property
    def known_documents(self) -> Documents:
        """For other modules. The samplers use `_documents`, since a user's subclass may have this name."""
        return self._documents

    def _document_settings(self) -> dict[str, Any]:
        """Tells a kernel where documents start."""
        documents = self._documents
        return {"doc_len": documents.length} if documents.length else {"offsets": documents.offsets}

    def _to_find(self, document: int, epoch: int, source: str | None) -> tuple[int, int, int]:
        """Checks the arguments of `find`. Returns where the document starts and stops, and the epoch."""
        document, epoch = check_find(document, self._documents.count, epoch, source)
        start, stop = self._documents.entries(document, document + 2).tolist()
        return start, stop, epoch

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        """Goes through all rows of the epoch."""
        first, last, epoch = self._to_find(document, epoch, source)
        found: set[int] = set()
        stop = (epoch + 1) * self.rows_per_epoch
        for at in range(epoch * self.rows_per_epoch, stop if first < last else 0, _FIND_ROWS):
            pieces = self._pieces(np.arange(at, min(at + _FIND_ROWS, stop)))
            starts, lengths = pieces["start"], pieces["length"]
            hits = (starts < last) & (starts + lengths >= first) & (lengths >= self.gives_targets)
            found.update((at + pieces["row"][hits]).tolist())
        return sorted(found)

    def spans(self, row_number: int) -> list[Span]:
        pieces, spans = self._pieces([row_number])[["start", "length"]].tolist(), []
        if self.__traits__().contiguous:
            pieces = [(pieces[0][0], sum(length for _, length in pieces))]
        for start, n_pairs in pieces:
            stop = start + n_pairs + (n_pairs > 0 or not self.gives_targets)
            while start < stop:
                spans.append(span := self._span(start, stop))
                start += span.stop - span.start
        return spans

    def _span(self, start: int, stop: int) -> Span:
        """The part of tokens `[start, stop)` that lies in the same document as `start`."""
        document = self._documents.at(start)
        first, last = self._documents.entries(document, document + 2).tolist()
        return Span(None, document, start - first, min(stop, last) - first)


def token_samplers(sampler: Sampler, n_rows: int = 0) -> list[tuple[str | None, PieceSampler]]:
    """The token samplers in use after `n_rows` rows, each with the name of its source. It builds no epoch."""
    return [(name, inner) for name, inner, _ in walk(sampler, n_rows) if isinstance(inner, PieceSampler)]


def _state_reads(sampler: PieceSampler) -> list[Callable[[], object]]:
    """The reads of a bucket that a state still needs, which can run side by side. Each keeps its result."""
    contents = sampler.contents
    if not contents.extents.remote_bytes or "evidence" in vars(contents):
        return []
    return [lambda: contents.identity, lambda: contents.evidence, sampler._settings]


def check_and_sample(sampler: Sampler, n_rows: int = 0) -> None:
    """Raises if a file has changed, and samples all corpora in buckets at once. Call it before taking an identity."""
    readers = {inner.contents: inner for _, inner in token_samplers(sampler, n_rows)}.values()
    for inner in readers:
        inner.contents.extents.check_unchanged()
    in_parallel(lambda read: read(), [read for inner in readers for read in _state_reads(inner)], _STATE_THREADS)


def token_routes(
    sampler: Sampler, row_numbers: Ints, wanted: Callable[[Footprint], bool]
) -> Iterator[tuple[PieceSampler, Route]]:
    """Follows rows to the token samplers whose footprint is `wanted`. It builds only the epochs that have one."""

    def is_wanted(inner: Sampler) -> bool:
        return any(map(wanted, inner.__footprints__()))

    for route in routes(sampler, row_numbers, enter=lambda inner: is_lasting(inner) or is_wanted(inner)):
        if isinstance(route.sampler, PieceSampler) and is_wanted(route.sampler):
            yield route.sampler, route
