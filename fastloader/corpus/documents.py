"""`Documents`: finds where the documents of a corpus start, from an index, a fixed length or a separator.

Most samplers take all the offsets at once. Packing by block, `explain` and `document()` ask about a few documents at
a time, and are answered without loading all the offsets.
"""

import abc
import array
import bisect
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import SCAN_TOKENS, Ints, digest_of, sample_ranges
from fastloader.io.cache import CacheKey, cached, joined_key
from fastloader.io.remote.fetching import MAX_THREADS, in_parallel
from fastloader.pickling import cached_read

_WARN_SCAN_TOKENS = 1 << 30
_WARN_ABSENT_TOKENS = 1 << 26  # searched without finding a separator, where there is no whole scan
_SHARED_DOCUMENTS = 1 << 18  # above this, offsets are mapped from the cache, so that a host holds one copy


class Documents(abc.ABC):
    """A subclass defines `_load`, and overrides the other underscore methods if it can answer without loading.

    Attributes:
        is_remote: answers may wait for requests, so it pays to ask on many threads.
        needs_scan: only a pass over all tokens can count or number the documents.
        length: the length of every document but the last, which may be shorter, if that is known without offsets.
        cache_key: the index files and settings that determine the offsets, or None if no files do.
        approximate_count: an estimate that needs no read. It decides whether the cache is worth using.
    """

    is_remote = False
    needs_scan = False
    length: int | None = None
    cache_key: CacheKey | None = None
    approximate_count = 0
    _loaded: Ints | None = None

    @abc.abstractmethod
    def _load(self) -> Ints: ...

    def _count(self) -> int:
        return len(self.offsets) - 1

    def _entries(self, first: int, stop: int) -> Ints:
        return self.offsets[first:stop]

    def _at(self, position: int) -> int:
        return int(np.searchsorted(self.offsets, position, "right")) - 1

    def _between(self, start: int, stop: int) -> Ints:
        return self.entries(self.at(start) + 1, self.at(stop) + 1)

    def _answering(self) -> type["Documents"]:
        """Returns the class whose methods to use. Once the offsets are loaded, this base class is the fastest."""
        return type(self) if self._loaded is None else Documents

    @property
    def offsets(self) -> Ints:
        """Each document's start, then the number of tokens. They are checked, and kept once loaded."""
        if self._loaded is None:
            self._loaded = self.shared("offsets", None, self._load)
        return self._loaded

    def shared(self, kind: str, settings: Any, build: Callable[[], Ints]) -> Ints:
        """Returns `build()`, an array with an entry for each document. A large one is mapped from the cache."""
        if self.approximate_count <= _SHARED_DOCUMENTS or (key := self.cache_key) is None:
            return build()
        return cached(kind, CacheKey(key.files, (key.settings, settings)), lambda: {kind: build()})[kind]

    def load_once(self) -> Ints:
        """Returns `offsets` without keeping them here, for a caller that will keep a copy."""
        return self._load() if self._loaded is None else self._loaded

    @property
    def count(self) -> int:
        return self._answering()._count(self)

    def entries(self, first: int, stop: int) -> Ints:
        """`offsets[first:stop]`, for `0 <= first <= stop <= count + 1`."""
        return self._answering()._entries(self, first, stop) if first < stop else np.empty(0, np.int64)

    def at(self, position: int) -> int:
        """The document that holds a position, or `count` for the end of the corpus."""
        return self._answering()._at(self, position)

    def between(self, start: int, stop: int) -> Ints:
        """Returns the offsets in `(start, stop]`, sorted. Repeats, which mark empty documents, may be left out."""
        return self._answering()._between(self, start, stop)

    @property
    def threads(self) -> int:
        """How many threads should query this at once. In a scan, each one holds a chunk of tokens in memory."""
        return 1 if not self.is_remote or self._loaded is not None else 16 if self.needs_scan else MAX_THREADS

    @cached_read
    def identity(self) -> dict[str, Any]:
        """What a state records: the count, and samples of the offsets."""
        starts, counts = sample_ranges(self.count + 1)
        samples = in_parallel(lambda at: self.entries(at, at + int(counts[0])), starts.tolist(), self.threads)
        return {"n_documents": self.count, "documents": digest_of(np.concatenate(samples))}

    @property
    def identity_without_scan(self) -> dict[str, Any]:
        """Like `identity`, but a separator stands in for offsets that only a scan could find."""
        return self.identity


