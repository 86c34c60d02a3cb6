"""Packing under `BlockShuffle`. Each block is packed on its own when it is first needed, so there is no plan of the
whole corpus, and only the document offsets of the blocks in use are read."""

import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Contents
from fastloader.io.remote.fetching import in_parallel
from fastloader.samplers.base import Ints
from fastloader.samplers.rows.blocks import BlockOrder, BlockShuffle
from fastloader.samplers.rows.locators import Locator
from fastloader_kernels.blocks import BLOCK, GROUP, TURN, locate_block_packed, pack_block
from fastloader_kernels.pieces import Pieces, locate

_RECENT_GROUPS = 3  # a step may straddle two groups while a worker is already in the next
# Searching a remote index for one block costs about as much as downloading this many documents of it.
_DOCUMENTS_PER_SEARCH, _MOST_LOADED = 1 << 15, 1 << 23


class _Group:
    """The plans of one group's blocks, by turn. `addresses` is 0 for a block that is not packed yet."""

    def __init__(self, size: int) -> None:
        self.addresses, self.lock = np.zeros(size, np.int64), threading.Lock()
        self.plans: list[NDArray[np.int32]] = []


class BlockPacker(BlockOrder, Locator):
    def __init__(self, shuffle: BlockShuffle, contents: Contents, seq_len: int, seed: int, pad_id: int) -> None:
        super().__init__(shuffle, seq_len, -(-(contents.n_tokens - 1) // seq_len), contents.n_tokens, seed)
        self._documents = contents.require_documents("Packed")
        self._gap = int(not contents.separator_starts_document)
        self._recipe["pad_id"] = pad_id
        self._pieces_per_row, self._process, self._n_searched = 4.0, -1, 0

    @property
    def reads_blocks_to_locate(self) -> bool:
        return self._documents.needs_scan

    def _pack(self, block: int) -> NDArray[np.int32]:
        """The block's plan, as `pack_block` describes it."""
        start, n_pairs = block * self.block_tokens, int(self.pairs_in(block))
        ends, n_rows = self._documents.between(start, start + n_pairs) - start, -(-n_pairs // self.seq_len)
        plan = np.empty(5 * n_rows + 2 * len(ends) + 3, np.int32)
        return plan[: pack_block(ends, n_pairs, self._gap, self.seq_len, n_rows, plan)].copy()

    def _load_index_if_cheaper(self, n_blocks: int) -> None:
        """Loads a modest remote index whole, once searching it for blocks would have cost as much."""
        documents, self._n_searched = self._documents, self._n_searched + n_blocks
        if documents.is_remote and not documents.needs_scan and (key := documents.cache_key):
            count = documents.approximate_count
            if count <= _MOST_LOADED and count // _DOCUMENTS_PER_SEARCH + len(key.files) < self._n_searched:
                documents.offsets  # noqa: B018

    def _group(self, number: int) -> _Group:
        if self._process != os.getpid():  # first use, or a forked child, in which a lock may be held for ever
            self._groups: weakref.WeakValueDictionary[int, _Group] = weakref.WeakValueDictionary()
            self._recent: deque[_Group] = deque(maxlen=_RECENT_GROUPS)
            self._process = os.getpid()
        # Two threads may each make the same group. Both then work, and one is dropped.
        group = self._groups.get(number) or self._groups.setdefault(number, _Group(self.group_size))
        if group not in tuple(self._recent):
            self._recent.append(group)
        return group

    def _plans(self, places: Ints) -> tuple[Ints, list[_Group]]:
        """Returns the address of each row's plan, and the groups that keep those plans alive."""
        addresses, groups = np.empty(places.shape[1], np.int64), []
        for number in np.unique(places[GROUP]).tolist():
            where = np.flatnonzero(places[GROUP] == number)
            groups.append(group := self._group(number))
            turns = places[TURN, where]
            if not group.addresses[turns].all():
                with group.lock:
                    missing = group.addresses[turns] == 0
                    todo = dict(zip(turns[missing].tolist(), places[BLOCK, where[missing]].tolist(), strict=True))
                    self._load_index_if_cheaper(len(todo))
                    plans = in_parallel(self._pack, list(todo.values()), self._documents.threads)
                    group.plans += plans
                    group.addresses[list(todo)] = [plan.ctypes.data for plan in plans]
            addresses[where] = group.addresses[turns]
        return addresses, groups

    def prepare(self, row_numbers: Ints) -> Any:
        return self._plans(self.place(row_numbers))[1]

    def locate(self, sources: Ints, numbers: Ints) -> Pieces:
        places = self.place(numbers)
        addresses, _groups = self._plans(places)
        pieces = locate(locate_block_packed, self._recipe, places, addresses, int(len(numbers) * self._pieces_per_row))
        self._pieces_per_row = max(self._pieces_per_row, 1.25 * len(pieces) / max(1, len(numbers)))
        return pieces

    def rows_holding(self, start: int, stop: int, epoch: int) -> list[int]:
        """The sorted numbers of an epoch's rows that have an input in `[start, stop)`."""
        rows: set[int] = set()
        for block in range(start // self.block_tokens, (min(stop, self._n_pairs) - 1) // self.block_tokens + 1):
            plan = self._pack(block)
            first, bounds = int(plan[0]), plan[: plan[0]]
            starts = plan[first::2].astype(np.int64) + block * self.block_tokens
            places = first + 2 * np.flatnonzero((starts >= start) & (starts < stop))
            rows.update(
                self.row_number(block, row, epoch) for row in (np.searchsorted(bounds, places, "right") - 1).tolist()
            )
        return sorted(rows)
