"""Runs one task of `write_corpus`: copies some documents into one shard. Memory does not grow with the task.

A task says where in which files its entries lie, so a worker opens no corpus and holds nothing of the rest of the view.
"""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask, as_int32
from fastloader.corpus import manifest as prepared
from fastloader.corpus.extents import Extents
from fastloader.corpus.formats.native import column_file
from fastloader.corpus.records import Located
from fastloader.corpus.stores import LOSS_MASK, TOKENS, FileArray, Store
from fastloader.errors import BadValueError
from fastloader.prepare.origins import copy_tables
from fastloader.prepare.outcomes import Outcome
from fastloader.prepare.token_files import TokenFiles
from fastloader.prepare.workspace import Run
from fastloader.prepare.writer import WrittenShard, publish
from fastloader.ranges import expand, packed_starts
from fastloader_kernels.extents import FIRST, OFFSET, STORE
from fastloader_kernels.files import copy_ranges

# The bytes read at once, and the widest gap that is read along to save a call.
DISK_BATCH, _DISK_GAP = 1 << 21, 1 << 12
BUCKET_BATCH, _BUCKET_GAP = 1 << 25, 1 << 18

Source = Extents | NDArray[Any]  # entries in files, or ones that only the calling process could read


@dataclass
class CopyTask:
    """The documents of one shard.

    Attributes:
        ends: where each document ends, counted from the shard's start.
        dtype: as which the tokens are written.
        origins: where the documents' origins lie, for each row group to write. Empty if none are stored.
    """

    tokens: Source
    mask: Source | None
    ends: Ints
    dtype: np.dtype[Any]
    origins: list[list[Located]] = field(default_factory=list)
    columns: dict[str, Source] = field(default_factory=dict)
    n_bytes = 0  # of text, for the runner's progress

    @property
    def _sources(self) -> list[Source | None]:
        return [self.tokens, self.mask, *self.columns.values()]

    @property
    def n_characters(self) -> int:
        """The bytes of data that the task holds. The runner bounds their sum."""
        return sum(source.nbytes for source in self._sources if isinstance(source, np.ndarray))

    @cached_property
    def key(self) -> str:
        parts: list[Any] = [self.ends, self.dtype, list(self.columns)]
        for source in self._sources:
            parts += [source.table, *map(_described, source.stores)] if isinstance(source, Extents) else [source]
        for located in itertools.chain(*self.origins):
            parts += located
        digest = hashlib.sha256()
        for part in parts:
            if isinstance(part, np.ndarray):
                digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
                part = part.dtype, part.shape
            digest.update(repr(part).encode())
        return digest.hexdigest()


def _described(store: Store) -> object:
    return [(array.file, array.first_byte, array.dtype) for array in store.arrays.values()]


@dataclass(frozen=True)
class CopyJob:
    """`kept` has the type of each kept column. With `vocabulary`, a tokenizer's name and size, the ids are checked."""

    run: Run
    kept: dict[str, str]
    vocabulary: tuple[str, int] | None

    def key(self, task: CopyTask, limit: int | None) -> str:
        everything = prepared.FORMAT_VERSION, self.run.sharded, self.kept, self.vocabulary, task.key
        return hashlib.sha256(repr(everything).encode()).hexdigest()[:40]


def check_ids(vocabulary: tuple[str, int] | None, ids: NDArray[Any]) -> None:
    if vocabulary and ((low := min(0, ids.min())) < 0 or ids.max() >= vocabulary[1]):
        raise BadValueError(
            f"documents or eos_id holds the id {low or ids.max()}, but {vocabulary[0]!r} has ids from 0 to "
            f"{vocabulary[1] - 1}. Pass the tokenizer that made them."
        )


def read_ranges(extents: Extents, name: str, starts: Ints, counts: Ints) -> NDArray[Any]:
    """Reads the tokens, or a column's entries, in the dtype that all the stores have, or the mask as bools."""
    if name == LOSS_MASK:
        return extents.read_mask(starts, counts)
    dtypes = {store.dtype for store in extents.stores}
    return extents.read(starts, counts, dtypes.pop() if len(dtypes) == 1 else np.dtype(np.int64))


