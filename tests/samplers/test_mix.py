import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
from helpers import Numbers, assert_same, counting, documents_of, refuses, take, through_json


def numbers(names, weights):
    return fl.Mix({name: Numbers() for name in names}, weights)


weights = st.dictionaries(st.sampled_from("abcde"), st.sampled_from([0, 1, 2, 0.1, 0.37, 50]), min_size=1)
phases = st.dictionaries(st.integers(1, 200), weights.filter(lambda w: any(w.values())), max_size=5).flatmap(
    lambda later: weights.filter(lambda w: any(w.values())).map(lambda first: {**later, 0: first})
)


@given(phases)
def test_each_source_carries_on_with_no_gap_or_repeat_and_close_to_its_share(schedule):
    rows = numbers("abcde", schedule).rows(range(300))
    current = [schedule[max(start for start in schedule if start <= g)] for g in range(300)]
    for i, name in enumerate("abcde"):
        mine, shares = rows["source"] == i, np.array([w.get(name, 0) / sum(w.values()) for w in current])
        assert rows["number"][mine].tolist() == list(range(mine.sum()))
        assert np.abs(np.cumsum(mine - shares)).max() < 3 and not mine[shares == 0].any()

    flipped = {start: dict(reversed(w.items())) for start, w in schedule.items()}
    other = numbers("zedcba", {**flipped, 300: {"z": 1}}).rows(range(300))
    assert_same(other, {"number": rows["number"], "source": 5 - rows["source"]})


def test_a_tiny_weight_gets_its_rows():
    sources = numbers("abc", {"a": 0.7, "b": 0.29999, "c": 0.00001}).rows(np.arange(10**6))["source"]
    assert abs(np.sum(sources == 2) - 10) <= 1


def test_rows_far_out_are_exact():
    rows = numbers("ab", {"a": 1, "b": 3}).rows(range(2**61, 2**61 + 4))
    assert sorted(rows["number"].tolist()) == [2**59, *range(3 * 2**59, 3 * 2**59 + 3)]


def test_a_thousand_sources_over_a_hundred_phases_stay_close_to_exact():
    names, table = [f"s{i}" for i in range(1000)], np.random.default_rng(0).integers(1, 100, (100, 1000))
    mix = numbers(names, {300 * p: dict(zip(names, row.tolist(), strict=True)) for p, row in enumerate(table)})
    error = np.zeros(1000)
    for g, source in enumerate(mix.rows(np.arange(30_000))["source"]):
        error -= table[g // 300] / table[g // 300].sum()
        error[source] += 1
        assert np.abs(error).max() < 4


def test_every_rank_sees_a_rare_source():
    mix = numbers("ab", {"a": 63, "b": 1})
    for rank in range(32):
        loader = fl.Loader(mix, 64, output="numpy", rank=rank, world_size=32, prefetch=0)
        assert any(1 in batch["source"] for batch in take(loader, 300))


def test_sources_of_every_kind_give_their_own_rows(tmp_path):
    corpus = documents_of([5, 9, 3, 20, 7] * 4)
    stored = fl.write_corpus(tmp_path, [(np.arange(500, 507), np.arange(7) % 2)] * 9)
    packed = {
        "a": fl.Packed(corpus, 8, pad_id=-1),
        "b": fl.Packed(stored, 8, pad_id=-2),
        "c": fl.Packed(fl.open_corpus(tmp_path, read="pread"), 8, seed=1),
        "d": fl.Windows(corpus, 8, segments=True),
        "e": fl.RandomWindows(corpus.split(0.5)[1], 8, segments=True),
        "f": fl.PerEpoch(lambda e: fl.Packed(corpus, 8, seed=e)),
        "g": fl.Packed(documents_of([4, 6], first=900), 8),
    }
    plain = {"a": fl.Windows(corpus, 8), "b": fl.Windows(stored, 8)}
    plain["c"] = fl.PerEpoch(lambda e: fl.Windows(corpus, 8))
    for sources in packed, plain:
        rows = fl.Mix(sources, dict.fromkeys(sources, 1)).rows(range(200))
        for i, sampler in enumerate(sources.values()):
            mine = {name: array[rows["source"] == i] for name, array in rows.items() if name != "source"}
            n = len(mine["inputs"])
            assert_same(mine, {"loss_mask": np.ones((n, 8), bool), **sampler.rows(range(n))})


def test_a_subclass_keeps_its_fill_in_a_mix():
    class Negated(fl.Windows):
        def fill(self, row_numbers, out):
            super().fill(row_numbers, out)
            out["inputs"] *= -1

    assert fl.Mix({"a": Negated(counting(99), 8)}, {"a": 1}).rows(range(5))["inputs"].max() <= 0


def test_resuming_with_a_new_source_and_new_weights_repeats_and_skips_nothing():
    def loader(names, schedule, **options):
        return iter(fl.Loader(numbers(names, schedule), 8, output="numpy", **options))

    old = loader("ab", {"a": 2, "b": 1})
    batches = take(old, 10)
    state, row = through_json(old.get_state()), fl.first_row(10, 8)
    new = loader("abc", {0: {"a": 0.2, "b": 0.1}, row: {"a": 1, "c": 3}, row + 20: {"b": 1, "c": 1}})
    new.set_state(state)
    batches += take(new, 10)
    for source in range(3):
        seen = sorted(n for batch in batches for n in batch["number"][batch["source"] == source])
        assert seen == list(range(len(seen))) != []
    for schedule in {"a": 1, "b": 1}, {0: {"a": 2, "b": 1}, row - 1: {"c": 1}}:
        with refuses(ValueError, "weights"):
            loader("abc", schedule).set_state(state)


def test_a_changed_source_is_refused_by_name_once_it_has_given_rows():
    def loader(web_seed, late_seed):
        sources = {
            "web": fl.Windows(counting(99), 8, seed=web_seed),
            "late": fl.Windows(counting(99), 8, seed=late_seed),
        }
        return iter(fl.Loader(fl.Mix(sources, {0: {"web": 1}, 100: {"late": 1}}), 4, start_step=5))

    loader(0, 1).set_state(state := loader(0, 0).get_state())
    with refuses(ValueError, "sources.web.seed was 0 but is 1"):
        loader(1, 0).set_state(state)


@pytest.mark.parametrize(
    "bad, word",
    [
        ({"a": -1, "b": 2}, "-1"),
        ({"a": float("nan")}, "nan"),
        ({"a": float("inf")}, "inf"),
        ({"a": 0, "b": 0}, "all zero"),
        ({}, "all zero"),
        ({"x": 1}, "'x'"),
        ({5: {"a": 1}}, "row 0"),
        ({0: {"a": 1}, 9: {"b": 0}}, "row 9"),
        ([0.5, 0.5], "weights"),
    ],
)
def test_bad_weights(bad, word):
    with refuses(Exception, word):
        numbers("ab", bad)


def test_fields_must_agree_and_there_are_no_epochs():
    corpus = documents_of([50, 50])
    for other in fl.Windows(corpus, 9), fl.Packed(corpus, 8):
        with refuses(ValueError, "'a'", "'b'"):
            fl.Mix({"a": fl.Windows(corpus, 8), "b": other}, {"a": 1})
    odd = Numbers()
    odd.fields = {**fl.Windows(corpus, 8).fields, "loss_mask": fl.Field((3,), bool)}
    with refuses(ValueError, "loss_mask"):
        fl.Mix({"a": fl.Windows(corpus, 8), "b": odd}, {"a": 1})
    with refuses(ValueError, "stop_step"):
        fl.Loader(numbers("a", {"a": 1}), 4, epochs=1)
