"""Reads CSV, Parquet and Arrow. `text_fields` lists the columns that may hold a record's text."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any

from fastloader.prepare.readers.base import MAX_RECORD, Fault, Records, Source, too_large
from fastloader.prepare.readers.text import read_lines

_DELIMITERS = ",\t;|"
_ROWS_PER_SLICE = 128


def unknown_schema(columns: Any, text_fields: Sequence[str]) -> Fault:
    return Fault(
        "unknown schema",
        f"found the columns {list(columns)}, but expected one of {list(text_fields)}. "
        "Name the text column with text_field= (--text-field)",
    )


def _header(line: str, delimiter: str, text_fields: Sequence[str]) -> list[str]:
    """Parses the header. Spreadsheets capitalise names, so a text field with no exact match ignores case."""
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
    missing = {name.lower(): name for name in text_fields if name not in names}
    return [missing.get(name.lower(), name) for name in names]


def csv_file(source: Source, text_fields: Sequence[str]) -> Records:
    """Reads a CSV file, using the delimiter that makes one of `text_fields` a column of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))  # `csv` only has this global setting

    def whole_lines() -> Iterator[str]:
        for line in read_lines(source, source.text()):
            if line is None:
                raise too_large()
            yield line

    lines = whole_lines()
    first = next((line for line in lines if line.strip(_DELIMITERS + " \n") and not line.startswith("sep=")), None)
    if first is None:
        return
    headers = {candidate: _header(first, candidate, text_fields) for candidate in _DELIMITERS}
    usable = [candidate for candidate, header in headers.items() if set(header) & set(text_fields)]
    delimiter = max(usable or _DELIMITERS, key=lambda candidate: len(headers[candidate]))
    header = headers[delimiter]
    if not usable:
        fault = unknown_schema(header, text_fields)
        raise Fault(fault.reason, f"{fault.detail}, or remove any title lines above the header")
    if repeated := [name for name in text_fields if header.count(name) > 1]:
        raise Fault("unknown schema", f"two columns are named {repeated[0]!r}. Rename one")

    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        line = source.line + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:  # after a stray quote, we cannot tell where the next record starts
            raise Fault("broken CSV", f"{error}. Fix the quoting", line) from None
        if len(row) < 2 and not "".join(row).strip() and (len(header) > 1 or not row):
            continue
        if len(row) < len(header) or any(row[len(header) :]):
            detail = f"found {len(row)} values for {len(header)} columns. Quote values that contain {delimiter!r}"
            yield line, Fault("broken CSV", detail)
        else:
            yield line, source.utf8_fault("".join(row), line) or dict(zip(header, row, strict=False))


def _rows(source: Source, batches: Any, columns: list[str]) -> Records:
    for batch in batches:
        for at in range(0, batch.num_rows, _ROWS_PER_SLICE):
            part = batch.slice(at, _ROWS_PER_SLICE).select(columns)
            try:
                records = part.to_pylist()
            except UnicodeDecodeError:
                records = [_row_or_fault(part.slice(i, 1)) for i in range(part.num_rows)]
            for record in records:
                yield source.line, record
                source.line += 1


def _row_or_fault(batch: Any) -> Any:
    try:
        return batch.to_pylist()[0]
    except UnicodeDecodeError as error:
        return Fault("invalid UTF-8", f"{error.reason}. Write the table again")


def arrow_table(source: Source, text_fields: Sequence[str], *, parquet: bool) -> Records:
    import pyarrow
    import pyarrow.parquet

    def columns_of(schema: Any) -> list[str]:
        if not (columns := [name for name in schema.names if name in (*text_fields, "tools")]) or columns == ["tools"]:
            raise unknown_schema(schema.names, text_fields)
        return columns

    try:
        random_access = parquet or source.bytes.peek(6).startswith(b"ARROW1")
        data = pyarrow.BufferReader(source.bytes.read()) if random_access and source.compressed else source.bytes
        if parquet:
            file = pyarrow.parquet.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False)
            columns = columns_of(file.schema_arrow)
            batches = file.iter_batches(_ROWS_PER_SLICE, columns=columns, use_threads=False)
        elif random_access:
            file = pyarrow.ipc.open_file(data)
            columns, batches = columns_of(file.schema), map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(data)
            columns = columns_of(batches.schema)
        yield from _rows(source, batches, columns)
    except pyarrow.ArrowException as error:
        raise Fault("damaged file", f"{error}. Copy the file again") from error
