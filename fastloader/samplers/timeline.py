"""The geometry that maps the frames of an audio track to its latents."""

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike, NDArray

import fastloader_kernels as kernels
from fastloader.errors import BadValueError, check_int
from fastloader.samplers.base import Ints


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timeline:
    """The constants of the audio format.

    Audio was rendered in chunks of `chunk_frames`, `hop_frames` apart, at `rate_latents` latents to
    `rate_frames` frames. The chunks were stitched `hop_latents` apart, each taking over `margin_frames`
    after its start. A window of `window_frames` is padded to `window_latents`.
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
        # The tests check the defaults, which spares `import fastloader` a kernel.
        if any(getattr(self, field.name) != field.default for field in fields):
            self._check_geometry()

    def _check_geometry(self) -> None:
        check_int("hop_frames, which cannot exceed chunk_frames,", self.hop_frames, 1, self.chunk_frames)
        # Boundaries repeat with the hop, so these lengths show every case.
        for n_frames in range(1, self.chunk_frames + self.window_frames + self.margin_frames + 3 * self.hop_frames):
            bounds = self.boundaries(n_frames)
            if (widths := np.diff(bounds)).min() < 1:
                raise BadValueError(
                    f"This timeline leaves frame {widths.argmin()} of a track of {n_frames} frames with no latents. "
                    "Raise rate_latents, or bring hop_latents in line with it."
                )
            if (
                widest := (bounds[self.window_frames :] - bounds[: -self.window_frames]).max(initial=0)
            ) > self.window_latents:
                raise BadValueError(
                    f"A window of {self.window_frames} frames can cover {widest} latents, but window_latents is "
                    f"{self.window_latents}. Raise window_latents."
                )

    @functools.cached_property
    def _constants(self) -> dict[str, int]:
        """In the order that the kernel takes them."""
        names = "chunk_frames", "hop_frames", "hop_latents", "margin_frames", "rate_latents", "rate_frames"
        return {name: getattr(self, name) for name in names}

    def boundaries(self, n_frames: int) -> Ints:
        """int64 `[n_frames + 1]`: frame `j` covers latents `result[j]:result[j + 1]`.

        Pass the whole track's count: the boundaries of a shorter track are not a prefix of these.
        """
        return kernels.frame_boundaries(check_int("n_frames", n_frames, 0, 2**31 - 1), **self._constants)

    def pool_matrix(self, bounds: ArrayLike) -> NDArray[np.float32]:
        """float32 `[..., frames, window_latents]` from window-relative bounds: row `j` averages frame `j`."""
        try:
            return kernels.pool_matrix(bounds, self.window_latents)
        except (ValueError, TypeError) as error:
            raise BadValueError(f"{error} Give rising bounds, counted from the window's first latent.") from None
