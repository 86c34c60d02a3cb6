"""`BlockShuffle`: an order that reads the corpus in large blocks. docs/reference/order.md defines it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import INT32_MAX, BadTypeError, check_int
from fastloader.samplers.base import Ints
from fastloader_kernels.blocks import BLOCK, GROUP, GROUP_END, SORT_KEY, TURN, place_rows, row_in_epoch
from fastloader_kernels.order import derive_key
from fastloader_kernels.pieces import make_recipe


@dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    """For `shuffle=` of `Windows` and `Packed`: shuffles blocks of consecutive tokens, and then rows within them.

    An object store then gets one request for each block, not one for each piece. The order is less random than the
    default, which can cost held-out loss.

    Args:
        block_tokens: the size of a block. It is rounded down to whole rows, but is at least one row.
        width: how many blocks are in use at once. Consecutive rows take them in turn.
    """

    block_tokens: int = 1 << 20
    width: int = 256

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_tokens", check_int("block_tokens", self.block_tokens, 1, INT32_MAX // 8))
        object.__setattr__(self, "width", check_int("width", self.width, 1, 1 << 20))


def check_shuffle(shuffle: Any) -> bool | BlockShuffle:
    if shuffle is BlockShuffle:
        raise BadTypeError("shuffle got the class BlockShuffle. Pass an instance: shuffle=fl.BlockShuffle().")
    return shuffle if isinstance(shuffle, BlockShuffle) else bool(shuffle)


class Ranges(NamedTuple):
    """Ranges of a corpus's tokens. `rows[i]` is the index of the first given row that needs range `i`."""

    rows: Ints
    starts: Ints
    counts: Ints


class BlockOrder:
    """The order of an epoch of `n_rows` rows, where row `i` in corpus order starts at token `i * seq_len`."""

    def __init__(self, shuffle: BlockShuffle, seq_len: int, n_rows: int, n_tokens: int, seed: int) -> None:
        self.block_rows, self.width = max(1, shuffle.block_tokens // seq_len), shuffle.width
        self.seq_len, self.n_rows, self.block_tokens = seq_len, n_rows, self.block_rows * seq_len
        self._n_pairs, self._seed = min(n_tokens - 1, n_rows * seq_len), np.uint64(seed)
        n_blocks = max(1, -(-n_rows // self.block_rows))
        self.group_size = -(-n_blocks // -(-n_blocks // self.width))  # of the largest
        self.group_fraction = min(1.0, self.group_size * self.block_tokens / n_tokens)
        self.settings = {"block_rows": self.block_rows, "width": self.width}  # for a recipe
        self._recipe = make_recipe({**self.settings, "rows_per_epoch": n_rows, "seq_len": seq_len, "seed": seed})

    @property
    def identity(self) -> dict[str, int]:
        return {"block_tokens": self.block_tokens, "width": self.width}

    @property
    def reads_blocks_to_locate(self) -> bool:
        """Whether a row's pieces are known only once its whole block has been read."""
        return False

    def place(self, row_numbers: Ints, *, with_blocks: bool = True) -> Ints:
        """Returns each row's block, group and turn, as the table that the kernel `place_rows` writes."""
        places = np.empty((6, len(row_numbers)), np.int64)
        place_rows(self._recipe, np.zeros(len(row_numbers), np.int64), row_numbers, with_blocks, places)
        return places

    def row_number(self, block: int, row_in_block: int, epoch: int) -> int:
        """The inverse of `place`."""
        key = np.uint64(derive_key(self._seed, epoch))
        return epoch * self.n_rows + row_in_epoch(block, row_in_block, self.n_rows, self.block_rows, self.width, key)

    def pairs_in(self, blocks: Any) -> Any:
        return np.minimum(self.block_tokens, self._n_pairs - blocks * self.block_tokens)

    def sort_keys(self, row_numbers: Ints) -> NDArray[np.uint64]:
        """Sort keys for the rows of a step that keep each block on one host."""
        return np.asarray(self.place(row_numbers, with_blocks=False)[SORT_KEY].view(np.uint64))

    def ranges(self, row_numbers: Ints) -> tuple[Ranges, Ints]:
        """Returns the rows' blocks, once for each group that uses them, and the last row number of each group."""
        places = self.place(row_numbers, with_blocks=False)
        _, firsts = np.unique((places[GROUP] - places[GROUP].min()) * self.group_size + places[TURN], return_index=True)
        places = self.place(row_numbers[firsts])
        blocks = Ranges(firsts, places[BLOCK] * self.block_tokens, self.pairs_in(places[BLOCK]) + 1)
        return blocks, places[GROUP_END] - 1

    def prepare(self, row_numbers: Ints) -> object:
        """Does the slow part of locating these rows. The work is kept for as long as the result is."""
        return None
