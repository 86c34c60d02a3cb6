"""Rows that continue each other, for truncated backpropagation through time."""

from typing import Any

import numpy as np

from fastloader.corpus import Corpus
from fastloader.errors import BadValueError, check_int
from fastloader.samplers.fields import Field, token_fields
from fastloader.samplers.rows.blocks import BlockShuffle
from fastloader.samplers.rows.locators import Locator
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.settings import fixed_streams
from fastloader.samplers.traits import Traits
from fastloader.samplers.windows import PairStats
from fastloader_kernels import unpermute
from fastloader_kernels.pieces import RESET
from fastloader_kernels.windows import locate_streams


@fixed_streams
class Streams(PieceSampler):
    """Row `i` of a step continues row `i` of the step before.

    The corpus is cut into streams of `stream_len + 1` tokens, the last perhaps shorter. Each epoch takes
    them `lanes` at a time, padded to whole rows. `reset` is true where the model must first clear its state.
    `stats.dropped` counts the pairs that would join one stream to the next.

    Args:
        stream_len: pairs in a stream. By default a stream is one document where the corpus has `doc_len`,
            and otherwise an equal part of the corpus for each lane.
        reset_at_documents: also reset at each document's first token.
    """

    lanes: int

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        lanes: int,
        *,
        stream_len: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        pad_id: int = 0,
        reset_at_documents: bool = False,
    ) -> None:
        super().__init__(corpus, seq_len, seed, pad_id)
        self.lanes, n_tokens = check_int("lanes", lanes), int(corpus.n_tokens)
        if stream_len is None:
            stream_len = max(1, (corpus.doc_len or -(-n_tokens // self.lanes)) - 1)
        self.stream_len = check_int("stream_len", stream_len)
        if n_tokens <= self.stream_len:
            raise BadValueError(
                f"{self.contents.name} holds {n_tokens} tokens, but one stream of stream_len={stream_len} needs "
                f"{stream_len + 1}. Lower stream_len."
            )
        if isinstance(shuffle, BlockShuffle):
            raise BadValueError(
                "Streams already reads long runs of tokens, and takes no BlockShuffle. Pass shuffle=True."
            )
        self.shuffle, self.reset_at_documents = bool(shuffle), bool(reset_at_documents)
        if self.reset_at_documents:
            self.contents.require_documents("reset_at_documents=True")
        self.fields = token_fields(self.seq_len, segments=False, masked=True)
        self.fields["reset"] = Field((self.seq_len,), bool, axes=("sequence",))

        whole, left = divmod(n_tokens, self.stream_len + 1)
        self._n_streams = whole + (left > 1)
        self._stream_rows = -(-self.stream_len // self.seq_len)
        self.rows_per_epoch = -(-self._n_streams // self.lanes) * self.lanes * self._stream_rows
        kept = whole * self.stream_len + max(0, left - 1)
        self.stats = PairStats(kept, n_tokens - 1 - kept, self.rows_per_epoch * self.seq_len - kept)

    def __traits__(self) -> Traits:
        return super().__traits__()._replace(contiguous=True, learns_every_pair=True, disjoint=True)

    def learned_per_epoch(self) -> int | None:
        return None if self.contents.has_loss_mask else self.stats.kept

    def _make_locator(self) -> Locator:
        settings = {name: getattr(self, name) for name in ("shuffle", "lanes", "stream_len")} | {"boundary_flags": -1}
        if self.reset_at_documents:
            settings.update(boundary_flags=RESET, **self._document_settings())
        return self._kernel_locator(locate_streams, choices=self._n_streams, **settings)

    def _settings(self) -> dict[str, Any]:
        documents = self.contents.document_identity() if self.reset_at_documents else {}
        own = ("lanes", "stream_len", "shuffle", "pad_id", "reset_at_documents")
        return {"sampler": "Streams", **{name: getattr(self, name) for name in own}, **documents}

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        first, last, epoch = self._to_find(document, epoch, source)
        size, rows = self.stream_len + 1, []
        streams = np.arange(first // size, min(self._n_streams, (last - 1) // size + 1) if first < last else 0)
        places = unpermute(streams, self._n_streams, seed=self.seed, epoch=epoch) if self.shuffle else streams
        for stream, place in zip(streams.tolist(), places.tolist(), strict=True):
            start = stream * size
            n_rows = -(-min(self.stream_len, self.corpus.n_tokens - 1 - start) // self.seq_len)
            parts = range(
                max(0, first - start - 1) // self.seq_len, min(n_rows, (last - 1 - start) // self.seq_len + 1)
            )
            deal, lane = divmod(place, self.lanes)
            rows += [(deal * self._stream_rows + part) * self.lanes + lane for part in parts]
        return sorted(epoch * self.rows_per_epoch + row for row in rows)
