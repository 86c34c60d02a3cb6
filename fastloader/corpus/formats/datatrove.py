"""datatrove: bare tokens in `.ds`, with optional `.ds.index`, `.ds.loss` and `.ds.metadata`."""

from pathlib import Path
from typing import Any

import numpy as np

from fastloader.corpus.arrays import Ints
from fastloader.corpus.formats import bare
from fastloader.corpus.shard import Shard, sidecar
from fastloader.corpus.storage import File
from fastloader.errors import BadValueError


def _read_offsets(index: File) -> Ints:
    return np.concatenate([np.zeros(1, np.int64), index.map().view(np.int64)])


def _stored_width(file: File, index: File | None, mask: File | None) -> int | None:
    if metadata := sidecar(Path(f"{file.path}.metadata")):
        _, bar, width = metadata.read(0, 1 << 14).partition(b"\n")[0].strip().rpartition(b"|")
        if bar and width not in (b"2", b"4"):
            raise BadValueError(f"{metadata.path} gives {width!r} bytes a token. Its first line must end in |2 or |4.")
        if bar:
            return int(width)
    n_tokens = mask.size if mask else 0
    if index and index.size:
        n_tokens = int.from_bytes(index.read(index.size - 8), "little")
    return next((width for width in (2, 4) if n_tokens * width == file.size), None)


def probe(file: File, dtype: np.dtype[Any] | None) -> Shard | None:
    index, mask = sidecar(Path(f"{file.path}.index")), sidecar(Path(f"{file.path}.loss"))
    if index is None and file.path.suffix.lower() != ".ds":
        return None
    if index and index.size % 8:
        raise BadValueError(f"{index.path} has {index.size} bytes, no whole number of 8-byte ends. Copy it again.")
    if width := _stored_width(file, index, mask):
        dtype = np.dtype(f"u{width}")
    return bare.describe("datatrove", file, dtype, index=index, read_index=_read_offsets, mask=mask)
