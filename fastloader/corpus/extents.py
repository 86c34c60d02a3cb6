"""The extent table: from positions in a corpus to places in its stores.

Shards, splits, selections and concatenations are all such tables, made with `join` and `take`.
`fastloader_kernels.extents` describes the layout.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus.stores import Store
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

    def _runs(self, starts: Ints, counts: Ints) -> tuple[Ints, Ints, Ints, Ints]:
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
                _, stores, offsets, lengths = self._runs(starts, counts)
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
    def addresses(self) -> Ints | None:
        """The kernels' address table, or None unless every store is in memory or mapped."""
        if any(store.addresses is None for store in self.stores):
            return None
        return np.array([(*(store.addresses or ()), store.dtype.itemsize) for store in self.stores], np.int64)

    @cached_property
    def runs_user_code(self) -> bool:
        return any(store.runs_user_code for store in self.stores)

    @cached_property
    def remote_bytes(self) -> int:
        """How many bytes of these tokens and their masks lie in object stores."""
        widths = [store.is_remote * (store.dtype.itemsize + store.has_mask) for store in self.stores]
        return int(np.diff(self.table[FIRST]) @ np.array(widths)[self.table[STORE, :-1]]) if any(widths) else 0

    @cached_property
    def _watch(self) -> Watch:
        return Watch([file for store in self.stores for file in store.local_files])

    @cached_property
    def _maps_files(self) -> bool:
        return any(store.local_files and store.addresses for store in self.stores)

    def check_unchanged(self) -> None:
        """Raises if any local file of tokens or masks was rewritten in place. Objects are checked by each request."""
        self._watch.check()

    def check_if_due(self) -> None:
        """To be called before reading a map. It is `check_unchanged` about twice a second, and otherwise free."""
        if self._maps_files:
            self._watch.check_if_due()

    def _by_kind(
        self, numbers: Ints, wanted: Callable[[Store], bool] = lambda store: True
    ) -> Iterator[tuple[list[Store], Ints, Any]]:
        """Groups runs by the kind of their store: the stores, each run's index among them, and which runs those are."""
        kinds: dict[Hashable, list[int]] = {}
        used = (np.unique(numbers) if len(self.stores) > 1 else numbers[:1]).tolist()
        for number in used:
            if wanted(self.stores[number]):
                kinds.setdefault(self.stores[number].kind, []).append(number)
        for group in kinds.values():
            chosen = slice(None) if len(group) == len(used) else np.isin(numbers, group)
            yield [self.stores[number] for number in group], np.searchsorted(group, numbers[chosen]), chosen

    def read(self, starts: Ints, counts: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
        """The ranges' tokens, end to end, from one call for each kind of store."""
        self.check_if_due()
        _, numbers, offsets, lengths = self._runs(starts, counts)
        parts = []
        for stores, which, chosen in self._by_kind(numbers):
            part = type(stores[0]).read(stores, which, offsets[chosen], lengths[chosen])
            if not np.can_cast(part.dtype, dtype) and part.max() > np.iinfo(dtype).max:  # uint64 beside signed ids
                raise BadValueError(f"A token is {part.max()}, which does not fit {dtype}. Check its file's dtype.")
            if isinstance(chosen, slice):
                return part.astype(dtype, copy=False)
            parts.append((chosen, part))
        out = np.empty(lengths.sum(), dtype)
        for chosen, part in parts:
            out[np.repeat(chosen, lengths)] = part
        return out

    def read_mask(self, starts: Ints, counts: Ints) -> Mask:
        """The ranges' masks, end to end. A store without a mask gives true."""
        self.check_if_due()
        _, numbers, offsets, lengths = self._runs(starts, counts)
        out = np.ones(lengths.sum(), bool)
        for stores, which, chosen in self._by_kind(numbers, lambda store: store.has_mask):
            part = type(stores[0]).read_mask(stores, which, offsets[chosen], lengths[chosen])
            if isinstance(chosen, slice):
                return part
            out[np.repeat(chosen, lengths)] = part
        return out

    def prefetch(self, starts: Ints, counts: Ints) -> None:
        """Starts reading these ranges from disk, without waiting."""
        _, numbers, offsets, lengths = self._runs(starts, counts)
        for number in np.unique(numbers).tolist():
            self.stores[number].prefetch(offsets[numbers == number], lengths[numbers == number])

    def remote_ranges(self, starts: Ints, counts: Ints, needs: Ints) -> Wanted:
        """The bytes of object stores that `read` and `read_mask` would ask for. Each range has an entry in `needs`."""
        ranges, numbers, offsets, lengths = self._runs(starts, counts)
        used, which = np.unique(numbers, return_inverse=True)
        files = []
        layouts = np.zeros((2, 2, len(used)), np.int64)  # for tokens and for masks: the first byte, and the width
        for i, store in enumerate(self.stores[number] for number in used.tolist()):
            for array, (file, start, width) in enumerate(store.remote_arrays):
                files.append(file)
                layouts[array, :, i] = file.base + start, width
        bases, widths = layouts[:, 0, which], layouts[:, 1, which]
        first, remote = bases + offsets * widths, widths > 0
        return Wanted(files, first[remote], (first + lengths * widths)[remote], np.tile(needs[ranges], (2, 1))[remote])
