"""From row numbers to arrays."""

from fastloader.samplers.base import Field, Sampler, Span
from fastloader.samplers.blocks import BlockShuffle
from fastloader.samplers.exclude import Exclude
from fastloader.samplers.latents import LatentWindows
from fastloader.samplers.layouts import Layout
from fastloader.samplers.marking import MarkPattern
from fastloader.samplers.mix import Mix
from fastloader.samplers.packed import Packed
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.preferences import Preferences
from fastloader.samplers.streams import Streams
from fastloader.samplers.timeline import Timeline
from fastloader.samplers.windows import RandomWindows, Windows
from fastloader.samplers.wrappers import Map, Wrapper

__all__ = [
    "BlockShuffle",
    "Exclude",
    "Field",
    "LatentWindows",
    "Layout",
    "Map",
    "MarkPattern",
    "Mix",
    "Packed",
    "PerEpoch",
    "Preferences",
    "RandomWindows",
    "Sampler",
    "Span",
    "Streams",
    "Timeline",
    "Windows",
    "Wrapper",
]
