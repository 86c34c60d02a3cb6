"""Cuts compact rows into chunks, for a sharding that splits the sequence. `row_format` describes both."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.samplers.compact.row_format import BITS, NUMBERS, RowFormat


def _segment_numbers(starts: Mask, length: NDArray[np.int32], form: RowFormat) -> dict[str, Ints]:
    """Returns what each chunk must know of the others, as `[rows, sides, chunks, n]`. `starts` is by slot."""
    found = np.append(np.flatnonzero(starts), starts.size)
    origins = np.arange(0, starts.size, form.seq_len).reshape(*starts.shape[:2], -1, 1)
    before = np.searchsorted(found, origins)
    count = before - before[:, :, :1]
    numbers = {"first_segment": count, "first_position": np.where(count > 0, origins - found[before - 1], 0)}
    if form.max_segments is not None:
        later = found.take(before[:, :, :1] + np.arange(form.max_segments + 1), mode="clip")
        numbers["cu_seqlens"] = np.minimum(later - origins[:, :, :1], length)
    return numbers


def cut_into_chunks(rows: NDArray[Any], whole: RowFormat, out: NDArray[Any], form: RowFormat) -> None:
    """`rows` have the format `whole`, and `out` gets the same rows in the format `form`."""
    rows, size = rows.reshape(len(rows), whole.sides, whole.width), form.seq_len
    out = out.reshape(len(rows), form.n_chunks, form.sides, form.width).swapaxes(1, 2)
    old = {part: rows[..., column] for part, column in whole.columns.items()}
    new = {part: out[..., column] for part, column in form.columns.items()}
    for part in old.keys() & {"tokens", "targets"}:
        new[part][:] = sliding_window_view(old[part], new[part].shape[-1], -1)[:, :, ::size]

    flags = {part: np.unpackbits(old[part].view(np.uint8), -1, whole.seq_len, "little") for part in old.keys() & BITS}
    for part, bits in flags.items():
        packed, new[part][:] = np.packbits(bits.reshape(*out.shape[:3], size), -1, "little"), 0
        new[part].view(np.uint8)[..., : packed.shape[-1]] = packed

    numbers: dict[str, Any] = {part: old[part].view(np.int32)[:, :, None] for part in old.keys() & NUMBERS}
    if "starts" in flags:
        numbers |= _segment_numbers(flags["starts"].view(bool), numbers["length"], form)
    if "length" in numbers:
        numbers["length"] = np.clip(numbers["length"] - size * np.arange(form.n_chunks)[:, None], 0, size)
    for part, values in numbers.items():
        new[part].view(np.int32)[:] = values
