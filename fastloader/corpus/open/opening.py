"""`open_corpus`: from the paths that users type to the token files that they mean."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastloader.corpus import manifest as layout
from fastloader.corpus.base import BuiltInCorpus, Corpus
from fastloader.corpus.formats import SIDECAR_SUFFIXES, TOKEN_SUFFIXES, huggingface, masks, sidecar_paths
from fastloader.corpus.formats.native import sharded_splits
from fastloader.corpus.open.files import FileContents, OpenOptions
from fastloader.corpus.open.names import held_out_among, missing_shards, refuse_strays, unused_sidecar
from fastloader.errors import BadValueError, MissingFileError, check_choice, check_optional_int, file_errors
from fastloader.io.listing import is_glob, matches, natural_key
from fastloader.io.paths import AnyPath, PathLike, Paths, appended, as_items, parse_path
from fastloader.io.remote.client import check_options
from fastloader.io.remote.fetching import MAX_THREADS, in_parallel
from fastloader.io.remote.urls import Bucket, Url


def _is_sidecar(path: AnyPath) -> bool:
    return path.name.lower().endswith(SIDECAR_SUFFIXES)


def _listed(given: AnyPath, folder: AnyPath, pattern: str, doubts: list[str]) -> list[AnyPath]:
    """The token files of a folder whose names match. Refuses a set that would mix held-out data into training."""
    with file_errors(folder):
        paths: list[AnyPath] = [path for path in folder.iterdir() if re.match(pattern, path.name)]
    if given == folder and (splits := sharded_splits(folder)):
        if len(splits) > 1:
            raise BadValueError(
                f"{given} holds both train and {splits[1].stem} data. Open a split, such as {folder / 'train'}."
            )
        return splits
    files = [path for path in paths if path.suffix.lower() in TOKEN_SUFFIXES and not _is_sidecar(path)]
    if held_out := held_out_among(files):
        raise BadValueError(
            f"{given} holds both train and {held_out[0]} files, such as {held_out[1].name}. Name one split, by a "
            f"prefix such as train or a glob such as {folder / '*train*'}, or pass a list of the files."
        )
    doubts.extend(filter(None, [unused_sidecar(paths), missing_shards(files)]))
    return files


def _globbed(path: AnyPath) -> list[AnyPath] | None:
    """The files that a glob matches, or None if the path is not a glob."""
    if isinstance(path, Path):
        return [*matches(path)] if is_glob(path) else None
    if not path.is_pattern or path.is_file() or (_names_a_split(path) and (path.parent / layout.MANIFEST).is_file()):
        return None
    if not (found := path.glob()):
        raise MissingFileError(f"{path} matches no file. Check the pattern.")
    return [*found]


def _names_a_split(path: AnyPath) -> bool:
    return path.name.removesuffix(layout.TOKENS) in layout.SPLITS


def _was_prepared(folder: AnyPath) -> bool:
    shards = folder / layout.SHARDS
    with file_errors(folder):
        names = [path.name for path in folder.iterdir()]
    return layout.WORK in names or (
        shards.name in names and shards.is_dir() and any(p.suffix == layout.SHARD_TOKENS for p in shards.iterdir())
    )


def _dangles(path: AnyPath) -> bool:
    return isinstance(path, Path) and os.path.islink(path) and not os.path.exists(path)


def _files(path: AnyPath, doubts: list[str]) -> list[AnyPath]:
    if found := _globbed(path):
        files = [file for file in found if not _is_sidecar(file)] or found
        refuse_strays(path, files)
        if held_out := held_out_among(files):
            doubts.append(
                f"{path} matches {held_out[1]}, which looks held out, together with other files. Narrow the pattern "
                "or, to read them all, pass a list of the files."
            )
        return files
    if _names_a_split(path) and (split := path.with_suffix(layout.TOKENS)) in sharded_splits(path.parent):
        return [split]
    if path.is_file() or _dangles(path):
        return [path.with_suffix(".bin") if path.suffix == ".idx" else path]
    for suffix in TOKEN_SUFFIXES if path.name else ():
        if (whole := appended(path, suffix)).is_file() or _dangles(whole):
            if isinstance(path, Path) and any(next(path.glob(f"*{own}"), None) for own in TOKEN_SUFFIXES):
                doubts.append(
                    f"{path} is also a folder of token files, but {whole.name} beside it was opened. Name that file, "
                    f"or the folder's files with a glob such as {path / '*.bin'}."
                )
            return [whole]
    folder = path if path.is_dir() else path.parent
    if folder.is_dir():
        if not (folder / layout.MANIFEST).is_file() and _was_prepared(folder):
            raise layout.unfinished(folder)
        pattern = r"[^.]" if folder == path else rf"{re.escape(path.name)}[-_.0-9]"
        if files := _listed(path, folder, pattern, doubts):
            return files
        if folder == path and (dataset := huggingface.dataset_in(folder)):
            return [dataset]
    raise MissingFileError(
        f"There is no token file ({', '.join(TOKEN_SUFFIXES)}) at {path}. Check the path, use a glob with ** to "
        "look in subfolders, or make one with `fastloader prepare`."
    )


def _look_around(url: Url) -> None:
    """Asks at once about the files that opening one corpus usually looks for, in place of a round trip for each."""
    if not url.key or url.is_pattern:
        return
    stem = url.with_suffix("") if url.suffix in TOKEN_SUFFIXES else url
    if _names_a_split(url):
        own = [stem.key + suffix for suffix in (layout.TOKENS, layout.OFFSETS, layout.ORIGINS)]
        in_parallel(url.bucket.describe, list({url.key, (url.parent / layout.MANIFEST).key, *own}))
        if (url.parent / layout.MANIFEST).is_file():
            return
    suffixes = [".idx", *TOKEN_SUFFIXES, *[".bin.index", ".bin.loss"] * (url != stem or _names_a_split(url))]
    keys = {url.key, *(stem.key + suffix for suffix in suffixes)}
    if isinstance(mask := masks.path_of_mask(appended(stem, ".npy")), Url):
        keys.add(mask.key)
    in_parallel(url.bucket.describe, list(keys))


def _with_sidecars(link: Path) -> Path:
    """Of a link and the names that it leads through, the first with the most indexes and masks beside it.

    That is the target if only the tokens were linked, and the link itself in a store such as Hugging Face's cache.
    """

    def count(path: Path) -> int:
        return sum(os.path.lexists(str(beside)) for beside in sidecar_paths(path))

    best = path = link
    while os.path.islink(path) and os.path.isfile(path):
        path = path.parent / path.readlink()
        if (n := count(path)) and n > count(best):
            best = Path(os.path.realpath(path.parent), path.name)
    return best


def _without_masks(files: list[AnyPath]) -> list[AnyPath]:
    """Masks that have a token file's suffix are read with their tokens."""
    kept = []
    for file in files:
        if (tokens := masks.path_of_tokens(file)) is None:
            kept.append(file)
        elif len(files) > 1 and not tokens.is_file():
            raise MissingFileError(f"{file} is the loss mask of {tokens}, which is missing. Copy that too.")
    return kept or files


