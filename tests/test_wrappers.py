import gc
import threading
import weakref

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
import reference
from helpers import assert_resumes, assert_same, counting, epoch, refuses, take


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