class Listed(Documents):
    """Checked offsets in memory."""

    def __init__(self, offsets: Ints) -> None:
        self._loaded = offsets

    def _load(self) -> Ints:
        return self.offsets


class EqualLengths(Documents):
    """All documents have one length, but for the last, which may be shorter."""

    def __init__(self, n_tokens: int, length: int) -> None:
        self._n_tokens, self._length, self.length = n_tokens, length, length
        self.cache_key, self.approximate_count = CacheKey([], (n_tokens, length)), n_tokens // length

    def _load(self) -> Ints:
        return self._entries(0, self._count() + 1)

    def _count(self) -> int:
        return -(-self._n_tokens // self._length)

    def _entries(self, first: int, stop: int) -> Ints:
        return np.minimum(np.arange(first, stop) * self._length, self._n_tokens)

    def _at(self, position: int) -> int:
        return position // self._length if position < self._n_tokens else self._count()


class Separated(Documents):
    """Finds documents by searching `tokens(start, stop)` for a separator. With `cache_key`, a full scan is cached."""

    needs_scan = True
    warn_if_absent = True

    def __init__(
        self,
        name: str,
        tokens: Callable[[int, int], NDArray[Any]],
        n_tokens: int,
        separator: int,
        *,
        starts_document: bool,
        cache_key: CacheKey | None,
        is_remote: bool,
    ) -> None:
        self._name, self._tokens, self._n_tokens, self._separator = name, tokens, n_tokens, separator
        self._shift, self._cache_key, self.is_remote = int(starts_document), cache_key, is_remote
        self._searched_from: set[int] = set()  # so that asking about a range again does not count twice
        self._n_searched = 0

    def _search(self, start: int, stop: int) -> Ints:
        inner = min(stop, self._n_tokens - 1)
        found = np.flatnonzero(self._tokens(start + self._shift, inner + self._shift) == self._separator) + start + 1
        if len(found):
            self.warn_if_absent = False
        return np.append(found, stop) if stop > inner else found

    def _between(self, start: int, stop: int) -> Ints:
        found = self._search(start, stop)
        if self.warn_if_absent and start not in self._searched_from:
            self._searched_from.add(start)
            self._n_searched += stop - start
            if self._n_searched >= min(self._n_tokens - 1, _WARN_ABSENT_TOKENS):
                self._warn_once(min(self._n_searched + 1, self._n_tokens))
        return found

    def _warn_once(self, n_searched: int) -> None:
        """Warns that the separator was not found, unless it is at the corpus's edge, which means one document."""
        warn, self.warn_if_absent = self.warn_if_absent, False
        edge = 0 if self._shift else self._n_tokens - 1
        if warn and self._tokens(edge, edge + 1)[0] != self._separator:
            logging.getLogger("fastloader").warning(
                "%s=%d does not occur in %s tokens of %s, so they are one document. Check the id and the dtype or, "
                "if the corpus is one document, pass doc_len=%d instead.",
                "bos_id" if self._shift else "eos_id",
                self._separator,
                f"{n_searched:,}",
                self._name,
                self._n_tokens,
            )

    def _scan(self) -> dict[str, Ints]:
        if self.is_remote and self._n_tokens > _WARN_SCAN_TOKENS:
            logging.getLogger("fastloader").warning(
                "Downloading all %s tokens of %s once, to find its documents. To train without that, use "
                "Packed(shuffle=BlockShuffle()) or a format with an index.",
                f"{self._n_tokens:,}",
                self._name,
            )
        step = SCAN_TOKENS * (8 if self.is_remote else 1)
        found = [self._search(at, min(at + step, self._n_tokens)) for at in range(0, self._n_tokens, step)]
        return {"offsets": np.concatenate([np.zeros(1, np.int64), *found])}

    def _load(self) -> Ints:
        offsets = (cached("documents", self._cache_key, self._scan) if self._cache_key else self._scan())["offsets"]
        if len(offsets) == 2:
            self._warn_once(self._n_tokens)
        return offsets

    @property
    def identity_without_scan(self) -> dict[str, Any]:
        return {"separator": int(self._separator)}


class Sliced(Documents):
    """Consecutive `documents` of another corpus. The first and the last are cut to the range `tokens`."""

    def __init__(self, whole: Documents, documents: range, tokens: range) -> None:
        self._whole, self._documents, self._tokens, self.is_remote = whole, documents, tokens, whole.is_remote
        key, self.approximate_count = whole.cache_key, len(documents)
        self.cache_key = key and CacheKey(key.files, (key.settings, documents, tokens))
        if whole.length and tokens.start == documents.start * whole.length:
            self.length = whole.length

    def _load(self) -> Ints:
        return self._entries(0, self._count() + 1)

    def _count(self) -> int:
        return len(self._documents)

    def _entries(self, first: int, stop: int) -> Ints:
        offsets = self._whole.entries(self._documents.start + first, self._documents.start + stop) - self._tokens.start
        return np.clip(offsets, 0, len(self._tokens), out=offsets)

    def _at(self, position: int) -> int:
        if position == len(self._tokens):
            return self._count()
        return self._whole.at(self._tokens.start + position) - self._documents.start


class Joined(Documents):
    """The documents of several shards or corpora, end to end. `sizes` are their numbers of tokens."""

    def __init__(self, parts: Sequence[Documents], sizes: Sequence[int]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(sizes)]
        self.is_remote = any(part.is_remote for part in parts)
        self.needs_scan = any(part.needs_scan for part in parts)
        self.approximate_count = sum(part.approximate_count for part in parts)
        self.cache_key = joined_key([part.cache_key for part in parts])
        length = parts[0].length
        if length and all(part.length == length for part in parts) and not any(size % length for size in sizes[:-1]):
            self.length = length

    @cached_read
    def _firsts(self) -> Ints:
        """The number of each part's first document."""
        return np.cumsum([0, *in_parallel(lambda part: part.count, self._parts, min(self.threads, 16))])

    def _load(self) -> Ints:
        def load(i: int) -> Ints:
            return self._parts[i].load_once()[1:] + self._starts[i]

        # Grown in place, a few parts at a time, so that the offsets are never held twice.
        offsets, numbers, threads = array.array("q", [0]), range(len(self._parts)), min(self.threads, 32)
        step = 8 * threads if self.is_remote else 1
        for at in numbers[::step]:
            for part in in_parallel(load, numbers[at : at + step], threads):
                offsets.frombytes(part.view(np.uint8).data)
        return np.frombuffer(offsets, np.int64)

    def _count(self) -> int:
        return int(self._firsts[-1])

    def _entries(self, first: int, stop: int) -> Ints:
        found = []
        while first < stop:
            i = min(int(np.searchsorted(self._firsts, first, "right")), len(self._parts)) - 1
            end = stop if i == len(self._parts) - 1 else min(stop, int(self._firsts[i + 1]))
            shift = int(self._firsts[i])
            found.append(self._parts[i].entries(first - shift, end - shift) + self._starts[i])
            first = end
        return np.concatenate(found)

    def _part_at(self, position: int) -> int:
        return min(bisect.bisect_right(self._starts, position), len(self._parts)) - 1

    def _at(self, position: int) -> int:
        i = self._part_at(position)
        return int(self._firsts[i]) + self._parts[i].at(position - self._starts[i])

    def _between(self, start: int, stop: int) -> Ints:
        found = [np.empty(0, np.int64)]
        for i in range(self._part_at(start), self._part_at(stop - 1) + 1):
            first, end = self._starts[i : i + 2]
            found.append(self._parts[i].between(max(start, first) - first, min(stop, end) - first) + first)
        return np.concatenate(found)

    @property
    def identity_without_scan(self) -> dict[str, Any]:
        if not self.needs_scan:
            return self.identity
        return {"documents": digest_of([part.identity_without_scan for part in self._parts])}
