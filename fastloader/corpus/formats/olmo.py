"""OLMo and Dolma: bare tokens named `.npy`, with documents in an optional `.csv.gz`."""

import csv
import dataclasses
import gzip
import io
import zlib
from array import array

import numpy as np

from fastloader.arrays import Ints, check_offsets
from fastloader.corpus.documents import Documents
from fastloader.corpus.formats import bare, masks
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.cache import CacheKey
from fastloader.io.paths import AnyFile, sidecar

FORMAT = "OLMo"


def _read_offsets(index: AnyFile) -> Ints:
    offsets = array("q", [0])
    with gzip.open(io.BytesIO(index.read()), "rt", encoding="utf-8-sig", errors="replace", newline="") as text:
        rows = csv.reader(text)
        try:
            for row in rows:
                if any(cell.strip() for cell in row):
                    start, stop = map(int, row[:2])
                    if start != offsets[-1]:
                        raise ValueError(f"a document starts at {start}, but the last ended at {offsets[-1]}")
                    offsets.append(stop)
        except (ValueError, OverflowError, EOFError, OSError, csv.Error, zlib.error) as error:
            raise BadValueError(
                f"{index.path}, line {rows.line_num}: {error}. Each line must start with a document's start and "
                "end, in order. Copy it again, or move it away and pass eos_id=."
            ) from None
    return np.array(offsets, np.int64)


class _Index(Documents):
    """The `.csv.gz` file, which can only be read whole."""

    def __init__(self, file: AnyFile, n_tokens: int) -> None:
        self._file, self._n_tokens, self.is_remote = file, n_tokens, file.is_remote
        self.cache_key, self.approximate_count = CacheKey([file], ("parsed", n_tokens)), file.size // 8

    def _load(self) -> Ints:
        return check_offsets(self._file.path, _read_offsets(self._file), self._n_tokens)


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    if file.path.suffix.lower() != ".npy":
        return None
    if (tokens := masks.path_of_tokens(file.path)) and (hints.dtype is None or hints.dtype.itemsize > 1):
        raise BadValueError(f"{file.path} is a loss mask, not tokens. Open {tokens}, which will use it.")
    index, mask, stored = sidecar(file.path.with_suffix(".csv.gz")), masks.mask_beside(file), None
    if mask and hints.dtype is None:  # the mask counts the tokens
        stored = next((np.dtype(f"u{width}") for width in (2, 4) if mask.size * width == file.size), None)
    shard = bare.describe(FORMAT, file, hints, stored, index=index, mask=mask)
    return dataclasses.replace(shard, documents=_Index(index, shard.n_tokens) if index else None)
