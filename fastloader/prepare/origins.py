"""Writes the Parquet table of origins, sizes and kept columns that `fastloader.corpus.records` reads.

The project's own columns are built from buffers, because `pyarrow.array` imports pandas if it is installed. That would
cost each worker half a second.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus.records import ARROW_TYPES, BYTES, LINE, OWN_COLUMNS, PATH, Located, in_order, read_rows

GROUP_ROWS = 1 << 15  # `origin` reads one row group


class Row(NamedTuple):
    """The values of `OWN_COLUMNS`, in order, and then of the kept columns."""

    path: str | None
    line: int
    n_bytes: int
    n_skipped: int
    columns: tuple[Any, ...]


def _schema(columns: Mapping[str, str]) -> Any:
    import pyarrow

    return pyarrow.schema([(name, ARROW_TYPES[kind]) for name, kind in {**OWN_COLUMNS, **columns}.items()])


def _integers(values: Any) -> Any:
    import pyarrow

    return pyarrow.Array.from_buffers(pyarrow.int64(), len(values), [None, pyarrow.py_buffer(np.array(values, "i8"))])


def integers_of(table: Any, column: str) -> Ints:
    """Returns an int64 column. `to_numpy` would import pandas, and DLPack warns with NumPy 2.0 and a new PyArrow."""
    chunks = table[column].chunks
    return np.concatenate([np.frombuffer(c.buffers()[1] or b"", np.int64, len(c), 8 * c.offset) for c in chunks])


def _paths(paths: Sequence[str | None]) -> Any:
    import pyarrow

    encoded = {path: (path or "").encode(errors="backslashreplace") for path in set(paths)}
    each = [encoded[path] for path in paths]
    buffers = np.cumsum([0, *map(len, each)], dtype=np.int64), b"".join(each)
    return pyarrow.Array.from_buffers(pyarrow.large_string(), len(each), [None, *map(pyarrow.py_buffer, buffers)])


def table_of(rows: Sequence[Row], columns: Mapping[str, str]) -> Any:
    import pyarrow

    paths, *counts, kept = zip(*rows, strict=True)
    values = zip(zip(*kept, strict=True), columns.values(), strict=True)
    arrays = [_paths(paths), *map(_integers, counts), *(pyarrow.array(v, ARROW_TYPES[kind]) for v, kind in values)]
    return pyarrow.Table.from_arrays(arrays, schema=_schema(columns))


def read_table(data: bytes, lines_before: int) -> Any:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False)
    lines = _integers(integers_of(table, LINE) + lines_before)
    return table.set_column(table.schema.get_field_index(LINE), LINE, lines)


def write_tables(path: Path, tables: Iterable[Any], columns: Mapping[str, str], **options: Any) -> None:
    """Writes the tables as one file. Each is cast to `columns`, as it may have seen only nulls or whole numbers."""
    import pyarrow.parquet

    schema, options = _schema(columns), {"compression": "zstd", "write_page_checksum": True, **options}
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, **options) as writer:
        for table in tables:
            writer.write_table(table if table.schema == schema else table.cast(schema), GROUP_ROWS)


def _located_table(located: Located, columns: Mapping[str, str]) -> Any:
    """A document with no origin gets an empty path and line 0. A copy skips no records, so that column holds 0."""
    import pyarrow

    zeros = _integers(np.zeros(n := len(located.rows)))
    if located.file is None:
        return pyarrow.Table.from_arrays([_paths([None] * n), zeros, zeros, zeros], schema=_schema(columns))
    table = read_rows(located.file.here(), located.rows, [PATH, LINE, BYTES, *columns])
    lines, kept = _integers(integers_of(table, LINE) + located.lines_before), [table[name] for name in columns]
    arrays = [table[PATH], lines, table[BYTES] if located.has_sizes else zeros, zeros, *kept]
    return pyarrow.Table.from_arrays(arrays, names=[*OWN_COLUMNS, *columns]).cast(_schema(columns))


def copy_tables(path: Path, groups: Iterable[Sequence[Located]], columns: Mapping[str, str]) -> int:
    """Writes rows of other tables as one file, a group at a time. Returns the size of their documents' text."""
    import pyarrow

    sizes = []

    def tables() -> Iterator[Any]:
        for group in groups:
            table = pyarrow.concat_tables([_located_table(located, columns) for located in group])
            sizes.append(int(integers_of(table, BYTES).sum()))
            yield in_order(table, np.concatenate([located.places for located in group]))

    # Building dictionaries of numbers would be a tenth of a copy's time.
    deltas = dict.fromkeys(OWN_COLUMNS.keys() - {PATH}, "DELTA_BINARY_PACKED")
    texts = [PATH, *(name for name, kind in columns.items() if kind == "text")]
    write_tables(path, tables(), columns, use_dictionary=texts, column_encoding=deltas, write_statistics=False)
    return sum(sizes)
