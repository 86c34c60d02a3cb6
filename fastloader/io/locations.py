"""The two places where a file can be. Paths and files of both kinds have the same few methods."""

import os
from collections.abc import Sequence
from pathlib import Path

from fastloader.errors import BadValueError, file_errors
from fastloader.io.local import File
from fastloader.io.remote.fetching import fetch_each
from fastloader.io.remote.objects import RemoteFile
from fastloader.io.remote.urls import Url

AnyPath = Path | Url
AnyFile = File | RemoteFile


def file_at(path: AnyPath) -> AnyFile:
    return path.open() if isinstance(path, Url) else File.at(path)


def listed_file(path: AnyPath, size: int, checksum: str) -> AnyFile:
    """A file that a manifest lists. In a bucket this makes no request, and the size is checked on the first read."""
    if isinstance(path, Url):
        return RemoteFile(path.bucket.client, path.key, path, size, checksum)
    with file_errors(path, "The manifest lists this file. Copy the whole folder, or prepare the corpus again."):
        found = path.stat().st_size
    if found != size:
        raise BadValueError(f"{path} has {found} bytes, but the manifest promises {size}. Copy it again.")
    return File.at(path)


def read_each(file: AnyFile, ranges: Sequence[tuple[int, int]]) -> bytes:
    """A few `(offset, size)` ranges of one file, end to end, in one round trip."""
    if isinstance(file, RemoteFile):
        return b"".join(part.tobytes() for part in fetch_each(file, ranges))
    return b"".join(file.read(*own) for own in ranges)


def sidecar(path: AnyPath) -> AnyFile | None:
    """A file that may or may not stand beside a token file. A dangling link is an error, since the file is lost."""
    if isinstance(path, Url):
        return path.open() if path.is_file() else None
    return File.at(path) if os.path.lexists(path) and not path.is_dir() else None


def as_given(path: AnyPath) -> str | Path:
    """What to pass to `open_corpus` for this path."""
    return path.as_given() if isinstance(path, Url) else path


def appended(path: AnyPath, suffix: str) -> AnyPath:
    return path.parent / (path.name + suffix)
