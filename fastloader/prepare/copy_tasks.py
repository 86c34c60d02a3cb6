"""Plans the copy of a corpus: its settings, and tasks of whole documents that depend on the corpus alone."""

import bisect
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus import Contents
from fastloader.corpus.annotations import kind_to_json
from fastloader.corpus.extents import Extents
from fastloader.corpus.formats.native import IS_TUNING, NO_DOCUMENTS
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.stores import LOSS_MASK, TOKENS, FileArray, Store
from fastloader.corpus.views import are_pairs
from fastloader.errors import BadValueError, FastloaderError
from fastloader.prepare.copying import CopyTask, Source, read_ranges
from fastloader.prepare.origins import GROUP_ROWS
from fastloader.prepare.tasks import task_bytes
from fastloader.prepare.writer import WrittenShard
from fastloader.text.columns import common_type

_MAX_TASK_BYTES = 1 << 29
_MAX_SENT_BYTES = 1 << 25  # of a task, in the arrays that are in no file
_DOCUMENT_COST = 256  # in bytes. It bounds the tables that a task holds
_log = logging.getLogger("fastloader")


def _in_files(extents: Extents, name: str = TOKENS) -> bool:
    return all(array.file for store in extents.stores for key, array in store.arrays.items() if key in (TOKENS, name))


def _source(extents: Extents, start: int, stop: int, name: str = TOKENS) -> Source:
    """Returns a range of one array in a form that can be sent to a worker, which reads files without mapping them."""
    part = extents.take(lambda: [(np.array([start]), np.array([stop - start]))])
    if not _in_files(part, name):
        return read_ranges(part, name, np.array([0]), np.array([part.n_tokens]))
    stores = [
        Store(s.n_tokens, {key: FileArray(a.file, a.first_byte, a.dtype) for key, a in s.arrays.items() if a.file})
        for s in part.stores
    ]
    return Extents(stores, part.table)


def _kept_types(contents: Contents) -> dict[str, str] | None:
    """Returns the type of each kept column, or None if no document has an origin."""
    if contents.documents is None or not (stored := contents.records.stored_types()):
        return None
    types = {}
    for name in contents.records.columns or ():
        if (kind := common_type(kinds := {own[name] for own in stored})) is None:
            raise BadValueError(
                f"The kept column {name!r} has the types {sorted(kinds)} in different parts of {contents.name}, so it "
                "cannot be stored as one. Write each part on its own, and concatenate the copies."
            )
        types[name] = kind
    return types


def tokenizer_of(contents: Contents) -> RecordedTokenizer | None:
    """Returns what the copy records of the corpus's tokenizer. One that a manifest only names is not loaded."""
    if (recorded := contents.tokenizer) is None:
        return None
    if recorded.files or recorded.folder is None:
        try:
            return RecordedTokenizer.of(recorded.load())
        except FastloaderError as error:
            _log.warning("The copy of %s records only the name of its tokenizer. %s", contents.name, error)
    return dataclasses.replace(recorded, files={})


def bos_and_settings(contents: Contents) -> tuple[int | None, dict[str, Any]]:
    """Returns the copy's `bos_id` and settings. Warns of what it cannot hold."""
    if contents.separator_starts_document and contents.bos_id is None:
        raise BadValueError(
            f"The parts of {contents.name} start their documents with different separators, and a copy records one. "
            "Write each part on its own, and concatenate the copies."
        )
    settings: dict[str, Any] = {NO_DOCUMENTS: True} if contents.documents is None else {}
    if {shard.prompts for shard in contents.shards_by_store().values()} == {True}:
        settings["prompts"] = True
    if (numbers := contents.preference_numbers) is not None:
        paired = len(numbers) % 2 == 0 and bool(are_pairs(numbers[::2], numbers[1::2]).all())
        settings |= {IS_TUNING: True, "preferences": paired}
        if not paired and (n := np.count_nonzero(numbers[numbers >= 0] % 2)):
            _log.warning(
                "%s is not whole preference pairs alone, so its %d rejected answers are copied as plain documents. To "
                "keep pairs, write them on their own.",
                contents.name,
                n,
            )
    if lost := sorted({*contents.column_faults, *contents.records.partial} - contents.columns.keys()):
        _log.warning("The columns %s do not cover all of %s, so the copy lacks them.", lost, contents.name)
    # With no eos_id, a bos_id means that every document starts with it.
    return contents.bos_id if contents.separator_starts_document or contents.eos_id is not None else None, settings


