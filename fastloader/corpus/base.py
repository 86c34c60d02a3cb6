"""`Corpus`: one sequence of tokens, with optional document edges and an optional loss mask."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.corpus.arrays import SCAN_TOKENS, Ints, Mask, mask_array, sample_digest, token_array
from fastloader.corpus.cache import cached
from fastloader.corpus.storage import File
from fastloader.errors import (
    INT32_MAX,
    INT32_MIN,
    BadValueError,
    OutOfRangeError,
    check_int,
    check_optional_int,
)
from fastloader.tokenizers import load_tokenizer


class Corpus:
    """A sequence of token ids.

    To read from elsewhere, subclass it with `n_tokens`, `dtype` and a thread-safe `tokens`. Set `eos_id`,
    `bos_id` or `doc_len` as well to give it documents.
    """

    n_tokens: int
    dtype: Any
    eos_id: int | None = None
    bos_id: int | None = None
    doc_len: int | None = None
    has_loss_mask: bool = False

    _tokenizer: str | None = None
    _table: Ints | None = None  # the kernels' shard table, where all tokens have addresses
    _built_in = False  # reading runs no user code

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        """The ids at positions `[start, stop)`, in `dtype`."""
        raise NotImplementedError(f"{type(self).__name__} must define tokens(start, stop).")

    def loss_mask(self, start: int, stop: int) -> Mask:
        """Whether to learn each token of `[start, stop)`: all true without a stored mask."""
        start, stop = self._check_range(start, stop)
        return np.ones(stop - start, bool)

    @staticmethod
    def from_arrays(
        tokens: ArrayLike,
        doc_offsets: ArrayLike | None = None,
        loss_mask: ArrayLike | None = None,
        *,
        eos_id: int | None = None,
        bos_id: int | None = None,
        doc_len: int | None = None,
    ) -> "Corpus":
        """A corpus over arrays in memory. They are not copied, so leave them unchanged.

        `doc_offsets` has one entry more than there are documents; `loss_mask` has one for each token.
        """
        from fastloader.corpus.views import ArrayCorpus

        corpus = ArrayCorpus(token_array("tokens", tokens), doc_offsets, loss_mask)
        corpus._set_documents(eos_id, bos_id, doc_len)
        return corpus

    @property
    def n_documents(self) -> int | None:
        """None where no document edges are known."""
        return None if self._offsets is None else len(self._offsets) - 1

    @property
    def document_lengths(self) -> Ints:
        return np.diff(self._edges("document_lengths"))

    def document(self, i: int) -> NDArray[Any]:
        """The ids of one document. A negative index counts from the end."""
        edges = self._edges("document()")
        if not -len(edges) < (i := check_int("The document index", i, -(2**62))) < len(edges) - 1:
            raise OutOfRangeError(f"{self._name} has {len(edges) - 1} documents, so there is no document {i}.")
        i %= len(edges) - 1
        return self.tokens(int(edges[i]), int(edges[i + 1]))

    def decode(self, ids: ArrayLike) -> str:
        """The text of some ids, without the negative ones."""
        if self._tokenizer is None:
            raise BadValueError(f"{self._name} does not record its tokenizer. Pass tokenizer= to open_corpus.")
        array = token_array("ids", ids)
        return load_tokenizer(self._tokenizer).decode(array[array >= 0].tolist())

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """Two views, cut at the last document edge within `fraction` of the tokens.

        With one document, or none known, the cut is at the token.
        """
        if not isinstance(fraction, int | float | np.floating | Fraction) or not 0 < fraction < 1:
            raise BadValueError(f"The fraction to split at must lie between 0 and 1, but is {fraction!r}.")
        cut = math.floor(Fraction(str(fraction)) * self.n_tokens)
        if self._offsets is not None and len(self._offsets) > 2:
            cut = int(self._offsets[np.searchsorted(self._offsets, cut, "right") - 1])
        if cut == 0:
            raise BadValueError(
                f"split({fraction}) leaves the first part of {self._name} empty: no document ends within that "
                f"share of its {self.n_tokens} tokens. Raise the fraction."
            )
        from fastloader.corpus.views import CorpusView

        return CorpusView(self, 0, cut), CorpusView(self, cut, int(self.n_tokens))

    def __repr__(self) -> str:
        return f"<Corpus {self._name}: {self.n_tokens:,} tokens of {np.dtype(self.dtype)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_offsets")}

    # The rest serves the samplers.

    @property
    def _name(self) -> str:
        return f"the {type(self).__name__}"

    @property
    def _leading(self) -> bool:
        """Whether a separator starts each document, rather than ending it."""
        return self.bos_id is not None and self.eos_id is None

    @property
    def _origin(self) -> tuple[list[File], Any] | None:
        """The files and settings that decide the content, which key the cache."""
        return None

    @cached_property
    def _offsets(self) -> Ints | None:
        if self.doc_len is not None:
            return np.append(np.arange(0, self.n_tokens, self.doc_len), self.n_tokens)
        if self.eos_id is None and self.bos_id is None:
            return None
        if self._origin is None:
            return self._scan()["offsets"]
        return cached("documents", *self._origin, self._scan)["offsets"]

    def _scan(self) -> dict[str, Ints]:
        separator, shift = (self.bos_id, 0) if self._leading else (self.eos_id, 1)
        found = [np.zeros(1, np.int64)]
        for at in range(0, self.n_tokens, SCAN_TOKENS):
            tokens = np.asarray(self.tokens(at, min(at + SCAN_TOKENS, self.n_tokens)))
            edges = np.flatnonzero(tokens == separator) + at + shift
            found.append(edges[(edges > 0) & (edges < self.n_tokens)])
        return {"offsets": np.concatenate([*found, np.array([self.n_tokens], np.int64)])}

    def _edges(self, purpose: str) -> Ints:
        if self._offsets is None:
            raise BadValueError(
                f"{purpose} needs document edges, and {self._name} has none. Open it with eos_id= (the token "
                "that ends a document), bos_id= (the one that starts it) or doc_len=."
            )
        return self._offsets

    def _set_documents(self, eos_id: int | None, bos_id: int | None, doc_len: int | None) -> None:
        limits = np.iinfo(self.dtype)
        bounds = max(limits.min, INT32_MIN), min(limits.max, INT32_MAX)
        self.eos_id = check_optional_int(f"eos_id, for tokens of {self.dtype},", eos_id, *bounds)
        self.bos_id = check_optional_int(f"bos_id, for tokens of {self.dtype},", bos_id, *bounds)
        self.doc_len = check_optional_int("doc_len", doc_len)
        if self.doc_len and self.n_tokens % self.doc_len:
            raise BadValueError(
                f"{self._name} holds {self.n_tokens} tokens, which is no multiple of doc_len={doc_len}. "
                "Check doc_len and dtype."
            )

    def _check_range(self, start: int, stop: int) -> tuple[int, int]:
        start, stop = check_int("start", start, -(2**62)), check_int("stop", stop, -(2**62))
        if not 0 <= start <= stop <= self.n_tokens:
            raise OutOfRangeError(f"{self._name} holds tokens [0, {self.n_tokens}), not [{start}, {stop}).")
        return start, stop

    def _read(self, starts: Ints, counts: Ints) -> tuple[NDArray[Any], Mask | None]:
        """The tokens and mask of many ranges, end to end."""
        ranges = list(zip(starts.tolist(), (starts + counts).tolist(), strict=True))
        parts = [token_array(f"What {self._name}'s tokens() returns", self.tokens(*span)) for span in ranges]
        for (start, stop), part in zip(ranges, parts, strict=True):
            if len(part) != stop - start or not np.array_equal(part, part.astype(self.dtype, copy=False)):
                raise BadValueError(
                    f"tokens({start}, {stop}) of {self._name} returned {len(part)} ids of {part.dtype}, but must "
                    f"return {stop - start} that fit {np.dtype(self.dtype)}."
                )
        tokens = np.concatenate(parts, dtype=np.dtype(self.dtype).newbyteorder("="), casting="unsafe")
        if not self.has_loss_mask:
            return tokens, None
        return tokens, mask_array("loss_mask", np.concatenate([self.loss_mask(*r) for r in ranges]), len(tokens))

    def _announce(self, starts: Ints, counts: Ints) -> None:
        """Warns of a coming `_read`."""

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """The content, as saved states know it: the same wherever and however it is stored."""
        identity = {"n_tokens": int(self.n_tokens), "tokens": sample_digest(int(self.n_tokens), self.tokens)}
        if self.has_loss_mask:
            identity["loss_mask"] = sample_digest(int(self.n_tokens), self.loss_mask)
        return identity

    @cached_property
    def _document_identity(self) -> dict[str, Any]:
        edges = self._edges("This sampler")
        sampled = sample_digest(len(edges), lambda start, stop: edges[start:stop])
        return {"n_documents": len(edges) - 1, "documents": sampled, "leading_separators": self._leading}
