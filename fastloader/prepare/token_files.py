"""Writes the tokens, document offsets and mask of one shard or split."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus import manifest as prepared
from fastloader.io.folders import sha256_of


class TokenFiles(contextlib.ExitStack):
    """The open files, each named `stem` plus a suffix. Use it as a context manager."""

    def __init__(self, stem: Path, token_suffix: str, *, has_mask: bool) -> None:
        super().__init__()
        self.stem, self._token_suffix = stem, token_suffix
        self._digests = {suffix: hashlib.sha256() for suffix in (token_suffix, *[prepared.MASK] * has_mask)}
        with contextlib.ExitStack() as opened:
            suffixes = *self._digests, prepared.OFFSETS
            self._files: dict[str, Any] = {s: opened.enter_context(self.path(s).open("wb")) for s in suffixes}
            self.push(opened.pop_all())
        self.n_tokens = self.n_documents = 0
        self._files[prepared.OFFSETS].write(bytes(prepared.OFFSETS_HEADER_BYTES + 8))

    def path(self, suffix: str) -> Path:
        return self.stem.with_name(self.stem.name + suffix)

    def _write(self, suffix: str, values: NDArray[Any]) -> None:
        self._files[suffix].write(values.data)
        self._digests[suffix].update(values.data)

    def end_documents(self, ends: Ints) -> None:
        """Records where documents end. `ends` are relative to the next token that will be appended."""
        self._files[prepared.OFFSETS].write((ends + self.n_tokens).data)
        self.n_documents += len(ends)

    def append(self, tokens: NDArray[Any], mask: Mask | None) -> None:
        """Writes tokens and their mask. If `mask` is None, all the tokens are learned."""
        self.append_tokens(tokens)
        if prepared.MASK in self._files:
            self.append_mask(np.ones(len(tokens), bool) if mask is None else mask)

    def append_tokens(self, tokens: NDArray[Any]) -> None:
        self._write(self._token_suffix, tokens)
        self.n_tokens += len(tokens)

    def append_mask(self, mask: Mask) -> None:
        self._write(prepared.MASK, mask)

    def finish(self) -> dict[str, str]:
        """Closes the files. Returns the SHA-256 of each, by suffix."""
        header = {"descr": "<i8", "fortran_order": False, "shape": (self.n_documents + 1,)}
        self._files[prepared.OFFSETS].seek(0)
        np.lib.format.write_array_header_1_0(self._files[prepared.OFFSETS], header)  # padded to a fixed size
        self.close()
        checksums = {suffix: digest.hexdigest() for suffix, digest in self._digests.items()}
        return checksums | {prepared.OFFSETS: sha256_of(self.path(prepared.OFFSETS))}
