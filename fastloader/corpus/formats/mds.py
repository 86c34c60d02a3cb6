"""Mosaic MDS: samples, after the JSON settings that name and describe their columns."""

import json
import re
from typing import Any

import numpy as np

from fastloader.corpus.formats import foreign, index_json
from fastloader.corpus.formats.samples import Column, column_bounds, damaged, open_samples, sample_offsets, unsupported
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError, FastloaderError
from fastloader.io.paths import AnyFile, AnyPath

FORMAT = "Mosaic MDS"
_SETTINGS_START = b'{"column_encodings"'
_DTYPES = {8: "u1", 9: "i1", 16: "u2", 17: "i2", 18: "f2", 32: "u4", 33: "i4", 34: "f4", 64: "u8", 65: "i8", 66: "f8"}
_NO_HEADER = "it does not start with its samples' offsets and its settings"
_COMPRESSED = re.compile(r"\.mds\.(zstd|gz|bz2|br|snappy)$")


def listed(folder: AnyPath, index: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Returns each shard's bytes and samples, by name. A compressed shard must have been unpacked beside itself."""
    for shard in index["shards"]:
        if shard["format"] != "mds":
            raise unsupported(folder, "Mosaic Streaming", f"its format is {shard['format']!r}, not 'mds'")
        if shard.get("zip_data") and not (path := folder / shard["raw_data"]["basename"]).is_file():
            raise _compressed(folder / shard["zip_data"]["basename"], path.name)
    return {s["raw_data"]["basename"]: (s["raw_data"]["bytes"], s["samples"]) for s in index["shards"] if s["samples"]}


def open_listed(path: AnyPath, sizes: tuple[int, int], hints: Hints) -> Shard:
    if shard := probe(index_json.listed_file(path, sizes[0], FORMAT), hints):
        return index_json.counted(shard, sizes[1])
    raise damaged(path, FORMAT, _NO_HEADER)


def _compressed(path: AnyPath, unpacked: str) -> Exception:
    if not path.is_file():
        return index_json.missing(path)
    return BadValueError(
        f"{path} is a compressed {FORMAT} shard, so it cannot be read in place. Unpack each shard beside itself, this "
        f"one to {unpacked}, and open the folder."
    )


def _column(name: str, encoding: str, size: int | None, first_byte: bytes) -> Column:
    """An encoding is `ndarray`, `ndarray:DTYPE` or `ndarray:DTYPE:SHAPE`. Each sample stores what that leaves open."""
    kind, dtype, shape, *_ = *encoding.split(":"), "", ""
    if kind != "ndarray" or "," in shape:
        return Column(name, encoding, size)
    if dtype:
        return Column(name, encoding, size, np.dtype(dtype), has_shape=not shape)
    return Column(name, encoding, size, np.dtype(_DTYPES[first_byte[0]]), first_byte, has_shape=True)


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    if _COMPRESSED.search(file.path.name):
        raise _compressed(file.path, file.path.stem)
    start, offsets = foreign.leading_offsets(file.read(0, foreign.HEAD_BYTES))
    is_shard = offsets and 0 < offsets[0] - start < 1 << 20 and file.read(start, 19) == _SETTINGS_START
    if not is_shard:
        if file.path.suffix == ".mds" and hints.check_tokens:
            raise damaged(file.path, FORMAT, _NO_HEADER)
        return None
    try:
        settings = json.loads(file.read(start, offsets[0] - start))
        names, encodings, sizes = (settings[f"column_{key}"] for key in ("names", "encodings", "sizes"))
        firsts = [b""] * len(names)
        if "ndarray" in encodings:  # the first sample gives the dtype
            first, stop = sample_offsets(file, FORMAT)[:2].tolist()
            sample = np.frombuffer(file.read(first, stop - first), np.uint8)
            bounds = np.asarray(column_bounds(sample, np.array([0, len(sample)]), sizes))
            firsts = [sample[at : at + 1].tobytes() for at in bounds[0, :-1]]
        columns = [_column(*parts) for parts in zip(names, encodings, sizes, firsts, strict=True)]
    except FastloaderError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(file.path, FORMAT, f"its settings or its first sample cannot be read ({error})") from None
    return open_samples(file, FORMAT, columns, hints)
