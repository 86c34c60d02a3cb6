"""`Outcome`: what a task reports. It is stored when the task finishes, so that a rerun can skip the task."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field

from fastloader.corpus.formats.native import column_file
from fastloader.corpus.manifest import ShardEntry
from fastloader.errors import FastloaderError
from fastloader.prepare.workspace import FINISHED, Run
from fastloader.prepare.writer import WrittenShard
from fastloader.text.columns import Sightings
from fastloader.text.findings import Findings


@dataclass
class Outcome:
    """The field names are stored, as JSON. If a bad record stopped the task, the fields cover the documents before it.

    The calling process then raises `failure`, since only it knows the absolute line, and whether `max_documents` ends
    the input earlier.

    A preference pair counts as one document here, and in the runner and the tally, so that no limit separates it.
    """

    parts: list[WrittenShard] = field(default_factory=list)
    n_documents: int = 0
    first_label: int = 0  # of its first and last documents: see `Job.label`
    last_label: int = 0
    n_lines: int = 0  # this field and the next three come from its `DocumentReader`
    abandoned: bool = False
    findings: Findings = field(default_factory=Findings)
    columns: Sightings = field(default_factory=dict)
    failure: FastloaderError | None = None
    tokenized: bool = False  # whether its records hold ids. The next three fields are set only if they do
    max_id: int = 0
    has_mask: bool = False
    n_unmasked: int = 0  # documents with no mask
    first_origin: tuple[str | None, int] = (None, 0)  # the path and line of its first document

    def store(self, run: Run, key: str) -> None:
        text = json.dumps(self, default=vars).encode()
        run.work.write(f"{FINISHED}/{key}", hashlib.sha256(text).hexdigest().encode() + b"\n" + text)

    @staticmethod
    def load(run: Run, key: str) -> "Outcome | None":
        """Returns the stored outcome, or None unless the task has finished and its shards are intact."""
        checksum, _, text = (run.work.read(f"{FINISHED}/{key}") or b"").partition(b"\n")
        if checksum != hashlib.sha256(text).hexdigest().encode():
            return None
        fields = json.loads(text)
        parts = [WrittenShard(**{**part, "entry": ShardEntry(**part["entry"])}) for part in fields.pop("parts")]
        hints = fields["findings"].pop("hints")
        findings = Findings(**{name: Counter(counts) for name, counts in fields.pop("findings").items()}, hints=hints)
        for entry in (part.entry for part in parts):
            if not all(run.home.holds(entry.file_name(s), entry.sizes[s], entry.checksums[s]) for s in entry.sizes):
                return None
        for digest, size in (stored for part in parts for stored in part.attached.values()):
            if not run.out.holds(column_file(digest), size, digest):
                return None
        return Outcome(parts, findings=findings, **fields)
