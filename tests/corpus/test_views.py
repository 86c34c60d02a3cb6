"""`select`, `concatenate`, `read` and subclasses, against corpora copied from the same documents."""

import dataclasses
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.samplers.packed import planning
from helpers import assert_same, counting, documents_of, epoch, refuses, take, through_json

BLOCKS = fl.BlockShuffle(block_tokens=12, width=3)
SAMPLERS = [
    lambda c: fl.Windows(c, 5, pad=True, segments=True, seed=3),
    lambda c: fl.Windows(c, 3, shuffle=BLOCKS),
    lambda c: fl.RandomWindows(c, 4, within_documents=True),
    lambda c: fl.Packed(c, 6, overflow="split", max_segments=3),
    lambda c: fl.Packed(c, 6, shuffle=True if c.has_loss_mask else BLOCKS, overflow="split"),
    lambda c: fl.Streams(c, 4, 3, stream_len=6, reset_at_documents=True),
    lambda c: fl.Mix({"a": fl.Windows(c, 4), "b": fl.Windows(counting(50), 4)}, {"a": 3, "b": 1}),
]


class Batched(fl.Corpus):
    def __init__(self, tokens, offsets, mask=None):
        self.values, self.mask, self.document_offsets, self.calls = tokens, mask, offsets, []
        self.n_tokens, self.dtype, self.has_loss_mask, self.eos_id = len(tokens), tokens.dtype, mask is not None, 0

    def read(self, starts, counts):
        self.calls.append(int(counts.sum()))
        return np.concatenate([self.values[start : start + n] for start, n in zip(starts, counts, strict=True)])

    def loss_mask(self, start, stop):
        return super().loss_mask(start, stop) if self.mask is None else self.mask[start:stop]


