"""Notices that a local file was rewritten in place. A memory map of it would silently return the new bytes.

A write changes the modification time, and `chmod`, `ln` and `touch -a` do not. A plain `touch` cannot be told from
a small edit without the old bytes, so it counts as a change.
"""

import ctypes
import os
import time
from collections.abc import Iterable, Sequence

import numpy as np

from fastloader.errors import ChangedError
from fastloader.io.local import LocalFile
from fastloader.ranges import packed_starts
from fastloader_kernels.files import hash_statuses

_INTERVAL = 0.5  # seconds
_FRACTION_OF_TIME = 0.02  # where `stat` is slow, the interval grows so that checks take no more than this
# Each `os.stat` gives up the GIL and must win it back, so for many files a kernel makes the calls.
_MANY_FILES = 256
_HAS_STAT = hasattr(ctypes.CDLL(None), "stat")  # glibc exports it from version 2.33


def _was_rewritten(file: LocalFile) -> bool:
    try:
        status = os.stat(file.path)
    except OSError:  # deleted or moved, which leaves a map as it was
        return False
    return status.st_ino == file.stamp[0] and (status.st_size, status.st_mtime_ns) != (file.size, file.stamp[1])


class Watch:
    """Checks a set of files for changes.

    It is thread-safe without a lock. Every thread that finds a check due runs it, so none reads before the result.
    """

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self._files, self._due, self._last_took = files, 0.0, 0.0
        self._rewritten: LocalFile | None = None
        paths = [os.fsencode(file.path) + b"\0" for file in files] if len(files) > _MANY_FILES and _HAS_STAT else []
        self._paths = np.frombuffer(b"".join(paths), np.uint8)
        self._starts = packed_starts(np.array([len(path) for path in paths], np.int64))
        self._hashes = np.zeros(len(paths), np.int64)  # of each file's status when it was last found unchanged

    def check(self) -> None:
        """Checks every file now. After one failure, every later check fails."""
        hashes = np.empty_like(self._hashes)
        suspects: Iterable[LocalFile] = self._files
        if len(hashes):
            hash_statuses(self._paths, self._starts, hashes)
            suspects = [self._files[i] for i in np.flatnonzero(hashes != self._hashes).tolist()]
        if file := self._rewritten or next(filter(_was_rewritten, suspects), None):
            self._rewritten = file
            raise ChangedError(
                f"{file.path} changed in place after it was opened: it has another size or modification time. Open it "
                "again. To replace a file that is in use, write a new one and rename it."
            )
        self._hashes = hashes

    def check_if_due(self) -> None:
        """Calls `check` about twice a second, and otherwise returns at once."""
        if (started := time.monotonic()) >= self._due or self._rewritten:
            self.check()
            took = time.monotonic() - started
            # One slow check, such as the one that compiles the kernel, does not delay the next.
            self._due = started + took + max(_INTERVAL, min(took, self._last_took) / _FRACTION_OF_TIME)
            self._last_took = took
