"""Turns a path, folder or glob into files, by the same rules on a disk and in a bucket.

These rules hold for every caller. A `Policy` adds what a caller makes of a folder, and which matches it wants.

- Globs have `*`, `?`, `[...]` and `**`, and are case-sensitive. Braces have no special meaning.
- A file or folder that exists is never a pattern, even if its name has brackets.
- A glob that ends in a slash matches folders, and means the files of each.
- Only a pattern that starts with a dot matches a hidden name, which is one that starts with a dot.
- Files are in natural order, so the order does not depend on the file system.
"""

import abc
import fnmatch
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar, cast

from fastloader.errors import FastloaderError, MissingFileError
from fastloader.io.paths import (
    AnyPath,
    Entries,
    PathLike,
    Paths,
    as_items,
    as_path,
    entries,
    has_subfolder,
    is_file,
    is_link,
    is_remote,
    map_paths,
    real_name,
)

_WILDCARD = re.compile(r"[*?[]")

_P = TypeVar("_P", bound=AnyPath)


class Policy(abc.ABC):
    """The choices that differ between callers of `list_files`."""

    @abc.abstractmethod
    def named(self, path: AnyPath) -> list[AnyPath]:
        """Returns the files that a path means when it is not a glob. Raises if it means none."""

    @abc.abstractmethod
    def matched(self, pattern: AnyPath, files: list[AnyPath]) -> list[AnyPath]:
        """Returns the files to use from a glob's matches, of which there is at least one."""

    def in_folder(self, path: AnyPath) -> list[AnyPath]:
        """Like `named`, for a path that was written as a folder."""
        return self.named(path)

    def is_literal(self, path: AnyPath) -> bool:
        """Whether a path with wildcards is known not to be a glob. This is asked before any folder is listed."""
        return is_file(path)


def names_folders(given: object) -> bool:
    """Whether a user's path ends in a slash, which parsing drops. `**/` means every file below, as `**` does."""
    return isinstance(given, str) and given.endswith("/") and given.rstrip("/").rpartition("/")[2] != "**"


def list_files(path: AnyPath, policy: Policy, *, folders: bool = False) -> list[AnyPath]:
    """Returns the files that one path, folder or glob means, in natural order. `folders` is from `names_folders`."""
    if not has_wildcards(path) or policy.is_literal(path) or not (found := matches(path, only_folders=folders)):
        return sorted(policy.in_folder(path) if folders else policy.named(path), key=natural_key)
    if not folders:
        return policy.matched(path, found)
    files = sorted((file for own in map_paths(policy.in_folder, found) for file in own), key=natural_key)
    policy.matched(path, files)  # for its warnings
    return files


