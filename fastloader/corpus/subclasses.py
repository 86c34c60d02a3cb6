"""The contents of a user's subclass of `Corpus`. All that its methods return is checked, since kernels trust it."""

import inspect
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask, mask_array, offsets_array, token_array
from fastloader.corpus.contents import Contents
from fastloader.corpus.documents import Documents, Listed
from fastloader.corpus.extents import Extents
from fastloader.corpus.stores import LOSS_MASK, TOKENS, Store, StoredArray
from fastloader.errors import BadTypeError, BadValueError, check_int

SETTINGS = ("n_tokens", "dtype", "has_loss_mask", "eos_id", "bos_id", "doc_len")


def takes_ranges(read: Any) -> bool:
    """Whether a method named `read` is the batched one. Older subclasses may have an unrelated helper of that name."""
    parameters = list(inspect.signature(read).parameters.values()) if callable(read) else []
    return [p.name for p in parameters[:2]] == ["starts", "counts"] or any(
        p.kind is p.VAR_POSITIONAL for p in parameters[:1]
    )


class _SubclassArray(StoredArray):
    """An array that a method of the user's corpus supplies."""

    runs_user_code = True

    def __init__(self, contents: "SubclassContents", dtype: np.dtype[Any]) -> None:
        self._corpus, self._name, self._batched, self.dtype = contents.corpus, contents.name, contents.batched, dtype

    @property
    def kind(self) -> Hashable:
        return self


class _Tokens(_SubclassArray):
    def _checked(self, call: str, result: Any, n_tokens: int) -> NDArray[Any]:
        tokens = token_array(f"The result of {call} of {self._name}", result)
        if len(tokens) != n_tokens:
            raise BadValueError(f"{call} of {self._name} returned {len(tokens)} ids, but must return {n_tokens}.")
        if not np.array_equal(tokens, narrowed := tokens.astype(self.dtype, copy=False)):
            raise BadValueError(
                f"{call} of {self._name} returned the id {tokens[tokens != narrowed][0]}, which does not fit "
                f"{self.dtype}. Give it a wider dtype."
            )
        return narrowed

    @classmethod
    def read(cls, arrays: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> NDArray[Any]:
        (self,) = arrays
        if self._batched:
            total = int(counts.sum())
            return self._checked("read(starts, counts)", self._corpus.read(offsets.copy(), counts.copy()), total)
        ranges = zip(offsets.tolist(), (offsets + counts).tolist(), strict=True)
        return np.concatenate([self._checked(f"tokens({a}, {b})", self._corpus.tokens(a, b), b - a) for a, b in ranges])


class _LossMask(_SubclassArray):
    @classmethod
    def read(cls, arrays: Sequence[Self], which: Ints, offsets: Ints, counts: Ints) -> Mask:
        ranges = zip(offsets.tolist(), (offsets + counts).tolist(), strict=True)
        return np.concatenate([mask_array("loss_mask", arrays[0]._corpus.loss_mask(a, b), b - a) for a, b in ranges])


class SubclassContents(Contents):
    """Reads through a user's corpus. `batched` says that it defines `read`, and `indexed` `document_offsets`."""

    how_to_give_documents = "Give the class document_offsets, doc_len, eos_id or bos_id."

    def __init__(self, corpus: Any, *, batched: bool, indexed: bool) -> None:
        self.corpus, self.batched, self._indexed = corpus, batched, indexed
        self.name, self.settings = f"the {type(corpus).__name__}", [getattr(corpus, name, None) for name in SETTINGS]
        n_tokens, dtype, has_loss_mask, self.eos_id, self.bos_id, self.doc_len = self.settings
        self.n_tokens, self.has_loss_mask = check_int(f"n_tokens of {self.name}", n_tokens), bool(has_loss_mask)
        self.dtype = np.dtype(dtype).newbyteorder("=")
        if self.dtype.kind not in "iu":
            raise BadTypeError(f"dtype of {self.name} must be an integer type, but is {dtype!r}.")

    @cached_property
    def extents(self) -> Extents:
        masks = {LOSS_MASK: _LossMask(self, np.dtype(bool))} if self.has_loss_mask else {}
        return Extents.of([Store(self.n_tokens, {TOKENS: _Tokens(self, self.dtype), **masks})])

    @cached_property
    def documents(self) -> Documents | None:
        if self._indexed and (offsets := self.corpus.document_offsets) is not None and not callable(offsets):
            return Listed(offsets_array(f"document_offsets of {self.name}", offsets, self.n_tokens))
        return super().documents
