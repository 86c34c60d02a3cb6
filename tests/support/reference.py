"""Slow and obvious versions of the kernels, in plain Python, written from order.md and the other pages."""

import itertools
import math
import string
from fractions import Fraction

WORD = 2**64
GOLDEN = 0x9E3779B97F4A7C15


def mix(x):
    x %= WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def hash_(key, counter):
    return mix(key + (counter + 1) * GOLDEN)


def key_of(seed, number):
    return hash_(mix(seed + GOLDEN), number)


def permute(index, n, key):
    bits = max(6, (n - 1).bit_length())
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(index, low_size)
        for r in range(12):
            if r % 2 == 0:
                high = (high + hash_(key, r * 2**32 + low)) % high_size
            else:
                low = (low + hash_(key, r * 2**32 + high)) % low_size
        index = high * low_size + low
        if index < n:
            return index


def draw(bound, counter, key):
    x = hash_(key, counter)
    while x * bound % WORD < WORD % bound:
        x = mix(x + GOLDEN)
    return x * bound // WORD


def best_fit_rows(lengths, seq_len, max_segments=None):
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row in rows if sum(row) + length <= seq_len and len(row) != max_segments]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return len(rows)


def pieces(document, mask, seq_len, overflow):
    """Lists of (input, target, learned), without those that have nothing to learn."""
    pairs = list(zip(document, document[1:], mask[1:], strict=False))
    if len(pairs) > seq_len and overflow != "split":
        pairs = pairs[:seq_len] if overflow == "truncate" else []
    cut = [pairs[at : at + seq_len] for at in range(0, len(pairs), seq_len)]
    return [piece for piece in cut if any(learned for _, _, learned in piece)]


def segments(batch, row):
    """The segments of a packed row in the form of `pieces`, checking the fields that describe them."""
    ids, found = batch["segment_ids"][row].tolist(), []
    used = sum(map(bool, ids))
    assert ids[:used] == sorted(ids[:used]) and not any(ids[used:])
    assert not batch["loss_mask"][row, used:].any() and not batch["positions"][row, used:].any()
    for segment in range(1, max(ids) + 1):
        where = [t for t, i in enumerate(ids) if i == segment]
        assert where and batch["positions"][row, where].tolist() == list(range(len(where)))
        found.append(
            list(zip(*(batch[name][row, where].tolist() for name in ("inputs", "targets", "loss_mask")), strict=True))
        )
    if "cu_seqlens" in batch:
        width = batch["cu_seqlens"].shape[1]
        assert len(found) < width
        assert batch["cu_seqlens"][row].tolist() == [sum(map(len, found[:i])) for i in range(width)]
    return found


def unshifted_segments(batch, row):
    """`segments` for a row of `shift=False`: each token but a segment's first is a target."""
    found = segments({**batch, "inputs": batch["tokens"], "targets": batch["tokens"]}, row)
    assert not any(segment[0][2] for segment in found)
    return [[(a[0], b[0], b[2]) for a, b in itertools.pairwise(segment)] for segment in found]


def preference_rows(documents, masks, seq_len, overflow, key):
    """An epoch of `Preferences`: for each row, the chosen and the rejected side in the form of `pieces`."""
    sides = [pieces(document, mask, seq_len, overflow) for document, mask in zip(documents, masks, strict=True)]
    kept = [chosen + rejected for chosen, rejected in zip(sides[::2], sides[1::2], strict=True) if chosen and rejected]
    return [kept[permute(i, len(kept), key)] for i in range(len(kept))]


def matches(row, pattern, segment_ids):
    n = len(pattern)
    return [
        t + 1 >= n
        and row[t + 1 - n : t + 1] == pattern
        and set(segment_ids[t + 1 - n : t + 1]) == {segment_ids[t]} != {0}
        for t in range(len(row))
    ]


def boundaries(n):
    chunks, result = max(1, (n - 1) // 100), []
    for t in range(n + 1):
        k = min(max((t - 25) // 100, 0), chunks - 1)
        frames = min(200, n - 100 * k)
        result.append(345 * k + math.ceil(Fraction((t - 100 * k) * (frames * 441 // 128), frames)))
    return result


def spans(text, limit):
    """Of valid text, a character at a time."""
    found, span = [], ""
    for character in text:
        if len((span + character).encode()) > limit:
            found, span = [*found, span], ""
        ends = character in "\n" + string.punctuation or (character in " \t" and span.strip(" \t"))
        span += character
        if ends or len(span.encode()) == limit:
            found, span = [*found, span], ""
    return [span.encode() for span in [*found, span] if span]


def buffered_rows(items, budget, min_samples, limit=None):
    """Rows of sized items, taken whenever the buffer is ready and then until it is empty."""
    rows, held = [], []

    def pop():
        row, kept = [], []
        for item in held:
            (row if sum(map(len, row)) + len(item) <= budget and len(row) != limit else kept).append(item)
        rows.append(row)
        held[:] = kept

    for item in items:
        held.append(item)
        while len(held) >= min_samples and sum(map(len, held)) >= budget:
            pop()
    while held:
        pop()
    return rows


def block_order(n_rows, block_rows, width, key):
    """The rows of an epoch under BlockShuffle: for each, its turn and its number in corpus order."""
    n_blocks = -(-n_rows // block_rows)
    blocks, n_groups = [permute(j, n_blocks, key_of(key, 0)) for j in range(n_blocks)], -(-n_blocks // width)
    order = []
    for group in range(n_groups):
        size = n_blocks // n_groups + (group < n_blocks % n_groups)
        members, blocks = blocks[:size], blocks[size:]
        for visit in range(block_rows):
            for turn, block in enumerate(members):
                own = min(block_rows, n_rows - block * block_rows)
                if visit < own:
                    order.append((turn, block * block_rows + permute(visit, own, key_of(key_of(key, 1), block))))
    return order


def pack_block(inputs, seq_len, n_rows):
    """`inputs` lists, for each document, the positions of its inputs in the block. Returns each row's pieces."""
    cut = [own[at : at + seq_len] for own in inputs for at in range(0, len(own), seq_len)]
    rows, latest_first = [[] for _ in range(n_rows)], list(range(n_rows))

    def room(row):
        return seq_len - sum(map(len, rows[row]))

    for piece in sorted(cut, key=len, reverse=True):
        while piece:
            fitting = [row for row in latest_first if room(row) >= len(piece)]
            row = min(fitting, key=room) if fitting else max(latest_first, key=room)
            taken, piece = piece[: room(row)], piece[room(row) :]
            rows[row].append(taken)
            latest_first.insert(0, latest_first.pop(latest_first.index(row)))
    return rows


def sorted_step(rows, turns):
    """`turns` has the turn of each row that comes from a block."""
    return sorted(
        rows, key=lambda row: (int(f"{turns[row]:064b}"[::-1], 2) if row in turns else key_of(0x6D6978, row), row)
    )


def balanced(costs, n_shares, microbatches):
    """Which of a step's rows goes to each place."""
    ranked, quantile = sorted(range(len(costs)), key=lambda row: -costs[row]), len(costs) // microbatches
    dealt = [[[] for _ in range(microbatches)] for _ in range(n_shares)]
    for rank, row in enumerate(ranked):
        hands = [share[rank // quantile] for share in dealt]
        with_room = [hand for hand in hands if len(hand) < quantile // n_shares]
        min(with_room, key=lambda hand: sum(costs[held] for held in hand)).append(row)
    return [row for share in dealt for rows in zip(*share, strict=True) for row in rows]
