"""What a format says about one token file."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastloader.corpus.documents import Documents
from fastloader.corpus.locations import AnyFile
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import Records
from fastloader.errors import BadValueError


class Hints(NamedTuple):
    """What the caller of `open_corpus` says about files that do not describe themselves."""

    dtype: np.dtype[Any] | None
    check_tokens: bool


@dataclass(frozen=True)
class Shard:
    """Where a file's tokens, documents and mask lie. The sizes are checked when it is made.

    If the corpus has only a `part` of the file's tokens, `documents` and `records` cover just that part.
    """

    format: str
    file: AnyFile
    dtype: np.dtype[Any]
    n_tokens: int
    header_bytes: int = 0
    index: AnyFile | None = None
    documents: Documents | None = None  # read from `index`
    mask: AnyFile | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    doc_len: int | None = None
    tokenizer: RecordedTokenizer | None = None
    part: range | None = None
    records: Records | None = None
    checksums: tuple[str | None, ...] | None = None  # of the token file, index and mask, if a manifest lists them
    doubt: str | None = None  # a warning, if the content does not look like such tokens

    @property
    def used(self) -> range:
        """The file's tokens that belong to the corpus."""
        return self.part or range(self.n_tokens)

    def __post_init__(self) -> None:
        path, expected = self.file.path, self.header_bytes + self.n_tokens * self.dtype.itemsize
        if self.file.size != expected:
            raise BadValueError(
                f"{path} has {self.file.size} bytes, but its {self.format} header or index promises "
                f"{self.n_tokens} tokens of {self.dtype}, so {expected} bytes. Copy or write it again."
            )
        if self.mask is not None and self.mask.size != self.n_tokens:
            raise BadValueError(
                f"{self.mask.path} has {self.mask.size} bytes, but must have one for each of {self.n_tokens} "
                "tokens. Copy or write it again."
            )
