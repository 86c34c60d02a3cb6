"""Derived indexes, kept in a cache folder so that data may be read-only and shared.

An entry that is stale, truncated or damaged is built again. If the folder is not writable, it stays in memory.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from fastloader.io.bundle import Arrays, read_bundle, write_bundle
from fastloader.io.locations import AnyFile

_VERSION = 2  # raise it whenever the contents of any entry change


class CacheKey(NamedTuple):
    """All that an entry depends on. The `repr` of `settings` must be the same in every process."""

    files: Sequence[AnyFile]
    settings: Any


def cached(kind: str, key: CacheKey, build: Callable[[], Arrays]) -> Arrays:
    """What `build` returns, from the cache if the files are unchanged. It is mapped, so processes share it."""
    name = hashlib.sha256(repr(([str(file.path) for file in key.files], key.settings)).encode()).hexdigest()
    stamp = hashlib.sha256(repr((_VERSION, name, key.files)).encode()).hexdigest()
    folder = os.environ.get("FASTLOADER_CACHE_DIR") or platformdirs.user_cache_dir("fastloader")
    path = Path(folder, f"{kind}-{name[:32]}.index")
    if (arrays := read_bundle(path, stamp)) is None:
        arrays = build()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bundle(path, stamp, arrays)
        except OSError as error:
            logging.getLogger("fastloader").warning(
                "Cannot cache an index in %s (%s). Set FASTLOADER_CACHE_DIR to keep it.", path.parent, error
            )
        else:
            del arrays  # reading checks every byte, so both copies would be in memory
            arrays = read_bundle(path, stamp) or build()
    return arrays
