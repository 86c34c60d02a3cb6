"""One document a row, for work that needs a result for each example: rewards, classes, evaluation and generation."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.arrays import digest_of
from fastloader.corpus import Corpus
from fastloader.errors import BadValueError, check_choice, check_flag
from fastloader.samplers.base import Arrays, Ints
from fastloader.samplers.fields import Field, Role, token_fields, with_role
from fastloader.samplers.packed.planning import cached_if_large, count_learned, masks_in_turn
from fastloader.samplers.rows.example_sampler import ExampleSampler
from fastloader.samplers.settings import fixed_examples
from fastloader.samplers.traits import Traits

_POLICIES = ("error", "drop", "truncate", "truncate_start")
_LEARNED, _NOTHING_LEFT = range(2)  # the totals of `_count_learned`


@dataclass(frozen=True)
class PaddedStats:
    """One epoch, in documents: `documents == kept + dropped`."""

    documents: int
    kept: int
    dropped: int  # because they are longer than a row
    truncated: int  # of those kept, cut short
    empty: int  # of those kept, whose row is all padding
    fill: float  # the fraction of slots that are not padding


@fixed_examples
class Padded(ExampleSampler):
    """Each row is one document and padding. Each document appears once an epoch, even if it has nothing to learn.

    Rows have the fields of `Packed`, and `length`: the number of slots that are not padding, or 0 if the document is
    excluded. `positions` start at the first real token.

    Args:
        shuffle: False makes row `i` document `i`, counting only those that are kept.
        shift: False gives `tokens`, exactly `corpus.document(i)`, in place of `inputs` and `targets`.
        side: where the padding goes, "right" or "left".
        overflow: what becomes of a document longer than a row: "error", "drop", "truncate", which keeps its start, or
            "truncate_start", which keeps its end.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        shift: bool = True,
        side: str = "right",
        overflow: str = "error",
        pad_id: int = 0,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        self.shuffle, self.shift = check_flag("shuffle", shuffle), check_flag("shift", shift)
        self.side = check_choice("side", side, ("right", "left"))
        self.overflow = check_choice("overflow", overflow, _POLICIES)
        self.contents.require_documents("Padded")
        self.__arrange__(sides=1, shuffle=self.shuffle, keep_end=overflow == "truncate_start")
        self.fields = token_fields(self.seq_len, segments=True, masked=True, shift=self.shift)
        self.fields["length"] = with_role("length", Field((), np.int32, axes=()), Role.STANDARD | Role.WHOLE_ROW)
        self.stats = self._checked_stats()
        self.rows_per_epoch = self.stats.kept
        self._warn_of_lost_tokens()

    def _warn_of_lost_tokens(self) -> None:
        corpus, warn = self.contents, logging.getLogger("fastloader").warning
        if self.shift and any(shard.prompts for shard in corpus.shards_by_store().values()):
            warn(
                "%s holds prompts, and `inputs` lacks the last token of each. To generate, pass shift=False.",
                corpus.name,
            )
        if self.stats.truncated and corpus.has_loss_mask and (n_lost := self._totals[_NOTHING_LEFT]):
            warn(
                "Of the documents of %s that overflow=%r cuts, %s have no target left to learn. Raise seq_len, or "
                "choose another overflow.",
                corpus.name,
                self.overflow,
                f"{n_lost:,}",
            )

    def _checked_stats(self) -> PaddedStats:
        slots, name, seq_len = self.__slots_needed__(np.s_[:]), self.contents.name, self.seq_len
        n_long = int(np.count_nonzero(long := slots > seq_len))
        if n_long and self.overflow == "error":
            raise BadValueError(
                f"Document {long.argmax()} of {name} needs {slots[long.argmax()]} slots, but seq_len={seq_len}; "
                f"{n_long} of {len(slots)} documents are too long. Raise seq_len to {slots.max()}, or pass "
                "overflow='drop', 'truncate' (which keeps the start) or 'truncate_start' (which keeps the end)."
            )
        dropped = n_long if self.overflow == "drop" else 0
        if (kept := len(slots) - dropped) == 0:
            raise BadValueError(
                f"All {dropped} documents of {name} are longer than seq_len={seq_len}, so overflow='drop' leaves none. "
                f"Raise seq_len to at least {slots.min()}, or pass overflow='truncate'."
            )
        used = int(np.minimum(slots, seq_len, out=slots).sum()) - dropped * seq_len
        empty = len(slots) - int(np.count_nonzero(slots))
        return PaddedStats(len(slots), kept, dropped, n_long - dropped, empty, used / (kept * seq_len))

    @property
    def gives_targets(self) -> bool:
        return self.shift

    def __traits__(self) -> Traits:
        complete = self.overflow == "error" and (self.shift or not self.contents.separator_starts_document)
        return super().__traits__()._replace(complete=complete, pads_left=self.side == "left")

    @cached_property
    def _kept(self) -> Ints | None:
        return np.flatnonzero(self.__slots_needed__(np.s_[:]) <= self.seq_len) if self.stats.dropped else None

    def _count_learned(self) -> Arrays:
        """Counts the targets to learn, and the truncated documents that have none."""
        corpus, offsets, lead = self.contents, self._documents.offsets, int(not self.shift)
        slots = self.__slots_needed__(np.s_[:])
        lengths = np.maximum(np.minimum(slots, self.seq_len) - lead, 0)
        if self.overflow == "drop":
            lengths[slots > self.seq_len] = 0
        totals = np.array([0 if corpus.has_loss_mask else lengths.sum(), 0], np.int64)
        for first, stop, mask in masks_in_turn(corpus, offsets) if corpus.has_loss_mask else ():
            own = first + np.flatnonzero(lengths[first:stop])
            skipped = slots[own] - lead - lengths[own] if self.overflow == "truncate_start" else 0
            learned = count_learned(mask, offsets[own] - offsets[first] + skipped, lengths[own])
            totals += learned.sum(), np.sum((learned == 0) & (slots[own] > self.seq_len))
        return {"totals": totals}

    @cached_property
    def _totals(self) -> Ints:
        settings = self.seq_len, self.overflow, self.shift, self.contents.separator_starts_document
        return cached_if_large("padded-totals", self.contents, settings, self._count_learned)["totals"]  # type: ignore[no-any-return]

    def learned_per_epoch(self) -> int:
        """The first call reads the loss mask, if there is one."""
        return int(self._totals[_LEARNED])

    @cached_property
    def _kept_digest(self) -> str:
        return "all" if self._kept is None else digest_of(self._kept)

    def _settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("shuffle", "shift", "side", "overflow", "pad_id")}
        return {"sampler": "Padded", **own, "kept": self._kept_digest, **self.contents.document_identity()}
