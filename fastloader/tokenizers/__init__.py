"""Loads tokenizers by name or path. A tokenizer library is imported only when it is needed."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

from fastloader.errors import MissingFileError, file_errors
from fastloader.tokenizers.base import Bytes, Tokenizer
from fastloader.tokenizers.huggingface import OTHER_FILES, HuggingFace, beside, on_hub
from fastloader.tokenizers.objects import TokenizerLike, files_of
from fastloader.tokenizers.ranks import (
    ENCODING_FILE,
    FAMILIES,
    RANK_FILE,
    Gpt2,
    load_encoding,
    parse_rank_file,
    stored_encoding,
)

__all__ = ["Tokenizer", "TokenizerLike", "load_tokenizer", "tokenizer_from_files"]


@functools.lru_cache(maxsize=4)
def _from_name(name: str) -> Tokenizer:
    if name == "bytes":
        return Bytes()
    if name == "gpt2":
        return Gpt2()
    import tiktoken

    return load_encoding(name) if name in tiktoken.list_encoding_names() else HuggingFace(name, on_hub(name))


@functools.lru_cache(maxsize=4)
def _from_file(path: Path, family: str | None, mtimes: tuple[int, ...]) -> Tokenizer:
    """`mtimes` is only part of the cache key, so that an edited file is loaded again."""
    if path.suffix.lower() == ".json":
        return HuggingFace(str(path), beside(path))
    with file_errors(path):
        return parse_rank_file(path, path.read_bytes(), family, warn=True)


def tokenizer_from_files(name: str, files: Mapping[str, bytes]) -> Tokenizer:
    """Rebuilds a tokenizer from its saved `name` and `files`."""
    if ENCODING_FILE in files:
        return stored_encoding(name, files)
    if RANK_FILE in files:
        path, _, family = name.rpartition(":")
        return parse_rank_file(Path(path), files[RANK_FILE], family)
    return HuggingFace(name, lambda wanted: (wanted, files[wanted]) if wanted in files else None)


def load_tokenizer(name: TokenizerLike) -> Tokenizer:
    """Loads `bytes`, a tiktoken name or rank file, a Hugging Face name, folder or `tokenizer.json`, or an object."""
    if not isinstance(name, str | os.PathLike):
        return tokenizer_from_files(*files_of(name))
    if name == "bytes" or name in FAMILIES:
        return _from_name(name)
    text = os.fspath(name)
    stem, _, family = text.rpartition(":")
    path = Path(stem if family in FAMILIES else text).expanduser().absolute()
    path = path / "tokenizer.json" if path.is_dir() else path
    if path.is_file():
        files = path, *(path.parent / name for name in OTHER_FILES)
        mtimes = tuple(file.stat().st_mtime_ns for file in files if file.exists())
        return _from_file(path, family if family in FAMILIES else None, mtimes)
    is_name = (
        text[:1].isalnum() and text.partition("@")[0].count("/") < 2 and not text.endswith((".json", ".tiktoken", "/"))
    )
    if isinstance(name, str) and is_name:
        try:
            return _from_name(text)
        except MissingFileError as error:
            raise MissingFileError(
                f"There is no tokenizer file at {path}, so it was taken for a name. {error}"
            ) from None
    raise MissingFileError(f"There is no tokenizer file at {path}. Check the path, or pass a name such as 'gpt2'.")
