"""Packs a stream of documents into batches, with the same first-fit rule as `PackBuffer`."""

import base64
import dataclasses
import logging
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask, as_int32, token_array
from fastloader.corpus import tokenized
from fastloader.corpus.spelling import false_flags, unobeyed
from fastloader.corpus.tokenized import IDS
from fastloader.errors import (
    INT32_MAX,
    INT32_MIN,
    BadTypeError,
    FastloaderError,
    check_choice,
    check_int,
    check_optional_int,
)
from fastloader.fixed import fixed
from fastloader.iterators.cursor import Cursor, CursorIterator, check_iterable
from fastloader.iterators.dataset import Dataset
from fastloader.ranges import packed_starts
from fastloader.samplers.base import Arrays
from fastloader.samplers.packed.planning import count_learned, cuts, list_pieces
from fastloader.samplers.packed.sampler import POLICIES, too_long
from fastloader.state.compare import Snapshot, State, damaged
from fastloader_kernels.firstfit import take_rows
from fastloader_kernels.pieces import PIECE
from fastloader_kernels.rows import fill_rows, packed_fields


@dataclasses.dataclass(frozen=True)
class StreamStats:
    """Counts for the documents read so far. `pairs` and the fields after it count (input, target) token pairs.

    Pairs that are not yet `kept`, `truncated` or `dropped` are still in the buffer.
    """

    documents: int = 0
    short_documents: int = 0  # documents with fewer than two tokens
    pairs: int = 0
    kept: int = 0
    truncated: int = 0
    dropped: int = 0
    padding: int = 0


