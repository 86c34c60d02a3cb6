"""Turns what users type for a set of local files into paths, in an order that does not depend on the file system."""

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastloader.errors import MissingFileError
from fastloader.io.paths import PathLike, Paths, as_items, as_path


def natural_key(path: object) -> tuple[list[str | int], str]:
    """Sorts `shard2` before `shard10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(path)


def _has_marks(path: Path | str) -> bool:
    return any(mark in str(path) for mark in "*?[")


def is_glob(path: Path) -> bool:
    """A file or folder that exists is never a pattern, even if its name has brackets."""
    return _has_marks(path) and not os.path.exists(path) and (_has_marks(path.name) or is_glob(path.parent))


def _folders_within(tops: list[Path]) -> Iterator[Path]:
    """`tops` and the folders below them that are not hidden. Links are followed, but each folder is visited once."""
    seen, todo = set(), sorted(tops, key=natural_key, reverse=True)
    while todo:
        folder = todo.pop()
        try:
            status = folder.stat()
            if (identity := (status.st_dev, status.st_ino)) in seen:
                continue
            seen.add(identity)
            with os.scandir(folder) as entries:
                names = [e.name for e in entries if not e.name.startswith(".") and _is_folder(e)]
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            logging.getLogger("fastloader").warning(
                "Cannot look in %s (%s), so its files are left out. Allow access, or narrow the pattern.",
                folder,
                error.strerror,
            )
            continue
        yield folder
        # In natural order, so that which name a linked folder goes by does not depend on the file system.
        todo += [folder / name for name in sorted(names, key=lambda name: natural_key(name + "/"), reverse=True)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a link to itself


def _expand(parts: tuple[str, ...], root: Path) -> list[Path]:
    """Like `glob.glob` with `recursive=True`, which takes exponential time where links form loops."""
    if "**" not in parts:
        return [root / name for name in glob.glob(os.path.join(*parts), root_dir=root)] if parts else [root]
    at = parts.index("**")
    rest = tuple(itertools.dropwhile("**".__eq__, parts[at:])) or ("*",)
    folders = _folders_within(_expand(parts[:at], root))
    return list(dict.fromkeys(path for folder in folders for path in _expand(rest, folder)))


def matches(pattern: Path, root: Path = Path()) -> list[Path]:
    """The files that a glob matches, in natural order, with any dangling links. No match is an error."""
    literal = next((up for up in pattern.parents if _has_marks(up) and os.path.isdir(root / up)), Path())
    found = _expand(pattern.parts[len(literal.parts) :], root / literal)
    if not (files := [path for path in found if not os.path.isdir(path)]):
        raise MissingFileError(f"{root / pattern} matches no file. Check the pattern and the working folder.")
    return sorted(files, key=natural_key)


def without_repeats(paths: Iterable[Path]) -> list[Path]:
    """Keeps the first mention of each file, however it is spelled."""
    unique: dict[str, Path] = {}
    for path in paths:
        unique.setdefault(os.path.realpath(path), path)
    return list(unique.values())


def resolve_shards(paths: Paths, *, root: PathLike | None = None) -> list[Path]:
    """The files named outright, in their order, then each glob's matches in natural order, without repeats.

    Relative paths start at `root`. A missing file, or a glob that matches nothing, is an error.
    """
    base = Path() if root is None else as_path(root, "root")
    named, matched = [], []
    for path in [as_path(item, "paths") for item in as_items(paths)]:
        if (base / path).is_file():
            named.append(base / path)
        elif is_glob(path):
            matched += matches(path, base)
        else:
            raise MissingFileError(f"{base / path} is not a file. Check the path; for a folder, give a glob.")
    return without_repeats(named + matched)
