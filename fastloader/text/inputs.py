"""Turns the `inputs` argument into a list of sources: files, and iterables of records."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastloader.corpus.manifest import is_own_file
from fastloader.errors import BadTypeError, BadValueError, MissingFileError, file_errors
from fastloader.io.file import File
from fastloader.io.hub.files import PREFIX
from fastloader.io.listing import is_glob, matches, natural_key
from fastloader.io.paths import AnyPath, as_path, file_at
from fastloader.io.remote.urls import Bucket, Url, parse_url
from fastloader.text import hub_datasets as hub
from fastloader.text.readers import format_of
from fastloader.text.readers.archives import COMPRESSED_SUFFIXES
from fastloader.text.readers.base import TableRow

_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "test"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|_SUCCESS", re.IGNORECASE)
_LEFTOVER = re.compile(r"(^|/)(_temporary/|cache-[0-9a-f]{16}[^/]*\.arrow$)")  # of Spark, and of `datasets`
_log = logging.getLogger("fastloader")

Source = File | Iterable[Any]


class Named(list[str]):
    """Strings that are paths or URLs whatever they look like, as the arguments of a command are."""


def _is_records(items: Sequence[Any]) -> bool:
    """Decides whether a list holds records rather than paths.

    Strings are paths, unless at least one contains a space and none of them exists or looks like a path.
    """
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return not any(isinstance(item, os.PathLike) for item in items)
    return any(isinstance(item, str) and len(item.split()) > 1 for item in items) and not any(
        not isinstance(item, str) or (len(item) < 4096 and _looks_like_a_path(item)) for item in items
    )


def _looks_like_a_path(text: str) -> bool:
    return bool(
        os.path.exists(text)
        or format_of(text)
        or ("/" in text and " " not in text)
        or text.startswith(("s3://", "gs://", "az://"))
    )


def _real(path: AnyPath) -> str:
    return str(path) if isinstance(path, Url) else os.path.realpath(path)


def _mixed_content(files: list[AnyPath]) -> str | None:
    """What a folder or glob holds that is probably not meant as training text, or repeats other files."""
    names = [str(file) for file in files]
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 - `commonpath` would mangle a URL
    words = [set(re.findall("[a-z]+", name[start:].lower())) for name in names]
    train = [file for file, own in zip(files, words, strict=True) if "train" in own]
    held_out = [file for file, own in zip(files, words, strict=True) if own & _HELD_OUT and "train" not in own]
    found = held_out if train and 2 * (len(train) + len(held_out)) >= len(files) else []
    about = [file for file in files if _ABOUT_THE_DATA.fullmatch(file.name)]
    if any(format_of(file.name) not in ("text", None) for file in files if file not in about):
        found = found + about
    listed = set(names)
    found += [
        file
        for file, name in zip(files, names, strict=True)
        if _LEFTOVER.search(name[start:]) or (name.endswith(COMPRESSED_SUFFIXES) and name.rpartition(".")[0] in listed)
    ]
    more = f" and {len(found) - 4} more" if len(found) > 4 else ""
    return ", ".join(str(file)[start:] for file in found[:4]) + more if found else None


def _read_json(path: AnyPath) -> dict[str, Any]:
    """Empty unless the file holds an object. These names may also be a user's own data."""
    try:
        with file_errors(path):
            return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (ValueError, TypeError):
        return {}


def records_of(source: Iterable[Any]) -> Iterator[tuple[str | None, str, int, Any]]:
    """For each item of an iterable: the path of its origin, its place in a message, its number, and the item."""
    address = source.address if isinstance(source, hub.StreamedDataset) else None
    where = f"{address or 'inputs'}, record"
    if address or hasattr(source, "features"):
        source = (TableRow(row) if isinstance(row, dict) else row for row in source)
    return ((address, where, number, record) for number, record in enumerate(source, 1))


