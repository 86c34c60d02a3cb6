"""Opens a folder that `datasets.Dataset.save_to_disk` wrote. Each row of `input_ids` is a document.

The path of its `state.json` stands for the dataset. An Arrow file is taken as one array of its ids' dtype, and the
corpus uses the runs that are ids and not padding. Finding those, and the loss mask, takes one pass, which is cached.
"""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus import tokenized
from fastloader.corpus.documents import Listed
from fastloader.corpus.formats.arrow_stream import Damaged, Lists, Stream
from fastloader.corpus.formats.saved_dataset import STATE, damaged_state, data_files, saved_splits
from fastloader.corpus.shard import Shard
from fastloader.corpus.spelling import Names, flags_among
from fastloader.corpus.tokenized import ATTENTION, FIELDS, IDS, LABELS, PACKING, POSITIONS
from fastloader.errors import BadTypeError, BadValueError, FastloaderError, MissingFileError
from fastloader.io.cache import Arrays, CacheKey, cached
from fastloader.io.paths import AnyFile, AnyPath, file_at, map_paths

FORMAT = "Arrow"
_CACHE_BYTES = 1 << 22  # a smaller file is scanned each time
_REMOTE_SCANS = 16
_KNOWN = Names((*FIELDS, *PACKING))


def dataset_in(folder: AnyPath) -> AnyPath | None:
    """Returns the path of the folder's `state.json`, or None if it has none."""
    if splits := saved_splits(folder):
        raise BadValueError(
            f"{folder} holds a dataset with a folder for each split. Open one of them: {sorted(splits)}."
        )
    return folder / STATE if (folder / STATE).is_file() else None


def _joined_record(file: AnyFile, batch: dict[str, Lists]) -> dict[str, NDArray[Any]]:
    """Concatenates the rows of an Arrow batch into one record. A null mask is filled so that all tokens are learned."""
    lengths = np.diff(batch[IDS].offsets)
    # The ids are read only to compare labels with them.
    record = {IDS: batch[IDS].read(file) if LABELS in batch else np.empty(lengths.sum(), np.int8)}
    for name, column in batch.items():
        if name == IDS:
            continue
        own, record[name] = np.diff(column.offsets), column.read(file)
        if (own != lengths)[column.present].any():
            raise BadValueError(f"{name} and {IDS} differ in length.")
        if not column.present.all():
            filled = np.ones(len(record[IDS]), np.result_type(column.dtype, np.int64))
            if name == LABELS:
                filled[:] = record[IDS]
            filled[column.present.repeat(lengths)] = record[name][column.present.repeat(own)]
            record[name] = filled
    return record


def _unpadded(batch: dict[str, Lists], record: dict[str, NDArray[Any]]) -> tuple[Ints, Ints, Mask | None]:
    """Returns each row's start and length in the Arrow batch's ids, less padding, and the loss mask of those ids."""
    offsets = batch[IDS].offsets
    real, learned = tokenized.real_and_learned(record, record[IDS])
    if real is None or real.all():
        return offsets[:-1], np.diff(offsets), learned
    positions = np.append(np.flatnonzero(real), len(real))
    ranks = np.searchsorted(positions, offsets)
    starts, counts = positions[ranks[:-1]], np.diff(ranks)
    if ((positions[ranks[1:] - 1] + 1 - starts != counts) & (counts > 0)).any():
        raise BadValueError(f"{ATTENTION} is 0 between real tokens.")
    return starts, counts, learned


def _blame_row(file: AnyFile, batch: dict[str, Lists], first_row: int) -> None:
    """Raises the error of the first row that is at fault."""
    values = {name: column.read(file) for name, column in batch.items()}
    for row in range(len(batch[IDS].present)):
        record = {name: values[name][slice(*c.offsets[row : row + 2])] for name, c in batch.items() if c.present[row]}
        try:
            tokenized.tokens_and_mask(record)
        except FastloaderError as error:
            raise type(error)(f"Row {first_row + row} of {file.path}, counting from 0: {error}") from None


def _has_restarts(file: AnyFile) -> bool:
    """Whether `position_ids` restarts within any row. The column is not otherwise used, so it may hold anything."""
    with contextlib.suppress(BadValueError):
        for batch in Stream(file, (POSITIONS, ATTENTION), _KNOWN).batches():
            positions = batch[POSITIONS]
            real = batch[ATTENTION].read(file) > 0 if ATTENTION in batch else np.ones(0, bool)
            real = real if len(real) == positions.offsets[-1] else np.ones(positions.offsets[-1], bool)
            restarts = tokenized.marked_starts(POSITIONS, positions.read(file), real)
            firsts = np.searchsorted(at := np.flatnonzero(real), positions.offsets)
            if not np.isin(np.searchsorted(at, restarts), firsts).all():
                return True
    return False


