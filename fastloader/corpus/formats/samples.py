"""Finds the tokens in a file of samples, which is how Mosaic MDS and LitData store them. Each sample is a document.

The file starts with a uint32 count and the uint32 offsets of its samples. A sample holds a uint32 size for each column
whose size varies, and then the columns. So the tokens of a sample may start at any byte.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.corpus.documents import Listed
from fastloader.corpus.formats import bare
from fastloader.corpus.formats.foreign import HEAD_BYTES
from fastloader.corpus.shard import Hints, Shard
from fastloader.corpus.tokenized import ATTENTION, FIELDS, IDS, has_inner_padding, real_and_learned
from fastloader.errors import BadTypeError, BadValueError
from fastloader.io.cache import Arrays, CacheKey, cached
from fastloader.io.paths import AnyFile

_TOKEN_COLUMNS = (IDS, "tokens", "token_ids", "ids")
_NOT_TOKENS = set(FIELDS) - {IDS}
_CACHE_BYTES = 1 << 22  # a smaller file is scanned each time
_SHAPE_WIDTHS = np.array([1, 2, 4])


class Column(NamedTuple):
    """One column of the samples.

    Attributes:
        size: its bytes in each sample, or None if each sample records that.
        dtype: of a flat array. None for anything else, and for raw bytes, whose `encoding` is "bytes".
        prefix: the bytes before each array.
        has_shape: whether an MDS shape follows the prefix: a byte for its rank and width, and then the array's length.
    """

    name: str
    encoding: str
    size: int | None = None
    dtype: np.dtype[Any] | None = None
    prefix: bytes = b""
    has_shape: bool = False


def unsupported(path: object, format: str, problem: str) -> BadValueError:
    return BadValueError(
        f"{path} is {format} data that cannot be read in place: {problem}. Iterate over it with its own "
        "StreamingDataset, and pass the ids to fl.write_corpus, or dicts with 'text' or 'input_ids' to fl.prepare."
    )


def damaged(path: object, format: str, problem: str) -> BadValueError:
    return BadValueError(f"{path} is damaged {format} data: {problem}. Copy or write it again.")


def sample_offsets(file: AnyFile, format: str) -> Ints:
    """Returns the byte at which each sample starts, and then the file's size."""
    n = int.from_bytes(file.read(0, 4), "little")
    if 4 * (n + 2) > file.size:
        raise damaged(file.path, format, f"its {file.size} bytes cannot hold {n} samples")
    offsets = np.frombuffer(file.read(4, 4 * (n + 1)), "<u4").astype(np.int64)
    if offsets[0] < 4 * (n + 2) or offsets[-1] != file.size or (np.diff(offsets) < 0).any():
        raise damaged(file.path, format, f"its samples' offsets do not rise to its size, {file.size} bytes")
    return offsets


def column_bounds(data: NDArray[np.uint8] | None, offsets: Ints, sizes: Sequence[int | None]) -> Ints | None:
    """Returns the byte at which each column of each sample starts, and then the sample's end, or None if they disagree.

    `data` is the whole file. It is needed only if several columns vary in size.
    """
    varying = [i for i, size in enumerate(sizes) if size is None]
    bounds = np.tile(np.array([4 * len(varying), *(size or 0 for size in sizes)]), (len(offsets) - 1, 1))
    if ((left := np.diff(offsets) - bounds.sum(1)) < 0).any():
        return None
    for k, i in enumerate(varying):
        bounds[:, i + 1] = left if data is None else data[offsets[:-1, None] + 4 * k + np.arange(4)].view("<u4")[:, 0]
    bounds = offsets[:-1, None] + bounds.cumsum(1)
    return bounds if np.array_equal(bounds[:, -1], offsets[1:]) else None


def _arrays(file: AnyFile, data: NDArray[np.uint8] | None, column: Column, starts: Ints, stops: Ints) -> Ints:
    """Returns the byte at which each array's values start. An array's size implies its header.

    Headers are compared with `data`. Without it, only the first and the last sample's are.
    """
    itemsize, head = np.dtype(column.dtype).itemsize, len(column.prefix) + column.has_shape
    code = np.searchsorted([1 + 255 * itemsize, 2 + 65535 * itemsize], stops - starts - head)
    firsts = starts + head + _SHAPE_WIDTHS[code] * column.has_shape
    counts, rest = np.divmod(stops - firsts, itemsize)
    wrong = (rest != 0) | (counts < 0)
    if head and not wrong.any():
        rows = np.arange(len(starts)) if data is not None else np.unique([0, len(starts) - 1])
        expected = np.zeros((len(rows), len(column.prefix) + 5), np.uint8)
        expected[:, :-5], expected[:, -5] = list(column.prefix), 4 + code[rows]
        expected[:, -4:] = counts[rows, None].astype("<u4").view(np.uint8)
        at = starts[rows, None] + np.arange(expected.shape[1])
        used = at < firsts[rows, None]
        ranges = [] if data is not None else [(int(starts[i]), int(firsts[i] - starts[i])) for i in rows]
        found = np.frombuffer(file.read_each(ranges), np.uint8) if data is None else data[at[used]]
        wrong[rows[used.nonzero()[0][found != expected[used]]]] = True
    if wrong.any():
        raise BadValueError(f"{column.name} of sample {wrong.argmax()} is not a flat array of {column.dtype}")
    return np.asarray(firsts)


