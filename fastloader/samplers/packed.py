"""Documents packed into rows by best fit over the whole corpus, any row on demand."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.corpus import Corpus
from fastloader.errors import INT32_MAX, BadValueError, check_choice, check_optional_int
from fastloader.samplers.base import Ints, Span, check_find
from fastloader.samplers.pieces import PieceSampler
from fastloader.samplers.planning import cuts, make_plan
from fastloader_kernels.binpack import COUNT, FIRST_RANK, FIRST_ROW, FIRST_RUN, LENGTH
from fastloader_kernels.order import derive_key, unpermute_index
from fastloader_kernels.packing import BLOCK, OVERFLOWS, Plan, locate_packed

POLICIES = (*OVERFLOWS, "error")


@dataclass(frozen=True)
class PackStats:
    """One epoch, in (input, target) pairs: `pairs == kept + truncated + dropped`."""

    pairs: int
    kept: int  # in rows
    trained: int  # of those, with a true `loss_mask`
    truncated: int
    dropped: int  # in dropped documents, and in pieces with nothing to learn
    padding: int
    fill: float  # kept / (kept + padding)
    long_documents: int  # longer than a row, so split, truncated or dropped
    empty_documents: int
    one_token_documents: int
    masked_pieces: int  # left out because all their targets are masked


def too_long(document: str, n_tokens: int, seq_len: int) -> BadValueError:
    return BadValueError(
        f"{document} has {n_tokens} tokens, but a row of seq_len={seq_len} holds {seq_len + 1}. Raise seq_len, "
        "or pass overflow='split', 'truncate' or 'drop'."
    )


class Packed(PieceSampler):
    """Each row holds several documents, and each pair of the corpus appears once an epoch.

    Args:
        overflow: what becomes of a document longer than a row: "split", "truncate", "drop" or "error".
            The default is "split", but "error" for a corpus with a loss mask.
        max_segments: the most pieces in a row. Adds `cu_seqlens`.
    """

    _locator = locate_packed

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        overflow: str | None = None,
        max_segments: int | None = None,
        pad_id: int = 0,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        default = "error" if corpus.has_loss_mask else "split"
        self.overflow = check_choice("overflow", default if overflow is None else overflow, POLICIES)
        self.max_segments = check_optional_int("max_segments", max_segments, 1, INT32_MAX)
        self._set_fields(segments=True, padded=True, max_segments=self.max_segments)

        plan, (trained, masked_pieces) = self._plan, self._planned[1].tolist()
        pairs, excess, n_long, n_empty, n_single = plan.totals.tolist()
        if self.overflow == "error" and n_long:
            full, remainders = cuts(plan.edges, 0, len(plan.edges) - 1, self.seq_len, "split", plan.leading)
            sizes = full * self.seq_len + remainders + 1
            first = int(np.argmax(sizes > self.seq_len + 1))
            others = f" (the first of {n_long} that are too long)" if n_long > 1 else ""
            raise too_long(f"Document {first} of {corpus._name}{others}", sizes[first], self.seq_len)
        if plan.n_rows == 0:
            raise BadValueError(
                f"{corpus._name} has nothing to pack: {n_empty + n_single} documents have fewer than two tokens, "
                f"{n_long} are longer than seq_len={seq_len}, and {masked_pieces} pieces are wholly masked. "
                "Check the documents, the mask and overflow=."
            )
        self.rows_per_epoch, kept = plan.n_rows, plan.kept
        truncated = excess if self.overflow == "truncate" else 0
        self.stats = PackStats(
            pairs=pairs,
            kept=kept,
            trained=trained if corpus.has_loss_mask else kept,
            truncated=truncated,
            dropped=pairs - kept - truncated,
            padding=plan.n_rows * self.seq_len - kept,
            fill=plan.fill,
            long_documents=n_long,
            empty_documents=n_empty,
            one_token_documents=n_single,
            masked_pieces=masked_pieces,
        )

    @cached_property
    def _planned(self) -> tuple[Plan, Ints]:
        overflow = "split" if self.overflow == "error" else self.overflow
        return make_plan(self.corpus, self.seq_len, overflow, self.max_segments)

    @property
    def _plan(self) -> Plan:
        return self._planned[0]

    def _recipe(self) -> dict[str, Any]:
        return self._plan.settings()

    @cached_property
    def _lengths_digest(self) -> str:
        return hashlib.sha256(self._plan.classes.tobytes()).hexdigest()[:16]

    def _settings(self) -> dict[str, Any]:
        return {
            "sampler": "Packed",
            "overflow": self._plan.overflow,
            "max_segments": self.max_segments,
            "pad_id": self.pad_id,
            **self.corpus._document_identity,
            "piece_lengths": self._lengths_digest,
        }

    def spans(self, row_number: int) -> list[Span]:
        """One span a segment. Where separators lead, its last target is the next document's separator."""
        pieces = self._pieces([row_number])[["start", "length"]].tolist()
        return [self._span(start, start + length + 1) for start, length in pieces]

    def _ranks(self, document: int) -> list[tuple[int, range]]:
        """The lengths of a document's pieces, and their ranks among the pieces of that length."""
        plan, block = self._plan, document // BLOCK
        full, remainders = cuts(plan.edges, block * BLOCK, document + 1, self.seq_len, plan.overflow, plan.leading)
        ends = plan.blocks[block] + np.array([full[:-1].sum(), full.sum()])
        ends -= np.searchsorted(plan.holes + np.arange(len(plan.holes)), ends)
        length = int(remainders[-1])
        owners = plan.order[plan.classes[length] : plan.classes[length + 1]]
        mine = np.searchsorted(owners, owners.dtype.type(document), "left")
        listed = bool(mine < len(owners) and owners[mine] == document)
        return [(self.seq_len, range(*ends)), (length, range(mine, mine + listed))]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        document, epoch = check_find(document, len(self._edges) - 1, epoch, source)
        plan, key, rows = self._plan, self._key(epoch), set()
        for length, ranks in self._ranks(document):
            runs = np.flatnonzero(plan.runs[:, LENGTH] == length)
            runs = runs[np.argsort(plan.runs[runs, FIRST_RANK])]
            size, class_key = plan.classes[length + 1] - plan.classes[length], np.uint64(derive_key(key, length))
            for rank in ranks:
                slot = unpermute_index(rank, size, class_key)
                run = runs[np.searchsorted(plan.runs[runs, FIRST_RANK], slot, "right") - 1]
                pattern = np.searchsorted(plan.patterns[:, FIRST_RUN], run, "right") - 1
                row = plan.patterns[pattern, FIRST_ROW] + (slot - plan.runs[run, FIRST_RANK]) // plan.runs[run, COUNT]
                rows.add(epoch * plan.n_rows + unpermute_index(row, plan.n_rows, key))
        return sorted(rows)
