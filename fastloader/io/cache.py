"""Caches arrays that are slow to derive from files, such as document offsets, in a folder apart from the data.

An entry is one file: a checksum, a JSON header, then the arrays aligned to 64 bytes. It is written under another name
and renamed, so several processes may write the same entry at once. An entry that is stale, truncated or damaged is
built again. If the folder is not writable, the arrays stay in memory.
"""

import contextlib
import hashlib
import json
import logging
import os
import struct
import uuid
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
from numpy.typing import NDArray

from fastloader.io.file import File
from fastloader.io.local import LocalFile

Arrays = dict[str, NDArray[Any]]

_VERSION = 2  # raise it whenever the contents of any entry change
_PREFIX = struct.Struct("<II")  # CRC-32 of all that follows the prefix, and the header's size


class CacheKey(NamedTuple):
    """Everything that an entry depends on. The `repr` of `settings` must be the same in every process."""

    files: Sequence[File]
    settings: Any


def cached(kind: str, key: CacheKey, build: Callable[[], Arrays]) -> Arrays:
    """Returns `build()`, from the cache if the files are unchanged. The arrays are mapped, so a host holds one copy."""
    if not all(file.has_version for file in key.files):
        return build()
    name = hashlib.sha256(repr(([file.name for file in key.files], key.settings)).encode()).hexdigest()
    stamp = hashlib.sha256(repr((_VERSION, name, key.files)).encode()).hexdigest()
    folder = os.environ.get("FASTLOADER_CACHE_DIR") or platformdirs.user_cache_dir("fastloader")
    path = Path(folder, f"{kind}-{name[:32]}.index")
    if (arrays := _read_entry(path, stamp)) is None:
        arrays = build()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _write_entry(path, stamp, arrays)
        except OSError as error:
            logging.getLogger("fastloader").warning(
                "Cannot cache an index in %s (%s). Set FASTLOADER_CACHE_DIR to keep it.", path.parent, error
            )
        else:
            del arrays  # reading checks every byte, so both copies would be in memory
            arrays = _read_entry(path, stamp) or build()
    return arrays


def _read_entry(path: Path, stamp: str) -> Arrays | None:
    """Returns the arrays, mapped, or None if the file is missing, truncated, damaged or has another stamp."""
    try:
        data = LocalFile.at(path).map()
        checksum, size = _PREFIX.unpack_from(data.data)
        header = json.loads(data[_PREFIX.size : _PREFIX.size + size].tobytes())
        if header["stamp"] != stamp or zlib.crc32(data[_PREFIX.size :].data) != checksum:
            return None
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None
    arrays, at = {}, _PREFIX.size + size
    for name, dtype, shape in header["arrays"]:
        at += -at % 64
        arrays[name] = np.ndarray(shape, dtype, data, at)
        at += arrays[name].nbytes
    return arrays


def _write_entry(path: Path, stamp: str, arrays: Arrays) -> None:
    listed = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps({"stamp": stamp, "arrays": listed}).encode()
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(bytes(_PREFIX.size) + header)
            checksum = zlib.crc32(header)
            for array in arrays.values():
                for data in bytes(-file.tell() % 64), array.reshape(-1).view(np.uint8).data:
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
            file.seek(0)
            file.write(_PREFIX.pack(checksum, len(header)))
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def joined_key(keys: Sequence[CacheKey | None]) -> CacheKey | None:
    """The key of several parts end to end, or None if any part has none."""
    if len(known := [key for key in keys if key is not None]) < len(keys):
        return None
    return CacheKey([file for key in known for file in key.files], [(len(key.files), key.settings) for key in known])
