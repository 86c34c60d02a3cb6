"""What a format says about one token file."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastloader.arrays import Ints, Mask
from fastloader.corpus.documents import Documents
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import Records
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile


class Hints(NamedTuple):
    """What the caller of `open_corpus` says about files that do not describe themselves."""

    dtype: np.dtype[Any] | None
    check_tokens: bool
    field: str | None = None


@dataclass(frozen=True)
class Shard:
    """Where a file's tokens, documents and mask lie. The sizes are checked when it is made.

    If the corpus has only a `part` of the file's tokens, `documents` and `records` cover just that part.
    If its tokens lie among other data, `n_tokens` counts the whole file as tokens, and `runs` says which are.
    If those start at bytes that are not multiples of their width, the file counts once for each of `shifts`, read from
    that byte on, and `runs` points into these copies laid end to end.
    """

    format: str
    file: AnyFile
    dtype: np.dtype[Any]
    n_tokens: int
    header_bytes: int = 0
    index: AnyFile | None = None
    documents: Documents | None = None  # read from `index`
    documents_are_default: bool = False  # the caller's `eos_id`, `bos_id` or `doc_len` replaces them
    mask: AnyFile | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    doc_len: int | None = None
    tokenizer: RecordedTokenizer | None = None
    part: range | None = None
    records: Records | None = None
    checksums: tuple[str | None, ...] | None = None  # of the token file, index and mask, if a manifest lists them
    doubt: str | None = None  # a warning, if the content does not look like such tokens
    preferences: bool | None = None  # whether its documents are chosen and rejected answers in turn, if that is known
    prompts: bool = False  # its documents were prepared as prompts, with no end token
    runs: Ints | None = field(default=None, compare=False)  # [2, n]: the start and the length of each
    shifts: tuple[int, ...] = (0,)
    derived_mask: Mask | None = field(default=None, compare=False)  # in place of `mask`, if no file holds one as it is

    @property
    def has_mask(self) -> bool:
        return self.mask is not None or self.derived_mask is not None

    @property
    def n_used(self) -> int:
        return len(self.used) if self.runs is None else int(self.runs[1].sum())

    @property
    def used(self) -> range:
        """The file's tokens that belong to the corpus, unless it has `runs`."""
        return self.part or range(self.n_tokens)

    def __post_init__(self) -> None:
        path, expected = self.file.path, self.header_bytes + self.n_tokens * self.dtype.itemsize
        if self.runs is None and self.file.size != expected:
            raise BadValueError(
                f"{path} has {self.file.size} bytes, but its {self.format} header or index promises "
                f"{self.n_tokens} tokens of {self.dtype}, so {expected} bytes. Copy or write it again."
            )
        if self.mask is not None and self.mask.size != self.n_tokens:
            raise BadValueError(
                f"{self.mask.path} has {self.mask.size} bytes, but must have one for each of {self.n_tokens} "
                "tokens. Copy or write it again."
            )
