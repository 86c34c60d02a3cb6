"""Reads Parquet and Arrow."""

import contextlib
import functools
import io
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from fastloader.corpus.spelling import flags_among
from fastloader.errors import FastloaderError
from fastloader.text.readers.base import Fault, OpenInput, Records, Wanted, sample_weight, unknown_schema
from fastloader.text.readers.row_sizes import arrow_rows, parquet_rows

# What must be unpacked whole may grow to the first size, or else by the factor: a file, or a batch of Arrow.
MAX_UNPACKED_BYTES, MAX_EXPANSION = 1 << 28, 100
_ZSTD_FRAME, _LZ4_FRAME = 0xFD2FB528, 0x184D2204


def _columns(schema: Any, wanted: Wanted) -> tuple[list[str], list[str]]:
    """Returns the columns to read in every row, and the extra columns to read only in sampled rows."""
    if set(schema.names).isdisjoint((wanted := wanted.among(schema.names)).text):
        raise unknown_schema(schema.names, wanted.text)
    names = {*wanted.text, *wanted.others, *(name.partition(".")[0] for name in wanted.others)}
    names.update(name for name in flags_among(tuple(schema.names)) if schema.names.count(name) == 1)
    if wanted.as_json:  # conversations, whose flags may be inside an object
        names |= {f.name for f in schema if flags_among(tuple(f.type.field(i).name for i in range(f.type.num_fields)))}
    telling = (field.name for field in schema if "string" in str(field.type) or field.name in wanted.instead[:1])
    rest = [name for name in telling if wanted.sample_rest and name not in names]
    return [name for name in schema.names if name in names], [name for name in rest if schema.names.count(name) == 1]


def _to_json(kind: Any) -> Callable[[Any], Any] | None:
    """Returns a function that converts a non-null value of this Arrow type to its JSON form, or None if it has it.

    Arrow pads a struct with None for the keys that only other rows have, so those keys are dropped.
    """
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(kind):
        inner = {field.name: _to_json(field.type) for field in kind}
        return lambda row: {k: to(v) if (to := inner[k]) else v for k, v in row.items() if v is not None}
    if types.is_map(kind):
        item = _to_json(kind.item_type)
        return lambda pairs: {k: item(v) if item and v is not None else v for k, v in pairs}
    if "list" in str(kind).partition("<")[0] and (each := _to_json(kind.value_type)):
        return lambda values: [v if v is None else each(v) for v in values]
    return None


def _as_json(records: Records, schema: Any, names: tuple[str, ...]) -> Records:
    converters = {field.name: to for field in schema if field.name in names and (to := _to_json(field.type))}
    for line, record in records:
        try:
            if isinstance(record, dict):
                record |= {name: to(record[name]) for name, to in converters.items() if record[name] is not None}
        except (ValueError, RecursionError) as error:
            record = Fault("invalid JSON", f"a JSON column holds something else ({error}). Fix the row")
        yield line, record


def _row_or_fault(batch: Any) -> Any:
    try:
        return batch.to_pylist()[0]
    except UnicodeDecodeError as error:
        return Fault("invalid UTF-8", f"{error.reason}. Write the table again")


def _checked(batches: Any, columns: list[str]) -> Iterator[Any]:
    """Validates each batch, because Arrow trusts a file's offsets and would read out of bounds if they are damaged."""
    import pyarrow

    for batch in batches:
        for column in batch.select(columns).columns:
            try:
                column.validate(full=True)
            except pyarrow.ArrowInvalid as error:
                if "Invalid UTF8" not in str(error):  # that is a fault of one row
                    raise
        yield batch


def _rows(infile: OpenInput, batches: Any, columns: list[str], sampled: list[str]) -> Records:
    for batch in batches:
        step = arrow_rows(read := batch.select(columns))
        for at in range(0, batch.num_rows, step):
            part = read.slice(at, step)
            try:
                records = part.to_pylist()
            except UnicodeDecodeError:
                records = [_row_or_fault(part.slice(i, 1)) for i in range(part.num_rows)]
            for i, record in enumerate(records, at):
                if sampled and sample_weight(infile.line) and isinstance(record, dict):
                    with contextlib.suppress(ValueError, OverflowError):  # these values are only measured
                        record |= batch.slice(i, 1).select(sampled).to_pylist()[0]
                yield infile.line, record
                infile.line += 1


