"""Adds up the outcomes of tasks, in the order of the input."""

import dataclasses

from fastloader.corpus.tokenized import NO_MASK
from fastloader.prepare.outcomes import Outcome
from fastloader.prepare.tasks import FileTask, Task
from fastloader.prepare.writer import WrittenShard
from fastloader.text.columns import KeptColumns
from fastloader.text.documents import BadRecord, mixed_records
from fastloader.text.findings import Findings


def _continues_a_file(task: Task) -> bool:
    return isinstance(task, FileTask) and task.span is not None and task.span.start > 0 and not task.alone


class Tally:
    """The totals so far. Its attributes mean what those of `Outcome` do, but cover all the tasks that were added."""

    def __init__(self, keep: tuple[str, ...]) -> None:
        self.parts: list[WrittenShard] = []
        self.findings, self.kept = Findings(), KeptColumns(keep)
        self.n_documents = self.last_label = self.max_id = self._n_unmasked = 0
        self.tokenized = self.has_mask = False
        self._lines_before = self._unplaced_skips = 0
        self._abandoned = False

    def ignores(self, task: Task) -> bool:
        """Whether the task is in a file whose rest is skipped."""
        return self._abandoned and _continues_a_file(task)

    def add(self, task: Task, outcome: Outcome) -> None:
        """Adds the next task's outcome, and makes its line numbers absolute. Raises its failure, if it has one."""
        before = self._lines_before if _continues_a_file(task) else 0
        self.kept.add(outcome.columns, before)
        if outcome.n_documents and self.n_documents and outcome.tokenized != self.tokenized:
            raise mixed_records(*outcome.first_origin, outcome.tokenized).shifted(before)
        if (failure := outcome.failure) is not None:
            raise failure.shifted(before) if isinstance(failure, BadRecord) else failure
        for part in outcome.parts:
            part.entry = dataclasses.replace(part.entry, lines_before=before)
            if part.label == outcome.first_label:
                part.carried, self._unplaced_skips = self._unplaced_skips, 0
        self._unplaced_skips += outcome.findings.skipped.total() - sum(part.n_skipped for part in outcome.parts)
        self.parts += outcome.parts
        self.findings.add(outcome.findings)
        self.n_documents += outcome.n_documents
        self.tokenized, self.has_mask = self.tokenized or outcome.tokenized, self.has_mask or outcome.has_mask
        self._n_unmasked += outcome.n_unmasked
        if self.has_mask and self._n_unmasked:
            self.findings.altered[NO_MASK] = self._n_unmasked
        self.max_id = max(self.max_id, outcome.max_id)
        self.last_label = outcome.last_label if outcome.n_documents else self.last_label
        self._lines_before, self._abandoned = before + outcome.n_lines, outcome.abandoned
