"""Finds the input files that a path, folder or glob given to `prepare` or `TokenizedDocuments` means."""

import logging
import re

from fastloader.corpus.formats.saved_dataset import data_files, saved_splits
from fastloader.corpus.manifest import is_own_file
from fastloader.errors import BadValueError, MissingFileError, file_errors
from fastloader.io.held_out import held_out_among, short_names, split_words
from fastloader.io.listing import Policy, natural_key, walk
from fastloader.io.paths import AnyPath, Entries, entries, is_file, real_name
from fastloader.text.readers import format_of
from fastloader.text.readers.archives import COMPRESSED_SUFFIXES

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?|_SUCCESS", re.IGNORECASE)
_LEFTOVER = re.compile(r"(^|/)(_temporary/|cache-[0-9a-f]{16}[^/]*\.arrow$)")  # of Spark, and of `datasets`


class InputFiles(Policy):
    """A folder means the files of known type in it and below it. What `prepare` writes to `out` is left out.

    Args:
        split: which split of a saved `DatasetDict` to read. `used_split` says whether there was one.
        any_type: take a folder's files of unknown type too. Otherwise `n_unknown` counts them.
    """

    def __init__(self, split: str | None, any_type: bool, out: AnyPath | None) -> None:
        self._split, self._any_type, self._out = split or "train", any_type, out and real_name(out)
        self.used_split, self.n_unknown = False, 0

    def matched(self, pattern: AnyPath, files: list[AnyPath]) -> list[AnyPath]:
        if not (files := [file for file in files if not self._is_output(file)]):
            raise MissingFileError(f"{pattern} matches no input file. Check the pattern.")
        _warn_of_strays(pattern, files)
        return files

    def named(self, path: AnyPath) -> list[AnyPath]:
        if is_file(path):
            return [path]
        if not path.is_dir():
            raise MissingFileError(
                f"{str(path)[:300]} does not exist. Check the path. If these are texts, not paths, pass iter(texts)."
            )
        with file_errors(path):
            walked = walk([path], lambda folder: self._look(folder, is_top=folder == path), once=False)
            found = [file for folder, names in walked for name in names if not self._is_output(file := folder / name)]
        if self._any_type:
            known = [file for file in found if not _ABOUT_THE_DATA.fullmatch(file.name)]
        else:
            known = [file for file in found if format_of(file.name)]
        if not known:
            raise MissingFileError(
                f"{path} contains no text, JSON, CSV, Parquet, Arrow or ArrayRecord file. To read other files, name "
                "their type with format= (--format)."
            )
        self.n_unknown += len(found) - len(known)
        _warn_of_strays(path, sorted(known, key=natural_key))
        return known

    def _is_output(self, file: AnyPath) -> bool:
        if not self._out or not (real := real_name(file)).startswith(f"{self._out}/"):
            return False
        return is_own_file(real.removeprefix(f"{self._out}/"))

    def _look(self, folder: AnyPath, *, is_top: bool) -> Entries:
        """Lists one folder of a walk. In a folder that `save_to_disk` wrote, only the dataset's files count."""
        if not is_top and real_name(folder) == self._out:
            return Entries([], [])
        found, subfolder = entries(folder), ""
        if (splits := saved_splits(folder)) is not None:
            if self._split not in splits:
                raise BadValueError(
                    f"{folder} has the splits {splits}, but not {self._split!r}. Choose one with split=."
                )
            self.used_split, subfolder, folder = True, f"{self._split}/", folder / self._split
        if (saved := data_files(folder)) is not None:
            return Entries([subfolder + name for name in saved], [])
        return Entries([name for name in found.files if not name.startswith(".")], found.folders)


def _warn_of_strays(given: AnyPath, files: list[AnyPath]) -> None:
    """Warns of files that are probably not meant as training text, or that repeat other files."""
    names, found = dict(zip(files, short_names(files), strict=True)), []
    # Each text file may be a document with any title, so names count only if at least half of them name a split.
    if "train" in (splits := split_words(files)) and 2 * splits.count(None) <= len(files):
        found += [file for _, file in held_out_among(files)]
    about = [file for file in files if _ABOUT_THE_DATA.fullmatch(file.name)]
    if any(format_of(file.name) not in ("text", None) for file in files if file not in about):
        found += about
    listed = set(names.values())
    found += (
        file
        for file, name in names.items()
        if _LEFTOVER.search(name) or (name.endswith(COMPRESSED_SUFFIXES) and name.rpartition(".")[0] in listed)
    )
    if found:
        logging.getLogger("fastloader").warning(
            "%s includes %s, which will be prepared along with the rest. To choose, name each file or use a narrower "
            "glob.",
            given,
            ", ".join(names[file] for file in found[:4]) + (f" and {len(found) - 4} more" if len(found) > 4 else ""),
        )
