"""Divides the finished shards into train, val and test. Each split is a range of the shards, end to end."""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus import manifest as prepared
from fastloader.corpus.records import BYTES, SKIPPED
from fastloader.errors import BadValueError, StorageError
from fastloader.io.folders import Folder
from fastloader.prepare.origins import integers_of, read_table
from fastloader.prepare.writer import WrittenShard

Fractions = tuple[Fraction, Fraction]  # the fractions of the data for validation and for test


def check_fractions(val: Any, test: Any) -> Fractions:
    try:
        fractions = Fraction(str(val)), Fraction(str(test))
        if min(fractions) >= 0 and sum(fractions) < 1:
            return fractions
    except ValueError:
        pass
    raise BadValueError(
        f"val and test must each be at least 0 and add up to less than 1, but are {val!r} and {test!r}."
    )


def _split_starts(n: int, fractions: Fractions) -> tuple[int, int]:
    """Returns the indices at which the validation and test splits start, out of `n` items."""
    val, test = (max(1, math.floor(n * fraction)) if fraction else 0 for fraction in fractions)
    return n - val - test, n - test


def read_file(home: Folder, entry: prepared.ShardEntry, suffix: str) -> bytes:
    if (data := home.read(entry.file_name(suffix))) is None or len(data) != entry.sizes[suffix]:
        raise StorageError(
            f"{home.path / entry.file_name(suffix)} is missing or incomplete. Check that all workers write to the same "
            "place, then run it again."
        )
    return data


def read_offsets(home: Folder, entry: prepared.ShardEntry) -> Ints:
    return np.frombuffer(read_file(home, entry, prepared.OFFSETS), np.int64, offset=prepared.OFFSETS_HEADER_BYTES)


class _Before(NamedTuple):
    """The totals of everything before some document of the concatenated shards."""

    documents: int = 0
    tokens: int = 0
    n_bytes: int = 0
    skipped: int = 0

    def plus(self, *counts: int) -> "_Before":
        return _Before(*(a + int(b) for a, b in zip(self, counts, strict=True)))


class _Shards:
    """Finds the totals before any document. It reads a shard only if the document lies inside it."""

    def __init__(self, home: Folder, parts: Sequence[WrittenShard]) -> None:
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
        table = read_table(read_file(self._home, part.entry, prepared.ORIGINS), 0)
        n_bytes, skipped = (integers_of(table, column)[:n].sum() for column in (BYTES, SKIPPED))
        return self.before[i].plus(n, read_offsets(self._home, part.entry)[n], n_bytes, skipped + part.carried)

    def by_position(self, cuts: Sequence[int]) -> list[prepared.Split]:
        """Splits at token positions, for a corpus of very few documents. A cut document counts on both sides."""
        starts = [self.before_document(document) for document in range(self.before[-1].documents + 1)]
        offsets, splits = [before.tokens for before in starts], []
        for start, stop in itertools.pairwise(cuts):
            first, end = bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)
            skipped = starts[end].skipped - starts[bisect.bisect_left(offsets, start)].skipped
            splits.append(prepared.Split(end - first, stop - start, skipped, {}, None, first, start))
        return splits


def _between(start: _Before, stop: _Before) -> prepared.Split:
    n_documents, n_tokens, n_bytes, skipped = (b - a for a, b in zip(start, stop, strict=True))
    return prepared.Split(n_documents, n_tokens, skipped, {}, n_bytes, start.documents, start.tokens)


def make_splits(
    home: Folder, parts: Sequence[WrittenShard], fractions: Fractions, split_by: str, *, pairs: bool = False
) -> tuple[dict[str, prepared.Split], str]:
    """Returns the splits and the method used, which is "position" if "order" has too few documents.

    `parts` are sorted by label. A skipped record is counted in the split of the next document, if there is one.
    With `pairs`, every split starts at an even document.
    """
    shards = _Shards(home, parts)
    total = shards.before[-1]
    if split_by == "hash":
        edges = [shards.before[bisect.bisect_left(parts, label, key=lambda part: part.label)] for label in range(4)]
        splits = list(itertools.starmap(_between, itertools.pairwise(edges)))
    elif (starts := _split_starts(total.documents // (unit := 1 + pairs), fractions))[0] >= 1:
        edges = [shards.before_document(unit * start) for start in (0, *starts, total.documents // unit)]
        splits = list(itertools.starmap(_between, itertools.pairwise(edges)))
    elif pairs:
        raise BadValueError(
            f"There are too few preference pairs to split ({total.documents // 2}). Add more, or pass val=0 and test=0."
        )
    elif (starts := _split_starts(total.tokens, fractions))[0] >= 1:
        splits, split_by = shards.by_position([0, *starts, total.tokens]), "position"
    else:
        raise BadValueError(
            f"The inputs contain {total.tokens} tokens, too few to split. Add text, or pass val=0 and test=0."
        )
    named = zip(prepared.SPLITS, splits, (1, *fractions), strict=True)
    return {name: split for name, split, fraction in named if fraction}, split_by
