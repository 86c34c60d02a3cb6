"""`DocumentReader`: turns inputs into documents to tokenize. A bad record is an error, or is skipped and counted."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastloader.corpus import tokenized
from fastloader.corpus.spelling import Names, false_flags, flags_among, unobeyed
from fastloader.errors import BadValueError
from fastloader.io.file import File
from fastloader.io.paths import file_at
from fastloader.text.columns import KeptColumns
from fastloader.text.conversations.flags import check_record
from fastloader.text.conversations.reading import ConversationReader
from fastloader.text.encoding import Encoder
from fastloader.text.fields import RECORD, TextFields
from fastloader.text.findings import Findings
from fastloader.text.fragments import FRAGMENT_CHARACTERS, SURROGATES, Fragment, replace_surrogates, split_document
from fastloader.text.ids import CHOSEN_IDS, PAIR_FIELDS, read_ids, read_pair
from fastloader.text.inputs import Input, records_of
from fastloader.text.read_options import ReadOptions
from fastloader.text.readers import JSON_RECORDS, format_of, read_records
from fastloader.text.readers.base import (
    MAX_RECORD,
    PAIRS_REMEDY,
    Fault,
    OpenInput,
    Records,
    Wanted,
    has_sides,
    open_input,
    sample_weight,
    too_large,
)
from fastloader.text.readers.text import CHUNK, read_chunks, read_separated

_HAS_IDS = (
    "Records have both text and input_ids, and their text was read. To store the ids and their masks instead, pass "
    "text_field='input_ids' (--text-field input_ids)."
)
_NEEDS_TEXT_OPTION = (
    "preferences=True needs chat=True (--chat) or mask_prompt=True (--mask-prompt), unless the records have "
    "chosen_input_ids and rejected_input_ids."
)


class Document(NamedTuple):
    """The text or ids of one record, and its origin. For a preference pair, it has a fragment for each side."""

    fragments: Iterable[Fragment]  # may be iterated more than once
    path: str | None
    line: int
    n_skipped: int  # records that were skipped just before this one
    columns: tuple[Any, ...]
    prompt: str | None = None  # of a pair


class BadRecord(BadValueError):
    """Its three arguments are a location such as "a.jsonl, line", the line's number, and the problem."""

    def __str__(self) -> str:
        return "{} {}: {}".format(*self.args)

    def shifted(self, lines_before: int) -> "BadRecord":
        return BadRecord(self.args[0], self.args[1] + lines_before, self.args[2])


def mixed_records(path: str | None, line: int, is_tokenized: bool) -> BadRecord:
    """Returns the error for text among ids, or the reverse. It is never skipped, since either kind may be wrong."""
    own, earlier = ("input_ids", "text") if is_tokenized else ("text", "input_ids")
    problem = f"this record holds {own}, but earlier ones hold {earlier}. Prepare the two kinds separately."
    return BadRecord(f"{path}, line" if path else "inputs, record", line, problem)


@functools.lru_cache(maxsize=1024)
def _is_pair_of_ids(keys: tuple[str, ...], despite_text: bool) -> bool:
    has_text = any(key in Names(("chosen", "chosen_messages")) for key in keys)
    return any(key in Names(CHOSEN_IDS) for key in keys) and (despite_text or not has_text)


