"""Reads what is stored about each document's input record: its origin, the size of its text, and kept columns.

`prepare` stores these in Parquet, a row for each document. Nothing is read until it is asked for.
"""

import contextlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.errors import BadValueError, FastloaderError
from fastloader.io.paths import AnyFile
from fastloader.io.ranged import RangedFile
from fastloader.io.remote.fetching import in_parallel

# The columns that every file has. SKIPPED counts the records that were skipped just before the document.
PATH, LINE, BYTES, SKIPPED = "_path", "_line", "_bytes", "_skipped"
OWN_COLUMNS = {PATH: "text", LINE: "integer", BYTES: "integer", SKIPPED: "integer"}

# The Arrow type for each type of column. Lists and objects are stored as JSON text.
ARROW_TYPES = {
    "null": "null",
    "bool": "bool",
    "integer": "int64",
    "large integer": "int64",  # beyond 2^53, so that a float would round it
    "number": "float64",
    "text": "large_string",
    "list": "large_string",
    "object": "large_string",
}


class Origin(NamedTuple):
    """Where a document's record starts, counting from 1.

    In Parquet and Arrow files `line` is the row. For a Python iterable it is the item's number, and `path` is None.
    """

    path: str | None
    line: int


class Located(NamedTuple):
    """Some `rows` of one Parquet file, or documents that have none, and their `places` among the ids asked for."""

    file: AnyFile | None
    rows: Ints
    places: Ints
    lines_before: int = 0
    has_sizes: bool = False


class Records:
    """Gives columns with a value for each document. This base class serves a corpus that stores none.

    `columns` names the kept columns that all the documents have, or is None unless they all have origins.
    `partial` names those that only some have.
    """

    columns: Sequence[str] | None = None
    partial: frozenset[str] = frozenset()

    def __init__(self, corpus_name: str) -> None:
        self._corpus_name = corpus_name

    def take(self, column: str, ids: Ints) -> NDArray[Any]:
        """Returns a column's value for each document in `ids`. An unknown size is NaN."""
        if column == BYTES:
            return np.full(len(ids), np.nan)
        raise BadValueError(
            f"{self._corpus_name} records no origins or columns. Only `prepare` stores them, from format version 2 "
            "on, so prepare it again."
        )

    def locate(self, ids: Ints) -> list[Located]:
        """Says where the records of these documents lie, without reading them."""
        return [Located(None, ids, np.arange(len(ids)))]

    def stored_types(self) -> list[Mapping[str, str]]:
        """The types of the kept columns, for each file of records."""
        return []

    @cached_property
    def n_bytes(self) -> int | None:
        return None

    def _sum_bytes(self, n_documents: int) -> int | None:
        total = self.take(BYTES, np.arange(n_documents)).sum()
        return None if np.isnan(total) else int(total)


def _to_numpy(values: Any, kind: str) -> NDArray[Any]:
    if kind in ("list", "object"):
        return np.fromiter((text and json.loads(text) for text in values.to_pylist()), object, len(values))
    if kind == "large integer" and values.null_count:
        return np.array(values.to_pylist(), object)
    return np.asarray(values.to_numpy())


@contextlib.contextmanager
def _damage(file: AnyFile) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except FastloaderError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, LookupError) as error:
        raise BadValueError(f"{file.path} is damaged ({error}). Copy it again.") from None


def rows_at(table: Any, rows: Ints) -> Any:
    """`table.take(rows)`, which would import pandas to convert `rows`."""
    import pyarrow

    buffer = pyarrow.py_buffer(np.ascontiguousarray(rows, np.int64))
    return table.take(pyarrow.Array.from_buffers(pyarrow.int64(), len(rows), [None, buffer]))


def in_order(table: Any, places: Ints) -> Any:
    """Moves row `i` of an Arrow table to `places[i]`."""
    return rows_at(table, np.argsort(places)) if (np.diff(places) < 0).any() else table


def read_rows(file: AnyFile, rows: Ints, columns: Sequence[str]) -> Any:
    """Returns an Arrow table of at least one row. It holds one row group at a time besides."""
    import pyarrow
    import pyarrow.parquet

    with _damage(file):
        stream = io.BufferedReader(RangedFile(file.read, file.size))
        table = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        firsts = np.cumsum([0, *(table.metadata.row_group(i).num_rows for i in range(table.num_row_groups))])
        order = np.argsort(rows, kind="stable")
        ends = np.searchsorted(rows := rows[order], firsts)
        if ends[-1] < len(rows):
            raise IndexError(f"it has only {firsts[-1]} rows")
        parts = [
            rows_at(table.read_row_group(i, list(columns), use_threads=False), rows[ends[i] : ends[i + 1]] - firsts[i])
            for i in np.flatnonzero(np.diff(ends)).tolist()
        ]
        return in_order(pyarrow.concat_tables(parts), order)


