"""Reads plain text, either as one document in chunks or as records between separators."""

import sys
from collections.abc import Iterator
from typing import IO, AnyStr

from fastloader.text.readers.base import MAX_RECORD, OpenInput, Records, too_large

CHUNK = 1 << 20  # characters per read


def read_chunks(infile: OpenInput) -> Iterator[str]:
    text = infile.text()
    while chunk := text.read(CHUNK):
        if fault := infile.decoding_fault(chunk, infile.line):
            raise fault
        yield chunk
        infile.line += chunk.count("\n")


def read_lines(infile: OpenInput, stream: IO[AnyStr], limit: int = sys.maxsize) -> Iterator[AnyStr | None]:
    """Yields each line that starts within `limit`, or None for one longer than `MAX_RECORD`. Updates `infile.line`."""
    while limit > 0 and (line := stream.readline(MAX_RECORD + 1)):
        limit -= len(line)
        if len(line) > MAX_RECORD:
            yield None
            while line and line[-1:] not in ("\n", b"\n"):
                limit -= len(line := stream.readline(CHUNK))
        else:
            yield line
        infile.line += 1


def read_span(infile: OpenInput, span: range) -> Iterator[bytes | None]:
    """Like `read_lines`, but yields only the lines that start within a span of the file's bytes."""
    stream = infile.bytes
    if span.start:
        stream.seek(span.start - 1)
        while stream.tell() < span.stop and stream.readline(CHUNK)[-1:] not in (b"\n", b""):
            pass  # this line belongs to an earlier span
    return read_lines(infile, stream, span.stop - stream.tell())


def read_separated(infile: OpenInput, separator: str) -> Records:
    """Yields the text between separators. A record too long to buffer is discarded, and yields one `Fault`."""
    text, pending, discarding = infile.text(), "", False
    while chunk := text.read(CHUNK):
        *records, pending = (pending + chunk).split(separator)
        for record in records:
            if not discarding:
                yield infile.line, infile.decoding_fault(record, infile.line) or record
            infile.line, discarding = infile.line + record.count("\n") + separator.count("\n"), False
        if len(pending) > MAX_RECORD:
            if not discarding:
                yield infile.line, too_large()
            infile.line += pending.count("\n", 0, -len(separator))
            pending, discarding = pending[-len(separator) :], True
    if pending and not discarding:
        yield infile.line, infile.decoding_fault(pending, infile.line) or pending
