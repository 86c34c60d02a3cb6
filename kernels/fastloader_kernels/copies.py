"""Finds how high the weighted ranges of several sources pile up."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, TableOut, array, lean_kernel

_FloatsOut = Annotated[NDArray[np.float64], array(np.float64, writable=True)]


@lean_kernel
def find_peaks(events: Ints, bits: int, weights: _FloatsOut, scratch: TableOut, peaks: _FloatsOut) -> None:
    """Raises `peaks[s]` to the greatest total weight of the ranges over any position that source `s` has a range on.

    Each range has two `events`, which are sorted: `(2 * start + 1) << bits | s` and `2 * stop << bits | s`. `scratch`
    is `[3, sources]` of zeros. Each total is summed afresh, so that rounding errors do not build up.
    """
    counts, active, places = scratch[0], scratch[1], scratch[2]
    n_active, rising = 0, False
    for event in events:
        source, opens = event & ((1 << bits) - 1), event >> bits & 1 == 1
        if rising and not opens:
            total = 0.0
            for other in active[:n_active]:
                total += counts[other] * weights[other]
            for other in active[:n_active]:
                if total > peaks[other]:
                    peaks[other] = total
        rising = opens
        counts[source] += 1 if opens else -1
        if opens and counts[source] == 1:
            active[n_active], places[source] = source, n_active
            n_active += 1
        elif counts[source] == 0:
            n_active -= 1
            last = active[n_active]
            active[places[source]], places[last] = last, places[source]
