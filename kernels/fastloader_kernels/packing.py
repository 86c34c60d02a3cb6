"""Packs with random access: builds an index of a corpus's pieces, and looks up the pieces of any row in it.

A document yields *full* pieces of `seq_len` pairs from its start, and at most one shorter *remainder*.
The pieces of one length are a *class*, ranked in corpus order. The index costs 4.5 bytes a document:

- `order` lists the documents that have a remainder, sorted by its length; `classes` says where each
  length starts in it.
- Full pieces are not listed. `full_before` counts the full pieces before every 16th document. For each full piece that
  is left out because it is wholly masked, `kept_before_masked` has the number of kept full pieces before it.

Where all documents but the last have one length, `doc_len`, arithmetic replaces `order` and `full_before`. `offsets`
then describes just two documents, an ordinary one and the last.

All lengths, including `seq_len`, count pairs. Without `shift`, a row holds tokens instead, so a piece or row of length
`n` has `n + 1` slots. With `align`, a piece's slots are rounded up to a multiple of it. In this module, `shift` and
`align` affect only which pieces go into a row together.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._compile import ZERO, AnyIntsOut, Flags, Ints, IntsOut, helper, kernel, lean_kernel
from fastloader_kernels._machine import array_at, pointer, prefetch
from fastloader_kernels.binpack import COUNT, FIRST_RANK, FIRST_ROW, FIRST_RUN, LENGTH, pack_histogram
from fastloader_kernels.order import derive_key, permute_each
from fastloader_kernels.pieces import NO_PIECES, PiecesOut, Recipes, emit, last_at_most, make_recipe

OVERFLOWS = ("split", "truncate", "drop")
_SPLIT, _TRUNCATE, _DROP = range(3)
STRIDE = 16
_AHEAD = 32  # how many pieces early a document's offset is prefetched


@helper
def pairs_of(offsets: Ints, document: int, separator_starts_document: int) -> int:
    """Counts a document's pairs. If separators start documents, its last target is the next document's separator."""
    start, stop = offsets[document], offsets[document + 1]
    extra = 1 if separator_starts_document and stop < offsets[len(offsets) - 1] else 0
    return stop - start - 1 + extra if stop > start else 0


@helper
def _cut(pairs: int, seq_len: int, overflow: int) -> tuple[int, int]:
    """Returns the number of full pieces in a document of `pairs` pairs, and the length of its remainder."""
    if overflow == _SPLIT:
        full = pairs // seq_len
        return full, pairs - full * seq_len
    if pairs < seq_len:
        return 0, pairs
    return (1 if pairs == seq_len or overflow == _TRUNCATE else 0), 0


@kernel
def cut_documents(
    offsets: Ints,
    first: int,
    seq_len: int,
    overflow: int,
    separator_starts_document: int,
    full: IntsOut,
    remainders: IntsOut,
) -> None:
    """Writes the number of full pieces and the remainder's length for each document from `first` on."""
    for i in range(len(full)):
        full[i], remainders[i] = _cut(pairs_of(offsets, first + i, separator_starts_document), seq_len, overflow)


