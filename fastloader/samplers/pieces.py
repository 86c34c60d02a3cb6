"""What the samplers of token rows share: they locate pieces of a corpus, and kernels copy those out."""

import abc
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Corpus
from fastloader.corpus.storage import DiskWatch
from fastloader.errors import INT32_MAX, INT32_MIN, BadTypeError, BadValueError, check_int, check_seed
from fastloader.samplers.base import Arrays, Field, Ints, Sampler, Span, as_row_numbers, check_fill, without_cached
from fastloader_kernels.files import announce_pieces
from fastloader_kernels.order import derive_key
from fastloader_kernels.pieces import locate, make_recipe
from fastloader_kernels.rows import FIRST, fill_rows, packed_fields, table_of

_COMMON = ("seed", "pad_id", "seq_len", "rows_per_epoch")


class PieceSampler(Sampler):
    """A subclass gives a locating kernel and its recipe."""

    rows_per_epoch: int
    _locator: ClassVar[Any]

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, pad_id: int) -> None:
        if not isinstance(corpus, Corpus):
            raise BadTypeError(
                f"corpus must be a Corpus, but is a {type(corpus).__name__}. Make one with fl.open_corpus or "
                "fl.Corpus.from_arrays."
            )
        check_int(f"n_tokens of {corpus._name}", getattr(corpus, "n_tokens", None))
        if np.dtype(getattr(corpus, "dtype", None)).kind not in "iu":
            raise BadTypeError(f"dtype of {corpus._name} must be an integer type.")
        self.corpus = corpus
        self.seq_len = check_int("seq_len", seq_len, 1, INT32_MAX)
        self.seed = check_seed(seed)
        self.pad_id = check_int("pad_id", pad_id, INT32_MIN, INT32_MAX)
        self._built_in = corpus._built_in

    @abc.abstractmethod
    def _recipe(self) -> dict[str, Any]:
        """The settings of the locating kernel, beyond those that every sampler has."""

    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The subclass's part of the identity."""

    def _set_fields(self, *, segments: bool, padded: bool, max_segments: int | None = None) -> None:
        fields = packed_fields(self.seq_len, max_segments)
        if not segments:
            del fields["segment_ids"], fields["positions"]
            if not padded and not self.corpus.has_loss_mask:
                del fields["loss_mask"]
        self.fields = {name: Field(*field) for name, field in fields.items()}

    def _key(self, epoch: int) -> np.uint64:
        return np.uint64(derive_key(np.uint64(self.seed), epoch))

    @cached_property
    def _reader(self) -> "PieceReader":
        return PieceReader([self])

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def _pieces(self, row_numbers: Any) -> NDArray[Any]:
        numbers = as_row_numbers(row_numbers)
        return self._reader.locate(np.zeros(len(numbers), np.int64), numbers)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        self._reader.fill(np.zeros(len(numbers), np.int64), numbers, out)

    def announce(self, row_numbers: Ints) -> None:
        if self._reader.watch.is_cold():
            self._reader.announce(self._pieces(row_numbers))

    def lengths(self, row_numbers: Ints) -> Ints:
        pieces = self._pieces(row_numbers)
        return np.bincount(pieces["row"], pieces["length"], len(row_numbers)).astype(np.int64)

    def identity(self, n_rows: int) -> dict[str, Any]:
        common = {"seq_len": self.seq_len, "seed": self.seed, "corpus": dict(self.corpus._identity)}
        return {**self._settings(), **common}

    @cached_property
    def _edges(self) -> Ints:
        """The documents that `spans` and `find` speak of. A corpus with none known is document 0."""
        offsets = self.corpus._offsets
        return np.array([0, self.corpus.n_tokens]) if offsets is None else offsets

    def spans(self, row_number: int) -> list[Span]:
        pieces = self._pieces([row_number])
        start, n_pairs = int(pieces["start"][0]), int(pieces["length"].sum())
        stop, spans = start + n_pairs + (n_pairs > 0), []
        while start < stop:
            spans.append(span := self._span(start, stop))
            start += span.stop - span.start
        return spans

    def _span(self, start: int, stop: int) -> Span:
        """The part of tokens `[start, stop)` that lies in the first one's document."""
        document = int(np.searchsorted(self._edges, start, "right")) - 1
        first, last = self._edges[document : document + 2].tolist()
        return Span(None, document, start - first, min(stop, last) - first)


class PieceReader:
    """Fills rows of one sampler, or of many with one locating kernel over mapped corpora of one dtype.

    `sources[i]` says which sampler gives row `i`; where it is negative the row is left alone.
    """

    def __init__(self, samplers: Sequence[PieceSampler]) -> None:
        self._corpora = [sampler.corpus for sampler in samplers]
        self._locator = type(samplers[0])._locator
        self._like = np.empty(0, np.dtype(self._corpora[0].dtype).newbyteorder("="))
        self._pieces_per_row = 1.0
        self.watch = DiskWatch()
        # Held here, because recipes point into their arrays, which a sampler's racing threads may compute twice.
        self._settings = [{**{name: getattr(s, name) for name in _COMMON}, **s._recipe()} for s in samplers]
        self._recipes = np.concatenate([make_recipe(settings) for settings in self._settings])
        self._bases = np.cumsum([0] + [corpus.n_tokens for corpus in self._corpora])
        self._recipes["base"] = self._bases[:-1]
        self._table = None
        if tables := [corpus._table for corpus in self._corpora if corpus._table is not None]:
            shards = [table[:-1].copy() for table in tables] + [np.zeros((1, 3), np.int64)]
            for table, base in zip(shards, self._bases, strict=True):
                table[:, FIRST] += base
            self._table = np.concatenate(shards)

    def locate(self, sources: Ints, numbers: Ints) -> NDArray[Any]:
        pieces = locate(self._locator, self._recipes, sources, numbers, int(len(numbers) * self._pieces_per_row))
        if len(pieces) > len(numbers) * self._pieces_per_row:  # only a hint, so threads may race for it
            self._pieces_per_row = 1.5 * len(pieces) / len(numbers)
        return pieces

    def announce(self, pieces: NDArray[Any]) -> None:
        if self._table is None:
            self._corpora[0]._announce(pieces["start"].copy(), pieces["length"] + 1)
        else:
            announce_pieces(self._table, self._like.itemsize, pieces)

    def fill(self, sources: Ints, numbers: Ints, out: Arrays) -> None:
        pieces = staged = self.locate(sources, numbers)
        if len(pieces) == 0:
            return
        table = self._table
        if table is None:  # read the pieces first, and point the kernels at that copy
            counts = pieces["length"] + 1
            tokens, mask = self._corpora[0]._read(pieces["start"].copy(), counts)
            table, staged = table_of(tokens, mask), pieces.copy()
            staged["start"] = np.cumsum(counts) - counts
        if (failed := fill_rows(self._like, table, staged, out)) >= 0:
            raise self._overflow(int(pieces[failed]["start"]), int(pieces[failed]["length"]))

    def _overflow(self, start: int, length: int) -> BadValueError:
        which = int(np.searchsorted(self._bases, start, "right")) - 1
        corpus, start = self._corpora[which], start - int(self._bases[which])
        tokens = np.asarray(corpus.tokens(start, start + length + 1))
        at = int(np.argmax((tokens > INT32_MAX) | (tokens < INT32_MIN)))
        return BadValueError(
            f"Token {start + at} of {corpus._name} is {tokens[at]}, which does not fit int32. "
            f"Check that dtype={tokens.dtype} is right for this data."
        )
