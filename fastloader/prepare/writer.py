"""Writes a task's documents as shards.

A shard is named by a hash of its content. So a task that runs twice writes the same files, and a new corpus never
changes a file of the one that it replaces.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus import manifest as prepared
from fastloader.io.folders import sha256_of
from fastloader.prepare.origins import Row, table_of, write_tables
from fastloader.prepare.token_files import TokenFiles
from fastloader.prepare.workspace import Run
from fastloader.text.columns import type_of

# A shard ends after the first whole batch that takes it past either limit. They bound a worker's disk and memory.
SHARD_TOKENS = 1 << 28
_ROW_BYTES, _MAX_ROWS_BYTES = 256, 1 << 26


@dataclass
class WrittenShard:
    """A shard, and what splitting needs to know of it.

    `label` is its split if documents are split by hash, and otherwise 0. `n_skipped` counts the records that were
    skipped just before any of its documents, and `carried` those of earlier tasks that came just before its first.
    """

    entry: prepared.ShardEntry
    label: int = 0
    n_skipped: int = 0
    carried: int = 0
    attached: dict[str, tuple[str, int]] = field(default_factory=dict)  # the SHA-256 and size of each column's file


class ShardWriter(contextlib.ExitStack):
    """Writes one label's shards, listed in `parts`. `columns` names the kept columns."""

    def __init__(self, run: Run, scratch: Path, label: int, columns: Sequence[str]) -> None:
        super().__init__()
        self._run, self._stem, self._label, self._columns = run, scratch / str(label), label, columns
        self._files: TokenFiles | None = None
        self._rows: list[Row] = []
        self._rows_bytes = 0
        self.parts: list[WrittenShard] = []

    def append(self, tokens: NDArray[Any], mask: Mask | None, ends: Ints, rows: Sequence[Row]) -> None:
        """Writes tokens. `ends` and `rows` have an entry for each document that ends among them."""
        if self._files is None:
            self._files = self.enter_context(TokenFiles(self._stem, prepared.SHARD_TOKENS, has_mask=mask is not None))
        self._files.end_documents(ends)
        self._files.append(tokens, mask)
        self._rows += rows
        self._rows_bytes += _ROW_BYTES * len(rows)
        if rows and rows[0].columns:
            self._rows_bytes += sum(len(v) + 64 if isinstance(v, str) else 32 for row in rows for v in row.columns)
        is_full = self._files.n_tokens >= SHARD_TOKENS or self._rows_bytes >= _MAX_ROWS_BYTES
        if is_full and len(ends) and ends[-1] == len(tokens):
            self.end_shard()

    def end_shard(self) -> None:
        if (files := self._files) is None:
            return
        checksums, rows = files.finish(), self._rows
        self._files, self._rows, self._rows_bytes = None, [], 0
        types = {name: type_of(row.columns[i] for row in rows) for i, name in enumerate(self._columns)}
        write_tables(files.path(prepared.ORIGINS), [table_of(rows, types)], types)
        entry = publish(self._run, files, checksums, sum(row.n_bytes for row in rows))
        self.parts.append(WrittenShard(entry, self._label, sum(row.n_skipped for row in rows)))


def publish(run: Run, files: TokenFiles, checksums: dict[str, str], n_bytes: int) -> prepared.ShardEntry:
    """Names a shard's finished files by their content, and moves them into place, with any table of origins."""
    if files.path(prepared.ORIGINS).exists():
        checksums[prepared.ORIGINS] = sha256_of(files.path(prepared.ORIGINS))
    entry = prepared.ShardEntry(
        name=hashlib.sha256(repr(checksums).encode()).hexdigest()[:32],
        n_documents=files.n_documents,
        n_tokens=files.n_tokens,
        n_bytes=n_bytes,
        sizes={suffix: files.path(suffix).stat().st_size for suffix in checksums},
        checksums=checksums,
    )
    for suffix in checksums:
        run.home.move_in(files.path(suffix), entry.file_name(suffix), durable=run.sharded)
    return entry