@lean_kernel
def _count(
    offsets: Ints,
    overflow: int,
    separator_starts_document: int,
    keep_remainder: Flags,
    histogram: IntsOut,
    full_before: IntsOut,
) -> tuple[int, int, int, int, int]:
    """Fills the histogram and `full_before`. Returns the totals, in the order of `Plan.totals`."""
    seq_len = len(histogram) - 1
    all_pairs = excess = n_long = n_empty = n_single = n_full = 0
    for document in range(len(offsets) - 1):
        if document % STRIDE == 0:
            full_before[document // STRIDE] = n_full
        pairs = pairs_of(offsets, document, separator_starts_document)
        full, remainder = _cut(pairs, seq_len, overflow)
        n_full += full
        if len(keep_remainder) == 0 or keep_remainder[document]:
            histogram[remainder] += 1
        all_pairs += pairs
        excess += pairs - full * seq_len - remainder
        n_long += pairs > seq_len
        if pairs == 0:
            n_empty += offsets[document + 1] == offsets[document]
            n_single += offsets[document + 1] != offsets[document]
    histogram[0] = 0
    histogram[seq_len] = n_full
    return all_pairs, excess, n_long, n_empty, n_single


@lean_kernel
def _sort(
    offsets: Ints,
    overflow: int,
    separator_starts_document: int,
    keep_remainder: Flags,
    cursors: IntsOut,
    order: AnyIntsOut,
) -> None:
    seq_len = len(cursors) - 2
    for document in range(len(offsets) - 1):
        _, remainder = _cut(pairs_of(offsets, document, separator_starts_document), seq_len, overflow)
        if remainder and (len(keep_remainder) == 0 or keep_remainder[document]):
            order[cursors[remainder]] = document
            cursors[remainder] += 1


@dataclass(frozen=True, repr=False)
class Plan:
    """Records which pieces go into each row of an epoch. Only `n_rows`, `fill` and `recipe` are public."""

    offsets: NDArray[np.int64]
    seq_len: int
    overflow: str
    separator_starts_document: bool
    max_segments: int | None
    patterns: NDArray[np.int64]
    runs: NDArray[np.int64]
    classes: NDArray[np.int64]
    order: NDArray[Any]
    full_before: NDArray[np.int64]
    kept_before_masked: NDArray[np.int64]
    totals: NDArray[np.int64]  # pairs; pairs lost to overflow; long, empty and one-token documents
    doc_len: int = 0
    n_documents: int = 0  # set only if `doc_len` is

    def __repr__(self) -> str:
        pieces = int(self.classes[-1])
        return f"Plan({pieces:,} pieces in {self.n_rows:,} rows of {self.seq_len:,}, {self.fill:.1%} full)"

    @property
    def n_rows(self) -> int:
        return int(self.patterns[-1, FIRST_ROW])

    @property
    def kept(self) -> int:
        return int(np.diff(self.classes) @ np.arange(self.seq_len + 1))

    @property
    def fill(self) -> float:
        """The fraction of an epoch's slots that hold a pair."""
        return self.kept / max(1, self.n_rows * self.seq_len)

    def settings(self, shuffle: bool = True) -> dict[str, Any]:
        arrays = ("offsets", "patterns", "runs", "classes", "order", "full_before", "kept_before_masked")
        own = {
            name: getattr(self, name)
            for name in ("seq_len", "separator_starts_document", "doc_len", "n_documents", *arrays)
        }
        policy = OVERFLOWS.index(self.overflow)
        own |= {"overflow": policy, "order_width": self.order.itemsize, "shuffle": shuffle}
        return {"rows_per_epoch": self.n_rows, **own}

    def recipe(self, seed: int, pad_id: int) -> NDArray[Any]:
        """Returns the recipe for `locate_packed`. It holds addresses, so it is valid only while this plan is alive."""
        return make_recipe({"seed": seed, "pad_id": pad_id, **self.settings()})


def build_index(
    offsets: Ints,
    seq_len: int,
    overflow: str,
    separator_starts_document: bool,
    max_segments: int | None,
    keep_remainder: Flags,
    masked_piece_ranks: Ints,
    shift: bool = True,
    align: int = 1,
) -> dict[str, Any]:
    """Builds the arrays of a `Plan`.

    `keep_remainder` says for each document whether to pack its remainder, or is empty to pack them all.
    `masked_piece_ranks` holds the sorted ranks of the full pieces to leave out.
    """
    n_documents, policy = len(offsets) - 1, OVERFLOWS.index(overflow)
    histogram = np.zeros(seq_len + 1, np.int64)
    full_before = np.empty(-(-n_documents // STRIDE), np.int64)
    totals = np.array(
        _count(offsets, policy, separator_starts_document, keep_remainder, histogram, full_before), np.int64
    )
    histogram[seq_len] -= len(masked_piece_ranks)
    arrays = _pack_classes(histogram, max_segments, shift, align)
    order = np.empty(arrays["classes"][seq_len], np.uint32 if n_documents <= 1 << 32 else np.int64)
    _sort(offsets, policy, separator_starts_document, keep_remainder, arrays["classes"].copy(), order)
    kept_before_masked = masked_piece_ranks - np.arange(len(masked_piece_ranks))
    return {
        **arrays,
        "order": order,
        "full_before": full_before,
        "kept_before_masked": kept_before_masked,
        "totals": totals,
    }


def _pack_classes(histogram: Ints, max_segments: int | None, shift: bool, align: int) -> dict[str, Any]:
    classes, extra = np.concatenate([[0], np.cumsum(histogram)]), int(not shift)
    patterns, runs = pack_histogram(np.pad(histogram, (extra, 0)), max_segments, align)
    runs[:, LENGTH] -= extra
    return {"patterns": patterns, "runs": runs, "classes": classes}


def plan_equal_lengths(
    n_tokens: int,
    doc_len: int,
    seq_len: int,
    overflow: str,
    separator_starts_document: bool,
    max_segments: int | None,
    shift: bool,
    align: int,
) -> Plan:
    """Plans the same rows as `build_index`, in constant time and memory. Requires `n_tokens > doc_len`."""
    n_documents = -(-n_tokens // doc_len)
    offsets = np.array([0, doc_len, n_tokens - (n_documents - 2) * doc_len])

    def count(own: Ints) -> Ints:
        histogram, policy = np.zeros(seq_len + 1, np.int64), OVERFLOWS.index(overflow)
        totals = _count(own, policy, separator_starts_document, np.empty(0, bool), histogram, np.empty(1, np.int64))
        return np.append(histogram, totals)

    last = count(offsets[1:])
    counts = (count(offsets) - last) * (n_documents - 1) + last
    arrays = _pack_classes(counts[: seq_len + 1], max_segments, shift, align)
    arrays |= dict.fromkeys(("order", "full_before", "kept_before_masked"), offsets[:0])
    settings = seq_len, overflow, separator_starts_document, max_segments
    return Plan(offsets, *settings, **arrays, totals=counts[seq_len + 1 :], doc_len=doc_len, n_documents=n_documents)


@helper
def _equal_piece_start(recipe: Any, offsets: Ints, length: int, rank: int) -> Any:
    """`_piece_start` for a plan with `doc_len`."""
    seq_len, last, leading = recipe["seq_len"], recipe["n_documents"] - 1, recipe["separator_starts_document"]
    full, remainder = _cut(pairs_of(offsets, ZERO, leading), seq_len, recipe["overflow"])
    if length < seq_len:
        document = rank if length == remainder else last
        return document * recipe["doc_len"] + pairs_of(offsets, ZERO + (document == last), leading) - length
    document = rank // full if rank < full * last else last
    return document * recipe["doc_len"] + (rank - document * full) * seq_len


@helper
def _look_up(recipe: Any, length: int, rank: int) -> Any:
    """Returns the document of a remainder that `order` lists, and otherwise `rank`. `_piece_start` takes the result."""
    if recipe["doc_len"] or length == recipe["seq_len"]:
        return rank
    at = array_at(recipe["classes_at"], length + 1, np.int64)[length] + rank
    if recipe["order_width"] == 4:
        return np.int64(array_at(recipe["order_at"], at + 1, np.uint32)[at])
    return array_at(recipe["order_at"], at + 1, np.int64)[at]


@helper
def _piece_start(recipe: Any, length: int, rank: int) -> Any:
    """Returns the corpus position of a piece of this length. `rank` has been through `_look_up`."""
    offsets, seq_len = array_at(recipe["offsets_at"], recipe["n_offsets"], np.int64), recipe["seq_len"]
    if recipe["doc_len"]:
        return _equal_piece_start(recipe, offsets, length, rank)
    if length < seq_len:
        return offsets[rank] + pairs_of(offsets, rank, recipe["separator_starts_document"]) - length
    rank += last_at_most(array_at(recipe["kept_before_masked_at"], recipe["n_kept_before_masked"], np.int64), rank) + 1
    full_before = array_at(recipe["full_before_at"], recipe["n_full_before"], np.int64)
    entry = last_at_most(full_before, rank)
    rank, owner = rank - full_before[entry], entry * STRIDE
    while True:
        full, _ = _cut(pairs_of(offsets, owner, recipe["separator_starts_document"]), seq_len, recipe["overflow"])
        if rank < full:
            return offsets[owner] + rank * seq_len
        rank, owner = rank - full, owner + 1


@helper
def shuffle_rows(recipes: Recipes, sources: Ints, rows: Ints) -> Any:
    """Applies each epoch's shuffle. `result[0, i]` is row `i`'s index before it, and `[1, i]` its epoch's key."""
    work = np.empty((3, len(rows)), np.int64)
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        size = recipe["rows_per_epoch"]
        work[0, i], work[1, i] = rows[i] % size, derive_key(recipe["seed"], rows[i] // size)
        work[2, i] = size if recipe["shuffle"] else 1
    permute_each(work[0], work[2], work[1])
    return work


@helper
def _pattern_of(recipe: Any, row: int) -> tuple[Any, int]:
    """Returns the runs of the pattern that a plan's row follows, and the row's index within that pattern."""
    patterns = numba.carray(pointer(recipe["patterns_at"]), (recipe["n_patterns"], 2), np.int64)
    runs = numba.carray(pointer(recipe["runs_at"]), (recipe["n_runs"], 3), np.int64)
    pattern = last_at_most(patterns[:, FIRST_ROW], row)
    return runs[patterns[pattern, FIRST_RUN] : patterns[pattern + 1, FIRST_RUN]], row - patterns[pattern, FIRST_ROW]


@kernel
def sum_squared_lengths(recipes: Recipes, sources: Ints, rows: Ints, lead: int, out: IntsOut) -> None:
    """Adds `(lead + length) ** 2` to `out[i]` for each piece of row `i`, without locating the pieces."""
    shuffled = shuffle_rows(recipes, sources, rows)
    for i in range(len(rows)):
        runs, _ = _pattern_of(recipes[sources[i]], shuffled[0, i])
        for run in range(len(runs)):
            out[i] += runs[run, COUNT] * (lead + runs[run, LENGTH]) * (lead + runs[run, LENGTH])


@kernel
def locate_packed(recipes: Recipes, sources: Ints, rows: Ints, pieces: PiecesOut) -> int:
    """Writes the pieces of each packed row, longest first, and returns their number.

    With the recipe's `numbers_only`, `start` holds the piece's number instead, which is much quicker to find.
    """
    shuffled, n = shuffle_rows(recipes, sources, rows), NO_PIECES
    work = np.empty((3, len(pieces)), np.int64)  # each piece's rank (shuffled below), class size and class key
    for i in range(len(rows)):
        recipe = recipes[sources[i]]
        classes = array_at(recipe["classes_at"], recipe["seq_len"] + 2, np.int64)
        runs, row = _pattern_of(recipe, shuffled[0, i])
        for run in range(len(runs)):
            length, count = runs[run, LENGTH], runs[run, COUNT]
            size, class_key = classes[length + 1] - classes[length], derive_key(np.uint64(shuffled[1, i]), length)
            first = runs[run, FIRST_RANK] + row * count
            for slot in range(first, first + count):
                if n < len(pieces):
                    work[0, n], work[1, n], work[2, n] = slot, size if recipe["shuffle"] else 1, class_key
                n = emit(pieces, n, recipe, i, classes[length], length, 0)
    written = n if n < len(pieces) else len(pieces)
    permute_each(work[0, :written], work[1], work[2])
    for j in range(written):  # each piece takes two reads that miss the cache. In loops of their own, they overlap
        recipe, k = recipes[sources[pieces[j]["row"]]], j + _AHEAD if j + _AHEAD < written else j
        prefetch(recipe["order_at"] + recipe["order_width"] * (pieces[k]["start"] - recipe["base"] + work[0, k]))
        if not recipe["numbers_only"]:
            work[0, j] = _look_up(recipe, pieces[j]["length"], work[0, j])
    for j in range(written):
        recipe = recipes[sources[pieces[j]["row"]]]
        prefetch(recipe["offsets_at"] + 8 * work[0, j + _AHEAD if j + _AHEAD < written else j])
        if recipe["numbers_only"]:
            pieces[j]["start"] += work[0, j]
        else:
            pieces[j]["start"] = recipe["base"] + _piece_start(recipe, pieces[j]["length"], work[0, j])
    return n


@kernel
def list_marked_pieces(recipes: Recipes, marks: Flags, starts: IntsOut, stops: IntsOut) -> None:
    """Writes the range of pairs that each marked piece covers.

    Pieces are numbered by class and then by rank, as with `numbers_only`. In this order, each lookup reads memory that
    the previous one just read.
    """
    recipe, n = recipes[0], 0
    classes = array_at(recipe["classes_at"], recipe["seq_len"] + 2, np.int64)
    for length in range(1, recipe["seq_len"] + 1):
        for number in range(classes[length], classes[length + 1]):
            if marks[number]:
                starts[n] = _piece_start(recipe, length, _look_up(recipe, length, number - classes[length]))
                stops[n], n = starts[n] + length, n + 1
