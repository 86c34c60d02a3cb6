"""Fixed-length windows of a corpus, drawn at random or laid back to back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.corpus import Corpus
from fastloader.errors import BadValueError
from fastloader.samplers.base import Ints
from fastloader.samplers.fields import token_fields
from fastloader.samplers.rows.blocks import BlockOrder, BlockShuffle, check_shuffle
from fastloader.samplers.rows.locators import Locator
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.settings import fixed_random_windows, fixed_windows
from fastloader.samplers.traits import Traits
from fastloader_kernels import unpermute
from fastloader_kernels.blocks import locate_block_windows
from fastloader_kernels.pieces import CUT
from fastloader_kernels.windows import locate_random_windows, locate_windows


@dataclass(frozen=True)
class PairStats:
    """An epoch's (input, target) pairs: those in rows, those in none, and the slots that hold padding."""

    kept: int
    dropped: int
    padding: int


class _Windows(PieceSampler):
    def __init__(self, corpus: Corpus, seq_len: int, seed: int, pad: bool, pad_id: int, segments: bool) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        self.segments = bool(segments)
        if self.segments:
            self.contents.require_documents("segments=True")
        self.fields = token_fields(self.seq_len, segments=self.segments, masked=pad or self.contents.has_loss_mask)

    def __traits__(self) -> Traits:
        cuts_pairs = self.segments and not self.contents.separator_starts_document
        return super().__traits__()._replace(contiguous=True, full_rows=True, learns_every_pair=not cuts_pairs)

    def _check_holds(self, needed: int, remedy: str) -> None:
        if self.corpus.n_tokens < needed:
            raise BadValueError(
                f"{self.contents.name} holds {self.corpus.n_tokens} tokens, but one window of "
                f"seq_len={self.seq_len} needs {needed}. {remedy}"
            )

    def _segment_settings(self) -> dict[str, Any]:
        """Tells the kernel whether to cut windows at documents, and whether to learn the pair that joins two."""
        if not self.segments:
            return {"boundary_flags": -1}
        flags = 0 if self.contents.separator_starts_document else CUT
        return {"boundary_flags": flags, **self._document_settings()}


