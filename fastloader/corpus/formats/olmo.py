"""OLMo and Dolma: bare tokens named `.npy`, with documents in an optional `.csv.gz`."""

import csv
import gzip
import io
import zlib
from array import array
from typing import Any

import numpy as np

from fastloader.corpus.arrays import Ints
from fastloader.corpus.formats import bare
from fastloader.corpus.shard import Shard, sidecar
from fastloader.corpus.storage import File
from fastloader.errors import BadValueError


def _read_offsets(index: File) -> Ints:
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


def probe(file: File, dtype: np.dtype[Any] | None) -> Shard | None:
    if file.path.suffix.lower() != ".npy":
        return None
    index = sidecar(file.path.with_suffix(".csv.gz"))
    return bare.describe("OLMo", file, dtype, index=index, read_index=_read_offsets)
