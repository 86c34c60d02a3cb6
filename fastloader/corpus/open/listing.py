"""Finds the token files that the paths given to `open_corpus` mean."""

import contextlib
import os
import re
from pathlib import Path

from fastloader.corpus import manifest as prepared
from fastloader.corpus.formats import SIDECAR_SUFFIXES, TOKEN_SUFFIXES, huggingface, index_json, masks, sidecar_paths
from fastloader.corpus.formats.native import sharded_splits
from fastloader.corpus.formats.saved_dataset import saved_splits
from fastloader.corpus.open.names import missing_shards, refuse_strays, unused_sidecar
from fastloader.errors import AccessError, BadValueError, MissingFileError, file_errors
from fastloader.io.held_out import held_out_among
from fastloader.io.listing import Policy, has_wildcards, list_files, natural_key, readable_entries, without_repeats
from fastloader.io.paths import AnyPath, appended, entries, is_file, is_link, is_remote, look_up
from fastloader.io.remote.fetching import MAX_THREADS, in_parallel

# A folder with no token files gives these, so that they are opened or refused for what they are.
_CONTAINER = re.compile(r"\.(mds|array_?record|tfrecords?)\b", re.IGNORECASE)
_USUAL_SPLITS = ("train", "val", "valid", "validation", "dev", "eval", "test")


def find_token_files(given: list[AnyPath], folders: list[bool]) -> tuple[list[AnyPath], list[str]]:
    """Returns the files in natural order, each once however it is spelled, and any warnings about their names.

    `folders` says which of the paths were written with a final slash.
    """
    if len(urls := list(filter(is_remote, given))) == 1:
        _look_around(urls[0])
    policy = _TokenFiles()
    jobs, threads = list(zip(given, folders, strict=True)), MAX_THREADS if urls else 1
    listed = in_parallel(lambda job: list_files(job[0], policy, folders=job[1]), jobs, threads)
    files = without_repeats(_without_masks([file.absolute() for files in listed for file in files]), set())
    return [_with_sidecars(file) if is_link(file) else file for file in sorted(files, key=natural_key)], policy.doubts


class _TokenFiles(Policy):
    """A path may be a file, a file's name without its suffix, a folder, or the start of several files' names."""

    def __init__(self) -> None:
        self.doubts: list[str] = []

    def is_literal(self, path: AnyPath) -> bool:
        return is_file(path) or (_names_a_split(path) and (path.parent / prepared.MANIFEST).is_file())

    def matched(self, pattern: AnyPath, files: list[AnyPath]) -> list[AnyPath]:
        files = [file for file in files if not _is_sidecar(file)] or files
        refuse_strays(pattern, files)
        if held_out := held_out_among(files):
            self.doubts.append(
                f"{pattern} matches {min(held_out, key=str)[1]}, which looks held out, together with other files. "
                "Narrow the pattern or, to read them all, pass a list of the files."
            )
        return files

    def in_folder(self, path: AnyPath) -> list[AnyPath]:
        """`data/train/` is that folder if it holds token files, and otherwise means what `data/train` does."""
        with contextlib.suppress(AccessError, MissingFileError), file_errors(path):  # it may refuse to be listed
            if path.is_dir() and (files := self._in_folder(path, path)):
                return files
        return self.named(path)

    def named(self, path: AnyPath) -> list[AnyPath]:
        if _names_a_split(path) and (split := path.with_suffix(prepared.TOKENS)) in sharded_splits(path.parent):
            return [split]
        if is_file(path):
            return [path.with_suffix(".bin") if path.suffix == ".idx" else path]
        for suffix in TOKEN_SUFFIXES if path.name else ():
            if is_file(whole := appended(path, suffix)):
                # In a bucket, this warning would cost a request each time a corpus is opened.
                if not is_remote(path) and any(name.endswith(TOKEN_SUFFIXES) for name in readable_entries(path).files):
                    self.doubts.append(
                        f"{path} is also a folder of token files, but {whole.name} beside it was opened. Name that "
                        f"file, or the folder as {path}/, or its files with a glob such as {path / '*.bin'}."
                    )
                return [whole]
        folder = path if path.is_dir() else path.parent
        with file_errors(folder):
            if folder.is_dir() and (files := self._in_folder(path, folder)):
                return files
            if folder != path and (splits := _splits_in(folder)):
                raise MissingFileError(
                    f"There is no split or token file at {path}. The splits there are {splits}: open one, such as "
                    f"{path.parent / splits[0]}."
                )
        raise MissingFileError(
            f"There is no token file ({', '.join(TOKEN_SUFFIXES)}) at {path}. Check the path, use a glob with ** to "
            "look in subfolders, or make one with `fastloader prepare`."
        )

    def _in_folder(self, given: AnyPath, folder: AnyPath) -> list[AnyPath]:
        """`given` is the folder itself, or a prefix of names in it. Refuses to mix held-out data into training."""
        if not (folder / prepared.MANIFEST).is_file() and _was_prepared(folder):
            raise prepared.unfinished(folder)
        if given == folder and (splits := sharded_splits(folder)):
            if len(splits) > 1:
                raise BadValueError(
                    f"{given} holds both train and {splits[1].stem} data. Open a split, such as {folder / 'train'}."
                )
            return splits
        if given == folder and index_json.NAME in entries(folder).files and index_json.read_index(folder):
            return [folder / index_json.NAME]
        pattern = r"[^.]" if given == folder else rf"{re.escape(given.name)}[-_.0-9]"
        paths = [folder / name for name in entries(folder).files if re.match(pattern, name)]
        files = [path for path in paths if path.suffix.lower() in TOKEN_SUFFIXES and not _is_sidecar(path)]
        if not files and (files := [p for p in paths if _CONTAINER.search(p.name) and not _is_sidecar(p)]):
            self.doubts.append(
                f"{given} was opened without an {index_json.NAME}, so shards may be missing. Open a folder that has "
                "one, or name the shards with a glob."
            )
        if held_out := held_out_among(files):
            word, example = min(held_out, key=str)
            raise BadValueError(
                f"{given} holds both train and {word} files, such as {example.name}. Name one split, by a prefix such "
                f"as train or a glob such as {folder / '*train*'}, or pass a list of the files."
            )
        self.doubts.extend(filter(None, [unused_sidecar(paths), missing_shards(files)]))
        if not files and given == folder and (dataset := huggingface.dataset_in(folder)):
            return [dataset]
        return files


