"""A split of a folder that `prepare` or `write_corpus` wrote."""

import functools
from typing import Any

import numpy as np

from fastloader.corpus import manifest as layout
from fastloader.corpus.arrays import Ints
from fastloader.corpus.formats.npy import read_header
from fastloader.corpus.shard import Shard
from fastloader.corpus.storage import File
from fastloader.errors import BadValueError


def _read_offsets(start: int, index: File) -> Ints:
    return index.map()[start:].view(np.int64)


def probe(file: File, dtype: np.dtype[Any] | None) -> Shard | None:
    path = file.path
    if path.suffix != layout.TOKENS or path.stem not in layout.SPLITS:
        return None
    manifest = layout.read_manifest(path.parent)
    if manifest is None:
        if path.with_suffix(layout.OFFSETS).exists() or (path.parent / layout.WORK / layout.REPLACING).exists():
            raise layout.unfinished(path.parent)
        return None
    if (split := manifest.splits.get(path.stem)) is None:
        return None
    index = File.at(path.with_suffix(layout.OFFSETS))
    shape, stored, start = read_header(index)
    if (shape, stored, index.size) != ((split.n_documents + 1,), np.dtype(np.int64), start + 8 * shape[0]):
        raise BadValueError(
            f"{index.path} does not hold the {split.n_documents + 1} int64 offsets that the manifest promises. "
            "Copy it again, or prepare the corpus again."
        )
    return Shard(
        "fastloader",
        file,
        np.dtype(manifest.dtype),
        split.n_tokens,
        index=index,
        read_index=functools.partial(_read_offsets, start),
        mask=File.at(path.with_suffix(layout.MASK)) if manifest.has_loss_mask else None,
        eos_id=manifest.eos_id,
        bos_id=manifest.bos_id,
        tokenizer=manifest.tokenizer,
    )