def _scan(stream: Stream) -> Arrays:
    """Returns the documents' `offsets`, the `runs` of the file that hold them, and a `mask` by position in the file.

    `doubts` counts the rows with no mask, and says whether `attention_mask` and `position_ids` show packed rows.
    """
    mask_names, n_unmasked, is_numbered = stream.dtypes.keys() - {IDS, ATTENTION}, 0, False
    file, itemsize = stream.file, stream.dtypes[IDS].itemsize
    lengths, runs, n_rows = [np.zeros(1, np.int64)], [np.empty((2, 0), np.int64)], 0
    mask = np.zeros(file.size // itemsize if mask_names else 0, bool)
    for batch in stream.batches():
        if not (present := batch[IDS].present).all():
            raise BadValueError(
                f"Row {n_rows + present.argmin()} of {file.path}, counting from 0, has null for {IDS}. Filter out such "
                "rows, and save the dataset again."
            )
        try:
            starts, counts, learned = _unpadded(batch, record := _joined_record(file, batch))
        except (BadValueError, BadTypeError):
            _blame_row(file, batch, n_rows)
            raise
        first, whole = batch[IDS].start // itemsize, int(batch[IDS].offsets[-1])
        runs.append(np.array([[first], [whole]]) if counts.sum() == whole else np.stack([first + starts, counts]))
        lengths.append(counts)
        if learned is not None:
            mask[first : first + whole] = learned
            n_unmasked += int(np.sum(~np.any([batch[name].present for name in mask_names], axis=0)))
        is_numbered |= ATTENTION in record and bool(record[ATTENTION].max(initial=0) > 1)
        n_rows += len(counts)
    doubts = np.array([n_unmasked, is_numbered, POSITIONS in stream.lists and _has_restarts(file)], np.int64)
    return {
        "offsets": np.concatenate(lengths).cumsum(),
        "runs": np.concatenate(runs, 1),
        "mask": mask,
        "doubts": doubts,
    }


def _doubt(stream: Stream, found: Arrays) -> str | None:
    n_unmasked, is_numbered, has_restarts = found["doubts"].tolist()
    shown = {name: name in stream.lists for name in PACKING} | {ATTENTION: is_numbered, POSITIONS: has_restarts}
    doubts = [tokenized.packed_warning(name) for name, is_packed in shown.items() if is_packed][:1]
    n_rows = len(found["offsets"]) - 1
    doubts += [f"{n_rows:,} {tokenized.unread_mask(name)}." for name in tokenized.near_misses(tuple(stream.lists))]
    flags = [name for name in flags_among(tuple(stream.names)) if name not in stream.lists]
    doubts += [f"The column {name!r} is not read. If it marks rows not to learn, filter those out." for name in flags]
    doubts += [f"{n_unmasked:,} {tokenized.NO_MASK}."] * bool(n_unmasked)
    return f"{stream.file.path}: {' '.join(doubts)}" if doubts else None


def _open_file(path: AnyPath) -> Shard:
    if not path.is_file():
        raise MissingFileError(f"{path} is missing, but {STATE} lists it. Copy the whole folder.")
    file = file_at(path)
    try:
        stream = Stream(file, FIELDS, _KNOWN)
        key = CacheKey([file], " ".join([FORMAT, *(name for name in stream.dtypes if name not in stream.names)]))
        if (dtype := stream.dtypes.get(IDS)) is None or dtype.kind not in "iu":
            raise BadValueError(
                f"{path} has no column {IDS} of integer ids: its columns are {stream.names}. Rename the column of ids "
                "or, if it holds text, turn that into tokens with `fastloader prepare`."
            )
        if file.size % 8:
            raise Damaged(f"its size, {file.size} bytes, is not a multiple of 8")
        found = cached("arrow-rows", key, lambda: _scan(stream)) if file.size > _CACHE_BYTES else _scan(stream)
    except Damaged as error:
        raise BadValueError(
            f"{path} is damaged, or not an Arrow stream: {error}. Copy it again, or save the dataset again."
        ) from None
    documents = Listed(found["offsets"])
    documents.cache_key, documents.approximate_count = key, documents.count
    return Shard(
        FORMAT,
        file,
        dtype,
        file.size // dtype.itemsize,
        index=file,
        documents=documents,
        runs=found["runs"],
        doubt=_doubt(stream, found),
        derived_mask=found["mask"] if len(found["mask"]) else None,
    )


def open_dataset(path: AnyPath) -> list[Shard] | None:
    """Returns a shard for each data file that has rows, or None if the path is not a `state.json`."""
    if path.name != STATE:
        return None
    names = data_files(folder := path.parent)
    if names is None or len(set(names)) < len(names) or not all(n.endswith(".arrow") and "/" not in n for n in names):
        raise damaged_state(folder, "_data_files is not a list of Arrow files in its folder")
    shards = map_paths(_open_file, [folder / name for name in names], _REMOTE_SCANS)
    if not any(shard.n_used for shard in shards):
        raise BadValueError(f"{folder} is empty: it holds no tokens. Leave it out, or save it again.")
    return [shard for shard in shards if shard.documents and shard.documents.count]
