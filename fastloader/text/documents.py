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

from fastloader.corpus import tokenized
from fastloader.errors import BadTypeError, BadValueError, check_choice
from fastloader.io.file import File
from fastloader.io.paths import file_at
from fastloader.text.columns import KeptColumns, check_keep
from fastloader.text.conversations.reading import ConversationReader
from fastloader.text.encoding import Encoder
from fastloader.text.fields import TextFields, field_names, unread_warning
from fastloader.text.fragments import FRAGMENT_CHARACTERS, SURROGATES, Fragment, replace_surrogates, split_document
from fastloader.text.ids import read_ids
from fastloader.text.inputs import records_of
from fastloader.text.readers import FORMATS, JSON_RECORDS, format_of, read_records
from fastloader.text.readers.base import (
    MAX_RECORD,
    Fault,
    Records,
    Source,
    open_source,
    sample_weight,
    too_large,
)
from fastloader.text.readers.text import BLOCK, read_blocks, read_separated

_LOST, _MAX_NAMED = "the rest of ", 10  # the kind of a hint about a file that was abandoned; how many are named
_HAS_IDS = (
    "Records have both text and input_ids, and their text was read. To store the ids and their masks instead, pass "
    "text_field='input_ids' (--text-field input_ids)."
)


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
    """What one record gives. For a preference pair, that is two documents of one fragment each."""

    fragments: Iterable[Fragment]  # may be iterated more than once
    path: str | None
    line: int
    n_skipped: int  # records that were skipped just before this one
    columns: tuple[Any, ...]
    prompt: str | None = None  # of a pair


class BadRecord(BadValueError):
    """Made from the place, such as "a.jsonl, line", the number, and the problem."""

    def __str__(self) -> str:
        return "{} {}: {}".format(*self.args)

    def shifted(self, lines_before: int) -> "BadRecord":
        return BadRecord(self.args[0], self.args[1] + lines_before, self.args[2])


def mixed_records(path: str | None, line: int, is_tokenized: bool) -> BadRecord:
    """Never skipped, since which of the two kinds is the wrong one cannot be told."""
    own, earlier = ("input_ids", "text") if is_tokenized else ("text", "input_ids")
    problem = f"this record holds {own}, but earlier ones hold {earlier}. Prepare the two kinds separately."
    return BadRecord(f"{path}, line" if path else "inputs, record", line, problem)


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

    With `ids`, records that are already tokenized are read too.

    Attributes:
        bytes_read: the progress through the input files, in bytes on disk (before decompression).
        n_lines: the lines of the last span, if it counted them from its own start.
        abandoned: whether the rest of a file was skipped.
    """

    def __init__(self, options: ReadOptions, encoder: Encoder, *, twice: bool = False, ids: bool = True) -> None:
        self._options, self._encoder, self._twice, self._reads_ids = options, encoder, twice, ids
        named, keep = options.text_field, options.keep
        self._fields = TextFields(() if encoder.tuning else named, keep)
        self.findings, self.kept = Findings(characters=self._fields.characters), KeptColumns(keep)
        self._wanted, self._conversations = self._fields.wanted, None
        if encoder.tuning:
            self._conversations = ConversationReader(encoder.tuning, encoder.load(), named, keep, options.strip)
            self._wanted = self._conversations.wanted
        elif ids and named == (tokenized.IDS,):
            self._wanted = self._wanted._replace(others=(*tokenized.FIELDS, tokenized.PACKED, *keep))
        elif ids and not named:
            self._wanted = self._wanted._replace(instead=(*tokenized.FIELDS, tokenized.PACKED))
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
        if self._reads_ids and self._fields.is_tokenized(record):
            if record.get(tokenized.PACKED) is not None:
                self.findings.hints[tokenized.PACKED] = tokenized.PACKED_WARNING
            return read_ids(record, self._encoder)
        if len(text := self._fields.text(record)) > MAX_RECORD:
            raise too_large()
        if weight := sample_weight(line):
            self._fields.measure(record, text, weight)
            if self._wanted.instead and isinstance(record, Mapping) and tokenized.IDS in record:
                self.findings.hints["ids"] = _HAS_IDS
        if (clean := replace_surrogates(text)) is not text:
            self.findings.altered[SURROGATES] += 1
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

    def _read_conversation(
        self, reader: ConversationReader, record: Any, path: str | None, where: str, line: int
    ) -> Document | None:
        fragments, prompt, unread, altered = reader.read(record)
        if not fragments:
            return None
        document = self._document(fragments, record, path, where, line)
        if weight := sample_weight(line):
            self._fields.measure(unread, "".join(fragment.text for fragment in fragments), weight)
        if altered or reader.hints:
            self.findings.add(Findings(altered=altered, hints=reader.hints))
        return document if prompt is None else document._replace(prompt=prompt)

    def read_record(self, record: Any, path: str | None, where: str, line: int) -> Document | None:
        """None if the record is skipped."""
        if line == 1 and path is None and isinstance(record, str) and JSON_RECORDS.match(record):
            self.findings.hints["format"] = (
                "The first item of inputs looks like JSON, but strings are read as text. To read its fields, pass the "
                "file's path or parsed records. If it is meant as text, pass {'text': item}."
            )
        try:
            if self._conversations and not isinstance(record, Fault):
                if document := self._read_conversation(self._conversations, record, path, where, line):
                    return document
            elif fragments := self._to_fragments(record, line):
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
                    altered.add(SURROGATES)
                    self.findings.altered[SURROGATES] += 1
                yield clean

        return split_document(blocks(), self._options.strip, self._encoder.can_cut)

    def _read_plain_text(self, source: Source, file: File, where: str) -> Iterator[Document]:
        """The file is one document, of any size. A long one is read again whenever its fragments are asked for."""
        if tuning := self._encoder.tuning:
            option = "chat=True" if tuning.chat else "mask_prompt=True"
            raise Fault("unknown schema", f"{option} needs records such as 'messages', not plain text. Remove {option}")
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

    def read(self, source: File | Iterable[Any]) -> Iterator[Document]:
        """The documents of a whole source. A path among an iterable's records stands for its file."""
        if isinstance(source, File):
            yield from self.read_file(source)
            return
        line = 0
        for path, where, line, record in records_of(source):
            if isinstance(record, os.PathLike):
                yield from self.read_file(file_at(Path(record)))
            elif document := self.read_record(record, path, where, line):
                yield document
        if line == 0:
            self.note_no_records()

    def read_file(self, file: File, span: range | None = None) -> Iterator[Document]:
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
