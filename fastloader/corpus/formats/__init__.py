"""The token formats that open in place. Each module's `probe` gives a `Shard`, or None if the file is not its own."""

from typing import Any

import numpy as np

from fastloader.corpus.formats import bare, datatrove, llmc, megatron, native, npy, olmo
from fastloader.corpus.locations import AnyPath, file_at
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError

# Sidecars and magic numbers come first, extensions last.
_FORMATS = (native, megatron, npy, llmc, datatrove, olmo)

TOKEN_SUFFIXES = (".bin", ".npy", ".ds")
SIDECAR_SUFFIXES = (".idx", ".index", ".loss", ".metadata", ".csv.gz", ".offsets.npy", ".mask", ".json", ".pkl")


def open_shard(path: AnyPath, dtype: np.dtype[Any] | None) -> Shard:
    file = file_at(path)
    shard: Shard | None = next(filter(None, (module.probe(file, dtype) for module in _FORMATS)), None)
    if shard is None:
        return bare.describe("bare", file, dtype)
    if dtype is not None and dtype != shard.dtype:
        raise BadValueError(f"{path} is stored as {shard.dtype}, but dtype={dtype} was given. Leave dtype out.")
    return shard
