"""`open_corpus`: from the paths that users type to the token files that they mean."""

import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fastloader.corpus import manifest as layout
from fastloader.corpus.base import Corpus
from fastloader.corpus.files import FileCorpus
from fastloader.corpus.formats import SIDECAR_SUFFIXES, TOKEN_SUFFIXES
from fastloader.corpus.paths import PathLike, Paths, as_list, is_glob, matches, natural_key, without_repeats
from fastloader.errors import BadValueError, MissingFileError, check_choice, check_optional_int, file_errors


def _is_sidecar(path: Path) -> bool:
    return path.name.lower().endswith(SIDECAR_SUFFIXES)


def _listed(given: Path, folder: Path, pattern: str) -> list[Path]:
    """The token files of a folder whose names match, unless they would pour held-out data into training."""
    with file_errors(folder):
        paths = [folder / name for name in os.listdir(folder) if re.match(pattern, name)]
    files = [path for path in paths if path.suffix.lower() in TOKEN_SUFFIXES and not _is_sidecar(path)]
    words = {word for path in files for word in re.findall("[a-z]+", path.stem.lower())}
    if "train" in words and (held_out := words & {"val", "valid", "validation", "test"}):
        raise BadValueError(
            f"{given} holds both train and {min(held_out)} files. Name one split, as in {folder / 'train'}, or "
            "give a glob."
        )
    return files


def _files(path: Path) -> list[Path]:
    if is_glob(path):
        found = matches(path)
        return [file for file in found if not _is_sidecar(file)] or found
    if path.is_file():
        return [path.with_suffix(".bin") if path.suffix == ".idx" else path]
    for suffix in TOKEN_SUFFIXES:
        if (whole := Path(f"{path}{suffix}")).is_file():
            return [whole]
    folder = path if path.is_dir() else path.parent
    if folder.is_dir():
        if (folder / layout.WORK).exists() and not (folder / layout.MANIFEST).exists():
            raise layout.unfinished(folder)
        if files := _listed(path, folder, r"[^.]" if folder == path else rf"{re.escape(path.name)}[-_.0-9]"):
            return files
    raise MissingFileError(
        f"There is no token file ({', '.join(TOKEN_SUFFIXES)}) at {path}. Check the path, or make one with "
        "`fastloader prepare`."
    )


def open_corpus(
    paths: Paths,
    *,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    doc_len: int | None = None,
    read: str = "mmap",
    tokenizer: PathLike | None = None,
) -> Corpus:
    """Opens token files in place, as one sequence, in natural order.

    Args:
        paths: a file, a prefix such as `data/train`, a folder, a glob, or a list of them.
        dtype: for files that do not record their width. The default is uint16.
        eos_id: the token that ends a document, for files with no index of documents.
        bos_id: the token that starts one.
        doc_len: the length of every document.
        read: "mmap", or "pread" for network file systems and flat resident memory.
        tokenizer: what `decode` uses, where the files do not say.
    """
    try:
        stored = None if dtype is None else np.dtype(dtype)
        if stored is not None and (stored.kind not in "iu" or not stored.isnative):
            raise TypeError
    except TypeError:
        raise BadValueError(f"dtype must be a little-endian integer type like 'uint16', but is {dtype!r}.") from None
    options = {
        "dtype": stored,
        "eos_id": eos_id,
        "bos_id": bos_id,
        "doc_len": check_optional_int("doc_len", doc_len),
        "read": check_choice("read", read, ("mmap", "pread")),
        "tokenizer": None if tokenizer is None else os.fspath(tokenizer),
    }
    files = without_repeats(file.absolute() for path in as_list(paths) for file in _files(path))
    return FileCorpus(sorted(files, key=natural_key), options)
