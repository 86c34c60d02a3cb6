"""datatrove: bare tokens in `.ds`, with optional `.ds.index`, `.ds.loss` and `.ds.metadata`."""

import dataclasses

import numpy as np

from fastloader.corpus.formats import bare
from fastloader.corpus.indexes import OffsetsFile
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile, appended, sidecar

FORMAT = "datatrove"


def _stored_width(file: AnyFile, index: AnyFile | None, mask: AnyFile | None) -> int | None:
    if metadata := sidecar(appended(file.path, ".metadata")):
        first, count, *_ = *metadata.read(0, 1 << 14).splitlines(), b"", b""
        _, bar, width = first.strip().rpartition(b"|")
        if bar and width not in (b"2", b"4"):
            raise BadValueError(f"{metadata.path} gives {width!r} bytes a token. Its first line must end in |2 or |4.")
        if bar and not index and count.strip().isdigit() and (size := int(count) * int(width)) != file.size:
            raise BadValueError(
                f"{file.path} has {file.size} bytes, but {metadata.path} promises {size}. Copy it again."
            )
        if bar:
            return int(width)
    n_tokens = mask.size if mask else 0
    if index and index.size:
        n_tokens = int.from_bytes(index.read(index.size - 8), "little")
    return next((width for width in (2, 4) if n_tokens * width == file.size), None)


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    index, mask = sidecar(appended(file.path, ".index")), sidecar(appended(file.path, ".loss"))
    if index is None and file.path.suffix.lower() != ".ds":
        return None
    if index and index.size % 8:
        raise BadValueError(f"{index.path} has {index.size} bytes, not a whole number of 8-byte ends. Copy it again.")
    if file.size == 0 and index and any(index.read(max(0, index.size - 8))):
        raise BadValueError(f"{file.path} is empty, but {index.path} lists documents. Copy it again.")
    width = _stored_width(file, index, mask)
    shard = bare.describe(FORMAT, file, hints, np.dtype(f"u{width}") if width else None, index=index, mask=mask)
    documents = OffsetsFile(index, 0, index.size // 8, shard.n_tokens, ends_only=True) if index else None
    return dataclasses.replace(shard, documents=documents)
