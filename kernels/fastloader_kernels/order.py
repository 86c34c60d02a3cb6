"""The hash, permutation and bounded draw that decide the order of rows.

Saved states depend on these results, so they are a format: docs/order.md defines them. Numba turns a
mix of signed and unsigned integers into floats, hence the casts.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, IntsOut, TableOut, Word, array, helper, kernel
from fastloader_kernels._machine import leading_zeros, multiply_high

MAX_SIZE = 1 << 62

WordsOut = Annotated[NDArray[np.uint64], array(np.uint64, writable=True)]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
# Fewer rounds, or narrower halves, fail tests of position and pair frequencies at small sizes.
_ROUNDS = 12
_MIN_BITS = 6


@helper
def _mix(x: Word) -> Word:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@helper
def _hash(key: Word, counter: Word) -> Word:
    """Output number `counter` of the splitmix64 generator that starts at `key`."""
    return _mix(np.uint64(key) + (np.uint64(counter) + _ONE) * _GOLDEN)


@kernel
def derive_key(seed: Word, number: int) -> Word:
    """The 64-bit key of one epoch of a seed, or one sub-key of a key."""
    return _hash(_mix(np.uint64(seed) + _GOLDEN), np.uint64(number))


@kernel
def derive_keys(seed: Word, numbers: Ints, out: WordsOut) -> None:
    """`derive_key` of each number."""
    for i in range(len(numbers)):
        out[i] = derive_key(seed, numbers[i])


@helper
def _halves(n: int) -> tuple[Word, Word, Word]:
    """The low half's width, and the masks of both halves, of the smallest domain that holds `n`."""
    bits = max(_MIN_BITS, 64 - leading_zeros(n - 1))
    low_bits = np.uint64(bits // 2)
    return low_bits, (_ONE << low_bits) - _ONE, (_ONE << np.uint64(bits - bits // 2)) - _ONE


@kernel
def permute_index(index: int, n: int, key: Word) -> int:
    """Where a keyed permutation of `range(n)` sends `index`. Needs `0 <= index < n <= 2**62`."""
    if n == 1:
        return 0
    low_bits, low_mask, high_mask = _halves(n)
    x = np.uint64(index)
    while True:
        high, low = x >> low_bits, x & low_mask
        for r in range(0, _ROUNDS, 2):
            high = (high + _hash(key, np.uint64(r << 32) + low)) & high_mask
            low = (low + _hash(key, np.uint64((r + 1) << 32) + high)) & low_mask
        x = (high << low_bits) | low
        if x < np.uint64(n):
            return np.int64(x)  # type: ignore[return-value]


@kernel
def unpermute_index(index: int, n: int, key: Word) -> int:
    """The inverse of `permute_index`, with the same preconditions."""
    low_bits, low_mask, high_mask = _halves(n)
    x = np.uint64(index)
    while True:
        high, low = x >> low_bits, x & low_mask
        for r in range(_ROUNDS - 2, -1, -2):
            low = (low - _hash(key, np.uint64((r + 1) << 32) + high)) & low_mask
            high = (high - _hash(key, np.uint64(r << 32) + low)) & high_mask
        x = (high << low_bits) | low
        if x < np.uint64(n):
            return np.int64(x)  # type: ignore[return-value]


@kernel
def draw_below(bound: int, counter: int, key: Word) -> int:
    """Draw number `counter` under `key`, exactly uniform over `range(bound)`. Needs `bound >= 1`."""
    limit = np.uint64(bound)
    x = _hash(key, np.uint64(counter))
    # Lemire's rejection. The first test spares nearly every draw the division.
    while x * limit < limit and x * limit < (np.uint64(0) - limit) % limit:
        x = _mix(x + _GOLDEN)
    return np.int64(multiply_high(x, limit))  # type: ignore[return-value]


@helper
def permute_each(indices: IntsOut, sizes: Ints, keys: Any) -> None:
    """`permute_index` of each index whose size is above 1, in place.

    One index is a long chain of dependent multiplications. Taking all through each round together lets the
    processor overlap them.
    """
    work = np.empty((6, len(indices)), np.uint64)
    waiting, high, low, high_mask, low_mask, key = work[0], work[1], work[2], work[3], work[4], work[5]
    n = 0
    for i in range(len(indices)):
        waiting[n] = i
        n += sizes[i] > 1
    while n:
        for j in range(n):
            low_bits, low_mask[j], high_mask[j] = _halves(sizes[waiting[j]])
            x, key[j] = np.uint64(indices[waiting[j]]), keys[waiting[j]]
            high[j], low[j] = x >> low_bits, x & low_mask[j]
        for r in range(_ROUNDS):
            changed, mask, other = (low, low_mask, high) if r & 1 else (high, high_mask, low)
            for j in range(n):
                changed[j] = (changed[j] + _hash(key[j], np.uint64(r << 32) + other[j])) & mask[j]
        n, count = 0, n
        for j in range(count):
            waiting[n] = at = waiting[j]
            indices[at] = high[j] * (low_mask[j] + _ONE) + low[j]
            n += indices[at] >= sizes[at]


@kernel
def permute_into(indices: Ints, n: int, key: Word, inverse: bool, out: IntsOut) -> None:
    """`permute_index`, or its inverse, of each index."""
    for i in range(len(indices)):
        out[i] = unpermute_index(indices[i], n, key) if inverse else permute_index(indices[i], n, key)


STEP_SEED = 0x6D6978  # "mix"


@kernel
def permute_steps(first_step: int, batch_size: int, slots: Ints, out: TableOut) -> None:
    """`out[s, i]`: which of the rows of step `first_step + s` goes to `slots[i]` of its batch."""
    for s in range(len(out)):
        key = derive_key(np.uint64(STEP_SEED), first_step + s)
        for i in range(len(slots)):
            out[s, i] = permute_index(slots[i], batch_size, key)
