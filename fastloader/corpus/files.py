"""The contents of a corpus of token files, which are mapped, read with `pread` or fetched from an object store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.corpus.arrays import SCAN_TOKENS
from fastloader.corpus.cache import CacheKey
from fastloader.corpus.contents import Contents, shared_value
from fastloader.corpus.documents import Documents, EqualLengths, Joined
from fastloader.corpus.extents import Extents
from fastloader.corpus.formats import open_shard
from fastloader.corpus.locations import AnyPath, as_given
from fastloader.corpus.remote.fetching import MAX_THREADS, in_parallel
from fastloader.corpus.remote.urls import Bucket, Url, parse_url
from fastloader.corpus.storage import File
from fastloader.corpus.stores import MemoryStore, ShardStore
from fastloader.errors import BadValueError, ForkError, StorageError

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
    tokenizer: str | None
    storage_options: dict[str, Any] = field(repr=False)


class FileContents(Contents):
    """Many shards as one sequence."""

    def __init__(self, paths: Sequence[AnyPath], options: OpenOptions) -> None:
        self.options, threads = options, MAX_THREADS if any(isinstance(path, Url) for path in paths) else 1
        self.shards = shards = in_parallel(lambda path: open_shard(path, options.dtype), paths, threads)
        for shard in shards:
            for name in "dtype", "tokenizer":
                if (mine := getattr(shard, name)) != (first := getattr(shards[0], name)):
                    raise BadValueError(
                        f"{shard.file.path} has {name} {mine}, but {shards[0].file.path} has {first}. "
                        + (_OTHER_DTYPE if name == "dtype" else _OTHER_TOKENIZER)
                    )
        self.name = f"{shards[0].file.path}" + (f" with {len(shards) - 1} more files" if len(shards) > 1 else "")
        self.dtype, self.n_tokens = shards[0].dtype, sum(shard.n_tokens for shard in shards)
        self.has_loss_mask = any(shard.mask for shard in shards)
        self.tokenizer = options.tokenizer or shards[0].tokenizer

        separators = options.eos_id, options.bos_id
        self._guessed_separator = separators == (None, None)
        if self._guessed_separator:
            separators = shared_value(shards, "eos_id"), shared_value(shards, "bos_id")
        self.set_document_options(*separators, options.doc_len or shared_value(shards, "doc_len"))

        mapped = [options.read == "mmap" and isinstance(shard.file, File) for shard in shards]
        self._stores = [
            MemoryStore.map(s) if map_it else ShardStore(s) for s, map_it in zip(shards, mapped, strict=True)
        ]
        self._indexed = self._indexed_documents(keep_mapped=mapped == [True] or threads > 1)
        if self._indexed and 0 < sum(shard.index.size for shard in shards if shard.index) <= _EAGER_INDEX_BYTES:
            self._indexed.offsets  # noqa: B018

    def _indexed_documents(self, *, keep_mapped: bool) -> Documents | None:
        """The documents that the shards' formats give, if all give some."""
        if not any(shard.index for shard in self.shards) and self.doc_len:
            return None
        parts = [s.documents or (s.doc_len and EqualLengths(s.n_tokens, s.doc_len)) or None for s in self.shards]
        if len(known := [part for part in parts if part is not None]) < len(parts):
            return None
        # `Joined` copies the offsets, so with read="pread" no file stays mapped.
        return known[0] if len(known) == 1 and keep_mapped else Joined(known, [s.n_tokens for s in self.shards])

    @cached_property
    def extents(self) -> Extents:
        return Extents(self._stores)

    @cached_property
    def documents(self) -> Documents | None:
        if self._indexed is not None:
            return self._indexed
        documents = super().documents
        # llm.c headers do not name the BOS id. If our guess never appears, report no documents.
        if documents and documents.needs_scan and self._guessed_separator and self.separator_starts_document:
            head = 1 if self.tokens(0, 1)[0] == self.bos_id else min(SCAN_TOKENS, self.n_tokens)
            if self.bos_id not in self.tokens(0, head) and documents.count == 1:
                return None
        return documents

    @property
    def cache_key(self) -> CacheKey:
        files = [file for shard in self.shards for file in (shard.file, shard.index, shard.mask) if file]
        return CacheKey(files, (self.dtype.str, self.eos_id, self.bos_id, self.doc_len))

    def __reduce__(self) -> tuple[Any, ...]:
        paths = [as_given(shard.file.path) for shard in self.shards]
        return _reopen, (paths, self.options, self.identity)


_OTHER_DTYPE = "Open them as two corpora, and join those with fl.concatenate."
_OTHER_TOKENIZER = "Prepare them with one tokenizer or, if these are the same, open them apart and Mix them."


class _Unusable:
    """Raises an error when it is used. A pool's worker that raised it while unpickling would exit without a word."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        raise self._error


def _reopen(paths: list[Any], options: OpenOptions, identity: dict[str, Any]) -> FileContents | _Unusable:
    buckets: dict[str, Bucket] = {}
    try:
        contents = FileContents([parse_url(path, options.storage_options, buckets) or path for path in paths], options)
    except ForkError as error:
        return _Unusable(error)
    if contents.identity != identity:
        raise StorageError(f"{contents.name} changed after this corpus was pickled. Open it again.")
    return contents
