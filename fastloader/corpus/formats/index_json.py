"""Reads `index.json`, which lists the shards of a Mosaic MDS folder, or the chunks of a LitData folder."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from fastloader.corpus.formats.samples import damaged
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError, FastloaderError, MissingFileError, file_errors
from fastloader.io.paths import AnyFile, AnyPath, file_at, is_file

NAME = "index.json"
_OWN_KEYS = re.compile(r'"(chunk_bytes|raw_data)"\s*:')  # they show what a file is even if it was cut short


def read_index(folder: AnyPath) -> dict[str, Any] | None:
    """Returns None if the folder has no such file, or one of another tool."""
    with file_errors(path := folder / NAME):
        text = path.read_bytes() if path.is_file() else b""
    if not _OWN_KEYS.search(text.decode(json.detect_encoding(text), "ignore")):
        return None
    with checked(path):
        return {**json.loads(text)}


@contextlib.contextmanager
def checked(path: AnyPath) -> Iterator[None]:
    """Reports an entry of the index that is missing, or of the wrong type, as damage."""
    try:
        yield
    except FastloaderError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadValueError(f"{path} is damaged ({error!r}). Copy it, or write the dataset, again.") from None


def missing(path: AnyPath) -> MissingFileError:
    return MissingFileError(f"{path} is missing, but {NAME} lists it. Copy the whole folder.")


def listed_file(path: AnyPath, size: int, format: str) -> AnyFile:
    if not is_file(path):
        raise missing(path)
    if (file := file_at(path)).size != size:
        raise damaged(path, format, f"it has {file.size} bytes, but {NAME} promises {size}")
    return file


def counted(shard: Shard, n_samples: int) -> Shard:
    """Refuses a shard that has the right size but belongs to another index."""
    if shard.documents and (n := shard.documents.count) != n_samples:
        raise damaged(shard.file.path, shard.format, f"it has {n} samples, but {NAME} promises {n_samples}")
    return shard
