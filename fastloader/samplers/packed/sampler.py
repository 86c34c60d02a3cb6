"""Documents packed into rows by best fit, over the whole corpus or block by block. Any row is built on demand."""

import hashlib
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.arrays import SCAN_TOKENS
from fastloader.corpus import Corpus
from fastloader.errors import INT32_MAX, BadValueError, check_choice, check_flag, check_int, check_optional_int
from fastloader.samplers.base import Ints, Span
from fastloader.samplers.fields import token_fields
from fastloader.samplers.packed.block_packing import BlockPacker
from fastloader.samplers.packed.planning import cuts, make_plan, rows_holding
from fastloader.samplers.rows.blocks import BlockShuffle, check_shuffle
from fastloader.samplers.rows.locators import Locator
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.settings import fixed_packed
from fastloader.samplers.traits import Traits
from fastloader_kernels.packing import OVERFLOWS, Plan, list_marked_pieces, locate_packed
from fastloader_kernels.pieces import make_recipe

POLICIES = (*OVERFLOWS, "error")
_MARKING_THREADS = 4  # the permutations are half of the work of a remainder, so more would gain little
_QUICK_DOCUMENTS = 1 << 26  # reading the offsets of more counts as a scan


@dataclass(frozen=True)
class PackStats:
    """One epoch, in (input, target) pairs: `pairs == kept + truncated + dropped`."""

    pairs: int
    kept: int  # in rows
    trained: int  # of those, with a true `loss_mask`
    truncated: int
    dropped: int  # in dropped documents, and in pieces with nothing to learn
    padding: int  # empty slots
    fill: float  # the fraction of slots that are not empty
    long_documents: int  # longer than a row, so split, truncated or dropped
    empty_documents: int
    one_token_documents: int
    masked_pieces: int  # left out because all their targets are masked


def too_long(document: str, n_tokens: int, seq_len: int, shift: bool = True) -> BadValueError:
    return BadValueError(
        f"{document} has {n_tokens} tokens, but a row of seq_len={seq_len} holds {seq_len + shift}. Raise seq_len, "
        "or pass overflow='split', 'truncate' or 'drop'."
    )


