"""NumPy `.npy`: one dimension is a sequence of tokens, and two are documents of one length."""

import io
import math
import tokenize
from typing import Any

import numpy as np

from fastloader.corpus.formats.masks import mask_beside
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile

MAGIC = b"\x93NUMPY"


def parse_header(file: AnyFile) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The array's shape, whether it is in Fortran order, its dtype, and where its data starts."""
    head = file.read(0, 1024)  # enough, unless the writer padded the header far more than NumPy does
    stream = io.BytesIO(head if b"\n" in head[12:] else file.read(0, 1 << 14))
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(stream)
    except (ValueError, TypeError, IndexError, SyntaxError, Warning, RecursionError, tokenize.TokenError) as error:
        raise BadValueError(f"{file.path} has a damaged NumPy header ({error}). Copy it again.") from None
    if min(shape, default=0) < 0:
        raise BadValueError(f"{file.path} has a damaged NumPy header (its shape is {shape}). Copy it again.")
    return shape, fortran, dtype, stream.tell()


def read_header(file: AnyFile) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """The shape and dtype of an integer array, and where its data starts."""
    shape, fortran, dtype, start = parse_header(file)
    aligned = start % max(1, dtype.itemsize) == 0
    if dtype.kind not in "iu" or not dtype.isnative or len(shape) not in (1, 2) or fortran or not aligned:
        raise BadValueError(
            f"{file.path} holds {dtype.str} of shape {shape}{' in Fortran order' if fortran else ''}. Save "
            "little-endian integers in C order, with one or two dimensions."
        )
    return shape, dtype, start


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    if file.read(0, 6) != MAGIC:
        return None
    shape, stored, start = read_header(file)
    doc_len = shape[1] if len(shape) == 2 else None
    return Shard("npy", file, stored, math.prod(shape), start, doc_len=doc_len, mask=mask_beside(file))
