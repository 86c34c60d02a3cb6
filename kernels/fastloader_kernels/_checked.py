"""The public functions: each checks its arguments, allocates the result and runs a kernel."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader_kernels.audio import frame_boundaries_into, pool_matrix_into
from fastloader_kernels.columns import as_bytes, repeat_entries_into
from fastloader_kernels.cores import copy_entries_into
from fastloader_kernels.order import MAX_SIZE, derive_key, permute_into
from fastloader_kernels.packing import OVERFLOWS, Plan, build_index, locate_packed
from fastloader_kernels.patterns import match_pattern_into
from fastloader_kernels.pieces import locate, segments_of
from fastloader_kernels.rows import fill_rows, gather_windows_into, packed_fields

_INT32 = -(2**31), 2**31 - 1


def _number(name: str, value: int, low: int, high: int = MAX_SIZE) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}.")
    return value


def _integers(name: str, values: ArrayLike, ndim: int | None = None) -> NDArray[Any]:
    array = np.asarray(values)
    if array.dtype.kind not in "iu":
        if array.size:
            raise TypeError(f"{name} must hold integers, not {array.dtype}.")
        array = array.astype(np.int64)
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension(s), not shape {array.shape}.")
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])


def _within(
    name: str, values: ArrayLike, low: int, high: int, ndim: int | None = None, dtype: Any = np.int64
) -> NDArray[Any]:
    array = _integers(name, values, ndim)
    if array.size:
        _number(f"Each of {name}", int(array.min()), low, high)
        _number(f"Each of {name}", int(array.max()), low, high)
    return array.astype(dtype, copy=False)


def _permute(indices: ArrayLike, n: int, seed: int, epoch: int, inverse: bool) -> NDArray[np.int64]:
    array = _within("indices", indices, 0, _number("n", n, 1) - 1)
    key = derive_key(np.uint64(_number("seed", seed, 0, 2**64 - 1)), _number("epoch", epoch, 0))
    out = np.empty(array.shape, np.int64)
    permute_into(array.reshape(-1), int(n), np.uint64(key), inverse, out.reshape(-1))
    return out


def permute(indices: ArrayLike, n: int, *, seed: int = 0, epoch: int = 0) -> NDArray[np.int64]:
    """Maps each index through the permutation of `range(n)` for this seed and epoch, without building a table."""
    return _permute(indices, n, seed, epoch, False)


def unpermute(indices: ArrayLike, n: int, *, seed: int = 0, epoch: int = 0) -> NDArray[np.int64]:
    """The inverse of `permute`."""
    return _permute(indices, n, seed, epoch, True)


def gather_windows(tokens: ArrayLike, starts: ArrayLike, seq_len: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns int32 `inputs` and `targets`, `[len(starts), seq_len]`. The targets start one token later."""
    source = _integers("tokens", tokens, 1)
    seq_len = _number("seq_len", seq_len, 1, len(source) - 1)
    where = _within("starts", starts, 0, len(source) - seq_len - 1, 1)
    inputs, targets = np.empty((2, len(where), seq_len), np.int32)
    if (row := gather_windows_into(source, where, inputs, targets)) >= 0:
        raise ValueError(f"The window of tokens at {where[row]} holds an id that does not fit int32.")
    return inputs, targets


def plan_packing(
    doc_offsets: ArrayLike, seq_len: int, *, overflow: str = "split", max_segments: int | None = None
) -> Plan:
    """Plans best-fit-decreasing rows for the documents `doc_offsets[i]:doc_offsets[i + 1]`.

    A document of `n` tokens is `n - 1` pairs. One longer than a row is split, truncated or dropped.
    """
    edges = _within("doc_offsets", doc_offsets, 0, MAX_SIZE, 1).copy()  # the plan must not see later edits
    if len(edges) == 0 or np.any(edges[1:] < edges[:-1]):
        raise ValueError("doc_offsets must hold each document's start and then the last end, in order.")
    seq_len = _number("seq_len", seq_len, 1, _INT32[1])
    if overflow not in OVERFLOWS:
        raise ValueError(f"overflow must be one of {OVERFLOWS}, not {overflow!r}.")
    if max_segments is not None:
        max_segments = _number("max_segments", max_segments, 1, _INT32[1])
    index = build_index(edges, seq_len, overflow, False, max_segments, np.empty(0, bool), edges[:0])
    return Plan(edges, seq_len, overflow, False, max_segments, **index)


def _packed_pieces(name: str, size: int, plan: Plan, row_numbers: ArrayLike, seed: int, pad_id: int) -> tuple[int, Any]:
    """The number of rows, and their pieces in an array of `size` entries."""
    if size < plan.offsets[-1]:
        raise ValueError(f"{name} holds {size} entries, but the plan's documents end at {plan.offsets[-1]}.")
    if plan.n_rows == 0:
        raise ValueError("The plan has no rows: no document that it keeps has two tokens or more.")
    rows = _within("row_numbers", row_numbers, 0, MAX_SIZE, 1)
    recipe = plan.recipe(_number("seed", seed, 0, 2**64 - 1), _number("pad_id", pad_id, *_INT32))
    return len(rows), locate(locate_packed, recipe, np.zeros_like(rows), rows, 8 * len(rows))


