"""Searches document offsets that are stored in an index file, without reading the whole file."""

import bisect
import functools
import threading

import numpy as np

from fastloader.arrays import Ints, check_offsets
from fastloader.corpus.documents import Documents
from fastloader.errors import BadValueError
from fastloader.io.cache import CacheKey
from fastloader.io.paths import AnyFile

_PAGE = 4096  # entries read at once
_SEEN_LOCK = threading.Lock()


def _out_of_order(file: AnyFile, near: int) -> BadValueError:
    return BadValueError(f"{file.path} is out of order near entry {near}. Copy or write it again.")


@functools.lru_cache(maxsize=512)  # 16 MB for all indexes together
def _read_page(column: "SortedColumn", number: int) -> Ints:
    return column.read(number * _PAGE, min((number + 1) * _PAGE, column.size))


class SortedColumn:
    """`size` sorted int64 values from 0 to `limit`, at byte `offset` of a file. Thread-safe.

    A search interpolates between the pages that it has seen, so it usually reads two or three where bisection would
    read a dozen. Each read may be a request to an object store.
    """

    def __init__(self, file: AnyFile, offset: int, size: int, limit: int) -> None:
        self._file, self._offset, self.size, self._limit = file, offset, size, limit
        # (first value, page, last value), sorted. The two ends stand for what lies outside the column.
        self._seen = [(-1, -1, -1), (limit + 1, -(-size // _PAGE), limit + 1)]

    def read(self, first: int, stop: int) -> Ints:
        """Entries `[first, stop)`, from the file."""
        values = np.frombuffer(self._file.read(self._offset + 8 * first, 8 * (stop - first)), "<i8")
        if (wrong := (np.diff(values, prepend=0) < 0) | (values > self._limit)).any():
            raise _out_of_order(self._file, first + int(wrong.argmax()))
        return values

    def _page(self, number: int) -> Ints:
        values = _read_page(self, number)
        low, high = int(values[0]), int(values[-1])
        with _SEEN_LOCK:
            i = bisect.bisect_left(self._seen, number, key=lambda seen: seen[1])
            if self._seen[i][1] != number:
                if low < self._seen[i - 1][2] or high > self._seen[i][0]:
                    raise _out_of_order(self._file, number * _PAGE)
                self._seen.insert(i, (low, number, high))
        return values

    def entries(self, first: int, stop: int) -> Ints:
        low, high = first // _PAGE, (stop - 1) // _PAGE
        if high - low > 2:
            return self.read(first, stop)
        pages = [self._page(number) for number in range(low, high + 1)]
        return np.concatenate([np.empty(0, np.int64), *pages])[first - low * _PAGE : stop - low * _PAGE]

    def count_at_most(self, value: int) -> int:
        """How many entries are at most `value`, which is from 0 to `limit`."""
        guesses = 0
        while True:
            with _SEEN_LOCK:
                i = bisect.bisect_right(self._seen, value, key=lambda seen: seen[0])
                (_, before, low), (high, after, _) = self._seen[i - 1 : i + 1]
            if value < low:
                return before * _PAGE + int(np.searchsorted(self._page(before), value, "right"))
            first, stop = (before + 1) * _PAGE, min(after * _PAGE, self.size)
            if first >= stop:
                return stop
            # Where lengths change along the file, interpolation is slow to close in, so later steps also bisect.
            bisecting, guesses = guesses >= 3 and guesses % 2, guesses + 1
            guess = (first + stop) // 2 if bisecting else first + (stop - first) * (value - low) // (high - low)
            self._page(guess // _PAGE)


class OffsetsFile(Documents):
    """`size` int64 offsets at byte `offset` of a file. With `ends_only`, the first offset, 0, is not stored."""

    def __init__(self, file: AnyFile, offset: int, size: int, n_tokens: int, *, ends_only: bool = False) -> None:
        self._file, self._offset, self._size, self._n_tokens = file, offset, size, n_tokens
        self._implied, self.is_remote = np.zeros(int(ends_only), np.int64), file.is_remote
        self._checked: SortedColumn | None = None
        self.cache_key, self.approximate_count = CacheKey([file], (offset, n_tokens, ends_only)), size

    @property
    def _column(self) -> SortedColumn:
        if self._checked is None:  # if the index belongs to another token file, its last entry is wrong
            if self._file.read(max(0, self._file.size - 8)) != self._n_tokens.to_bytes(8, "little"):
                self._load()  # raises the error that says what is wrong
            self._checked = SortedColumn(self._file, self._offset, self._size, self._n_tokens)
        return self._checked

    def _load(self) -> Ints:
        # A copy and not a map: kernels trust the offsets, and the file may be overwritten after this check.
        offsets = np.zeros(self._count() + 1, np.int64)
        self._file.read_into(offsets[len(self._implied) :], self._offset)
        return check_offsets(self._file.path, offsets, self._n_tokens)

    def _count(self) -> int:
        return self._size + len(self._implied) - 1

    def _entries(self, first: int, stop: int) -> Ints:
        n = len(self._implied)
        return np.concatenate([self._implied[first:stop], self._column.entries(max(0, first - n), stop - n)])

    def _at(self, position: int) -> int:
        if (found := self._column.count_at_most(position) + len(self._implied)) == 0:
            raise _out_of_order(self._file, 0)
        return found - 1
