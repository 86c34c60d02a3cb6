"""Divides an iterable of token arrays into the tasks of `write_corpus`, as it is read."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Mask, as_int32, mask_array, token_array
from fastloader.corpus import manifest as prepared
from fastloader.errors import BadValueError
from fastloader.prepare.copying import CopyTask
from fastloader.prepare.splits import read_file, read_offsets
from fastloader.prepare.workspace import Run
from fastloader.prepare.writer import WrittenShard

BATCH_TOKENS = 1 << 21  # of the first tasks. Later ones have up to 8 times as many


def _tokens_and_mask(item: Any, number: int) -> tuple[NDArray[np.int32], Mask | None]:
    name = f"Document {number}"
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[0], "__len__")
    tokens = as_int32(name, token_array(name, item[0] if is_pair else item)).copy()  # the caller may reuse its arrays
    if not is_pair or item[1] is None:
        return tokens, None
    return tokens, mask_array(f"The mask of document {number}", item[1], len(tokens)).copy()


class ArrayPlan:
    """Yields the tasks in order, each with a token. `dtype` and `has_mask` hold for all the documents so far."""

    def __init__(self, documents: Iterable[Any], eos_id: int | None) -> None:
        self._documents, self._low, self._high, self.has_mask = documents, 0, eos_id or 0, False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32 if self._low < 0 else np.uint16 if self._high < 2**16 else np.uint32)

    def _task(self, batch: list[tuple[NDArray[np.int32], Mask | None]]) -> CopyTask:
        tokens, mask = np.concatenate([tokens for tokens, _ in batch]), None
        self._low, self._high = min(self._low, tokens.min()), max(self._high, tokens.max())
        self.has_mask |= any(own is not None for _, own in batch)
        if self.has_mask:
            mask = np.concatenate([np.ones(len(ids), bool) if own is None else own for ids, own in batch])
        return CopyTask(tokens.astype(self.dtype), mask, np.cumsum([len(ids) for ids, _ in batch]), self.dtype)

    def __iter__(self) -> Iterator[CopyTask]:
        batch: list[tuple[NDArray[np.int32], Mask | None]] = []
        n_tokens = n_sent = 0
        for number, item in enumerate(self._documents):
            tokens, mask = _tokens_and_mask(item, number)
            if len(tokens) and n_tokens and n_tokens + 128 * len(batch) >= BATCH_TOKENS << min(n_sent // 16, 3):
                yield self._task(batch)
                batch, n_tokens, n_sent = [], 0, n_sent + 1
            batch.append((tokens, mask))
            n_tokens += len(tokens)
        if not n_tokens:
            raise BadValueError("documents contains no tokens. Pass at least one non-empty document.")
        yield self._task(batch)

    def outdated(self, parts: Sequence[WrittenShard]) -> int:
        """Returns how many of the first shards were written before a wide id, or the first mask, was met."""
        return sum(
            entry.sizes[prepared.SHARD_TOKENS] != entry.n_tokens * self.dtype.itemsize
            or (prepared.MASK in entry.sizes) != self.has_mask
            for entry in (part.entry for part in parts)
        )

    def again(self, run: Run, entry: prepared.ShardEntry) -> CopyTask:
        """Returns the task that rewrites such a shard."""
        data, mask = read_file(run.home, entry, prepared.SHARD_TOKENS), np.ones(entry.n_tokens, bool)
        if prepared.MASK in entry.sizes:
            mask = np.frombuffer(read_file(run.home, entry, prepared.MASK), bool)
        tokens = np.frombuffer(data, np.uint16 if len(data) == 2 * entry.n_tokens else self.dtype)
        return CopyTask(tokens, mask if self.has_mask else None, read_offsets(run.home, entry)[1:], self.dtype)
