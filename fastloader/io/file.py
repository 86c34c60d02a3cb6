"""`File`: the interface through which the package reads any file, on a disk, in a bucket or on the Hugging Face Hub."""

import abc
import contextlib
import io
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.errors import ChangedError
from fastloader.io.ranged import RangedFile

STREAM_BUFFER_BYTES = 1 << 16


class File(abc.ABC):
    """One version of one file. A read returns bytes of that version or raises. It can be pickled for a worker.

    A subclass must define `name` and `read`, and overrides the other methods where it has a faster way.

    Attributes:
        is_remote: whether a read waits for the network, so that it pays to make few reads, and many at once.
        is_pipe: whether the file can be read only once, with `stream`, and only by this process.
        has_version: whether a later run can tell that the file has changed. If not, nothing about it is cached.
    """

    size: int
    is_remote: ClassVar[bool]
    is_pipe = False
    has_version = True

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The absolute path or the URL."""

    @property
    def version(self) -> object:
        """A value whose `repr` changes whenever the content may have. None if the name already fixes the content."""
        return None

    @property
    def identity(self) -> Hashable:
        """Equal for two openings of one file in this process, and for no others."""
        return self.name, self.size

    def here(self) -> Self:
        """Returns this version of the file as a worker's machine sees it."""
        return self

    @abc.abstractmethod
    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Returns `size` bytes from `offset`, or fewer if the file ends first. The default is the rest of the file."""

    def read_each(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """Returns a few `(offset, size)` ranges, concatenated. A bucket serves them all in one round trip."""
        return b"".join(self.read(offset, size) for offset, size in ranges)

    def read_into(self, out: NDArray[Any], offset: int) -> None:
        """Fills a contiguous array with the bytes from `offset`."""
        out.reshape(-1).view(np.uint8)[:] = np.frombuffer(self.read(offset, out.nbytes), np.uint8)

    @classmethod
    def gather(cls, files: Sequence[Any], which: Ints, offsets: Ints, sizes: Ints) -> NDArray[np.uint8]:
        """Returns `sizes[i]` bytes at `offsets[i]` of `files[which[i]]`, concatenated. All files are of this class."""
        ranges = zip(which.tolist(), offsets.tolist(), sizes.tolist(), strict=True)
        return np.frombuffer(b"".join(files[i].read(offset, size) for i, offset, size in ranges), np.uint8)

    def map(self, *, random: bool = False) -> NDArray[np.uint8]:
        """Returns the whole file. A local file is mapped, and `random` turns off the system's read-ahead for it."""
        self.read_into(out := np.empty(self.size, np.uint8), 0)
        return out

    def prefetch(self, offsets: Ints, sizes: Ints) -> None:  # noqa: B027
        """Starts reading these byte ranges from disk, without waiting. Remote files are read ahead by the loader."""

    @contextlib.contextmanager
    def stream(self, likely_end: int | None = None) -> Iterator[io.BufferedReader]:
        """Opens the file for reading in sequence. Little is fetched ahead beyond byte `likely_end`."""
        try:
            yield io.BufferedReader(RangedFile(self.read, self.size, likely_end), STREAM_BUFFER_BYTES)
        except ChangedError:
            raise self.changed_since_listing() from None

    def changed_since_listing(self) -> ChangedError:
        return ChangedError(f"{self.name} changed after it was listed. Start again once the file is complete.")
