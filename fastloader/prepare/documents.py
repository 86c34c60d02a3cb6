"""Reads documents from the sources. A bad record raises an error, or is skipped and counted."""

import codecs
import collections
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastloader.errors import BadTypeError, BadValueError, check_choice
from fastloader.prepare.chat import ChatTemplate
from fastloader.prepare.columns import KeptColumns, check_keep
from fastloader.prepare.encoding import Encoder
from fastloader.prepare.fields import TextFields, field_names, unread_warning
from fastloader.prepare.fragments import FRAGMENT_CHARACTERS, Fragment, replace_surrogates, split_document
from fastloader.prepare.input_files import InputFile
from fastloader.prepare.inputs import records_of
from fastloader.prepare.readers import FORMATS, JSON_RECORDS, format_of, read_records
from fastloader.prepare.readers.base import (
    MAX_RECORD,
    Fault,
    Records,
    Source,
    Wanted,
    open_source,
    sample_weight,
    too_large,
    unknown_schema,
)
from fastloader.prepare.readers.text import BLOCK, read_blocks, read_separated

_LOST, _MAX_NAMED = "the rest of ", 10  # the kind of a hint about a file that was abandoned; how many are named
_SURROGATES = "documents in which a lone surrogate became U+FFFD"


@dataclass(frozen=True)
class ReadOptions:
    """The options of `prepare` that say how input is read. Make them with `checked`."""

    text_field: tuple[str, ...] = ()
    separator: str | None = None
    strip: bool = True
    on_error: str = "raise"
    format: str | None = None
    encoding: str | None = None
    keep: tuple[str, ...] = ()

    @staticmethod
    def checked(
        *, text_field: Any, separator: Any, on_error: Any, format: Any, encoding: Any, strip: Any = True, keep: Any = ()
    ) -> "ReadOptions":
        if separator is not None and not (isinstance(separator, str) and separator):
            raise BadTypeError(f"separator must be None or a non-empty string, but is {separator!r}.")
        try:
            if encoding is not None:
                b"a".decode(encoding := codecs.lookup(encoding).name, "ignore")
        except (LookupError, TypeError):
            raise BadValueError(f"encoding must be a name such as 'cp1252', but is {encoding!r}.") from None
        return ReadOptions(
            () if text_field is None else field_names("text_field", text_field),
            separator and separator.replace("\r\n", "\n"),
            bool(strip),
            check_choice("on_error", on_error, ("raise", "skip")),
            None if format is None else check_choice("format", format, FORMATS),
            encoding,
            check_keep(keep),
        )


class Document(NamedTuple):
    fragments: Iterable[Fragment]  # may be iterated more than once
    path: str | None
    line: int
    n_skipped: int  # records that were skipped just before this one
    columns: tuple[Any, ...]


class BadRecord(BadValueError):
    """Made from the place, such as "a.jsonl, line", the number, and the problem."""

    def __str__(self) -> str:
        return "{} {}: {}".format(*self.args)

    def shifted(self, lines_before: int) -> "BadRecord":
        return BadRecord(self.args[0], self.args[1] + lines_before, self.args[2])


@dataclass
class Findings:
    """What a reader has to report. `hints` has one message of each kind, and `characters` is from `TextFields`."""

    skipped: Counter[str] = field(default_factory=Counter)
    altered: Counter[str] = field(default_factory=Counter)
    characters: Counter[str] = field(default_factory=Counter)
    hints: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Findings") -> None:
        for name in "skipped", "altered", "characters":
            getattr(self, name).update(getattr(other, name))
        self.hints = other.hints | self.hints

    def warnings(self) -> dict[str, str]:
        """By kind."""
        altered = {what: f"{count:,} {what}." for what, count in self.altered.items()}
        hints = {kind: message for kind, message in self.hints.items() if not kind.startswith(_LOST)}
        if lost := sorted(self.hints[kind] for kind in self.hints.keys() - hints.keys()):
            first_few = "\n  ".join(lost[:_MAX_NAMED]) + "\n  ..." * (len(lost) > _MAX_NAMED)
            hints[f"{_LOST}{len(lost)}"] = f"Files skipped from a fault to their end ({len(lost):,}):\n  {first_few}"
        return hints | altered | ({"unread": unread} if (unread := unread_warning(self.characters)) else {})


