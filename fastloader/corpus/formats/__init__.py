"""The token formats that open in place. Each module's `probe` gives a `Shard`, or None if the file is not its own."""

from typing import Any

import numpy as np

from fastloader.corpus.formats import bare, datatrove, llmc, megatron, native, npy, olmo
from fastloader.corpus.locations import AnyPath, file_at
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError

# Sidecars and magic numbers come first, extensions last.
_FORMATS = (megatron, npy, llmc, datatrove, olmo)

TOKEN_SUFFIXES = (".bin", ".npy", ".ds")
SIDECAR_SUFFIXES = (
    ".idx",
    ".index",
    ".loss",
    ".metadata",
    ".csv.gz",
    ".offsets.npy",
    ".mask",
    ".json",
    ".pkl",
    ".origins.parquet",
)


def _open_file(path: AnyPath, dtype: np.dtype[Any] | None) -> Shard:
    file = file_at(path)
    shard: Shard | None = next(filter(None, (module.probe(file, dtype) for module in _FORMATS)), None)
    return shard or bare.describe("bare", file, dtype)


def open_shards(path: AnyPath, dtype: np.dtype[Any] | None) -> list[Shard]:
    """One shard for a token file, and any number for a split of a prepared folder."""
    shards = native.open_split(path) or [_open_file(path, dtype)]
    if dtype is not None and dtype != shards[0].dtype:
        raise BadValueError(f"{path} is stored as {shards[0].dtype}, but dtype={dtype} was given. Leave dtype out.")
    return shards
