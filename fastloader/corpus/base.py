"""`Corpus`: one sequence of tokens, with optional documents and an optional loss mask."""

import inspect
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.arrays import Ints, Mask, token_array
from fastloader.corpus import description, views
from fastloader.corpus.assignments import assign
from fastloader.corpus.attaching import attach, names_of_columns
from fastloader.corpus.concatenation import Concatenation
from fastloader.corpus.contents import Contents
from fastloader.corpus.in_memory import ArrayContents
from fastloader.corpus.records import LINE, PATH, Origin
from fastloader.corpus.subclasses import SETTINGS, SubclassContents, takes_ranges
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, OutOfRangeError, check_int
from fastloader.io.paths import PathLike
from fastloader.tokenizers import Tokenizer

Member = TypeVar("Member")

_CONTENTS = "_fastloader_contents"  # the key in an instance's dict; no subclass's own attribute will have this name


class _Overridable:
    """A method or computed attribute whose name a subclass may already use, for an attribute or a dataclass field."""

    def __init__(self, member: Any) -> None:
        self._member, self.__doc__ = member, member.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None and self._name in inspect.get_annotations(owner):
            raise AttributeError(self._name)  # or a dataclass would take the member for the field's default
        return self._member.__get__(instance, owner)


class _OverridableWithSetter(_Overridable):
    def __set__(self, instance: Any, value: Any) -> None:
        self._member.__set__(instance, value)


def _overridable(member: Member) -> Member:
    return cast(Member, _Overridable(member))


