"""Preference pairs, one to a row. The two sides of a pair are always kept or left out together."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.arrays import digest_of
from fastloader.corpus import Contents, Corpus
from fastloader.corpus.views import are_pairs
from fastloader.errors import BadValueError, check_choice, check_flag
from fastloader.samplers.base import Arrays, Ints
from fastloader.samplers.fields import Field
from fastloader.samplers.packed.planning import cached_if_large, cuts, masks_in_turn
from fastloader.samplers.rows.example_sampler import ExampleSampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.settings import fixed_examples
from fastloader.samplers.traits import Traits

_POLICIES = ("error", "drop", "truncate")
_DTYPES = {"inputs": np.int32, "targets": np.int32, "loss_mask": np.bool_}


@dataclass(frozen=True)
class PreferenceStats:
    """One epoch, in preference pairs: `preferences == kept + dropped + masked`."""

    preferences: int
    kept: int
    dropped: int  # because a side is longer than a row
    masked: int  # left out because a side has nothing to learn within a row
    truncated: int  # of those kept, with a side that is cut short
    fill: float = field(default=0.0, compare=False)  # the fraction of slots, on both sides, that are not padding


def _check_pairs(corpus: Contents) -> None:
    count = corpus.require_documents("Preferences").count
    remedy = "To select pairs p, pass np.stack([2 * p, 2 * p + 1], 1).ravel(), or np.repeat(flags, 2)."
    if count % 2:
        raise BadValueError(
            f"{corpus.name} has {count} documents, but Preferences needs an even number: document 2i is chosen, and "
            f"2i + 1 rejected. Prepare it with preferences=True. {remedy}"
        )
    if (numbers := corpus.preference_numbers) is not None:
        chosen, rejected = numbers[::2], numbers[1::2]
        if (broken := ~are_pairs(chosen, rejected)).any():
            first = 2 * int(broken.argmax())
            raise BadValueError(
                f"Documents {first} and {first + 1} of {corpus.name} are not the chosen and the rejected side of one "
                f"preference pair, in that order. Prepare them with preferences=True, and keep the two together. "
                f"{remedy}"
            )


def _scan_sides(corpus: Contents, seq_len: int) -> Arrays:
    """Counts each document's `pairs`, and how many of the first `seq_len` of them are `learned`.

    `first` is the index of the first learned target, and `gaps` counts the masked ones between that and the last.
    """
    offsets = corpus.require_documents("Preferences").offsets
    full, remainders = cuts(offsets, 0, len(offsets) - 1, seq_len, "split", corpus.separator_starts_document)
    pairs = full * seq_len + remainders
    learned, firsts, gaps = np.minimum(pairs, seq_len), np.zeros_like(pairs), np.zeros_like(pairs)
    for first, stop, mask in masks_in_turn(corpus, offsets) if corpus.has_loss_mask else ():
        own, places = slice(first, stop), np.append(np.flatnonzero(mask), len(mask) + 1)
        starts = offsets[own] - offsets[first] + 1
        low, high = np.searchsorted(places, [starts, starts + learned[own]])
        learned[own], firsts[own] = high - low, places[low] - starts
        gaps[own] = places[high - 1] + 1 - places[low] - learned[own]
    return {"pairs": pairs, "learned": learned, "first": firsts, "gaps": gaps}


@fixed_examples
class Preferences(ExampleSampler):
    """Each row is a preference pair: documents `2i`, the chosen side, and `2i + 1`. Each appears once an epoch.

    `inputs`, `targets` and `loss_mask` are `[2, seq_len]`, chosen first, and padded at the end. A pair is left out, and
    counted in `stats`, if either side has nothing to learn.

    Args:
        shuffle: False gives the pairs that are kept in corpus order.
        overflow: what becomes of a pair with a side longer than a row: "error", "drop" (both sides) or "truncate".
    """

    fill = PieceSampler.fill  # saved states name the classes that define `fill`, and have always named this one
    shuffle = True

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        overflow: str = "error",
        pad_id: int = 0,
        shuffle: bool = True,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        self.overflow, name = check_choice("overflow", overflow, _POLICIES), self.contents.name
        self.__arrange__(sides=2, shuffle=check_flag("shuffle", shuffle))
        if not shuffle:  # otherwise a subclass may have its own use for the name
            self.shuffle = False
        _check_pairs(self.contents)
        self.fields = {key: Field((2, self.seq_len), dtype, axes=(None, "sequence")) for key, dtype in _DTYPES.items()}
        sizes = self._sides["pairs"] + 1
        long = np.asarray((sizes > self.seq_len + 1).any(1))
        if self.overflow == "error" and long.any():
            first = int(np.argmax(sizes > self.seq_len + 1))
            raise BadValueError(
                f"Document {first} of {name} has {sizes.flat[first]} tokens, but a row of seq_len={self.seq_len} holds "
                f"{self.seq_len + 1}; {long.sum()} of {len(long)} preference pairs are too long. Raise seq_len to "
                f"{sizes.max() - 1}, or pass overflow='drop' or 'truncate'."
            )
        kept, dropped = len(self._kept), int(long.sum()) if self.overflow == "drop" else 0
        masked, truncated = len(long) - kept - dropped, int(long[self._kept].sum())
        fill = int(np.minimum(sizes[self._kept] - 1, self.seq_len).sum()) / max(1, 2 * kept * self.seq_len)
        self.stats = PreferenceStats(len(long), kept, dropped, masked, truncated, fill)
        if kept == 0:
            raise BadValueError(
                f"{name} has no preference pair to learn from: {dropped} are longer than seq_len={self.seq_len}, and "
                f"{self.stats.masked} have a side with nothing to learn within it. Raise seq_len, or check the mask."
            )
        self.rows_per_epoch = kept

    @cached_property
    def _sides(self) -> Arrays:
        """The arrays of `_scan_sides`, each shaped `[preference pairs, 2]`."""
        corpus, seq_len = self.contents, self.seq_len
        found = cached_if_large("preferences", corpus, seq_len, lambda: _scan_sides(corpus, seq_len))
        return {name: array.reshape(-1, 2) for name, array in found.items()}

    @cached_property
    def _kept(self) -> Ints:
        fits = (self._sides["pairs"] <= self.seq_len) | (self.overflow != "drop")
        return np.flatnonzero((fits & (self._sides["learned"] > 0)).all(1))

    def __traits__(self) -> Traits:
        return super().__traits__()._replace(irregular_pairs=self.irregular_pairs)

    def irregular_pairs(self) -> Ints:
        """The kept pairs whose prompts differ in length, or that have a masked token within an answer."""
        first, gaps = self._sides["first"][self._kept], self._sides["gaps"][self._kept]
        return np.asarray(self._kept[(first[:, 0] != first[:, 1]) | gaps.any(1)])

    def learned_per_epoch(self) -> int:
        return self._learned

    @cached_property
    def _learned(self) -> int:
        return int(self._sides["learned"][self._kept].sum())

    @cached_property
    def _kept_digest(self) -> str:
        return digest_of(self._kept)

    def _settings(self) -> dict[str, Any]:
        own = {"truncate": self.overflow == "truncate", "pad_id": self.pad_id, "kept": self._kept_digest}
        unshuffled = {"shuffle": False} if (examples := self.__traits__().examples) and examples.seed is None else {}
        return {"sampler": "Preferences", **own, **self.contents.document_identity(), **unshuffled}
