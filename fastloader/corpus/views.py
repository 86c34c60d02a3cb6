"""Corpora over what is already at hand: arrays in memory, and a range of another corpus."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.corpus.arrays import Ints, Mask, check_offsets, mask_array, token_array
from fastloader.corpus.base import Corpus
from fastloader.corpus.storage import File
from fastloader.errors import BadValueError
from fastloader_kernels.rows import FIRST, MASK, TOKENS, table_of


class ArrayCorpus(Corpus):
    _built_in = True
    _name = "the in-memory corpus"

    def __init__(self, tokens: NDArray[Any], offsets: ArrayLike | None, mask: ArrayLike | None) -> None:
        if len(tokens) == 0:
            raise BadValueError("tokens is empty. A corpus needs at least one token.")
        self._tokens, self.n_tokens, self.dtype = tokens, len(tokens), tokens.dtype
        self._mask = None if mask is None else mask_array("loss_mask", mask, len(tokens))
        self.has_loss_mask = mask is not None
        self._given = None
        if offsets is not None:  # copied, because kernels trust them
            copy = token_array("doc_offsets", offsets).astype(np.int64)
            self._given = check_offsets("doc_offsets", copy, len(tokens))

    @cached_property
    def _table(self) -> Ints:  # type: ignore[override]
        return table_of(self._tokens, self._mask)

    @cached_property
    def _offsets(self) -> Ints | None:
        return super()._offsets if self._given is None else self._given

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return self._tokens[slice(*self._check_range(start, stop))].copy()

    def loss_mask(self, start: int, stop: int) -> Mask:
        if self._mask is None:
            return super().loss_mask(start, stop)
        return self._mask[slice(*self._check_range(start, stop))].copy()


class CorpusView(Corpus):
    """One side of a split. No read of it reaches the other side."""

    def __init__(self, whole: Corpus, start: int, stop: int) -> None:
        self._whole, self._start, self._stop = whole, start, stop
        self.n_tokens = stop - start
        for name in "dtype", "eos_id", "bos_id", "has_loss_mask", "_tokenizer", "_built_in":
            setattr(self, name, getattr(whole, name))
        self.doc_len = whole.doc_len if whole.doc_len != whole.n_tokens else None

    @property
    def _name(self) -> str:
        return f"{self._whole._name}[{self._start}:{self._stop}]"

    @property
    def _origin(self) -> tuple[list[File], Any] | None:
        origin = self._whole._origin
        return origin and (origin[0], (origin[1], self._start, self._stop))

    @cached_property
    def _table(self) -> Ints | None:  # type: ignore[override]
        if (whole := self._whole._table) is None:
            return None
        first = np.searchsorted(whole[:, FIRST], self._start, "right") - 1
        table = whole[first : np.searchsorted(whole[:, FIRST], self._stop) + 1].copy()
        skipped = self._start - table[0, FIRST]
        table[0, TOKENS] += skipped * self.dtype.itemsize
        table[0, MASK] += skipped if table[0, MASK] else 0
        table[:, FIRST] = np.clip(table[:, FIRST] - self._start, 0, self.n_tokens)
        return table

    @cached_property
    def _offsets(self) -> Ints | None:
        if (whole := self._whole._offsets) is None:
            return None
        if len(whole) == 2:
            return np.array([0, self.n_tokens], np.int64)
        # Empty documents at the cut go to the first side.
        first = np.searchsorted(whole, self._start, "right") - 1 if self._start else 0
        return whole[first : np.searchsorted(whole, self._stop, "right")] - self._start

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return self._whole.tokens(*(self._start + at for at in self._check_range(start, stop)))

    def loss_mask(self, start: int, stop: int) -> Mask:
        return self._whole.loss_mask(*(self._start + at for at in self._check_range(start, stop)))

    def _read(self, starts: Ints, counts: Ints) -> tuple[NDArray[Any], Mask | None]:
        return self._whole._read(starts + self._start, counts)

    def _announce(self, starts: Ints, counts: Ints) -> None:
        self._whole._announce(starts + self._start, counts)
