"""Copies: `repeats` and `Exclude(everywhere=)`. Tokens equal their stored position, so rows show what they hold."""

import collections
import math
import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.corpus import copies
from helpers import Numbers, assert_same, documents_of, epoch, refuses, take, through_json
from object_server import ObjectServer

SAMPLERS = {
    "packed": lambda corpus: fl.Packed(corpus, 4),
    "dropping": lambda corpus: fl.Packed(corpus, 4, overflow="drop"),
    "truncating": lambda corpus: fl.Packed(corpus, 4, overflow="truncate"),
    "blocks": lambda corpus: fl.Packed(corpus, 4, shuffle=fl.BlockShuffle(block_tokens=8, width=2)),
    "windows": lambda corpus: fl.Windows(corpus, 4, segments=True),
}
LENGTHS = [5, 2, 9, 3, 5, 12, 2, 4]
IDS = st.lists(st.integers(0, len(LENGTHS) - 1), max_size=9)
VIEWS = st.lists(st.tuples(st.sampled_from(list(SAMPLERS)), st.integers(0, 2), IDS), min_size=1, max_size=4)


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch.object(copies, "_CHUNK", 2):
        yield


def loader_of(sampler, **options):
    return fl.Loader(sampler, 1, output="numpy", **options)


def sources_for(views):
    """Corpora 0 and 1 are made from one array, and 2 from another."""
    offsets, tokens = np.cumsum([0, *LENGTHS]), np.arange(1, 1 + sum(LENGTHS))
    corpora = [fl.Corpus.from_arrays(own, offsets) for own in (tokens, tokens[:], tokens + 100)]
    return {str(i): SAMPLERS[kind](corpora[n].select([4 * (i % 2), *ids])) for i, (kind, n, ids) in enumerate(views)}


def evenly(sources):
    return fl.Mix(sources, dict.fromkeys(sources, 1))


@settings(max_examples=40)
@given(VIEWS, st.lists(st.integers(0, 3), min_size=4, max_size=4))
def test_repeats_equal_a_count_of_the_tokens_given_over_whole_epochs(views, epochs):
    sources, epochs[0] = sources_for(views), epochs[0] or 1
    phases, n_rows = {}, 0
    for (name, source), n in zip(sources.items(), epochs, strict=False):
        if n:
            phases[n_rows], n_rows = {name: 1}, n_rows + n * source.rows_per_epoch
    mix = fl.Mix(sources, phases)
    rows = mix.rows(np.arange(n_rows))
    counts = collections.Counter(rows["targets"][rows["loss_mask"]].tolist())
    own = {name: (rows := epoch(source))["targets"][rows["loss_mask"]].tolist() for name, source in sources.items()}
    assert loader_of(mix).repeats(n_rows) == {name: max(counts[token] for token in own[name]) for name in sources}


@settings(max_examples=40)
@given(VIEWS, st.integers(0, 9), st.integers(0, 20))
def test_everywhere_blanks_exactly_the_copies_and_otherwise_it_warns_of_them(caplog, views, document, from_row):
    mix = evenly(sources := sources_for(views))
    document %= sources["0"].corpus.n_documents
    tokens, numbers = sources["0"].corpus.document(document), np.arange(120)
    expected, late = mix.rows(numbers), (numbers >= from_row)[:, None]
    for name in "inputs", "targets":
        bad = np.isin(expected[name], tokens) & late
        expected[name][bad], expected["loss_mask"][bad] = 0, False
    caplog.clear()
    everywhere = fl.Exclude(mix, {"0": [document]}, from_row=from_row, everywhere=True)
    assert_same(pickle.loads(pickle.dumps(everywhere)).rows(numbers), expected)
    fl.Exclude(everywhere, {"0": [document]}, from_row=from_row)
    assert not caplog.records
    fl.Exclude(mix, {"0": [document]}, from_row=from_row)
    n_copies = sum(np.sum(own.corpus.tokens(0, own.corpus.n_tokens) == tokens[0]) for own in sources.values())
    assert ("everywhere=True" in caplog.text) == (n_copies > 1)