def _resolve(given: list[AnyPath], doubts: list[str]) -> list[AnyPath]:
    """Each file that the paths mean, once however it is spelled, in natural order."""
    urls = [path for path in given if isinstance(path, Url)]
    if len(urls) == 1:
        _look_around(urls[0])
    listed = in_parallel(lambda path: _files(path, doubts), given, MAX_THREADS if urls else 1)
    real_folders: dict[str, str] = {}  # resolving each file's own path would cost a system call for each part
    unique: dict[str, tuple[AnyPath, AnyPath]] = {}  # the name that orders a file, and the one to open
    for file in _without_masks([file.absolute() for files in listed for file in files]):
        if isinstance(file, Url):
            unique.setdefault(str(file), (file, file))
        elif os.path.islink(file):
            unique.setdefault(os.path.realpath(file), (file, _with_sidecars(file)))
        else:
            folder, name = os.path.split(file)
            if folder not in real_folders:
                real_folders[folder] = os.path.realpath(folder)
            unique.setdefault(os.path.join(real_folders[folder], name), (file, file))
    return [file for _, file in sorted(unique.values(), key=lambda pair: natural_key(pair[0]))]


def open_corpus(
    paths: Paths,
    *,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    doc_len: int | None = None,
    read: str = "mmap",
    tokenizer: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    check_tokens: bool = True,
) -> Corpus:
    """Opens token files in place, as one sequence, in natural order.

    Args:
        paths: a file, a prefix such as `data/train`, a folder, a glob, or a list of them. Each is a local
            path, or an `s3://`, `gs://`, `az://` or `https://` URL. A folder may be one that `save_to_disk` wrote.
        dtype: for files that do not record their width. The default is uint16.
        eos_id: the token that ends a document, for files with no index of documents.
        bos_id: the token that starts one.
        doc_len: the length of every document.
        read: for local files: "mmap", or "pread" for network file systems and to keep tokens out of resident memory.
        tokenizer: what `decode` uses, where the files do not say.
        storage_options: for URLs, the keywords of obstore's store, such as `endpoint` and `access_key_id`.
        check_tokens: False takes files as tokens of `dtype` even if their content looks like something else.
    """
    try:
        stored = None if dtype is None else np.dtype(dtype)
        if stored is not None and (stored.kind not in "iu" or not stored.isnative):
            raise TypeError
    except TypeError:
        raise BadValueError(f"dtype must be a little-endian integer type like 'uint16', but is {dtype!r}.") from None
    options = OpenOptions(
        dtype=stored,
        eos_id=eos_id,
        bos_id=bos_id,
        doc_len=check_optional_int("doc_len", doc_len),
        read=check_choice("read", read, ("mmap", "pread")),
        tokenizer=None if tokenizer is None else os.fspath(tokenizer),
        check_tokens=bool(check_tokens),
    )
    buckets: dict[str, Bucket] = {}
    storage_options = check_options(storage_options)
    given = [parse_path(path, "paths", storage_options, buckets) for path in as_items(paths)]
    doubts: list[str] = []
    contents = FileContents(_resolve(given, doubts), options)
    for doubt in sorted(doubts)[:1] + contents.doubts:
        logging.getLogger("fastloader").warning("%s", doubt)
    for bucket in buckets.values():
        bucket.warn_of_hidden_files()
    return BuiltInCorpus(contents)
