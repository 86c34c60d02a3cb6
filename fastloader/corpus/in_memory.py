"""The contents of a corpus made from arrays."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.arrays import mask_array, offsets_array, token_array
from fastloader.corpus.contents import Contents
from fastloader.corpus.documents import Documents, Listed
from fastloader.corpus.extents import Extents
from fastloader.corpus.stores import Store
from fastloader.errors import BadValueError


class ArrayContents(Contents):
    name = "the in-memory corpus"

    def __init__(self, tokens: ArrayLike, offsets: ArrayLike | None, mask: ArrayLike | None) -> None:
        self._tokens = token_array("tokens", tokens)
        self.n_tokens, self.dtype, self.has_loss_mask = len(self._tokens), self._tokens.dtype, mask is not None
        if self.n_tokens == 0:
            raise BadValueError("tokens is empty. A corpus needs at least one token.")
        self._mask = None if mask is None else mask_array("loss_mask", mask, self.n_tokens)
        self._offsets = None if offsets is None else offsets_array("doc_offsets", offsets, self.n_tokens)

    @cached_property
    def extents(self) -> Extents:
        return Extents.of([Store.in_memory(self._tokens, self._mask)])

    @cached_property
    def documents(self) -> Documents | None:
        return super().documents if self._offsets is None else Listed(self._offsets)

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return np.array(self._tokens[start:stop])
