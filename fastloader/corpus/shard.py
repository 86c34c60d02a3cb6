"""What a format says about one token file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastloader.corpus.arrays import Ints
from fastloader.corpus.storage import File
from fastloader.errors import BadValueError


@dataclass(frozen=True)
class Shard:
    """Where a file's tokens, documents and mask lie. Making one checks the sizes."""

    format: str
    file: File
    dtype: np.dtype[Any]
    n_tokens: int
    header_bytes: int = 0
    index: File | None = None
    read_index: Callable[[File], Ints] | None = None  # gives documents + 1 offsets, in tokens
    mask: File | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    doc_len: int | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        path, expected = self.file.path, self.header_bytes + self.n_tokens * self.dtype.itemsize
        if self.file.size != expected:
            raise BadValueError(
                f"{path} has {self.file.size} bytes, but its {self.format} header or index promises "
                f"{self.n_tokens} tokens of {self.dtype}, so {expected} bytes. Copy or write it again."
            )
        if self.n_tokens == 0:
            raise BadValueError(f"{path} is empty: it holds no tokens. Leave it out, or write it again.")
        if self.mask is not None and self.mask.size != self.n_tokens:
            raise BadValueError(
                f"{self.mask.path} has {self.mask.size} bytes, but must have one for each of {self.n_tokens} "
                "tokens. Copy or write it again."
            )


def sidecar(path: Path) -> File | None:
    return File.at(path) if path.is_file() else None
