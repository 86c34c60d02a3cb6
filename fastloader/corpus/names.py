"""What the names of the files that a folder or glob gives say about them: held-out data, strays and orphans."""

import os
import re
from collections.abc import Sequence

from fastloader.corpus import manifest as layout
from fastloader.corpus.formats import TOKEN_SUFFIXES
from fastloader.corpus.locations import AnyPath
from fastloader.errors import BadValueError

_HELD_OUT = re.compile(
    r"(?<![a-z])(val|valid|validation|test|testing|dev|eval|evaluation|held[-_]?out|hold[-_]?out)(?:set)?(?![a-z])"
)
_UNFINISHED = (".tmp", ".part", ".partial", ".incomplete", ".crdownload", ".gstmp", ".aria2", ".lock", ".bak", "~")
_NOTES = (".md", ".rst", ".html", ".log", ".yaml", ".yml", ".toml", ".py", ".sh", ".md5", ".sha256", ".crc", ".dvc")
_NOTE_NAMES = ("readme", "license", "licence", "copying", "notice", "_success", "md5sums", "sha256sums")
_TOKENS_OF_SIDECAR = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds"}


def held_out_among(files: Sequence[AnyPath]) -> tuple[str, AnyPath] | None:
    """A word such as "val" and a file whose path has it, if some other file has no such word."""
    if len(files) < 2:
        return None
    paths = [str(file) for file in files]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - `commonpath` would mangle a URL
    words = [set(_HELD_OUT.findall(path[start:].lower())) for path in paths]
    shared = set.intersection(*words)  # part of the dataset's name
    held = [(min(own - shared), file) for own, file in zip(words, files, strict=True) if own != shared]
    return min(held, key=lambda pair: (pair[0], str(pair[1]))) if 0 < len(held) < len(files) else None


def unused_sidecar(listing: Sequence[AnyPath]) -> str | None:
    """A warning, if a folder holds an index or mask that will not be read: a shard may be missing, or renamed."""
    names = {path.name: path for path in listing}
    for name in sorted(names):
        for suffix, own in _TOKENS_OF_SIDECAR.items():
            if name.endswith(suffix) and (tokens := name.removesuffix(suffix) + own) not in names:
                return (
                    f"{names[name]} belongs to {tokens}, which is missing. Copy that too or, to do without it, name "
                    "the token files with a glob."
                )
        for suffix in layout.OFFSETS, layout.MASK:
            stem = name.removesuffix(suffix)
            if stem != name and stem not in layout.SPLITS and stem + layout.TOKENS in names:
                return (
                    f"{names[name]} is not read, since only the splits of a prepared folder have such files. Restore "
                    "the folder's file names or, to read bare tokens, name the token files with a glob."
                )
    return None


def refuse_strays(pattern: AnyPath, files: Sequence[AnyPath]) -> None:
    """Refuses a glob that also matches leftovers or notes. Their content can pass for tokens, or for bytes."""
    names = [file.name.lower() for file in files]
    any_finished = not all(name.endswith(_UNFINISHED) for name in names)
    any_tokens = any(name.endswith(TOKEN_SUFFIXES) for name in names)
    for file, name in zip(files, names, strict=True):
        if name.endswith(TOKEN_SUFFIXES):
            continue
        is_note = name.endswith(_NOTES) or name.startswith(_NOTE_NAMES)
        if (any_finished and name.endswith(_UNFINISHED)) or (any_tokens and is_note):
            raise BadValueError(
                f"{pattern} matches {file}, which by its name is not a finished token file. Narrow the pattern or, "
                "if that file is meant, pass a list of the files."
            )
