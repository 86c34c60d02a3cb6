"""Opens one split of a folder that `prepare` or `write_corpus` wrote.

The path `train.bin` stands for the split even in a sharded folder, which has no such file.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastloader.arrays import digest_of
from fastloader.corpus import manifest as prepared
from fastloader.corpus.annotations import kind_from_json
from fastloader.corpus.columns import Column, FileColumn, Run
from fastloader.corpus.documents import Documents, Sliced
from fastloader.corpus.formats.npy import read_header
from fastloader.corpus.indexes import OffsetsFile
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import StoredRecords
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError, MissingFileError
from fastloader.io.paths import AnyFile, AnyPath, file_at, listed_file

FORMAT = "fastloader"
# What `write_corpus` adds to a manifest's settings. A reader that ignores them still reads the right tokens.
ATTACHED, IS_TUNING, NO_DOCUMENTS = "attached", "is_tuning", "no_documents"


def column_file(checksum: str) -> str:
    """Returns the path, in a prepared folder, of the file that holds one shard's entries of an attached column."""
    return f"{prepared.SHARDS}/{checksum[:32]}{prepared.COLUMN}"


def _common(folder: AnyPath, manifest: prepared.Manifest) -> dict[str, Any]:
    """Returns the fields of `Shard` that are the same throughout a prepared folder."""
    name, files, settings = manifest.tokenizer, manifest.tokenizer_files, manifest.settings
    is_tuning = any(map(settings.get, ("chat", "mask_prompt", "preferences", IS_TUNING)))
    return {
        "format": FORMAT,
        "dtype": np.dtype(manifest.dtype),
        "eos_id": manifest.eos_id,
        "bos_id": manifest.bos_id,
        "preferences": bool(settings.get("preferences")) if is_tuning else None,
        "prompts": bool(settings.get("prompts")),
        "tokenizer": name and RecordedTokenizer(name, manifest.vocabulary, files, folder, manifest.vocab_size),
    }


def _pinned(path: AnyPath) -> Callable[[], AnyFile]:
    """Returns a getter for the file's current version. Training does not need the file, so only the getter raises."""
    file = file_at(path) if path.is_file() else None

    def get() -> AnyFile:
        if file is None:
            raise MissingFileError(f"{path} was missing when the corpus was opened. Copy it too, and open it again.")
        return file

    return get


def _whole_split(path: AnyPath, manifest: prepared.Manifest) -> Shard:
    split, file, index = manifest.splits[path.stem], file_at(path), file_at(path.with_suffix(prepared.OFFSETS))
    shape, stored, start = read_header(index)
    if (shape, stored, index.size) != (
        (split.n_documents + 1,),
        np.dtype(np.int64),
        start + 8 * (split.n_documents + 1),
    ):
        raise BadValueError(
            f"{index.path} does not hold the {split.n_documents + 1} int64 offsets that the manifest promises. "
            "Copy it again, or prepare the corpus again."
        )
    records = None
    if manifest.columns is not None:
        table, rows, cut = _pinned(path.with_suffix(prepared.ORIGINS)), range(split.n_documents), split.n_bytes is None
        records = StoredRecords(table, rows, manifest.columns, n_bytes=split.n_bytes, cut=cut)
    return Shard(
        file=file,
        n_tokens=split.n_tokens,
        index=index,
        documents=OffsetsFile(index, start, shape[0], split.n_tokens),
        mask=file_at(path.with_suffix(prepared.MASK)) if manifest.has_loss_mask else None,
        records=records,
        checksums=tuple(split.checksums.get(path.stem + s) for s in (prepared.TOKENS, prepared.OFFSETS, prepared.MASK)),
        **_common(path.parent, manifest),
    )


def _shard_file(folder: AnyPath, entry: prepared.ShardEntry, suffix: str) -> AnyFile:
    return listed_file(folder / entry.file_name(suffix), entry.sizes[suffix], entry.checksums[suffix])