def stored(kind, folder, tokens, offsets, mask):
    if kind == "arrays":
        return fl.Corpus.from_arrays(tokens, offsets, mask)
    if kind == "subclass":
        return Batched(tokens, offsets, mask)
    middle = offsets[len(offsets) // 2]  # two datatrove shards, unless one would be empty
    cuts = [0, middle, len(tokens)] if 0 < middle < len(tokens) else [0, len(tokens)]
    for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
        tokens[start:stop].tofile(folder / f"{i}.ds")
        ends = offsets[1:][((offsets[1:] > start) | (i == 0)) & (offsets[1:] <= stop)]
        (ends - start).tofile(folder / f"{i}.ds.index")
        if mask is not None:
            mask[start:stop].tofile(folder / f"{i}.ds.loss")
    return fl.open_corpus(folder, read=kind)


@st.composite
def views(draw, folders, depth=3):
    """A corpus, and its documents as lists of (token, learned)."""
    step = draw(st.sampled_from(["store", "select", "concatenate", "split"] if depth else ["store"]))
    if step == "store":
        offsets = np.cumsum([0, *draw(st.lists(st.integers(0, 12), max_size=8)), 9])
        dtype, first = draw(st.sampled_from([(np.uint16, 0), (np.uint16, 1000), (np.uint32, 70_000)]))
        tokens = np.arange(first, first + offsets[-1], dtype=dtype)
        mask = tokens % 5 > 0 if draw(st.integers(0, 3)) == 0 else None
        kind = draw(st.sampled_from(["arrays", "subclass", "mmap", "pread"]))
        pairs = list(zip(tokens.tolist(), [True] * len(tokens) if mask is None else mask.tolist(), strict=True))
        documents = [pairs[a:b] for a, b in itertools.pairwise(offsets)]
        return stored(kind, folders.mktemp("view"), tokens, offsets, mask), documents
    if step == "concatenate":
        parts = draw(st.lists(views(folders, depth - 1), min_size=1, max_size=3))
        return fl.concatenate(part for part, _ in parts), [document for _, own in parts for document in own]
    corpus, documents = draw(views(folders, depth - 1))
    n, longest = len(documents), max(range(len(documents)), key=lambda i: len(documents[i]))
    if step == "split":
        ends = np.cumsum([len(document) for document in documents])
        before = int(np.sum(ends <= ends[-1] // 2))
        if n < 2 or not before or not ends[before - 1]:
            return corpus, documents
        side = int(longest >= before)
        return corpus.split(0.5)[side], [documents[:before], documents[before:]][side]
    form = draw(st.sampled_from(["ids", "range", "reversed", "bools"]))
    if form == "ids":
        chosen = ids = draw(st.permutations([longest, *draw(st.lists(st.integers(0, n - 1), max_size=9))]))
    elif form == "bools":
        chosen = [i == longest or draw(st.booleans()) for i in range(n)]
        ids = np.flatnonzero(chosen)
    else:
        ids = range(draw(st.integers(0, longest)), draw(st.integers(longest + 1, n)))
        chosen = ids = ids[::-1] if form == "reversed" else ids
    return corpus.select(chosen), [documents[i] for i in ids]


@settings(max_examples=120)
@given(data=st.data())
def test_a_view_gives_the_rows_of_a_copy(tmp_path_factory, data):
    view, documents = data.draw(views(tmp_path_factory))
    if data.draw(st.booleans()):
        view = pickle.loads(pickle.dumps(view))
    tokens, mask = (np.array([pair[i] for document in documents for pair in document]) for i in range(2))
    offsets = np.cumsum([0, *map(len, documents)])
    copy = fl.Corpus.from_arrays(tokens, offsets, mask if view.has_loss_mask else None)
    assert view.n_documents == len(documents) and view.document(-1).tolist() == [token for token, _ in documents[-1]]

    make = data.draw(st.sampled_from(SAMPLERS))
    ours, theirs = (fl.Loader(make(corpus), 3, output="numpy") for corpus in (view, copy))
    for step in 0, 1, 2, 17:
        assert_same(ours.batch_at(step), theirs.batch_at(step))
        assert ours.explain(step) == theirs.explain(step)
    source = "a" if isinstance(ours.sampler, fl.Mix) else None
    for document in range(len(documents)):
        assert ours.find(document, epoch=1, source=source) == theirs.find(document, epoch=1, source=source)

    assert_same(view.document_offsets, offsets)
    assert_same(view.loss_mask(0, view.n_tokens), mask)
    starts = data.draw(st.lists(st.integers(0, len(tokens) - 3), min_size=1, max_size=5))
    counts = np.arange(len(starts)) % 4
    read = view.read(np.array(starts), counts)
    assert read.dtype == view.dtype
    assert read.tolist() == [t for start, n in zip(starts, counts, strict=True) for t in tokens[start : start + n]]


def test_views_keep_leading_separators_and_equal_lengths():
    corpus = fl.Corpus.from_arrays([9, 1, 2, 9, 3, 9, 4, 5], bos_id=9)
    for view in corpus.select([2, 0]), fl.concatenate([corpus.select([2]), corpus.select([0])]):
        copy = fl.Corpus.from_arrays([9, 4, 5, 9, 1, 2], bos_id=9)
        assert_same(epoch(fl.Packed(view, 8)), epoch(fl.Packed(copy, 8)))
    equal = counting(40, doc_len=10)
    assert equal.select([3, 1]).doc_len == fl.concatenate([equal, equal]).doc_len == 10


def state_of(corpus):
    return through_json(iter(fl.Loader(fl.Windows(corpus, 1), 1, output="numpy", start_step=1)).get_state())


def test_one_document_of_millions_changes_the_identity():
    corpus = fl.Corpus.from_arrays(np.zeros(8_000_000, np.uint8), doc_len=2)  # so no sample can tell
    ids = np.arange(0, 4_000_000, 2)
    other = ids.copy()
    other[1_234_567] += 1
    a, b = corpus.select(ids), corpus.select(other)
    for wrap in (
        lambda c: c,
        lambda c: c.split(0.9)[0],
        lambda c: fl.concatenate([corpus, c]),
        lambda c: c.select(range(7, 1_500_000)),
    ):
        with refuses(ValueError, "corpus.selection"):
            iter(fl.Loader(fl.Windows(wrap(b), 1), 1, output="numpy")).set_state(state_of(wrap(a)))
    assert state_of(corpus.select(range(5, 50))) != state_of(corpus.select(range(6, 51)))


def test_the_identity_does_not_depend_on_how_a_selection_is_written():
    corpus, ids = documents_of([3] * 9), np.arange(9)
    for forms in (
        [range(2, 6), [2, 3, 4, 5], (ids > 1) & (ids < 6)],
        [range(0, 9, 2), ids[::2].astype("u1"), ids % 2 == 0],
    ):
        first, *others = (state_of(corpus.select(form)) for form in forms)
        assert others == [first, first]


def test_swapping_two_of_many_parts_changes_the_identity():
    parts = [fl.Corpus.from_arrays(np.full(1000, i)) for i in range(103)]
    swapped = [parts[0], parts[2], parts[1], *parts[3:]]
    assert state_of(fl.concatenate(parts)) != state_of(fl.concatenate(swapped))


def test_later_changes_to_the_ids_do_not_reach_the_view():
    ids = np.array([2, 0], np.uint32)
    view = documents_of([1, 2, 3]).select(ids)
    ids[:] = 1
    assert view.tokens(0, 4).tolist() == [3, 4, 5, 0]
    with pytest.raises(ValueError, match="read-only"):
        view.document_offsets[1] = 99


def test_bad_selections_and_concatenations(tmp_path):
    corpus = documents_of([3, 0, 4])
    for given_, kind, words in [
        ([0, 3], IndexError, ["no document 3", "0 to 2"]),
        ([-1], IndexError, ["no document -1"]),
        (range(1, 4), IndexError, ["no document 3"]),
        (np.array([2**63], np.uint64), IndexError, [2**63]),
        ([True, False], ValueError, ["2 bools", "3 documents"]),
        ([], ValueError, ["empty"]),
        (range(2, 2), ValueError, ["empty"]),
        ([False] * 3, ValueError, ["empty"]),
        ([1, 1], ValueError, ["all empty"]),
        ([0.0], TypeError, ["float64"]),
        ({0, 2}, TypeError, ["{0, 2}"]),
        (1, TypeError, ["got 1"]),
        ([[0], [1, 2]], TypeError, ["flat"]),
        (np.where([True, False]), TypeError, ["flatnonzero"]),
        (np.ma.array([0, 2], mask=[False, True]), ValueError, ["masked"]),
        (range(10**20), IndexError, ["no document"]),
    ]:
        with refuses(kind, *words):
            corpus.select(given_)
    with refuses(ValueError, "select()", "eos_id="):
        counting(9).select([0])

    np.arange(9, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    as_bytes, as_gpt2 = (fl.open_corpus(path, tokenizer=name) for name in ("bytes", "gpt2"))
    with refuses(ValueError, "'bytes'", "'gpt2'"):
        fl.concatenate([as_bytes, corpus, as_gpt2])
    assert fl.concatenate([corpus, as_bytes]).decode([104, 105]) == "hi"
    with refuses(ValueError, "part 1", "a.bin", "eos_id="):
        fl.Packed(fl.concatenate([corpus, as_bytes]), 4)
    with refuses(ValueError, "a.bin", "starts each document"):
        fl.concatenate([corpus, fl.open_corpus(path, bos_id=0)])
    for given_, kind in ([], ValueError), (corpus, TypeError), ([str(path)], TypeError):
        with refuses(kind):
            fl.concatenate(given_)
    wide = fl.concatenate([corpus, fl.Corpus.from_arrays(np.array([2**64 - 1], np.uint64))])
    with refuses(ValueError, 2**64 - 1):
        wide.tokens(0, 8)
    with refuses(ValueError, "Token 7", "int32"):
        epoch(fl.Windows(fl.concatenate([corpus, fl.Corpus.from_arrays([2**40])]), 7))


def test_bad_ranges():
    for starts, counts in ([0, 8], [1, 3]), ([-1], [1]), ([1], [-1]), ([2**62], [2**62]):
        with refuses(IndexError, "[0, 10)"):
            counting(10).read(starts, counts)
    with refuses(ValueError, "one count"):
        counting(10).read([1, 2], [1])
    assert counting(10).read([], []).tolist() == []


def test_the_plans_of_views_are_cached_apart(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(planning, "_CACHE_DOCUMENTS", 0)
    fl.write_corpus(tmp_path, [np.arange(n) for n in (3, 9, 5, 14, 2, 7)])

    def all_rows():
        corpus = fl.open_corpus(tmp_path)
        a, b = corpus.select([0, 3, 5]), corpus.select([1, 3, 5])
        found = [corpus, a, b, corpus.select(range(3)), a.select([2, 1]), b.select([2, 0])]
        return [epoch(fl.Packed(view, 8)) for view in [*found, fl.concatenate([a, b]), fl.concatenate([b, a])]]

    expected = all_rows()
    assert len(list(cache_dir.iterdir())) == len(expected)
    monkeypatch.setattr(planning, "build_index", None)
    assert_same(all_rows(), expected)


def test_a_selection_takes_40_bytes_a_document_and_a_range_almost_nothing():
    n = 2_000_000
    corpus = fl.Corpus.from_arrays(np.zeros(2 * n, np.uint8), np.arange(0, 2 * n + 1, 2))
    fl.Windows(corpus.select([1, 0]), 2, segments=True).rows([0])
    for chosen, most in (np.random.default_rng(0).permutation(n), 40 * n), (range(5, n), n // 10):
        tracemalloc.start()
        view = corpus.select(chosen)
        fl.Windows(view, 2, segments=not isinstance(chosen, range)).rows([0])
        assert view.document(view.n_documents - 1).tolist() == [0, 0]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= most


def test_a_subclass_with_offsets_is_never_scanned_and_gets_one_read_a_batch():
    corpus = Batched(np.arange(100_000), np.arange(0, 100_001, 50))
    halves = fl.concatenate([corpus.select(range(1000, 2000)), corpus.select(range(998, 0, -2))])
    for sampler in fl.Packed(corpus, 128), fl.Packed(halves, 128, shuffle=BLOCKS), fl.Windows(halves, 64):
        assert corpus.calls == []
        assert len(list(fl.Loader(sampler, 16, stop_step=5, output="numpy"))) == len(corpus.calls) == 5
        assert max(corpus.calls) < 2 * 16 * 128
        corpus.calls.clear()


def test_what_a_subclass_returns_is_checked():
    corpus = Batched(np.arange(20), [0, 30])
    with refuses(ValueError, "document_offsets of the Batched", "20 tokens"):
        fl.Packed(corpus, 4)
    corpus.read = lambda starts, counts: np.arange(3)
    with refuses(ValueError, "read(starts, counts)", "returned 3 ids"):
        epoch(fl.Windows(corpus, 4))


def test_a_subclass_may_have_its_own_names():
    class Older(fl.Corpus):
        n_tokens, dtype, eos_id = 50, np.uint8, 9

        def __init__(self):
            self.name = self.identity = self.extents = self._contents = self.documents = "its own"

        def read(self, offset, size):
            return bytes(range(offset, offset + size))

        def tokens(self, start, stop):
            return np.frombuffer(self.read(start, stop - start), np.uint8)

    assert_same(
        take(fl.Loader(fl.Packed(Older(), 8), 2), 3), take(fl.Loader(fl.Packed(counting(50, eos_id=9), 8), 2), 3)
    )


def test_a_subclass_may_build_its_read_on_the_default():
    class Logged(fl.Corpus):
        n_tokens, dtype, calls = 50, np.int64, 0

        def tokens(self, start, stop):
            return np.arange(start, stop)

        def read(self, starts, counts):
            self.calls += 1
            return super().read(starts, counts)

    assert_same(epoch(fl.Windows(corpus := Logged(), 7)), epoch(fl.Windows(counting(50), 7)))
    assert corpus.calls == 1


def test_the_nearest_override_of_read_or_tokens_is_used():
    class Parent(fl.Corpus):
        n_tokens, dtype = 50, np.int64

        def read(self, starts, counts):
            return np.concatenate([np.arange(start, start + n) for start, n in zip(starts, counts, strict=True)])

    class Shifted(Parent):
        def tokens(self, start, stop):
            return super().tokens(start, stop) + 1000

    class WithHelper(fl.Corpus):
        n_tokens, dtype = 50, np.int64

        def read(self, starts, stops):
            return np.arange(starts[0], stops[0]) + 1000

        def tokens(self, start, stop):
            return self.read([start], [stop])

    for corpus in Shifted(), WithHelper():
        assert fl.Windows(corpus, 2, shuffle=False).rows([1, 5])["inputs"].tolist() == [[1002, 1003], [1010, 1011]]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_dataclass_may_have_offsets_as_a_field(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Held(fl.Corpus):
        document_offsets: list
        values: np.ndarray
        n_tokens, dtype = 9, np.int64

        def tokens(self, start, stop):
            return self.values[start:stop]

    assert_same(epoch(fl.Packed(Held([0, 4, 9], np.arange(9)), 8)), epoch(fl.Packed(documents_of([4, 5]), 8)))


def test_views_built_in_a_loop_do_not_nest():
    corpus = joined = documents_of([2] * 2000)
    selected = corpus.select(range(2000)[::-1])
    for _ in range(1000):
        joined, selected = fl.concatenate([joined, corpus]), selected.select(range(1, selected.n_documents))
    assert joined.document(-1).tolist() == [3998, 3999] and selected.document(0).tolist() == [1998, 1999]
    assert state_of(selected) == state_of(corpus.select(range(1000)[::-1]))
    assert state_of(corpus.select(range(5, 99)).select([2, 3])) == state_of(corpus.select([7, 8]))
    assert state_of(corpus.select(range(2000))) == state_of(corpus)


def test_flags_that_are_not_bools_draw_a_warning(caplog):
    documents_of([2] * 20).select(np.arange(20) % 2)
    assert "pass them as bools" in caplog.text
