"""Computes the row order of `BlockShuffle`, and packs single blocks. docs/reference/order.md defines both.

A *block* is `block_rows` rows' worth of consecutive tokens. Each epoch permutes the blocks and cuts the list into
*groups*. Successive rows cycle through the blocks of a group, so a block's index in its group is called its *turn*.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, Table, TableOut, Word, array, helper, kernel
from fastloader_kernels._machine import array_at, leading_zeros, reverse_bits
from fastloader_kernels.order import derive_key, permute_each, unpermute_index
from fastloader_kernels.pieces import PiecesOut, Recipes, emit

# The outputs of `place_rows`. Group numbers keep rising across epochs, and `GROUP_END` is the first row number after
# the group. `SORT_KEY`, the turn with its 64 bits reversed, sorts a batch so that each block stays on one host.
GROUP, GROUP_END, TURN, SORT_KEY, BLOCK, ROW_IN_BLOCK = range(6)

PlanOut = Annotated[NDArray[np.int32], array(np.int32, writable=True)]


@helper
def _filled(size: int, value: int) -> Any:
    values = np.empty(size, np.int64)
    for i in range(size):
        values[i] = value
    return values


@helper
def _group_of(position: int, n_blocks: int, n_groups: int) -> tuple[int, int, int]:
    """Returns the number, first position and size of the group at `position` in an epoch's list of blocks."""
    size, n_larger = n_blocks // n_groups, n_blocks % n_groups
    if position < n_larger * (size + 1):
        group = position // (size + 1)
        return group, group * (size + 1), size + 1
    group = (position - n_larger) // size
    return group, group * size + n_larger, size