class _Repeatable:
    def __init__(self, start: Callable[[], Iterator[Fragment]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Fragment]:
        return self._start()


class DocumentReader:
    """With `twice`, the caller will iterate twice over each document's fragments.

    Attributes:
        bytes_read: the progress through the input files, in bytes on disk (before decompression).
        n_lines: the lines of the last span, if it counted them from its own start.
        abandoned: whether the rest of a file was skipped.
    """

    def __init__(self, options: ReadOptions, encoder: Encoder, *, twice: bool = False) -> None:
        self._options, self._encoder, self._twice = options, encoder, twice
        self._chat = ChatTemplate(encoder.load()) if encoder.chat else None
        self._fields = TextFields(options.text_field, options.keep)
        self._wanted = self._fields.wanted
        if self._chat:
            self._wanted = Wanted(options.text_field[:1] or ("messages",), ("tools", *options.keep), sample_rest=False)
        self.findings, self.kept = Findings(characters=self._fields.characters), KeptColumns(options.keep)
        self.n_lines = self._just_skipped = self._finished_bytes = 0
        self.abandoned = False
        self._source: Source | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._source.bytes_read if self._source else 0)

    def _skip(self, reason: str) -> None:
        self.findings.skipped[reason] += 1
        self._just_skipped += 1

    def _raise_or_skip(self, fault: Fault, where: str, line: int, *, rest_of_file: bool = False) -> None:
        """Raises the fault, or counts it if `on_error="skip"`. With `rest_of_file`, later records are lost too."""
        if self._options.on_error == "raise" and not fault.harmless:
            raise BadRecord(
                where,
                fault.line or line,
                f"{fault.reason}: {fault.detail}, or pass on_error='skip' (--on-error skip) to skip "
                f"{'the rest of the file' if rest_of_file else 'such records'}.",
            ) from None
        self._skip(f"{fault.reason} (rest of file)" if rest_of_file else fault.reason)
        if rest_of_file:
            self.abandoned = True
            self.findings.hints[f"{_LOST}{where}"] = f"{where} {fault.line or line}: {fault.reason}: {fault.detail}."

    def _to_fragments(self, record: Any, line: int) -> list[Fragment]:
        if isinstance(record, Fault):
            raise record
        if self._chat is not None:
            if not isinstance(record, Mapping) or self._wanted.text[0] not in record:
                raise unknown_schema(record if isinstance(record, Mapping) else [], self._wanted.text)
            return self._chat.render(record[self._wanted.text[0]], record.get("tools"))
        if len(text := self._fields.text(record)) > MAX_RECORD:
            raise too_large()
        if weight := sample_weight(line):
            self._fields.measure(record, text, weight)
        if (clean := replace_surrogates(text)) is not text:
            self.findings.altered[_SURROGATES] += 1
        if len(clean) > FRAGMENT_CHARACTERS:
            blocks = (clean[at : at + BLOCK] for at in range(0, len(clean), BLOCK))
            return list(split_document(blocks, self._options.strip, self._encoder.can_cut))
        return [Fragment(clean.strip() if self._options.strip else clean)] if clean and not clean.isspace() else []

    def _document(
        self, fragments: Iterable[Fragment], record: Any, path: str | None, where: str, line: int
    ) -> Document:
        columns = self.kept.values(record, where, line) if self._options.keep else ()
        n_skipped, self._just_skipped = self._just_skipped, 0
        return Document(fragments, path, line, n_skipped, columns)

    def read_record(self, record: Any, path: str | None, where: str, line: int) -> Document | None:
        """None if the record is skipped."""
        if line == 1 and path is None and isinstance(record, str) and JSON_RECORDS.match(record):
            self.findings.hints["format"] = (
                "The first item of inputs looks like JSON, but strings are read as text. To read its fields, pass the "
                "file's path or parsed records. If it is meant as text, pass {'text': item}."
            )
        try:
            if fragments := self._to_fragments(record, line):
                return self._document(fragments, record, path, where, line)
            self._skip("blank")
        except Fault as fault:
            self._raise_or_skip(fault, where, line)
        return None

    def note_no_records(self) -> None:
        self._skip("input with no records")

    def _read_records(self, records: Records, path: str, where: str, is_whole: bool) -> Iterator[Document]:
        line = 0
        for line, record in records:
            if document := self.read_record(record, path, where, line):
                yield document
        if line == 0 and is_whole:
            self.note_no_records()

    def _text_fragments(self, source: Source, altered: set[str]) -> Iterator[Fragment]:
        def blocks() -> Iterator[str]:
            for block in read_blocks(source):
                if (clean := replace_surrogates(block)) is not block and not altered:
                    altered.add(_SURROGATES)
                    self.findings.altered[_SURROGATES] += 1
                yield clean

        return split_document(blocks(), self._options.strip, self._encoder.can_cut)

    def _read_plain_text(self, source: Source, file: InputFile, where: str) -> Iterator[Document]:
        """The file is one document, of any size. A long one is read again whenever its fragments are asked for."""
        if self._chat is not None:
            raise Fault("unknown schema", "chat=True needs records with 'messages', not plain text. Remove chat=True")
        altered: set[str] = set()
        rest = self._text_fragments(source, altered)

        def again() -> Iterator[Fragment]:
            try:
                if file.is_pipe:
                    yield from itertools.chain(first, rest)
                else:
                    with open_source(file, None, self._options.encoding) as self._source:
                        yield from self._text_fragments(self._source, altered)
            except Fault as fault:
                self._raise_or_skip(fault, where, self._source.line if self._source else 1, rest_of_file=True)

        skips = self._options.on_error == "skip"
        if not (first := list(itertools.islice(rest, 1))):
            self._skip("blank")
        elif first[0].last or (file.is_pipe and (skips or self._twice)):
            yield self._document([*first, *rest], "", file.name, where, 1)
        else:
            if skips:  # a document must be skipped as a whole, so check all of it first
                collections.deque(rest, maxlen=0)
            yield self._document(_Repeatable(again), "", file.name, where, 1)

    def read(self, source: InputFile | Iterable[Any]) -> Iterator[Document]:
        """The documents of a whole source. A path among an iterable's records stands for its file."""
        if isinstance(source, InputFile):
            yield from self.read_file(source)
            return
        line = 0
        for path, where, line, record in records_of(source):
            if isinstance(record, os.PathLike):
                yield from self.read_file(InputFile.at(Path(record)))
            elif document := self.read_record(record, path, where, line):
                yield document
        if line == 0:
            self.note_no_records()

    def read_file(self, file: InputFile, span: range | None = None) -> Iterator[Document]:
        """The documents of a file, or of the records that start in a span of its bytes."""
        options, self._source = self._options, None
        unit = "row" if (options.format or format_of(file.name)) in ("parquet", "arrow") else "line"
        where = f"{file.name}, {unit}"
        try:
            with open_source(file, span, options.encoding) as source:
                self._source, records = source, read_records(source, options.format, self._wanted)
                self.findings.hints = source.hints | self.findings.hints
                if records is None and options.separator:
                    records = read_separated(source, options.separator)
                if records is None:
                    yield from self._read_plain_text(source, file, where)
                else:
                    yield from self._read_records(records, file.name, where, span is None)
                self.n_lines = source.line - 1 if source.counts_from_span else 0
        except Fault as fault:
            self._raise_or_skip(fault, where, self._source.line if self._source else 1, rest_of_file=True)
        self._finished_bytes, self._source = self._finished_bytes + (file.size if span is None else len(span)), None