def _scan(file: AnyFile, format: str, columns: Sequence[Column], ids: Column, masks: Sequence[Column]) -> Arrays:
    """Returns the documents' `offsets`, the `starts` of their tokens in bytes, and a `mask` by position in the file."""
    sizes, itemsize = [column.size for column in columns], np.dtype(ids.dtype).itemsize
    data = file.map() if masks or sizes.count(None) > 1 or not file.is_remote else None
    if (bounds := column_bounds(data, sample_offsets(file, format), sizes)) is None:
        raise damaged(file.path, format, "the sizes of a sample's columns do not add up")
    mask, spans = np.zeros(0, bool), {}
    try:
        for column in ids, *masks:
            if column.dtype is None:
                raise BadValueError(f"{column.name} is stored as {column.encoding}, not as a flat array")
            starts, stops = bounds[:, columns.index(column) :][:, :2].T
            spans[column] = _arrays(file, data, column, starts, stops), stops
        starts, counts = spans[ids][0].copy(), (spans[ids][1] - spans[ids][0]) // itemsize
        for i in range(len(starts) if masks else 0):
            record = {c.name: np.asarray(data)[a[i] : b[i]].view(np.dtype(c.dtype)) for c, (a, b) in spans.items()}
            if ATTENTION in record and record[ATTENTION].max(initial=0) > 1:
                raise BadValueError(f"{ATTENTION} of sample {i} numbers several packed documents")
            real, learned = real_and_learned(record, record[ids.name])
            if learned is not None:
                mask = mask if len(mask) else np.zeros(file.size // itemsize, bool)
                mask[starts[i] // itemsize :][: counts[i]] = learned
            if real is not None and len(real):
                if has_inner_padding(real):
                    raise BadValueError(f"sample {i} has padding between its tokens")
                starts[i], counts[i] = starts[i] + itemsize * real.argmax(), real.sum()
    except (BadValueError, BadTypeError) as error:
        raise unsupported(file.path, format, str(error).rstrip(".")) from None
    return {"offsets": np.append(0, counts.cumsum()), "starts": starts, "mask": mask}


def _arrays_among(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.dtype or column.encoding == "bytes"]


def token_column(file: AnyFile, format: str, columns: Sequence[Column], hints: Hints) -> Column:
    """Returns the column that `field` names, or else the one with a usual name for tokens, or else the only array."""
    arrays, names = _arrays_among(columns), _TOKEN_COLUMNS if hints.field is None else [hints.field]
    usable = [column.name for column in arrays if column.dtype is None or column.dtype.kind in "iu"]
    named = [column for name in names for column in columns if column.name == name][:1]
    if len(named := named or arrays * (hints.field is None)) == 1 and named[0].name in usable:
        return named[0]
    listed = {column.name: column.encoding for column in columns}
    problem = f"it has no flat array of integers named {hints.field or f'{IDS} or tokens'}, but {listed}"
    if usable := [name for name in usable if name not in _NOT_TOKENS]:
        raise BadValueError(f"{file.path} is {format} data, and {problem}. Pass one of {usable} as field= (--field).")
    raise unsupported(file.path, format, problem)


def open_samples(file: AnyFile, format: str, columns: Sequence[Column], hints: Hints) -> Shard:
    given = token_column(file, format, columns, hints)
    if (dtype := given.dtype or hints.dtype) is None:
        raise BadValueError(
            f"{file.path} is {format} data that stores {given.name} as bytes, which do not record their width. Pass "
            "dtype=, which is 'int64' for LLM Foundry."
        )
    ids = given._replace(dtype=dtype)
    columns = [ids if column is given else column for column in columns]
    masks = [column for column in columns if column.name in FIELDS and column is not ids]
    if any(column.name == IDS for column in masks):  # the masks describe that column, and `field` names another
        masks = []
    key = CacheKey([file], (format, columns) if hints.field is None else (format, columns, hints.field))

    def scan() -> Arrays:
        return _scan(file, format, columns, ids, masks)

    found = cached("samples", key, scan) if file.size > _CACHE_BYTES else scan()
    starts, counts, doubt = found["starts"], np.diff(found["offsets"]), None
    if given.dtype is None and hints.check_tokens:
        size = int(counts[0]) * dtype.itemsize
        doubt = bare.check_given_width(file, file.read(int(starts[0]), min(size, HEAD_BYTES)), size, dtype)
    unread = [column.name for column in _arrays_among(columns) if column is not ids and column.name not in FIELDS]
    if unread and hints.field is None:
        doubt = doubt or (
            f"{file.path} also has the arrays {unread}, which are not read. If they say what to learn or where "
            "documents start, pass the records of its StreamingDataset to fl.prepare, with the ids as 'input_ids'. "
            f"Otherwise name the tokens, as with field={given.name!r}."
        )
    if given.name in _NOT_TOKENS and hints.check_tokens:
        doubt = doubt or (
            f"{given.name} of {file.path} is read as tokens, with any -100 as an id, but that name means a mask. Name "
            f"the ids as field=: masks beside {IDS} are applied to it, here and in fl.prepare. If these really are "
            "tokens, pass check_tokens=False."
        )
    documents = Listed(found["offsets"])
    documents.cache_key, documents.approximate_count = key, documents.count
    positions, shifts = np.divmod(starts, dtype.itemsize)
    used, which = np.unique(shifts, return_inverse=True)
    n_tokens = file.size // dtype.itemsize
    return Shard(
        format,
        file,
        dtype,
        n_tokens,
        index=file,
        documents=documents,
        documents_are_default=True,
        runs=np.stack([which * n_tokens + positions, counts]),
        shifts=tuple(used.tolist()),
        doubt=doubt,
        derived_mask=found["mask"] if len(found["mask"]) else None,
    )