@fixed_packed
class Packed(PieceSampler):
    """Each row holds several documents, and each pair of the corpus appears once an epoch.

    Args:
        overflow: what becomes of a document longer than a row: "split", "truncate", "drop" or "error".
            The default is "split", but "error" for a corpus with a loss mask.
        max_segments: the most pieces in a row. Adds `cu_seqlens`.
        shuffle: True shuffles all rows together, and a `BlockShuffle` packs each block on its own. False gives the rows
            in the plan's order, the same in each epoch.
        shift: False gives `tokens` in place of `inputs` and `targets`, for a trainer that shifts them itself.
            `loss_mask` is then true on the tokens to be predicted. Where a document is split, the token at the cut ends
            one piece and starts the next, so no target is lost.
        align: each segment starts at a multiple of this, which must divide `seq_len`. The gaps are padding, and in
            `cu_seqlens` each counts with the segment before it.
    """

    align = 1

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        overflow: str | None = None,
        max_segments: int | None = None,
        pad_id: int = 0,
        shuffle: bool | BlockShuffle = True,
        shift: bool = True,
        align: int = 1,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        default = "error" if corpus.has_loss_mask else "split"
        self.overflow = check_choice("overflow", default if overflow is None else overflow, POLICIES)
        self.max_segments = check_optional_int("max_segments", max_segments, 1, INT32_MAX)
        self.shift = check_flag("shift", shift)
        if self._max_pairs == 0:
            raise BadValueError("seq_len=1 leaves no slot for a token to predict with shift=False. Raise seq_len.")
        self.fields = token_fields(
            self.seq_len, segments=True, masked=True, max_segments=self.max_segments, shift=self.shift
        )
        self.shuffle = check_shuffle(shuffle)
        self.__align = align = check_int("align", align, 1, INT32_MAX)
        if self.seq_len % align:
            raise BadValueError(
                f"align={align} does not divide seq_len={self.seq_len}. Raise seq_len to "
                f"{self.seq_len + -self.seq_len % align}, or choose an align that divides it."
            )
        if align > 1:  # otherwise a subclass may have its own use for the name
            self.align = align
        self.rows_per_epoch = self._check_plan() if self.blocks is None else self._check_blocks(self.blocks)
        if (numbers := self.contents.preference_numbers) is not None and np.any(numbers[numbers >= 0] % 2):
            logging.getLogger("fastloader").warning(
                "%s holds preference pairs, so Packed will teach the rejected answers too. Use fl.Preferences, or take "
                "the chosen ones with corpus.select(range(0, corpus.n_documents, 2)).",
                self.contents.name,
            )

    @property
    def gives_targets(self) -> bool:
        return self.shift

    def __traits__(self) -> Traits:
        complete = self.overflow in ("split", "error")
        return (
            super().__traits__()._replace(learns_every_pair=True, disjoint=True, complete=complete, align=self.__align)
        )

    @property
    def _max_pairs(self) -> int:
        """The most pairs that one piece can hold."""
        return self.seq_len - (not self.shift)

    def _check_plan(self) -> int:
        plan, name, stats = self._plan, self.contents.name, self.stats
        if self.overflow == "error" and stats.long_documents:
            sizes = self._pairs(plan.offsets, len(plan.offsets) - 1) + 1
            first, n_long = int(np.argmax(sizes > self._max_pairs + 1)), stats.long_documents
            others = f" (the first of {n_long} that are too long)" if n_long > 1 else ""
            raise too_long(f"Document {first} of {name}{others}", sizes[first], self.seq_len, self.shift)
        if plan.n_rows == 0:
            raise BadValueError(
                f"{name} has nothing to pack: {stats.empty_documents + stats.one_token_documents} documents have fewer "
                f"than two tokens, {stats.long_documents} are longer than seq_len={self.seq_len}, and "
                f"{stats.masked_pieces} pieces are wholly masked. Check the documents, the mask and overflow=."
            )
        return plan.n_rows

    def _check_blocks(self, blocks: BlockPacker) -> int:
        if not self.shift:
            raise BadValueError(
                "BlockShuffle gives a block one slot for each of its tokens, but with shift=False the token at each "
                "cut needs a second slot, or it would never be learned. Leave out shuffle=."
            )
        if self.__align > 1:
            raise BadValueError(
                f"BlockShuffle gives a block one slot for each of its tokens, which leaves none for the gaps of "
                f"align={self.__align}. Leave out shuffle= or align=."
            )
        conflicts = {
            f"the loss mask of {self.contents.name}": self.contents.has_loss_mask,
            f"max_segments={self.max_segments}": self.max_segments is not None,
            f"overflow={self.overflow!r}": self.overflow != "split",
        }
        if conflict := next((what for what, found in conflicts.items() if found), None):
            raise BadValueError(
                f"BlockShuffle may cut a document that would fit a row, so Packed cannot use it with {conflict}. "
                "Leave out shuffle=."
            )
        if blocks.n_rows == 0:
            raise BadValueError(f"{self.contents.name} has one token, so nothing to pack. Give it more tokens.")
        return blocks.n_rows

    @cached_property
    def blocks(self) -> BlockPacker | None:
        if not isinstance(self.shuffle, BlockShuffle):
            return None
        return BlockPacker(self.shuffle, self.contents, self.seq_len, self.seed, self.pad_id)

    @cached_property
    def _planned(self) -> tuple[Plan, Ints]:
        overflow = "split" if self.overflow == "error" else self.overflow
        return make_plan(self.contents, self._max_pairs, overflow, self.max_segments, self.shift, self.__align)

    @property
    def _plan(self) -> Plan:
        return self._planned[0]

    def _pairs(self, offsets: Ints, n_documents: int) -> Ints:
        """Counts the pairs in each of the first documents. `offsets` must also cover the next one, if there is one."""
        full, remainders = cuts(offsets, 0, n_documents, self.seq_len, "split", self.contents.separator_starts_document)
        return full * self.seq_len + remainders

    def _count_documents(self) -> list[int]:
        """Returns the counts of `Plan.totals` without making a plan, from one pass over the offsets."""
        documents, totals = self._documents, np.zeros(5, np.int64)
        for first in range(0, documents.count, SCAN_TOKENS):
            n = min(SCAN_TOKENS, documents.count - first)
            offsets = np.append(documents.entries(first, first + n + 1), self.contents.n_tokens)
            pairs, empty = self._pairs(offsets, n), np.diff(offsets[:-1]) == 0
            single = (pairs == 0) & ~empty
            totals += np.array([pairs.sum(), 0, np.sum(pairs > self.seq_len), empty.sum(), single.sum()])
        return list(totals.tolist())

    @cached_property
    def stats(self) -> PackStats:
        """Under `BlockShuffle` this reads all document offsets, the first time that it is asked for."""
        if self.blocks is None:
            (trained, masked_pieces), totals = self._planned[1].tolist(), self._plan.totals.tolist()
            kept, slots = self._plan.kept, self._plan.n_rows * self.seq_len
        else:
            totals, trained, masked_pieces = self._count_documents(), 0, 0
            kept, slots = totals[0], self.blocks.n_rows * self.seq_len
        pairs, excess, n_long, n_empty, n_single = totals
        used = kept if self.shift else kept + int(self._plan.classes[-1])  # each piece's first token has a slot too
        truncated = excess if self.overflow == "truncate" else 0
        return PackStats(
            pairs=pairs,
            kept=kept,
            trained=trained if self.contents.has_loss_mask else kept,
            truncated=truncated,
            dropped=pairs - kept - truncated,
            padding=slots - used,
            fill=used / max(1, slots),
            long_documents=n_long,
            empty_documents=n_empty,
            one_token_documents=n_single,
            masked_pieces=masked_pieces,
        )

    def pairs_in(self, row_numbers: Iterable[Ints]) -> tuple[Ints, Ints]:
        if self.blocks is not None:
            return super().pairs_in(row_numbers)
        settings, marks = self._plan.settings(bool(self.shuffle)), np.zeros(self._plan.classes[-1], bool)
        numbering = self._kernel_locator(locate_packed, **settings, numbers_only=True)

        def mark(numbers: Ints) -> None:
            marks[numbering.locate(np.zeros(len(numbers), np.int64), numbers)["start"]] = True

        with ThreadPoolExecutor(_MARKING_THREADS) as pool:
            list(pool.map(mark, row_numbers))
        starts, stops = np.empty((2, np.count_nonzero(marks)), np.int64)
        list_marked_pieces(make_recipe(settings), marks, starts, stops)
        return starts, stops

    def learned_per_epoch(self) -> int | None:
        documents = self._documents
        if self.blocks is not None and "stats" not in vars(self):
            if self.contents.separator_starts_document:
                return self.contents.n_tokens - 1
            if documents.needs_scan or documents.count > _QUICK_DOCUMENTS:
                return None
        return self.stats.trained

    def _make_locator(self) -> Locator:
        return self.blocks or self._kernel_locator(locate_packed, **self._plan.settings(bool(self.shuffle)))

    @cached_property
    def _lengths_digest(self) -> str:
        return hashlib.sha256(self._plan.classes.tobytes()).hexdigest()[:16]

    def _settings(self) -> dict[str, Any]:
        if self.blocks is not None:
            own = {"shuffle": self.blocks.identity, "pad_id": self.pad_id}
            return {"sampler": "Packed", **own, **self.contents.document_identity(scan=False)}
        return {
            "sampler": "Packed",
            "overflow": self._plan.overflow,
            "max_segments": self.max_segments,
            "pad_id": self.pad_id,
            **self.contents.document_identity(),
            "piece_lengths": self._lengths_digest,
            **({} if self.shift else {"shift": False}),
            **({} if self.shuffle else {"shuffle": False}),
            **({} if self.__align == 1 else {"align": self.__align}),
        }

    def spans(self, row_number: int) -> list[Span]:
        """One span for each segment. If separators start documents, a span stops before the next separator."""
        pieces = self._pieces([row_number])[["start", "length"]].tolist()
        return [self._span(start, start + length + 1) for start, length in pieces if length]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        start, stop, epoch = self._to_find(document, epoch, source)
        if self.blocks is not None:
            return self.blocks.rows_holding(start, stop, epoch)
        return rows_holding(self._plan, int(document), self.seed, epoch, bool(self.shuffle))
