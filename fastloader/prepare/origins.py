"""Writes the Parquet table of origins, sizes and kept columns that `fastloader.corpus.records` reads.

The project's own columns are built from buffers, because `pyarrow.array` imports pandas if it is installed. That would
cost each worker half a second.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus.records import ARROW_TYPES, LINE, OWN_COLUMNS

_GROUP_ROWS = 1 << 15  # `origin` reads one row group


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


def write_tables(path: Path, tables: Iterable[Any], columns: Mapping[str, str]) -> None:
    """Writes the tables as one file. Each is cast to `columns`, as it may have seen only nulls or whole numbers."""
    import pyarrow.parquet

    schema, options = _schema(columns), {"compression": "zstd", "write_page_checksum": True}
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, **options) as writer:
        for table in tables:
            writer.write_table(table if table.schema == schema else table.cast(schema), _GROUP_ROWS)
