"""A split of a folder that `prepare` or `write_corpus` wrote."""

from typing import Any

import numpy as np

from fastloader.corpus import manifest as layout
from fastloader.corpus.formats.npy import read_header
from fastloader.corpus.indexes import OffsetsFile
from fastloader.corpus.locations import AnyFile, file_at
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError


def probe(file: AnyFile, dtype: np.dtype[Any] | None) -> Shard | None:
    path = file.path
    if path.suffix != layout.TOKENS or path.stem not in layout.SPLITS:
        return None
    manifest = layout.read_manifest(path.parent)
    if manifest is None:
        if path.with_suffix(layout.OFFSETS).is_file() or (path.parent / layout.WORK / layout.REPLACING).is_file():
            raise layout.unfinished(path.parent)
        return None
    if (split := manifest.splits.get(path.stem)) is None:
        return None
    index = file_at(path.with_suffix(layout.OFFSETS))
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
        documents=OffsetsFile(index, start, shape[0], split.n_tokens),
        mask=file_at(path.with_suffix(layout.MASK)) if manifest.has_loss_mask else None,
        eos_id=manifest.eos_id,
        bos_id=manifest.bos_id,
        tokenizer=manifest.tokenizer,
    )
