"""`write_corpus`: writes a corpus from documents that are already tokenized."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Corpus, Manifest, open_corpus
from fastloader.corpus.arrays import Mask, as_int32, mask_array, token_array
from fastloader.corpus.bundle import Arrays
from fastloader.corpus.paths import PathLike, as_path
from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, check_optional_int, file_errors
from fastloader.prepare.parts import DISK_REMEDY, PART_CHARACTERS, store_part
from fastloader.prepare.splitting import write_splits
from fastloader.prepare.workspace import Workspace


def _tokens_and_mask(item: Any, number: int) -> tuple[NDArray[np.int32], Mask | None]:
    name = f"Document {number}"
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[0], "__len__")
    tokens = as_int32(name, token_array(name, item[0] if is_pair else item)).copy()  # the source may reuse its arrays
    if not is_pair or item[1] is None:
        return tokens, None
    return tokens, mask_array(f"The mask of document {number}", item[1], len(tokens)).copy()


def _token_parts(documents: Iterable[Any]) -> Iterator[Arrays]:
    numbered = enumerate(documents)
    while True:
        batch, size = [], 0
        for number, item in numbered:
            batch.append(_tokens_and_mask(item, number))
            if (size := size + len(batch[-1][0]) + 128) >= PART_CHARACTERS:
                break
        if not batch:
            return
        arrays: Arrays = {
            "tokens": np.concatenate([tokens for tokens, _ in batch]),
            "lengths": np.array([len(tokens) for tokens, _ in batch]),
            "labels": np.zeros(len(batch), np.int8),
            "skips": np.zeros(len(batch), np.int8),
        }
        if any(mask is not None for _, mask in batch):
            arrays["mask"] = np.concatenate([np.ones(len(t), bool) if mask is None else mask for t, mask in batch])
        yield arrays


def write_corpus(
    out: PathLike, documents: Iterable[Any], *, eos_id: int | None = None, overwrite: bool = False
) -> Corpus:
    """Writes token arrays, or `(tokens, mask)` pairs, to the folder `out` as one `train` split, and opens it.

    `documents` is streamed. Token ids are stored unchanged, as uint16 if they fit. `eos_id` is recorded in the manifest
    but is not appended to the documents.
    """
    folder, eos_id = as_path(out, "out").absolute(), check_optional_int("eos_id", eos_id, 0, INT32_MAX)
    if not isinstance(documents, Iterable):
        raise BadTypeError(f"documents must be an iterable of token arrays, but is a {type(documents).__name__}.")
    workspace = Workspace(folder, overwrite)
    with workspace.opened():
        parts, low, high, has_mask = [], 0, eos_id or 0, False
        for number, arrays in enumerate(_token_parts(documents)):
            low, high = min(low, arrays["tokens"].min(initial=0)), max(high, arrays["tokens"].max(initial=0))
            dtype = np.dtype(np.int32 if low < 0 else np.uint16 if high < 2**16 else np.uint32)
            arrays["tokens"], has_mask = arrays["tokens"].astype(dtype), has_mask or "mask" in arrays
            parts.append(store_part(workspace.parts / f"{number}.part", arrays))
        if not any(part.n_tokens for part in parts):
            raise BadValueError("documents contains no tokens. Pass at least one non-empty document.")
        with file_errors(folder, DISK_REMEDY):
            splits, method = write_splits(
                parts, workspace.staged, dtype, has_mask, (Fraction(0), Fraction(0)), "order", 0
            )
            workspace.commit(Manifest(dtype.name, None, None, eos_id, None, has_mask, method, splits, {}))
    return open_corpus(folder / "train.bin")
