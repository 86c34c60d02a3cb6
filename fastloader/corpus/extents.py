"""The extent table: from positions in a corpus to places in its stores.

Shards, splits, selections and concatenations are all such tables, made with `join` and `take`.
`fastloader_kernels.extents` describes the layout.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus.stores import LOSS_MASK, TOKENS, Store, StoredArray
from fastloader.errors import BadValueError
from fastloader.io.remote.fetching import Wanted
from fastloader.io.watching import Watch
from fastloader.ranges import overlaps
from fastloader_kernels.extents import FIRST, OFFSET, STORE


class Extents:
    """Immutable. Methods that take ranges trust that they lie within the corpus."""

    def __init__(self, stores: Sequence[Store], table: Ints) -> None:
        self.stores, self.table, self.n_tokens = stores, table, int(table[FIRST, -1])

    @staticmethod
    def of(stores: Sequence[Store], parts: Sequence[range] | None = None) -> "Extents":
        """One part of each store, in order. The default is all of it."""
        parts = parts or [range(store.n_tokens) for store in stores]
        table = np.zeros((3, len(stores) + 1), np.int64)
        table[FIRST, 1:], table[STORE, :-1] = np.cumsum([len(part) for part in parts]), range(len(stores))
        table[OFFSET, :-1] = [part.start for part in parts]
        return Extents(stores, table)

    def __len__(self) -> int:
        return int(self.table.shape[1]) - 1

    @staticmethod
    def join(parts: Sequence["Extents"]) -> "Extents":
        """The parts end to end. A store that several use is listed once."""
        if len(parts) == 1:
            return parts[0]
        numbers: dict[Store, int] = {}
        table, at, first = np.zeros((3, sum(map(len, parts)) + 1), np.int64), 0, 0
        for part in parts:
            renumbered = np.array([numbers.setdefault(store, len(numbers)) for store in part.stores])
            own = table[:, at : at + len(part)]
            own[:] = part.table[:, :-1]
            own[FIRST] += first
            own[STORE] = renumbered[own[STORE]]
            at, first = at + len(part), first + part.n_tokens
        table[FIRST, -1] = first
        return Extents(list(numbers), table)

    def runs(self, starts: Ints, counts: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Ranges cut at the extents' ends. For each run: its range, store, offset in that store and length."""
        if len(self) == 1 and counts.all():  # one file, so there is nothing to cut
            return (
                np.arange(len(starts)),
                np.full(len(starts), self.table[STORE, 0]),
                starts + self.table[OFFSET, 0],
                counts,
            )
        firsts = self.table[FIRST]
        parts = overlaps(firsts[:-1], firsts[1:], starts, starts + counts)
        offsets = self.table[OFFSET][parts.intervals] + parts.starts - firsts[parts.intervals]
        return parts.ranges, self.table[STORE][parts.intervals], offsets, parts.stops - parts.starts

    def take(self, ranges: Callable[[], Iterable[tuple[Ints, Ints]]]) -> "Extents":
        """The table of some ranges, end to end, with only the stores that they touch.

        `ranges()` yields `(starts, counts)` a chunk at a time. It is called twice, first to count the extents, so
        that nothing but the result is as large as a selection of millions.
        """

        def chunks() -> Iterator[tuple[Ints, Ints, Ints]]:
            for starts, counts in ranges():
                _, stores, offsets, lengths = self.runs(starts, counts)
                opens = np.ones(len(stores), bool)  # false where a run continues the one before
                opens[1:] = (stores[1:] != stores[:-1]) | (offsets[1:] != (offsets + lengths)[:-1])
                if len(stores):
                    yield np.add.reduceat(lengths, np.flatnonzero(opens)), stores[opens], offsets[opens]

        used, n_extents = np.zeros(len(self.stores), bool), 0
        for _, stores, _ in chunks():
            used[stores], n_extents = True, n_extents + len(stores)
        table, renumbered, at = np.zeros((3, n_extents + 1), np.int64), np.cumsum(used) - 1, 0
        for lengths, stores, offsets in chunks():
            stop = at + len(lengths)
            table[FIRST, at + 1 : stop + 1] = table[FIRST, at] + np.cumsum(lengths)
            table[STORE, at:stop], table[OFFSET, at:stop], at = renumbered[stores], offsets, stop
        return Extents([self.stores[number] for number in np.flatnonzero(used).tolist()], table)

    @cached_property
    def _arrays(self) -> list[StoredArray]:
        return [array for store in self.stores for array in store.arrays.values()]

    @cached_property
    def addresses(self) -> dict[str, Ints] | None:
        """The kernels' address table of each array, or None unless every array is in memory or mapped."""
        if not all(array.address for array in self._arrays):
            return None
        tables: dict[str, Ints] = defaultdict(lambda: np.zeros(len(self.stores), np.int64))
        for number, store in enumerate(self.stores):
            for name, array in store.arrays.items():
                tables[name][number] = array.address
        return dict(tables)

    @cached_property
    def runs_user_code(self) -> bool:
        return any(array.runs_user_code for array in self._arrays)

    @cached_property
    def may_read_disk(self) -> bool:
        """False if all tokens come from object stores or from a user's code."""
        return not all(store.arrays[TOKENS].is_remote or store.arrays[TOKENS].runs_user_code for store in self.stores)

    @cached_property
    def remote_bytes(self) -> int:
        """How many bytes of these extents lie in object stores, in all their arrays together."""
        widths = [sum(a.dtype.itemsize for a in store.arrays.values() if a.is_remote) for store in self.stores]
        return int(np.diff(self.table[FIRST]) @ np.array(widths)[self.table[STORE, :-1]]) if any(widths) else 0

    @cached_property
    def _watch(self) -> Watch:
        return Watch([array.file for array in self._arrays if array.file and not array.file.is_remote])

    @cached_property
    def maps_files(self) -> bool:
        return any(array.file and array.address for array in self._arrays)

    def check_unchanged(self) -> None:
        """Raises if any local file of tokens or masks was rewritten in place. Objects are checked by each request."""
        self._watch.check()

    def check_if_due(self) -> None:
        """To be called before reading a map. It is `check_unchanged` about twice a second, and otherwise free."""
        if self.maps_files:
            self._watch.check_if_due()

    def _read(self, name: str, starts: Ints, counts: Ints, dtype: np.dtype[Any], fill: Any) -> NDArray[Any]:
        """Concatenates ranges of one array, with one call for each kind of array. Stores without it give `fill`."""
        self.check_if_due()
        _, numbers, offsets, lengths = self.runs(starts, counts)
        kinds: dict[Hashable, dict[int, StoredArray]] = defaultdict(dict)
        used = (np.unique(numbers) if len(self.stores) > 1 else numbers[:1]).tolist()
        for number in used:
            if (array := self.stores[number].arrays.get(name)) is not None:
                kinds[array.kind][number] = array
        out = None
        for group in kinds.values():
            arrays, chosen = (
                list(group.values()),
                np.s_[:] if len(group) == len(used) else np.isin(numbers, list(group)),
            )
            which = np.searchsorted(list(group), numbers[chosen])
            values = _converted(arrays[0].read(arrays, which, offsets[chosen], lengths[chosen]), dtype)
            if isinstance(chosen, slice):
                return values
            out = np.full(lengths.sum(), fill, dtype) if out is None else out
            out[np.repeat(chosen, lengths)] = values
        return np.full(lengths.sum(), fill, dtype) if out is None else out

    def read(self, starts: Ints, counts: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Returns the ranges' tokens, concatenated."""
        return self._read(TOKENS, starts, counts, dtype, 0)

    def read_mask(self, starts: Ints, counts: Ints) -> Mask:
        """Returns the ranges' loss masks, concatenated. All tokens of a store without a mask are learned."""
        return self._read(LOSS_MASK, starts, counts, np.dtype(bool), True)

    def prefetch(self, starts: Ints, counts: Ints) -> None:
        """Starts reading these ranges from disk, without waiting."""
        _, numbers, offsets, lengths = self.runs(starts, counts)
        for number in np.unique(numbers).tolist():
            for array in self.stores[number].arrays.values():
                array.prefetch(offsets[numbers == number], lengths[numbers == number])

    def remote_ranges(self, starts: Ints, counts: Ints, needs: Ints) -> Wanted:
        """The bytes of object stores that reading these ranges of every array needs. `needs` has an entry a range."""
        ranges, numbers, offsets, lengths = self.runs(starts, counts)
        used, which = np.unique(numbers, return_inverse=True)
        files, stores = [], [self.stores[number] for number in used.tolist()]
        depth = max((len(store.arrays) for store in stores), default=0)
        bases, widths = np.zeros((2, depth, len(used)), np.int64)  # for each array of each store
        for i, store in enumerate(stores):
            for j, array in enumerate(store.arrays.values()):
                if array.file and array.file.is_remote:
                    files.append(array.file)
                    bases[j, i], widths[j, i] = array.file.base + array.first_byte, array.dtype.itemsize
        bases, widths = bases[:, which], widths[:, which]
        first, remote = bases + offsets * widths, widths > 0
        stops, needs = first + lengths * widths, np.tile(needs[ranges], (depth, 1))
        return Wanted(files, first[remote], stops[remote], needs[remote])


def _converted(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu" and not np.can_cast(values.dtype, dtype) and values.max() > np.iinfo(dtype).max:
        # This happens where uint64 ids lie beside signed ones.
        raise BadValueError(f"A token is {values.max()}, which does not fit {dtype}. Check its file's dtype.")
    return values.astype(dtype, copy=False)
