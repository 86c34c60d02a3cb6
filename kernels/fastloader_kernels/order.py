"""The hash, permutation and bounded draw that decide the order of rows.

Saved states depend on these results, so they are a format: docs/reference/order.md defines them. Numba turns a
mix of signed and unsigned integers into floats, hence the casts.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, IntsOut, TableOut, Word, array, helper, kernel
from fastloader_kernels._machine import STACK_WORDS, array_at, leading_zeros, multiply_high, stack_space

MAX_SIZE = 1 << 62

WordsOut = Annotated[NDArray[np.uint64], array(np.uint64, writable=True)]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)
# Fewer rounds, or narrower halves, fail tests of position and pair frequencies at small sizes.
_ROUNDS = 12
_MIN_BITS = 6
# `permute_each` works on this many indices at once, and has an array of that size at each of these offsets.
_TOGETHER = STACK_WORDS // 6
_AT, _KEY, _HIGH, _LOW, _HIGH_MASK, _LOW_MASK = range(0, STACK_WORDS, _TOGETHER)


@helper
def _hash(key: Word, counter: Word) -> Word:
    """Returns output number `counter` of the splitmix64 generator that starts at `key`."""
    x = np.uint64(key) + (np.uint64(counter) + _ONE) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def derive_key(seed: Word, number: int) -> Word:
    """Derives a 64-bit key from a seed and an epoch, or a sub-key from a key and a number."""
    return _hash(_hash(np.uint64(seed), np.uint64(0)), np.uint64(number))


@kernel
def derive_keys(seed: Word, numbers: Ints, out: WordsOut) -> None:
    """Writes `derive_key(seed, number)` to `out` for each number."""
    for i in range(len(numbers)):
        out[i] = derive_key(seed, numbers[i])


@helper
def _halves(n: int) -> tuple[Word, Word, Word]:
    """Splits the fewest bits that can hold `range(n)` in two. Returns the low width, low mask and high mask."""
    bits = 64 - leading_zeros((n - 1) | (1 << _MIN_BITS - 1))
    low_bits = np.uint64(bits // 2)
    return low_bits, (_ONE << low_bits) - _ONE, (_ONE << np.uint64(bits - bits // 2)) - _ONE


@kernel
def permute_index(index: int, n: int, key: Word) -> int:
    """Maps `index` through the permutation of `range(n)` that `key` selects. Requires `0 <= index < n <= 2**62`."""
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
    """Returns random draw number `counter` for `key`, exactly uniform over `range(bound)`. Requires `bound >= 1`."""
    limit = np.uint64(bound)
    x = _hash(key, np.uint64(counter))
    # Lemire's rejection. The first comparison lets nearly every draw skip the division.
    while x * limit < limit and x * limit < (np.uint64(0) - limit) % limit:
        x = _hash(x, np.uint64(0))
    return np.int64(multiply_high(x, limit))  # type: ignore[return-value]


@helper
def permute_each(indices: IntsOut, sizes: Ints, keys: Any) -> None:
    """Replaces `indices[i]` with `permute_index(indices[i], sizes[i], keys[i])` wherever `sizes[i]` is above 1.

    Permuting one index is a long chain of dependent multiplications. Taking many indices through each round together
    lets the processor overlap the chains.
    """
    work, n, taken = array_at(stack_space(), STACK_WORDS, np.uint64), 0, 0
    while True:
        while n < _TOGETHER and taken < len(indices):
            low_bits, work[_LOW_MASK + n], work[_HIGH_MASK + n] = _halves(sizes[taken])
            x = np.uint64(indices[taken])
            work[_AT + n], work[_KEY + n] = taken, keys[taken]
            work[_HIGH + n], work[_LOW + n] = x >> low_bits, x & work[_LOW_MASK + n]
            n, taken = n + (sizes[taken] > 1), taken + 1
        if n == 0:
            return
        for r in range(0, _ROUNDS, 2):
            for j in range(n):  # every offset is a constant, so that this is vectorised
                key, low = work[_KEY + j], work[_LOW + j]
                high = (work[_HIGH + j] + _hash(key, np.uint64(r << 32) + low)) & work[_HIGH_MASK + j]
                work[_HIGH + j] = high
                work[_LOW + j] = (low + _hash(key, np.uint64((r + 1) << 32) + high)) & work[_LOW_MASK + j]
        n, count = 0, n
        for j in range(count):  # indices that are still out of range stay for another pass
            at = work[_AT + j]
            indices[at] = work[_HIGH + j] * (work[_LOW_MASK + j] + _ONE) + work[_LOW + j]
            for column in range(0, STACK_WORDS, _TOGETHER):
                work[column + n] = work[column + j]
            n += indices[at] >= sizes[at]


@kernel
def permute_into(indices: Ints, n: int, key: Word, inverse: bool, out: IntsOut) -> None:
    """Writes `permute_index` of each index to `out`, or `unpermute_index` if `inverse` is set."""
    for i in range(len(indices)):
        out[i] = unpermute_index(indices[i], n, key) if inverse else permute_index(indices[i], n, key)


STEP_SEED = 0x6D6978  # "mix"


@kernel
def permute_steps(first_step: int, batch_size: int, slots: Ints, out: TableOut) -> None:
    """Sets `out[s, i]` to the index of the row of step `first_step + s` that goes to place `slots[i]`."""
    for s in range(len(out)):
        key = derive_key(np.uint64(STEP_SEED), first_step + s)
        for i in range(len(slots)):
            out[s, i] = permute_index(slots[i], batch_size, key)
