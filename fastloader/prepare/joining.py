"""Copies the shards into one set of files for each split, for a corpus that is not sharded."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

from fastloader.arrays import SCAN_TOKENS
from fastloader.corpus import manifest as prepared
from fastloader.errors import file_errors
from fastloader.io.folders import DISK_REMEDY, LocalFolder, fsync, sha256_of
from fastloader.prepare.origins import read_table, write_tables
from fastloader.prepare.splits import read_file, read_offsets
from fastloader.prepare.token_files import TokenFiles


def _copy_tokens(home: LocalFolder, entry: prepared.ShardEntry, tokens: range, dtype: str, files: TokenFiles) -> None:
    # `write_corpus` widens its dtype as it meets larger ids, and adds a mask when it meets one. Records of ids
    # are written as uint32, which may be wider than all of them need.
    width = entry.sizes[prepared.SHARD_TOKENS] // entry.n_tokens
    stored = dtype if width == np.dtype(dtype).itemsize else f"u{width}"
    for at in tokens[::SCAN_TOKENS]:
        n, mask = min(SCAN_TOKENS, tokens.stop - at), None
        ids = np.fromfile(home.path / entry.file_name(prepared.SHARD_TOKENS), stored, n, offset=at * width)
        if prepared.MASK in entry.sizes:
            mask = np.fromfile(home.path / entry.file_name(prepared.MASK), bool, n, offset=at)
        files.append(ids.astype(dtype, copy=False), mask)


def _join_split(home: LocalFolder, manifest: prepared.Manifest, stem: Path) -> prepared.Split:
    split = manifest.splits[stem.name]
    with TokenFiles(stem, prepared.TOKENS, has_mask=manifest.has_loss_mask) as files:
        for entry, documents, tokens in manifest.parts_of(split):
            ends = read_offsets(home, entry)[documents.start + 1 : documents.stop + 1]
            files.end_documents(np.minimum(ends, tokens.stop) - tokens.start)
            if tokens:
                _copy_tokens(home, entry, tokens, manifest.dtype, files)
        checksums = files.finish()
    if files.n_tokens != split.n_tokens:
        raise OSError("a finished shard was cut short")
    if manifest.columns is not None:
        tables = (
            read_table(read_file(home, entry, prepared.ORIGINS), entry.lines_before).slice(rows.start, len(rows))
            for entry, rows, _ in manifest.parts_of(split)
        )
        write_tables(files.path(prepared.ORIGINS), tables, manifest.columns)
        checksums[prepared.ORIGINS] = sha256_of(files.path(prepared.ORIGINS))
    for suffix in checksums:
        fsync(files.path(suffix))
    named = {stem.name + suffix: checksum for suffix, checksum in checksums.items()}
    return dataclasses.replace(split, checksums=named | split.checksums, first_document=0, first_token=0)


def join(home: LocalFolder, manifest: prepared.Manifest) -> tuple[prepared.Manifest, Path]:
    """Joins the shards that `manifest` lists. Returns the new manifest, and a new folder that holds the files."""
    with file_errors(home.path.parent, DISK_REMEDY):
        staged = Path(tempfile.mkdtemp(dir=home.drafts))
        splits = {name: _join_split(home, manifest, staged / name) for name in manifest.splits}
    return dataclasses.replace(manifest, splits=splits, shards=[]), staged