@helper
def _take_turns(index: int, n_rows: int, block_rows: int, width: int, short: int) -> tuple[int, int, int, int, int]:
    """Finds the block that supplies row `index` of an epoch.

    Returns the row's group, the index of the first row after that group, the block's turn, its position in the epoch's
    list, and how many rows it has already supplied. The corpus's last block, which may be short, is at position
    `short`.
    """
    n_blocks = (n_rows - 1) // block_rows + 1
    n_groups, lacking = (n_blocks - 1) // width + 1, n_blocks * block_rows - n_rows
    _, first, size = _group_of(short, n_blocks, n_groups)
    shift = lacking if index >= (first + size) * block_rows - lacking else 0
    group, first, size = _group_of((index + shift) // block_rows, n_blocks, n_groups)
    within, end = index + shift - first * block_rows, (first + size) * block_rows - shift
    visit, turn = within // size, within % size
    if first <= short < first + size:
        end -= lacking
        if visit >= block_rows - lacking:  # the short block has no rows left, so the cycle skips it
            within -= (block_rows - lacking) * size
            visit, turn = block_rows - lacking + within // (size - 1), within % (size - 1)
            turn += first + turn >= short
    return group, end, turn, first + turn, visit


@kernel
def place_rows(recipes: Recipes, sources: Ints, rows: Ints, with_blocks: bool, out: TableOut) -> None:
    """Finds each row's group and block, and writes them to `out`, `[6, len(rows)]`.

    `BLOCK` and `ROW_IN_BLOCK` are the slowest to compute, and are valid only if `with_blocks` is set.
    """
    sizes, keys, row_keys = _filled(len(rows), 1), np.empty(len(rows), np.uint64), np.empty(len(rows), np.uint64)
    epochs, shorts = _filled(len(recipes), -1), np.empty(len(recipes), np.int64)  # cached for each source
    for i in range(len(rows)):
        source = sources[i]
        recipe = recipes[source]
        n_rows, block_rows, width = recipe["rows_per_epoch"], recipe["block_rows"], recipe["width"]
        epoch, n_blocks = rows[i] // n_rows, (n_rows - 1) // block_rows + 1
        key = derive_key(recipe["seed"], epoch)
        sizes[i], keys[i], row_keys[i] = n_blocks, derive_key(key, 0), derive_key(key, 1)
        if epochs[source] != epoch:
            epochs[source], shorts[source] = epoch, unpermute_index(n_blocks - 1, n_blocks, keys[i])
        group, end, turn, position, visit = _take_turns(
            rows[i] - epoch * n_rows, n_rows, block_rows, width, shorts[source]
        )
        out[GROUP, i], out[GROUP_END, i] = epoch * ((n_blocks - 1) // width + 1) + group, epoch * n_rows + end
        out[TURN, i], out[SORT_KEY, i], out[BLOCK, i], out[ROW_IN_BLOCK, i] = turn, reverse_bits(turn), position, visit
    if with_blocks:
        permute_each(out[BLOCK], sizes, keys)
        for i in range(len(rows)):
            recipe = recipes[sources[i]]
            sizes[i] = min(recipe["block_rows"], recipe["rows_per_epoch"] - out[BLOCK, i] * recipe["block_rows"])
            keys[i] = derive_key(row_keys[i], out[BLOCK, i])
        permute_each(out[ROW_IN_BLOCK], sizes, keys)


@kernel
def row_in_epoch(block: int, row_in_block: int, n_rows: int, block_rows: int, width: int, key: Word) -> int:
    """Inverts `place_rows`: returns the index of a block's row within the epoch whose key is `key`."""
    n_blocks = (n_rows - 1) // block_rows + 1
    list_key, lacking = derive_key(key, 0), n_blocks * block_rows - n_rows
    position, short = unpermute_index(block, n_blocks, list_key), unpermute_index(n_blocks - 1, n_blocks, list_key)
    _, first, size = _group_of(position, n_blocks, (n_blocks - 1) // width + 1)
    own_rows = block_rows - lacking if block == n_blocks - 1 else block_rows
    visit = unpermute_index(row_in_block, own_rows, derive_key(derive_key(key, 1), block))
    index = first * block_rows + visit * size + position - first
    if short < first:
        return index - lacking
    if short < first + size and visit >= block_rows - lacking:  # subtract the turns that the short block missed
        return index - (visit - block_rows + lacking) - (short < position)
    return index


@kernel
def locate_block_windows(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Locates back-to-back windows in `BlockShuffle` order. Returns the number of pieces."""
    places, n = np.empty((6, len(rows)), np.int64), 0
    place_rows(recipes, sources, rows, True, places)
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        start = (places[BLOCK, i] * recipe["block_rows"] + places[ROW_IN_BLOCK, i]) * recipe["seq_len"]
        n = emit(pieces, n, recipe, i, start, min(recipe["seq_len"], recipe["n_tokens"] - 1 - start), 0)
    return n


@helper
def _least_room(occupied: Any, length: int) -> int:
    """Returns the index of the lowest set bit at or above `length`, or -1."""
    word = length >> 6
    bits = occupied[word] & (-1 << (length & 63))
    while bits == 0:
        word += 1
        if word == len(occupied):
            return -1
        bits = occupied[word]
    return (word << 6) + 63 - leading_zeros(bits & -bits)  # type: ignore[no-any-return]


@kernel
def pack_block(ends: Ints, n_pairs: int, gap: int, seq_len: int, n_rows: int, plan: PlanOut) -> int:
    """Packs the pairs of one block into `n_rows` rows by best fit. Returns how much of `plan` it used.

    The block's inputs are its first `n_pairs` tokens, and documents end at the sorted positions `ends`, from 1 to
    `n_pairs`. The last `gap` tokens of a document, 0 or 1, are not inputs.

    `plan` needs `5 * n_rows + 2 * len(ends) + 3` entries. Row `r` is `plan[plan[r] : plan[r + 1]]`, which holds a
    start and a length for each of its pieces.
    """
    most = 2 * n_rows + len(ends) + 1
    # Cut the pieces last to first, so that each length's linked list is in corpus order.
    starts, later, by_length, n = np.empty(most, np.int64), np.empty(most, np.int64), _filled(seq_len + 1, -1), 0
    for i in range(len(ends), -1, -1):
        start, stop = ends[i - 1] if i else 0, ends[i] - gap if i < len(ends) else n_pairs
        while stop > start:
            length = (stop - start - 1) % seq_len + 1
            stop -= length
            starts[n], later[n], by_length[length] = stop, by_length[length], n
            n += 1

    # Rows with equal room form a stack. `occupied` has a bit for each amount of room whose stack is not empty.
    top, below, occupied = _filled(seq_len + 1, -1), np.empty(n_rows, np.int64), _filled((seq_len >> 6) + 1, 0)
    for row in range(n_rows):
        below[row] = row + 1 if row + 1 < n_rows else -1
    top[seq_len], occupied[seq_len >> 6] = 0, 1 << (seq_len & 63)
    placed, cursors, most_room, n = np.empty((most, 3), np.int64), _filled(n_rows, 0), seq_len, 0
    for length in range(seq_len, 0, -1):
        piece = by_length[length]
        while piece >= 0:
            start, left = starts[piece], length
            while left:
                while top[most_room] < 0:
                    most_room -= 1
                room = most_room if left >= most_room else _least_room(occupied, left)
                row, taken = top[room], min(left, room)
                top[room] = below[row]
                if top[room] < 0:
                    occupied[room >> 6] &= ~(1 << (room & 63))
                room -= taken
                below[row], top[room] = top[room], row
                occupied[room >> 6] |= 1 << (room & 63)
                placed[n, 0], placed[n, 1], placed[n, 2] = row, start, taken
                cursors[row] += 2
                n, start, left = n + 1, start + taken, left - taken
            piece = later[piece]

    plan[0] = n_rows + 1
    for row in range(n_rows):
        plan[row + 1], cursors[row] = plan[row] + cursors[row], plan[row]
    for i in range(n):
        at = cursors[placed[i, 0]]
        plan[at], plan[at + 1] = placed[i, 1], placed[i, 2]
        cursors[placed[i, 0]] = at + 2
    return int(plan[n_rows])


@kernel
def locate_block_packed(recipes: Recipes, places: Table, plans: Ints, pieces: PiecesOut) -> int:
    """Locates rows of `recipes[0]` in block order, and returns the number of pieces.

    `places` comes from `place_rows`, and `plans[i]` is the address of the `pack_block` plan for row `i`'s block.
    """
    recipe, n = recipes[0], 0
    for i in range(len(plans)):
        row, base = places[ROW_IN_BLOCK, i], places[BLOCK, i] * recipe["block_rows"] * recipe["seq_len"]
        bounds = array_at(plans[i], row + 2, np.int32)
        plan = array_at(plans[i], bounds[row + 1], np.int32)
        if bounds[row] == bounds[row + 1]:
            n = emit(pieces, n, recipe, i, base, 0, 0)
        for at in range(bounds[row], bounds[row + 1], 2):
            n = emit(pieces, n, recipe, i, base + plan[at], np.int64(plan[at + 1]), 0)  # type: ignore[arg-type]
    return n
