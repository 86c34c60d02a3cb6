import dataclasses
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
from fastloader.corpus.manifest import read_manifest
from fastloader.samplers.packed import planning
from helpers import Remote, assert_resumes, assert_same, documents_of, epoch, prepare_bytes, refuses, small_tasks, take


def as_preferences(folder):
    """Marks a prepared folder as `prepare(preferences=True)` does, so that a test can choose its documents."""
    manifest = dataclasses.replace(read_manifest(folder), settings={"preferences": True})
    (folder / "manifest.json").write_text(manifest.to_json())
    return fl.open_corpus(folder / "train")


@pytest.fixture
def pairs(tmp_path):
    fl.write_corpus(tmp_path, [[i] * (2 + i * i % 7) for i in range(20)])
    return as_preferences(tmp_path)


@settings(max_examples=80)
@given(
    st.lists(st.tuples(st.integers(0, 14), st.integers(1, 14)), min_size=1, max_size=25),
    st.integers(1, 14),
    st.sampled_from(["truncate", "drop"]),
    st.sampled_from([None, 0.2, 0.7]),
    st.integers(0, 10**9),
)
def test_rows_match_the_reference(sizes, seq_len, overflow, density, number):
    edges = np.cumsum([0, *np.ravel(sizes)]).tolist()
    documents = [range(a, b) for a, b in itertools.pairwise(edges)]
    mask = np.random.default_rng(number).random(edges[-1]) < (density or 1)
    masks, key = [mask[d.start : d.stop].tolist() for d in documents], reference.key_of(5, number)
    expected = reference.preference_rows(documents, masks, seq_len, overflow, key)
    corpus, options = documents_of(np.ravel(sizes), density and mask), {"overflow": overflow, "seed": 5, "pad_id": -1}
    if not expected:
        with refuses(ValueError, "no preference pair"):
            fl.Preferences(corpus, seq_len, **options)
        return
    sampler = fl.Preferences(corpus, seq_len, **options)
    rows, stats = epoch(sampler, number), sampler.stats
    padded = [[side + [(-1, -1, False)] * (seq_len - len(side)) for side in row] for row in expected]
    assert_same(np.stack([rows[name] for name in ("inputs", "targets", "loss_mask")], -1), np.array(padded))
    long = {documents[2 * i].start for i, pair in enumerate(sizes) if max(pair) > seq_len + 1}
    assert (stats.preferences, stats.kept) == (len(sizes), len(expected))
    assert stats.dropped == len(long) * (overflow == "drop") == len(sizes) - stats.kept - stats.masked
    assert stats.truncated == sum(chosen[0][0] in long for chosen, _ in expected)


def test_what_cannot_work_is_refused():
    with refuses(ValueError, "Document 3", "9 tokens", "1 of 2", "seq_len to 8", "'drop'"):
        fl.Preferences(documents_of([5, 5, 2, 9]), 4)
    with refuses(ValueError, "3 documents", "even"):
        fl.Preferences(documents_of([2, 2, 2]), 4)
    with refuses(ValueError, "'split'"):
        fl.Preferences(documents_of([2, 2]), 4, overflow="split")
    for name in "overflow", "seq_len", "rows_per_epoch":
        with refuses(ValueError, "cannot take effect"):
            setattr(fl.Preferences(documents_of([2, 2]), 4), name, 9)


def test_a_split_never_separates_a_pair(pairs, tmp_path):
    with small_tasks():
        prepare_bytes([{"text": "x" * (90 + i)} for i in range(62)], tmp_path / "s", sharded=True, val=0, test=0)
    shuffled = pairs.select([6, 7, 0, 1, 18, 19, 4, 5])
    for corpus in pairs, shuffled, fl.concatenate([shuffled, pairs]), as_preferences(tmp_path / "s"):
        for fraction in np.arange(30, 100, 3) / 100:
            sides = corpus.split(fraction)
            assert sum(fl.Preferences(side, 200).rows_per_epoch for side in sides) == corpus.n_documents // 2
    with refuses(ValueError, "preference pair ends"):
        pairs.split(0.04)
    assert pairs.select(range(1, 20, 2)).split(0.99)[1].n_documents == 1  # there are no pairs left to keep whole


