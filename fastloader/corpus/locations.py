"""The two places where a file can be. Paths and files of both kinds have the same few methods."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.arrays import Ints
from fastloader.corpus.ranges import packed_starts
from fastloader.corpus.remote.fetching import fetch_each, fetch_ranges
from fastloader.corpus.remote.objects import RemoteFile
from fastloader.corpus.remote.urls import Url
from fastloader.corpus.storage import File, read_scattered

AnyPath = Path | Url
AnyFile = File | RemoteFile


def file_at(path: AnyPath) -> AnyFile:
    return path.open() if isinstance(path, Url) else File.at(path)


def read_ranges(files: Sequence[AnyFile], which: Ints, offsets: Ints, sizes: Ints) -> NDArray[np.uint8]:
    """`sizes[i]` bytes at `offsets[i]` of `files[which[i]]`, end to end. The files are all local or all remote."""
    if isinstance(files[0], RemoteFile):
        return fetch_ranges(cast(Sequence[RemoteFile], files), which, offsets, sizes)
    out = np.empty(sizes.sum(), np.uint8)
    read_scattered(cast(Sequence[File], files), which, offsets, sizes, packed_starts(sizes), out)
    return out


def read_each(file: AnyFile, ranges: Sequence[tuple[int, int]]) -> bytes:
    """A few `(offset, size)` ranges of one file, end to end, in one round trip."""
    if isinstance(file, RemoteFile):
        return b"".join(part.tobytes() for part in fetch_each(file, ranges))
    return b"".join(file.read(*own) for own in ranges)


def sidecar(path: AnyPath) -> AnyFile | None:
    """A file that may or may not stand beside a token file."""
    return file_at(path) if path.is_file() else None


def as_given(path: AnyPath) -> str | Path:
    """What to pass to `open_corpus` for this path."""
    return path.as_given() if isinstance(path, Url) else path


def appended(path: AnyPath, suffix: str) -> AnyPath:
    return path.parent / (path.name + suffix)
