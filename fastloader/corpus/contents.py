"""`Contents`: all that the rest of the package may know of a corpus.

It is kept apart from `Corpus` because users subclass that, and any name added there could clash with theirs.
`contents_of(corpus)` gives it.
"""

import abc
import types
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask, digest_of, sample_ranges
from fastloader.corpus.columns import Column
from fastloader.corpus.documents import Documents, EqualLengths, Separated
from fastloader.corpus.evidence import gather_evidence
from fastloader.corpus.extents import Extents
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import Records
from fastloader.corpus.shard import Shard
from fastloader.corpus.stores import Store
from fastloader.errors import INT32_MAX, INT32_MIN, BadValueError, check_optional_int
from fastloader.io.cache import CacheKey
from fastloader.pickling import cached_read, without_cached
from fastloader.state.fingerprint import Digest


class Contents(abc.ABC):
    """A sequence of tokens: where they are stored, where documents start, and how a saved state recognises them.

    Attributes:
        name: for messages.
        columns: the attached columns. Kept ones are in `records`.
        column_faults: for a column that a view could not carry over, the message that says why.
        selection: a digest of all the choices that made this view, or None if samples of the content identify it.
    """

    name: str
    n_tokens: int
    dtype: np.dtype[Any]
    has_loss_mask: bool
    eos_id: int | None = None
    bos_id: int | None = None
    doc_len: int | None = None
    columns: Mapping[str, Column] = types.MappingProxyType({})
    column_faults: Mapping[str, str] = types.MappingProxyType({})
    in_use = False  # true once a sampler may rely on `n_tokens` and `has_loss_mask`
    how_to_give_documents = (
        "Open it with eos_id= (the token that ends a document), bos_id= (the one that starts it) or doc_len=."
    )

    @cached_property
    @abc.abstractmethod
    def extents(self) -> Extents: ...

    @cached_property
    def selection(self) -> str | None:
        return None

    @cached_property
    def tokenizer(self) -> RecordedTokenizer | None:
        return None

    @cached_property
    def records(self) -> Records:
        return Records(self.name)

    @cached_property
    def preference_numbers(self) -> Ints | None:
        """A number for each document, or None unless some documents were prepared from conversations.

        It is `2i` for the chosen side of a pair, `2i + 1` for its rejected side, and -1 for any other document.
        """
        return None

    @property
    def cache_key(self) -> CacheKey | None:
        """The files and settings that determine the content. None if there are no files, so nothing can be cached."""
        return None

    @property
    def separator_starts_document(self) -> bool:
        return self.bos_id is not None and self.eos_id is None

    @cached_property
    def documents(self) -> Documents | None:
        """Where the documents start, or None if nothing says. Getting this reads no index, and scans nothing."""
        if self.doc_len is not None:
            return EqualLengths(self.n_tokens, self.doc_len)
        if (separator := self.bos_id if self.separator_starts_document else self.eos_id) is None:
            return None
        extents, dtype = self.extents, self.dtype  # not `self`, since a reference cycle would delay unmapping
        return Separated(
            self.name,
            lambda start, stop: extents.read(np.array([start]), np.array([stop - start]), dtype),
            self.n_tokens,
            separator,
            starts_document=self.separator_starts_document,
            cache_key=self.cache_key,
            is_remote=extents.remote_bytes > 0,
        )

    def require_documents(self, purpose: str) -> Documents:
        if self.documents is None:
            raise BadValueError(
                f"{purpose} needs to know where documents start, and {self.name} does not say. "
                + self.how_to_give_documents
            )
        return self.documents

    def read(self, starts: Ints, counts: Ints) -> NDArray[Any]:
        """The tokens of many ranges, end to end. The ranges are not checked."""
        return self.extents.read(starts, counts, self.dtype)

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return self.read(np.array([start]), np.array([stop - start]))

    def loss_mask(self, start: int, stop: int) -> Mask:
        return self.extents.read_mask(np.array([start]), np.array([stop - start]))

    @cached_read
    def identity(self) -> dict[str, Any]:
        """What a state records of the tokens. It is the same wherever and however they are stored."""
        samples = sample_ranges(self.n_tokens)
        identity = {"n_tokens": self.n_tokens, "tokens": digest_of(self.read(*samples))}
        if self.has_loss_mask:
            identity["loss_mask"] = digest_of(self.extents.read_mask(*samples))
        if self.selection is not None:
            identity["selection"] = self.selection
        return identity

    def shards_by_store(self) -> dict[Store, Shard]:
        """The token files behind this corpus, in order, including any that a view leaves out."""
        return {}

    @cached_read
    def evidence(self) -> dict[str, Digest]:
        """What a state records of the shards. Getting this may read a sample of each."""
        return gather_evidence(self.extents, self.shards_by_store(), self.dtype)

    def document_identity(self, *, scan: bool = True) -> dict[str, Any]:
        """What a state records of the documents. Without `scan`, a separator stands in for their count."""
        documents = self.require_documents("This sampler")
        known = documents.identity if scan else documents.identity_without_scan
        return {**known, "leading_separators": self.separator_starts_document}

    def set_document_options(self, eos_id: int | None, bos_id: int | None, doc_len: int | None) -> None:
        limits = np.iinfo(self.dtype)
        bounds = max(limits.min, INT32_MIN), min(limits.max, INT32_MAX)
        self.eos_id = check_optional_int(f"eos_id, for tokens of {self.dtype},", eos_id, *bounds)
        self.bos_id = check_optional_int(f"bos_id, for tokens of {self.dtype},", bos_id, *bounds)
        self.doc_len = check_optional_int("doc_len", doc_len)
        if self.doc_len and self.n_tokens % self.doc_len:
            raise BadValueError(
                f"{self.name} holds {self.n_tokens} tokens, which is not a multiple of doc_len={doc_len}. "
                "Check doc_len and dtype."
            )

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)


def other_vocabularies(named: Mapping[str, Any]) -> str | None:
    """If any two of these corpora or shards record different tokenizers, returns the end of a message that says so."""
    known = [(name, item.tokenizer) for name, item in named.items() if item.tokenizer is not None]
    known.sort(key=lambda pair: pair[1].vocabulary is None)  # a digest is the better evidence to compare others with
    for name, tokenizer in known[1:]:
        if not tokenizer.same_as(known[0][1]):
            return (
                f"{known[0][0]} has the tokenizer {known[0][1]}, but {name} has {tokenizer}, so their ids may stand "
                "for different text. Prepare them with one tokenizer or, if the two are the same, open both with the "
                "same tokenizer=."
            )
    return None


def shared_value(items: Any, name: str) -> Any:
    """Returns an attribute's value if all the items agree on it, and otherwise None."""
    values = {getattr(item, name) for item in items}
    return values.pop() if len(values) == 1 else None
