"""Opens Hugging Face datasets, to stream their rows or to list their data files for workers to read.

A revision is resolved to a commit once, when the dataset is opened, so a later push changes neither rows nor files.
"""

import contextlib
import copy
import dataclasses
import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from fastloader.corpus.formats.saved_dataset import STATE
from fastloader.errors import BadValueError, StorageError, file_errors, require
from fastloader.io.file import File
from fastloader.io.hub.files import PREFIX, RESUME, HubFile
from fastloader.io.hub.requests import hub_errors, split_revision, with_retries
from fastloader.io.local import LocalFile
from fastloader.text.readers import format_of
from fastloader.text.readers.archives import COMPRESSED_SUFFIXES

# For each builder of `datasets`, the formats of ours that read its files.
_FORMATS = {"parquet": ("parquet",), "arrow": ("arrow",), "json": ("json", "jsonl")}
# Builder options that name the data, or only tune how it is read. `features` is checked against the files.
_HARMLESS_OPTIONS = {
    *("name", "version", "description", "data_dir", "data_files", "features"),
    *("batch_size", "block_size", "chunksize", "use_threads"),
}
_PATHS_PER_REQUEST = 500  # as in huggingface_hub's own requests for file information

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Location:
    """Where a dataset is. `name` is its repository, or the real path of its folder if `is_local`."""

    address: str
    name: str
    revision: str | None = None
    is_local: bool = False

    def errors(self, verb: str, remedy: str) -> contextlib.AbstractContextManager[None]:
        offline = "Check the network. To use a copy that `datasets` has already downloaded, set HF_HUB_OFFLINE=1."
        action, page = f"Cannot {verb} {self.address}", f"datasets/{self.name}"
        return hub_errors(action, page, self.revision, offline=offline, otherwise=remedy)

    def request(self, call: Callable[[], _T]) -> _T:
        """Calls `call` with retries, and turns any failure into one of our errors."""
        with self.errors("open", "Check the name, and the dataset's files and card."):
            return call() if self.is_local else with_retries(call)


class StreamedDataset:
    """One split of a dataset. Every iteration yields its rows, as dicts, from the start. Use `open_dataset`.

    `identity` is plain JSON that tells this data from any other, however the address spells it.
    """

    def __init__(self, location: _Location, builder: Any, split: str) -> None:
        self.address = location.address
        self._location, self._builder, self._split = location, builder, split
        # A copy from the cache of `datasets` has splits but no data files.
        files = builder.config.data_files or dict.fromkeys(builder.info.splits or (), ())
        splits = {str(name): [str(file) for file in paths] for name, paths in files.items()}
        parts = list(splits) if split == "all" and split not in splits else [part.strip() for part in split.split("+")]
        if not splits.keys() >= set(parts):
            raise BadValueError(
                f"{self.address} has no split {split!r}. Pass one of {list(splits)} as split= (--split)."
            )
        self._files = [file for part in parts for file in splits[part]]
        self.identity: dict[str, Any] = {"config": builder.config.name, "split": split}
        if location.is_local:
            self.identity |= {"files": self._digest_of_files(), "options": _options(builder.config)}
        else:
            self.identity |= {"dataset": location.name, "commit": builder.hash}

    def _digest_of_files(self) -> str:
        """Hashes the files' relative names and sizes, because a saved state should stay small."""
        with file_errors(self._location.name):
            listing = [
                file if "://" in file else (os.path.relpath(file, self._location.name), os.path.getsize(file))
                for file in self._files
            ]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def __iter__(self) -> Iterator[Any]:
        # Not done when opening, because for some extensions it makes a request for every file.
        rows = self._location.request(lambda: self._builder.as_streaming_dataset(self._split))
        with self._location.errors("read", RESUME):
            yield from rows

    def data_files(self) -> list[File] | None:
        """Returns the files in the order of their rows, or None if our readers would not give the streamed rows.

        Column types are checked in the first file only. In JSON, our readers leave out keys that streaming fills with
        None, and keep dates as strings.
        """
        location, builder = self._location, self._builder
        if not self._files or _options(builder.config) or not all(map(self._has_reader, self._files)):
            return None
        root = f"{PREFIX}{location.name}@{builder.hash}/"
        # A card may name files anywhere, or inside an archive.
        if any(
            "::" in file or ("://" in file if location.is_local else not file.startswith(root)) for file in self._files
        ):
            return None
        if not self._streaming_keeps_values():
            return None
        if location.is_local:
            return [LocalFile.at(Path(file)) for file in self._files]
        paths = [file.removeprefix(root) for file in self._files]
        sizes: list[int] = []
        for at in range(0, len(paths), _PATHS_PER_REQUEST):
            sizes += self._sizes(paths[at : at + _PATHS_PER_REQUEST])
        return [HubFile(file, size) for file, size in zip(self._files, sizes, strict=True)]

    def _has_reader(self, file: str) -> bool:
        if self._builder.name != "json" and Path(file).suffix.lower() in COMPRESSED_SUFFIXES:
            return False  # streaming does not decompress Parquet or Arrow files
        return format_of(file) in _FORMATS.get(self._builder.name, ())

    def _sizes(self, paths: list[str]) -> list[int]:
        def request() -> list[int]:
            from huggingface_hub import get_paths_info

            found: list[Any] = get_paths_info(
                self._location.name, paths, repo_type="dataset", revision=self._builder.hash
            )
            sizes = {entry.path: entry.size for entry in found}
            return [sizes[path] for path in paths]

        return self._location.request(request)

    def _streaming_keeps_values(self) -> bool:
        """Returns whether streaming gives the first file's values as they are stored, with no casting or decoding."""
        declared, is_json = self._builder.info.features, self._builder.name == "json"
        stored = self._location.request(self._features_of_first_file)
        if stored is None:  # not JSON Lines, and our readers expect anything else only in a .json file
            return declared is None and all(format_of(file) == "json" for file in self._files)
        # The JSON builder recognises the logs of coding agents, and merges each file into conversations.
        if stored == getattr(importlib.import_module(self._builder.__module__), "AGENT_TRACES_FEATURES", ()):
            return False
        return _keeps_values(declared or stored, stored, is_json)

    def _features_of_first_file(self) -> Any:
        probe = copy.copy(self._builder)
        probe.config, probe.info = copy.copy(probe.config), copy.copy(probe.info)
        probe.config.features = probe.info.features = None
        probe.config.data_files = {"train": self._files[:1]}
        return probe.as_streaming_dataset("train").features


