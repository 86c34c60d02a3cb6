"""One version of one input file: on a disk, in a bucket or on the Hugging Face Hub. It can be sent to a worker."""

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from fastloader.errors import ChangedError, file_errors
from fastloader.io.hub import HubFile
from fastloader.io.ranged import RangedFile
from fastloader.io.remote.objects import RemoteFile
from fastloader.io.remote.urls import Url

_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True)
class InputFile:
    """`name` is the absolute path or URL. `version` changes when the content may have."""

    place: Path | Url | HubFile
    name: str
    size: int
    version: Any
    is_pipe: bool = False  # it can be read only once, and only by this process

    @staticmethod
    def at(place: Path | Url | HubFile) -> "InputFile":
        if isinstance(place, HubFile):
            return InputFile(place, place.address, place.size, None)  # the address names a commit
        if isinstance(place, Url):
            meta = place.describe()
            return InputFile(place, str(place), meta["size"], {k: meta[k] for k in ("size", "e_tag", "last_modified")})
        with file_errors(place):
            status = place.stat()
        # ctime is in the version, so a rewrite with a restored mtime is noticed.
        version, place = (status.st_mtime_ns, status.st_ctime_ns), place.absolute()
        return InputFile(place, str(place), status.st_size, version, not stat.S_ISREG(status.st_mode))

    def changed(self) -> ChangedError:
        return ChangedError(f"{self.name} changed after it was listed. Start again once the file is complete.")

    def _ranges(self) -> Callable[[int, int], bytes]:
        if isinstance(url := self.place, Url):
            return RemoteFile.described(url.bucket.client, url.key, url, self.version).read
        return cast(HubFile, self.place).read

    @contextlib.contextmanager
    def open(self, likely_end: int | None = None) -> Iterator[io.BufferedReader]:
        """Any read raises if the file has become another version."""
        if isinstance(self.place, Path):
            remedy = "Check the path and its permissions, on every worker."
            with file_errors(self.place, remedy), io.FileIO(self.place) if self.is_pipe else _CheckedFile(self) as raw:
                yield io.BufferedReader(raw, _BUFFER_BYTES)
            return
        try:
            yield io.BufferedReader(RangedFile(self._ranges(), self.size, likely_end), _BUFFER_BYTES)
        except ChangedError:
            raise self.changed() from None

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes. A pipe gives none."""
        if self.is_pipe:
            return b""
        with self.open() as file:
            file.seek(offset)
            return file.read(size)


class _CheckedFile(io.FileIO):
    def __init__(self, file: InputFile) -> None:
        super().__init__(cast(Path, file.place))
        self._file = file

    def readinto(self, buffer: Any) -> int:
        n, status = super().readinto(buffer), os.fstat(self.fileno())
        if (status.st_size, status.st_mtime_ns) != (self._file.size, self._file.version[0]):
            raise self._file.changed()
        return n
