"""Divides the inputs into tasks. They depend on the inputs alone, so any number of workers writes the same bytes.

Files are divided by their names and sizes, without being read. Records that only the caller can reach, those of a
Python iterable, are read here and sent to the workers as documents.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastloader.errors import BadValueError
from fastloader.io.file import File
from fastloader.io.paths import file_at
from fastloader.prepare.outcomes import Outcome
from fastloader.text.documents import Document, DocumentReader
from fastloader.text.encoding import Encoder
from fastloader.text.inputs import Inputs, records_of
from fastloader.text.read_options import ReadOptions
from fastloader.text.readers import may_be_cut

MIN_TASK_BYTES, MAX_TASK_BYTES = 1 << 21, 1 << 30
_MAX_SENT_CHARACTERS = 1 << 24
_FILE_COST, _DOCUMENT_COST = 1 << 12, 128  # in bytes of text


def task_bytes(total: int | None) -> int:
    """The number of tasks and their size both grow with the input: 500 MB gives 60 of 8 MB, and 10 TB 10,000 of 1 GB.

    It is a power of two, so that a small change to the inputs rarely makes finished tasks useless.
    """
    if total is None:
        return 8 * MIN_TASK_BYTES
    return min(max(1 << round(math.log2(1 + total * MIN_TASK_BYTES // 16) / 2), MIN_TASK_BYTES), MAX_TASK_BYTES)


@dataclass
class FileTask:
    """Whole files, or a span of one file's bytes. With `alone`, the span before it may not be read."""

    files: list[File]
    span: range | None = None
    alone: bool = False

    @property
    def n_bytes(self) -> int:
        return sum(file.size for file in self.files) if self.span is None else len(self.span)

    @property
    def key(self) -> Any:
        return [(file.name, file.size, file.version) for file in self.files], self.span, self.alone


@dataclass
class RecordTask:
    """Documents that the calling process has read from an iterable. `read` has the findings of that reading."""

    documents: list[Document] = field(default_factory=list)
    read: Outcome = field(default_factory=Outcome)
    n_characters: int = 0
    n_bytes = 0

    @property
    def key(self) -> Any:
        digest = hashlib.sha256(repr(self.read).encode())
        for document in self.documents:
            shape = [(len(fragment.text), *fragment[1:]) for fragment in document.fragments]
            digest.update(repr((shape, document[1:])).encode())
            for fragment in document.fragments:
                digest.update(fragment.text.encode())
        return digest.hexdigest()


Task = FileTask | RecordTask


class Planner:
    """Yields the tasks in order. It takes no record from an iterable beyond the first `limit` documents.

    Only the workers can count the documents in files. So before records that follow files, it yields None, which asks
    the caller to finish all earlier tasks. `counted()` must then return their number of documents.
    """

    def __init__(
        self, inputs: Inputs, options: ReadOptions, encoder: Encoder, limit: int | None, counted: Callable[[], int]
    ) -> None:
        self._inputs, self._options, self._encoder = inputs, options, encoder
        self._limit, self._counted, self._size = limit, counted, task_bytes(inputs.total_bytes)
        self._small: list[File] = []
        self._small_bytes = self._n_sent = self._n_documents = 0
        self._has_uncounted = False

    def __iter__(self) -> Iterator[Task | None]:
        for item in self._inputs.items:
            yield from self._add_file(item) if isinstance(item, File) else self._add_records(item)
            if self._n_documents == self._limit:
                break
        yield from self._flush()

    def _flush(self) -> Iterator[Task]:
        files, self._small, self._small_bytes = self._small, [], 0
        if files:
            yield FileTask(files)

    def _add_file(self, file: File) -> Iterator[Task]:
        self._has_uncounted = self._limit is not None
        if file.size < self._size and not file.is_pipe:
            self._small.append(file)
            self._small_bytes += file.size + min(_FILE_COST, self._size // 8)
            if self._small_bytes >= self._size:
                yield from self._flush()
            return
        yield from self._flush()
        if (n := round(file.size / self._size)) > 1 and may_be_cut(file.name, self._options.format):
            yield from (FileTask([file], range(file.size * i // n, file.size * (i + 1) // n)) for i in range(n))
        else:
            yield FileTask([file])

    def _add_records(self, records: Iterable[Any]) -> Iterator[Task | None]:
        task, reader, line = RecordTask(), DocumentReader(self._options, self._encoder), 0
        for path, where, line, record in records_of(records):
            if isinstance(record, os.PathLike):
                if task.documents or reader.findings.skipped:
                    yield from self._send(task, reader)
                    task, reader = RecordTask(), DocumentReader(self._options, self._encoder)
                yield from self._add_file(file_at(Path(record)))
                continue
            if self._has_uncounted:
                yield from self._flush()
                yield None
                self._n_documents, self._has_uncounted = self._counted(), False
            try:
                documents = reader.read_record(record, path, where, line)
            except BadValueError as error:
                task.read.failure = error
                break
            for document in documents if self._limit is None else documents[: max(1, self._limit - self._n_documents)]:
                task.documents.append(document)
                task.n_characters += sum(len(f.text) + len(f.ids) for f in document.fragments) + _DOCUMENT_COST
                self._n_documents += 1
            if documents and self._n_documents == self._limit:
                break
            # Tasks start small, so that a short input still keeps the workers busy.
            if task.n_characters >= min(MIN_TASK_BYTES << self._n_sent // 16, _MAX_SENT_CHARACTERS):
                yield from self._send(task, reader)
                task, reader = RecordTask(), DocumentReader(self._options, self._encoder)
        if line == 0:
            reader.note_no_records()
        if task.documents or reader.findings.skipped or task.read.failure:
            yield from self._send(task, reader)

    def _send(self, task: RecordTask, reader: DocumentReader) -> Iterator[Task]:
        yield from self._flush()
        task.read.findings, task.read.columns = reader.findings, reader.kept.seen
        self._n_sent += 1
        yield task