def test_separate_openings_of_one_file_hold_copies_and_equal_files_do_not(remote, tmp_path):
    for name in "ab":
        np.save(remote.folder / f"{name}.npy", np.arange(1, 41, dtype=np.uint16))
    (tmp_path / "link.npy").symlink_to(remote.folder / "a.npy")
    remote.upload()
    corpora = {
        "mapped": fl.open_corpus(remote.folder / "a.npy", doc_len=10),
        "link": fl.open_corpus(tmp_path / "link.npy", doc_len=10, read="pread").select([3, 1]),
        "equal": fl.open_corpus(remote.folder / "b.npy", doc_len=10),
        "bucket": remote.open("*.npy", doc_len=10).select([0, 1, 5]),
        "again": remote.open("b.npy", doc_len=10).select([1, 1]),
    }
    sources = {name: fl.Packed(corpus, 9) for name, corpus in corpora.items()}
    mix = fl.Mix(sources, {name: own.rows_per_epoch for name, own in sources.items()})
    assert loader_of(mix).repeats(15) == {"mapped": 2, "link": 2, "equal": 1, "bucket": 3, "again": 3}
    rows = fl.Exclude(mix, {"link": [1], "again": [0]}, everywhere=True).rows(range(15))
    assert sorted(mix.names[i] for i in rows["source"][rows["inputs"][:, 0] == 11]) == ["bucket", "equal"]


def test_slices_of_an_array_and_views_of_a_subclass_hold_copies():
    class Ours(fl.Corpus):
        n_tokens, dtype, doc_len = 40, np.int32, 10

        def tokens(self, start, stop):
            return np.arange(start, stop)

    tokens, ours = np.arange(60), Ours()
    slices = {"a": tokens[:30], "b": tokens[20:40], "c": tokens[40:]}
    corpora = {name: fl.Corpus.from_arrays(own, doc_len=10) for name, own in slices.items()}
    corpora |= {"d": ours, "e": ours.select([2]), "f": Ours()}
    sources = {name: fl.Packed(corpus, 9) for name, corpus in corpora.items()}
    mix = fl.Mix(sources, {name: own.rows_per_epoch for name, own in sources.items()})
    assert loader_of(mix).repeats(16) == dict(zip("abcdef", [2, 2, 1, 2, 2, 1], strict=True))


def test_sources_that_share_nothing_are_looked_at_once():
    first, second = documents_of([3] * 40).split(0.5)
    mix = evenly({"a": fl.Packed(first.select(range(0, 20, 2)), 4), "b": fl.Packed(second.select([1, 3, 9]), 4)})
    loader = loader_of(mix)
    assert loader.repeats(7) == {name: own.epochs for name, own in loader.usage(7).items()}
    with mock.patch.object(copies, "_placed", side_effect=AssertionError):
        assert loader_of(fl.Exclude(mix, {"a": [1]})).repeats(7) == loader.repeats(7)


def test_repeats_look_through_wrappers_mixtures_and_epochs_and_leave_out_skips():
    corpus = documents_of([5] * 4)
    inner = evenly({"x": fl.Packed(corpus, 4), "y": fl.PerEpoch(lambda e: fl.Packed(corpus.select([0]), 4, seed=e))})
    mix = fl.Exclude(evenly({"m": inner, "z": fl.Packed(corpus.select([3]), 4)}), {"m/x": [1]})
    assert loader_of(mix, skip_rows=[(0, 8)]).repeats(16) == {"m/x": 9, "m/y": 5, "z": 9}
    endless = Numbers()
    assert loader_of(endless).repeats(500) == {None: 0.5}
    endless.rows_per_epoch = None
    assert math.isnan(loader_of(endless).repeats(5)[None])


@pytest.mark.parametrize("separator", ["bos_id", "eos_id"])
def test_a_remainder_holds_parts_of_copies_but_none_of_its_own(caplog, separator):
    tokens = np.arange(1, 81)
    tokens[0 if separator == "bos_id" else 9 :: 10] = 99
    whole = fl.Packed(fl.Corpus.from_arrays(tokens, **{separator: 99}), 3)
    rest = fl.Packed(loader_of(whole).remaining(8), 3)
    assert loader_of(rest).repeats(rest.rows_per_epoch) == {None: 1}
    for i in range(rest.corpus.n_documents):
        assert_same(epoch(fl.Exclude(rest, [i], everywhere=True)), epoch(fl.Exclude(rest, [i])))
    assert not caplog.records
    part = rest.corpus.document(i := int(np.argmin(rest.corpus.document_lengths)))
    part, document = part[part != 99], (part[part != 99][0] - 1) // 10
    mix = fl.Exclude(evenly({"whole": whole, "rest": rest}), {"rest": [i]}, everywhere=True)
    rows = fl.Exclude(mix, {"whole": [document]}, from_row=200, everywhere=True).rows(range(400))["targets"]
    others = np.setdiff1d(whole.corpus.document(document)[1:], [99, *part])
    assert len(others) and np.isin(others, rows[:200]).all() and not np.isin(others, rows[200:]).any()
    assert not np.isin(part, rows).any()


