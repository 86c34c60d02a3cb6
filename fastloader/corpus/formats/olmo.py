"""OLMo and Dolma: bare tokens named `.npy`, with documents in an optional `.csv.gz`."""

import csv
import dataclasses
import gzip
import io
import zlib
from array import array
from typing import Any

import numpy as np

from fastloader.corpus.arrays import Ints
from fastloader.corpus.formats import bare
from fastloader.corpus.indexes import ParsedFile
from fastloader.corpus.locations import AnyFile, sidecar
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError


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


def probe(file: AnyFile, dtype: np.dtype[Any] | None) -> Shard | None:
    if file.path.suffix.lower() != ".npy":
        return None
    index = sidecar(file.path.with_suffix(".csv.gz"))
    shard = bare.describe("OLMo", file, dtype, index=index)
    return dataclasses.replace(shard, documents=ParsedFile(index, _read_offsets, shard.n_tokens) if index else None)
