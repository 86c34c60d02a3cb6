"""`Packed(shift=False)`, and `Layout`."""

import itertools
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import fastloader as fl
import reference
from fastloader.samplers.packed import planning
from helpers import assert_resumes, assert_same, counting, documents_of, epoch, refuses


def rows_of(sampler, number=0):
    rows = epoch(sampler, number)
    return [reference.unshifted_segments(rows, row) for row in range(sampler.rows_per_epoch)]


@settings(max_examples=100)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=40).filter(sum),
    st.integers(2, 24),
    st.sampled_from(["split", "truncate", "drop"]),
    st.none() | st.integers(1, 5),
    st.sampled_from([None, 0.1, 0.6]),
    st.integers(0, 10**9),
)
def test_every_target_appears_once_or_is_counted(sizes, seq_len, overflow, max_segments, density, number):
    mask = np.random.default_rng(number).random(sum(sizes)) < (density or 1)
    edges = itertools.pairwise(np.cumsum([0, *sizes]).tolist())
    expected = [p for a, b in edges for p in reference.pieces(range(a, b), mask[a:b].tolist(), seq_len - 1, overflow)]
    corpus = documents_of(sizes, density and mask)
    options = {"overflow": overflow, "max_segments": max_segments, "shift": False}
    if not expected:
        with refuses(ValueError, "nothing to pack"):
            fl.Packed(corpus, seq_len, **options)
        return
    sampler = fl.Packed(corpus, seq_len, **options)
    rows, stats, slots = rows_of(sampler, number), sampler.stats, [len(piece) + 1 for piece in expected]
    assert sorted(piece for row in rows for piece in row) == expected
    assert len(rows) <= reference.best_fit_rows(slots, seq_len, max_segments)
    assert stats.pairs == stats.kept + stats.truncated + stats.dropped == sum(max(0, n - 1) for n in sizes)
    assert (stats.kept, stats.trained) == (sum(map(len, expected)), sum(x[2] for p in expected for x in p))
    assert (stats.padding, stats.fill) == (len(rows) * seq_len - sum(slots), sum(slots) / (len(rows) * seq_len))
    assert stats.long_documents == sum(n > seq_len for n in sizes)
    assert sampler.lengths(np.arange(len(rows))).sum() == sum(slots)


def test_a_document_takes_a_slot_for_each_token():
    assert epoch(fl.Packed(documents_of([4]), 4, overflow="error", shift=False))["tokens"].tolist() == [[0, 1, 2, 3]]
    with refuses(ValueError, "5 tokens", "seq_len=4 holds 4"):
        fl.Packed(documents_of([5]), 4, overflow="error", shift=False)
    leading = fl.Packed(fl.Corpus.from_arrays([9, 1, 2, 9, 3], bos_id=9), 7, pad_id=-1, shift=False)
    assert epoch(leading)["tokens"].tolist() == [[9, 1, 2, 9, 9, 3, -1]]


@pytest.mark.parametrize("doc_len", [2, 7, 8, 20])
def test_equal_lengths_give_the_rows_of_an_index(doc_len):
    corpora = counting(9 * doc_len, doc_len=doc_len), documents_of([doc_len] * 9)
    assert_same(*(epoch(fl.Packed(corpus, 7, shift=False)) for corpus in corpora))


def test_views_files_and_mixtures_give_the_same_rows(tmp_path):
    np.arange(60, dtype=np.uint16).tofile(tmp_path / "a.bin")
    masked = documents_of([9, 2, 14], np.arange(25) % 3 > 0, first=70_000)
    for read in "mmap", "pread":
        view = fl.concatenate([fl.open_corpus(tmp_path, doc_len=10, read=read).select([4, 1, 0]), masked])
        copy = fl.Corpus.from_arrays(view.tokens(0, 55), view.document_offsets, view.loss_mask(0, 55))
        a, b = (fl.Packed(corpus, 8, overflow="split", shift=False) for corpus in (view, copy))
        assert_same(epoch(pickle.loads(pickle.dumps(a))), epoch(b))
        mixed = fl.Mix({"a": a, "b": b}, {"a": 1, "b": 1}).rows(np.arange(20))
        which = mixed.pop("source")
        for source in 0, 1:
            assert_same({name: rows[which == source] for name, rows in mixed.items()}, b.rows(np.arange(10)))


