"""Fixed-length windows of a corpus, drawn at random or laid back to back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.corpus import Corpus
from fastloader.errors import BadValueError
from fastloader.samplers.base import Ints, check_find
from fastloader.samplers.pieces import PieceSampler
from fastloader_kernels import unpermute
from fastloader_kernels.pieces import CUT
from fastloader_kernels.windows import locate_windows

_FIND_ROWS = 1 << 18


@dataclass(frozen=True)
class PairStats:
    """An epoch's (input, target) pairs: those in rows, those in none, and the slots that hold padding."""

    kept: int
    dropped: int
    padding: int


class _Windows(PieceSampler):
    _locator = locate_windows

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, pad: bool, pad_id: int, segments: bool) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        self.segments = bool(segments)
        if self.segments:
            corpus._edges("segments=True")
        self._set_fields(segments=self.segments, padded=pad)

    def _check_holds(self, needed: int, remedy: str) -> None:
        if self.corpus.n_tokens < needed:
            raise BadValueError(
                f"{self.corpus._name} holds {self.corpus.n_tokens} tokens, but one window of "
                f"seq_len={self.seq_len} needs {needed}. {remedy}"
            )

    def _recipe(self) -> dict[str, Any]:
        if not self.segments:
            return {"n_tokens": self.corpus.n_tokens, "edge_flags": -1}
        return {
            "n_tokens": self.corpus.n_tokens,
            "edge_flags": 0 if self.corpus._leading else CUT,
            "edges": self._edges,
        }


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
        if self.within_documents and self._cumulative[-1] == 0:
            raise BadValueError(
                f"The longest document of {corpus._name} has {corpus.document_lengths.max()} tokens, but one "
                f"window of seq_len={seq_len} needs {seq_len + 1}. Lower seq_len, or use Packed."
            )

    @cached_property
    def _cumulative(self) -> Ints:
        """The number of windows that lie inside the documents before each one."""
        counts = np.diff(self.corpus._edges("within_documents=True"), prepend=0)
        counts -= self.seq_len
        return np.cumsum(np.maximum(counts, 0, out=counts), out=counts)

    def _recipe(self) -> dict[str, Any]:
        if self.within_documents:
            inside = {"choices": self._cumulative[-1], "cumulative": self._cumulative, "edges": self._edges}
            return {**super()._recipe(), **inside}
        return {**super()._recipe(), "choices": self.corpus.n_tokens - self.seq_len}

    def _settings(self) -> dict[str, Any]:
        documents = self.corpus._document_identity if self.segments or self.within_documents else {}
        options = {"within_documents": self.within_documents, "segments": self.segments}
        return {"sampler": "RandomWindows", **options, **documents}

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        """Draws have no inverse, so this replays all of the epoch's."""
        document, epoch = check_find(document, len(self._edges) - 1, epoch, source)
        first, last = self._edges[document : document + 2]
        found: set[int] = set()
        stop = (epoch + 1) * self.rows_per_epoch
        for at in range(epoch * self.rows_per_epoch, stop if first < last else 0, _FIND_ROWS):
            pieces = self._pieces(np.arange(at, min(at + _FIND_ROWS, stop)))
            hits = (pieces["start"] < last) & (pieces["start"] + pieces["length"] >= first)
            found.update((at + pieces["row"][hits]).tolist())
        return sorted(found)


class Windows(_Windows):
    """Window `i` starts at token `i * seq_len`, and each appears once an epoch.

    Args:
        shuffle: permute the windows afresh each epoch.
        pad: keep the last, partial window, filled with `pad_id`, and add `loss_mask`.
        segments: add `segment_ids`, `positions` and `loss_mask`, which follow the documents.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        pad: bool = False,
        pad_id: int = 0,
        segments: bool = False,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad, pad_id, segments)
        self.shuffle, self.pad = bool(shuffle), bool(pad)
        if self.pad:
            self._check_holds(2, "Give it more tokens.")
        else:
            self._check_holds(self.seq_len + 1, "Lower seq_len or pass pad=True.")
        pairs = int(corpus.n_tokens) - 1
        self.rows_per_epoch = -(-pairs // self.seq_len) if self.pad else pairs // self.seq_len
        slots = self.rows_per_epoch * self.seq_len
        self.stats = PairStats(min(pairs, slots), max(0, pairs - slots), max(0, slots - pairs))

    def _recipe(self) -> dict[str, Any]:
        return {**super()._recipe(), "shuffle": self.shuffle}

    def _settings(self) -> dict[str, Any]:
        documents = self.corpus._document_identity if self.segments else {}
        options = {"shuffle": self.shuffle, "pad": self.pad, "pad_id": self.pad_id, "segments": self.segments}
        return {"sampler": "Windows", **options, **documents}

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        document, epoch = check_find(document, len(self._edges) - 1, epoch, source)
        first, last = self._edges[document : document + 2].tolist()
        n = self.rows_per_epoch
        if first == last or first > self.stats.kept:
            return []
        windows = np.arange(max(0, first - 1) // self.seq_len, min(n, (last - 1) // self.seq_len + 1))
        rows = unpermute(windows, n, seed=self.seed, epoch=epoch) if self.shuffle else windows
        return sorted((epoch * n + rows).tolist())