@fixed_random_windows
class RandomWindows(_Windows):
    """Windows drawn uniformly, with replacement. An epoch has as many pairs as the corpus, rounded up.

    Args:
        within_documents: draw only from the windows that lie in one document.
        segments: add `segment_ids`, `positions` and `loss_mask`, which follow the documents.
    """

    def __init__(
        self, corpus: Corpus, seq_len: int, *, seed: int = 0, within_documents: bool = False, segments: bool = False
    ) -> None:
        super().__init__(corpus, seq_len, seed, False, 0, segments)
        self._check_holds(self.seq_len + 1, "Lower seq_len, or use Windows with pad=True.")
        self.within_documents = bool(within_documents)
        self.rows_per_epoch = -(-(int(corpus.n_tokens) - 1) // self.seq_len)
        if self.within_documents and self._inside["choices"] == 0:
            length = self._documents.length
            longest = min(length, corpus.n_tokens) if length else corpus.document_lengths.max()
            raise BadValueError(
                f"The longest document of {self.contents.name} has {longest} tokens, but one "
                f"window of seq_len={seq_len} needs {seq_len + 1}. Lower seq_len, or use Packed."
            )

    @cached_property
    def _inside(self) -> dict[str, Any]:
        """Tells the kernel how many windows lie inside documents, and how to find each."""
        documents = self.contents.require_documents("within_documents=True")
        if documents.length:
            (whole, left), each = divmod(self.contents.n_tokens, documents.length), documents.length - self.seq_len
            return {"choices": whole * max(0, each) + max(0, left - self.seq_len), "windows_per_document": each}

        def count_before_each() -> Ints:
            counts = np.diff(documents.offsets, prepend=0)
            counts -= self.seq_len
            return np.cumsum(np.maximum(counts, 0, out=counts), out=counts)

        cumulative = documents.shared("windows", self.seq_len, count_before_each)
        return {"choices": cumulative[-1], "cumulative": cumulative, "offsets": documents.offsets}

    def learned_per_epoch(self) -> int | None:
        has_joins = self.segments and not self.within_documents and not self.contents.separator_starts_document
        return None if self.contents.has_loss_mask or has_joins else self.rows_per_epoch * self.seq_len

    def _make_locator(self) -> Locator:
        settings = {**self._segment_settings(), "choices": self.contents.n_tokens - self.seq_len}
        if self.within_documents:
            settings.update(self._inside)
        return self._kernel_locator(locate_random_windows, **settings)

    def _settings(self) -> dict[str, Any]:
        documents = self.contents.document_identity() if self.segments or self.within_documents else {}
        options = {"within_documents": self.within_documents, "segments": self.segments}
        return {"sampler": "RandomWindows", **options, **documents}


@fixed_windows
class Windows(_Windows):
    """Window `i` starts at token `i * seq_len`, and each appears once an epoch.

    Args:
        shuffle: permute the windows again each epoch: all together, or by a `BlockShuffle`.
        pad: keep the last, partial window, filled with `pad_id`, and add `loss_mask`.
        segments: add `segment_ids`, `positions` and `loss_mask`, which follow the documents.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        shuffle: bool | BlockShuffle = True,
        pad: bool = False,
        pad_id: int = 0,
        segments: bool = False,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad, pad_id, segments)
        self.shuffle, self.pad = check_shuffle(shuffle), bool(pad)
        if self.pad:
            self._check_holds(2, "Give it more tokens.")
        else:
            self._check_holds(self.seq_len + 1, "Lower seq_len or pass pad=True.")
        pairs = int(corpus.n_tokens) - 1
        self.rows_per_epoch = -(-pairs // self.seq_len) if self.pad else pairs // self.seq_len
        slots = self.rows_per_epoch * self.seq_len
        self.stats = PairStats(min(pairs, slots), max(0, pairs - slots), max(0, slots - pairs))

    def __traits__(self) -> Traits:
        return super().__traits__()._replace(full_rows=not self.pad, disjoint=True)

    @cached_property
    def blocks(self) -> BlockOrder | None:
        if not isinstance(self.shuffle, BlockShuffle):
            return None
        return BlockOrder(self.shuffle, self.seq_len, self.rows_per_epoch, self.contents.n_tokens, self.seed)

    def learned_per_epoch(self) -> int | None:
        return None if self.contents.has_loss_mask else self.stats.kept - self._joins

    @cached_property
    def _joins(self) -> int:
        """The number of pairs that join two documents, and so are not learned."""
        if not self.segments or self.contents.separator_starts_document:
            return 0
        if length := self._documents.length:
            return self.stats.kept // length
        offsets = self._documents.offsets
        within = offsets[: np.searchsorted(offsets, self.stats.kept, "right")]
        return int(np.count_nonzero(within[1:] != within[:-1]))

    def _make_locator(self) -> Locator:
        if self.blocks is None:
            return self._kernel_locator(locate_windows, shuffle=self.shuffle, **self._segment_settings())
        return self._kernel_locator(locate_block_windows, **self.blocks.settings, **self._segment_settings())

    def _settings(self) -> dict[str, Any]:
        documents = self.contents.document_identity() if self.segments else {}
        shuffle = self.blocks.identity if self.blocks else self.shuffle
        options = {"shuffle": shuffle, "pad": self.pad, "pad_id": self.pad_id, "segments": self.segments}
        return {"sampler": "Windows", **options, **documents}

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        first, last, epoch = self._to_find(document, epoch, source)
        n = self.rows_per_epoch
        if first == last or first > self.stats.kept:
            return []
        windows = np.arange(max(0, first - 1) // self.seq_len, min(n, (last - 1) // self.seq_len + 1))
        if (blocks := self.blocks) is not None:
            return sorted(blocks.row_number(*divmod(window, blocks.block_rows), epoch) for window in windows.tolist())
        rows = unpermute(windows, n, seed=self.seed, epoch=epoch) if self.shuffle else windows
        return sorted((epoch * n + rows).tolist())
