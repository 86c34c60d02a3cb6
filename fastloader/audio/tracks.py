"""Lists the audio tracks in a folder and reads their codes. A track is `<name>.vae` with `<name>.json` beside it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, MissingFileError, check_int, file_errors
from fastloader.io.paths import PathLike, as_path

_CODES = re.compile(r"\s*+[0-9]{1,10}+\s*+(?:,\s*+[0-9]{1,10}+\s*+)*+", re.ASCII)


def load_codes(path: PathLike, *, codebooks: int = 8) -> NDArray[np.int32]:
    """Returns all rows of a track's `audio_codes` as int32 `[rows, codebooks]`. Frame `j` has row `j + 1`."""
    path, codebooks = as_path(path, "path"), check_int("codebooks", codebooks)
    remedy = f"It must be JSON whose 'audio_codes' is a string of comma-separated ids, {codebooks} per frame."
    with file_errors(path):
        data = path.read_bytes()
    try:
        text = json.loads(data)["audio_codes"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadValueError(f"{path} has no readable audio_codes ({error}). {remedy}") from None
    if not isinstance(text, str):
        raise BadValueError(f"{path} has a {type(text).__name__} for audio_codes. {remedy}")
    if not text.strip():
        return np.empty((0, codebooks), np.int32)
    if (end := match.end() if (match := _CODES.match(text)) else 0) < len(text):
        raise BadValueError(f"{path} has a bad code at character {end}: {text[end : end + 20]!r}. {remedy}")
    codes = np.fromstring(text, np.int64, sep=",")
    if codes.max() > INT32_MAX:
        raise BadValueError(f"{path} has the code {codes.max()}, which does not fit int32. {remedy}")
    if len(codes) % codebooks:
        raise BadValueError(f"{path} has {len(codes)} codes, which is not a multiple of {codebooks}. {remedy}")
    return codes.astype(np.int32).reshape(-1, codebooks)


def track_names(directory: Path, tracks: Iterable[str] | None) -> tuple[str, ...]:
    """Returns `tracks`, or the folder's track names in sorted order. Checks that each has a `.vae` and a `.json`."""
    with file_errors(directory):
        present = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if isinstance(tracks, str):
        raise BadTypeError(f"tracks must be a list of names, but is the string {tracks!r}.")
    found = sorted(name.removesuffix(".vae") for name in present if name.endswith(".vae"))
    names = tuple(found if tracks is None else (str(name).removesuffix(".vae") for name in tracks))
    if not names:
        if tracks is None:
            raise MissingFileError(f"{directory} contains no .vae file. Check the folder.")
        raise BadValueError("tracks is empty. List at least one track, or omit it to use all of them.")
    for name in names:
        for suffix in ".vae", ".json":
            if name + suffix not in present and not (directory / (name + suffix)).is_file():
                raise MissingFileError(
                    f"{directory / (name + suffix)} is missing. A track needs both its .vae and its .json: "
                    "add it, or list the other tracks in tracks=."
                )
    return names