def test_states_and_cached_plans_know_the_shift(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_CACHE_DOCUMENTS", 1)
    fl.write_corpus(tmp_path, [[1, 2, 3]] * 12)
    corpus = fl.open_corpus(tmp_path)
    shifted, unshifted = fl.Packed(corpus, 6), fl.Packed(corpus, 7, shift=False)
    assert (shifted.rows_per_epoch, unshifted.rows_per_epoch) == (4, 6) and "shift" not in shifted.identity(0)
    assert_resumes(lambda: fl.Loader(unshifted, 2, stop_step=4, output="numpy"))
    with refuses(ValueError, "shift"):
        iter(fl.Loader(fl.Packed(corpus, 7), 2)).set_state(iter(fl.Loader(unshifted, 2)).get_state())


def test_what_cannot_work_is_refused():
    corpus = documents_of([5, 9])
    with refuses(ValueError, "BlockShuffle", "never be learned"):
        fl.Packed(corpus, 4, shift=False, shuffle=fl.BlockShuffle())
    with refuses(ValueError, "seq_len=1"):
        fl.Packed(corpus, 1, shift=False)
    with refuses(TypeError, "shift", "'no'"):
        fl.Packed(corpus, 4, shift="no")
    with refuses(ValueError, "shift"):
        fl.Mix({"a": fl.Packed(corpus, 4), "b": fl.Packed(corpus, 4, shift=False)}, {"a": 1})
    with refuses(ValueError, "cannot take effect"):
        fl.Packed(corpus, 4).shift = False
    with refuses(ValueError, "does not fit int32"):
        epoch(fl.Packed(documents_of([3], first=2**31 - 2), 4, shift=False))


def packed(**options):
    corpus = fl.Corpus.from_arrays([1, 2, 3, 4, 5, 6, 7], [0, 4, 7], [0, 0, 1, 1, 1, 1, 1])
    return fl.Packed(corpus, 8, **options)


@pytest.mark.parametrize(
    "trainer, expected",
    {
        "maxtext": {
            "inputs": [1, 2, 3, 5, 6, 0, 0, 0],
            "targets": [2, 3, 4, 6, 7, 0, 0, 0],
            "inputs_position": [0, 1, 2, 0, 1, 0, 0, 0],
            "targets_position": [0, 1, 2, 0, 1, 0, 0, 0],
            "inputs_segmentation": [1, 1, 1, 2, 2, 0, 0, 0],
            "targets_segmentation": [0, 1, 1, 2, 2, 0, 0, 0],
        },
        "tunix": {
            "input_tokens": [1, 2, 3, 4, 5, 6, 7, 0],
            "input_mask": [0, 0, 1, 1, 0, 1, 1, 0],
            "positions": [0, 1, 2, 3, 0, 1, 2, 0],
            "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0],
        },
        "huggingface": {
            "input_ids": [1, 2, 3, 4, 5, 6, 7, 0],
            "position_ids": [0, 1, 2, 3, 0, 1, 2, 0],
            "labels": [-100, -100, 3, 4, -100, 6, 7, -100],
        },
    }.items(),
)
def test_each_layout_has_its_keys_and_shards_the_sequence(trainer, expected):
    mixture = fl.Mix({"a": packed(shift=trainer == "maxtext", max_segments=3)}, {"a": 1})
    sharding = NamedSharding(jax.make_mesh((2, 2), ("data", "seq")), PartitionSpec("data", "seq"))
    with iter(fl.Loader(fl.Layout(mixture, trainer), 2, sharding=sharding, stop_step=1)) as batches:
        assert_same(batch := next(batches), {name: [row, row] for name, row in expected.items()})
        assert all(array.sharding == sharding for array in batch.values()) and batches.stats.tokens == 16


@pytest.mark.parametrize("trainer", ["maxtext", "tunix", "huggingface"])
def test_the_wrong_shift_is_refused_through_wrappers_and_mixtures(trainer):
    right, wrong = packed(shift=trainer == "maxtext"), packed(shift=trainer != "maxtext")
    renamed = fl.Map(wrong, lambda rows, keys: rows, name="renamed", fields=right.fields)
    hidden = fl.Mix({"a": right, "b": fl.PerEpoch(lambda e: renamed)}, {"a": 1, "b": 1})
    for sampler in wrong, fl.Wrapper(wrong), fl.Mix({"a": wrong}, {"a": 1}), renamed, hidden:
        with refuses(ValueError, f"shift={trainer == 'maxtext'}"):
            fl.Layout(sampler, trainer)


def test_the_rows_that_fill_a_last_batch_teach_nothing():
    layout = fl.Layout(packed(shift=False), "huggingface")
    for sampler in layout, fl.Wrapper(layout), fl.PerEpoch(lambda e: layout):
        assert (fl.Loader(sampler, 3, epochs=1, output="numpy").batch_at(0)["labels"][1:] == -100).all()


def test_a_layout_keeps_added_fields_and_is_named_in_states():
    rows = packed(shift=False)
    fields = {**rows.fields, "key": fl.Field((), np.uint64)}
    layout = fl.Layout(fl.Map(rows, lambda rows, keys: {**rows, "key": keys}, name="k", fields=fields), "tunix")
    assert layout.rows([3])["key"].tolist() == [reference.key_of(0, 3)]
    tunix, other = (fl.Loader(fl.Layout(rows, name), 2, output="numpy") for name in ("tunix", "huggingface"))
    assert_resumes(lambda: pickle.loads(pickle.dumps(tunix)), 3)
    assert tunix.explain(0)[0] == rows.spans(0) and not tunix.sampler.runs_user_code
    with refuses(ValueError, "trainer"):
        iter(other).set_state(iter(tunix).get_state())
    with refuses(ValueError, "cannot take effect"):
        layout.trainer = "maxtext"
    with refuses(ValueError, "'trl'"):
        fl.Layout(rows, "trl")
    with refuses(ValueError, "segments=True"):
        fl.Layout(fl.Windows(counting(20), 4), "maxtext")
    assert "inputs_position" in fl.Layout(fl.Windows(documents_of([9, 9]), 4, segments=True), "maxtext").rows([0])
