"""LitData: chunks of samples, which only the folder's `index.json` describes.

`TokensLoader` writes one array a sample and no sizes, so a chunk's tokens are contiguous.
"""

import functools
import json
from typing import Any, NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus.documents import Documents
from fastloader.corpus.formats import foreign, index_json
from fastloader.corpus.formats.samples import Column, damaged, open_samples, sample_offsets, token_column, unsupported
from fastloader.corpus.shard import Hints, Shard
from fastloader.io.cache import CacheKey
from fastloader.io.paths import AnyFile, AnyPath, sidecar

FORMAT = "LitData"
_TORCH = {0: "f4", 1: "f4", 11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4", 17: "i8", 18: "i8", 19: "?"}
_NUMPY = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {f"no_header_tensor:{code}": np.dtype(name) for code, name in (_TORCH | {20: "u2"}).items()}
_DTYPES |= {f"no_header_numpy:{code}": np.dtype(name) for code, name in enumerate(_NUMPY)}


class Chunk(NamedTuple):
    size: int
    n_samples: int
    columns: list[Column]
    contiguous: bool
    n_tokens: int | None  # of a contiguous chunk, if the index records it


class _Samples(Documents):
    """The offsets at the start of a contiguous chunk, which are read only when they are needed."""

    def __init__(self, file: AnyFile, n_samples: int, itemsize: int) -> None:
        self._file, self._itemsize, self.is_remote = file, itemsize, file.is_remote
        self.cache_key, self.approximate_count = CacheKey([file], (FORMAT, itemsize)), n_samples

    def _count(self) -> int:
        return self.approximate_count

    def _load(self) -> Ints:
        n = self._count()
        offsets, rest = np.divmod(sample_offsets(self._file, FORMAT) - 4 * (n + 2), self._itemsize)
        if len(offsets) != n + 1 or offsets[0] or rest.any():
            raise damaged(self._file.path, FORMAT, f"it does not hold the {n} arrays that {index_json.NAME} promises")
        return np.asarray(offsets)


def _leaves(spec: dict[str, Any]) -> list[tuple[str, ...]]:
    """Returns the keys and indices that lead to each leaf of a sample's tree."""
    if spec["type"] is None:
        return [()]
    children = spec["children_spec"]
    keys = json.loads(spec["context"]) if spec["type"].lower().endswith("dict") else range(len(children))
    return [(str(key), *leaf) for key, child in zip(keys, children, strict=True) for leaf in _leaves(child)]


def _names(spec: dict[str, Any]) -> list[str]:
    """A leaf is named by its last key or, if another leaf has that too, by all its keys with dots between them."""
    leaves = [leaf or ("tokens",) for leaf in _leaves(spec)]
    lasts = [leaf[-1] for leaf in leaves]
    return [leaf[-1] if lasts.count(leaf[-1]) == 1 else ".".join(leaf) for leaf in leaves]


def listed(folder: AnyPath, index: dict[str, Any]) -> dict[str, Chunk]:
    if not index["chunks"]:
        return {}
    config = index["config"]
    for setting in "compression", "ipc_compression", "encryption":
        if config.get(setting):
            raise unsupported(folder, FORMAT, f"it was written with {setting}")
    # Early versions record no loader, and give a `dim` to contiguous chunks.
    loader = config.get("item_loader") or ("TokensLoader" if index["chunks"][0].get("dim") else "PyTreeLoader")
    if loader not in ("TokensLoader", "PyTreeLoader"):
        raise unsupported(folder, FORMAT, f"it was written for {loader}")
    leaves = zip(_names(json.loads(config["data_spec"])[1]), config["data_format"], strict=True)
    columns = [Column(name, encoding, dtype=_DTYPES.get(encoding)) for name, encoding in leaves]
    if (contiguous := loader == "TokensLoader") and np.dtype(columns[0].dtype).kind not in "iu":
        raise unsupported(folder, FORMAT, f"its samples are {columns[0].encoding}, not flat arrays of integers")
    return {
        chunk["filename"]: Chunk(chunk["chunk_bytes"], int(chunk["chunk_size"]), columns, contiguous, chunk.get("dim"))
        for chunk in index["chunks"]
    }


def open_listed(path: AnyPath, chunk: Chunk, hints: Hints) -> Shard:
    file = index_json.listed_file(path, chunk.size, FORMAT)
    if not chunk.contiguous:
        return index_json.counted(open_samples(file, FORMAT, chunk.columns, hints), chunk.n_samples)
    dtype, start = np.dtype(token_column(file, FORMAT, chunk.columns[:1], hints).dtype), 4 * (chunk.n_samples + 2)
    documents = _Samples(file, chunk.n_samples, dtype.itemsize)
    n_tokens = max(0, file.size - start) // dtype.itemsize
    if chunk.n_tokens and chunk.n_tokens != n_tokens:
        raise damaged(path, FORMAT, f"it has {n_tokens} tokens, but {index_json.NAME} promises {chunk.n_tokens}")
    return Shard(FORMAT, file, dtype, n_tokens, start, index=file, documents=documents, documents_are_default=True)


@functools.lru_cache(maxsize=4)
def _chunks_in(folder: AnyPath, version: str) -> dict[str, Chunk]:
    """A glob asks once for each chunk, so the answer is kept for this `version` of the index."""
    found = index_json.read_index(folder)
    with index_json.checked(folder / index_json.NAME):
        return listed(folder, found) if found and "chunks" in found else {}


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    """A chunk that no index lists is left to the checks of bare tokens, which refuse it."""
    name, head = file.path.name, file.read(0, foreign.HEAD_BYTES)
    if not foreign.CHUNK_NAME.fullmatch(name) and foreign.identify(head, file.size) != foreign.LITDATA:
        return None
    index = sidecar(file.path.parent / index_json.NAME)
    chunk = _chunks_in(file.path.parent, repr(index)).get(name) if index else None
    return open_listed(file.path, chunk, hints) if chunk else None
