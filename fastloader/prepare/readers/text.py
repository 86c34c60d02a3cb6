"""Plain text: a whole file in blocks, or records between separators."""

from collections.abc import Iterator
from typing import IO, AnyStr

from fastloader.prepare.readers.base import MAX_RECORD, Records, Source, too_large

BLOCK = 1 << 20


def blocks(source: Source) -> Iterator[str]:
    text = source.text()
    while block := text.read(BLOCK):
        if fault := source.invalid(block, source.line):
            raise fault
        yield block
        source.line += block.count("\n")


def lines(source: Source, stream: IO[AnyStr]) -> Iterator[AnyStr | None]:
    """Each line, or None for one that is too large. Keeps `source.line`."""
    while line := stream.readline(MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            yield None
            while line and line[-1:] not in ("\n", b"\n"):
                line = stream.readline(BLOCK)
        else:
            yield line
        source.line += 1


def separated(source: Source, separator: str) -> Records:
    text, held, oversize = source.text(), "", False
    while block := text.read(BLOCK):
        *records, held = (held + block).split(separator)
        for record in records:
            if not oversize:
                yield source.line, source.invalid(record, source.line) or record
            source.line, oversize = source.line + record.count("\n") + separator.count("\n"), False
        if len(held) > MAX_RECORD:
            if not oversize:
                yield source.line, too_large()
            source.line += held.count("\n", 0, -len(separator))
            held, oversize = held[-len(separator) :], True
    if held and not oversize:
        yield source.line, source.invalid(held, source.line) or held
