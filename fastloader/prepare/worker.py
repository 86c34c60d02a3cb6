"""Runs one task: reads its input, tokenizes it and writes its shards. Memory does not grow with the task."""

import contextlib
import copy
import hashlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from fastloader.corpus.manifest import FORMAT_VERSION
from fastloader.prepare.origins import Row
from fastloader.prepare.outcomes import Outcome
from fastloader.prepare.tasks import FileTask, Task
from fastloader.prepare.workspace import RUNNING, Run, Stopped
from fastloader.prepare.writer import ShardWriter
from fastloader.text.columns import ChangedType
from fastloader.text.documents import BadRecord, Document, DocumentReader, mixed_records
from fastloader.text.encoding import Encoded, Encoder
from fastloader.text.fragments import Fragment
from fastloader.text.read_options import ReadOptions

BATCH_CHARACTERS = 1 << 20  # tokenized in one call
_FRAGMENT_COST = 128  # the memory that a fragment takes besides its text


def tokenizer_key(encoder: Encoder) -> tuple[object, ...]:
    """Returns all that decides which ids an encoder gives, wherever its files are."""
    ids = encoder.digest, dict(encoder.tokenizer.files), encoder.eos_id, encoder.bos_id
    return *ids, encoder.tuning, encoder.is_default, encoder.option_for_text, encoder.cutter


@dataclass(frozen=True)
class Job:
    """The settings that are the same for all tasks of a run.

    `hash_limits` turns on splitting by hash. A document is test data if its 64-bit hash is below the first limit, and
    otherwise validation data if it is below the second.
    """

    run: Run
    options: ReadOptions
    encoder: Encoder
    hash_limits: tuple[int, int] | None

    def key(self, task: Task, limit: int | None) -> str:
        """Returns a hash of everything that determines a task's shards."""
        tokenizer = tokenizer_key(self.encoder)
        everything = FORMAT_VERSION, self.run.sharded, self.options, tokenizer, self.hash_limits, task.key, limit
        return hashlib.sha256(repr(everything).encode()).hexdigest()[:40]

    def label(self, document: Document) -> int:
        """Returns the index of the document's split if splitting by hash, and otherwise 0."""
        if self.hash_limits is None:
            return 0
        digest = hashlib.sha256()
        # A pair goes by its prompt, so that a prompt with several pairs is in only one split.
        for fragment in document.fragments if document.prompt is None else [Fragment(document.prompt)]:
            digest.update(fragment.ids or fragment.text.encode())
        value = int.from_bytes(digest.digest()[:8], "little")
        return sum(value < limit for limit in self.hash_limits)


@dataclass
class _Batch:
    """Fragments of one label to tokenize in one call, and the origins of the documents that end among them."""

    label: int
    fragments: list[Fragment] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    size: int = 0


def _batches(job: Job, documents: Iterable[Document], outcome: Outcome) -> Iterator[_Batch]:
    pending, cutter, can_cut = [_Batch(label) for label in range(3)], job.encoder.cutter, job.encoder.can_cut
    for document in documents:
        batch, n_bytes, n_skipped = pending[label := job.label(document)], 0, document.n_skipped
        for fragment in cutter.arranged(document.fragments, can_cut) if cutter else document.fragments:
            if not outcome.n_documents:
                outcome.tokenized, outcome.first_origin = bool(fragment.ids), (document.path, document.line)
            elif bool(fragment.ids) != outcome.tokenized:
                raise mixed_records(document.path, document.line, bool(fragment.ids))
            text = fragment.text
            n_bytes += len(text) if text.isascii() else len(text.encode()) - 4 * fragment.n_escapes
            batch.fragments.append(fragment)
            batch.size += len(text) + len(fragment.ids) + _FRAGMENT_COST
            if fragment.last:
                batch.rows.append(Row(document.path, document.line, n_bytes, n_skipped, document.columns))
                n_bytes = n_skipped = 0
            if batch.size >= BATCH_CHARACTERS:
                yield batch
                batch = pending[label] = _Batch(label)
        if not outcome.n_documents:
            outcome.first_label = label
        outcome.n_documents, outcome.last_label = outcome.n_documents + 1, label
    yield from (batch for batch in pending if batch.fragments)


def _encoded(encoder: Encoder, batches: Iterable[_Batch], threads: int) -> Iterator[tuple[_Batch, Encoded]]:
    if threads == 1:
        yield from ((batch, encoder.encode(batch.fragments)) for batch in batches)
        return
    running: deque[tuple[_Batch, Future[Encoded]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            running.append((batch, pool.submit(encoder.encode, batch.fragments)))
            if len(running) > threads:
                yield running[0][0], running.popleft()[1].result()
        yield from ((batch, future.result()) for batch, future in running)


def _write(job: Job, documents: Iterable[Document], outcome: Outcome, threads: int, tick: Callable[[], None]) -> None:
    with job.run.home.scratch() as scratch, contextlib.ExitStack() as stack:
        writers = [stack.enter_context(ShardWriter(job.run, scratch, label, job.options.keep)) for label in range(3)]
        for batch, encoded in _encoded(job.encoder, _batches(job, documents, outcome), threads):
            ends = np.cumsum(encoded.lengths)[[fragment.last for fragment in batch.fragments]]
            writers[batch.label].append(encoded.tokens, encoded.mask, ends, batch.rows)
            outcome.findings.altered.update(encoded.leaked)
            if outcome.tokenized:
                outcome.max_id = max(outcome.max_id, int(encoded.tokens.max()))
                n_unmasked = sum(fragment.mask is None for fragment in batch.fragments)
                outcome.has_mask |= n_unmasked < len(batch.fragments)
                outcome.n_unmasked += n_unmasked
            tick()
        for writer in writers:
            writer.end_shard()
    outcome.parts = [part for writer in writers for part in writer.parts]


def run_task(job: Job, task: Task, key: str, limit: int | None, threads: int, may_be_done: bool) -> Outcome:
    """Reads at most `limit` documents, and tokenizes on `threads` threads."""
    run = job.run
    if may_be_done and (outcome := Outcome.load(run, key)):
        return outcome
    reader = DocumentReader(job.options, job.encoder, twice=job.hash_limits is not None)
    documents: Iterable[Document]
    if isinstance(task, FileTask):
        outcome = Outcome(findings=reader.findings, columns=reader.kept.seen)
        documents = (
            document for file in task.files for document in reader.read_file(file, task.span, alone=task.alone)
        )
    else:
        outcome, documents = copy.deepcopy(task.read), task.documents
    last_report = time.monotonic()

    def report() -> None:
        nonlocal last_report
        if time.monotonic() - last_report >= run.work.report_seconds:
            run.check_owner()
            run.work.write(f"{RUNNING}/{key}", b"%d %d" % (reader.bytes_read, outcome.n_documents))
            last_report = time.monotonic()

    try:
        run.check_owner()
        _write(job, itertools.islice(documents, limit), outcome, threads, report)
    except (BadRecord, ChangedType, Stopped) as error:
        outcome.failure = error
    outcome.n_lines, outcome.abandoned = reader.n_lines, reader.abandoned
    if outcome.failure is None:
        outcome.store(run, key)
    return outcome
