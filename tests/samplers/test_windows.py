import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import fastloader as fl
import reference
from helpers import assert_same, counting, documents_of, epoch, refuses

lengths = st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(lambda sizes: sum(sizes) > 1)


@given(st.integers(2, 2000), st.integers(1, 700), st.integers(0, 2**64 - 1), st.integers(0, 2**40), st.booleans())
def test_windows_equal_their_definition(n, seq_len, seed, number, pad):
    assume(pad or n > seq_len)
    sampler = fl.Windows(counting(n), seq_len, seed=seed, pad=pad, pad_id=-7)
    count = len(range(0, n - 1 if pad else n - seq_len, seq_len))
    assert sampler.rows_per_epoch == count and ("loss_mask" in sampler.fields) == pad
    key = reference.key_of(seed, number)
    where = np.array([reference.permute(i, count, key) for i in range(count)])[:, None] * seq_len + np.arange(seq_len)
    rows, real = epoch(sampler, number), where < n - 1
    assert_same(rows["inputs"], np.where(real, where, -7))
    assert_same(rows["targets"], np.where(real, where + 1, -7))
    assert rows["inputs"].dtype == np.int32
    assert (sampler.stats.kept, sampler.stats.dropped, sampler.stats.padding) == (
        real.sum(),
        n - 1 - real.sum(),
        (~real).sum(),
    )


@given(lengths, st.integers(1, 8), st.booleans(), st.integers(0, 9))
def test_random_windows_equal_their_definition(sizes, seq_len, within, number):
    edges = np.cumsum([0, *sizes]) if within else [0, sum(sizes)]
    starts = [s for i in range(len(edges) - 1) for s in range(edges[i], edges[i + 1] - seq_len)]
    if not starts:
        with refuses(ValueError, f"seq_len={seq_len}"):
            fl.RandomWindows(documents_of(sizes), seq_len, within_documents=within)
        return
    sampler = fl.RandomWindows(documents_of(sizes), seq_len, seed=3, within_documents=within)
    assert sampler.rows_per_epoch == -(-(sum(sizes) - 1) // seq_len)
    key = reference.key_of(3, number)
    drawn = [starts[reference.draw(len(starts), i, key)] for i in range(sampler.rows_per_epoch)]
    assert_same(epoch(sampler, number)["targets"], np.add.outer(drawn, np.arange(1, seq_len + 1)))


@given(lengths, st.integers(1, 9), st.randoms())
def test_segments_follow_the_documents(sizes, seq_len, random):
    mask = np.array([random.random() < 0.7 for _ in range(sum(sizes))])
    owner = np.repeat(np.arange(len(sizes)), sizes)
    rows = epoch(fl.Windows(documents_of(sizes, mask), seq_len, pad=True, segments=True))
    for row in range(len(rows["inputs"])):
        found = reference.segments(rows, row)
        assert len({owner[segment[0][0]] for segment in found}) == len(found)
        for segment in found:
            assert len({owner[token] for token, _, _ in segment}) == 1
            assert all(learned == (mask[b] and owner[a] == owner[b]) for a, b, learned in segment)


def test_a_leading_separator_is_the_last_target_of_the_document_before():
    rows = epoch(fl.Windows(fl.Corpus.from_arrays([9, 1, 9, 2, 3], bos_id=9), 4, segments=True))
    assert rows["segment_ids"].tolist() == [[1, 1, 2, 2]] and rows["loss_mask"].all()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64"])
def test_outputs_large_enough_to_be_streamed_are_right_at_every_alignment(dtype):
    tokens = (np.arange(1031 * 2100 + 1) * 7919 % 60_001 - 200 * ("u" not in dtype)).astype(dtype)
    rows = epoch(fl.Windows(fl.Corpus.from_arrays(tokens), 1031, shuffle=False))
    assert_same(rows, {"inputs": tokens[:-1].reshape(-1, 1031), "targets": tokens[1:].reshape(-1, 1031)})


def test_bad_arguments_are_named():
    corpus = counting(100)
    for name, value in [("seq_len", 0), ("seq_len", -4), ("seq_len", 8.0), ("seed", -1), ("pad_id", 2**31)]:
        with refuses(Exception, name, value):
            fl.Windows(corpus, **{"seq_len": 8, name: value})
    with refuses(TypeError, "open_corpus"):
        fl.Windows("data/train", 8)
    with refuses(ValueError, "eos_id="):
        fl.Windows(corpus, 8, segments=True)
    sampler = fl.Windows(corpus, 8)
    for numbers in [-1], [2**63], [0.5], [[1]]:
        with refuses(Exception, "row_numbers"):
            sampler.rows(numbers)
    assert sampler.rows([])["inputs"].shape == (0, 8)


@pytest.mark.parametrize("bad", [np.empty((2, 7), np.int32), np.empty((2, 8)), np.empty((2, 16), np.int32)[:, ::2]])
def test_fill_checks_its_outputs(bad):
    with refuses(ValueError, "targets"):
        fl.Windows(counting(100), 8).fill(np.arange(2), {"inputs": np.empty((2, 8), np.int32), "targets": bad})
