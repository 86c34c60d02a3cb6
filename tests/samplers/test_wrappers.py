import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
import reference
from helpers import assert_resumes, assert_same, counting, documents_of, epoch, refuses, take


def test_overlapping_matches_count():
    sampler = fl.MarkPattern(fl.Windows(fl.Corpus.from_arrays([7, 7, 7, 7]), 3), [7, 7])
    assert epoch(sampler)["event_mask"].tolist() == [[False, True, True]]


@given(
    st.lists(st.integers(0, 2), min_size=8, max_size=60).filter(lambda tokens: any(tokens[:-1])),
    st.lists(st.integers(0, 1), min_size=1, max_size=3),
    st.sampled_from(["packed", "padded", "streams", "mix", "per epoch"]),
)
def test_a_match_never_crosses_a_row_a_segment_or_padding(tokens, pattern, kind):
    corpus = fl.Corpus.from_arrays(tokens, [0, 3, len(tokens)], np.arange(len(tokens)) % 3 > 0)

    def make(pad_id):
        padded = fl.Windows(corpus, 7, pad=True, pad_id=pad_id)
        return {
            "packed": fl.Packed(corpus, 7, pad_id=pad_id, overflow="split"),
            "padded": padded,
            "streams": fl.Streams(corpus, 7, 2, stream_len=5, pad_id=pad_id),
            "mix": fl.Mix({"a": padded, "b": fl.Windows(corpus, 7)}, {"a": 1, "b": 1}),
            "per epoch": fl.PerEpoch(lambda e: padded),
        }[kind]

    marked, plain = fl.MarkPattern(make(0), pattern).rows(range(12)), make(-1).rows(range(12))
    ids = plain.get("segment_ids", (plain["inputs"] >= 0).astype(int))
    expected = [
        reference.matches(row, pattern, own) for row, own in zip(plain["inputs"].tolist(), ids.tolist(), strict=True)
    ]
    assert marked["event_mask"].tolist() == expected


def test_bad_patterns():
    for pattern in [], [[1, 2]], [2**31], "ab", [1] * 9:
        with refuses(Exception, "pattern"):
            fl.MarkPattern(fl.Windows(counting(99), 8), pattern)


def fresh(number):
    return fl.Windows(fl.Corpus.from_arrays(np.arange(41) + 1000 * number), 4)


