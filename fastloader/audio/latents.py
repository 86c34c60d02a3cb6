"""Windows of audio latents, with the codes to learn from them."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import digest_of, sample_ranges
from fastloader.audio.timeline import Timeline, kernel_constants
from fastloader.audio.tracks import load_codes, track_names
from fastloader.corpus.columns import FileColumn, Kind, Run
from fastloader.corpus.evidence import sample_every_file
from fastloader.errors import BadTypeError, BadValueError, check_choice, check_seed
from fastloader.fixed import REFUSED, any_flag, any_seed, fixed
from fastloader.io.cache import CacheKey, cached
from fastloader.io.local import DiskWatch, LocalFile, read_scattered
from fastloader.io.paths import PathLike, as_path
from fastloader.pickling import without_cached
from fastloader.samplers.base import Arrays, Ints, Sampler, Span, as_row_numbers, check_fill, check_find
from fastloader.samplers.fields import Field
from fastloader.samplers.settings import same_shapes
from fastloader.samplers.traits import built_in
from fastloader_kernels import unpermute
from fastloader_kernels.audio import locate_frames, pool_matrix_into

_CACHE_BYTES = 1 << 24  # less JSON than this is parsed each time
_MAX_MAPS = 1 << 12  # Linux allows a process about 65,000


@dataclass(frozen=True)
class LatentStats:
    """What an epoch leaves out."""

    tracks: int
    windows: int
    short_tracks: int  # with fewer usable frames than a window
    short_track_frames: int
    frames_past_latents: int  # that end past their track's latent file
    tail_frames: int  # after a track's last whole window; `random_crop` reaches them


def _label(sampler: Sampler, value: Any) -> Any:
    """No row depends on these attributes, so a subclass may keep its own arguments under their names."""
    return REFUSED if type(sampler) is LatentWindows else value


@fixed(
    "rows_per_epoch",
    fields=same_shapes,
    seed=any_seed,
    shuffle=any_flag,
    random_crop=any_flag,
    directory=_label,
    tracks=_label,
)
class LatentWindows(Sampler):
    """Windows of frames, back to back, by track and then time. Each appears once an epoch.

    A row has zero-padded `latents`, `targets`, and `pool` or `bounds`. In spans, a document is a track and
    positions are frames.

    Args:
        tracks: names without a suffix, in the order to use. The default is every `.vae`, sorted.
        random_crop: move each window to a seeded start anywhere in its track's usable frames.
        pool: "dense" for the matrix that averages each frame's latents, or "bounds" for `mean_pool`.
    """

    rows_per_epoch: int

    def __init__(
        self,
        directory: PathLike,
        *,
        tracks: Iterable[str] | None = None,
        seed: int = 0,
        shuffle: bool = True,
        random_crop: bool = False,
        pool: str = "dense",
        timeline: Timeline = Timeline(),  # noqa: B008 (frozen)
    ) -> None:
        if not isinstance(timeline, Timeline):
            raise BadTypeError(f"timeline must be an fl.Timeline, but is {timeline!r}.")
        self.directory, self.timeline = as_path(directory, "directory").absolute(), timeline
        self.seed, self.shuffle, self.random_crop = check_seed(seed), bool(shuffle), bool(random_crop)
        self.pool = check_choice("pool", pool, ("dense", "bounds"))
        self.tracks = track_names(self.directory, tracks)
        self._files = [LocalFile.at(self.directory / f"{name}.vae") for name in self.tracks]
        self._code_files = [LocalFile.at(self.directory / f"{name}.json") for name in self.tracks]
        self._latent_bytes, self._watch, self.__read_watch = 4 * timeline.latent_dim, DiskWatch(), DiskWatch()

        frames, latents = timeline.window_frames, timeline.window_latents
        self.fields = {
            "latents": Field((latents, timeline.latent_dim), np.float32),
            "targets": Field((frames, timeline.codebooks), np.int32),
        }
        if self.pool == "dense":
            self.fields["pool"] = Field((frames, latents), np.float32)
        else:
            self.fields["bounds"] = Field((frames + 1,), np.int32, axes=(None,))

        self._n_frames = np.maximum(np.diff(self._codes["firsts"]) - 1, 0)
        self._usable = np.array([self._usable_frames(*pair) for pair in zip(self._files, self._n_frames, strict=True)])
        self._first_windows = np.cumsum([0, *self._usable // frames])
        self.rows_per_epoch, short = int(self._first_windows[-1]), self._usable < frames
        if self.rows_per_epoch == 0:
            raise BadValueError(
                f"The longest track in {directory} has {self._usable.max()} usable frames, but a window needs "
                f"{frames}. Add longer tracks, or lower the timeline's window_frames."
            )
        self.stats = LatentStats(
            tracks=len(self.tracks),
            windows=self.rows_per_epoch,
            short_tracks=int(short.sum()),
            short_track_frames=int(self._usable[short].sum()),
            frames_past_latents=int((self._n_frames - self._usable).sum()),
            tail_frames=int((self._usable[~short] % frames).sum()),
        )

    def _usable_frames(self, file: LocalFile, n_frames: int) -> int:
        n_latents, ragged = divmod(file.size, self._latent_bytes)
        if ragged:
            raise BadValueError(
                f"{file.path} has {file.size} bytes, which is not a whole number of latents of {self._latent_bytes} "
                "bytes. Copy it again, or check the timeline's latent_dim."
            )
        return int(np.searchsorted(self.timeline.boundaries(n_frames), n_latents, "right")) - 1

    @cached_property
    def _codes(self) -> dict[str, NDArray[Any]]:
        """The code rows of all tracks, end to end, and the row at which each track starts."""

        def build() -> dict[str, NDArray[Any]]:
            codes = []
            for file in self._code_files:
                if LocalFile.at(file.path) != file:
                    raise file.changed()
                codes.append(load_codes(file.path, codebooks=self.timeline.codebooks))
            return {"rows": np.concatenate(codes), "firsts": np.cumsum([0, *map(len, codes)])}

        if sum(file.size for file in self._code_files) < _CACHE_BYTES:
            return build()
        return cached("codes", CacheKey(self._code_files, self.timeline.codebooks), build)

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def _locate(self, numbers: Ints) -> tuple[Ints, NDArray[np.int32]]:
        """Each row's track, first frame and first latent, and its window-relative bounds."""
        places = np.empty((len(numbers), 3), np.int64)
        bounds = np.empty((len(numbers), self.timeline.window_frames + 1), np.int32)
        constants = np.array(list(kernel_constants(self.timeline).values()), np.int64)
        tracks = self._first_windows, self._n_frames, self._usable
        locate_frames(numbers, np.uint64(self.seed), self.shuffle, self.random_crop, *tracks, constants, places, bounds)
        return places, bounds

    @cached_property
    def __mapped(self) -> tuple[FileColumn, Ints]:
        """The latents of all tracks, end to end, and the latent at which each track starts."""
        runs = [Run(file, 0, file.size // self._latent_bytes) for file in self._files]
        kind = Kind("input", np.dtype(np.float32), (self.timeline.latent_dim,))
        return FileColumn("the latents", kind, runs), np.cumsum([0, *(run.n_entries for run in runs)])

    def __read(self, tracks: Ints, firsts: Ints, counts: Ints, out: NDArray[Any]) -> None:
        """Copying from a map takes half the time of `pread`, but only once the files are in the page cache."""
        size, slots = self._latent_bytes, np.arange(len(tracks)) * out.shape[1]
        if len(self._files) > _MAX_MAPS or self.__read_watch.is_cold():
            read_scattered(self._files, tracks, firsts * size, counts * size, slots * size, out)
            return
        for track in set(tracks.tolist()):  # reading a map of a file that was cut short would kill the process
            self._files[track].check()
        latents, starts = self.__mapped
        latents.copy(starts[tracks] + firsts, counts, slots, out)

    @built_in
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        places, bounds = self._locate(numbers)
        tracks, counts, latents = places[:, 0], bounds[:, -1].astype(np.int64), out["latents"]
        latents[:, counts.min(initial=latents.shape[1]) :] = 0
        self.__read(tracks, places[:, 2], counts, latents)
        first_codes = self._codes["firsts"][tracks] + places[:, 1] + 1
        wanted = first_codes[:, None] + np.arange(self.timeline.window_frames)
        np.take(self._codes["rows"], wanted, 0, out["targets"], "clip")  # in range; the default mode copies twice
        if self.pool == "dense":
            pool_matrix_into(bounds, out["pool"])
        else:
            out["bounds"][:] = bounds

    @built_in
    def announce(self, row_numbers: Ints) -> None:
        if self._watch.is_cold():
            places, bounds = self._locate(as_row_numbers(row_numbers))
            for place, size in zip(places, bounds[:, -1:].astype(np.int64), strict=True):
                self._files[place[0]].prefetch(place[2:] * self._latent_bytes, size * self._latent_bytes)

    @cached_property
    def _content(self) -> dict[str, str]:
        codes, latents = self._codes["rows"], hashlib.sha256()
        for file in self._files[:: -(-len(self._files) // 16)]:
            latents.update(file.read(file.size // 2, 256))
        return {
            "frames": hashlib.sha256(self._n_frames.tobytes() + self._usable.tobytes()).hexdigest()[:16],
            "codes": digest_of(
                np.concatenate([codes[at : at + n] for at, n in zip(*sample_ranges(len(codes)), strict=True)])
            ),
            "latents": latents.hexdigest()[:16],
        }

    @cached_property
    def track_samples(self) -> str:
        """A digest of a sample of every track's latents and codes. The identity samples only 16 tracks."""
        firsts = self._codes["firsts"]
        middles = ((firsts[:-1] + firsts[1:]) // 2)[np.diff(firsts) > 0]
        return digest_of([sample_every_file(self._files), digest_of(self._codes["rows"][middles])])

    def __evidence__(self, n_rows: int) -> dict[str, Any]:
        return {"track_samples": self.track_samples}

    def identity(self, n_rows: int) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("seed", "shuffle", "random_crop", "pool")}
        return {
            "sampler": "LatentWindows",
            **settings,
            "timeline": asdict(self.timeline),
            "tracks": dict(self._content),
        }

    def spans(self, row_number: int) -> list[Span]:
        track, frame, _ = self._locate(as_row_numbers([row_number]))[0][0].tolist()
        return [Span(None, track, frame, frame + self.timeline.window_frames)]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        track, epoch = check_find(document, len(self.tracks), epoch, source)
        windows, n = np.arange(*self._first_windows[track : track + 2]), self.rows_per_epoch
        rows = unpermute(windows, n, seed=self.seed, epoch=epoch) if self.shuffle else windows
        return sorted((epoch * n + rows).tolist())
