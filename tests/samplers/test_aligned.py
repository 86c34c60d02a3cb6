"""`Packed(align=)` and `Packed(shuffle=False)`."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fastloader as fl
import fastloader_kernels
import reference
from fastloader.samplers.packed import planning
from helpers import assert_same, counting, documents_of, epoch, refuses, take

SIZES = [(i * i * 7 + i) % 61 for i in range(120)]


@given(
    st.lists(st.integers(2, 40), min_size=1, max_size=40),
    st.sampled_from([2, 3, 8]),
    st.integers(1, 6),
    st.none() | st.integers(1, 4),
    st.booleans(),
)
def test_segments_start_at_multiples_in_no_more_rows_than_best_fit(sizes, align, n_units, max_segments, shift):
    seq_len, options = align * n_units, {"max_segments": max_segments, "shift": shift}
    sampler = fl.Packed(documents_of(sizes), seq_len, align=align, **options)
    found, name = [], "inputs" if shift else "tokens"
    for rows in epoch(sampler, 3), epoch(fl.Packed(documents_of(sizes), seq_len, **options)):
        found.append(
            [
                [row[ids == n].tolist() for n in range(1, ids.max() + 1)]
                for row, ids in zip(rows[name], rows["segment_ids"], strict=True)
            ]
        )
    pieces, rows, rounded = sorted(piece for row in found[0] for piece in row), epoch(sampler, 3), []
    assert pieces == sorted(piece for row in found[1] for piece in row)
    for i, row in enumerate(found[0]):
        ids, ends = [], [0]
        for number, piece in enumerate(row, 1):
            ids += [number] * len(piece) + [0] * (-len(piece) % align)
            rounded.append(len(ids) - ends[-1])
            ends.append(len(ids))
        assert rows["segment_ids"][i].tolist() == ids + [0] * (seq_len - len(ids))
        assert not max_segments or rows["cu_seqlens"][i].tolist() == ends + ends[-1:] * (max_segments - len(row))
    assert not any(rows[field][rows["segment_ids"] == 0].any() for field in (name, "positions", "loss_mask"))
    assert max_segments or sampler.rows_per_epoch <= reference.best_fit_rows(rounded, seq_len)
    assert sampler.stats.fill == np.mean(rows["segment_ids"] > 0)


def test_an_align_that_does_not_divide_is_refused():
    with refuses(ValueError, "align=16", "seq_len=40", "seq_len to 48"):
        fl.Packed(documents_of(SIZES), 40, align=16)
    with refuses(ValueError, "align", "at least 1"):
        fl.Packed(documents_of(SIZES), 40, align=0)
    with refuses(ValueError, "cannot take effect"):
        fl.Packed(documents_of(SIZES), 40).align = 8


def test_equal_lengths_and_cached_plans_are_aligned_too(tmp_path, monkeypatch):
    assert_same(*(epoch(fl.Packed(c, 16, align=8)) for c in (counting(60, doc_len=6), documents_of([6] * 10))))
    monkeypatch.setattr(planning, "_CACHE_DOCUMENTS", 1)
    fl.write_corpus(tmp_path, [range(6)] * 12)
    assert [fl.Packed(fl.open_corpus(tmp_path / "train"), 16, align=n).rows_per_epoch for n in (1, 8, 16)] == [4, 6, 12]


def test_unshuffled_rows_are_in_the_plans_order_in_every_epoch():
    sampler = fl.Packed(documents_of([3, 5, 3, 4, 3, 2]), 4, shuffle=False, seed=9)
    assert epoch(sampler)["inputs"].tolist() == [[3, 4, 5, 6], [0, 1, 8, 9], [15, 16, 0, 0], [11, 12, 13, 18]]
    assert_same(epoch(sampler, 7), epoch(sampler))
    assert sampler.find(4, epoch=2) == [10]
    rest = fl.Loader(sampler, 1, output="numpy").remaining(2)
    assert rest.tokens(0, rest.n_tokens).tolist() == list(range(11, 20))


@pytest.mark.parametrize("options", [{"align": 4}, {"shuffle": False}])
def test_states_record_the_new_options(options):
    old, new = (fl.Loader(fl.Packed(documents_of(SIZES), 64, **own), 2, output="numpy") for own in ({}, options))
    take(batches := iter(old), 1)
    with refuses(ValueError, *options, "remaining(1)"):
        iter(new).set_state(batches.get_state())


@pytest.mark.parametrize("n_chunks", [1, 4])
def test_compact_rows_keep_their_gaps(n_chunks):
    sources = {str(n): fl.Packed(documents_of(SIZES), 96, align=n, max_segments=5, pad_id=7) for n in (1, 3, 16)}
    sharding = NamedSharding(Mesh(jax.devices()[:n_chunks], "a"), PartitionSpec(None, "a"))
    sampler = fl.Mix(sources, dict.fromkeys(sources, 1))
    plain, compact = (fl.Loader(sampler, 120, sharding=sharding, compact=flag).batch_at(0) for flag in (False, True))
    assert_same(fl.expand(compact), plain)
    assert not np.any(np.asarray(plain["cu_seqlens"]) % np.array([1, 3, 16])[plain["source"]][:, None])


def test_a_plan_prints_in_one_line():
    assert repr(fastloader_kernels.plan_packing([0, 3, 5, 10], 4)) == "Plan(3 pieces in 2 rows of 4, 87.5% full)"