class StoredRecords(Records):
    """Some `rows` of the Parquet file from `open_file`. `cut` means that documents may be cut, so sizes are unknown."""

    def __init__(
        self,
        open_file: Callable[[], AnyFile],
        rows: range,
        columns: Mapping[str, str],
        *,
        n_bytes: int | None,
        cut: bool,
        lines_before: int = 0,
    ) -> None:
        self._open_file, self._rows, self._columns = open_file, rows, columns
        self._n_bytes, self._cut, self._lines_before, self.columns = n_bytes, cut, lines_before, list(columns)

    def take(self, column: str, ids: Ints) -> NDArray[Any]:
        if column == BYTES and self._cut:
            return super().take(column, ids)
        file, rows = self._open_file(), ids + self._rows.start
        if (kind := OWN_COLUMNS.get(column) or self._columns.get(column)) is None:
            raise BadValueError(
                f"{file.path} has no column {column!r}. The kept columns are {list(self._columns)}. To add one, "
                "prepare the corpus again with keep= (--keep)."
            )
        with _damage(file):
            found = _to_numpy(read_rows(file, rows, [column])[column].cast(ARROW_TYPES[kind]), kind)
        return found + self._lines_before if column == LINE else found

    def locate(self, ids: Ints) -> list[Located]:
        rows, places = ids + self._rows.start, np.arange(len(ids))
        return [Located(self._open_file(), rows, places, self._lines_before, not self._cut)]

    def stored_types(self) -> list[Mapping[str, str]]:
        return [self._columns]

    @cached_property
    def n_bytes(self) -> int | None:
        return self._sum_bytes(len(self._rows)) if self._n_bytes is None else self._n_bytes


class SelectedRecords(Records):
    """The records `ids` of another corpus. `cut` means that the view cuts a document, so sizes are unknown."""

    def __init__(self, whole: Records, ids: range | NDArray[Any], *, cut: bool = False) -> None:
        self._whole, self._ids, self._cut = whole, ids, cut
        self.columns, self.partial = whole.columns, whole.partial

    def take(self, column: str, ids: Ints) -> NDArray[Any]:
        if column == BYTES and self._cut:
            return super().take(column, ids)
        return self._whole.take(column, self._in_whole(ids))

    def _in_whole(self, ids: Ints) -> Ints:
        return ids + self._ids.start if isinstance(self._ids, range) else self._ids[ids].astype(np.int64)

    def locate(self, ids: Ints) -> list[Located]:
        found = self._whole.locate(self._in_whole(ids))
        return [located._replace(has_sizes=False) for located in found] if self._cut else found

    def stored_types(self) -> list[Mapping[str, str]]:
        return self._whole.stored_types()

    @cached_property
    def n_bytes(self) -> int | None:
        return self._sum_bytes(len(self._ids))


class JoinedRecords(Records):
    """The records of several shards or corpora, end to end. `counts()` gives their numbers of documents."""

    def __init__(self, parts: Sequence[Records], counts: Callable[[], Sequence[int]]) -> None:
        self._parts, self._counts = parts, counts
        if all(part.columns is not None for part in parts):
            self.columns = [name for name in parts[0].columns or () if all(name in (p.columns or ()) for p in parts)]
        self.partial = frozenset(n for p in parts for n in (*(p.columns or ()), *p.partial)) - {*(self.columns or ())}

    def _divided(self, ids: Ints) -> list[tuple[Records, Ints, Ints]]:
        """For each part that has any of the documents: the part, their ids in it, and their places in `ids`."""
        firsts, order = np.cumsum([0, *self._counts()]), np.argsort(ids, kind="stable")
        ends = np.searchsorted(ids[order], firsts)
        places = {i: order[ends[i] : ends[i + 1]] for i in np.flatnonzero(np.diff(ends)).tolist()}
        return [(self._parts[i], ids[own] - firsts[i], own) for i, own in places.items()]

    def take(self, column: str, ids: Ints) -> NDArray[Any]:
        found = in_parallel(lambda part: part[0].take(column, part[1]), divided := self._divided(ids), 16)
        values = np.empty_like(joined := np.concatenate(found))
        values[np.concatenate([places for _, _, places in divided])] = joined
        return values

    def locate(self, ids: Ints) -> list[Located]:
        return [
            located._replace(places=places[located.places])
            for part, own, places in self._divided(ids)
            for located in part.locate(own)
        ]

    def stored_types(self) -> list[Mapping[str, str]]:
        return [types for part in self._parts for types in part.stored_types()]

    @cached_property
    def n_bytes(self) -> int | None:
        sizes = [part.n_bytes for part in self._parts]
        return None if None in sizes else sum(filter(None, sizes))