def test_each_epoch_is_that_epoch_of_its_own_sampler():
    sampler, numbers = fl.PerEpoch(fresh), np.array([95, 3, 10, 9, 57, 11])
    assert_same(sampler.rows(numbers)["inputs"], np.concatenate([fresh(g // 10).rows([g])["inputs"] for g in numbers]))
    assert_resumes(lambda: fl.Loader(fl.PerEpoch(fresh), 4, epochs=3))


def test_the_next_epoch_is_built_ahead_and_few_are_held():
    built, alive, second = [], weakref.WeakSet(), threading.Event()

    def make(number):
        built.append(number)
        alive.add(sampler := fresh(number))
        if number == 1:
            second.set()
        return sampler

    batches = iter(fl.Loader(fl.PerEpoch(make), 5, prefetch=0, output="numpy"))
    next(batches)
    assert second.wait(30)
    take(batches, 39)
    gc.collect()
    assert len(alive) <= 3 and sorted(built)[:20] == list(range(20))

    take(batches, 1)
    state, built[:] = batches.get_state(), []
    resumed = iter(fl.Loader(fl.PerEpoch(make), 5, prefetch=0, output="numpy"))
    resumed.set_state(state)
    assert next(resumed)["inputs"].min() >= 20_000 and set(built) <= {0, 20, 21}


def test_an_epoch_of_another_size_or_content_is_refused():
    sampler = fl.PerEpoch(lambda e: fl.Windows(counting(41 + 4 * e), 4))
    epoch(sampler, 0)
    with refuses(ValueError, "make_sampler(1)", "rows_per_epoch=11"):
        epoch(sampler, 1)
    state = iter(fl.Loader(fl.PerEpoch(fresh), 4, start_step=6)).get_state()
    with refuses(ValueError, "current_epoch.corpus.tokens"):
        iter(fl.Loader(fl.PerEpoch(lambda e: fresh(2 * e)), 4)).set_state(state)


def rare_mixture():
    sources = {"common": fl.Windows(counting(999), 4), "rare": fl.Windows(counting(99), 4)}
    return fl.Mix(sources, {"common": 7, "rare": 1})


class Doubled(fl.Wrapper):
    def __init__(self, sampler):
        super().__init__(sampler)
        self.fields["twice"] = fl.Field((4,), np.int32, axes=("sequence",))

    def fill(self, row_numbers, out):
        super().fill(row_numbers, out)
        out["twice"][:] = 2 * out["inputs"]


@pytest.mark.parametrize("wrap", [fl.Wrapper, Doubled, lambda s: fl.Map(s, lambda rows, keys: rows, name="same")])
def test_a_wrapped_mixture_gives_every_rank_its_rare_source(wrap):
    for rank in range(4):
        options = {"output": "numpy", "rank": rank, "world_size": 4, "stop_step": 200}
        wrapped, bare = list(fl.Loader(wrap(rare_mixture()), 8, **options)), fl.Loader(rare_mixture(), 8, **options)
        assert 30 < sum(batch["source"].sum() for batch in wrapped) < 70
        assert_same([batch["inputs"] for batch in wrapped], [batch["inputs"] for batch in bare])


def test_a_wrapper_forwards_the_whole_interface():
    methods = {name for name, value in vars(fl.Sampler).items() if callable(value) and not name.startswith("_")}
    assert methods - vars(fl.Wrapper).keys() == {"rows"}
    inner = fl.Streams(documents_of([9, 20, 4]), 4, 2)
    ours, theirs = (fl.Loader(sampler, 2, output="numpy", epochs=2) for sampler in (Doubled(inner), inner))
    assert (len(ours), ours.explain(3), ours.find(1)) == (len(theirs), theirs.explain(3), theirs.find(1))
    assert iter(ours).get_state()["settings"] == iter(theirs).get_state()["settings"]
    assert_same(ours.batch_at(3), {**theirs.batch_at(3), "twice": 2 * theirs.batch_at(3)["inputs"]})
    with refuses(ValueError, "lanes=2"):
        fl.Loader(Doubled(inner), 3)


def test_overridden_hooks_are_called_once_a_step_wherever_they_are():
    calls = []

    class Announcing:
        def announce(self, row_numbers):
            calls.append(len(row_numbers))

    class Mixed(Announcing, fl.Windows):
        pass

    class Quick(fl.Windows):
        runs_user_code = False

    class Slow(Announcing, Quick):
        pass

    class Filling(fl.MarkPattern):
        def fill(self, row_numbers, out):
            calls.append(len(row_numbers))
            super().fill(row_numbers, out)

    Filling.__module__ = "fastloader.pretend"
    for sampler in Mixed(counting(99), 4), Slow(counting(99), 4), Filling(fl.Windows(counting(99), 4), [1]):
        for outer in sampler, fl.Wrapper(sampler), fl.Mix({"only": sampler}, {"only": 1}):
            calls.clear()
            list(fl.Loader(outer, 3, stop_step=40, output="numpy"))
            assert calls == [3] * 40
    assert not fl.MarkPattern(fl.Wrapper(rare_mixture()), [1]).runs_user_code


def add_key(rows, keys):
    return {"text": rows["inputs"].astype(np.int64), "key": keys}


KEYED = {"text": fl.Field((4,), np.int32), "key": fl.Field((), np.uint64)}


def test_map_gives_each_row_a_hash_of_the_seed_and_its_number():
    inner, numbers = fl.Windows(counting(99), 4), [5, 2**62, 0]
    rows = pickle.loads(pickle.dumps(fl.Map(inner, add_key, name="keys", fields=KEYED, seed=7))).rows(numbers)
    assert rows["key"].tolist() == [reference.key_of(7, number) for number in numbers]
    assert_same(rows["text"], inner.rows(numbers)["inputs"])


def test_map_on_one_source_and_around_a_mixture():
    def negate(rows, keys):
        rows["inputs"] *= -1
        return rows

    sources = {"common": fl.Windows(counting(999), 4), "rare": fl.Map(fl.Windows(counting(99), 4), negate, name="-")}
    inside, plain = fl.Mix(sources, {"common": 7, "rare": 1}), rare_mixture().rows(range(99))
    signs = np.where(plain["source"], -1, 1)[:, None]
    assert_same(inside.rows(range(99)), {**plain, "inputs": signs * plain["inputs"]})
    assert_same(fl.Map(inside, negate, name="-").rows(range(99))["inputs"], -signs * plain["inputs"])
    assert_resumes(lambda: fl.Loader(fl.Map(inside, negate, name="-"), 8), 4)

    state = iter(fl.Loader(fl.Map(inside, negate, name="-"), 8, start_step=1)).get_state()
    for other, word in [
        (fl.Map(inside, negate, name="v2"), "name was '-' but is 'v2'"),
        (fl.Map(inside, negate, name="-", seed=1), "seed was 0"),
        (fl.Map(rare_mixture(), negate, name="-"), "rows.sources.rare.sampler"),
        (inside, "'Map'"),
    ]:
        with refuses(ValueError, word):
            iter(fl.Loader(other, 8)).set_state(state)


def test_what_a_map_returns_is_checked():
    inner = fl.Windows(counting(99), 4)
    for function, kind, words in [
        (lambda rows, keys: None, TypeError, ["dict"]),
        (lambda rows, keys: {**rows, "key": keys}, ValueError, ["'key'", "fields="]),
        (lambda rows, keys: {**rows, "inputs": rows["inputs"][0]}, ValueError, ["int32[4]", "int32[2, 4]"]),
        (lambda rows, keys: {**rows, "inputs": rows["inputs"] + 0.5}, ValueError, ["float64"]),
        (lambda rows, keys: {**rows, "inputs": rows["inputs"] + np.int64(2**40)}, ValueError, ["int64"]),
    ]:
        with refuses(kind, "'mine'", *words):
            fl.Map(inner, function, name="mine").rows([0, 1])
    for options in {"name": ""}, {"name": "a", "fields": {"x": (4,)}}:
        with refuses(TypeError):
            fl.Map(inner, add_key, **options)
    with refuses(TypeError, "(rows, keys)"):
        fl.Map(inner, lambda rows: rows, name="a")


def test_marking_around_a_map_that_moves_tokens():
    def marks(sampler, function, length, pattern):
        fields = {"inputs": fl.Field((length,), np.int32)}
        mapped = fl.Map(sampler, lambda rows, keys: {"inputs": function(rows["inputs"])}, name="m", fields=fields)
        return np.flatnonzero(fl.MarkPattern(mapped, pattern).rows([0])["event_mask"]).tolist()

    assert marks(fl.Windows(counting(9), 8), lambda ids: np.pad(ids, ((0, 0), (2, 0))), 10, [6, 7]) == [9]
    padded = fl.Windows(counting(5), 8, pad=True)
    assert marks(padded, lambda ids: 2 * ids, 8, [0]) == [0]
    with refuses(ValueError, "padding", "segment_ids"):
        marks(padded, lambda ids: np.roll(ids, 4, 1), 8, [0])


def test_mixing_a_wrapped_source_with_a_plain_one_names_the_field_and_the_wrapper():
    plain, weights = fl.Windows(counting(99), 4), {"a": 1, "b": 1}
    with refuses(ValueError, "'twice'", "missing in 'b'", "Wrap every source", "around the whole Mix"):
        fl.Mix({"a": Doubled(plain), "b": plain}, weights)
    each, whole = (
        fl.Mix(dict.fromkeys("ab", Doubled(plain)), weights),
        Doubled(fl.Mix({"a": plain, "b": plain}, weights)),
    )
    assert_same(each.rows(range(9)), whole.rows(range(9)))
