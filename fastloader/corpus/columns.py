"""Columns: arrays with an entry for each document or each token of a corpus, in memory, in files or in buckets.

A column has an extent table of its own, over stores whose "tokens" are its entries as opaque bytes. So views, reads and
read-ahead treat it as they treat tokens, and its files need not match the corpus's shards.
"""

import abc
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, digest_of, sample_ranges
from fastloader.corpus.extents import Extents
from fastloader.corpus.stores import TOKENS, FileArray, MemoryArray, Store
from fastloader.io.local import DiskWatch
from fastloader.io.paths import AnyFile
from fastloader.pickling import without_cached
from fastloader.ranges import packed_starts
from fastloader.state.fingerprint import Digest
from fastloader_kernels.columns import as_bytes, copy_entries
from fastloader_kernels.extents import address_of, whole_store
from fastloader_kernels.files import prefetch_ranges

Ranges = Callable[[], Iterable[tuple[Ints, Ints]]]  # as `Extents.take` takes them

PER = "document", "input", "target"
_HASHED_BYTES = 32 << 20  # a state knows a local column up to this size by all its bytes
_SAMPLE_BYTES = 1024


class Kind(NamedTuple):
    """`shape` is that of one entry. `annotated` means that a token column has results only for pairs in a document."""

    per: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fill: Any = 0
    annotated: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''} per {self.per}, fill {self.fill}" + ", annotated" * self.annotated


class Column(abc.ABC):
    """Immutable. `checksum` is a digest of all the stored bytes, if their writer recorded one."""

    def __init__(self, name: str, kind: Kind, checksum: str | None = None) -> None:
        self.name, self.kind, self.checksum = name, kind, checksum

    @cached_property
    @abc.abstractmethod
    def extents(self) -> Extents: ...

    @cached_property
    def _watch(self) -> DiskWatch:
        return DiskWatch()

    @property
    def _opaque(self) -> np.dtype[Any]:
        return np.dtype((np.void, self.kind.width))

    def copy(self, starts: Ints, counts: Ints, slots: Ints, out: NDArray[Any]) -> None:
        """Writes `counts[i]` entries from `starts[i]` to `out` from its entry `slots[i]` on. Nothing is checked."""
        extents, width = self.extents, self.kind.width
        if (tables := extents.addresses) is None:
            held = extents.read(starts, counts, self._opaque)
            table, addresses, starts = whole_store(len(held)), address_of(held), packed_starts(counts)
        else:
            extents.check_if_due()
            table, addresses = extents.table, tables[TOKENS]
            if extents.maps_files and self._watch.is_cold():
                _, stores, offsets, lengths = extents.runs(starts, counts)
                prefetch_ranges(addresses[stores] + offsets * width, lengths * width)
        copy_entries(table, addresses, starts, slots, counts, as_bytes(out, width))

    def read(self, starts: Ints, counts: Ints) -> NDArray[Any]:
        """The entries of many ranges, end to end."""
        out = np.empty((int(counts.sum()), *self.kind.shape), self.kind.dtype)
        starts, counts = (np.ascontiguousarray(array, np.int64) for array in (starts, counts))
        self.copy(starts, counts, packed_starts(counts), out)
        return out

    def _hash(self, starts: Ints, counts: Ints) -> str:
        return hashlib.sha256(as_bytes(self.read(starts, counts), self.kind.width).data).hexdigest()[:16]

    @cached_property
    def evidence(self) -> dict[str, Digest]:
        """What a state records. Samples are the same however the entries are stored; the rest is stronger."""
        n, width, always = self.extents.n_tokens, self.kind.width, digest_of([])
        starts, counts = sample_ranges(n)
        samples = self._hash(starts, np.minimum(counts, max(1, _SAMPLE_BYTES // width)))
        found = {"samples": Digest(always, digest_of([str(self.kind), samples]), "has other values or settings")}
        if n * width <= _HASHED_BYTES and not self.extents.remote_bytes:
            found["values"] = Digest(always, self._hash(np.array([0]), np.array([n])), "has other values or settings")
        if self.checksum is not None:
            sizes = digest_of([store.n_tokens for store in self.extents.stores])
            found["checksum"] = Digest(sizes, self.checksum, "has other values, by its checksums")
        return found

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)


class ArrayColumn(Column):
    """`values` must be C-contiguous. It is not copied."""

    def __init__(self, name: str, kind: Kind, values: NDArray[Any]) -> None:
        super().__init__(name, kind)
        self.values = values

    @cached_property
    def extents(self) -> Extents:
        entries = self.values.reshape(-1).view(np.uint8).view(self._opaque)
        return Extents.of([Store(len(entries), {TOKENS: MemoryArray(entries)})])


class Run(NamedTuple):
    file: AnyFile
    first_byte: int
    n_entries: int


class FileColumn(Column):
    """Runs of entries in files, end to end. Local files are mapped when the column is first read."""

    def __init__(self, name: str, kind: Kind, runs: Sequence[Run], checksum: str | None = None) -> None:
        super().__init__(name, kind, checksum)
        self.runs = [run for run in runs if run.n_entries]

    @cached_property
    def extents(self) -> Extents:
        arrays = [(FileArray(file, first_byte, self._opaque), n) for file, first_byte, n in self.runs]
        return Extents.of([Store(n, {TOKENS: array if array.is_remote else array.mapped(n)}) for array, n in arrays])


class PartOfColumn(Column):
    """Some ranges of another column's entries, end to end."""

    def __init__(self, whole: Column, ranges: Ranges) -> None:
        super().__init__(whole.name, whole.kind, whole.checksum)
        self._whole, self._ranges = whole, ranges

    @cached_property
    def extents(self) -> Extents:
        return self._whole.extents.take(self._ranges)


class JoinedColumn(Column):
    """Columns of one kind, end to end."""

    def __init__(self, given: Sequence[Column]) -> None:
        self._parts: list[Column] = [p for c in given for p in (c._parts if isinstance(c, JoinedColumn) else [c])]
        checksums = [part.checksum for part in self._parts]
        super().__init__(given[0].name, given[0].kind, digest_of(checksums) if all(checksums) else None)

    @cached_property
    def extents(self) -> Extents:
        return Extents.join([part.extents for part in self._parts])


def join_columns(parts: Sequence[tuple[str, Mapping[str, Column]]]) -> tuple[dict[str, Column], dict[str, str]]:
    """Joins the columns of named corpora. Returns those that all have alike, and for each other one the reason."""
    columns, faults = dict[str, Column](), {}
    for name in dict.fromkeys(name for _, own in parts for name in own):
        kinds = [str(own[name].kind) if name in own else "not attached" for _, own in parts]
        if other := next((i for i, kind in enumerate(kinds) if kind != kinds[0]), None):
            faults[name] = (
                f"In a concatenation, column {name!r} is {kinds[0]} in {parts[0][0]}, but {kinds[other]} in "
                f"{parts[other][0]}. Attach it to every part alike, or give each a sampler and Mix those."
            )
        else:
            columns[name] = JoinedColumn([own[name] for _, own in parts])
    return columns, faults
