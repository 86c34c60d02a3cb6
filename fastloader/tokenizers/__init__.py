"""Tokenizers by name or path. Their libraries are imported only when one is loaded."""

import functools
import os
from pathlib import Path

from fastloader.errors import BadTypeError, MissingFileError
from fastloader.tokenizers import ranks
from fastloader.tokenizers.base import Bytes, Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

__all__ = ["Tokenizer", "load_tokenizer"]


@functools.lru_cache(maxsize=4)
def _from_name(name: str) -> Tokenizer:
    if name == "bytes":
        return Bytes()
    if name == "gpt2":
        return ranks.Gpt2()
    import tiktoken

    return ranks.from_name(name) if name in tiktoken.list_encoding_names() else HuggingFace(name, None)


@functools.lru_cache(maxsize=4)
def _from_file(path: Path, family: str | None, versions: tuple[int, ...]) -> Tokenizer:
    return HuggingFace(str(path), path) if path.suffix.lower() == ".json" else ranks.from_file(path, family)


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, a tiktoken name or rank file, or a Hugging Face name, folder or `tokenizer.json`."""
    if not isinstance(name, str | os.PathLike):
        raise BadTypeError(f"tokenizer must be a name or a path, but is a {type(name).__name__}.")
    if name == "bytes" or name in ranks.FAMILIES:
        return _from_name(name)
    text = os.fspath(name)
    stem, _, family = text.rpartition(":")
    path = Path(stem if family in ranks.FAMILIES else text).expanduser().absolute()
    path = path / "tokenizer.json" if path.is_dir() else path
    if path.is_file():
        files = path, path.with_name("tokenizer_config.json")
        versions = tuple(file.stat().st_mtime_ns for file in files if file.exists())
        return _from_file(path, family if family in ranks.FAMILIES else None, versions)
    if isinstance(name, str) and not text.endswith((".json", ".tiktoken")) and text[:1].isalnum():
        return _from_name(text)
    raise MissingFileError(f"There is no tokenizer file at {path}. Check the path, or pass a name such as 'gpt2'.")
