"""The base of the samplers with one example a row. An example is a document, or the two of a preference pair."""

import functools
from typing import Any, Self

import numpy as np

from fastloader.samplers.base import Ints, Span, copy_with
from fastloader.samplers.rows.locators import Locator
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import Examples, Traits
from fastloader_kernels import unpermute
from fastloader_kernels.examples import locate_examples
from fastloader_kernels.pieces import FLAG_BITS


class ExampleSampler(PieceSampler):
    """A subclass defines `_kept`, and passes its settings to `__arrange__`.

    New members have dunder or mangled names, since users' subclasses of `Preferences` may use any other.
    """

    __whole: Self | None = None  # in a shortened copy, the sampler that decides which examples are kept

    @functools.cached_property
    def _kept(self) -> Ints | None:
        """The sorted numbers of the examples that have a row, or None if all do."""
        return None

    def __arrange__(self, *, sides: int, shuffle: bool, keep_end: bool = False) -> None:
        self.__sides, self.__shuffle, self.__keep_end = sides, shuffle, keep_end

    def __traits__(self) -> Traits:
        examples = Examples(self.seed if self.__shuffle else None, self.__slots_by_rank, self.__shortened)
        own = {"sides": self.__sides, "one_document": True, "examples": examples}
        return super().__traits__()._replace(learns_every_pair=True, disjoint=True, **own)  # type: ignore[arg-type]

    def __slots_needed__(self, documents: Ints | slice) -> Ints:
        """How many slots each of these documents needs to be whole."""
        offsets = self._documents.offsets
        stops = offsets[1:][documents]
        slots = stops - offsets[:-1][documents]
        if self.gives_targets:  # if separators start documents, the next one is the last target
            slots -= stops == offsets[-1] if self.contents.separator_starts_document else 1
        return np.asarray(np.maximum(slots, 0, out=slots))

    def __slots_by_rank(self, ranks: Ints) -> Ints:
        kept, sides = (self.__whole or self)._kept, self.__sides
        firsts = sides * (ranks if kept is None else kept[ranks])
        longest = functools.reduce(np.maximum, (self.__slots_needed__(firsts + side) for side in range(sides)))
        return np.asarray(np.minimum(longest, self.seq_len))

    def __shortened(self, seq_len: int, fields: dict[str, Any]) -> Self:
        copy = copy_with(self, "locator", "piece_reader", seq_len=seq_len, fields=fields)
        copy.__whole = self.__whole or self
        return copy

    def _make_locator(self) -> Locator:
        kept = (self.__whole or self)._kept
        return self._kernel_locator(
            locate_examples,
            offsets=self._documents.offsets,
            separator_starts_document=self.contents.separator_starts_document,
            shuffle=self.__shuffle,
            sides=self.__sides,
            lead=not self.gives_targets,
            keep_end=self.__keep_end,
            **({} if kept is None else {"order": kept}),
        )

    def lengths(self, row_numbers: Ints) -> Ints:
        """A preference pair is as long as its longer side."""
        pairs = self._pieces(row_numbers)["length"].reshape(-1, self.__sides).max(1)
        return np.asarray(pairs + (not self.gives_targets))

    def spans(self, row_number: int) -> list[Span]:
        """One span for each document, even if the row has none of its tokens. The chosen side comes first."""
        spans = []
        for start, n_pairs, flags in self._pieces([row_number])[["start", "length", "flags"]].tolist():
            first, last = self._documents.entries(document := flags >> FLAG_BITS, document + 2).tolist()
            edges = (start - first, min(start + n_pairs + 1, last) - first) if n_pairs >= self.gives_targets else (0, 0)
            spans.append(Span(None, document, *edges))
        return spans

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        epoch, kept = self._to_find(document, epoch, source)[2], (self.__whole or self)._kept
        edges = np.array([0, 1]) + int(document) // self.__sides
        ranks = np.arange(*(edges if kept is None else np.searchsorted(kept, edges)))
        places = unpermute(ranks, self.rows_per_epoch, seed=self.seed, epoch=epoch) if self.__shuffle else ranks
        return [epoch * self.rows_per_epoch + place for place in places.tolist()]