class Corpus:
    """A sequence of token ids.

    To read from elsewhere, subclass it with `n_tokens`, `dtype` and a thread-safe `read` or `tokens`. To give it
    documents, also set `document_offsets`, `doc_len`, `eos_id` or `bos_id`.
    """

    n_tokens: int
    dtype: Any
    eos_id: int | None = None
    bos_id: int | None = None
    doc_len: int | None = None
    has_loss_mask: bool = False

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        """The ids at positions `[start, stop)`, in `dtype`."""
        contents = _reading_with(self, "read")
        return contents.tokens(*_checked_range(contents, start, stop))

    def read(self, starts: ArrayLike, counts: ArrayLike) -> NDArray[Any]:
        """The ids of many ranges, end to end in one array: `counts[i]` of them from each `starts[i]`.

        A subclass that overrides this gets one call for each batch, with int64 arrays.
        """
        contents = _reading_with(self, "tokens")
        return contents.read(*_checked_ranges(contents, starts, counts))

    def loss_mask(self, start: int, stop: int) -> Mask:
        """Whether to learn each token of `[start, stop)`: all true without a stored mask."""
        start, stop = _checked_range(contents := _contents_of(self), start, stop)
        return (
            np.ones(stop - start, bool) if isinstance(contents, SubclassContents) else contents.loss_mask(start, stop)
        )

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
        contents = ArrayContents(tokens, doc_offsets, loss_mask)
        contents.set_document_options(eos_id, bos_id, doc_len)
        return BuiltInCorpus(contents)

    @property
    def n_documents(self) -> int | None:
        """The number of documents, or None if nothing says where they start."""
        return None if (documents := _contents_of(self).documents) is None else documents.count

    def _get_offsets(self) -> Ints | None:
        """Read-only int64 `[n_documents + 1]`: where each document starts, then `n_tokens`. None without documents.

        A subclass may set or override this, and is then never scanned for separators.
        """
        if "document_offsets" in vars(self):
            return vars(self)["document_offsets"]  # type: ignore[no-any-return]
        if (documents := _contents_of(self).documents) is None:
            return None
        offsets = documents.offsets.view()
        offsets.flags.writeable = False
        return offsets

    def _set_offsets(self, offsets: Any) -> None:
        if isinstance(self, BuiltInCorpus):
            raise BadValueError("Only a subclass of Corpus can set document_offsets. Use Corpus.from_arrays.")
        vars(self)["document_offsets"] = offsets
        vars(self).pop(_CONTENTS, None)

    document_offsets = _OverridableWithSetter(property(_get_offsets, _set_offsets))
    del _get_offsets, _set_offsets

    @property
    def document_lengths(self) -> Ints:
        return np.diff(_contents_of(self).require_documents("document_lengths").offsets)

    def document(self, i: int) -> NDArray[Any]:
        """The ids of one document. A negative index counts from the end."""
        documents = (contents := _contents_of(self)).require_documents("document()")
        i = _checked_document(contents, i, "document()")
        return self.tokens(*documents.entries(i, i + 2).tolist())

    @_overridable
    def origin(self, i: int) -> Origin:
        """The `path` and `line` of the input record that `prepare` made a document from."""
        ids = np.array([_checked_document(contents := _contents_of(self), i, "origin()")])
        return Origin(contents.records.take(PATH, ids)[0] or None, int(contents.records.take(LINE, ids)[0]))

    @_overridable
    def column(self, name: str) -> NDArray[Any]:
        """A kept or attached column with one value for each document. Null is NaN among numbers, else None."""
        if not isinstance(name, str):
            raise BadTypeError(f"column() takes the name of one column, but got {name!r:.80}.")
        documents = (contents := _contents_of(self)).require_documents("column()")
        if name == "_document":
            return np.arange(documents.count)
        if fault := contents.column_faults.get(name):
            raise BadValueError(fault)
        if (column := contents.columns.get(name)) is None:
            if contents.columns and name not in (known := names_of_columns(contents)) and not name.startswith("_"):
                raise BadValueError(f"{contents.name} has no column {name!r}. Its columns are {known}.")
            return contents.records.take(name, np.arange(documents.count))
        if column.kind.per != "document":
            raise BadValueError(f"Column {name!r} has an entry for each token. Read it in rows, with fl.Columns.")
        return column.read(np.array([0]), np.array([documents.count]))

    @_overridable  # type: ignore[prop-decorator]
    @property
    def columns(self) -> list[str]:
        """The names of the kept and the attached columns."""
        return names_of_columns(_contents_of(self))

    @_overridable
    def attach(
        self,
        columns: Mapping[str, Any] | PathLike,
        *,
        per: str | None = None,
        fill: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Corpus":
        """A view with more columns, which `fl.Columns` puts in batches. Arrays are not copied, so leave them unchanged.

        Args:
            columns: `{name: values}`, each an array or the path or URL of a `.npy` file; or a folder that
                `annotate` wrote.
            per: "document" for `[n_documents, ...]` values. For `[n_tokens, ...]` values, "input" or "target" says
                whose entry a slot gets.
            fill: what padding and excluded tokens get. The default is 0.
            storage_options: for URLs, as in `open_corpus`.
        """
        return BuiltInCorpus(attach(_contents_of(self), columns, per, fill, storage_options))

    @_overridable  # type: ignore[prop-decorator]
    @property
    def n_bytes(self) -> int | None:
        """The size of the documents' text in UTF-8, for bits per byte. None if it is not known."""
        return _contents_of(self).records.n_bytes

    @_overridable  # type: ignore[prop-decorator]
    @property
    def vocab_size(self) -> int | None:
        """One more than the largest id of the corpus's tokenizer, or None if it has no tokenizer."""
        recorded = _contents_of(self).tokenizer if isinstance(self, BuiltInCorpus) else None
        return None if recorded is None else recorded.vocab_size or recorded.load().vocab_size

    @_overridable
    def encode(self, text: str) -> NDArray[np.int32]:
        """The ids of a text, with no start or end token. As in `prepare`, a special token's text is ordinary text."""
        if not isinstance(text, str):
            raise BadTypeError(f"encode() takes one string, but got {text!r:.80}. Call it once for each text.")
        return _tokenizer_of(self).encode([re.sub("[\ud800-\udfff]", "\ufffd", text)])[0].astype(np.int32)

    def decode(self, ids: ArrayLike) -> str:
        """Decodes ids to text with the corpus's tokenizer. Negative ids, such as ignored labels, are left out."""
        tokenizer, array = _tokenizer_of(self), token_array("ids", ids)
        return tokenizer.decode(array[array >= 0].tolist())

    def split(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """Two views, cut at the last document boundary within `fraction` of the tokens.

        With one document, or none known, the cut is at the token. It never separates a preference pair.
        """
        first, second = views.split(_contents_of(self), fraction)
        return BuiltInCorpus(first), BuiltInCorpus(second)

    def select(self, documents: ArrayLike | range) -> "Corpus":
        """A view of some documents, numbered from 0 in the order given.

        `documents` is a sequence of ids, which may repeat, a range, or a bool for each document.
        """
        view = views.select(_contents_of(self), documents)
        return view.corpus if isinstance(view, SubclassContents) else BuiltInCorpus(view)

    @_overridable
    def describe(self) -> dict[str, Any]:
        """What `fastloader inspect` shows, as a dict that prints in the same way. It reads all document offsets."""
        return description.describe(_contents_of(self))

    def __repr__(self) -> str:
        if isinstance(self, BuiltInCorpus):
            return description.summary(_contents_of(self))
        return f"<Corpus the {type(self).__name__}: {self.n_tokens:,} tokens of {np.dtype(self.dtype)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k != _CONTENTS or isinstance(self, BuiltInCorpus)}


def _forwarded(name: str) -> Any:
    def set_value(corpus: "BuiltInCorpus", value: Any) -> None:
        if getattr(contents := _contents_of(corpus), name) != value:
            vars(corpus)[_CONTENTS] = assign(contents, name, value)

    return property(lambda corpus: getattr(_contents_of(corpus), name), set_value)


class BuiltInCorpus(Corpus):
    """The class of every corpus that this package makes. Its attributes are those of its `Contents`."""

    n_tokens, dtype, has_loss_mask, eos_id, bos_id, doc_len = map(_forwarded, SETTINGS)

    def __init__(self, contents: Contents) -> None:
        vars(self)[_CONTENTS] = contents


def _tokenizer_of(corpus: Corpus) -> Tokenizer:
    if (contents := _contents_of(corpus)).tokenizer is None:
        raise BadValueError(f"{contents.name} does not record its tokenizer. Pass tokenizer= to open_corpus.")
    return contents.tokenizer.load()


def _distance(corpus: Corpus, name: str) -> int | None:
    """How many classes up from the instance a subclass defines `name`, or None if it does not."""
    owners = [corpus, *type(corpus).__mro__]
    nearest = next(i for i, owner in enumerate(owners) if name in vars(owner))
    return None if owners[nearest] is Corpus else nearest


def _reading_with(corpus: Corpus, method: str) -> Contents:
    """Returns contents that read through `method`. In a subclass, `tokens` and `read` default to calling each other."""
    if isinstance(corpus, BuiltInCorpus):
        return _contents_of(corpus)
    if _distance(corpus, method) is None:
        raise NotImplementedError(f"{type(corpus).__name__} must define read(starts, counts) or tokens(start, stop).")
    return SubclassContents(corpus, batched=method == "read", indexed=False)


def _warn_of_unused_mask(corpus: Corpus, contents: Contents) -> None:
    log, has_method = logging.getLogger("fastloader"), _distance(corpus, "loss_mask") is not None
    if contents.has_loss_mask and not has_method:
        log.warning(
            "%s has has_loss_mask=True but no loss_mask(start, stop), so every token is learned. Define that method, "
            "returning all true if that is what you mean.",
            type(corpus).__name__,
        )
    elif has_method and _distance(corpus, "has_loss_mask") is None:
        log.warning(
            "%s defines loss_mask but not has_loss_mask, so every token is learned. Set has_loss_mask to True to use "
            "the mask, or to False to ignore it.",
            type(corpus).__name__,
        )


def contents_of(corpus: Corpus) -> Contents:
    """Returns the `Contents` through which the package uses a corpus. The corpus's size and mask are then fixed."""
    contents = _contents_of(corpus)
    contents.in_use = True
    return contents


def _contents_of(corpus: Corpus) -> Contents:
    if not isinstance(corpus, Corpus):
        raise BadTypeError(
            f"corpus must be a Corpus, but is a {type(corpus).__name__}. Make one with fl.open_corpus or "
            "fl.Corpus.from_arrays."
        )
    contents: Contents | None = vars(corpus).get(_CONTENTS)
    if contents is None or (
        isinstance(contents, SubclassContents) and contents.settings != [getattr(corpus, n, None) for n in SETTINGS]
    ):
        # The method that is defined nearer to the instance is used, so a subclass's subclass can override either.
        read, tokens = _distance(corpus, "read"), _distance(corpus, "tokens")
        batched = read is not None and (tokens is None or (read <= tokens and takes_ranges(corpus.read)))
        contents = SubclassContents(corpus, batched=batched, indexed=_distance(corpus, "document_offsets") is not None)
        vars(corpus)[_CONTENTS] = contents
        _warn_of_unused_mask(corpus, contents)
    return contents


def concatenate(corpora: Iterable[Corpus]) -> Corpus:
    """A view of several corpora end to end, in the order given. Their dtypes may differ, but not their tokenizers.

    It has documents if all of them do. If some have a loss mask, all tokens of the others are learned.
    """
    if isinstance(corpora, str | Mapping) or not isinstance(corpora, Iterable):
        raise BadTypeError(f"concatenate takes a list of corpora, not {type(corpora).__name__}.")
    given = list(corpora)
    if not (parts := [_contents_of(corpus) for corpus in given]):
        raise BadValueError("concatenate got no corpus. Give at least one.")
    return BuiltInCorpus(Concatenation(parts)) if len(parts) > 1 else given[0]


def _checked_document(contents: Contents, i: int, purpose: str) -> int:
    n = contents.require_documents(purpose).count
    if not -n <= (i := check_int("The document index", i, -MAX_COUNT)) < n:
        raise OutOfRangeError(f"{contents.name} has {n} documents, so there is no document {i}.")
    return i % n


def _checked_range(contents: Contents, start: int, stop: int) -> tuple[int, int]:
    start, stop = check_int("start", start, -MAX_COUNT), check_int("stop", stop, -MAX_COUNT)
    if not 0 <= start <= stop <= contents.n_tokens:
        raise OutOfRangeError(f"{contents.name} holds tokens [0, {contents.n_tokens}), not [{start}, {stop}).")
    return start, stop


def _checked_ranges(contents: Contents, starts: ArrayLike, counts: ArrayLike) -> tuple[Ints, Ints]:
    first, n = token_array("starts", starts).astype(np.int64), token_array("counts", counts).astype(np.int64)
    if len(first) != len(n):
        raise BadValueError(f"starts has {len(first)} entries, but counts has {len(n)}. Give one count for each start.")
    if (outside := (first < 0) | (n < 0) | (n > contents.n_tokens - first)).any():
        i = int(outside.argmax())
        raise OutOfRangeError(
            f"{contents.name} holds tokens [0, {contents.n_tokens}), but range {i} is {n[i]} tokens from {first[i]}."
        )
    return first, n
