"""The contents of views: a range of a corpus, a selection of its documents, or all of it with other columns.

A view copies no tokens, and never reads any but its own. Its documents are numbered from 0.
"""

import abc
import hashlib
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, digest_of
from fastloader.corpus.columns import Column, PartOfColumn, Ranges
from fastloader.corpus.contents import Contents
from fastloader.corpus.display import counted
from fastloader.corpus.document_ids import checked_ids
from fastloader.corpus.documents import Documents, Listed, Sliced
from fastloader.corpus.extents import Extents
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import Records, SelectedRecords
from fastloader.corpus.shard import Shard
from fastloader.corpus.stores import LOSS_MASK, Store
from fastloader.errors import BadValueError
from fastloader.io.cache import CacheKey

_CHUNK = 1 << 15  # ids handled at once, so that temporary arrays stay small


def _one_range(start: int, count: int) -> list[tuple[Ints, Ints]]:
    return [(np.array([start]), np.array([count]))]


def _ranges_at(starts: Ints, offsets: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yields ranges with these starts, whose lengths are the differences of `offsets`, a chunk at a time."""
    for at in range(0, len(starts), _CHUNK):
        yield starts[at : at + _CHUNK], np.diff(offsets[at : at + _CHUNK + 1])


def _ranges_of(whole: Contents | None, ids: range | NDArray[Any]) -> Iterator[tuple[Ints, Ints]]:
    """Yields the ranges of tokens that some documents cover or, without a corpus, of the documents themselves."""
    if isinstance(ids, range):
        edges = (ids.start, ids.stop)
        start, stop = [whole.require_documents("").entries(i, i + 1)[0] for i in edges] if whole else edges
        yield from _one_range(start, stop - start)
        return
    offsets = whole.require_documents("select()").offsets if whole else None
    for at in range(0, len(ids), _CHUNK):
        own = ids[at : at + _CHUNK].astype(np.int64)
        yield (own, np.ones_like(own)) if offsets is None else ((starts := offsets[own]), offsets[own + 1] - starts)


def _carried(whole: Contents, tokens: Ranges, ids: range | NDArray[Any]) -> dict[str, Column]:
    """The columns of a view that has these tokens and documents of `whole`."""
    documents = partial(_ranges_of, None, ids)
    return {n: PartOfColumn(c, documents if c.kind.per == "document" else tokens) for n, c in whole.columns.items()}


def _whole_doc_len(contents: Contents) -> int | None:
    return contents.doc_len if contents.doc_len and contents.n_tokens % contents.doc_len == 0 else None


class PartOf(Contents):
    """A view of one corpus, `whole`, whose dtype, separators and tokenizer it keeps."""

    def __init__(self, whole: Contents) -> None:
        self._whole, self.dtype, self.has_loss_mask = whole, whole.dtype, whole.has_loss_mask
        self.eos_id, self.bos_id, self.column_faults = whole.eos_id, whole.bos_id, dict(whole.column_faults)
        self.doc_len = _whole_doc_len(whole)

    @property
    def separator_starts_document(self) -> bool:
        return self._whole.separator_starts_document

    @cached_property
    def tokenizer(self) -> RecordedTokenizer | None:
        return self._whole.tokenizer

    def shards_by_store(self) -> dict[Store, Shard]:
        return self._whole.shards_by_store()

    def _key(self, *choice: object) -> CacheKey | None:
        key = self._whole.cache_key
        return key and CacheKey(key.files, (key.settings, *choice))


class _Range(PartOf):
    """Tokens `[start, stop)`. They are the range `documents` of the whole, or with None lie within one document."""

    def __init__(self, whole: Contents, start: int, stop: int, documents: range | None, *, selected: bool) -> None:
        super().__init__(whole)
        self._start, self._range, self._selected = start, documents, selected
        self.name, self.n_tokens = f"{whole.name}[{start}:{stop}]", stop - start
        self.columns = _carried(whole, partial(_one_range, start, stop - start), documents or range(1))
        if not selected:
            self.doc_len = whole.doc_len if whole.doc_len != whole.n_tokens else None

    @cached_property
    def selection(self) -> str | None:
        if not self._selected and self._whole.selection is None:
            return None  # saved states know the sides of a split by their content alone
        return digest_of([self._whole.selection, self._start, self.n_tokens, str(self._range)])

    @property
    def cache_key(self) -> CacheKey | None:
        return self._key(self._start, self.n_tokens, self._range)

    @cached_property
    def extents(self) -> Extents:
        return self._whole.extents.take(partial(_one_range, self._start, self.n_tokens))

    @cached_property
    def documents(self) -> Documents | None:
        if (whole := self._whole.documents) is None:
            return None
        if self._range is None:
            return Listed(np.array([0, self.n_tokens]))
        return Sliced(whole, self._range, range(self._start, self._start + self.n_tokens))

    @cached_property
    def records(self) -> Records:
        return SelectedRecords(self._whole.records, self._range or range(1), cut=self._range is None)

    @cached_property
    def preference_numbers(self) -> Ints | None:
        numbers, own = self._whole.preference_numbers, self._range or range(1)
        return None if numbers is None else numbers[own.start : own.stop]


class _Gathered(PartOf):
    """A view that joins any ranges of the whole, end to end."""

    @abc.abstractmethod
    def _ranges(self) -> Iterator[tuple[Ints, Ints]]:
        """Yields the ranges' starts and lengths, a chunk at a time."""

    @property
    def cache_key(self) -> CacheKey | None:
        return self._key(self.selection)

    @cached_property
    def extents(self) -> Extents:
        return self._whole.extents.take(self._ranges)


class _Selection(_Gathered):
    """Documents chosen by id. Each takes 36 bytes: 4 for the id, 8 for the offset and 24 for the extent."""

    def __init__(self, whole: Contents, ids: NDArray[Any]) -> None:
        super().__init__(whole)
        self._ids, self.name = ids, f"a selection of {counted(len(ids), 'document')} of {whole.name}"
        self.n_tokens = sum(int(counts.sum()) for _, counts in self._ranges())

    def _ranges(self) -> Iterator[tuple[Ints, Ints]]:
        return _ranges_of(self._whole, self._ids)

    @cached_property
    def selection(self) -> str | None:
        return digest_of([self._whole.selection, hashlib.sha256(self._ids.data).hexdigest()])

    @cached_property
    def documents(self) -> Documents | None:
        offsets, at = np.zeros(len(self._ids) + 1, np.int64), 0
        for _, counts in self._ranges():
            offsets[at + 1 : at + 1 + len(counts)] = offsets[at] + np.cumsum(counts)
            at += len(counts)
        return Listed(offsets)

    @cached_property
    def records(self) -> Records:
        return SelectedRecords(self._whole.records, self._ids)

    @cached_property
    def preference_numbers(self) -> Ints | None:
        return None if (numbers := self._whole.preference_numbers) is None else numbers[self._ids]


class Stretches(_Gathered):
    """Ranges of tokens, each a document of its own. `ids` has the document in which each starts.

    `cut` says that some ranges are only part of their document, or run past its end. `joins` says that they may
    hold pairs that `Packed` would leave out, from one document's last token to the next one's first.
    """

    def __init__(
        self, whole: Contents, starts: Ints, counts: Ints, ids: NDArray[Any], *, cut: bool, joins: bool = False
    ) -> None:
        super().__init__(whole)
        self._starts, self._offsets, self._ids, self._cut = starts, np.zeros(len(counts) + 1, np.int64), ids, cut
        np.cumsum(counts, out=self._offsets[1:])
        self.name, self.n_tokens = f"the remainder of {whole.name}", int(self._offsets[-1])
        self.bos_id = self.doc_len = None
        columns = _carried(whole, partial(_ranges_at, starts, self._offsets), ids)
        self.columns = {name: column for name, column in columns.items() if not (joins and column.kind.annotated)}
        self.column_faults = dict(whole.column_faults) | {
            name: f"{self.name} has pairs that join two documents, for which column {name!r} holds no result. Take "
            "remaining() of rows with segments, or annotate the remainder."
            for name in columns.keys() - self.columns
        }

    @property
    def separator_starts_document(self) -> bool:
        return False

    def _ranges(self) -> Iterator[tuple[Ints, Ints]]:
        return _ranges_at(self._starts, self._offsets)

    @cached_property
    def selection(self) -> str | None:
        digests = [hashlib.sha256(array.data).hexdigest() for array in (self._starts, self._offsets)]
        return digest_of([self._whole.selection, *digests])

    @cached_property
    def documents(self) -> Documents | None:
        return Listed(self._offsets)

    @cached_property
    def records(self) -> Records:
        return SelectedRecords(self._whole.records, self._ids, cut=self._cut)


class Attached(PartOf):
    """All of a corpus, with other columns. Saved states and caches cannot tell the two apart."""

    def __init__(self, whole: Contents, columns: Mapping[str, Column], faults: Mapping[str, str]) -> None:
        super().__init__(without_columns(whole))
        self.name, self.n_tokens, self.doc_len = whole.name, whole.n_tokens, whole.doc_len
        self.columns, self.column_faults = dict(columns), dict(faults)
        self.how_to_give_documents = whole.how_to_give_documents

    @property
    def cache_key(self) -> CacheKey | None:
        return self._whole.cache_key

    @cached_property
    def selection(self) -> str | None:
        return self._whole.selection

    @cached_property
    def extents(self) -> Extents:
        return self._whole.extents

    @cached_property
    def documents(self) -> Documents | None:
        return self._whole.documents

    @cached_property
    def records(self) -> Records:
        return self._whole.records

    @cached_property
    def preference_numbers(self) -> Ints | None:
        return self._whole.preference_numbers


class Unmasked(Attached):
    """All of a corpus, without its loss mask."""

    def __init__(self, whole: Contents) -> None:
        super().__init__(whole, whole.columns, whole.column_faults)
        self.has_loss_mask, self.doc_len = False, _whole_doc_len(whole)

    @property
    def cache_key(self) -> None:
        return None

    @cached_property
    def extents(self) -> Extents:
        whole = self._whole.extents
        return Extents([store.without(LOSS_MASK) for store in whole.stores], whole.table)


def without_columns(contents: Contents) -> Contents:
    return contents._whole if type(contents) is Attached else contents


def are_pairs(chosen: Any, rejected: Any) -> Any:
    """Whether documents with these `preference_numbers` are the two sides of one pair, in order."""
    return (chosen % 2 == 0) & (rejected == chosen + 1)


def split(whole: Contents, fraction: float) -> tuple[Contents, Contents]:
    if not isinstance(fraction, int | float | np.floating | Fraction) or not 0 < fraction < 1:
        raise BadValueError(f"The fraction to split at must lie between 0 and 1, but is {fraction!r}.")
    cut, before, after = math.floor(Fraction(str(fraction)) * whole.n_tokens), None, None
    if (documents := whole.documents) is not None and documents.count > 1:
        first = documents.at(cut)  # empty documents at the cut go to the first side
        if first and (numbers := whole.preference_numbers) is not None:
            first -= bool(are_pairs(numbers[first - 1], numbers[first]))
        cut, before, after = int(documents.entries(first, first + 1)[0]), range(first), range(first, documents.count)
    if cut == 0:
        raise BadValueError(
            f"split({fraction}) leaves the first part of {whole.name} empty: no "
            f"{'document' if whole.preference_numbers is None else 'conversation or preference pair'} ends within that "
            f"fraction of its {whole.n_tokens} tokens. Raise the fraction."
        )
    return _Range(whole, 0, cut, before, selected=False), _Range(whole, cut, whole.n_tokens, after, selected=False)


def head(whole: Contents, n_tokens: int) -> Contents:
    """The first tokens of a corpus that has no documents."""
    return _Range(whole, 0, n_tokens, None, selected=False)


def select(whole: Contents, given: Any) -> Contents:
    """Returns a view of some documents. Equal selections give equal views, however they are written or nested."""
    name, ids = whole.name, checked_ids(whole, given, whole.require_documents("select()").count, "select()")
    if len(ids[:1]) == 0:
        raise BadValueError(f"The selection from {name} is empty. Choose at least one document.")
    if not (whole.columns or whole.column_faults):
        return _select(whole, ids)
    ids = ids if isinstance(ids, range) else ids.astype(np.int64)
    return Attached(
        _select(without_columns(whole), ids), _carried(whole, partial(_ranges_of, whole, ids), ids), whole.column_faults
    )


def _select(whole: Contents, ids: range | NDArray[Any]) -> Contents:
    name = whole.name
    if isinstance(whole, _Selection):
        ids = whole._ids[slice(ids.start, ids.stop) if isinstance(ids, range) else ids]
        whole = whole._whole
    elif isinstance(whole, _Range) and whole._selected and (own := whole._range) is not None:
        whole, ids = whole._whole, own[ids.start : ids.stop] if isinstance(ids, range) else ids.astype(int) + own.start
    if not isinstance(ids, range) and int(ids[-1]) - int(ids[0]) == len(ids) - 1 and np.all(ids[1:] > ids[:-1]):
        ids = range(int(ids[0]), int(ids[-1]) + 1)

    documents, view = whole.require_documents("select()"), whole
    if not isinstance(ids, range):
        view = _Selection(whole, ids.astype(np.uint32 if documents.count <= 1 << 32 else np.int64))
    elif len(ids) < documents.count:
        start, stop = (int(documents.entries(i, i + 1)[0]) for i in (ids.start, ids.stop))
        view = _Range(whole, start, stop, ids, selected=True)
    if view.n_tokens == 0:
        raise BadValueError(f"The documents selected from {name} are all empty. Choose one that has tokens.")
    return view
