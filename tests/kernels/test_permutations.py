import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
import reference
from fastloader_kernels import cores, permute, unpermute
from helpers import counting, epoch

seeds = st.integers(0, 2**64 - 1)


def test_bijection_at_every_small_size_and_around_powers_of_two():
    for n in [*range(1, 400), *(2**k + d for k in range(9, 21) for d in (-1, 0, 1))]:
        order = permute(np.arange(n), n, seed=n)
        assert np.array_equal(np.sort(order), np.arange(n))
        assert np.array_equal(unpermute(order, n, seed=n), np.arange(n))


@given(st.integers(1, 2**62) | st.integers(1, 100) | st.just(2**62), st.integers(0), seeds, st.integers(0, 2**62))
def test_permutation_equals_its_definition(n, index, seed, number):
    moved = permute(index % n, n, seed=seed, epoch=number)
    assert moved == reference.permute(index % n, n, reference.key_of(seed, number))
    assert unpermute(moved, n, seed=seed, epoch=number) == index % n


@given(st.integers(1, 2**63 - 1) | st.just(3 * 2**61), st.integers(0, 2**62), seeds)
def test_draw_equals_its_definition(bound, counter, key):
    assert cores.draw_below(bound, counter, np.uint64(key)) == reference.draw(bound, counter, key)


def test_draws_have_no_modulo_bias():
    bound = 3 * 2**61  # without rejection, residues modulo 3 would come 3 : 3 : 2
    counts = np.bincount([cores.draw_below(bound, i, np.uint64(1)) % 3 for i in range(30_000)])
    assert np.abs(counts - 10_000).max() < 350


@pytest.mark.parametrize("n", [2, 3, 4])
def test_tiny_permutations_are_equally_likely(n):
    counts = collections.Counter(tuple(permute(range(n), n, epoch=e)) for e in range(6000))
    orders = list(itertools.permutations(range(n)))
    expected = 6000 / len(orders)
    assert all(abs(counts[order] - expected) < 4.5 * expected**0.5 for order in orders)


def test_batches_of_a_sorted_corpus_vary_as_a_true_shuffle_does():
    n, size, classes = 1 << 16, 64, 8
    labels = epoch(fl.Windows(counting(n + 1), 1))["inputs"].reshape(-1, size) * classes // n
    counts = (labels[:, :, None] == np.arange(classes)).sum(1)
    hypergeometric = size / classes * (1 - 1 / classes) * (n - size) / (n - 1)
    assert counts.var() == pytest.approx(hypergeometric, rel=0.06)


@pytest.mark.parametrize("sampler", [fl.Windows, fl.RandomWindows])
def test_seed_and_epoch_do_not_alias(sampler):
    a, b = (sampler(counting(4001), 4, seed=seed) for seed in (0, 1))
    assert np.mean(epoch(a, 1)["inputs"] == epoch(b, 0)["inputs"]) < 0.01
