"""Maps audio frames to ranges of latents, and builds the matrices that average over those ranges."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import Ints, IntsOut, Rows, RowsOut, TableOut, Word, array, kernel
from fastloader_kernels._machine import LINE, STACK_WORDS, array_at, fence, stack_space, stream_line
from fastloader_kernels.order import derive_key, draw_below, permute_index
from fastloader_kernels.pieces import last_at_most
from fastloader_kernels.rows import STREAM_BYTES, set_all

MatricesOut = Annotated[NDArray[np.float32], array(np.float32, 3, writable=True)]


@kernel
def frame_boundaries_into(
    n_frames: int,
    first: int,
    chunk_frames: int,
    hop_frames: int,
    hop_latents: int,
    margin_frames: int,
    rate_latents: int,
    rate_frames: int,
    out: IntsOut,
) -> None:
    """Writes boundaries `first` to `first + len(out) - 1` of a track with `n_frames` frames to `out`.

    Requires positive constants (the margin may be 0), `hop_frames <= chunk_frames`, and boundary indices within
    `0..n_frames`.
    """
    last_chunk = max(0, (n_frames - chunk_frames + hop_frames - 1) // hop_frames)
    for i in range(len(out)):
        chunk = min(max((first + i - margin_frames) // hop_frames, 0), last_chunk)
        frames = max(1, min(chunk_frames, n_frames - hop_frames * chunk))
        latents = frames * rate_latents // rate_frames
        out[i] = hop_latents * chunk + ((first + i - hop_frames * chunk) * latents + frames - 1) // frames


@kernel
def locate_frames(
    rows: Ints,
    seed: Word,
    shuffle: bool,
    crop: bool,
    first_windows: Ints,
    n_frames: Ints,
    usable: Ints,
    constants: Ints,
    places: TableOut,
    bounds: RowsOut,
) -> None:
    """Finds the window of frames that each row holds.

    Writes the window's track, first frame and first latent to `places`, and its frame boundaries, counted from that
    latent, to `bounds`.
    """
    n_windows, width = first_windows[len(usable)], bounds.shape[1] - 1
    edges, c = np.empty(width + 1, np.int64), constants
    for i in range(len(rows)):
        epoch, window = divmod(rows[i], n_windows)
        key = derive_key(seed, epoch)
        if shuffle:
            window = permute_index(window, n_windows, key)
        track = last_at_most(first_windows, window)
        frame = (window - first_windows[track]) * width
        if crop:
            frame = draw_below(usable[track] - width + 1, window, derive_key(key, 0))
        frame_boundaries_into(n_frames[track], frame, c[0], c[1], c[2], c[3], c[4], c[5], edges)
        places[i, 0], places[i, 1], places[i, 2] = track, frame, edges[0]
        for j in range(width + 1):
            bounds[i, j] = edges[j] - edges[0]


@kernel
def pool_matrix_into(bounds: Rows, out: MatricesOut) -> None:
    """Sets `out[i, j]` to 1 / width over `bounds[i, j]:bounds[i, j + 1]`, and to 0 elsewhere.

    Requires `out` of shape `[len(bounds), bounds.shape[1] - 1, n_latents]`, and increasing bounds in `0..n_latents`.
    """
    n = out.shape[2]
    out_at: Any = np.int64(out.ctypes.data)
    # A large output is built a row at a time on the stack, and written past the cache, which saves reading it first.
    stream = out.nbytes >= STREAM_BYTES and (out_at | 4 * n) % LINE == 0 and n <= 2 * STACK_WORDS
    stack = stack_space()
    set_all(array_at(stack, 2 * STACK_WORDS, np.float32), 0)
    for i in range(len(out)):
        for j in range(out.shape[1]):
            target = out_at + (i * out.shape[1] + j) * 4 * n
            row = array_at(stack if stream else target, n, np.float32)
            frame = row[bounds[i, j] : bounds[i, j + 1]]
            if not stream:
                set_all(row, 0)
            set_all(frame, 1 / max(1, len(frame)))
            if stream:
                for k in range(0, 4 * n, LINE):
                    stream_line(array_at(target, 4 * n, np.uint8), k, array_at(stack, 4 * n, np.uint8), k)
                set_all(frame, 0)
    fence()
