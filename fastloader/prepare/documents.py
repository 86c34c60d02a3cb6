"""From sources to the text of documents, counting or refusing all that is not one."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastloader.errors import BadTypeError, BadValueError, check_choice
from fastloader.prepare import readers
from fastloader.prepare.chat import ChatTemplate
from fastloader.prepare.fragments import FRAGMENT, Fragment, clean, fragments
from fastloader.prepare.readers import text as plain
from fastloader.prepare.readers.base import MAX_RECORD, Fault, Records, Source, opened, too_large
from fastloader.prepare.readers.tables import unknown_schema

_WHOLE = ("text", "content")
_PARTS = ("prompt", "question", "instruction", "input", "answer", "response", "output")


def _string(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        raise Fault("text is not a string", f"{name} is the {type(value).__name__} {value!r:.40}. Make it a string")
    return value or ""


class DocumentReader:
    """`skipped` counts by reason. `bytes_read` is how far it has come through files, as they are stored."""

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
                raise BadTypeError(f"{name} must be None or a string that is not empty, but is {value!r}.")
        self._wanted = (text_field,) if text_field else ("messages",) if chat else _WHOLE + _PARTS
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

    def _refuse(self, fault: Fault, where: str, line: int, *, rest: bool = False) -> None:
        if self._raises:
            raise BadValueError(
                f"{where} {fault.line or line}: {fault.reason}: {fault.detail}, or pass on_error='skip' "
                f"(--on-error skip) to leave out {'the rest of the file' if rest else 'such records'}."
            ) from None
        self._skip(f"{fault.reason} (rest of file)" if rest else fault.reason)

    def _text(self, record: Any) -> str:
        if not isinstance(record, Mapping):
            return _string(record, "the record")
        if len(self._wanted) == 1:
            return _string(self._field(record), repr(self._wanted[0]))
        for name in _WHOLE:
            if (text := _string(record.get(name), repr(name))) and not text.isspace():
                return text
        if not any(name in record for name in self._wanted):
            raise unknown_schema(record, self._wanted)
        return "\n\n".join(filter(None, (_string(record.get(name), repr(name)).strip() for name in _PARTS)))

    def _field(self, record: Any) -> Any:
        if not isinstance(record, Mapping) or self._wanted[0] not in record:
            raise unknown_schema(record if isinstance(record, Mapping) else [], self._wanted)
        return record[self._wanted[0]]

    def _document(self, record: Any) -> list[Fragment]:
        if isinstance(record, Fault):
            raise record
        if self._chat is not None:
            return self._chat.render(self._field(record), record.get("tools"))
        if len(text := self._text(record)) <= FRAGMENT:
            return [Fragment(clean(text.strip() if self._strip else text))] if text and not text.isspace() else []
        if len(text) > MAX_RECORD:
            raise too_large()
        return list(fragments((text[at : at + plain.BLOCK] for at in range(0, len(text), plain.BLOCK)), self._strip))

    def _records(self, records: Records, where: str) -> Iterator[Fragment]:
        line = 0
        for line, record in records:
            if isinstance(record, os.PathLike):
                yield from self._file(Path(record))
                continue
            try:
                document = self._document(record)
            except Fault as fault:
                self._refuse(fault, where, line)
                continue
            if not document:
                self._skip("blank")
            yield from document
        if line == 0:
            self._skip("input with no records")

    def _whole_text(self, source: Source, path: Path) -> Iterator[Fragment]:
        if self._chat is not None:
            raise Fault("unknown schema", "chat=True needs records with 'messages', not plain text. Leave it out")
        fragment = None
        for fragment in fragments(plain.blocks(source), self._strip):
            if not (self._raises or fragment.last or fragment.context):
                with opened(path) as again:  # a document is skipped whole, so check it before giving any out
                    collections.deque(fragments(plain.blocks(again), self._strip), maxlen=0)
            yield fragment
        if fragment is None:
            self._skip("blank")

    def _file(self, path: Path) -> Iterator[Fragment]:
        where = f"{path}, {'row' if readers.kind_of(path) in ('parquet', 'arrow') else 'line'}"
        try:
            with opened(path) as source:
                self._source, records = source, readers.records(source, path, self._wanted)
                if records is None and self._separator:
                    records = plain.separated(source, self._separator)
                yield from self._whole_text(source, path) if records is None else self._records(records, where)
        except Fault as fault:
            self._refuse(fault, where, self._source.line if self._source else 1, rest=True)
        self._finished_bytes += path.stat().st_size

    def read(self, source: Path | Iterable[Any]) -> Iterator[Fragment]:
        if isinstance(source, Path):
            return self._file(source)
        return self._records(enumerate(source, 1), f"{getattr(source, 'address', 'inputs')}, record")
