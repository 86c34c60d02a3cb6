"""Reads JSON Lines, and streams JSON arrays of any size."""

import io
import json
import re
from collections.abc import Iterable
from typing import Any

import orjson

from fastloader.text.readers.base import MAX_DEPTH, MAX_RECORD, Fault, OpenInput, Records, too_large
from fastloader.text.readers.text import CHUNK, read_lines, read_span

_DECODER = json.JSONDecoder()
_CONTAINERS = frozenset((dict, list))
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")  # includes byte-order marks, which appear mid-file after `cat`


def _too_deep() -> Fault:
    return Fault("nested too deeply", f"the limit is {MAX_DEPTH} levels of nesting. Flatten the record")


def _check_depth(value: Any, line: bytes | None = None) -> Any:
    """Returns `value`, or a `Fault` if it is nested more than `MAX_DEPTH` levels deep. `line` is its JSON."""
    if type(value) is dict and _CONTAINERS.isdisjoint(map(type, value.values())):
        return value
    if line and line.count(b"[") + line.count(b"{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if type(item) in _CONTAINERS]):
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return _too_deep()


def _error_detail(error: ValueError) -> str:
    return f"{str(getattr(error, 'msg', error)).removesuffix(' at').removesuffix(' starting')}. Fix the JSON"


def parse_line(infile: OpenInput, line: str) -> Any:
    try:
        return _check_depth(orjson.loads(line))
    except ValueError:  # orjson is faster, but it also rejects NaN and lone surrogates, which `json` accepts
        if fault := infile.decoding_fault(line, infile.line):
            return fault
    try:
        return _check_depth(_DECODER.decode(line.lstrip("\ufeff")))
    except RecursionError:
        return _too_deep()
    except ValueError as error:
        return Fault("broken JSON", _error_detail(error))


def _parse_lines(infile: OpenInput, lines: Iterable[str | None]) -> Records:
    for line in lines:
        if line is None:
            yield infile.line, too_large()
        elif line.lstrip("\ufeff").strip():
            yield infile.line, parse_line(infile, line)


class _ValueStream:
    """Parses consecutive JSON values from a stream, buffering little more than the longest value.

    ijson cannot replace this: it rejects NaN, reports no line numbers, and its C backend corrupts lone surrogates.
    """

    def __init__(self, infile: OpenInput, text: io.TextIOWrapper, buffer: str) -> None:
        self._infile, self._text, self._buffer, self._offset = infile, text, buffer, 0

    def _read_more(self) -> bool:
        """Appends a chunk to the buffer and drops what has been parsed. Returns False at the end of the file."""
        if len(self._buffer) - self._offset > MAX_RECORD:
            raise too_large()
        chunk = self._text.read(max(CHUNK, min(len(self._buffer) - self._offset, MAX_RECORD // 4)))
        self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)

    def _advance_to(self, to: int) -> None:
        self._infile.line += self._buffer.count("\n", self._offset, to)
        self._offset = to

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while True:
            self._advance_to(_SPACE.match(self._buffer, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._read_more():
                return self._buffer[self._offset : self._offset + 1]

    def consume(self, character: str) -> bool:
        """Consumes the next character if it is `character`, and returns whether it was."""
        if found := self.peek() == character:
            self._offset += 1
        return found

    def read_value(self) -> tuple[int, Any]:
        """Parses the next value. Returns the line that it starts on, and the value or a `Fault`."""
        self.peek()
        line = self._infile.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
            except RecursionError:
                raise _too_deep() from None
            except ValueError as error:
                error_offset, start_offset = getattr(error, "pos", self._offset), self._offset
                maybe_incomplete = error_offset > len(self._buffer) - 16 or "Unterminated" in str(error)
                if maybe_incomplete and self._read_more():
                    continue
                line += self._buffer.count("\n", self._offset, self._offset + error_offset - start_offset)
                raise Fault("broken JSON", _error_detail(error), line) from None
            if end == len(self._buffer):  # a number may continue in the next chunk
                size = end - self._offset
                if self._read_more():
                    continue
                end = size
            record = self._infile.decoding_fault(self._buffer[self._offset : end], line) or _check_depth(value)
            self._advance_to(end)
            return line, record


def _parse_values(values: _ValueStream) -> Records:
    while values.peek():
        if not values.consume("["):
            yield values.read_value()
        elif not values.consume("]"):
            yield values.read_value()
            while values.consume(","):
                yield values.read_value()
            if not values.consume("]"):
                raise Fault("broken JSON", "expecting ',' or ']'. Fix the JSON")


def json_lines(infile: OpenInput) -> Records:
    """Yields the records of a JSON Lines file, or only of the input's span. A span requires uncompressed UTF-8."""
    if not infile.is_utf8:
        yield from _parse_lines(infile, read_lines(infile, infile.text()))
        return
    # Parsing bytes avoids decoding each line twice.
    for line in read_lines(infile, infile.bytes) if infile.span is None else read_span(infile, infile.span):
        try:
            record = too_large() if line is None else _check_depth(orjson.loads(line), line)
        except ValueError:  # retry with the tolerant parser, treating a lone carriage return as a line ending
            for number, part in enumerate((line or b"").splitlines(keepends=True)):
                infile.line += number > 0
                yield from _parse_lines(infile, [part.decode(errors="surrogateescape")])
        else:
            yield infile.line, record


def _is_whole_object(infile: OpenInput, line: str) -> bool:
    return line.lstrip().startswith("{") and line.endswith("\n") and not isinstance(parse_line(infile, line), Fault)


def starts_as_json_lines(infile: OpenInput) -> bool:
    """Whether `json_file` would read this uncompressed UTF-8 file by lines."""
    while (first := infile.bytes.readline(CHUNK)).isspace():
        pass
    infile.bytes.seek(0)
    return _is_whole_object(infile, first.decode("utf-8-sig", "surrogateescape"))


def json_file(infile: OpenInput) -> Records:
    """Reads a `.json` file, which may hold an array, consecutive multi-line objects, or JSON Lines."""
    text = infile.text()
    while (first := text.readline(CHUNK)).isspace():
        infile.line += first.endswith("\n")
    if _is_whole_object(infile, first):
        yield from _parse_lines(infile, [first])
        infile.line += 1
        yield from _parse_lines(infile, read_lines(infile, text))
    else:
        try:
            yield from _parse_values(_ValueStream(infile, text, first))
        except Fault as fault:
            if first.lstrip().startswith('{"'):
                fault.detail += ". If the file is JSON Lines, pass format='jsonl' (--format jsonl) to read on"
            raise
