"""Cuts ranges of (input, target) pairs at document boundaries, into *stretches* that each lie in one document."""

from fastloader_kernels._compile import Ints, IntsOut, kernel


@kernel
def cut_at_documents(
    starts: Ints, stops: Ints, offsets: Ints, gap: int, partial: int, firsts: IntsOut, counts: IntsOut, ids: IntsOut
) -> tuple[int, int]:
    """Writes the first token, token count and document of as many stretches as fit in `firsts`, `counts` and `ids`.

    The ranges must be sorted and must not touch. With `gap`, the pair that joins two documents belongs to neither.
    Without `partial`, a stretch is kept only if it has all of its document's pairs. Returns the total number of
    stretches, and how many of them are not exactly one document.
    """
    n = n_cut = k = 0
    for document in range(len(offsets) - 1):
        first, end = offsets[document], min(offsets[document + 1] - gap, offsets[len(offsets) - 1] - 1)
        while k < len(starts) and stops[k] <= first:
            k += 1
        i = k
        while first < end and i < len(starts) and starts[i] < end:
            start, stop = max(starts[i], first), min(stops[i], end)
            if partial or stop - start == end - first:
                if n < len(firsts):
                    firsts[n], counts[n], ids[n] = start, stop + 1 - start, document
                n, n_cut = n + 1, n_cut + (start != first or stop + 1 != offsets[document + 1])
            i += 1
    return n, n_cut
