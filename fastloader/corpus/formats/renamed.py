"""Our own files, away from their manifest: `sft.bin`, with `sft.offsets.npy`, `sft.mask` or both beside it."""

import contextlib
import dataclasses

import numpy as np

from fastloader.corpus import manifest as prepared
from fastloader.corpus.formats import bare
from fastloader.corpus.formats.npy import read_header
from fastloader.corpus.indexes import OffsetsFile
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile, sidecar

_WIDTHS = (2, 4)  # not 1, which offsets in bytes, or a mask as wide as the tokens, would fit


def _offsets(index: AnyFile) -> tuple[OffsetsFile | None, int]:
    """Returns the documents and their number of tokens, or `(None, 0)` if the file is not one of our indexes."""
    with contextlib.suppress(BadValueError):
        shape, dtype, start = read_header(index)
        if (len(shape), dtype, index.size) == (1, np.dtype("i8"), start + 8 * shape[0]) and index.read(
            start, 8
        ) == bytes(8):
            n_tokens = int.from_bytes(index.read(index.size - 8), "little")
            return OffsetsFile(index, start, shape[0], n_tokens), n_tokens
    return None, 0


def probe(file: AnyFile, hints: Hints) -> Shard | None:
    """Another tool may use these names too, so sidecars that do not fit the tokens get a warning, and are not read."""
    if file.path.suffix != prepared.TOKENS:
        return None
    index, mask = (sidecar(file.path.with_suffix(suffix)) for suffix in (prepared.OFFSETS, prepared.MASK))
    if not (index or mask):
        return None
    documents, n_tokens = _offsets(index) if index else (None, mask.size if mask else 0)
    widths = [hints.dtype.itemsize] if hints.dtype else _WIDTHS
    width = next((width for width in widths if 0 < n_tokens * width == file.size), None)
    if width is None or (mask and mask.size != n_tokens):
        shard, names = bare.describe(bare.FORMAT, file, hints), [str(own.path) for own in (index, mask) if own]
        doubt = (
            f"{file.path} is read without {' and '.join(names)}, since the sizes disagree for {shard.n_tokens} tokens "
            f"of {shard.dtype}. Check dtype=, and copy them all again or, if they do not belong together, rename them."
        )
        return dataclasses.replace(shard, doubt=shard.doubt or doubt)
    dtype = hints.dtype or np.dtype(f"u{width}")
    return bare.describe(
        bare.FORMAT, file, hints, dtype, index=index, mask=mask, documents=documents, documents_are_default=True
    )
