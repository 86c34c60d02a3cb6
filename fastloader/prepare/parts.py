"""Parts: a few megabytes of tokens each, stored as they are finished.

A part is named by a digest of its text and settings. So a rerun finds those that are done, whatever
the input is and however many workers there are, and never takes one for other text.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastloader.corpus.bundle import Arrays, read_bundle, write_bundle
from fastloader.errors import StorageError, file_errors
from fastloader.prepare.documents import DocumentReader
from fastloader.prepare.encoding import Encoder
from fastloader.prepare.fragments import Fragment

PART_CHARACTERS = 1 << 21
UNFINISHED = -1  # the label of a fragment that does not end its document
DISK_REMEDY = "Free some space or check the permissions, then run it again: finished parts are kept."


@dataclass
class Job:
    """For each fragment: its split when splitting by hash, or `UNFINISHED`; and the records skipped before it."""

    fragments: list[Fragment] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    skips: list[int] = field(default_factory=list)


class Part(NamedTuple):
    """A bundle of `tokens`, perhaps `mask`, and for each fragment `lengths`, `labels` and `skips`."""

    path: Path
    n_tokens: int
    n_documents: int
    first_label: int  # of the first document that ends in it

    def load(self) -> Arrays:
        if (arrays := read_bundle(self.path, self.path.name)) is None:
            raise StorageError(f"{self.path} is missing or damaged. Workers must share this folder. Run it again.")
        return arrays


def _describe(path: Path, arrays: Arrays) -> Part:
    ended = arrays["labels"][arrays["labels"] != UNFINISHED]
    return Part(path, len(arrays["tokens"]), len(ended), int(ended[0]) if len(ended) else UNFINISHED)


def store_part(path: Path, arrays: Arrays) -> Part:
    with file_errors(path, DISK_REMEDY):
        write_bundle(path, path.name, arrays)
    return _describe(path, arrays)


def make_part(folder: Path, encoder: Encoder, job: Job) -> Part:
    """Runs on a worker."""
    arrays: Arrays = {"labels": np.array(job.labels, np.int8), "skips": np.array(job.skips, np.int64)}
    digest = hashlib.sha256(encoder.key(job.fragments).encode() + b"".join(a.tobytes() for a in arrays.values()))
    path = folder / f"{digest.hexdigest()[:40]}.part"
    if (done := read_bundle(path, path.name)) is not None:
        return _describe(path, done)
    arrays["tokens"], arrays["lengths"], mask = encoder.encode(job.fragments)
    return store_part(path, arrays if mask is None else {**arrays, "mask": mask})


def make_jobs(
    fragments: Iterable[Fragment], reader: DocumentReader, max_documents: int | None, limits: tuple[int, int] | None
) -> Iterator[Job]:
    """With `limits`, a document whose 64-bit hash is below the first is test data, and below the second, validation."""
    job, size, n_documents, n_skipped, content = Job(), 0, 0, 0, hashlib.sha256()
    for fragment in fragments:
        label = 0 if fragment.last else UNFINISHED
        if limits is not None:
            content.update(fragment.text.encode())
            if fragment.last:
                value, content = int.from_bytes(content.digest()[:8], "little"), hashlib.sha256()
                label = (value < limits[0]) + (value < limits[1])
        job.fragments.append(fragment)
        job.labels.append(label)
        job.skips.append(reader.n_skipped - n_skipped)
        # A fragment costs as much memory as some hundred characters do.
        size, n_documents, n_skipped = size + len(fragment.text) + 128, n_documents + fragment.last, reader.n_skipped
        if n_documents == max_documents:
            break
        if size >= PART_CHARACTERS:
            yield job
            job, size = Job(), 0
    if job.fragments:
        yield job
