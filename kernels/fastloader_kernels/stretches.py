"""Cuts ranges of pairs where documents end."""

from fastloader_kernels._compile import Ints, IntsOut, kernel


@kernel
def cut_at_documents(
    starts: Ints, stops: Ints, offsets: Ints, gap: int, partial: int, firsts: IntsOut, counts: IntsOut, ids: IntsOut
) -> tuple[int, int]:
    """Writes each stretch's first token, number of tokens and document, as far as there is room.

    The ranges are sorted, and do not touch. With `gap`, the pair that joins two documents belongs to neither. Without
    `partial`, a stretch must have all of its document's pairs. Returns the number of stretches, and of those that are
    not exactly a document.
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
