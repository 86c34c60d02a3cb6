"""Copies the documents of finished parts into the train, val and test files."""

import contextlib
import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import manifest as layout
from fastloader.corpus.arrays import Ints, Mask
from fastloader.errors import BadValueError
from fastloader.prepare.parts import UNFINISHED, Part

Shares = tuple[Fraction, Fraction]  # the fractions of the data for validation and for test


def check_shares(val: Any, test: Any) -> Shares:
    try:
        shares = Fraction(str(val)), Fraction(str(test))
        if min(shares) >= 0 and sum(shares) < 1:
            return shares
    except ValueError:
        pass
    raise BadValueError(
        f"val and test must each be at least 0 and add up to less than 1, but are {val!r} and {test!r}."
    )


def _split_starts(n: int, shares: Shares) -> tuple[int, int]:
    """Returns the indices at which the validation and test splits start, out of `n` items."""
    val, test = (max(1, math.floor(n * share)) if share else 0 for share in shares)
    return n - val - test, n - test


class _SplitWriter:
    def __init__(
        self, folder: Path, name: str, dtype: np.dtype[Any], has_mask: bool, stack: contextlib.ExitStack
    ) -> None:
        suffixes = layout.TOKENS, layout.OFFSETS, *[layout.MASK] * has_mask
        self._files: dict[str, Any] = {s: stack.enter_context((folder / (name + s)).open("w+b")) for s in suffixes}
        self._name, self._dtype = name, dtype
        self.n_tokens = self.n_documents = self.n_skipped = 0
        self._write_header()
        self._files[layout.OFFSETS].write(bytes(8))

    def _write_header(self) -> None:
        """Writes the offsets' `.npy` header. NumPy pads it to a fixed size, so it can be rewritten in place."""
        header = {"descr": "<i8", "fortran_order": False, "shape": (self.n_documents + 1,)}
        self._files[layout.OFFSETS].seek(0)
        np.lib.format.write_array_header_1_0(self._files[layout.OFFSETS], header)

    def append(self, tokens: NDArray[Any], mask: Mask | None, ends: Ints) -> None:
        self._files[layout.TOKENS].write(tokens.astype(self._dtype, copy=False).data)
        self._files[layout.OFFSETS].write((ends + self.n_tokens).data)
        if layout.MASK in self._files:
            self._files[layout.MASK].write((np.ones(len(tokens), bool) if mask is None else mask).data)
        self.n_tokens, self.n_documents = self.n_tokens + len(tokens), self.n_documents + len(ends)

    def finish(self) -> layout.Split:
        self._write_header()
        checksums = {}
        with ThreadPoolExecutor(1) as disk:
            for suffix, file in self._files.items():
                file.flush()
                synced = disk.submit(os.fsync, file.fileno())
                file.seek(0)
                checksums[self._name + suffix] = hashlib.file_digest(file, "sha256").hexdigest()
                synced.result()
        return layout.Split(self.n_documents, self.n_tokens, self.n_skipped, checksums)


def _document_labels(labels: NDArray[Any], next_label: int) -> NDArray[Any]:
    """Gives every fragment the label of its document's last fragment.

    `next_label` is the label to use if the document ends in a later part.
    """
    ended = np.flatnonzero(labels != UNFINISHED)
    return np.append(labels[ended], next_label)[np.searchsorted(ended, np.arange(len(labels)))]


def write_splits(
    parts: list[Part], folder: Path, dtype: np.dtype[Any], has_mask: bool, shares: Shares, split_by: str, n_skipped: int
) -> tuple[dict[str, layout.Split], str]:
    """Writes the splits. Returns them and the method used, which is "position" if "order" has too few documents.

    A skipped record is counted in the split of the next document. `n_skipped` is the total, and any that have no next
    document are counted in the split of the last document.
    """
    split_starts = _split_starts(sum(part.n_documents for part in parts), shares)
    if split_by == "order" and split_starts[0] < 1:
        split_by, split_starts = "position", _split_starts(n_tokens := sum(part.n_tokens for part in parts), shares)
        if split_starts[0] < 1:
            raise BadValueError(
                f"The inputs contain {n_tokens} tokens, too few to split. Add text, or pass val=0 and test=0."
            )

    with contextlib.ExitStack() as stack:
        names = [name for name, share in zip(layout.SPLITS, (1, *shares), strict=True) if share]
        writers = {layout.SPLITS.index(name): _SplitWriter(folder, name, dtype, has_mask, stack) for name in names}
        n_documents = n_tokens = 0
        for number, part in enumerate(parts):
            arrays = part.load()
            ends, ends_document, skips = np.cumsum(arrays["lengths"]), arrays["labels"] != UNFINISHED, arrays["skips"]
            if split_by == "hash":
                later = (parts[i].first_label for i in range(number + 1, len(parts)) if parts[i].n_documents)
                labels = _document_labels(arrays["labels"], next(later, 0))
            elif split_by == "order":
                labels = np.searchsorted(split_starts, n_documents + np.cumsum(ends_document) - ends_document, "right")
            else:  # by position: a split boundary inside a document ends that document
                inside = np.array(
                    sorted({cut - n_tokens for cut in split_starts if 0 < cut - n_tokens <= part.n_tokens}), np.int64
                )
                ends_document, new = ends_document | np.isin(ends, inside), np.setdiff1d(inside, ends)
                at = np.searchsorted(ends, new)
                ends, skips = np.insert(ends, at, new), np.insert(skips, at, 0)
                ends_document = np.insert(ends_document, at, True)
                labels = np.searchsorted(split_starts, n_tokens + ends, "left")
            lengths = np.diff(ends, prepend=0)
            for label in np.unique(labels).tolist():
                in_split = labels == label
                chosen = slice(None) if in_split.all() else np.repeat(in_split, lengths)
                mask = arrays["mask"][chosen] if "mask" in arrays else None
                writers[label].append(
                    arrays["tokens"][chosen], mask, np.cumsum(lengths[in_split])[ends_document[in_split]]
                )
                writers[label].n_skipped += int(skips[in_split].sum())
            n_documents, n_tokens = n_documents + part.n_documents, n_tokens + part.n_tokens
        writers[int(labels[-1])].n_skipped += n_skipped - sum(writer.n_skipped for writer in writers.values())
        return {layout.SPLITS[label]: writer.finish() for label, writer in writers.items()}, split_by
