"""`FileContents`: joins token files into one corpus, and chooses how their tokens and documents are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.arrays import SCAN_TOKENS, Ints
from fastloader.corpus.columns import join_columns
from fastloader.corpus.contents import Contents, other_vocabularies, shared_value
from fastloader.corpus.documents import Documents, EqualLengths, Joined, Separated
from fastloader.corpus.extents import Extents
from fastloader.corpus.formats import native, open_shards
from fastloader.corpus.open.agreement import check_agreement, without_empty
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import JoinedRecords, Records
from fastloader.corpus.shard import Hints, Shard
from fastloader.corpus.stores import Store
from fastloader.errors import BadValueError, ForkError, StorageError
from fastloader.io.cache import CacheKey
from fastloader.io.paths import AnyPath, is_remote, map_paths
from fastloader_kernels.extents import FIRST

# Larger indexes are read and checked when documents are first needed, so that opening stays instant.
_EAGER_INDEX_BYTES = 1 << 20


@dataclass(frozen=True)
class OpenOptions:
    """The checked keywords of `open_corpus`."""

    dtype: np.dtype[Any] | None
    eos_id: int | None
    bos_id: int | None
    doc_len: int | None
    read: str
    tokenizer: RecordedTokenizer | None
    check_tokens: bool = True
    field: str | None = None

    @property
    def hints(self) -> Hints:
        return Hints(self.dtype, self.check_tokens, self.field)


def _equal_lengths(shard: Shard) -> Documents:
    return EqualLengths(shard.n_tokens, shard.doc_len or shard.n_tokens)


def _document_counts(shards: Sequence[Shard]) -> list[int]:
    return [(shard.documents or _equal_lengths(shard)).count for shard in shards]


class FileContents(Contents):
    """Many shards as one sequence. `doubts` holds warnings for `open_corpus` to log, so that unpickling logs none."""

    def __init__(self, paths: Sequence[AnyPath], options: OpenOptions) -> None:
        self.paths, self.options = paths, options
        opened = map_paths(lambda path: open_shards(path, options.hints), paths)
        found = [shard for own in opened for shard in own]
        self.shards = shards = without_empty(found)
        given = (options.eos_id, options.bos_id, options.doc_len) != (None, None, None)
        odd_content = next((shard.doubt for shard in shards if shard.doubt), None)
        self.doubts = list(filter(None, [odd_content, check_agreement(found, documents_given=given)]))
        firsts = {str(path): own[0] for path, own in zip(paths, opened, strict=True)}
        if options.tokenizer is None and (differing := other_vocabularies(firsts)):
            raise BadValueError(differing)
        if (first := paths[0]) != found[0].file.path:  # a dataset's JSON file, or a sharded split, which has no file
            first = first.parent if first.suffix == ".json" else first.with_suffix("")
        self.name = f"{first}" + (f" with {len(paths) - 1} more files" if len(paths) > 1 else "")
        self.dtype, self.n_tokens = shards[0].dtype, sum(shard.n_used for shard in shards)
        self.has_loss_mask = any(shard.has_mask for shard in shards)

        prepared = [path for path in paths if firsts[str(path)].format == native.FORMAT]
        if any((stored := {path: native.attached_columns(path) for path in prepared}).values()):
            self.columns, self.column_faults = join_columns([(str(path), stored.get(path, {})) for path in paths])

        separators = options.eos_id, options.bos_id
        self._guessed_separator = separators == (None, None)
        if self._guessed_separator:
            separators = shared_value(shards, "eos_id"), shared_value(shards, "bos_id")
        self.set_document_options(*separators, options.doc_len or shared_value(shards, "doc_len"))

        mapped = options.read != "pread"
        self._stores = {
            Store.of_shard(s, shift, mapped=mapped and not s.file.is_remote): s for s in shards for shift in s.shifts
        }
        self._indexed = None if given and all(s.documents_are_default for s in shards) else self._indexed_documents()
        index_bytes = sum(shard.index.size for shard in shards if shard.index)
        many_requests = any(map(is_remote, paths)) and len(shards) > len(paths)
        if self._indexed and 0 < index_bytes <= _EAGER_INDEX_BYTES and not many_requests:
            self._indexed.offsets  # noqa: B018

    def _indexed_documents(self) -> Documents | None:
        """Returns the documents from the shards' indexes or shapes, or None if any shard has neither."""
        if not any(shard.index for shard in self.shards) and self.doc_len:
            return None
        parts = [s.documents or (_equal_lengths(s) if s.doc_len else None) for s in self.shards]
        if len(known := [part for part in parts if part is not None]) < len(parts):
            return None
        return known[0] if len(known) == 1 else Joined(known, [s.n_used for s in self.shards])

    @cached_property
    def extents(self) -> Extents:
        whole = Extents.of(list(self._stores), [shard.used for shard in self._stores.values()])
        if all(shard.runs is None for shard in self.shards):
            return whole
        runs = [np.array([[0], [s.n_used]]) if s.runs is None else s.runs for s in self.shards]
        firsts = whole.table[FIRST, np.cumsum([0, *(len(shard.shifts) for shard in self.shards)])]
        return whole.take(lambda: ((first + own[0], own[1]) for first, own in zip(firsts, runs, strict=False)))

    def shards_by_store(self) -> dict[Store, Shard]:
        return self._stores

    @cached_property
    def tokenizer(self) -> RecordedTokenizer | None:
        return self.options.tokenizer or next((shard.tokenizer for shard in self.shards if shard.tokenizer), None)

    @cached_property
    def records(self) -> Records:
        shards = self.shards
        if self._indexed is None or not any(shard.records for shard in shards):
            return super().records
        parts = [shard.records or Records(str(shard.file.path)) for shard in shards]
        return JoinedRecords(parts, lambda: _document_counts(shards))

    @cached_property
    def preference_numbers(self) -> Ints | None:
        if self._indexed is None or all(shard.preferences is None for shard in self.shards):
            return None
        paired = np.repeat([bool(shard.preferences) for shard in self.shards], _document_counts(self.shards))
        return np.where(paired, np.cumsum(paired) - 1, -1)

    @cached_property
    def documents(self) -> Documents | None:
        if self._indexed is not None:
            return self._indexed
        documents = super().documents
        if isinstance(documents, Separated):
            documents.warn_if_absent = self.options.check_tokens and not self._guessed_separator
        # llm.c headers do not name the BOS id. If our guess never appears, report no documents.
        if documents and documents.needs_scan and self._guessed_separator and self.separator_starts_document:
            head = 1 if self.tokens(0, 1)[0] == self.bos_id else min(SCAN_TOKENS, self.n_tokens)
            if self.bos_id not in self.tokens(0, head) and documents.count == 1:
                return None
        return documents

    @property
    def cache_key(self) -> CacheKey:
        files = [file for shard in self.shards for file in (shard.file, shard.index, shard.mask) if file]
        parts = [(i, shard.part) for i, shard in enumerate(self.shards) if shard.part]
        field = [] if self.options.field is None else [self.options.field]
        return CacheKey(files, (self.dtype.str, self.eos_id, self.bos_id, self.doc_len, *parts, *field))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.paths, self.options, self.identity)


class _Unusable:
    """Raises `error` on first use. If unpickling raised it, a pool's worker would exit with no message."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error


def _reopen(paths: Sequence[AnyPath], options: OpenOptions, identity: dict[str, Any]) -> FileContents | _Unusable:
    try:
        contents = FileContents(paths, options)
    except ForkError as error:
        return _Unusable(error)
    if contents.identity != identity:
        raise StorageError(f"{contents.name} changed after this corpus was pickled. Open it again.")
    return contents