class CopyPlan:
    """Yields the tasks in order, and collects their `keys`. `has_sizes` is false once a text's size is unknown."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self.kept = contents, _kept_types(contents)
        self.has_sizes, self.keys = self.kept is not None, list[str]()
        self.kinds = {name: kind_to_json(column.kind) for name, column in contents.columns.items()}
        self.dtype = contents.dtype if contents.dtype.name in ("uint8", "uint16", "uint32") else np.dtype(np.int32)
        # For each array: the bytes of an entry, whether it has one for each document, and whether it lies in files.
        arrays = [(self.dtype.itemsize, False, _in_files(contents.extents))]
        arrays += [(1, False, _in_files(contents.extents, LOSS_MASK))] * contents.has_loss_mask
        arrays += [(c.kind.width, c.kind.per == "document", _in_files(c.extents)) for c in contents.columns.values()]
        self.n_bytes = contents.n_tokens * sum(width for width, per_document, _ in arrays if not per_document)
        self._size = min(4 * task_bytes(self.n_bytes), _MAX_TASK_BYTES)  # copying is much faster than tokenizing
        self._costs = [0, _DOCUMENT_COST]  # of a token, and of a document
        for width, per_document, in_files in arrays:
            self._costs[per_document] += width * (1 if in_files else max(1, self._size // _MAX_SENT_BYTES))

    def _ranges(self, offsets: Ints) -> Iterator[tuple[int, int]]:
        """Yields each task's first document and the one after its last. A task has at least one token."""
        first, n = 0, len(offsets) - 1

        def cost(i: int) -> int:
            return int(offsets[i]) * self._costs[0] + i * self._costs[1]

        while first < n:
            earliest = int(np.searchsorted(offsets, offsets[first], "right"))
            stop = bisect.bisect_left(range(n), cost(first) + self._size, earliest, key=cost)
            stop = n if offsets[stop] == offsets[n] else stop
            yield first, stop
            first = stop

    def __iter__(self) -> Iterator[CopyTask]:
        contents = self._contents
        if contents.documents is None:  # each shard is written as one document
            step = max(1, self._size // self._costs[0])
            offsets = np.append(np.arange(0, contents.n_tokens, step), contents.n_tokens)
            ranges: Iterable[tuple[int, int]] = itertools.pairwise(range(len(offsets)))
        else:
            ranges = self._ranges(offsets := contents.documents.offsets)
        for first, end in ranges:
            start, stop = int(offsets[first]), int(offsets[end])
            mask = _source(contents.extents, start, stop, LOSS_MASK) if contents.has_loss_mask else None
            task = CopyTask(
                _source(contents.extents, start, stop), mask, offsets[first + 1 : end + 1] - start, self.dtype
            )
            for at in range(first, end, GROUP_ROWS) if self.kept is not None else ():
                task.origins.append(contents.records.locate(np.arange(at, min(at + GROUP_ROWS, end))))
                self.has_sizes &= all(located.has_sizes for located in task.origins[-1])
            for name, column in contents.columns.items():
                own = (first, end) if column.kind.per == "document" else (start, stop)
                task.columns[name] = _source(column.extents, *own)
            self.keys.append(task.key)
            yield task

    def attached(self, parts: Sequence[WrittenShard]) -> dict[str, Any]:
        """Returns what the manifest records of each attached column."""
        return {
            name: {
                "kind": kind,
                "checksums": [part.attached[name][0] for part in parts],
                "sizes": [part.attached[name][1] for part in parts],
            }
            for name, kind in self.kinds.items()
        }
