"""`BlockShuffle`, against the slow version of its definition in docs/reference/order.md."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fastloader as fl
import reference
from fastloader.corpus import indexes
from helpers import assert_resumes, assert_same, counting, documents_of, epoch, refuses, take, through_json
from token_files import megatron

shuffles = st.builds(fl.BlockShuffle, block_tokens=st.integers(1, 90), width=st.integers(1, 7))
seeds = st.integers(0, 2**64 - 1)


def order(sampler, number):
    rows = max(1, sampler.shuffle.block_tokens // sampler.seq_len)
    key = reference.key_of(sampler.seed, number)
    return rows, reference.block_order(sampler.rows_per_epoch, rows, sampler.shuffle.width, key)


@given(st.integers(9, 400), st.integers(1, 8), shuffles, seeds, st.booleans(), st.sampled_from([0, 1, 10**12]))
@example(9, 2, fl.BlockShuffle(), 0, True, 0)
def test_windows_follow_the_definition(n_tokens, seq_len, shuffle, seed, pad, number):
    sampler = fl.Windows(counting(n_tokens), seq_len, seed=seed, pad=pad, shuffle=shuffle)
    windows = [window for _, window in order(sampler, number)[1]]
    assert sorted(windows) == list(range(sampler.rows_per_epoch))
    assert_same(epoch(sampler, number), fl.Windows(counting(n_tokens), seq_len, pad=pad, shuffle=False).rows(windows))


@given(
    st.lists(st.integers(0, 30) | st.integers(0, 200), max_size=30),
    st.sampled_from([1, 2, 7, 16, 64, 130]),
    shuffles,
    seeds,
    st.booleans(),
)
@example([1] * 20, 4, fl.BlockShuffle(), 0, False)
@example([70, 3, 65, 100, 9, 90, 64, 66, 128, 5] * 3, 130, fl.BlockShuffle(block_tokens=1000), 0, False)
def test_packing_follows_the_definition_and_gives_every_pair_once(lengths, seq_len, shuffle, seed, leading):
    offsets = np.cumsum([0, 2, *lengths])
    corpus = fl.Corpus.from_arrays(np.arange(offsets[-1]), offsets, bos_id=0 if leading else None)
    sampler, last = fl.Packed(corpus, seq_len, seed=seed, shuffle=shuffle), offsets[-1] - 1
    inputs = [range(a, min(b - (not leading), last)) for a, b in itertools.pairwise(offsets)]
    (block_rows, expected), rows = order(sampler, 1), []
    assert sampler.rows_per_epoch == -(-last // seq_len)
    for start in range(0, last, size := block_rows * seq_len):
        own = [[at for at in document if start <= at < start + size] for document in inputs]
        rows += reference.pack_block(own, seq_len, -(-min(size, last - start) // seq_len))
    batch = epoch(sampler, 1)
    for i, (_, row) in enumerate(expected):
        assert reference.segments(batch, i) == [[(at, at + 1, True) for at in piece] for piece in rows[row]]
    assert sorted(batch["inputs"][batch["loss_mask"]]) == [at for document in inputs for at in document]

    ours, kept = sampler.stats, int(batch["loss_mask"].sum())
    assert (ours.pairs, ours.kept, ours.trained, ours.padding) == (kept, kept, kept, batch["loss_mask"].size - kept)
    theirs = fl.Packed(corpus, seq_len).stats
    for name in "long_documents", "empty_documents", "one_token_documents", "dropped":
        assert getattr(ours, name) == getattr(theirs, name)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=120), shuffles, st.sampled_from(["eos_id", "bos_id"]))
def test_separators_give_the_rows_that_an_index_gives(tokens, shuffle, separator):
    def make(*offsets):
        return fl.Corpus.from_arrays(tokens, *offsets, **{separator: 0})

    indexed = make(make().document_offsets)
    for join in lambda c: c, lambda c: fl.concatenate([c, c]):
        assert_same(*(epoch(fl.Packed(join(corpus), 5, shuffle=shuffle)) for corpus in (make(), indexed)))


def test_start_up_and_states_read_only_the_blocks_in_use():
    class Endless(fl.Corpus):
        n_tokens, dtype, eos_id, n_read = 10**13, np.int32, 0, 0

        def read(self, starts, counts):
            self.n_read += counts.sum()
            return np.concatenate([np.arange(start, start + n) % 777 for start, n in zip(starts, counts, strict=True)])

    sampler = fl.Packed(corpus := Endless(), 512, shuffle=fl.BlockShuffle(block_tokens=1 << 14))
    batches = iter(fl.Loader(sampler, 8, start_step=10**11, prefetch=0, output="numpy"))
    batch = next(batches)
    assert ((batch["inputs"] + 1) % 777 == batch["targets"])[batch["loss_mask"]].all()
    assert batch["inputs"][batch["loss_mask"]].all() and batch["loss_mask"].mean() > 0.9
    assert batches.get_state()["settings"]["separator"] == 0 and corpus.n_read < 10 << 14


@pytest.mark.parametrize("kind", ["own", "megatron", "datatrove"])
@given(st.lists(st.lists(st.integers(0, 3) | st.integers(0, 60), max_size=40), min_size=1, max_size=3), shuffles)
def test_an_index_is_searched_in_pages(tmp_path_factory, kind, shards, shuffle):
    folder, first, paths = tmp_path_factory.mktemp("paged"), 0, []
    shards = [[*lengths, 2, *lengths[:2]] for lengths in shards]
    for i, lengths in enumerate(shards):
        documents = np.split(np.arange(first, first := first + sum(lengths), dtype=np.uint16), np.cumsum(lengths)[:-1])
        paths.append(folder / f"{i}")
        if kind == "own":
            fl.write_corpus(paths[-1], documents)
        elif kind == "megatron":  # a document is any number of sequences
            parts = [np.array_split(document, len(document) % 3 + 1) if len(document) else [] for document in documents]
            megatron(paths[-1], [part for own in parts for part in own], np.cumsum([0, *map(len, parts)]))
        else:
            np.concatenate(documents).tofile(folder / f"{i}.ds")
            np.cumsum(lengths).tofile(folder / f"{i}.ds.index")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexes, "_PAGE", 3)
        patch.setattr("fastloader.corpus.open.files._EAGER_INDEX_BYTES", 0)
        patch.setattr("fastloader.io.local.LocalFile.map", None)
        corpora = fl.open_corpus(paths, read="pread"), documents_of([n for lengths in shards for n in lengths])
        for view in lambda c: c, lambda c: c.select(range(len(shards[0]) // 3, c.n_documents)):
            ours, theirs = (fl.Loader(fl.Packed(view(c), 6, shuffle=shuffle), 4, output="numpy") for c in corpora)
            assert_same(epoch(ours.sampler), epoch(theirs.sampler))
            assert (ours.explain(2), ours.find(0)) == (theirs.explain(2), theirs.find(0))
            assert iter(ours).get_state()["settings"] == iter(theirs).get_state()["settings"]


def test_a_damaged_page_of_an_index_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fastloader.corpus.open.files._EAGER_INDEX_BYTES", 0)
    np.zeros(100_000, np.uint16).tofile(tmp_path / "a.ds")
    (tmp_path / "a.ds.metadata").write_text("gpt2|2\n")
    for where, value in (5000, 7), (4096, 7), (0, -3), (4095, 10**9), (-1, 99_999):
        ends = np.arange(10, 100_001, 10)
        ends[where] = value
        (tmp_path / "a.ds.index").unlink(missing_ok=True)
        ends.tofile(tmp_path / "a.ds.index")
        with refuses(ValueError, "a.ds.index"):
            epoch(fl.Packed(fl.open_corpus(tmp_path), 100, shuffle=fl.BlockShuffle(block_tokens=1000)))


@given(shuffles, st.integers(1, 20), st.integers(0, 50))
def test_a_step_is_sorted_by_bit_reversed_turn(shuffle, batch_size, step):
    blocked, plain = fl.Windows(counting(201), 2, shuffle=shuffle), fl.Windows(counting(99), 2)
    turns = [turn for number in range(11) for turn, _ in order(blocked, number)[1]]
    rows = range(step * batch_size, (step + 1) * batch_size)
    loader = fl.Loader(fl.Wrapper(blocked), batch_size, output="numpy")
    assert loader.row_numbers(step).tolist() == reference.sorted_step(rows, dict(enumerate(turns)))

    mix, released = (fl.Mix({"a": a, "b": plain}, {"a": 1, "b": 6}) for a in (blocked, plain))
    own = dict(zip(np.flatnonzero(mix.rows(range(rows.stop))["source"] == 0).tolist(), turns, strict=False))
    expected = reference.sorted_step(rows, own)
    if not own.keys() & set(rows):
        expected = fl.Loader(released, batch_size, output="numpy").row_numbers(step).tolist()
    loader = fl.Loader(mix, batch_size, output="numpy")
    assert loader.row_numbers(step).tolist() == expected
    assert_same(loader.batch_at(step), mix.rows(expected))


def test_each_host_keeps_to_its_own_blocks_and_zero_rows_come_last():
    sampler = fl.Windows(counting(64 * 40 - 11), 4, shuffle=fl.BlockShuffle(block_tokens=40, width=32))
    whole, seen = list(fl.Loader(sampler, 16, epochs=1, output="numpy")), []
    assert whole[-1]["valid"].tolist() == [True] * 13 + [False] * 3
    for rank in range(4):
        share = list(fl.Loader(sampler, 16, epochs=1, output="numpy", rank=rank, world_size=4))
        assert_same([b["inputs"] for b in share], [b["inputs"][4 * rank : 4 * rank + 4] for b in whole])
        seen.append({first // 40 for batch in share[:12] for first in batch["inputs"][:, 0]})
    assert [len(blocks) for blocks in seen] == [8] * 4 and len(set.union(*seen)) == 32


def test_states_and_pickles():
    def make(**changes):
        shuffle = fl.BlockShuffle(**{"block_tokens": 24, "width": 3, **changes})
        sources = {name: fl.Packed(documents_of([3, 9, 5, 14, 2] * 6), 8, shuffle=shuffle) for name in "ab"}
        return fl.Loader(fl.Mix(sources, {"a": 2, "b": 1}), {0: 4, 3: 6}, skip_rows=[(5, 9)], output="numpy")

    assert_resumes(make, 12)
    next(batches := iter(loader := make()))
    assert_same(take(pickle.loads(pickle.dumps(loader)), 9), take(loader, 9))
    iter(make(block_tokens=31)).set_state(state := through_json(batches.get_state()))  # the same whole rows
    with refuses(ValueError, "shuffle.width was 3 but is 4"):
        iter(make(width=4)).set_state(state)


def test_what_block_packing_refuses():
    corpus, shuffle = documents_of([5, 5]), fl.BlockShuffle()
    for given_, options, word in [
        (documents_of([5, 5], [True] * 10), {"overflow": "split"}, "loss mask"),
        (corpus, {"max_segments": 4}, "max_segments=4"),
        (corpus, {"overflow": "truncate"}, "overflow='truncate'"),
        (corpus, {"align": 2}, "align=2"),
        (counting(10), {}, "eos_id="),
        (documents_of([1]), {}, "one token"),
    ]:
        with refuses(ValueError, word):
            fl.Packed(given_, 4, shuffle=shuffle, **options)
    with refuses(TypeError, "BlockShuffle()"):
        fl.Windows(corpus, 4, shuffle=fl.BlockShuffle)
    with refuses(ValueError, "Streams"):
        fl.Streams(corpus, 2, 2, shuffle=shuffle)
    for options in {"width": 0}, {"block_tokens": 1.5}, {"block_tokens": 2**40}:
        with refuses(Exception, *options):
            fl.BlockShuffle(**options)
