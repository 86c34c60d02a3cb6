import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import fastloader as fl
from helpers import assert_resumes, counting, documents_of, epoch, refuses, take


@given(st.integers(2, 200), st.integers(1, 9), st.integers(1, 5), st.none() | st.integers(1, 30), st.integers(0, 5))
def test_lanes_continue_themselves_and_see_every_pair_once(n, seq_len, lanes, stream_len, number):
    assume(n > (stream_len or 0))
    sampler = fl.Streams(counting(n), seq_len, lanes, stream_len=stream_len, pad_id=-1)
    rows, size = epoch(sampler, number), sampler.stream_len + 1
    real = rows["loss_mask"]
    assert sorted(rows["inputs"][real]) == [t for t in range(n - 1) if t % size != size - 1]
    assert np.all(rows["targets"][real] == rows["inputs"][real] + 1) and np.all(rows["inputs"][~real] == -1)
    assert (sampler.stats.kept, sampler.stats.dropped) == (real.sum(), n - 1 - real.sum())
    assert np.array_equal(rows["reset"], real & (rows["inputs"] % size == 0))
    for g in np.flatnonzero(real[:, 0] & ~rows["reset"][:, 0]):
        assert g >= lanes and rows["inputs"][g, 0] == rows["targets"][g - lanes, -1]


def test_the_first_three_steps_reset_do_not_and_reset():
    batches = take(fl.Loader(fl.Streams(counting(65), 4, 2, stream_len=8), 2), 3)
    assert [batch["reset"].tolist() for batch in batches] == [
        [[x, False, False, False]] * 2 for x in (True, False, True)
    ]


def test_defaults_and_documents():
    assert fl.Streams(counting(60, doc_len=10), 4, 2).stream_len == 9
    assert fl.Streams(counting(60), 4, 2).stream_len == 29
    rows = epoch(fl.Streams(documents_of([3, 0, 1, 6]), 4, 1, reset_at_documents=True))
    assert rows["inputs"][rows["reset"]].tolist() == [0, 3, 4] and rows["loss_mask"].sum() == 9


def test_the_order_changes_with_seed_and_epoch():
    def order(number, **options):
        return bytes(epoch(fl.Streams(counting(500), 4, 2, stream_len=9, **options), number)["inputs"])

    assert len({order(0), order(1), order(0, seed=1)}) == 3
    assert order(0, shuffle=False) == order(1, shuffle=False)


def test_resuming_in_mid_stream():
    assert_resumes(lambda: fl.Loader(fl.Streams(counting(90), 4, 2, stream_len=10), 2, epochs=2))


def test_the_loader_protects_the_lanes_through_wrappers():
    streams = fl.Streams(counting(99), 4, 2)
    for sampler in streams, fl.MarkPattern(streams, [1]), fl.PerEpoch(lambda e: streams):
        for options in {"batch_size": 4}, {"batch_size": {0: 2, 5: 4}}, {"batch_size": 2, "skip_rows": [(2, 4)]}:
            with refuses(ValueError, "lanes=2"):
                fl.Loader(sampler, **options)
        with refuses(ValueError, "lanes"):
            fl.Mix({"a": sampler}, {"a": 1})
