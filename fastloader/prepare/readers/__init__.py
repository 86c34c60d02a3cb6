"""Readers of input files. Each yields `(line, record)`, where a record is text, a dict or a `Fault`."""

from collections.abc import Sequence
from pathlib import Path

from fastloader.prepare.readers import jsons, tables
from fastloader.prepare.readers.archives import COMPRESSED_SUFFIXES
from fastloader.prepare.readers.base import Records, Source

_KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "lines"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
}


def kind_of(path: Path) -> str | None:
    """The format that a file's name shows."""
    name = Path(path.name.lower())
    return _KINDS.get((name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name).suffix)


def records(source: Source, path: Path, wanted: Sequence[str]) -> Records | None:
    """The file's records, or None if it is plain text, as one with an unknown name and no magic is."""
    kind, head = kind_of(path), source.bytes.peek(8)
    if kind == "lines":
        return jsons.json_lines(source)
    if kind == "json":
        return jsons.json_file(source)
    if kind == "csv":
        return tables.csv_file(source, wanted)
    if kind == "parquet" or head.startswith(b"PAR1\x15"):
        return tables.arrow_table(source, wanted, parquet=True)
    if kind == "arrow" or head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return tables.arrow_table(source, wanted, parquet=False)
    return None
