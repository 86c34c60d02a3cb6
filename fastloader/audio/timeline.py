"""Maps the frames of an audio track to ranges of its latents."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike, NDArray

import fastloader_kernels as kernels
from fastloader.errors import BadValueError, check_int
from fastloader.samplers.base import Ints


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timeline:
    """The constants of the audio format.

    The audio was generated in overlapping chunks of `chunk_frames` frames that start `hop_frames` apart, with
    `rate_latents` latents for every `rate_frames` frames. The chunks' latents were then stitched together `hop_latents`
    apart. A chunk replaces the previous one from `margin_frames` after its start. The latents of a training window of
    `window_frames` frames are padded to `window_latents`.
    """

    window_frames: int = 128
    window_latents: int = 448
    latent_dim: int = 128
    codebooks: int = 8
    chunk_frames: int = 200
    hop_frames: int = 100
    hop_latents: int = 345
    margin_frames: int = 25
    rate_latents: int = 441
    rate_frames: int = 128

    def __post_init__(self) -> None:
        fields = dataclasses.fields(self)
        for field in fields:
            value = check_int(field.name, getattr(self, field.name), int(field.name != "margin_frames"), 2**14)
            object.__setattr__(self, field.name, value)
        # Skip the check for the defaults, so that `import fastloader` does not compile a kernel. The tests cover them.
        if any(getattr(self, field.name) != field.default for field in fields):
            self._check_geometry()

    def _check_geometry(self) -> None:
        check_int("hop_frames, which cannot exceed chunk_frames,", self.hop_frames, 1, self.chunk_frames)
        # The boundaries repeat every `hop_frames`, so these track lengths cover every case.
        for n_frames in range(1, self.chunk_frames + self.window_frames + self.margin_frames + 3 * self.hop_frames):
            bounds = self.boundaries(n_frames)
            if (widths := np.diff(bounds)).min() < 1:
                raise BadValueError(
                    f"This timeline leaves frame {widths.argmin()} of a track of {n_frames} frames with no latents. "
                    "Increase rate_latents, or set hop_latents to about hop_frames * rate_latents / rate_frames."
                )
            widest = (bounds[self.window_frames :] - bounds[: -self.window_frames]).max(initial=0)
            if widest > self.window_latents:
                raise BadValueError(
                    f"A window of {self.window_frames} frames can cover {widest} latents, but window_latents is "
                    f"{self.window_latents}. Increase window_latents."
                )

    def boundaries(self, n_frames: int) -> Ints:
        """Returns int64 `[n_frames + 1]`. Frame `j` covers latents `result[j]:result[j + 1]`.

        Pass the frame count of the whole track, because the boundaries of a shorter track are not a prefix of these.
        """
        return kernels.frame_boundaries(check_int("n_frames", n_frames, 0, 2**31 - 1), **kernel_constants(self))

    def pool_matrix(self, bounds: ArrayLike) -> NDArray[np.float32]:
        """Returns float32 `[..., frames, window_latents]`, where row `j` averages the latents of frame `j`.

        `bounds` are counted from the window's first latent.
        """
        try:
            return kernels.pool_matrix(bounds, self.window_latents)
        except (ValueError, TypeError) as error:
            raise BadValueError(f"{error} Pass increasing bounds, counted from the window's first latent.") from None


def kernel_constants(timeline: Timeline) -> dict[str, int]:
    """Returns the constants that the audio kernels take, in argument order."""
    names = "chunk_frames", "hop_frames", "hop_latents", "margin_frames", "rate_latents", "rate_frames"
    return {name: getattr(timeline, name) for name in names}
