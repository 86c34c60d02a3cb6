"""`RangedFile`: a seekable file object over a function that reads byte ranges, for libraries that expect files."""

import io
from collections.abc import Callable
from typing import Any

_FIRST_READ, _MAX_READ = 1 << 16, 1 << 23


class RangedFile(io.RawIOBase):
    """A file of `size` bytes that is read through `read(offset, size)`. Each such call may be a request.

    So calls grow while the reader moves on in sequence. They are small after a seek, and beyond byte `likely_end`.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int, likely_end: int | None = None) -> None:
        self._read, self._size, self._likely_end = read, size, size if likely_end is None else likely_end
        self._position = self._held_from = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        at = self._position - self._held_from
        if not 0 <= at < len(self._held):
            ahead = 4 * len(self._held) if at == len(self._held) else 0
            size = max(len(buffer), _FIRST_READ, min(ahead, _MAX_READ, self._likely_end - self._position))
            if (size := min(size, self._size - self._position)) <= 0:
                return 0
            self._held, self._held_from, at = memoryview(self._read(self._position, size)), self._position, 0
        n = min(len(buffer), len(self._held) - at)
        buffer[:n] = self._held[at : at + n]
        self._position += n
        return n
