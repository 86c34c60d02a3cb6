"""Derived indexes, kept in a cache folder so that data may be read-only and shared.

An entry that is stale, cut or damaged is built again. With nowhere to write, it stays in memory.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastloader.corpus.bundle import Arrays, read_bundle, write_bundle
from fastloader.corpus.storage import File

_VERSION = 1  # raise it when what any entry holds changes


def _folder() -> Path:
    if chosen := os.environ.get("FASTLOADER_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastloader")


def cached(kind: str, files: list[File], settings: Any, build: Callable[[], Arrays]) -> Arrays:
    """What `build` returns, which must depend only on the files and the settings."""
    name = hashlib.sha256(repr(([str(file.path) for file in files], settings)).encode()).hexdigest()
    stamp = hashlib.sha256(repr((_VERSION, name, files)).encode()).hexdigest()
    path = _folder() / f"{kind}-{name[:32]}.index"
    if (arrays := read_bundle(path, stamp)) is None:
        arrays = build()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bundle(path, stamp, arrays)
        except OSError as error:
            logging.getLogger("fastloader").warning(
                "Cannot cache an index in %s (%s). Set FASTLOADER_CACHE_DIR to keep it.", path.parent, error
            )
    return arrays