def natural_key(path: object) -> tuple[list[str | int], str]:
    """A sort key that puts `shard2` before `shard10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(path)


def has_wildcards(path: AnyPath | str) -> bool:
    return bool(_WILDCARD.search(re.sub(r"^\w+://[^/]*", "", str(path))))  # an IPv6 host has brackets


def readable_entries(folder: AnyPath) -> Entries:
    """Like `entries`, but a local folder that is missing or unreadable counts as empty."""
    try:
        return entries(folder)
    except FastloaderError:  # from a bucket, where the cause may be an outage
        raise
    except OSError as error:
        if os.path.isdir(str(folder)) or isinstance(error, PermissionError):
            logging.getLogger("fastloader").warning(
                "Cannot look in %s (%s), so its files are left out. Allow access, or narrow the pattern.",
                folder,
                error.strerror,
            )
        return Entries([], [])


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in fnmatch.filter(names, pattern) if pattern.startswith(".") or not name.startswith(".")]


def walk(
    tops: Sequence[AnyPath], look: Callable[[AnyPath], Entries], *, once: bool
) -> Iterator[tuple[AnyPath, list[str]]]:
    """Yields each of `tops` and each folder below them that is not hidden, with the names of its files.

    `look` lists one folder. Links are followed, but not round a loop. If several names lead to a folder, it is yielded
    under each of them or, with `once`, under the first in natural order.
    """
    visited: set[str] = set()
    todo = [(top, visited) for top in sorted(tops, key=natural_key, reverse=True)]
    while todo:
        # A disk is walked depth first, to find that first name. A bucket has no links, so a level is listed at once.
        batch = []
        for _ in range(len(todo) if is_remote(tops[0]) else 1):
            folder, seen = todo.pop()
            if (real := real_name(folder)) not in seen:
                seen = seen if once else seen.copy()
                seen.add(real)
                batch.append((folder, seen))
        for (folder, seen), found in zip(batch, map_paths(look, [folder for folder, _ in batch]), strict=True):
            yield folder, found.files
            below = sorted(_matching(found.folders, "*"), key=lambda name: natural_key(name + "/"), reverse=True)
            todo += [(folder / name, seen) for name in below]


def _split_pattern(pattern: AnyPath) -> tuple[AnyPath, list[str]]:
    """Returns the part of a path that is taken literally, and the names after it."""
    root, rest = pattern, list[str]()
    while has_wildcards(root):
        root, rest = root.parent, [root.name, *rest]
    while rest and (not has_wildcards(rest[0]) or has_subfolder(root, rest[0])):
        root /= rest.pop(0)
    return root, rest


def matches(pattern: AnyPath, *, only_folders: bool = False) -> list[AnyPath] | None:
    """Returns the files that a glob matches, in natural order, or None if the path is not a glob. No match is an error.

    `glob.glob` would not serve even for a disk: it takes exponential time where links form loops.
    """
    root, rest = _split_pattern(pattern)
    if not rest:
        return None
    *middle, last = [*rest, "*"] if rest[-1] == "**" else rest
    folders, look = [root], functools.cache(readable_entries)

    def children(part: str, names: Callable[[Entries], list[str]]) -> list[AnyPath]:
        listed = zip(folders, map_paths(look, folders), strict=True)
        return [folder / name for folder, found in listed for name in _matching(names(found), part)]

    for part in middle:
        if part == "**":
            folders = [folder for folder, _ in walk(folders, look, once=True)]
        elif has_wildcards(part):
            folders = children(part, lambda found: found.folders)
        else:
            folders = [folder / part for folder in folders]
    if only_folders:
        files = children(last, lambda found: found.folders)
    elif has_wildcards(last) or is_remote(root):  # in a bucket, the listing also says which files lie beside a match
        files = children(last, lambda found: found.files)
    else:
        files = [folder / last for folder in folders if is_file(folder / last)]
    if not files:
        also = "" if is_remote(root) else " and the working folder"
        if only_folders:
            raise MissingFileError(f"{pattern}/ matches no folder. To match files, leave out the final slash.")
        raise MissingFileError(f"{pattern} matches no file. Check the pattern{also}.")
    return sorted(files, key=natural_key)


def without_repeats(files: Iterable[_P], seen: set[str]) -> list[_P]:
    """Keeps the first mention of each file, however it is spelled. `seen` collects the files of earlier calls."""
    real_folder, kept = functools.cache(real_name), []  # resolving a path costs a system call for each name in it
    for file in files:
        if (
            real := real_name(file) if is_link(file) else os.path.join(real_folder(file.parent), file.name)
        ) not in seen:
            seen.add(real)
            kept.append(file)
    return kept


def resolve_shards(paths: Paths, *, root: PathLike | None = None) -> list[Path]:
    """Returns the files that are named outright, in the order given, then each glob's matches in natural order.

    Each file appears once. Relative paths start at `root`. A missing file, or a glob that matches nothing, is an error.
    """
    base = Path() if root is None else as_path(root, "root")
    named, matched = [], []
    for item in as_items(paths):
        path = base / as_path(item, "paths")
        if path.is_file():
            named.append(path)
        elif not names_folders(item) and (found := matches(path)):
            matched += cast(list[Path], found)
        else:
            raise MissingFileError(f"{path} is not a file. Check the path; for a folder, give a glob.")
    return without_repeats(named + matched, set())
