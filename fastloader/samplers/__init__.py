"""From row numbers to arrays."""

from fastloader.samplers.assignments import fixed_packed, fixed_random_windows, fixed_streams, fixed_windows
from fastloader.samplers.base import Field, Sampler, Span
from fastloader.samplers.blocks import BlockShuffle
from fastloader.samplers.latents import LatentWindows
from fastloader.samplers.marking import MarkPattern
from fastloader.samplers.mix import Mix
from fastloader.samplers.packed import Packed
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.streams import Streams
from fastloader.samplers.timeline import Timeline
from fastloader.samplers.windows import RandomWindows, Windows
from fastloader.samplers.wrappers import Map, Wrapper

fixed_packed(Packed)
fixed_random_windows(RandomWindows)
fixed_streams(Streams)
fixed_windows(Windows)

__all__ = [
    "BlockShuffle",
    "Field",
    "LatentWindows",
    "Map",
    "MarkPattern",
    "Mix",
    "Packed",
    "PerEpoch",
    "RandomWindows",
    "Sampler",
    "Span",
    "Streams",
    "Timeline",
    "Windows",
    "Wrapper",
]
