"""A fast, deterministic data loader for training sequence models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from fastloader.audio.latents import LatentWindows
from fastloader.audio.timeline import Timeline
from fastloader.audio.tracks import load_codes
from fastloader.corpus import Corpus, Manifest, concatenate, open_corpus
from fastloader.errors import FastloaderError
from fastloader.io.listing import resolve_shards
from fastloader.loader.schedule import first_row
from fastloader.prepare import prepare, write_corpus
from fastloader.samplers import (
    BlockShuffle,
    Columns,
    Exclude,
    Field,
    Layout,
    Map,
    MarkPattern,
    Mix,
    Packed,
    Padded,
    PerEpoch,
    Preferences,
    RandomWindows,
    Sampler,
    Span,
    Streams,
    Windows,
    Wrapper,
    cap_weights,
)
from fastloader.streaming.atomizer import SpanAtomizer
from fastloader.streaming.buffer import PackBuffer
from fastloader.text.fill_in_middle import FillInMiddle

if TYPE_CHECKING:
    from fastloader.audio.pooling import mean_pool
    from fastloader.loader.annotating import annotate
    from fastloader.loader.loader import Loader
    from fastloader.loader.output.compact_batch import expand
    from fastloader.loader.output.segment_bounds import segment_bounds
    from fastloader.loader.output.to_device import to_device
    from fastloader.streaming.batches import PacketBatches
    from fastloader.streaming.chunks import TextChunks
    from fastloader.streaming.documents import TokenizedDocuments
    from fastloader.streaming.packing import pack_stream
    from fastloader.streaming.pairs import PacketPairs

# These need JAX or Grain, which take seconds to import.
_LAZY = {
    "Loader": "loader.loader",
    "PacketBatches": "streaming.batches",
    "PacketPairs": "streaming.pairs",
    "TextChunks": "streaming.chunks",
    "TokenizedDocuments": "streaming.documents",
    "annotate": "loader.annotating",
    "expand": "loader.output.compact_batch",
    "mean_pool": "audio.pooling",
    "pack_stream": "streaming.packing",
    "segment_bounds": "loader.output.segment_bounds",
    "to_device": "loader.output.to_device",
}

__all__ = [
    "BlockShuffle",
    "Columns",
    "Corpus",
    "Exclude",
    "FastloaderError",
    "Field",
    "FillInMiddle",
    "LatentWindows",
    "Layout",
    "Loader",
    "Manifest",
    "Map",
    "MarkPattern",
    "Mix",
    "PackBuffer",
    "Packed",
    "PacketBatches",
    "PacketPairs",
    "Padded",
    "PerEpoch",
    "Preferences",
    "RandomWindows",
    "Sampler",
    "Span",
    "SpanAtomizer",
    "Streams",
    "TextChunks",
    "Timeline",
    "TokenizedDocuments",
    "Windows",
    "Wrapper",
    "annotate",
    "cap_weights",
    "concatenate",
    "expand",
    "first_row",
    "load_codes",
    "mean_pool",
    "open_corpus",
    "pack_stream",
    "prepare",
    "resolve_shards",
    "segment_bounds",
    "to_device",
    "write_corpus",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastloader' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fastloader.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
