"""Tokens with no header, as nanoGPT writes them."""

from typing import Any

import numpy as np

from fastloader.corpus.locations import AnyFile
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError

_NOT_TOKENS = (".txt", ".jsonl", ".json", ".csv", ".parquet", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".pkl", ".npz")


def _looks_like_uint32(file: AnyFile) -> bool:
    """Whether every second uint16 is near zero, as the upper halves of wider ids would be."""
    if file.size % 4 or file.size < 16:
        return False
    raw = file.read(0, 1024) + file.read(file.size // 8 * 4, 1024)
    low, high = np.frombuffer(raw, "<u2").reshape(-1, 2).max(axis=0)
    return bool(high == 0 < low or (high < 16 and low > 255))


def describe(format: str, file: AnyFile, dtype: np.dtype[Any] | None, **rest: Any) -> Shard:
    """A headerless file as a shard. With no `dtype` it is uint16, unless its content looks wider."""
    if dtype is None:
        if file.path.suffix.lower() in _NOT_TOKENS:
            raise BadValueError(f"{file.path} is not a token file. Turn text into tokens with `fastloader prepare`.")
        if _looks_like_uint32(file):
            raise BadValueError(
                f"{file.path} does not record its width, and looks like uint32: every second uint16 is near zero. "
                "Pass dtype='uint32', or dtype='uint16' if that is right."
            )
        dtype = np.dtype(np.uint16)
    if file.size % dtype.itemsize:
        raise BadValueError(
            f"{file.path} has {file.size} bytes, which is not a whole number of {dtype} tokens. "
            "Pass the right dtype=, or copy the file again if it was cut short."
        )
    return Shard(format, file, dtype, file.size // dtype.itemsize, **rest)