@contextlib.contextmanager
def on_disk(infile: OpenInput, create: Callable[[], Any] = tempfile.TemporaryFile) -> Iterator[IO[bytes]]:
    """Copies the input, unpacked, to a temporary file."""
    with create() as unpacked:
        while chunk := infile.bytes.read(1 << 22):
            unpacked.write(chunk)
            if infile.bytes_read and unpacked.tell() > max(MAX_UNPACKED_BYTES, MAX_EXPANSION * infile.bytes_read):
                raise Fault(
                    "archive too large",
                    f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes and {MAX_EXPANSION} times its size, which is the "
                    "limit for this format. Unpack it first",
                )
        unpacked.seek(0)
        yield unpacked


def _unpacked_size(batch: bytes) -> int:
    """Adds up a batch's compressed buffers. Each starts at a multiple of 8 bytes, with its size and then a frame."""
    words = np.frombuffer(batch, "<u8", len(batch) // 8)
    after = words.view("<u4")[2::2]
    sizes = words[:-1][(after == _ZSTD_FRAME) | (after == _LZ4_FRAME)]
    return int(sizes[sizes < 1 << 40].sum())  # a larger one is compressed data that looks like a frame


class _Limited(io.RawIOBase):
    """An Arrow file that refuses a batch far larger than the input. PyArrow reads and unpacks each batch whole."""

    def __init__(self, data: IO[bytes], size: int) -> None:
        self._data, self._limit = data, max(MAX_UNPACKED_BYTES, MAX_EXPANSION * size) if size else 1 << 62

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._data.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        data = self._data.read(min(size, self._limit))
        is_compressed = _unpacked_size(data[: 1 << 16]) > 0
        if size > len(data) == self._limit or (is_compressed and _unpacked_size(data) > self._limit):
            raise Fault(
                "batch too large",
                f"a batch unpacks to over {MAX_UNPACKED_BYTES:,} bytes and {MAX_EXPANSION} times the file's size, "
                "which is the limit for Arrow. Write it in smaller batches, or without compression",
            )
        return data


def _groups_in_span(infile: OpenInput, metadata: Any) -> list[int]:
    """Returns the row groups that belong to the input's span, and moves its `line` to their first row."""
    groups, position = [], 0
    sizes = [metadata.row_group(i).total_byte_size + 1 for i in range(metadata.num_row_groups)]
    total = sum(sizes)
    for number, size in enumerate(sizes):
        # Where the group would start if all were compressed alike. Some writers record wrong offsets.
        start, position = position * infile.size // total, position + size
        if infile.span is None or start in infile.span:
            groups.append(number)
        elif start < infile.span.start:
            infile.line += metadata.row_group(number).num_rows
    infile.covered_bytes = -(-infile.size * sum(sizes[number] for number in groups) // max(total, 1))
    return groups


def arrow_table(infile: OpenInput, wanted: Wanted, *, parquet: bool) -> Records:
    """Yields the rows of a table, or only of the input's span. A span requires Parquet that is not in an archive."""
    import pyarrow
    import pyarrow.parquet

    is_stream = not parquet and not infile.head.startswith(b"ARROW1")
    in_place = is_stream or (not infile.compressed and infile.bytes.seekable())
    try:
        with contextlib.nullcontext(infile.bytes) if in_place else on_disk(infile) as data:
            if parquet:
                reopen = functools.partial(pyarrow.parquet.ParquetFile, data, buffer_size=1 << 20, pre_buffer=False)
                columns, sampled = _columns(schema := (file := reopen()).schema_arrow, wanted)
                groups, names = _groups_in_span(infile, metadata := file.metadata), columns + sampled
                # Read one group at a time, so that a damaged group does not lose rows of the previous one.
                each = (
                    file.iter_batches(parquet_rows(reopen, metadata, g, names), [g], names, use_threads=False)
                    for g in groups
                )
                batches: Any = itertools.chain.from_iterable(each)
            elif is_stream:
                batches = pyarrow.ipc.open_stream(_Limited(data, infile.size))
                columns, sampled = _columns(schema := batches.schema, wanted)
            else:
                file = pyarrow.ipc.open_file(_Limited(data, infile.size))
                columns, sampled = _columns(schema := file.schema, wanted)
                batches = map(file.get_batch, range(file.num_record_batches))
            rows = _rows(infile, batches if parquet else _checked(batches, columns + sampled), columns, sampled)
            yield from _as_json(rows, schema, wanted.as_json) if wanted.as_json else rows
    except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
        if isinstance(error, OSError) and (infile.compressed or error.errno or isinstance(error, FastloaderError)):
            raise  # not the table's own damage
        remedy = f"Copy the file again or, if it is not {'Parquet' if parquet else 'Arrow'}, rename it or pass format="
        raise Fault("damaged file", f"{error}. {remedy}") from error
