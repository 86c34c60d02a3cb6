"""What the loader learns about the token samplers inside any wrappers and mixtures, without reading a token.

It uses this to read ahead from object stores, and to sort the rows of a step by their blocks.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.corpus import Contents


class Footprint(NamedTuple):
    """What one token sampler asks of storage.

    Attributes:
        remote_bytes: the size of what it may read from object stores.
        group_share: under `BlockShuffle`, the share of the corpus that is in use at once. Otherwise 0.
        rows_valid: for how many rows the sampler is used, if `PerEpoch` replaces it. Otherwise None.
    """

    remote_bytes: int
    group_share: float
    rows_valid: int | None = None


class Ranges(NamedTuple):
    """Ranges of a corpus's tokens, each with the index of the first of the given rows that needs it."""

    rows: Ints
    starts: Ints
    counts: Ints


class Blocks(Protocol):
    """The order of a sampler with `BlockShuffle`."""

    @property
    def reads_blocks_to_locate(self) -> bool:
        """Whether a row's pieces are known only once its whole block has been read."""

    def sort_keys(self, row_numbers: Ints) -> NDArray[np.uint64]:
        """The bit-reversed turn of each row."""

    def ranges(self, row_numbers: Ints) -> tuple[Ranges, Ints]:
        """The rows' blocks, once for each group that they are in, and for each the last row number of that group."""

    def prepare(self, row_numbers: Ints) -> object:
        """Does the slow part of locating these rows. The work is kept for as long as the result is."""


class TokenSampler(Protocol):
    @property
    def contents(self) -> Contents: ...

    @property
    def footprint(self) -> Footprint: ...

    @property
    def blocks(self) -> Blocks | None: ...

    def piece_ranges(self, row_numbers: Ints) -> Ranges:
        """The tokens that these rows hold."""


class Route(NamedTuple):
    """Rows `where` of those that were asked about are rows `numbers` of `sampler`.

    `outer_row(n)` is the number, in the outermost sampler, of the last row that is one of `sampler`'s rows up to `n`.
    """

    sampler: TokenSampler
    where: Ints
    numbers: Ints
    outer_row: Callable[[int], int]

    def within(self, where: Ints, outer_row: Callable[[int], int]) -> "Route":
        """This route as seen from one sampler further out, which passed on its rows `where`."""
        return Route(self.sampler, where[self.where], self.numbers, lambda row: outer_row(self.outer_row(row)))


Filter = Callable[[Footprint], bool]
