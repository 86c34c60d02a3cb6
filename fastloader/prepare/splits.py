"""Divides the finished shards into train, val and test. Each split is a range of the shards, end to end."""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus import manifest as layout
from fastloader.corpus.records import BYTES, SKIPPED
from fastloader.errors import BadValueError, StorageError
from fastloader.io.folders import Folder
from fastloader.prepare.origins import integers_of, read_table
from fastloader.prepare.writer import Part

Shares = tuple[Fraction, Fraction]  # the fractions of the data for validation and for test


def check_shares(val: Any, test: Any) -> Shares:
    try:
        shares = Fraction(str(val)), Fraction(str(test))
        if min(shares) >= 0 and sum(shares) < 1:
            return shares
    except ValueError:
        pass
    raise BadValueError(
        f"val and test must each be at least 0 and add up to less than 1, but are {val!r} and {test!r}."
    )


def _split_starts(n: int, shares: Shares) -> tuple[int, int]:
    """Returns the indices at which the validation and test splits start, out of `n` items."""
    val, test = (max(1, math.floor(n * share)) if share else 0 for share in shares)
    return n - val - test, n - test


def read_file(home: Folder, entry: layout.ShardEntry, suffix: str) -> bytes:
    if (data := home.read(entry.file_name(suffix))) is None or len(data) != entry.sizes[suffix]:
        raise StorageError(
            f"{home.path / entry.file_name(suffix)} is missing or incomplete. Check that all workers write to the same "
            "place, then run it again."
        )
    return data


def read_offsets(home: Folder, entry: layout.ShardEntry) -> Ints:
    return np.frombuffer(read_file(home, entry, layout.OFFSETS), np.int64, offset=layout.OFFSETS_HEADER_BYTES)


class _Before(NamedTuple):
    """The counts up to some place in the shards."""

    documents: int = 0
    tokens: int = 0
    n_bytes: int = 0
    skipped: int = 0

    def plus(self, *counts: int) -> "_Before":
        return _Before(*(a + int(b) for a, b in zip(self, counts, strict=True)))


class _Shards:
    def __init__(self, home: Folder, parts: Sequence[Part]) -> None:
        self._home, self._parts = home, parts
        self.before = [_Before()]  # for each shard, and then the end
        for part in parts:
            entry = part.entry
            self.before.append(
                self.before[-1].plus(entry.n_documents, entry.n_tokens, entry.n_bytes, part.n_skipped + part.carried)
            )

    def before_document(self, document: int) -> _Before:
        i = bisect.bisect_right(self.before, document, key=lambda before: before.documents) - 1
        if (n := document - self.before[i].documents) == 0:
            return self.before[i]
        part = self._parts[i]
        table = read_table(read_file(self._home, part.entry, layout.ORIGINS), 0)
        n_bytes, skipped = (integers_of(table, column)[:n].sum() for column in (BYTES, SKIPPED))
        return self.before[i].plus(n, read_offsets(self._home, part.entry)[n], n_bytes, skipped + part.carried)

    def by_position(self, cuts: Sequence[int]) -> list[layout.Split]:
        """For a corpus of very few documents. One that is cut belongs to the splits on both sides."""
        starts = [self.before_document(document) for document in range(self.before[-1].documents + 1)]
        offsets, splits = [before.tokens for before in starts], []
        for start, stop in itertools.pairwise(cuts):
            first, end = bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)
            skipped = starts[end].skipped - starts[bisect.bisect_left(offsets, start)].skipped
            splits.append(layout.Split(end - first, stop - start, skipped, {}, None, first, start))
        return splits


def _between(start: _Before, stop: _Before) -> layout.Split:
    n_documents, n_tokens, n_bytes, skipped = (b - a for a, b in zip(start, stop, strict=True))
    return layout.Split(n_documents, n_tokens, skipped, {}, n_bytes, start.documents, start.tokens)


def make_splits(
    home: Folder, parts: Sequence[Part], shares: Shares, split_by: str, *, pairs: bool = False
) -> tuple[dict[str, layout.Split], str]:
    """Returns the splits and the method used, which is "position" if "order" has too few documents.

    `parts` are sorted by label. A skipped record is counted in the split of the next document, if there is one.
    With `pairs`, every split starts at an even document.
    """
    shards = _Shards(home, parts)
    total = shards.before[-1]
    if split_by == "hash":
        edges = [shards.before[bisect.bisect_left(parts, label, key=lambda part: part.label)] for label in range(4)]
        splits = list(itertools.starmap(_between, itertools.pairwise(edges)))
    elif (starts := _split_starts(total.documents // (unit := 1 + pairs), shares))[0] >= 1:
        edges = [shards.before_document(unit * start) for start in (0, *starts, total.documents // unit)]
        splits = list(itertools.starmap(_between, itertools.pairwise(edges)))
    elif pairs:
        raise BadValueError(
            f"There are too few preference pairs to split ({total.documents // 2}). Add more, or pass val=0 and test=0."
        )
    elif (starts := _split_starts(total.tokens, shares))[0] >= 1:
        splits, split_by = shards.by_position([0, *starts, total.tokens]), "position"
    else:
        raise BadValueError(
            f"The inputs contain {total.tokens} tokens, too few to split. Add text, or pass val=0 and test=0."
        )
    named = zip(layout.SPLITS, splits, (1, *shares), strict=True)
    return {name: split for name, split, share in named if share}, split_by
