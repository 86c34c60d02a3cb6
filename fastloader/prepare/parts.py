"""Parts are the unit of work of `prepare`: a few megabytes of tokens, each written to disk when it is done.

A part's file name is a hash of its text and settings. A rerun therefore finds the finished parts for any kind of input
and any number of workers, and never reuses a part for different text.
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
    """The input for one part. The three lists have one entry per fragment.

    A label is `UNFINISHED` if the document continues. Otherwise it is the index of the document's split when splitting
    by hash, and 0 when not. `skips` counts the records skipped just before the fragment.
    """

    fragments: list[Fragment] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    skips: list[int] = field(default_factory=list)


class Part(NamedTuple):
    """A stored part. Its file holds `tokens`, an optional `mask`, and per-fragment `lengths`, `labels` and `skips`."""

    path: Path
    n_tokens: int
    n_documents: int
    first_label: int  # the label of the first document that ends in this part

    def load(self) -> Arrays:
        if (arrays := read_bundle(self.path, self.path.name)) is None:
            raise StorageError(
                f"{self.path} is missing or damaged. Check that all workers share this folder, then run it again."
            )
        return arrays


def _describe(path: Path, arrays: Arrays) -> Part:
    ended = arrays["labels"][arrays["labels"] != UNFINISHED]
    return Part(path, len(arrays["tokens"]), len(ended), int(ended[0]) if len(ended) else UNFINISHED)


def store_part(path: Path, arrays: Arrays) -> Part:
    with file_errors(path, DISK_REMEDY):
        write_bundle(path, path.name, arrays)
    return _describe(path, arrays)


def make_part(folder: Path, encoder: Encoder, job: Job) -> Part:
    """Tokenizes and stores a job, unless an earlier run already did. Runs on a worker."""
    arrays: Arrays = {"labels": np.array(job.labels, np.int8), "skips": np.array(job.skips, np.int64)}
    digest = hashlib.sha256(encoder.key(job.fragments).encode() + b"".join(a.tobytes() for a in arrays.values()))
    path = folder / f"{digest.hexdigest()[:40]}.part"
    if (done := read_bundle(path, path.name)) is not None:
        return _describe(path, done)
    arrays["tokens"], arrays["lengths"], mask = encoder.encode(job.fragments)
    return store_part(path, arrays if mask is None else {**arrays, "mask": mask})


def make_jobs(
    fragments: Iterable[Fragment],
    reader: DocumentReader,
    max_documents: int | None,
    hash_limits: tuple[int, int] | None,
) -> Iterator[Job]:
    """Groups fragments into jobs of about `PART_CHARACTERS` characters.

    `hash_limits` turns on splitting by hash. A document is test data if its 64-bit hash is below the first limit, and
    otherwise validation data if it is below the second.
    """
    job, size, n_documents, n_skipped, text_hash = Job(), 0, 0, 0, hashlib.sha256()
    for fragment in fragments:
        label = 0 if fragment.last else UNFINISHED
        if hash_limits is not None:
            text_hash.update(fragment.text.encode())
            if fragment.last:
                value, text_hash = int.from_bytes(text_hash.digest()[:8], "little"), hashlib.sha256()
                label = (value < hash_limits[0]) + (value < hash_limits[1])
        job.fragments.append(fragment)
        job.labels.append(label)
        job.skips.append(reader.n_skipped - n_skipped)
        # The 128 accounts for the memory overhead of each fragment.
        size, n_documents, n_skipped = size + len(fragment.text) + 128, n_documents + fragment.last, reader.n_skipped
        if n_documents == max_documents:
            break
        if size >= PART_CHARACTERS:
            yield job
            job, size = Job(), 0
    if job.fragments:
        yield job
