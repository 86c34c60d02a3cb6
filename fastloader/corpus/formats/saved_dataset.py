"""Reads the JSON files that describe a folder written by `save_to_disk`, of Hugging Face `datasets`.

`open_corpus` and `prepare` both read such folders. A user's own data may have the same file names, so a file with other
content is not an error here.
"""

import json
from typing import Any

from fastloader.errors import BadValueError, file_errors
from fastloader.io.paths import AnyPath

STATE, SPLITS = "state.json", "dataset_dict.json"


def _read_object(path: AnyPath) -> dict[str, Any]:
    """Returns an empty dict unless the file exists and holds a JSON object."""
    with file_errors(path):
        text = path.read_bytes() if path.is_file() else b""
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        return {}


def saved_splits(folder: AnyPath) -> list[str] | None:
    """Returns the splits of a saved `DatasetDict`, each of which is a subfolder. Returns None for any other folder."""
    return splits if isinstance(splits := _read_object(folder / SPLITS).get("splits"), list) else None


def damaged_state(folder: AnyPath, problem: str) -> BadValueError:
    return BadValueError(
        f"{folder / STATE} is damaged, or not what save_to_disk now writes ({problem}). Copy it, or save the dataset, "
        "again."
    )


def data_files(folder: AnyPath) -> list[str] | None:
    """Returns the names of a saved dataset's files, in order. Returns None for any other folder.

    Other Arrow files in the folder are caches of `map` and `filter`, and repeat the rows.
    """
    state = _read_object(folder / STATE)
    if not isinstance(listed := state.get("_data_files"), list):
        return None
    if not all(isinstance(entry, dict) and isinstance(entry.get("filename"), str) for entry in listed):
        raise damaged_state(folder, "an entry of _data_files has no filename")
    if state.get("_indices_data_files"):
        raise damaged_state(folder, "it selects rows by an index")
    return [entry["filename"] for entry in listed]
