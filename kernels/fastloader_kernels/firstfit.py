"""Packing for samples that arrive as a stream: one pass in arrival order takes all that still fit."""

from fastloader_kernels._compile import FlagsOut, Ints, IntsOut, kernel


@kernel
def take_fitting(lengths: Ints, budget: int, limit: int, force: bool, taken: FlagsOut, picks: IntsOut) -> int:
    """Takes up to `limit` samples not yet `taken`, lists them in `picks`, and returns how many.

    With `force`, the oldest goes even if it exceeds the budget.
    """
    n = 0
    for i in range(len(lengths)):
        if not taken[i] and (lengths[i] <= budget or (force and n == 0)):
            taken[i] = True
            picks[n] = i
            budget -= lengths[i]
            n += 1
            if n == limit:
                break
    return n


@kernel
def take_rows(
    lengths: Ints,
    budget: int,
    limit: int,
    min_samples: int,
    draining: bool,
    taken: FlagsOut,
    picks: IntsOut,
    counts: IntsOut,
) -> int:
    """Makes up to `len(counts)` rows, and returns how many. `picks` lists their samples, row after row.

    Each row is taken from the fewest waiting samples that number `min_samples` and hold `budget` tokens,
    so it does not matter how far the caller has read ahead. With `draining`, fewer will do.
    """
    arrived = waiting = tokens = n = 0
    for row in range(len(counts)):
        while arrived < len(lengths) and (waiting < min_samples or tokens < budget):
            waiting, tokens, arrived = waiting + 1, tokens + lengths[arrived], arrived + 1
        if waiting == 0 or (not draining and (waiting < min_samples or tokens < budget)):
            return row
        counts[row] = take_fitting(lengths[:arrived], budget, limit, True, taken, picks[n:])
        for i in picks[n : n + counts[row]]:
            waiting, tokens = waiting - 1, tokens - lengths[i]
        n += counts[row]
    return len(counts)