class _Repeatable:
    def __init__(self, start: Callable[[], Iterator[Fragment]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Fragment]:
        return self._start()


class DocumentReader:
    """Reads inputs one after another, and collects `findings` and the `kept` columns' types.

    Args:
        twice: the caller will iterate twice over each document's fragments.
        ids: also read records that are already tokenized.

    Attributes:
        bytes_read: the progress through the input files, in bytes on disk (before decompression).
        n_lines: the number of lines in the last span of bytes, if its lines were numbered from the span's start.
        abandoned: whether the rest of a file was skipped.
    """

    def __init__(self, options: ReadOptions, encoder: Encoder, *, twice: bool = False, ids: bool = True) -> None:
        self._options, self._encoder, self._twice, self._reads_ids = options, encoder, twice, ids
        self._twice |= encoder.cutter is not None
        named, keep = options.text_field, options.keep
        self._fields = TextFields(() if encoder.tuning else named, keep)
        self.findings, self.kept = Findings(characters=self._fields.characters), KeptColumns(keep)
        self._wanted, self._conversations = self._fields.wanted, None
        id_fields = (*tokenized.FIELDS, *tokenized.PACKING)
        if encoder.tuning and encoder.tuning.reads_text:
            self._conversations = ConversationReader(encoder.tuning, encoder.load(), named, keep, options.strip)
            self._wanted = self._conversations.wanted
        elif encoder.tuning:
            self._wanted = Wanted((*CHOSEN_IDS, "chosen"), keep, False, may_be_flag=tokenized.may_be_mask)
        elif ids and named == (tokenized.IDS,):
            self._wanted = self._wanted._replace(others=(*id_fields, *keep), may_be_flag=tokenized.may_be_mask)
        elif ids and not named:
            self._wanted = self._wanted._replace(instead=id_fields, may_be_flag=tokenized.may_be_mask)
        self._reads_pairs = bool(encoder.tuning and encoder.tuning.preferences)
        if self._reads_pairs:
            text, others = self._wanted[:2]
            self._wanted = self._wanted._replace(text=(*text, *CHOSEN_IDS), others=(*others, *PAIR_FIELDS))
        self.n_lines = self._just_skipped = self._finished_bytes = 0
        self.abandoned = False
        self._opened: OpenInput | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._opened.bytes_read if self._opened else 0)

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
            self.findings.add_lost_file(where, f"{where} {fault.line or line}: {fault.reason}: {fault.detail}.")

    def _to_fragments(self, record: Any, line: int) -> list[Fragment]:
        if len(text := self._fields.text(record)) > MAX_RECORD:
            raise too_large()
        if weight := sample_weight(line):
            self._fields.measure(record, text, len(text), weight)
            if self._wanted.instead and isinstance(record, Mapping) and tokenized.IDS in record:
                self.findings.hints["ids"] = _HAS_IDS
        if (clean := replace_surrogates(text)) is not text:
            self.findings.altered[SURROGATES] += 1
        if len(clean) > FRAGMENT_CHARACTERS:
            chunks = (clean[at : at + CHUNK] for at in range(0, len(clean), CHUNK))
            return list(split_document(chunks, self._options.strip, self._encoder.can_cut))
        return [Fragment(clean.strip() if self._options.strip else clean)] if clean and not clean.isspace() else []

    def _document(
        self, fragments: Iterable[Fragment], record: Any, path: str | None, where: str, line: int
    ) -> Document:
        columns = self.kept.values(record, where, line) if self._options.keep else ()
        n_skipped, self._just_skipped = self._just_skipped, 0
        return Document(fragments, path, line, n_skipped, columns)

    def _read_conversation(
        self, reader: ConversationReader, record: Any, path: str | None, where: str, line: int
    ) -> list[Document]:
        fragments, prompt, unread, altered, _ = rendered = reader.read(record)
        if not fragments:
            return []
        document = self._document(fragments, record, path, where, line)
        if weight := sample_weight(line):
            self._fields.measure(unread, "".join(fragment.text for fragment in fragments), rendered.n_read(), weight)
        if altered or reader.hints:
            self.findings.add(Findings(altered=altered, hints=reader.hints))
        return [document if prompt is None else document._replace(prompt=prompt)]

    def _count_false_flags(self, record: Mapping[str, Any]) -> None:
        data = Names((*self._options.keep, *self._options.text_field))
        self.findings.altered.update(unobeyed(key) for key in false_flags(record) if key not in data)

    def _documents(self, record: Any, path: str | None, where: str, line: int) -> list[Document]:
        if isinstance(record, Fault):
            raise record
        if self._reads_pairs and _is_pair_of_ids(
            tuple(record) if isinstance(record, RECORD) else (), not self._conversations
        ):
            if self._conversations:
                check_record(record, self._options.keep, self.findings.altered, is_pair=True)
            else:
                self._count_false_flags(record)
            sides, prompt = read_pair(record, self._encoder, self._options.keep, self.findings.altered)
            return [self._document(sides, record, path, where, line)._replace(prompt=prompt)] if sides else []
        if self._conversations:
            return self._read_conversation(self._conversations, record, path, where, line)
        if self._reads_pairs:
            raise BadRecord(where, line, _NEEDS_TEXT_OPTION)
        if isinstance(record, RECORD) and len(record) > 1 and flags_among(tuple(record)):
            self._count_false_flags(record)
        fields = self._fields.spell(record)
        if self._reads_ids and self._fields.is_tokenized(fields):
            unpacked = read_ids(fields, self._encoder, self._options.keep, self.findings.altered)
            return [self._document([fragment], record, path, where, line) for fragment in unpacked]
        if not (fragments := self._to_fragments(fields, line)):
            return []
        if self._just_skipped or self._options.keep:
            return [self._document(fragments, record, path, where, line)]
        return [Document(fragments, path, line, 0, ())]  # one call fewer, which shows on short records

    def read_record(self, record: Any, path: str | None, where: str, line: int) -> list[Document]:
        """Returns the record's documents: usually one, none if it is skipped, and several if it is packed."""
        if line == 1 and path is None and isinstance(record, str) and JSON_RECORDS.match(record):
            self.findings.hints["format"] = (
                "The first item of inputs looks like JSON, but strings are read as text. To read its fields, pass the "
                "file's path or parsed records. If it is meant as text, pass {'text': item}."
            )
        try:
            if documents := self._documents(record, path, where, line):
                return documents
            self._skip("blank")
        except Fault as fault:
            if not self._reads_pairs and isinstance(record, Mapping) and has_sides(record):
                fault.detail += f". {PAIRS_REMEDY}" * ("preferences=True" not in fault.detail)
            self._raise_or_skip(fault, where, line)
        return []

    def note_no_records(self) -> None:
        self._skip("input with no records")

    def _read_records(self, records: Records, path: str, where: str, is_whole: bool) -> Iterator[Document]:
        line = 0
        for line, record in records:
            yield from self.read_record(record, path, where, line)
        if line == 0 and is_whole:
            self.note_no_records()

    def _text_fragments(self, opened: OpenInput, altered: set[str]) -> Iterator[Fragment]:
        def chunks() -> Iterator[str]:
            for chunk in read_chunks(opened):
                if (clean := replace_surrogates(chunk)) is not chunk and not altered:
                    altered.add(SURROGATES)
                    self.findings.altered[SURROGATES] += 1
                yield clean

        return split_document(chunks(), self._options.strip, self._encoder.can_cut)

    def _read_plain_text(self, opened: OpenInput, file: File, where: str) -> Iterator[Document]:
        """Yields the file as one document. A long file is not held, but read again for each pass over its fragments."""
        if tuning := self._encoder.tuning:
            remedy = (
                "Pass separator= (--separator) to read prompts from it" if tuning.prompts else f"Remove {tuning.named}"
            )
            raise Fault("unknown schema", f"{tuning.named} needs records such as 'messages', not plain text. {remedy}")
        altered: set[str] = set()
        rest = self._text_fragments(opened, altered)

        def again() -> Iterator[Fragment]:
            try:
                if file.is_pipe:
                    yield from itertools.chain(first, rest)
                else:
                    with open_input(file, None, self._options.encoding) as self._opened:
                        yield from self._text_fragments(self._opened, altered)
            except Fault as fault:
                self._raise_or_skip(fault, where, self._opened.line if self._opened else 1, rest_of_file=True)

        skips = self._options.on_error == "skip"
        if not (first := list(itertools.islice(rest, 1))):
            self._skip("blank")
        elif first[0].last or (file.is_pipe and (skips or self._twice)):
            yield self._document([*first, *rest], "", file.name, where, 1)
        else:
            if skips:  # a document must be skipped as a whole, so check all of it first
                collections.deque(rest, maxlen=0)
            yield self._document(_Repeatable(again), "", file.name, where, 1)

    def read(self, item: Input) -> Iterator[Document]:
        """Yields the documents of a whole input. A path among an iterable's records stands for its file."""
        if isinstance(item, File):
            yield from self.read_file(item)
            return
        line = 0
        for path, where, line, record in records_of(item):
            if isinstance(record, os.PathLike):
                yield from self.read_file(file_at(Path(record)))
            else:
                yield from self.read_record(record, path, where, line)
        if line == 0:
            self.note_no_records()

    def read_file(self, file: File, span: range | None = None, *, alone: bool = False) -> Iterator[Document]:
        """Yields the documents of a file, or of the records that start in a span of its bytes.

        With `alone`, nobody counts the lines before the span. So if lines are numbered from it, the path says so.
        """
        options, self._opened, path = self._options, None, file.name
        unit = "row" if (options.format or format_of(file.name)) in ("parquet", "arrow", "array_record") else "line"
        where = f"{path}, {unit}"
        try:
            with open_input(file, span, options.encoding) as opened:
                self._opened, records = opened, read_records(opened, options.format, self._wanted)
                if alone and span and span.start and opened.counts_from_span:
                    where = f"{(path := f'{path}#byte={span.start}')}, {unit}"
                self.findings.hints = opened.hints | self.findings.hints
                if records is None and options.separator:
                    records = read_separated(opened, options.separator)
                if records is None:
                    yield from self._read_plain_text(opened, file, where)
                else:
                    yield from self._read_records(records, path, where, span is None)
                self.n_lines = opened.line - 1 if opened.counts_from_span else 0
        except Fault as fault:
            self._raise_or_skip(fault, where, self._opened.line if self._opened else 1, rest_of_file=True)
        if alone and self._opened:
            self.findings.sampled[file.name] += self._opened.covered_bytes
        self._finished_bytes, self._opened = self._finished_bytes + (file.size if span is None else len(span)), None
