"""Turns the `inputs` argument of `prepare` and `TokenizedDocuments` into a list of files and iterables of records."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fastloader.errors import BadTypeError, BadValueError
from fastloader.io.file import File
from fastloader.io.hub.files import PREFIX
from fastloader.io.listing import list_files, names_folders, without_repeats
from fastloader.io.paths import AnyPath, file_at, parse_path
from fastloader.io.remote.urls import Bucket
from fastloader.text.hub_datasets import StreamedDataset, open_dataset
from fastloader.text.listing import InputFiles
from fastloader.text.readers import format_of
from fastloader.text.readers.base import TableRow

Input = File | Iterable[Any]


class Named(list[str]):
    """Marks strings as paths or URLs, never texts, whatever they look like. The command wraps its arguments in it."""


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
    folder = os.path.dirname(re.split(r"[*?[]", text)[0])  # of a glob such as "my texts/*"
    return bool(
        os.path.exists(text)
        or (" " in folder and os.path.isdir(folder))
        or format_of(text)
        or ("/" in text and " " not in text)
        or text.startswith(("s3://", "gs://", "az://"))
    )


def records_of(records: Iterable[Any]) -> Iterator[tuple[str | None, str, int, Any]]:
    """Yields `(path, where, number, record)` for each item. `where` and `number` locate it in an error message."""
    address = records.address if isinstance(records, StreamedDataset) else None
    where = f"{address or 'inputs'}, record"
    if address or hasattr(records, "features"):
        records = (TableRow(row) if isinstance(row, dict) else row for row in records)
    return ((address, where, number, record) for number, record in enumerate(records, 1))


class Inputs:
    """Everything that one run reads. `split`, `any_type` and `out` are as in `InputFiles`.

    Attributes:
        items: the files and iterables, in the order in which they are read.
        skipped: the number of files that were ignored, by reason.
        described: what a manifest records about each argument.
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
        self.items: list[Input] = []
        self.described: list[dict[str, Any]] = []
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
            self.items, self.described, inputs = [inputs], [{"path": None}], []
        buckets: dict[str, Bucket] = {}
        policy, has_dataset, seen = InputFiles(split, any_type, out), False, set[str]()
        for item in inputs:
            if isinstance(item, str) and item.startswith(PREFIX):
                self.items.append(dataset := open_dataset(item, config, split))
                self.described.append({"path": item, "dataset": dataset.identity})
                has_dataset = True
                continue
            path = parse_path(item, "inputs", storage_options or {}, buckets)
            listed = list_files(path, policy, folders=names_folders(item))
            files = [file_at(file) for file in without_repeats(listed, seen)]
            self.items += files
            self.skipped += Counter({"file named twice": len(listed) - len(files)})
            n_bytes = sum(file.size for file in files)
            self.described.append({"path": str(path.absolute()), "files": len(files), "bytes": n_bytes})
        self.skipped += Counter({"file of unknown type": policy.n_unknown})
        if not has_dataset and (config or (split and not policy.used_split)):
            raise BadValueError(
                f"config and split are only for inputs that start with {PREFIX}, and split for a saved "
                "DatasetDict. Leave them out."
            )

    def list_datasets(self) -> None:
        """Replaces each Hugging Face dataset by its data files, if reading those gives the same records."""
        listed: list[Input] = []
        for item in self.items:
            files = item.data_files() if isinstance(item, StreamedDataset) else None
            listed += [item] if files is None else files
        self.items = listed

    @property
    def total_bytes(self) -> int | None:
        """The total size of the input files, or None if any input is an iterable or a pipe."""
        files = [item for item in self.items if isinstance(item, File) and not item.is_pipe]
        return sum(file.size for file in files) if len(files) == len(self.items) else None
