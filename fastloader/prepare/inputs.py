"""Turns the `inputs` argument into a list of sources: files, and iterables of records."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastloader.corpus.paths import as_path, is_glob, matches, natural_key, without_repeats
from fastloader.errors import BadTypeError, BadValueError, MissingFileError, StorageError, file_errors, require
from fastloader.prepare.readers import format_of

_HUB = "hf://datasets/"


class _HubDataset:
    """Streams a Hugging Face dataset, by its name or its local folder."""

    def __init__(self, address: str, config: str | None, split: str | None) -> None:
        self.address = address
        datasets = require("datasets", address, "datasets")
        try:
            self._rows = datasets.load_dataset(
                address.removeprefix(_HUB), config, split=split or "train", streaming=True
            )
        except Exception as error:  # `datasets` raises many exception types
            raise StorageError(f"Cannot open {address}: {error} Check the name, config and split.") from error

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._rows
        except Exception as error:
            raise StorageError(f"Reading {self.address} failed: {error} Run it again to resume.") from error


def _is_records(items: list[Any] | tuple[Any, ...]) -> bool:
    """Decides whether a list holds records rather than paths.

    Strings are paths, unless at least one contains a space and none of them exists or looks like a path.
    """
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return not any(isinstance(item, os.PathLike) for item in items)
    return any(isinstance(item, str) and len(item.split()) > 1 for item in items) and not any(
        not isinstance(item, str)
        or (len(item) < 4096 and (os.path.exists(item) or format_of(Path(item)) or ("/" in item and " " not in item)))
        for item in items
    )


class Inputs:
    """The sources to read, in order. `skipped` counts ignored files by reason. The folder `exclude` is not read."""

    def __init__(
        self, inputs: Any, *, config: str | None = None, split: str | None = None, exclude: Path | None = None
    ) -> None:
        self.skipped: Counter[str] = Counter()
        self.sources: list[Path | Iterable[Any]] = []
        self._exclude = exclude and os.path.realpath(exclude)
        if isinstance(inputs, str | os.PathLike):
            inputs = [inputs]
        elif isinstance(inputs, bytes | Mapping) or not isinstance(inputs, Iterable):
            raise BadTypeError(f"inputs must be paths or an iterable of records, but is a {type(inputs).__name__}.")
        elif not isinstance(inputs, list | tuple) or _is_records(inputs):
            self.sources, inputs = [inputs], []
        for item in inputs:
            if isinstance(item, str) and item.startswith(_HUB):
                self.sources.append(_HubDataset(item, config, split))
            else:
                self.sources += self._files(as_path(item, "inputs"))
        if (config or split) and not any(isinstance(source, _HubDataset) for source in self.sources):
            raise BadValueError(f"config and split are only for inputs that start with {_HUB}. Leave them out.")
        files = [source for source in self.sources if isinstance(source, Path)]
        unique = {id(path) for path in without_repeats(files)}
        self.sources = [source for source in self.sources if not isinstance(source, Path) or id(source) in unique]
        if repeats := len(files) - len(unique):
            self.skipped["file named twice"] = repeats

    def _files(self, path: Path) -> list[Path]:
        if is_glob(path):
            return matches(path)
        if not os.path.exists(path):
            raise MissingFileError(
                f"{str(path)[:300]} does not exist. Check the path. If these are texts, not paths, pass iter(texts)."
            )
        if not path.is_dir():
            return [path]
        with file_errors(path):
            found = list(self._walk(path, ()))
        if not (known := [file for file in found if format_of(file)]):
            raise MissingFileError(
                f"{path} contains no text, JSON, CSV, Parquet or Arrow file. Pass a glob to read other files as text."
            )
        if len(found) > len(known):
            self.skipped["file of unknown type"] += len(found) - len(known)
        return sorted(known, key=natural_key)

    def _walk(self, folder: Path, ancestors: tuple[str, ...]) -> Iterator[Path]:
        real = os.path.realpath(folder)
        if real in ancestors or (real == self._exclude and ancestors):  # a symlink loop, or our own output folder
            return
        for path in folder.iterdir():
            if not path.name.startswith(".") and (real, path.name) != (self._exclude, "manifest.json"):
                yield from self._walk(path, (*ancestors, real)) if path.is_dir() else [path]

    def total_bytes(self) -> int | None:
        """Returns the total size of the input files, or None if any source is not a file."""
        files = [source for source in self.sources if isinstance(source, Path)]
        return sum(file.stat().st_size for file in files) if len(files) == len(self.sources) else None
