"""`cap_weights`, nested mixtures by tokens, and phases from JSON."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from helpers import Numbers, assert_same, documents_of, refuses, through_json


def packed(n_rows, learned=16):
    """Each row learns `learned` tokens, which must be over 8."""
    return fl.Packed(documents_of([learned + 1] * n_rows), 16)


def loader_of(sampler):
    return fl.Loader(sampler, 1, output="numpy")


def slowly_capped(sizes, weights, n_tokens):
    """Holds those that pass, shares out the rest, and starts over."""
    held = {}
    while True:
        scale = (n_tokens - sum(held.values())) / sum(w for name, w in weights.items() if name not in held)
        tokens = {name: held.get(name, scale * weight) for name, weight in weights.items()}
        if not (over := {name: sizes[name] for name in weights if tokens[name] > sizes[name] * (1 + 1e-12)}):
            return {name: n / n_tokens for name, n in tokens.items()}
        held |= over


CASE = st.tuples(st.integers(20, 300), st.integers(9, 16), st.integers(1, 9), st.sampled_from([0.5, 1, 4, None]))


@settings(max_examples=25)
@given(st.lists(CASE, min_size=1, max_size=5), st.integers(1, 99))
def test_capped_weights_keep_every_source_within_its_cap(cases, percent):
    cases = {str(i): case for i, case in enumerate(cases)}
    sources = {name: packed(*case[:2]) for name, case in cases.items()}
    weights, caps = ({name: case[i] for name, case in cases.items()} for i in (2, 3))
    sizes = {name: n * learned * (cap or math.inf) for name, (n, learned, _, cap) in cases.items()}
    n_tokens = min(sum(sizes.values()), 50_000) * percent / 100
    shares = fl.cap_weights(sources, weights, n_tokens, max_epochs=caps)
    assert shares == pytest.approx(slowly_capped(sizes, weights, n_tokens)) and sum(shares.values()) == pytest.approx(1)
    rows = fl.Mix(sources, shares, by="tokens").rows(np.arange(int(n_tokens) // 9 + 1))
    learned = rows["loss_mask"].sum(1)
    totals = np.bincount(rows["source"], learned * (np.cumsum(learned) <= n_tokens), len(cases))
    assert all(total <= size + 2 * 16 for total, size in zip(totals, sizes.values(), strict=True))


def test_the_longest_run_in_the_error_is_possible(caplog):
    sources = {"a": packed(10), "b": packed(7, 9), "unused": packed(1000)}
    with pytest.raises(fl.FastloaderError, match="n_tokens is 1,000,000") as caught:
        fl.cap_weights(sources, {"a": 1, "b": 9}, 1e6, max_epochs=5)
    longest = int(re.search(r"at most (\S+)", str(caught.value))[1].replace(",", ""))
    assert longest == 5 * (160 + 63)
    shares = fl.cap_weights(sources, {"a": 1, "b": 9}, longest, max_epochs=5)
    assert shares == {"a": 160 / 223, "b": 63 / 223, "unused": 0} and not caplog.records


def test_a_mixture_is_held_to_where_its_first_source_reaches_the_cap():
    inner = fl.Mix({"x": packed(10), "y": packed(100, 9)}, {"x": 1, "y": 1})
    shares = fl.cap_weights({"m": inner, "z": packed(5)}, {"m": 9, "z": 1}, 10_000, max_epochs={"m": 2, "z": None})
    assert shares["m"] * 10_000 == pytest.approx(20 * (16 + 9), abs=9)


def test_it_warns_only_of_sources_that_overlap(caplog):
    corpus = documents_of([9] * 20)
    sources = {name: fl.Packed(corpus.select(range(i, 20, 2)), 16) for i, name in enumerate(["even", "odd"])}
    sources["best"] = fl.Packed(corpus.select([3]), 16)
    fl.cap_weights(sources, {"even": 1, "odd": 1}, 50, max_epochs=1)
    assert not caplog.records
    fl.cap_weights(sources, dict.fromkeys(sources, 1), 50, max_epochs=1)
    assert "2 copies in the sources 'best', 'odd'" in caplog.text


@pytest.mark.parametrize(
    "change, words",
    [
        ({"n_tokens": 0}, ["n_tokens", "0"]),
        ({"n_tokens": "1e9"}, ["n_tokens", "'1e9'"]),
        ({"max_epochs": math.nan}, ["max_epochs", "nan"]),
        ({"max_epochs": {"a": 1}}, ["'b'", "None"]),
        ({"max_epochs": {"a": 1, "b": -1}}, ["max_epochs['b']", "-1"]),
        ({"max_epochs": {"a": 1, "b": 1, "c": 1}}, ["'c'", "a, b"]),
        ({"weights": {0: {"a": 1}}}, ["phases"]),
        ({"weights": {"c": 1}}, ["'c'"]),
        ({"sources": {"a": documents_of([9])}}, ["'a'", "Sampler"]),
        ({"sources": {"a": packed(9), "b": Numbers()}}, ["'b'", "loss_mask"]),
    ],
)
def test_bad_arguments_are_named(change, words):
    good = {"sources": {"a": packed(9), "b": packed(9)}, "weights": {"a": 1, "b": 1}, "n_tokens": 9, "max_epochs": 1}
    with refuses(fl.FastloaderError, *words):
        fl.cap_weights(**good | change)


def nested(by, phases):
    deep = fl.Mix({"p": packed(3, 9), "q": packed(3)}, {0: {"p": 1}, **phases})
    inner = fl.Mix({"deep": deep, "y": packed(3, 11)}, {0: {"deep": 3, "y": 1}, 2500: {"y": 1}}, by=by)
    return fl.Mix({"m": fl.Wrapper(inner), "z": packed(3, 13)}, {"m": 0.7, "z": 0.3}, by="tokens")


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_a_nested_mixture_has_its_share_of_tokens_in_each_of_its_phases(by, caplog):
    mix = nested(by, {700: {"q": 1}})
    rows = mix.rows(np.arange(5000))
    learned = rows["loss_mask"].sum(1).reshape(10, -1)
    shares = (learned * (rows["source"] == 0).reshape(10, -1)).sum(1) / learned.sum(1)
    np.testing.assert_allclose(shares, 0.7, atol=0.005)
    fl.Loader(mix, 7, output="numpy")
    assert not caplog.records  # of a phase inside a step


@pytest.mark.parametrize("step", range(20, 26))
def test_an_inner_phase_may_be_added_on_resuming(step):
    before = loader_of(nested("tokens", {}))
    after = loader_of(nested("tokens", {before.usage(step)["m/deep/p"].rows: {"q": 1}}))
    assert_same(after.sampler.rows(range(step)), before.sampler.rows(range(step)))
    state = iter(fl.Loader(before.sampler, 1, output="numpy", start_step=step)).get_state()
    (batches := iter(after)).set_state(state)
    assert batches.step == step and after.usage(99)["m/deep/q"].rows


def test_phases_take_the_keys_of_json_and_sources_may_still_have_such_names():
    sources = {"0": packed(9), "10": packed(9, 9)}
    for weights in {"0": 1, "10": 3}, {0: {"0": 1}, 10: {"10": 1}, 9: {"0": 1, "10": 1}}:
        ours, loaded = fl.Mix(sources, weights), fl.Mix(sources, through_json(weights))
        assert_same(loaded.rows(range(30)), ours.rows(range(30)))
        assert loaded.identity(30) == ours.identity(30)
    with refuses(ValueError, "Two phases", "row 0"):
        fl.Mix(sources, {0: {"0": 1}, "0": {"10": 1}})
    with refuses(TypeError, "first row", "'1e3'"):
        fl.Mix(sources, {"0": {"0": 1}, "1e3": {"10": 1}})