def _splits_in(folder: AnyPath) -> list[str]:
    """Returns the splits that a manifest or a saved dataset lists, or else those that files and subfolders name."""
    if not folder.is_dir():
        return []
    with contextlib.suppress(BadValueError):  # other tools have files of that name too
        if manifest := prepared.read_manifest(folder):
            return list(manifest.splits)
    found = readable_entries(folder)
    names = {*found.folders, *(name.rpartition(".")[0] for name in found.files if name.endswith(TOKEN_SUFFIXES))}
    return saved_splits(folder) or [name for name in _USUAL_SPLITS if name in names]


def _is_sidecar(path: AnyPath) -> bool:
    return path.name.lower().endswith(SIDECAR_SUFFIXES)


def _names_a_split(path: AnyPath) -> bool:
    return path.name.removesuffix(prepared.TOKENS) in prepared.SPLITS


def _was_prepared(folder: AnyPath) -> bool:
    """Whether the folder holds the work or the shards of `prepare`."""
    below = entries(folder).folders
    return prepared.WORK in below or (
        prepared.SHARDS in below
        and any(name.endswith(prepared.SHARD_TOKENS) for name in entries(folder / prepared.SHARDS).files)
    )


def _look_around(url: AnyPath) -> None:
    """Asks a bucket about all the files that opening one corpus usually looks for, in one round trip."""
    if not url.name or has_wildcards(url):
        return
    stem = url.with_suffix("") if url.suffix in TOKEN_SUFFIXES else url
    if _names_a_split(url):
        manifest = url.parent / prepared.MANIFEST
        tokens, offsets, origins = (appended(stem, s) for s in (prepared.TOKENS, prepared.OFFSETS, prepared.ORIGINS))
        look_up([url, manifest, tokens, offsets, origins], [manifest, offsets])
        if manifest.is_file():
            return
    of_bare_file = [".bin.index", ".bin.loss", prepared.OFFSETS, prepared.MASK]
    suffixes = [".idx", *TOKEN_SUFFIXES, *of_bare_file * (url != stem or _names_a_split(url))]
    mask = masks.path_of_mask(appended(stem, ".npy"))
    headers = [appended(stem, ".idx"), url if url != stem else appended(stem, ".bin")]
    look_up([url, *(appended(stem, suffix) for suffix in suffixes), *([mask] if mask else [])], headers)


def _with_sidecars(link: Path) -> Path:
    """Follows a link, and returns the first name along the way that has the most indexes and masks beside it.

    That is the target if only the tokens were linked, and the link itself in a store such as Hugging Face's cache.
    """

    def count(path: Path) -> int:
        return sum(map(is_file, sidecar_paths(path)))

    best = path = link
    while os.path.islink(path) and os.path.isfile(path):
        path = path.parent / path.readlink()
        if (n := count(path)) and n > count(best):
            best = Path(os.path.realpath(path.parent), path.name)
    return best


def _without_masks(files: list[AnyPath]) -> list[AnyPath]:
    """Leaves out OLMo's masks, which have a token file's suffix. They are read along with their tokens."""
    kept = []
    for file in files:
        if (tokens := masks.path_of_tokens(file)) is None:
            kept.append(file)
        elif len(files) > 1 and not tokens.is_file():
            raise MissingFileError(f"{file} is the loss mask of {tokens}, which is missing. Copy that too.")
    return kept or files
