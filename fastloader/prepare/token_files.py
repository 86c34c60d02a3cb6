"""Writes the tokens, document offsets and mask of one shard or split."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus import manifest as layout
from fastloader.io.folders import sha256_of


class TokenFiles(contextlib.ExitStack):
    """Files named `stem` plus a suffix. Use it in a `with` block."""

    def __init__(self, stem: Path, token_suffix: str, *, has_mask: bool) -> None:
        super().__init__()
        self.stem, self._token_suffix = stem, token_suffix
        self._digests = {suffix: hashlib.sha256() for suffix in (token_suffix, *[layout.MASK] * has_mask)}
        with contextlib.ExitStack() as opened:
            suffixes = *self._digests, layout.OFFSETS
            self._files: dict[str, Any] = {s: opened.enter_context(self.path(s).open("wb")) for s in suffixes}
            self.push(opened.pop_all())
        self.n_tokens = self.n_documents = 0
        self._files[layout.OFFSETS].write(bytes(layout.OFFSETS_HEADER_BYTES + 8))

    def path(self, suffix: str) -> Path:
        return self.stem.with_name(self.stem.name + suffix)

    def _write(self, suffix: str, values: NDArray[Any]) -> None:
        self._files[suffix].write(values.data)
        self._digests[suffix].update(values.data)

    def end_documents(self, ends: Ints) -> None:
        """`ends` count from the next token to be appended."""
        self._files[layout.OFFSETS].write((ends + self.n_tokens).data)
        self.n_documents += len(ends)

    def append(self, tokens: NDArray[Any], mask: Mask | None) -> None:
        """Without a mask, the tokens are all learned."""
        self._write(self._token_suffix, tokens)
        if layout.MASK in self._files:
            self._write(layout.MASK, np.ones(len(tokens), bool) if mask is None else mask)
        self.n_tokens += len(tokens)

    def finish(self) -> dict[str, str]:
        """Closes the files. Returns the SHA-256 of each, by suffix."""
        header = {"descr": "<i8", "fortran_order": False, "shape": (self.n_documents + 1,)}
        self._files[layout.OFFSETS].seek(0)
        np.lib.format.write_array_header_1_0(self._files[layout.OFFSETS], header)  # padded to a fixed size
        self.close()
        checksums = {suffix: digest.hexdigest() for suffix, digest in self._digests.items()}
        return checksums | {layout.OFFSETS: sha256_of(self.path(layout.OFFSETS))}