class _Buffer(NamedTuple):
    """The pieces that are not yet packed, oldest first. A piece of length `n` has `n` pairs, so `n + 1` tokens."""

    tokens: NDArray[np.int32]
    mask: Mask | None
    starts: Ints
    lengths: Ints

    def slices(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [array[:0], *(array[start : start + length + 1] for start, length in spans)]

    def compact(self) -> "_Buffer":
        """Returns a copy without the tokens of the pieces that were already packed."""
        mask = None if self.mask is None else np.concatenate(self.slices(self.mask))
        return _Buffer(np.concatenate(self.slices(self.tokens)), mask, packed_starts(self.lengths + 1), self.lengths)


class _Position(NamedTuple):
    samples: Snapshot
    buffer: _Buffer
    ended: bool
    stats: StreamStats


@dataclasses.dataclass(frozen=True)
class _Settings:
    seq_len: int
    batch_size: int
    min_samples: int
    overflow: str
    max_segments: int | None
    pad_id: int


@fixed(*(field.name for field in dataclasses.fields(_Settings)))
class _PackedStream(Dataset):
    def __init__(self, samples: Any, settings: _Settings) -> None:
        super().__init__()
        self._samples, self._options = samples, settings

    def __iter__(self) -> "_PackIterator":
        return _PackIterator(self._samples, self._options)


class _PackIterator(CursorIterator):
    _position: _Position

    def __init__(self, samples: Any, settings: _Settings) -> None:
        self._cursor, self._options = Cursor(samples), settings
        self._warned: set[str] = set()
        self._has_mask: set[bool] = set()  # of the dicts read so far
        empty = np.empty(0, np.int64)
        buffer = _Buffer(np.empty(0, np.int32), None, empty, empty)
        self._position = _Position(self._cursor.snapshot(), buffer, False, StreamStats())
        super().__init__()

    @property
    def stats(self) -> StreamStats:
        return self._position.stats

    def _warn(self, kind: str, number: int, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logging.getLogger("fastloader").warning("In sample %d, and perhaps later ones: %s", number, message)

    def _check_fields(self, sample: Mapping[str, Any], number: int, real: Mask | None, has_mask: bool) -> None:
        if "packed" not in self._warned and (field := tokenized.packing_field(sample, real)):
            self._warn("packed", number, tokenized.packed_warning(field))
        for key in tokenized.unread_in(sample):
            if key not in self._warned:
                self._warn(key, number, f"there are {tokenized.unread_mask(key)}.")
        for key in false_flags(sample):
            self._warn(key, number, f"there are {unobeyed(key)}.")
        self._has_mask.add(has_mask)
        if len(self._has_mask) > 1:
            self._warn("no mask", number, f"there are {tokenized.NO_MASK}.")

    def _tokens_and_mask(self, sample: Any, number: int) -> tuple[NDArray[Any], Mask | None]:
        """Returns the sample's tokens and loss mask. They are copies, because the input may reuse its arrays."""
        name = f"Sample {number}"
        if isinstance(sample, np.ndarray) or not isinstance(sample, Mapping):
            return token_array(name, sample).copy(), None
        if IDS not in (sample := tokenized.spelled(sample)):
            raise BadTypeError(f"{name} must be token ids or a dict with {IDS!r}, but has the keys {list(sample)}.")
        ids = token_array(name, sample[IDS])
        try:
            real, learned = tokenized.real_and_learned(sample, ids)
        except FastloaderError as error:
            raise type(error)(f"In sample {number}, {error}") from None
        self._check_fields(sample, number, real, learned is not None)
        if real is None or real.all():
            return ids.copy(), learned
        if "padding" not in self._warned and tokenized.has_inner_padding(real):
            self._warn(
                "padding",
                number,
                "attention_mask is 0 between real tokens. Those tokens are removed as padding. To keep tokens without "
                "learning them, use loss_mask or labels.",
            )
        return ids[real], None if learned is None else learned[real]

    def _refill(self) -> None:
        """Reads about two batches of documents at a time, to amortize the cost of compacting the buffer."""
        options, (_, old, _, stats) = self._options, self._position
        documents: list[tuple[NDArray[Any], Mask | None]] = []
        n_tokens, ended = 0, True
        for sample in self._cursor:
            documents.append(self._tokens_and_mask(sample, stats.documents + len(documents)))
            n_tokens += len(documents[-1][0]) + 1
            if (
                n_tokens > 2 * options.batch_size * options.seq_len
                and len(old.lengths) + len(documents) >= options.min_samples
            ):
                ended = False
                break

        old, sizes = old.compact(), np.array([len(ids) for ids, _ in documents], np.int64)
        if options.overflow == "error" and (long := sizes > options.seq_len + 1).any():
            raise too_long(f"Sample {stats.documents + long.argmax()}", sizes[long.argmax()], options.seq_len)
        new = as_int32("A sample", np.concatenate([ids for ids, _ in documents] or [old.tokens[:0]]))
        edges = np.cumsum(np.append(len(old.tokens), sizes))
        policy = "split" if options.overflow == "error" else options.overflow
        full, remainders = cuts(edges, 0, len(sizes), options.seq_len, policy, False)
        _, starts, lengths = list_pieces(full, remainders, edges, options.seq_len)
        pairs, mask = int(np.maximum(sizes - 1, 0).sum()), None
        truncated = pairs - int(lengths.sum()) if policy == "truncate" else 0
        if old.mask is not None or any(learned is not None for _, learned in documents):
            masks = [(old.tokens, old.mask), *documents]
            mask = np.concatenate([np.ones(len(ids), bool) if learned is None else learned for ids, learned in masks])
            has_loss = count_learned(mask, starts, lengths) > 0
            starts, lengths = starts[has_loss], lengths[has_loss]

        buffer = _Buffer(
            np.append(old.tokens, new), mask, np.append(old.starts, starts), np.append(old.lengths, lengths)
        )
        stats = dataclasses.replace(
            stats,
            documents=stats.documents + len(sizes),
            short_documents=stats.short_documents + int(np.sum(sizes < 2)),
            pairs=stats.pairs + pairs,
            truncated=stats.truncated + truncated,
            dropped=stats.dropped + pairs - truncated - int(lengths.sum()),
        )
        self._position = _Position(self._cursor.snapshot(), buffer, ended, stats)

    def _advance(self) -> Arrays:
        options = self._options
        size, limit = options.batch_size, options.max_segments or options.seq_len
        while True:
            samples, buffer, ended, stats = self._position
            taken, picks = np.zeros(len(buffer.lengths), bool), np.empty_like(buffer.lengths)
            counts = np.zeros(size, np.int64)
            n_rows = take_rows(buffer.lengths, options.seq_len, limit, options.min_samples, ended, taken, picks, counts)
            if n_rows == size or ended:
                break
            self._refill()
        if n_rows == 0:
            raise StopIteration

        picks = picks[: counts.sum()]
        pieces = np.zeros(len(picks) + size - n_rows, PIECE)  # each padding row gets one empty piece
        pieces["row"], pieces["pad_id"] = np.repeat(np.arange(size), np.maximum(counts, 1)), options.pad_id
        pieces["start"][: len(picks)], pieces["length"][: len(picks)] = buffer.starts[picks], buffer.lengths[picks]
        fields = packed_fields(options.seq_len, options.max_segments)
        batch = {name: np.empty((size, *shape), dtype) for name, (shape, dtype) in fields.items()}
        fill_rows(buffer.tokens, buffer.mask, pieces, batch)

        kept = int(pieces["length"].sum())
        stats = dataclasses.replace(
            stats, kept=stats.kept + kept, padding=stats.padding + size * options.seq_len - kept
        )
        remaining = buffer._replace(starts=buffer.starts[~taken], lengths=buffer.lengths[~taken])
        self._position = _Position(samples, remaining, ended, stats)
        return batch

    def _settings(self) -> State:
        return {"stream": "pack_stream", **dataclasses.asdict(self._options)}

    def _encode(self, position: _Position) -> State:
        buffer = position.buffer.compact()
        mask = np.empty(0, bool) if buffer.mask is None else buffer.mask
        arrays = {"tokens": buffer.tokens, "mask": mask, "lengths": buffer.lengths}
        return {
            "samples": position.samples(),
            "ended": position.ended,
            "stats": dataclasses.asdict(position.stats),
            **{name: base64.b64encode(zlib.compress(array.tobytes(), 1)).decode() for name, array in arrays.items()},
        }

    def _restore(self, encoded: State) -> None:
        try:
            tokens, mask, lengths = (
                np.frombuffer(zlib.decompress(base64.b64decode(encoded[name])), dtype)
                for name, dtype in (("tokens", np.int32), ("mask", bool), ("lengths", np.int64))
            )
        except (ValueError, zlib.error):
            raise damaged("pack_stream") from None
        fits = np.all((lengths > 0) & (lengths <= self._options.seq_len))
        if not fits or np.sum(lengths + 1) != len(tokens) or len(mask) not in (0, len(tokens)):
            raise damaged("pack_stream")
        self._cursor.restore(encoded["samples"])
        buffer = _Buffer(tokens, mask if len(mask) else None, packed_starts(lengths + 1), lengths)
        self._position = _Position(self._cursor.snapshot(), buffer, encoded["ended"], StreamStats(**encoded["stats"]))


def pack_stream(
    samples: Any,
    seq_len: int,
    batch_size: int,
    *,
    min_samples: int = 500,
    overflow: str = "split",
    max_segments: int | None = None,
    pad_id: int = 0,
) -> Any:
    """Returns a Grain dataset of batches with the same fields as `Packed`. The last batch is padded with empty rows.

    Args:
        samples: an iterable or Grain dataset of token arrays, or of dicts with `input_ids` and optionally
            `attention_mask` (0 on padding), `labels` (-100 on what is not learned), and `loss_mask`, `completion_mask`
            or `assistant_masks` (1 on what is learned).
        min_samples: how many pieces of documents to buffer before packing a row. Larger values leave less padding.
    """
    settings = _Settings(
        check_int("seq_len", seq_len, 1, INT32_MAX),
        check_int("batch_size", batch_size),
        check_int("min_samples", min_samples, 0),
        check_choice("overflow", overflow, POLICIES),
        check_optional_int("max_segments", max_segments, 1, INT32_MAX),
        check_int("pad_id", pad_id, INT32_MIN, INT32_MAX),
    )
    return _PackedStream(check_iterable("samples", samples), settings)
