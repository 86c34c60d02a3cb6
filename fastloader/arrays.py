"""Checks the arrays that make up a corpus, and samples and hashes them for saved states."""

import contextlib
import hashlib
import json
import struct
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.errors import INT32_MAX, INT32_MIN, BadTypeError, BadValueError

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

SCAN_TOKENS = 1 << 22  # tokens read at once in a pass over a corpus
_SAMPLES, _SAMPLE_TOKENS = 16, 64


def token_array(name: str, values: ArrayLike) -> NDArray[Any]:
    """Returns `values` as a flat, contiguous, aligned array of native integers. Copies only if necessary."""
    if isinstance(values, list) and values and type(values[0]) is int:
        with contextlib.suppress(struct.error, TypeError):  # three times as fast as NumPy, which first infers a dtype
            struct.pack_into(f"{len(values)}q", (packed := np.empty(len(values), np.int64)).data, 0, *values)
            return packed
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise BadValueError(f"{name} must be one flat sequence of integers: {error}") from None
    if array.size == 0 and array.ndim == 1:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise BadTypeError(f"{name} must hold integer ids, but its dtype is {array.dtype}.")
    if array.ndim != 1:
        remedy = "Flatten it."
        if sum(n > 1 for n in array.shape) > 1:
            remedy = (
                "If each row is a document, give the rows one by one, or flattened with their offsets. If each row is "
                "a frame of several codes, flattening would misalign the frames, since a row of a batch may start at "
                "any token: make one codebook the tokens, and attach all as a column with corpus.attach."
            )
        raise BadValueError(f"{name} must have one dimension, but has shape {array.shape}. {remedy}")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def as_int32(name: str, values: NDArray[Any]) -> NDArray[np.int32]:
    if values.size and not np.can_cast(values.dtype, np.int32):
        for value in values.min(), values.max():
            if not INT32_MIN <= value <= INT32_MAX:
                raise BadValueError(f"{name} holds {int(value)}, which does not fit int32. Check its dtype and values.")
    return values.astype(np.int32, copy=False)


def mask_array(name: str, values: ArrayLike, n_tokens: int) -> Mask:
    try:
        mask = np.asarray(values)
    except ValueError as error:
        raise BadValueError(f"{name} must be one flat sequence of 0 and 1: {error}") from None
    if mask.shape != (n_tokens,):
        raise BadValueError(f"{name} must have one entry for each of {n_tokens} tokens, not shape {mask.shape}.")
    if mask.dtype != bool and not np.all((mask == 0) | (mask == 1)):
        raise BadValueError(
            f"{name} holds values other than 0 and 1, such as {mask[(mask != 0) & (mask != 1)].tolist()[0]!r}, but a "
            "mask holds only those: give 1 for each token to learn. For weights, attach a column with "
            "corpus.attach({'weight': values}, per='target')."
        )
    return np.ascontiguousarray(mask, bool)


def check_offsets(name: object, offsets: Ints, n_tokens: int) -> Ints:
    """Checks that document offsets run from 0 to `n_tokens` without decreasing, and returns them."""
    remedy = "It must hold each document's start and then the total, for these tokens."
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != n_tokens:
        found = f"runs from {offsets[0]} to {offsets[-1]}" if len(offsets) else "is empty"
        raise BadValueError(f"{name} {found}, but there are {n_tokens} tokens. {remedy}")
    for at in range(0, len(offsets), SCAN_TOKENS):
        chunk = offsets[at : at + SCAN_TOKENS + 1]
        if (falls := chunk[1:] < chunk[:-1]).any():
            i = at + int(falls.argmax())
            raise BadValueError(f"{name} is out of order: entry {i} is {offsets[i]}, then {offsets[i + 1]}. {remedy}")
    return offsets


def offsets_array(name: str, values: ArrayLike, n_tokens: int) -> Ints:
    """Checks and copies a user's document offsets. Kernels trust them, so later edits must not reach them."""
    return check_offsets(name, token_array(name, values).astype(np.int64), n_tokens)


def sample_ranges(n: int) -> tuple[Ints, Ints]:
    """Returns the starts and lengths of the evenly spaced samples that a state takes from `n` values."""
    width = min(n, _SAMPLE_TOKENS)
    return np.array([(n - width) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]), np.full(_SAMPLES, width)


def digest_of(values: NDArray[Any] | list[Any]) -> str:
    """Returns a short digest of an integer array, independent of its dtype, or of a list that is plain JSON."""
    data = json.dumps(values).encode() if isinstance(values, list) else values.astype("<i8").tobytes()
    return hashlib.sha256(data).hexdigest()[:16]
