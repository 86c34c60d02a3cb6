"""A corpus of token files, mapped or read with `pread`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.arrays import Ints, Mask, check_offsets
from fastloader.corpus.base import Corpus
from fastloader.corpus.formats import open_shard
from fastloader.corpus.shard import Shard
from fastloader.corpus.storage import File, copy_mapped, read_scattered
from fastloader.errors import BadValueError, StorageError
from fastloader_kernels.rows import FIRST, MASK, TOKENS

# Larger indexes are read and checked when documents are first needed, so that opening stays instant.
_EAGER_INDEX_BYTES = 1 << 20


class FileCorpus(Corpus):
    """Many shards as one sequence. `options` are the checked keywords of `open_corpus`."""

    _built_in = True

    def __init__(self, paths: list[Any], options: dict[str, Any]) -> None:
        self._options = options
        self.shards = shards = [open_shard(path, options["dtype"]) for path in paths]
        self.dtype = shards[0].dtype
        for shard in shards:
            for name in "dtype", "tokenizer":
                if (mine := getattr(shard, name)) != (first := getattr(shards[0], name)):
                    raise BadValueError(
                        f"{shard.file.path} has {name} {mine}, but {shards[0].file.path} has {first}. "
                        "Open them as two corpora, and Mix those."
                    )
        self._firsts = np.cumsum([0] + [shard.n_tokens for shard in shards])
        self.n_tokens = int(self._firsts[-1])
        self.has_loss_mask = any(shard.mask for shard in shards)
        self._tokenizer = options["tokenizer"] or shards[0].tokenizer

        separators = options["eos_id"], options["bos_id"]
        self._assumed_separator = separators == (None, None)
        if self._assumed_separator:
            separators = self._shared("eos_id"), self._shared("bos_id")
        self._set_documents(*separators, options["doc_len"] or self._shared("doc_len"))

        if options["read"] == "mmap":
            self._table = self._map()
        if sum(shard.index.size for shard in shards if shard.index) <= _EAGER_INDEX_BYTES:
            self._indexed  # noqa: B018

    def _shared(self, name: str) -> Any:
        values = {getattr(shard, name) for shard in self.shards}
        return values.pop() if len(values) == 1 else None

    def _map(self) -> Ints:
        self._maps = []
        table = np.zeros((len(self._firsts), 3), np.int64)
        table[:, FIRST] = self._firsts
        for entry, shard in zip(table, self.shards, strict=False):
            tokens = shard.file.map(random=True)[shard.header_bytes :].view(self.dtype)
            mask = shard.mask.map(random=True) if shard.mask else None
            entry[TOKENS], entry[MASK] = tokens.ctypes.data, 0 if mask is None else mask.ctypes.data
            self._maps.append((tokens, mask))
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, ([shard.file.path for shard in self.shards], self._options, self._identity)

    @property
    def _name(self) -> str:
        others = len(self.shards) - 1
        return f"{self.shards[0].file.path}" + (f" with {others} more files" if others else "")

    @property
    def _origin(self) -> tuple[list[File], Any]:
        files = [file for shard in self.shards for file in (shard.file, shard.index, shard.mask) if file]
        return files, (self.dtype.str, self.eos_id, self.bos_id, self.doc_len)

    @cached_property
    def _indexed(self) -> Ints | None:
        """The documents that the shards' formats give, if all give some."""
        if not any(shard.index for shard in self.shards):
            if self.doc_len or not all(shard.doc_len for shard in self.shards):
                return None
        elif not all(shard.index or shard.doc_len for shard in self.shards):
            return None
        parts = [_shard_offsets(shard) for shard in self.shards]
        if len(parts) == 1 and self._table is not None:
            return parts[0]
        shifted = (part[1:] + first for part, first in zip(parts, self._firsts, strict=False))
        return np.concatenate([np.zeros(1, np.int64), *shifted])

    @cached_property
    def _offsets(self) -> Ints | None:
        if self._indexed is not None:
            return self._indexed
        offsets = super()._offsets
        # A header only implies its separator. If that never occurs, the vocabulary is another.
        implied = self._assumed_separator and self._leading and not self.doc_len
        if implied and offsets is not None and len(offsets) == 2 and self.tokens(0, 1)[0] != self.bos_id:
            return None
        return offsets

    def _overlaps(self, starts: Ints, counts: Ints) -> Iterator[tuple[int, Ints, Ints, Ints]]:
        """For each shard that the ranges touch: its number, and the starts in it, counts and destinations."""
        stops = starts + counts
        shift = np.cumsum(counts) - stops
        if len(self.shards) == 1:
            yield 0, starts, counts, starts + shift
            return
        lows, highs = np.searchsorted(self._firsts, starts, "right") - 1, np.searchsorted(self._firsts, stops)
        for i in sorted({i for pair in zip(lows.tolist(), highs.tolist(), strict=True) for i in range(*pair)}):
            begin, end = np.maximum(starts, self._firsts[i]), np.minimum(stops, self._firsts[i + 1])
            inside = begin < end
            yield i, begin[inside] - self._firsts[i], (end - begin)[inside], (begin + shift)[inside]

    def _read_tokens(self, starts: Ints, counts: Ints) -> NDArray[Any]:
        out, width = np.empty(counts.sum(), self.dtype), self.dtype.itemsize
        for i, begin, n, at in self._overlaps(starts, counts):
            shard = self.shards[i]
            read_scattered([shard.file], 0 * n, shard.header_bytes + begin * width, n * width, at * width, out)
        return out

    def _read_mask(self, starts: Ints, counts: Ints) -> Mask:
        out = np.ones(counts.sum(), np.uint8)
        for i, begin, n, at in self._overlaps(starts, counts):
            if mask := self.shards[i].mask:
                read_scattered([mask], 0 * n, begin, n, at, out)
        return np.not_equal(out, 0)

    def _read(self, starts: Ints, counts: Ints) -> tuple[NDArray[Any], Mask | None]:
        return self._read_tokens(starts, counts), self._read_mask(starts, counts) if self.has_loss_mask else None

    def _announce(self, starts: Ints, counts: Ints) -> None:
        for i, begin, n, _ in self._overlaps(starts, counts):
            shard, width = self.shards[i], self.dtype.itemsize
            shard.file.announce(shard.header_bytes + begin * width, n * width)
            if shard.mask:
                shard.mask.announce(begin, n)

    def _copy(self, which: int, out: NDArray[Any], start: int) -> NDArray[Any]:
        """Fills `out` from the maps of the tokens (0) or masks (1), which outlive a replaced file."""
        for i, *ranges in self._overlaps(np.array([start]), np.array([len(out)])):
            for begin, n, at in zip(*ranges, strict=True):
                if (mapped := self._maps[i][which]) is not None:
                    copy_mapped(mapped[begin : begin + n], out[at : at + n])
        return out

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        start, stop = self._check_range(start, stop)
        if self._table is None:
            return self._read_tokens(np.array([start]), np.array([stop - start]))
        return self._copy(0, np.empty(stop - start, self.dtype), start)

    def loss_mask(self, start: int, stop: int) -> Mask:
        start, stop = self._check_range(start, stop)
        if self._table is None:
            return self._read_mask(np.array([start]), np.array([stop - start]))
        return self._copy(1, np.ones(stop - start, bool), start)


def _shard_offsets(shard: Shard) -> Ints:
    if shard.index and shard.read_index:
        return check_offsets(shard.index.path, shard.read_index(shard.index), shard.n_tokens)
    return np.arange(0, shard.n_tokens + 1, shard.doc_len)


def _reopen(paths: list[Any], options: dict[str, Any], identity: dict[str, Any]) -> FileCorpus:
    corpus = FileCorpus(paths, options)
    if corpus._identity != identity:
        raise StorageError(f"{corpus._name} changed after this corpus was pickled. Open it again.")
    return corpus
