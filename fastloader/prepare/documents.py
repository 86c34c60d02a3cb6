"""Extracts the text of each document from the sources. A bad record raises an error, or is skipped and counted."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastloader.errors import BadTypeError, BadValueError, check_choice
from fastloader.prepare.chat import ChatTemplate
from fastloader.prepare.fragments import FRAGMENT_CHARACTERS, Fragment, replace_surrogates, split_document
from fastloader.prepare.readers import format_of, read_records
from fastloader.prepare.readers.base import MAX_RECORD, Fault, Records, Source, open_source, too_large
from fastloader.prepare.readers.tables import unknown_schema
from fastloader.prepare.readers.text import BLOCK, read_blocks, read_separated

_TEXT_FIELDS = ("text", "content")  # the first of these that is not blank is the document
# Otherwise, the document is these fields joined by blank lines.
_JOINED_FIELDS = ("prompt", "question", "instruction", "input", "answer", "response", "output")


def _string(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise Fault("text is not a string", f"{name} is the {type(value).__name__} {value!r:.40}. Make it a string")
    return value or ""


class DocumentReader:
    """Reads sources as fragments of documents.

    `skipped` counts skipped records by reason. `bytes_read` is the progress through the input files, in bytes on disk
    (before decompression).
    """

    def __init__(
        self,
        *,
        text_field: str | None = None,
        separator: str | None = None,
        strip: bool = True,
        on_error: str = "raise",
        chat: ChatTemplate | None = None,
    ) -> None:
        for name, value in ("text_field", text_field), ("separator", separator):
            if value is not None and not (isinstance(value, str) and value):
                raise BadTypeError(f"{name} must be None or a non-empty string, but is {value!r}.")
        self._text_fields = (text_field,) if text_field else ("messages",) if chat else _TEXT_FIELDS + _JOINED_FIELDS
        self._separator = separator and separator.replace("\r\n", "\n")
        self._strip, self._chat = strip, chat
        self._raises = check_choice("on_error", on_error, ("raise", "skip")) == "raise"
        self.skipped: collections.Counter[str] = collections.Counter()
        self.n_skipped = self._finished_bytes = 0
        self._source: Source | None = None

    @property
    def bytes_read(self) -> int:
        raw = self._source and self._source.raw
        return self._finished_bytes + (raw.tell() if raw and not raw.closed and raw.seekable() else 0)

    def _skip(self, reason: str) -> None:
        self.skipped[reason] += 1
        self.n_skipped += 1

    def _raise_or_skip(self, fault: Fault, where: str, line: int, *, rest_of_file: bool = False) -> None:
        """Raises the fault, or counts it if `on_error="skip"`. With `rest_of_file`, later records are lost too."""
        if self._raises:
            raise BadValueError(
                f"{where} {fault.line or line}: {fault.reason}: {fault.detail}, or pass on_error='skip' "
                f"(--on-error skip) to skip {'the rest of the file' if rest_of_file else 'such records'}."
            ) from None
        self._skip(f"{fault.reason} (rest of file)" if rest_of_file else fault.reason)

    def _text(self, record: Any) -> str:
        if not isinstance(record, Mapping):
            return _string(record, "the record")
        if len(self._text_fields) == 1:
            return _string(self._field(record), repr(self._text_fields[0]))
        for name in _TEXT_FIELDS:
            if (text := _string(record.get(name), repr(name))) and not text.isspace():
                return text
        if not any(name in record for name in self._text_fields):
            raise unknown_schema(record, self._text_fields)
        return "\n\n".join(filter(None, (_string(record.get(name), repr(name)).strip() for name in _JOINED_FIELDS)))

    def _field(self, record: Any) -> Any:
        if not isinstance(record, Mapping) or self._text_fields[0] not in record:
            raise unknown_schema(record if isinstance(record, Mapping) else [], self._text_fields)
        return record[self._text_fields[0]]

    def _to_fragments(self, record: Any) -> list[Fragment]:
        if isinstance(record, Fault):
            raise record
        if self._chat is not None:
            return self._chat.render(self._field(record), record.get("tools"))
        if len(text := self._text(record)) <= FRAGMENT_CHARACTERS:
            if not text or text.isspace():
                return []
            return [Fragment(replace_surrogates(text.strip() if self._strip else text))]
        if len(text) > MAX_RECORD:
            raise too_large()
        return list(split_document((text[at : at + BLOCK] for at in range(0, len(text), BLOCK)), self._strip))

    def _read_records(self, records: Records, where: str) -> Iterator[Fragment]:
        line = 0
        for line, record in records:
            if isinstance(record, os.PathLike):
                yield from self._read_file(Path(record))
                continue
            try:
                document = self._to_fragments(record)
            except Fault as fault:
                self._raise_or_skip(fault, where, line)
                continue
            if not document:
                self._skip("blank")
            yield from document
        if line == 0:
            self._skip("input with no records")

    def _read_plain_text(self, source: Source, path: Path) -> Iterator[Fragment]:
        if self._chat is not None:
            raise Fault("unknown schema", "chat=True needs records with 'messages', not plain text. Remove chat=True")
        fragment = None
        for fragment in split_document(read_blocks(source), self._strip):
            if not (self._raises or fragment.last or fragment.context):
                # A document must be skipped as a whole, so check the entire file before yielding any of it.
                with open_source(path) as again:
                    collections.deque(split_document(read_blocks(again), self._strip), maxlen=0)
            yield fragment
        if fragment is None:
            self._skip("blank")

    def _read_file(self, path: Path) -> Iterator[Fragment]:
        where = f"{path}, {'row' if format_of(path) in ('parquet', 'arrow') else 'line'}"
        try:
            with open_source(path) as source:
                self._source, records = source, read_records(source, path, self._text_fields)
                if records is None and self._separator:
                    records = read_separated(source, self._separator)
                if records is None:
                    yield from self._read_plain_text(source, path)
                else:
                    yield from self._read_records(records, where)
        except Fault as fault:
            self._raise_or_skip(fault, where, self._source.line if self._source else 1, rest_of_file=True)
        self._finished_bytes += path.stat().st_size

    def read(self, source: Path | Iterable[Any]) -> Iterator[Fragment]:
        if isinstance(source, Path):
            return self._read_file(source)
        return self._read_records(enumerate(source, 1), f"{getattr(source, 'address', 'inputs')}, record")
