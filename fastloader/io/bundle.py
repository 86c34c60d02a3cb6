"""Named arrays in one checksummed file. A damaged or partly written file is ignored.

The file holds a checksum, a JSON header, then the arrays aligned to 64 bytes. It is written under another
name and renamed, so several processes may write the same one at once.
"""

import contextlib
import json
import struct
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.io.local import File

Arrays = dict[str, NDArray[Any]]

_PREFIX = struct.Struct("<II")  # CRC-32 of all that follows the prefix, and the header's size


def read_bundle(path: Path, stamp: str) -> Arrays | None:
    """The arrays, mapped. None if the file is missing, truncated, damaged or has another stamp."""
    try:
        data = File.at(path).map()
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


def write_bundle(path: Path, stamp: str, arrays: Arrays) -> None:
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
