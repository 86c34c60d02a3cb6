"""Samplers turn row numbers into rows. The public ones are listed here; `rows/` holds the machinery that they share."""

from fastloader.samplers.base import Sampler, Span
from fastloader.samplers.columns.sampler import Columns
from fastloader.samplers.exclude import Exclude
from fastloader.samplers.fields import Field
from fastloader.samplers.layouts import Layout
from fastloader.samplers.marking import MarkPattern
from fastloader.samplers.mix.caps import cap_weights
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.packed.sampler import Packed
from fastloader.samplers.padded import Padded
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.preferences import Preferences
from fastloader.samplers.rows.blocks import BlockShuffle
from fastloader.samplers.streams import Streams
from fastloader.samplers.windows import RandomWindows, Windows
from fastloader.samplers.wrappers import Map, Wrapper

__all__ = [
    "BlockShuffle",
    "Columns",
    "Exclude",
    "Field",
    "Layout",
    "Map",
    "MarkPattern",
    "Mix",
    "Packed",
    "Padded",
    "PerEpoch",
    "Preferences",
    "RandomWindows",
    "Sampler",
    "Span",
    "Streams",
    "Windows",
    "Wrapper",
    "cap_weights",
]
