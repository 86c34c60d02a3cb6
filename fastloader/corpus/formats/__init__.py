"""The token formats that `open_corpus` reads without converting them.

A format's `probe(file, hints)` returns a `Shard`, or None if the file has another format. A *sidecar* is a file that
accompanies a token file, such as its index or mask.
"""

from collections.abc import Callable
from functools import partial

from fastloader.corpus.formats import (
    bare,
    datatrove,
    huggingface,
    index_json,
    litdata,
    llmc,
    masks,
    mds,
    megatron,
    native,
    npy,
    olmo,
    renamed,
)
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyPath, appended, file_at, map_paths

# Sidecars and magic numbers come first, extensions last.
_FORMATS = (megatron, npy, llmc, mds, litdata, datatrove, olmo, renamed)
_REMOTE_SCANS = 16

TOKEN_SUFFIXES = (".bin", ".npy", ".ds")
SIDECAR_SUFFIXES = (
    ".idx",
    ".index",
    ".loss",
    ".metadata",
    ".csv.gz",
    ".offsets.npy",
    ".mask",
    ".json",
    ".pkl",
    ".origins.parquet",
)


def sidecar_paths(path: AnyPath) -> list[AnyPath]:
    """Where the formats look for the index and the mask of a token file."""
    replaced = [path.with_suffix(suffix) for suffix in (".idx", ".csv.gz", ".offsets.npy", ".mask")]
    return [*replaced, appended(path, ".index"), appended(path, ".loss"), *filter(None, [masks.path_of_mask(path)])]


def _open_file(path: AnyPath, hints: Hints) -> Shard:
    file = file_at(path)
    shard: Shard | None = next(filter(None, (module.probe(file, hints) for module in _FORMATS)), None)
    return shard or bare.describe(bare.FORMAT, file, hints)


def listed_shards(path: AnyPath) -> dict[AnyPath, Callable[[Hints], Shard]]:
    """Returns the shards that the `index.json` of MDS or LitData lists, in order, each with a function that opens it.

    The result is empty for any other path.
    """
    if path.name != index_json.NAME or (index := index_json.read_index(path.parent)) is None:
        return {}
    module = mds if "shards" in index else litdata
    with index_json.checked(path):
        entries = {path.parent / name: entry for name, entry in module.listed(path.parent, index).items()}
    if not entries:
        raise BadValueError(
            f"{path.parent} is empty: its {path.name} lists no samples. Leave it out, or write it again."
        )
    return {own: partial(module.open_listed, own, entry) for own, entry in entries.items()}


def _open_listed(path: AnyPath, hints: Hints) -> list[Shard]:
    listed = listed_shards(path)
    return map_paths(lambda own: listed[own](hints), list(listed), _REMOTE_SCANS)


def open_shards(path: AnyPath, hints: Hints) -> list[Shard]:
    """Returns one shard for a token file, and any number for a prepared split or another tool's dataset."""
    shards = native.open_split(path) or huggingface.open_dataset(path) or _open_listed(path, hints)
    shards, dtype = shards or [_open_file(path, hints)], hints.dtype
    if dtype is not None and dtype != shards[0].dtype and shards[0].n_tokens:
        raise BadValueError(f"{path} is stored as {shards[0].dtype}, but dtype={dtype} was given. Leave dtype out.")
    if hints.field is not None and shards[0].format not in (mds.FORMAT, litdata.FORMAT):
        raise BadValueError(
            f"field={hints.field!r} chooses a column of MDS or LitData samples, but {path} has the {shards[0].format} "
            "format. Leave field out."
        )
    return shards
