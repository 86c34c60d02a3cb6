"""One reader per input format. Each yields `(line, record)`, where a record is text, a dict or a `Fault`."""

from collections.abc import Sequence
from pathlib import Path

from fastloader.prepare.readers.archives import COMPRESSED_SUFFIXES
from fastloader.prepare.readers.base import Records, Source
from fastloader.prepare.readers.jsons import json_file, json_lines
from fastloader.prepare.readers.tables import arrow_table, csv_file

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
}


def format_of(path: Path) -> str | None:
    """Returns the format that the file's extension names, ignoring a compression suffix, or None if it is unknown."""
    name = Path(path.name.lower())
    return _FORMATS.get((name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name).suffix)


def read_records(source: Source, path: Path, text_fields: Sequence[str]) -> Records | None:
    """Returns the file's records, or None if it is plain text.

    A file with an unknown extension is plain text unless it starts with the magic number of Parquet or Arrow.
    """
    file_format, head = format_of(path), source.bytes.peek(8)
    if file_format == "jsonl":
        return json_lines(source)
    if file_format == "json":
        return json_file(source)
    if file_format == "csv":
        return csv_file(source, text_fields)
    if file_format == "parquet" or head.startswith(b"PAR1\x15"):
        return arrow_table(source, text_fields, parquet=True)
    if file_format == "arrow" or head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return arrow_table(source, text_fields, parquet=False)
    return None
