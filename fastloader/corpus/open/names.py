"""Checks the names of the files that a folder or glob gave, for missing shards, unused indexes and stray files."""

import re
from collections import Counter
from collections.abc import Sequence

from fastloader.corpus.formats import TOKEN_SUFFIXES
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyPath

_NUMBERED = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)(.*)")
_UNFINISHED = (".tmp", ".part", ".partial", ".incomplete", ".crdownload", ".gstmp", ".aria2", ".lock", ".bak", "~")
_NOTES = (".md", ".rst", ".html", ".log", ".yaml", ".yml", ".toml", ".py", ".sh", ".md5", ".sha256", ".crc", ".dvc")
_NOTE_NAMES = ("readme", "license", "licence", "copying", "notice", "_success", "md5sums", "sha256sums")
_TOKENS_OF_SIDECAR = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds"}


def missing_shards(files: Sequence[AnyPath]) -> str | None:
    """Returns a warning if a folder's files are numbered as in 00001-of-00003, and some are not there."""
    matches = (_NUMBERED.fullmatch(file.name) for file in files if "of" in file.name)
    for (before, total, after), n in Counter(match.group(1, 3, 4) for match in matches if match).items():
        if n < int(total):
            return (
                f"{files[0].parent} has only {n} of the {int(total)} files named {before}N-of-{total}{after}. Copy the "
                "others too or, to do without them, name the token files with a glob."
            )
    return None


def unused_sidecar(listing: Sequence[AnyPath]) -> str | None:
    """Returns a warning if a folder holds an index or mask that will not be read: a shard may be lost or renamed."""
    names = {path.name: path for path in listing}
    for name in sorted(names):
        for suffix, own in _TOKENS_OF_SIDECAR.items():
            if name.endswith(suffix) and (tokens := name.removesuffix(suffix) + own) not in names:
                return (
                    f"{names[name]} belongs to {tokens}, which is missing. Copy that too or, to do without it, name "
                    "the token files with a glob."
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
        is_stray = name.endswith(_NOTES) or name.startswith(_NOTE_NAMES)
        is_stray |= any(f"{suffix}." in name for suffix in TOKEN_SUFFIXES)  # a download's second or partial copy
        if (any_finished and name.endswith(_UNFINISHED)) or (any_tokens and is_stray):
            raise BadValueError(
                f"{pattern} matches {file}, which by its name is not a finished token file. Narrow the pattern or, "
                "if that file is meant, pass a list of the files."
            )
