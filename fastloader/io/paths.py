"""Paths on a disk and in a bucket, and the operations that differ between the two.

A `Url` has the `pathlib.Path` methods that the package uses, and the functions here cover the rest. So code outside
this package handles an `AnyPath` without asking which kind it is.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard, TypeVar

from fastloader.errors import BadTypeError, BadValueError
from fastloader.io.local import LocalFile
from fastloader.io.remote.fetching import MAX_THREADS, in_parallel
from fastloader.io.remote.objects import RemoteFile
from fastloader.io.remote.urls import Bucket, Url, parse_url

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
AnyPath = Path | Url
AnyFile = LocalFile | RemoteFile  # the files that have a `path`, and so can have other files beside them

_T = TypeVar("_T")


class Entries(NamedTuple):
    """The names in one folder, in any order. `files` has everything that is not a folder, as `is_file` does."""

    files: list[str]
    folders: list[str]


def as_items(paths: Paths) -> list[object]:
    """Returns a `paths` argument, which may be one path or many, as a list. The items are not checked."""
    items: list[object] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not items:
        raise BadValueError("paths is empty. Give at least one file or glob.")
    return items


def as_path(path: object, name: str) -> Path:
    """Checks a local path from the argument called `name`, and expands `~`."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"{name} must be a path or paths, but holds a {type(path).__name__}.")
    if path == "":
        raise BadValueError(f"{name} holds an empty string. Give a path.")
    return Path(path).expanduser()


def parse_path(
    path: object, name: str, storage_options: Mapping[str, Any], buckets: dict[str, Bucket] | None = None
) -> AnyPath:
    """Like `as_path`, but takes URLs too. URLs that are parsed with the same `buckets` reuse each other's listings."""
    return parse_url(path, storage_options, {} if buckets is None else buckets) or as_path(path, name)


def is_remote(path: AnyPath) -> bool:
    return isinstance(path, Url)


def is_link(path: AnyPath) -> TypeGuard[Path]:
    return isinstance(path, Path) and os.path.islink(path)


def real_name(path: AnyPath) -> str:
    """Returns a string that is equal for all spellings of a path, and all symbolic links to it."""
    return str(path) if isinstance(path, Url) else os.path.realpath(path)


def appended(path: AnyPath, suffix: str) -> AnyPath:
    return path.parent / (path.name + suffix)


def is_file(path: AnyPath) -> bool:
    """Pipes count as files. So do dangling links, so that a lost file is reported when it is opened, not skipped."""
    return path.is_file() if isinstance(path, Url) else os.path.lexists(path) and not os.path.isdir(path)


def entries(folder: AnyPath) -> Entries:
    """Lists a folder. In a bucket, later questions about its files then cost no request."""
    if isinstance(folder, Url):
        return Entries(*folder.bucket.listing(folder.key))
    found = Entries([], [])
    with os.scandir(folder) as scan:
        for entry in scan:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a link loop
            (found.folders if is_folder else found.files).append(entry.name)
    return found


def has_subfolder(folder: AnyPath, name: str) -> bool:
    """In a bucket this lists `folder`, where `is_dir` would list the subfolder."""
    return name in entries(folder).folders if isinstance(folder, Url) else os.path.isdir(folder / name)


def map_paths(function: Callable[[AnyPath], _T], paths: Sequence[AnyPath], threads: int = MAX_THREADS) -> list[_T]:
    """Returns `function` of each path. If any is in a bucket, the calls run on threads, so that their waits overlap."""
    return in_parallel(function, paths, threads if any(map(is_remote, paths)) else 1)


def look_up(paths: Iterable[AnyPath], to_read: Iterable[AnyPath] = ()) -> None:
    """Asks about several files in a bucket at once, so that `is_file` and `file_at` need not wait for each in turn.

    The same round of requests fetches the starts of `to_read`, if they exist.
    """
    jobs: set[tuple[Callable[[str], object], str]]
    jobs = {(path.bucket.describe, path.key) for path in paths if isinstance(path, Url)}
    jobs |= {(path.bucket.peek, path.key) for path in to_read if isinstance(path, Url)}
    in_parallel(lambda job: job[0](job[1]), list(jobs))


def file_at(path: AnyPath) -> AnyFile:
    """Returns the current version of a file, which must exist."""
    return RemoteFile.at(path) if isinstance(path, Url) else LocalFile.at(path)


def sidecar(path: AnyPath) -> AnyFile | None:
    """Like `file_at`, but returns None if there is no such file. It is for optional files, such as an index."""
    return file_at(path) if is_file(path) else None


def listed_file(path: AnyPath, size: int, checksum: str) -> AnyFile:
    """Returns a file that a manifest lists. In a bucket this makes no request: the first read checks the size."""
    if isinstance(path, Url):
        return RemoteFile(path, size, checksum)
    file = LocalFile.at(path, "The manifest lists this file. Copy the whole folder, or prepare the corpus again.")
    if file.size != size:
        raise BadValueError(f"{path} has {file.size} bytes, but the manifest promises {size}. Copy it again.")
    return file
