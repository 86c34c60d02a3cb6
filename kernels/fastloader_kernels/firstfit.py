"""First-fit packing for streams: goes through the samples oldest first, and takes each one that still fits."""

from fastloader_kernels._compile import FlagsOut, Ints, IntsOut, kernel


@kernel
def take_fitting(lengths: Ints, budget: int, limit: int, force: bool, taken: FlagsOut, picks: IntsOut) -> int:
    """Takes up to `limit` samples that are not yet `taken` and fit in `budget` together. Returns how many.

    Marks them in `taken` and writes their indices to `picks`. With `force`, the oldest sample is taken even if it
    exceeds the budget.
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
    """Packs up to `len(counts)` rows, and returns how many.

    `picks` gets the sample indices of all rows in order, and `counts` the number of samples in each row.

    Each row chooses from the shortest prefix of the waiting samples that has at least `min_samples` samples and
    `budget` tokens, so the result does not depend on how far the caller has read ahead. With `draining` (the input has
    ended), rows are also packed from fewer samples.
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