def test_a_view_that_breaks_pairs_is_refused(pairs, caplog):
    views = [pairs.select(ids) for ids in (range(1, 5), range(0, 20, 2), [1, 0], [0, 3], [0, 0], [0, 1, 2, 5])]
    views += [fl.concatenate([pairs.select([0]), pairs.select(range(3, 6))]), views[0].split(0.9)[0].select([0, 1])]
    views += [fl.concatenate([pairs, documents_of([2, 2])]), pickle.loads(pickle.dumps(views[0]))]
    for view in views:
        with refuses(ValueError, "one preference pair", "np.repeat(flags, 2)"):
            fl.Preferences(view, 16)
    p = np.array([7, 2, 2])
    for ids in np.stack([2 * p, 2 * p + 1], 1).ravel(), np.repeat(np.arange(10) < 3, 2):
        assert fl.Preferences(pairs.select(ids), 16).rows_per_epoch == 3
    fl.Packed(pairs.select(range(0, 20, 2)), 16)
    assert not caplog.text
    fl.Packed(pairs, 16)
    assert "rejected answers" in caplog.text


def test_buckets_mixtures_caches_and_states(server, monkeypatch):
    monkeypatch.setattr(planning, "_CACHE_DOCUMENTS", 1)
    remote = Remote(server)
    fl.write_corpus(remote.folder, [[i] * (2 + i * i % 7) for i in range(40)])

    def loader(corpus, **options):
        sources = {
            "a": fl.Preferences(corpus, 4, **{"overflow": "drop", **options}),
            "b": fl.Preferences(corpus.select([0, 1]), 4),
        }
        return fl.Loader(fl.Mix(sources, {"a": 3, "b": 1}), 4, stop_step=8, output="numpy")

    far, near = remote.both("train")
    assert_same(list(loader(far)), list(pickle.loads(pickle.dumps(loader(near)))))
    assert_resumes(lambda: loader(near), 3)
    take(batches := iter(loader(far)), 2)
    iter(loader(near)).set_state(batches.get_state())
    for options in {"overflow": "truncate"}, {"seed": 1}, {"pad_id": 1}:
        with refuses(ValueError, "sources.a"):
            iter(loader(near, **options)).set_state(batches.get_state())


def test_only_the_sequence_axis_is_sharded(pairs):
    sharding = NamedSharding(jax.make_mesh((2, 2), ("data", "seq")), PartitionSpec("data", "seq"))
    batch = fl.Loader(sampler := fl.Preferences(pairs, 8), 4, sharding=sharding).batch_at(0)
    assert {array.addressable_shards[0].data.shape for array in batch.values()} == {(2, 2, 4)}
    assert_same(batch, sampler.rows(range(4)))
    assert not sampler.runs_user_code


def answers(chosen, rejected):
    """A negative id is not learned."""
    ids = np.array([*chosen, *rejected])
    return fl.Preferences(fl.Corpus.from_arrays(abs(ids), [0, len(chosen), len(ids)], ids > 0), 5)


def test_the_layout_for_tunix_dpo():
    rows = fl.Layout(answers([-1, -2, 3, 4, -9], [-1, -2, 5, 6, 7, 8]), "tunix").rows([0])
    ids = {"prompt": [[0, 0, 0, 1, 2]], "chosen": [[3, 4, 0, 0, 0]], "rejected": [[5, 6, 7, 8, 0]]}
    assert_same(rows, {f"{k}_ids": v for k, v in ids.items()} | {f"{k}_mask": np.array(v) > 0 for k, v in ids.items()})
    for other in [-1, 3, -4, 5], [-1, -2, 3]:
        with refuses(ValueError, "such as [0]", "select"):
            fl.Layout(fl.Mix({"a": answers([-1, 2], other)}, {"a": 1}), "tunix")
        with refuses(ValueError, "Row 0", "document=1"):
            fl.Layout(fl.Wrapper(answers([-1, 2], other)), "tunix").rows([0])
    with refuses(ValueError, "different prompts"):
        fl.Layout(answers([-1, 2], [-7, 2]), "tunix").rows([0])
    with refuses(ValueError, "trainer='tunix'"):
        fl.Layout(answers([-1, 2], [-1, 3]), "huggingface")