class Inputs:
    """The sources to read, in order.

    `skipped` counts ignored files by reason, and `described` has what a manifest records of each argument. With
    `any_type`, a folder gives files of unknown type too. What `prepare` writes to `out` is never an input.
    """

    def __init__(
        self,
        inputs: Any,
        *,
        config: str | None = None,
        split: str | None = None,
        any_type: bool = False,
        out: AnyPath | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.skipped: Counter[str] = Counter()
        self.sources: list[Source] = []
        self.described: list[dict[str, Any]] = []
        self._split, self._any_type, self._out = split, any_type, out and _real(out)
        self._unused = {name for name, value in (("config", config), ("split", split)) if value}
        self._seen: set[str] = set()
        if isinstance(inputs, str | os.PathLike):
            inputs = [inputs]
        elif isinstance(inputs, bytes | Mapping) or not isinstance(inputs, Iterable):
            raise BadTypeError(f"inputs must be paths or an iterable of records, but is a {type(inputs).__name__}.")
        elif hasattr(inputs, "columns"):  # iterating over a table gives its columns, or their names
            raise BadTypeError(
                f"inputs is a {type(inputs).__name__}, whose items are not its rows. Pass its records, as "
                "to_dict('records') gives them, or save it as Parquet."
            )
        elif not isinstance(inputs, Named) and (not isinstance(inputs, list | tuple) or _is_records(inputs)):
            self.sources, self.described, inputs = [inputs], [{"path": None}], []
        buckets: dict[str, Bucket] = {}
        for item in inputs:
            if isinstance(item, str) and item.startswith(PREFIX):
                self.sources.append(dataset := hub.open_dataset(item, config, split))
                self.described.append({"path": item, "dataset": dataset.identity})
                self._unused.clear()
            else:
                self._add(parse_url(item, storage_options or {}, buckets) or as_path(item, "inputs"))
        if self._unused:
            raise BadValueError(
                f"config and split are only for inputs that start with {PREFIX}, and split for a saved "
                "DatasetDict. Leave them out."
            )

    def _add(self, path: AnyPath) -> None:
        files = []
        for file in self._files(path):
            if (real := _real(file)) in self._seen:
                self.skipped["file named twice"] += 1
            else:
                self._seen.add(real)
                files.append(file_at(file))
        self.sources += files
        self.described.append({"path": str(path.absolute()), "files": len(files), "bytes": sum(f.size for f in files)})

    def list_datasets(self) -> None:
        """Replaces each Hugging Face dataset by its data files, where those give the same records."""
        listed: list[Source] = []
        for source in self.sources:
            files = source.data_files() if isinstance(source, hub.StreamedDataset) else None
            listed += [source] if files is None else files
        self.sources = listed

    def _files(self, path: AnyPath) -> list[AnyPath]:
        found: list[AnyPath]
        if isinstance(path, Url) and path.is_file():
            return [path]
        if is_glob(path) if isinstance(path, Path) else path.is_pattern:
            found = [*matches(path)] if isinstance(path, Path) else sorted(path.glob(), key=natural_key)
            if not (found := [file for file in found if not self._is_output(file)]):
                raise MissingFileError(f"{path} matches no input file. Check the pattern.")
        elif path.is_dir():
            with file_errors(path):
                found = self._folder(path)
        elif isinstance(path, Path) and os.path.lexists(path):
            return [path]
        else:
            raise MissingFileError(
                f"{str(path)[:300]} does not exist. Check the path. If these are texts, not paths, pass iter(texts)."
            )
        if mixed := _mixed_content(found):
            _log.warning(
                "%s includes %s, which will be prepared along with the rest. To choose, name each file or use a "
                "narrower glob.",
                path,
                mixed,
            )
        return found

    def _is_output(self, file: AnyPath) -> bool:
        real = _real(file)
        return bool(self._out) and real.startswith(f"{self._out}/") and is_own_file(real.removeprefix(f"{self._out}/"))

    def _saved_dataset(self, folder: AnyPath) -> list[AnyPath] | None:
        """The data files of a folder that `save_to_disk` wrote. Cache files beside them repeat the rows."""
        if isinstance(splits := _read_json(folder / "dataset_dict.json").get("splits"), list):
            if (split := self._split or "train") not in splits:
                raise BadValueError(f"{folder} has the splits {splits}, but not {split!r}. Choose one with split=.")
            self._unused.discard("split")
            folder = folder / split
        if not isinstance(listed := _read_json(folder / "state.json").get("_data_files"), list):
            return None
        try:
            return [folder / entry["filename"] for entry in listed]
        except (KeyError, TypeError):
            raise BadValueError(f"{folder / 'state.json'} is damaged. Save the dataset again.") from None

    def _folder(self, folder: AnyPath) -> list[AnyPath]:
        found = [file for file in self._walk(folder, ()) if not self._is_output(file)]
        if self._any_type:
            known = [file for file in found if not _ABOUT_THE_DATA.fullmatch(file.name)]
        else:
            known = [file for file in found if format_of(file.name)]
        if not known:
            raise MissingFileError(
                f"{folder} contains no text, JSON, CSV, Parquet or Arrow file. To read other files, name their type "
                "with format= (--format)."
            )
        if len(found) > len(known):
            self.skipped["file of unknown type"] += len(found) - len(known)
        return sorted(known, key=natural_key)

    def _walk(self, folder: AnyPath, ancestors: tuple[str, ...]) -> Iterator[AnyPath]:
        real = _real(folder)
        if real in ancestors or (real == self._out and ancestors):  # a symlink loop, or our own output folder
            return
        children = [path for path in folder.iterdir() if not path.name.startswith(".")]
        if (saved := self._saved_dataset(folder)) is not None:
            yield from saved
            return
        for path in children:
            is_folder = path.is_dir() if isinstance(path, Path) else not path.is_file()
            yield from self._walk(path, (*ancestors, real)) if is_folder else [path]

    @property
    def total_bytes(self) -> int | None:
        """The total size of the input files, or None if any source is not a regular file."""
        files = [source for source in self.sources if isinstance(source, File) and not source.is_pipe]
        return sum(file.size for file in files) if len(files) == len(self.sources) else None
