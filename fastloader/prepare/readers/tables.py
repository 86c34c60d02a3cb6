"""CSV, Parquet and Arrow. `wanted` names the columns that could hold a record's text."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any

from fastloader.prepare.readers.base import MAX_RECORD, Fault, Records, Source, too_large
from fastloader.prepare.readers.text import lines

_DELIMITERS = ",\t;|"
_TABLE_ROWS = 128


def unknown_schema(columns: Any, wanted: Sequence[str]) -> Fault:
    return Fault(
        "unknown schema",
        f"it has the columns {list(columns)}, and none of {list(wanted)}. Name one with text_field= (--text-field)",
    )


def _header(line: str, delimiter: str, wanted: Sequence[str]) -> list[str]:
    """Spreadsheets capitalise names, so a wanted one that is missing is matched in any case."""
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
    missing = {name.lower(): name for name in wanted if name not in names}
    return [missing.get(name.lower(), name) for name in names]


def csv_file(source: Source, wanted: Sequence[str]) -> Records:
    """The delimiter is whichever makes one of `wanted` a column of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))  # it has no other setting than this global one

    def whole_lines() -> Iterator[str]:
        for line in lines(source, source.text()):
            if line is None:
                raise too_large()
            yield line

    given = whole_lines()
    first = next((line for line in given if line.strip(_DELIMITERS + " \n") and not line.startswith("sep=")), None)
    if first is None:
        return
    headers = {mark: _header(first, mark, wanted) for mark in _DELIMITERS}
    usable = [mark for mark, header in headers.items() if set(header) & set(wanted)]
    delimiter = max(usable or _DELIMITERS, key=lambda mark: len(headers[mark]))
    header = headers[delimiter]
    if not usable:
        raise unknown_schema(header, wanted)
    if repeated := [name for name in wanted if header.count(name) > 1]:
        raise Fault("unknown schema", f"it has two columns named {repeated[0]!r}. Rename one")

    rows = csv.reader(given, delimiter=delimiter, strict=True)
    while True:
        line = source.line + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:  # after a stray quote, there is no telling where the next record starts
            raise Fault("broken CSV", f"{error}. Mend its quotes", line) from None
        if len(row) < 2 and not "".join(row).strip() and (len(header) > 1 or not row):
            continue
        if len(row) < len(header) or any(row[len(header) :]):
            detail = f"it has {len(row)} values for {len(header)} columns. Quote values that hold {delimiter!r}"
            yield line, Fault("broken CSV", detail)
        else:
            yield line, source.invalid("".join(row), line) or dict(zip(header, row, strict=False))


def _rows(source: Source, batches: Any, columns: list[str]) -> Records:
    for batch in batches:
        for at in range(0, batch.num_rows, _TABLE_ROWS):
            part = batch.slice(at, _TABLE_ROWS).select(columns)
            try:
                records = part.to_pylist()
            except UnicodeDecodeError:
                records = [_one_row(part.slice(i, 1)) for i in range(part.num_rows)]
            for record in records:
                yield source.line, record
                source.line += 1


def _one_row(batch: Any) -> Any:
    try:
        return batch.to_pylist()[0]
    except UnicodeDecodeError as error:
        return Fault("invalid UTF-8", f"{error.reason}. Write the table again")


def arrow_table(source: Source, wanted: Sequence[str], *, parquet: bool) -> Records:
    import pyarrow
    import pyarrow.parquet

    def columns_of(schema: Any) -> list[str]:
        if not (columns := [name for name in schema.names if name in (*wanted, "tools")]) or columns == ["tools"]:
            raise unknown_schema(schema.names, wanted)
        return columns

    try:
        random_access = parquet or source.bytes.peek(6).startswith(b"ARROW1")
        data = pyarrow.BufferReader(source.bytes.read()) if random_access and source.compressed else source.bytes
        if parquet:
            file = pyarrow.parquet.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False)
            columns = columns_of(file.schema_arrow)
            batches = file.iter_batches(_TABLE_ROWS, columns=columns, use_threads=False)
        elif random_access:
            file = pyarrow.ipc.open_file(data)
            columns, batches = columns_of(file.schema), map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(data)
            columns = columns_of(batches.schema)
        yield from _rows(source, batches, columns)
    except pyarrow.ArrowException as error:
        raise Fault("damaged file", f"{error}. Copy the file again") from error
