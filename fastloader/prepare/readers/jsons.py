"""JSON Lines, and JSON arrays of any size."""

import io
import json
import re
from collections.abc import Iterable
from typing import Any

import orjson

from fastloader.prepare.readers.base import MAX_DEPTH, MAX_RECORD, Fault, Records, Source, too_large
from fastloader.prepare.readers.text import BLOCK, lines

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")  # files that were joined with `cat` keep their byte-order marks


def _too_deep() -> Fault:
    return Fault("nested too deeply", f"a record may nest {MAX_DEPTH} levels at most")


def _checked(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if type(item) in (dict, list)]):
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return _too_deep()


def _broken(error: ValueError) -> str:
    return f"{getattr(error, 'msg', error)}. Mend it"


def _parse_line(source: Source, line: str) -> Any:
    try:
        return _checked(orjson.loads(line))
    except ValueError:  # it is the quicker, but refuses NaN and lone surrogates too
        if fault := source.invalid(line, source.line):
            return fault
    try:
        return _checked(_DECODER.decode(line.lstrip("\ufeff")))
    except RecursionError:
        return _too_deep()
    except ValueError as error:
        return Fault("broken JSON", _broken(error))


def _from_lines(source: Source, given: Iterable[str | None]) -> Records:
    for line in given:
        if line is None:
            yield source.line, too_large()
        elif line.lstrip("\ufeff").strip():
            yield source.line, _parse_line(source, line)


class _Values:
    """Parses one value after another, holding little more than the longest."""

    def __init__(self, source: Source, text: io.TextIOWrapper, held: str) -> None:
        self._source, self._text, self._held, self._at = source, text, held, 0

    def _more(self) -> bool:
        if len(self._held) - self._at > MAX_RECORD:
            raise too_large()
        block = self._text.read(max(BLOCK, min(len(self._held) - self._at, MAX_RECORD // 4)))
        self._held, self._at = self._held[self._at :] + block, 0
        return bool(block)

    def _move(self, to: int) -> None:
        self._source.line += self._held.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._more():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self._source.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
            except RecursionError:
                raise _too_deep() from None
            except ValueError as error:
                where, before = getattr(error, "pos", self._at), self._at
                cut_short = where > len(self._held) - 16 or "Unterminated" in str(error)
                if cut_short and self._more():
                    continue
                line += self._held.count("\n", self._at, self._at + where - before)
                raise Fault("broken JSON", _broken(error), line) from None
            if end == len(self._held):  # a number may go on
                size = end - self._at
                if self._more():
                    continue
                end = size
            record = self._source.invalid(self._held[self._at : end], line) or _checked(value)
            self._move(end)
            return line, record


def _from_values(values: _Values) -> Records:
    while values.peek():
        if not values.take("["):
            yield values.value()
        elif not values.take("]"):
            yield values.value()
            while values.take(","):
                yield values.value()
            if not values.take("]"):
                raise Fault("broken JSON", "expecting ',' or ']'. Mend it")


def json_lines(source: Source) -> Records:
    text = source.text()
    if not source.is_utf8:
        yield from _from_lines(source, lines(source, text))
        return
    for line in lines(source, source.bytes):  # parsing bytes spares decoding each line twice
        try:
            record = too_large() if line is None else _checked(orjson.loads(line))
        except ValueError:  # the careful way; a lone carriage return ends a line too
            parts = (line or b"").splitlines(keepends=True)
            yield from _from_lines(source, [part.decode(errors="surrogateescape") for part in parts])
        else:
            yield source.line, record


def json_file(source: Source) -> Records:
    """An array, or objects over many lines, or JSON Lines: `.json` is used for all three."""
    text = source.text()
    while (first := text.readline(BLOCK)).isspace():
        source.line += first.endswith("\n")
    if first.lstrip().startswith("{") and first.endswith("\n") and not isinstance(_parse_line(source, first), Fault):
        yield from _from_lines(source, [first])
        source.line += 1
        yield from _from_lines(source, lines(source, text))
    else:
        yield from _from_values(_Values(source, text, first))