def _read_across_gaps(stores: Extents, name: str, starts: Ints, counts: Ints, joined: Mask) -> NDArray[Any]:
    """Like `read_ranges`, but a range that is `joined` is read in one span with the one before it."""
    heads = np.flatnonzero(opens := np.append(True, ~joined[1:]))
    sizes = np.maximum.reduceat(starts + counts, heads) - starts[heads]
    held = read_ranges(stores, name, starts[heads], sizes)
    if opens.all():
        return held
    places = (packed_starts(sizes) - starts[heads])[np.cumsum(opens) - 1] + starts
    out, counts = np.empty(counts.sum(), held.dtype), counts * held.itemsize
    copy_ranges(held.ctypes.data + places * held.itemsize, counts, packed_starts(counts), out.view(np.uint8))
    return out


def _batches(source: Source, name: str = TOKENS) -> Iterator[NDArray[Any]]:
    """Yields the entries in order. Documents in stored order are read with few calls, and no byte of them twice."""
    if isinstance(source, np.ndarray):
        yield source
        return
    stores = Extents.of([
        Store(s.n_tokens, {n: FileArray(a.file.here(), a.first_byte, a.dtype) for n, a in s.arrays.items() if a.file})
        for s in source.stores
    ])  # fmt: skip
    width = max(store.dtype.itemsize for store in source.stores)
    batch, widest = (BUCKET_BATCH, _BUCKET_GAP) if stores.remote_bytes else (DISK_BATCH, _DISK_GAP)
    batch, widest, lengths = max(1, batch // width), widest // width, np.diff(source.table[FIRST])
    extent, nth = expand(-(-lengths // batch))  # a long extent is read in several batches
    store, counts = source.table[STORE, extent], np.minimum(lengths[extent] - nth * batch, batch)
    starts = stores.table[FIRST, store] + source.table[OFFSET, extent] + nth * batch
    gaps = np.append(0, np.maximum(np.diff(starts) - counts[:-1], 0))  # a repeated document overlaps itself
    joined = (np.diff(store, prepend=-1) == 0) & (np.diff(starts, prepend=0) >= 0) & (gaps <= widest)
    cuts = np.flatnonzero(np.diff(packed_starts(counts + gaps * joined) // batch)) + 1
    for own in zip(*(np.split(array, cuts) for array in (starts, counts, joined)), strict=True):
        yield _read_across_gaps(stores, name, *own)


def _store_column(run: Run, source: Source) -> tuple[str, int]:
    """Writes the entries as `annotate` does, in a file of bare bytes. Returns its SHA-256 and its size."""
    digest = hashlib.sha256()
    with run.out.scratch() as scratch:
        with (draft := scratch / "column").open("wb") as file:
            for entries in _batches(source):
                file.write(data := entries.view(np.uint8).data)
                digest.update(data)
            size = file.tell()
        run.out.move_in(draft, column_file(digest.hexdigest()), durable=True)
    return digest.hexdigest(), size


def copy_task(job: CopyJob, task: CopyTask, key: str, limit: None, threads: int, may_be_done: bool) -> Outcome:
    """It has the arguments of `run_task`."""
    run, n_bytes = job.run, 0
    if may_be_done and (outcome := Outcome.load(run, key)):
        return outcome
    run.check_owner()
    with run.home.scratch() as scratch:
        with TokenFiles(scratch / "shard", prepared.SHARD_TOKENS, has_mask=task.mask is not None) as files:
            files.end_documents(task.ends)
            for tokens in _batches(task.tokens):
                check_ids(job.vocabulary, tokens)
                tokens = as_int32("The corpus", tokens) if task.dtype == np.int32 else tokens
                files.append_tokens(tokens.astype(task.dtype, copy=False))
            for mask in () if task.mask is None else _batches(task.mask, LOSS_MASK):
                files.append_mask(mask)
            checksums = files.finish()
        if task.origins:
            n_bytes = copy_tables(files.path(prepared.ORIGINS), task.origins, job.kept)
        entry = publish(run, files, checksums, n_bytes)
    attached = {name: _store_column(run, source) for name, source in task.columns.items()}
    outcome = Outcome([WrittenShard(entry, attached=attached)], len(task.ends))
    outcome.store(run, key)
    return outcome