def test_a_copy_in_a_preference_pair_takes_the_other_side_with_it():
    pairs = fl.Preferences(documents_of([3] * 6, first=1).select([0, 1, 2, 3, 0, 5]), 4)
    assert set(epoch(fl.Exclude(pairs, [1], everywhere=True))["inputs"].ravel()) == {0, 7, 8, 10, 11}


def test_a_state_records_the_flag_and_accepts_a_later_source_with_copies():
    corpus = documents_of([5] * 9, first=1)
    sources, weights = {"a": fl.Packed(corpus, 4)}, {0: {"a": 1}}

    def iterator(**options):
        return iter(loader_of(fl.Exclude(fl.Mix(sources, weights), {"a": [2]}, from_row=1, **options)))

    next(batches := iterator(everywhere=True)), next(batches)
    state = through_json(batches.get_state())
    with refuses(ValueError, "everywhere"):
        iterator().set_state(state)
    sources["b"], weights[2] = fl.Packed(corpus.select([2, 3]), 4), {"b": 1}
    (batches := iterator(everywhere=True)).set_state(state)
    assert sorted(next(batches)["inputs"][0, 0] for _ in range(2)) == [0, 16]


def test_copies_that_cannot_be_blanked_are_refused_or_reported(caplog):
    corpus = documents_of([5] * 9)
    sources = {"a": fl.Windows(corpus, 4, pad=True), "b": fl.Windows(corpus.select([2, 3]), 4)}
    with refuses(ValueError, "'b'", "copy", "pad=True"):
        fl.Exclude(evenly(sources), {"a": [2]}, everywhere=True)
    retired = fl.Mix(sources, {0: {"b": 1}, 5: {"a": 1}})
    for everywhere in False, True:
        fl.Exclude(retired, {"a": [2]}, from_row=5, everywhere=everywhere)
    assert not caplog.records
    sources["b"] = fl.PerEpoch(lambda _: sources["a"])
    fl.Exclude(evenly(sources), {"a": [2]}, everywhere=True)
    assert "PerEpoch of source 'b'" in caplog.text
    with refuses(TypeError, "everywhere", "'yes'"):
        fl.Exclude(sources["a"], [2], everywhere="yes")


def test_a_state_is_refused_if_moving_the_data_changed_the_copies(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.arange(1, 81, dtype=np.uint16))
    for i, part in enumerate(np.split(np.arange(1, 81, dtype=np.uint16), [15])):
        np.save(tmp_path / f"part{i}.npy", part)

    def batches(web, best, from_row=0, **later):
        corpora = {"web": web, "best": best, **later}
        sources = {n: fl.Packed(fl.open_corpus(tmp_path / path, doc_len=10), 9) for n, path in corpora.items()}
        mix = fl.Mix(sources, {0: {"web": 1, "best": 1}, 50: dict.fromkeys(sources, 1)})
        return iter(fl.Loader(fl.Exclude(mix, {"web": [1]}, from_row=from_row, everywhere=True), 2, output="numpy"))

    def state_after(iterator):
        take(iterator, 5)
        return through_json(iterator.get_state())

    shared, apart = state_after(batches("a.npy", "a.npy")), state_after(batches("a.npy", "b.npy"))
    for state, paths in (shared, ("a.npy", "b.npy")), (apart, ("b.npy", "b.npy")):
        with refuses(ValueError, "sources.best holds other copies"):
            batches(*paths).set_state(state)
    batches("b.npy", "b.npy", new="b.npy").set_state(shared)
    batches("part*.npy", "part*.npy").set_state(shared)
    batches("a.npy", "b.npy", from_row=10).set_state(state_after(batches("a.npy", "a.npy", from_row=10)))


def test_objects_of_one_name_on_two_servers_are_not_copies(remote, tmp_path):
    np.save(remote.folder / "a.npy", np.arange(1, 41, dtype=np.uint16))
    (folder := tmp_path / remote.url.removeprefix("s3://")).mkdir(parents=True)
    np.save(folder / "a.npy", np.arange(41, 81, dtype=np.uint16))
    remote.upload()
    with ObjectServer(tmp_path) as second:
        other = fl.open_corpus(f"{remote.url}/a.npy", doc_len=10, storage_options=second.options)
        mix = evenly({"a": fl.Packed(remote.open("a.npy", doc_len=10), 9), "b": fl.Packed(other, 9)})
        assert loader_of(mix).repeats(8) == {"a": 1, "b": 1}
