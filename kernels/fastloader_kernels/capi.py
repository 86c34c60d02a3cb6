"""Entry points for C. They check their arguments, return a status code and never take the GIL.

`fastloader.h`, in `get_include()`, declares them.
"""

import functools
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import carray

from fastloader_kernels._compile import helper
from fastloader_kernels._machine import pointer
from fastloader_kernels.audio import pool_matrix_into
from fastloader_kernels.cores import pack_rows_into
from fastloader_kernels.pieces import PIECE
from fastloader_kernels.rows import gather_windows_into

__all__ = ["address", "get_include"]

_OK, _BAD_ARGUMENT, _OUT_OF_RANGE, _ID_OVERFLOW = range(4)
_TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")


@helper
def _usable(address: int, itemsize: int) -> bool:
    return address != 0 and address % itemsize == 0


@helper
def _gather(
    like: Any, tokens: int, n_tokens: int, starts: int, n_rows: int, seq_len: int, inputs: int, targets: int
) -> int:
    pointers = _usable(tokens, like.itemsize) and _usable(starts, 8)
    if not (pointers and _usable(inputs, 4) and _usable(targets, 4)) or min(n_tokens, n_rows, seq_len - 1) < 0:
        return _BAD_ARGUMENT
    where = carray(pointer(starts), n_rows, np.int64)
    for start in where:
        if start < 0 or start >= n_tokens - seq_len:
            return _OUT_OF_RANGE
    x = carray(pointer(inputs), (n_rows, seq_len), np.int32)
    y = carray(pointer(targets), (n_rows, seq_len), np.int32)
    failed = gather_windows_into(carray(pointer(tokens), n_tokens, like.dtype), where, x, y)
    return _OK if failed < 0 else _ID_OVERFLOW


@helper
def _pack(
    like: Any, tokens: int, n_tokens: int, pieces: int, n_pieces: int, n_rows: int, seq_len: int, out: int
) -> int:
    pointers = _usable(tokens, like.itemsize) and _usable(pieces, 8) and _usable(out, 8)
    if not pointers or min(n_tokens - 1, n_pieces, n_rows, seq_len - 1) < 0:
        return _BAD_ARGUMENT
    fields = carray(pointer(out), 5, np.int64)
    for i in range(5):
        if not _usable(fields[i], 4 if i < 4 else 1):
            return _BAD_ARGUMENT
    given = carray(pointer(pieces), n_pieces, PIECE)
    row, used = -1, 0
    for piece in given:
        if piece["row"] == row + 1:
            row, used = row + 1, 0
        if piece["row"] != row or row < 0 or piece["pad_id"] != np.int32(piece["pad_id"]):
            return _BAD_ARGUMENT
        start, length = piece["start"], piece["length"]
        if start < 0 or length < 0 or length > seq_len - used or start >= n_tokens - length:
            return _OUT_OF_RANGE
        used += length
    if row != n_rows - 1:
        return _BAD_ARGUMENT
    shape = (n_rows, seq_len)
    failed = pack_rows_into(
        carray(pointer(tokens), n_tokens, like.dtype),
        given,
        carray(pointer(fields[0]), shape, np.int32),
        carray(pointer(fields[1]), shape, np.int32),
        carray(pointer(fields[2]), shape, np.int32),
        carray(pointer(fields[3]), shape, np.int32),
        carray(pointer(fields[4]), shape, np.bool_),
    )
    return _OK if failed < 0 else _ID_OVERFLOW


def _pool_matrix(bounds: int, n_rows: int, n_frames: int, n_latents: int, out: int) -> int:
    if not (_usable(bounds, 4) and _usable(out, 4)) or min(n_rows, n_frames - 1, n_latents - 1) < 0:
        return _BAD_ARGUMENT
    edges = carray(pointer(bounds), (n_rows, n_frames + 1), np.int32)
    for i in range(n_rows):
        for j in range(n_frames):
            if not 0 <= edges[i, j] < edges[i, j + 1] <= n_latents:
                return _OUT_OF_RANGE
    pool_matrix_into(edges, carray(pointer(out), (n_rows, n_frames, n_latents), np.float32))
    return _OK


@functools.cache
def _compiled(name: str, dtype: str) -> Any:
    word, status = numba.types.int64, numba.types.int32  # pointers travel as 64-bit integers
    if name == "pool_matrix":
        return numba.cfunc(status(*[word] * 5), error_model="numpy")(_pool_matrix)
    body, scalar = _gather if name == "gather_windows" else _pack, np.dtype(dtype).type

    def entry(a: int, b: int, c: int, d: int, e: int, f: int, g: int) -> int:
        return body(carray(pointer(a), 0, scalar), a, b, c, d, e, f, g)

    return numba.cfunc(status(*[word] * 7), error_model="numpy")(entry)


def address(name: str, dtype: Any = np.uint16) -> int:
    """The address of "gather_windows", "pack_rows" or "pool_matrix", valid until the interpreter exits.

    `dtype` is that of the tokens which the first two will be given.
    """
    if name not in ("gather_windows", "pack_rows", "pool_matrix"):
        raise ValueError(f"name must be 'gather_windows', 'pack_rows' or 'pool_matrix', not {name!r}.")
    if np.dtype(dtype).name not in _TOKEN_DTYPES:
        raise ValueError(f"dtype must be one of {_TOKEN_DTYPES}, not {np.dtype(dtype).name}.")
    return int(_compiled(name, np.dtype(dtype).name).address)


def get_include() -> str:
    """The folder that holds `fastloader.h`."""
    return str(Path(__file__).with_name("include"))
