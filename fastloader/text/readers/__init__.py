"""One reader per input format. Each yields `(line, record)`, where a record is text, a dict or a `Fault`."""

import re
from pathlib import PurePosixPath

from fastloader.corpus.formats import foreign
from fastloader.text.readers.archives import COMPRESSED_SUFFIXES
from fastloader.text.readers.array_records import array_records
from fastloader.text.readers.arrow import arrow_table
from fastloader.text.readers.base import STREAMING_REMEDY, Fault, OpenInput, Records, Wanted
from fastloader.text.readers.csvs import csv_file
from fastloader.text.readers.jsons import json_file, json_lines, starts_as_json_lines

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "array_record")
_BY_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".array_record", ".arrayrecord"), "array_record"),
}
_NUMBERED = re.compile(r"(?<=record)-\d+-of-\d+")  # as in c4-train.array_record-00000-of-01024
_JSON_ARRAY = re.compile(r'\[\s*[{"\]]')
JSON_RECORDS = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


def format_of(name: str) -> str | None:
    """Returns the format that the file's extension names, ignoring a compression suffix, or None if it is unknown."""
    path = PurePosixPath(_NUMBERED.sub("", name.lower()))
    return _BY_SUFFIX.get((path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix)


def may_be_cut(name: str, given_format: str | None) -> bool:
    """Whether it is worth giving spans of this file to several workers, as far as its name says."""
    is_archive = name.lower().endswith(COMPRESSED_SUFFIXES)
    return not is_archive and (given_format or format_of(name)) in ("jsonl", "json", "parquet")


def _real_format(opened: OpenInput, given: str | None) -> str:
    """A file with an unknown extension is plain text unless its first bytes show a binary format."""
    found = given or format_of(opened.name) or "text"
    kind = foreign.identify(opened.head[: foreign.HEAD_BYTES], opened.size) if b"\0" in opened.head[:32] else None
    if kind == foreign.ARRAY_RECORD:
        return "array_record"
    if kind in foreign.CONTAINERS:
        raise Fault("unsupported format", f"the file is {kind}. {foreign.CONTAINERS[kind].rstrip('.')}")
    if ".mds" in PurePosixPath(opened.name).suffixes and not given and b"\0" in opened.head[:32]:
        raise Fault("unsupported format", f"the file is an MDS shard. {STREAMING_REMEDY}")
    if found == "text" and not given:
        if opened.head.startswith(b"PAR1\x15"):
            return "parquet"
        if opened.head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
            return "arrow"
    if found in ("parquet", "arrow", "array_record"):
        return found
    start = opened.first_text()
    if found == "text" and not given and JSON_RECORDS.match(start):
        opened.hints["format"] = (
            f"{opened.name} looks like JSON, but was read as plain text because of its name. Pass format='jsonl' "
            "(--format jsonl) to read its records, or format='text' if it is meant as text."
        )
    return "json" if found == "jsonl" and _JSON_ARRAY.match(start) else found


def read_records(opened: OpenInput, given_format: str | None, wanted: Wanted) -> Records | None:
    """Returns the records of the opened's span, or None if it is plain text.

    If the content turns out not to allow spans, the first span gets all the records.
    """
    found = _real_format(opened, given_format)
    if opened.span is not None:
        is_plain_json = found in ("jsonl", "json") and not opened.compressed and opened.is_utf8
        if is_plain_json and (found == "jsonl" or starts_as_json_lines(opened)):
            opened.counts_from_span = True
            return json_lines(opened)
        if opened.compressed or found != "parquet":
            opened.covered_bytes = 0 if opened.span.start else opened.size
            if opened.span.start:
                return iter(())
            opened.span = None
    if found in ("jsonl", "json"):
        return json_lines(opened) if found == "jsonl" else json_file(opened)
    if found in ("csv", "tsv"):
        return csv_file(opened, wanted, given_format)
    if found == "array_record":
        return array_records(opened, wanted, given_format)
    return None if found == "text" else arrow_table(opened, wanted, parquet=found == "parquet")