def _shards_of_split(folder: AnyPath, manifest: prepared.Manifest, split: prepared.Split) -> Iterator[Shard]:
    """Makes no request: the manifest says all that opening needs."""
    common = _common(folder, manifest)
    for entry, rows, tokens in manifest.parts_of(split):
        file, whole = functools.partial(_shard_file, folder, entry), len(tokens) == entry.n_tokens
        index = file(prepared.OFFSETS)
        documents: Documents = OffsetsFile(index, prepared.OFFSETS_HEADER_BYTES, entry.n_documents + 1, entry.n_tokens)
        records = StoredRecords(
            functools.partial(file, prepared.ORIGINS),
            rows,
            manifest.columns or {},
            n_bytes=entry.n_bytes if whole and split.n_bytes is not None else None,
            cut=split.n_bytes is None,
            lines_before=entry.lines_before,
        )
        yield Shard(
            file=file(prepared.SHARD_TOKENS),
            n_tokens=entry.n_tokens,
            part=None if whole else tokens,
            index=index,
            documents=documents if whole else Sliced(documents, rows, tokens),
            mask=file(prepared.MASK) if manifest.has_loss_mask else None,
            records=None if manifest.columns is None else records,
            checksums=tuple(entry.checksums.get(s) for s in (prepared.SHARD_TOKENS, prepared.OFFSETS, prepared.MASK)),
            **common,
        )


def sharded_splits(folder: AnyPath) -> list[AnyPath]:
    """Returns a path such as `train.bin` for each split of a sharded folder, and none for any other folder."""
    try:
        manifest = prepared.read_manifest(folder)
    except BadValueError:  # other tools have files of that name too
        if (folder / prepared.SHARDS).is_dir():
            raise
        return []
    return [folder / (name + prepared.TOKENS) for name in manifest.splits] if manifest and manifest.shards else []


def open_split(path: AnyPath) -> list[Shard] | None:
    """Returns the shards of a split, or None if the path is not one."""
    folder = path.parent
    if (
        path.suffix == prepared.SHARD_TOKENS
        and folder.name == prepared.SHARDS
        and path.with_suffix(prepared.OFFSETS).is_file()
    ):
        raise BadValueError(
            f"{path} is one shard of a prepared corpus, and may hold documents of any split. Open a split, such as "
            f"{folder.parent / 'train'}."
        )
    if path.suffix != prepared.TOKENS or path.stem not in prepared.SPLITS:
        return None
    manifest = prepared.read_manifest(folder)
    if manifest is None:
        if path.with_suffix(prepared.OFFSETS).is_file() or (folder / prepared.WORK / prepared.REPLACING).is_file():
            raise prepared.unfinished(folder)
        return None
    if (split := manifest.splits.get(path.stem)) is None:
        if path.with_suffix(prepared.OFFSETS).is_file():
            raise BadValueError(f"{path} is left over: {folder / prepared.MANIFEST} lists no such split. Delete it.")
        return None
    if manifest.shards and not split.n_tokens:
        raise BadValueError(f"The {path.stem} split of {folder} is empty. Prepare it again with a larger fraction.")
    shards = list(_shards_of_split(folder, manifest, split)) if manifest.shards else [_whole_split(path, manifest)]
    if manifest.settings.get(NO_DOCUMENTS):
        return [dataclasses.replace(shard, index=None, documents=None) for shard in shards]
    return shards


def attached_columns(path: AnyPath) -> dict[str, Column]:
    """Returns the columns that `write_corpus` stored with a split, in files like those of `annotate`. It reads none."""
    folder, columns = path.parent, dict[str, Column]()
    manifest = prepared.read_manifest(folder)
    for name, stored in manifest.settings.get(ATTACHED, {}).items() if manifest else ():
        kind, files = kind_from_json(stored["kind"]), zip(stored["checksums"], stored["sizes"], strict=True)
        runs = [Run(listed_file(folder / column_file(digest), n, digest), 0, n // kind.width) for digest, n in files]
        columns[name] = FileColumn(f"column {name!r} of {folder}", kind, runs, digest_of(stored["checksums"]))
    return columns
