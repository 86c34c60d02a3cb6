"""Splits UTF-8 text into short spans, and copies spans into padded rows."""

import string
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Bytes, Ints, IntsOut, array, helper, kernel

ByteRowsOut = Annotated[NDArray[np.uint8], array(np.uint8, 2, writable=True)]
LengthsOut = Annotated[NDArray[np.int32], array(np.int32, writable=True)]

_TEXT, _ENDS, _BLANK = 0, 1, 2
_KINDS = np.zeros(256, np.uint8)
_KINDS[list(b"\n" + string.punctuation.encode())] = _ENDS
_KINDS[list(b" \t")] = _BLANK


@helper
def _whole_characters(data: Bytes, stop: int) -> int:
    """Returns `stop`, or the start of the character that a cut there would split. Reads at most three bytes back."""
    for back in range(1, 4):
        byte = data[stop - back]
        if byte & 0xC0 != 0x80:
            size = 1 if byte < 0xC0 or byte > 0xF7 else 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
            return stop - back if size > back else stop
    return stop


@kernel
def find_spans(data: Bytes, max_bytes: int, ends: IntsOut) -> int:
    """Writes the end offset of each complete span to `ends`, and returns the number of spans.

    `data` must begin at the start of a span. Requires `max_bytes >= 4` and `len(ends) > len(data)`.
    """
    n = start = 0
    after_text = False
    for i in range(len(data)):
        # This is branch-free because spans are only a few bytes long, so a branch on `closes` would often be
        # mispredicted.
        kind = _KINDS[data[np.uint64(i)]]
        closes = (kind == _ENDS) | ((kind == _BLANK) & after_text)
        after_text = kind == _TEXT
        ends[np.uint64(n)] = i + 1
        n += closes
        start = max(start, (i + 1) * closes)
        if i + 1 - start == max_bytes:
            start = _whole_characters(data, i + 1)
            after_text = start <= i
            ends[n] = start
            n += 1
    return n


@kernel
def pad_spans(data: Bytes, edges: Ints, rows: ByteRowsOut, lengths: LengthsOut) -> None:
    """Copies `data[edges[i]:edges[i + 1]]` to the start of `rows[i]`, which the caller has zeroed.

    Requires spans no longer than a row, and 8 readable bytes past the last edge.
    """
    for i in range(len(edges) - 1):
        start, n = np.uint64(edges[i]), edges[i + 1] - edges[i]
        lengths[i] = n
        done = 0
        if rows.shape[1] >= 8:  # most spans fit in one 8-byte copy, which needs no branch
            word = np.uint64(0)
            for j in range(8):
                word |= np.uint64(data[start + np.uint64(j)]) << np.uint64(8 * j)
            word &= ~np.uint64(0) >> np.uint64(64 - 8 * min(n, 8))
            for j in range(8):
                rows[i, j] = word >> np.uint64(8 * j)
            done = 8
        for j in range(done, n):
            rows[i, j] = data[start + np.uint64(j)]