def _options(config: Any) -> dict[str, str]:
    """Returns the builder options that differ from their defaults and may change the rows."""
    values = {field.name: (getattr(config, field.name), field.default) for field in dataclasses.fields(config)}
    return {
        name: str(value)
        for name, (value, default) in values.items()
        if name not in _HARMLESS_OPTIONS and value is not None and str(value) != str(default)
    }


def _keeps_values(streamed: Any, stored: Any, is_json: bool) -> bool:
    """Returns whether values stored as one feature of `datasets` are unchanged when streamed as another."""
    if getattr(stored, "dtype", None) == "null":
        return True
    if isinstance(streamed, dict):
        return isinstance(stored, dict) and all(
            _keeps_values(feature, stored[name], is_json) for name, feature in streamed.items() if name in stored
        )
    if hasattr(streamed, "feature"):  # a list
        return hasattr(stored, "feature") and _keeps_values(streamed.feature, stored.feature, is_json)
    if type(streamed).__name__ == "Json":  # Parquet and Arrow store it as text, which streaming parses
        return is_json

    def kind(feature: Any) -> str | None:
        if type(feature).__name__ not in ("Value", "ClassLabel"):  # such as audio and images, which are decoded
            return None
        name = re.sub(r"^(large_|u)|\d+$", "", feature.dtype)
        return "string" if is_json and name.startswith("timestamp") else name

    return kind(streamed) is not None and kind(streamed) == kind(stored)


def _locate(address: str) -> _Location:
    text = address.removeprefix(PREFIX)
    if os.path.isdir(text):
        if os.path.exists(os.path.join(text, STATE)):
            raise BadValueError(f"{address} was written by save_to_disk. Pass {Path(text, '*.arrow')} instead.")
        return _Location(address, os.path.realpath(text), is_local=True)
    name, revision = split_revision(unquote(text))  # hf:// addresses often write a revision's "/" as %2F
    if os.path.isdir(name):
        raise BadValueError(f"{address} names the revision {revision!r}, but {name} is a local folder. Remove it.")
    return _Location(address, name.rstrip("/"), revision)


def _load_builder(datasets: Any, location: _Location, config: str | None, commit: str | None) -> Any:
    from huggingface_hub import auth_check

    try:
        builder = datasets.load_dataset_builder(location.name, config, revision=commit)
    except datasets.exceptions.DatasetNotFoundError:
        auth_check(location.name, repo_type="dataset")  # raises the Hub's reason, which `datasets` discards
        raise
    except ValueError as error:
        if not (names := re.search(r"(?:not found\. Available|available configs): (\[.*\])", str(error))):
            raise
        problem = "has several configs" if config is None else f"has no config {config!r}"
        raise BadValueError(f"{location.address} {problem}. Pass one of {names[1]} as config= (--config).") from error
    # When a request fails, `datasets` hides the error and falls back to its latest cached copy, of any commit.
    if commit and builder.hash != commit:
        if not datasets.config.HF_HUB_OFFLINE:
            raise ConnectionResetError("a request for the dataset's card or files failed")  # this type is retried
        raise StorageError(
            f"Cannot open {location.address} offline: the cached copy is of commit {builder.hash}, not {commit!r}. "
            "Unset HF_HUB_OFFLINE, or name that commit after '@'."
        )
    return builder


def open_dataset(address: str, config: str | None, split: str | None) -> StreamedDataset:
    """Opens `hf://datasets/NAME` or `hf://datasets/NAME@REVISION`. NAME may be a local folder."""
    location = _locate(address)
    datasets = require("datasets", address, "datasets")
    commit = location.revision
    if not location.is_local and not datasets.config.HF_HUB_OFFLINE:
        from huggingface_hub import dataset_info

        name, revision = location.name, location.revision
        info = location.request(lambda: dataset_info(name, revision=revision, expand=["sha"], timeout=10))
        location, commit = dataclasses.replace(location, name=info.id), info.sha  # the id follows a rename
    builder = location.request(lambda: _load_builder(datasets, location, config or None, commit))
    return StreamedDataset(location, builder, split or "train")