def pack_rows(
    tokens: ArrayLike, plan: Plan, row_numbers: ArrayLike, *, seed: int = 0, pad_id: int = 0
) -> dict[str, NDArray[Any]]:
    """Builds the given rows of a plan, with the fields of `fastloader.Packed`. An epoch has `plan.n_rows` rows."""
    source = _integers("tokens", tokens, 1)
    n_rows, pieces = _packed_pieces("tokens", len(source), plan, row_numbers, seed, pad_id)
    fields = packed_fields(plan.seq_len, plan.max_segments)
    out = {name: np.empty((n_rows, *shape), dtype) for name, (shape, dtype) in fields.items()}
    if (failed := fill_rows(source, None, pieces, out)) >= 0:
        raise ValueError(f"The piece of tokens at {pieces[failed]['start']} holds an id beyond int32.")
    return out


def pack_column(
    values: ArrayLike, plan: Plan, row_numbers: ArrayLike, *, per: str = "input", seed: int = 0, fill: Any = 0
) -> NDArray[Any]:
    """Lays out `[n_tokens, ...]` values as `pack_rows` does tokens, in `[rows, seq_len, ...]`.

    A slot gets the entry of its "input" or its "target", and padding gets `fill`.
    """
    source = np.ascontiguousarray(values)
    if source.dtype.kind in "OSUTMm" or source.size == 0 or np.ma.is_masked(values):
        raise TypeError(f"values must hold numbers, none of them masked, not {source.dtype}{list(source.shape)}.")
    if per not in ("input", "target"):
        raise ValueError(f"per must be 'input' or 'target', not {per!r}.")
    n_rows, pieces = _packed_pieces("values", len(source), plan, row_numbers, seed, 0)
    out, padding = np.empty((n_rows, plan.seq_len, *source.shape[1:]), source.dtype), np.empty_like(source[:1])
    with np.errstate(all="ignore"):
        padding[:], width, segments = np.asarray(fill), padding.nbytes, segments_of(pieces, plan.seq_len)
    if np.any(padding != np.asarray(fill) if source.dtype.kind in "biu" else np.isfinite(padding) != np.isfinite(fill)):
        raise ValueError(f"fill must fit {source.dtype}, not be {fill!r}.")
    firsts, slots, starts = segments["row"] * plan.seq_len, as_bytes(out, width), segments["start"] + (per == "target")
    copy_entries_into(as_bytes(source, width), starts, firsts + segments["slot"], segments["length"].copy(), slots)
    repeat_entries_into(as_bytes(padding, width), firsts + segments["end"], segments["limit"] - segments["end"], slots)
    return out


def match_pattern(inputs: ArrayLike, pattern: ArrayLike, *, segment_ids: ArrayLike | None = None) -> NDArray[np.bool_]:
    """Marks the last token of each match in `[rows, seq_len]` ids. A match stays in one row and non-zero segment."""
    rows = _within("inputs", inputs, *_INT32, 2, np.int32)
    ids = _within("pattern", pattern, *_INT32, 1, np.int32)
    if len(ids) == 0:
        raise ValueError("pattern is empty. Give at least one id.")
    segments = rows[:0]
    if segment_ids is not None:
        segments = _within("segment_ids", segment_ids, *_INT32, 2, np.int32)
        if segments.shape != rows.shape:
            raise ValueError(f"segment_ids has shape {segments.shape}, but inputs has {rows.shape}.")
    out = np.empty(rows.shape, bool)
    match_pattern_into(rows, ids, segments, np.full(len(rows), rows.shape[1]), out)
    return out


def frame_boundaries(
    n_frames: int,
    *,
    chunk_frames: int = 200,
    hop_frames: int = 100,
    hop_latents: int = 345,
    margin_frames: int = 25,
    rate_latents: int = 441,
    rate_frames: int = 128,
) -> NDArray[np.int64]:
    """Returns int64 `[n_frames + 1]`. Frame `j` of a track covers latents `result[j]:result[j + 1]`."""
    most = 2**20
    out = np.empty(_number("n_frames", n_frames, 0, _INT32[1]) + 1, np.int64)
    frame_boundaries_into(
        len(out) - 1,
        0,
        _number("chunk_frames", chunk_frames, 1, most),
        _number("hop_frames", hop_frames, 1, chunk_frames),
        _number("hop_latents", hop_latents, 1, most),
        _number("margin_frames", margin_frames, 0, most),
        _number("rate_latents", rate_latents, 1, most),
        _number("rate_frames", rate_frames, 1, most),
        out,
    )
    return out


def pool_matrix(bounds: ArrayLike, n_latents: int) -> NDArray[np.float32]:
    """Turns `[..., frames + 1]` bounds into float32 `[..., frames, n_latents]`, where row `j` averages frame `j`."""
    edges = _within("bounds", bounds, 0, _number("n_latents", n_latents, 1, _INT32[1]), None, np.int32)
    if edges.ndim == 0 or edges.shape[-1] < 2 or np.any(np.diff(edges) <= 0):
        raise ValueError("bounds must have two or more entries along its last axis, each above the last.")
    out = np.empty((*edges.shape[:-1], edges.shape[-1] - 1, int(n_latents)), np.float32)
    pool_matrix_into(edges.reshape(-1, edges.shape[-1]), out.reshape(-1, *out.shape[-2:]))
    return out
