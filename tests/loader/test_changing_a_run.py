"""Changing a run. Tokens equal their position plus one, so a batch shows where it came from, and 0 is padding."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastloader as fl
from helpers import (
    assert_resumes,
    assert_same,
    documents_of,
    epoch,
    prepare_bytes,
    refuses,
    take,
    through_json,
    write_jsonl,
)
from small_runs import SOME, corpus_of, loader_of, nested

LENGTHS = st.lists(st.integers(0, 30), min_size=4, max_size=25).filter(lambda lengths: max(lengths) > 14)
BLOCKS = fl.BlockShuffle(block_tokens=20, width=3)
SAMPLERS = {
    "packed": lambda c, n: fl.Packed(c, n, seed=3),
    "truncated": lambda c, n: fl.Packed(c, n, overflow="truncate", max_segments=3),
    "unshifted": lambda c, n: fl.Packed(c, n, shift=False),
    "blocks": lambda c, n: fl.Packed(c, n, shuffle=BLOCKS),
    "segments": lambda c, n: fl.Windows(c, n, segments=True),
    "windows": lambda c, n: fl.Windows(c, n, pad=True, shuffle=BLOCKS),
    "streams": lambda c, n: fl.Streams(c, n, 1, stream_len=11),
}


def pairs_in(rows, chosen=slice(None)):
    mask = rows["loss_mask"][chosen]
    if "tokens" in rows:
        tokens = rows["tokens"][chosen]
        return Counter(zip(tokens[:, :-1][mask[:, 1:]].tolist(), tokens[mask].tolist(), strict=True))
    return Counter(zip(rows["inputs"][chosen][mask].tolist(), rows["targets"][chosen][mask].tolist(), strict=True))


@settings(max_examples=120)
@given(
    LENGTHS,
    st.booleans(),
    st.sampled_from(list(SAMPLERS)),
    st.lists(st.integers(2, 12), min_size=3, max_size=3),
    st.data(),
)
def test_what_was_seen_and_what_remains_are_each_pair_once_twice_over(lengths, leading, kind, seq_lens, data):
    sampler = SAMPLERS[kind](corpus_of(lengths, leading), seq_lens[0])
    number = data.draw(st.integers(0, 2))
    whole, seen = pairs_in(epoch(sampler, number)), Counter()
    for seq_len in seq_lens[1:]:
        n_given, rows = data.draw(st.integers(0, sampler.rows_per_epoch - 1)), epoch(sampler, number)
        assume(pairs_in(rows, slice(n_given, None)))
        seen += pairs_in(rows, slice(n_given))
        view = loader_of(sampler, 1).remaining(number * sampler.rows_per_epoch + n_given)
        sampler, number = fl.Packed(pickle.loads(pickle.dumps(view)), seq_len, seed=seq_len), 0
        assert seen + pairs_in(epoch(sampler)) == whole


@given(LENGTHS, st.integers(2, 12), st.data())
def test_unseen_documents_remain_whole_and_only_they_without_partial(lengths, seq_len, data):
    corpus = corpus_of(lengths)
    loader = loader_of(fl.Packed(corpus, seq_len), 1)
    step = data.draw(st.integers(0, loader.steps_per_epoch - 1))
    touched = {span.document for earlier in range(step) for span in loader.explain(earlier)[0]}
    unseen = [corpus.document(i).tolist() for i, n in enumerate(lengths) if n > 1 and i not in touched]
    view = loader.remaining(step)
    assert all(document in [view.document(i).tolist() for i in range(view.n_documents)] for document in unseen)
    if not unseen:
        with refuses(ValueError, "No whole document", "partial=True"):
            loader.remaining(step, partial=False)
        return
    view = loader.remaining(step, partial=False)
    assert [view.document(i).tolist() for i in range(view.n_documents)] == unseen


RAMP, SKIPS, NAMES = {0: 2, 5: 4}, [(6, 10), (70, 77)], ["a", "in/b", "in/c"]


@pytest.mark.parametrize("step", [0, 3, 4, 12, 25])
def test_usage_and_remaining_through_mixtures_wrappers_ramps_and_skips(step):
    mix = nested(fl.first_row(9, RAMP, skip_rows=SKIPS))
    loader, rows = loader_of(mix, RAMP, skip_rows=SKIPS), mix.rows(np.arange(600))
    taken = [row for earlier in range(step) for row in loader.row_numbers(earlier).tolist()]
    skipped = [row for skip in SKIPS for row in range(*skip)]
    for i, name in enumerate(NAMES):
        own = np.flatnonzero(rows["inputs"][:, 0] // 1000 == i)
        usage = loader.usage(step)[name]
        n_rows = fl.Packed(corpus_of(SOME[5 * (i == 0) :]), 8).rows_per_epoch
        assert (usage.rows, usage.epochs) == (n := np.isin(own, taken).sum(), n / n_rows)
        assert usage.tokens == n * rows["loss_mask"][own[:n_rows]].sum() // n_rows
        to_come = np.setdiff1d(own[:n_rows], taken + skipped)
        assert pairs_in(epoch(fl.Packed(loader.remaining(step, source=name), 20))) == pairs_in(rows, to_come)
    table = str(loader.usage(step))
    assert "a phase starts at row 30, with step 9" in table and "a phase of in starts at row" in table
    assert table.split()[:6] == ["source", "rows", "tokens", "share", "epochs", "a"]
    with refuses(ValueError, "'in/b'", "'in'"):
        loader.remaining(step, source="in")


def test_a_run_on_the_remainder_resumes_and_refuses_another_remainder(tmp_path):
    prepare_bytes(iter(["x" * n for n in SOME]), tmp_path, val=0, test=0)

    def after(step):
        view = loader_of(fl.Packed(fl.open_corpus(tmp_path), 8)).remaining(step)
        return loader_of(fl.Packed(view, 32))

    assert_resumes(lambda: after(10), 3)
    view = after(10).sampler.corpus
    assert all(SOME[view.origin(i).line - 1] + 1 >= n for i, n in enumerate(view.document_lengths))
    with refuses(ValueError, "other data"):
        iter(after(11)).set_state(iter(after(10)).get_state())


def test_remaining_keeps_masks_prompts_and_pairs_and_leaves_out_exclusions():
    masked = documents_of([20, 20, 20, 20], np.arange(80) % 20 > 15, first=1)
    rows = fl.Packed(masked, 8, overflow="split")
    assert loader_of(rows).remaining(0).document_lengths.tolist() == [20] * 4
    assert pairs_in(epoch(fl.Packed(loader_of(rows).remaining(1), 32))) == pairs_in(epoch(rows), slice(2, None))
    assert loader_of(fl.Exclude(rows, [1, 2], from_row=1)).remaining(0).tokens(19, 21).tolist() == [20, 61]
    pairs = loader_of(fl.Preferences(masked, 20), 1)
    assert_same(fl.Preferences(pairs.remaining(1), 20).rows([0]), pairs.batch_at(1))
    each_epoch = fl.PerEpoch(lambda e: fl.Packed(corpus_of(SOME, first=1 + 1000 * e), 8))
    assert loader_of(each_epoch, 1).remaining(each_epoch.rows_per_epoch + 1).tokens(0, 1)[0] > 1000
    with refuses(TypeError, "with replacement"):
        loader_of(fl.RandomWindows(masked, 8)).remaining(1)


def blanked(rows, tokens, first):
    """The obvious way, which relies on each token being different."""
    rows = {name: array.copy() for name, array in rows.items()}
    hits = {name: np.isin(rows[name], tokens) for name in ("inputs", "targets", "tokens") if name in rows}
    for name, hit in hits.items():
        hit[:first] = False
        rows[name][hit], rows["loss_mask"][hit] = 0, False
        if name == "tokens":
            rows["loss_mask"][:, 1:] &= ~hit[:, :-1]
    return rows


@settings(max_examples=120)
@given(LENGTHS, st.booleans(), st.sampled_from(list(SAMPLERS)), st.integers(2, 12), st.data())
def test_exclusions_blank_their_documents_and_nothing_else(lengths, leading, kind, seq_len, data):
    corpus = corpus_of(lengths, leading)
    sampler = original = SAMPLERS[kind](corpus, seq_len)
    before = expected = sampler.rows(numbers := np.arange(2 * sampler.rows_per_epoch))
    for _ in range(2):
        ids, first = data.draw(st.sets(st.integers(0, len(lengths) - 1))), data.draw(st.integers(0, len(numbers)))
        sampler = fl.Exclude(sampler, ids, from_row=first)
        expected = blanked(expected, [token for i in ids for token in corpus.document(i)], first)
        assert_same(sampler.rows(numbers), expected)
    assert_same(original.rows(numbers), before)


def test_exclusions_reach_through_mixtures_and_come_before_a_map():
    mix, numbers = nested(), np.arange(300)
    documents = {"a": [0, 7], "in": {"b": np.arange(60) % 2 == 0}, "in/c": range(30, 60)}
    tokens = [*corpus_of(SOME).select([5, 12]).tokens(0, SOME[5] + SOME[12]), *range(2001 + sum(SOME[:30]), 3000)]
    tokens += [token for i in range(0, 60, 2) for token in corpus_of(SOME, first=1001).document(i)]
    excluded = pickle.loads(pickle.dumps(fl.Exclude(mix, documents, from_row=33)))
    assert_same(excluded.rows(numbers), blanked(mix.rows(numbers), tokens, 33))

    plain = fl.Mix(
        {name: fl.Packed(corpus_of(SOME, first=1 + 1000 * i), 8) for i, name in enumerate("ab")}, {"a": 1, "b": 2}
    )
    backwards = fl.Map(plain, lambda rows, _: {k: v[:, ::-1] if v.ndim > 1 else v for k, v in rows.items()}, name="b")
    expected = blanked(backwards.rows(numbers), corpus_of(SOME, first=1001).document(3), 0)
    assert_same(fl.Exclude(backwards, {"b": [3]}).rows(numbers), expected)


def test_excluding_one_side_of_a_preference_pair_blanks_both():
    tokens = [1, 2, 3, 1, 2, 4, 5, 6, 7, 5, 6, 8]
    pairs = fl.Preferences(fl.Corpus.from_arrays(tokens, [0, 3, 6, 9, 12], np.arange(12) % 3 == 2), 4)
    assert_same(epoch(fl.Exclude(pairs, [3])), blanked(epoch(pairs), [5, 6, 7, 8], 0))
    assert epoch(fl.Layout(fl.Exclude(pairs, [3]), "tunix"))["chosen_ids"].sum() == 3


def test_an_exclusion_may_be_added_on_resuming_but_not_in_the_past():
    batches = iter(loader_of(nested()))
    take(batches, 5)
    state, later = through_json(batches.get_state()), fl.Exclude(nested(), {"a": [1]}, from_row=10)
    (resumed := iter(loader_of(later))).set_state(state)
    with refuses(ValueError, "excluded was None", "from_row=10."):
        iter(loader_of(fl.Exclude(nested(), {"a": [1]}, from_row=9))).set_state(state)
    next(resumed)
    iter(loader_of(fl.Exclude(later, {"a": [2]}, from_row=12))).set_state(resumed.get_state())
    for other in nested(), fl.Exclude(nested(), {"a": [2]}, from_row=10):
        with refuses(ValueError, "excluded was '1 documents"):
            iter(loader_of(other)).set_state(resumed.get_state())


def test_exclude_refuses_a_wrapper_that_it_cannot_reach_through():
    class Ours(fl.Wrapper):
        def __init__(self, sampler, fill=None, step=1):
            super().__init__(sampler)
            self.own_fill, self.step = fill, step

        def fill(self, row_numbers, out):
            (self.own_fill or super().fill)(row_numbers * self.step, out)

    rows = fl.Packed(corpus_of(SOME), 8)
    assert_same(epoch(fl.Exclude(Ours(rows), [3])), blanked(epoch(rows), rows.corpus.document(3), 0))
    for wrapper in Ours(rows, rows.fill), Ours(rows, step=2):
        with refuses(TypeError, "Ours", "put Exclude inside"):
            fl.Exclude(wrapper, [3])


def test_advice_within_a_source_counts_that_sources_rows():
    def loader(from_row=None):
        rows = fl.Packed(corpus_of(SOME), 8)
        inner = rows if from_row is None else fl.Exclude(rows, [3], from_row=from_row)
        return iter(loader_of(fl.Mix({"a.b": inner, "c": rows}, {"a.b": 1, "c": 9})))

    take(batches := loader(), 20)
    with refuses(ValueError, "from_row=4."):
        loader(3).set_state(batches.get_state())
    loader(4).set_state(batches.get_state())


def test_exclude_says_why_it_cannot():
    corpus = corpus_of(SOME)
    for sampler, documents, words in [
        (fl.Windows(corpus, 8), [1], "no loss_mask"),
        (fl.PerEpoch(lambda e: fl.Packed(corpus, 8)), [1], "make_sampler"),
        (fl.Packed(corpus, 8), [60], "no document 60"),
        (fl.Packed(corpus, 8), {"a": [1]}, "only a Mix"),
        (nested(), [1], "{source: ids}"),
        (nested(), {"b": [1]}, "'in/b'"),
    ]:
        with refuses(Exception, words):
            fl.Exclude(sampler, documents)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(9, 17), st.integers(0, 7), st.integers(1, 9)), min_size=2, max_size=4))
def test_by_tokens_each_source_has_its_share_of_what_is_learned(cases):
    sources, weights = {}, {}
    for i, (length, n_masked, weight) in enumerate(cases):
        weights[str(i)] = weight
        corpus = documents_of([length] * 20, np.arange(20 * length) % length > n_masked if n_masked else None)
        sources[str(i)] = fl.Windows(corpus, 16, segments=True) if i == 3 else fl.Packed(corpus, 16)
    mix = fl.Mix(sources, weights, by="tokens")
    step = next(n for n in range(1000, 10**6, 1000) if min(u.epochs for u in loader_of(mix, 1).usage(n).values()) >= 20)
    rows = mix.rows(np.arange(step))
    learned = np.bincount(rows["source"], rows["loss_mask"].sum(1))
    np.testing.assert_allclose(
        learned / learned.sum(), np.divide(list(weights.values()), sum(weights.values())), atol=0.005
    )


@given(LENGTHS, st.booleans(), st.sampled_from(list(SAMPLERS)), st.integers(2, 12))
def test_usage_counts_whole_epochs_exactly_without_reading(lengths, leading, kind, seq_len):
    sampler = SAMPLERS[kind](corpus_of(lengths, leading), seq_len)
    n_rows, learned = sampler.rows_per_epoch, epoch(sampler)["loss_mask"].sum()
    assert loader_of(sampler, 1).usage(10**9 * n_rows) == {None: (10**9 * n_rows, 10**9 * learned, 10**9)}


def test_a_count_that_needs_a_scan_is_none_until_a_mixture_makes_it(caplog):
    windows = fl.Windows(documents_of([50, 50], np.arange(100) % 2 == 0), 10)
    assert loader_of(windows).usage(9)[None].tokens is None and "?" in str(loader_of(windows).usage(9))
    for _ in range(2):
        fl.Mix({"a": windows}, {"a": 1}, by="tokens")
    assert len(caplog.records) == 1 and "['a']" in caplog.text and loader_of(windows).usage(9)[None].tokens == 90


def test_a_phase_inside_a_step_draws_a_warning(caplog):
    loader_of(nested(40), 4)
    assert not caplog.text
    loader_of(nested(40), 4, skip_rows=[(3, 5)])
    assert "row 40, inside step 9" in caplog.text


def test_show_gives_sources_origins_masks_exclusions_and_unknown_ids(tmp_path):
    prepare_bytes(write_jsonl(tmp_path / "a.jsonl", ["one\x1b", " ", "two"]), tmp_path / "a", val=0, test=0)
    fl.write_corpus(tmp_path / "b", [([*b"ask:s", 999, *b"y"], [0, 0, 0, 0, 1, 1, 1])])
    corpora = {"a": fl.open_corpus(tmp_path / "a"), "b": fl.open_corpus(tmp_path / "b", tokenizer="bytes")}
    sources = {name: fl.Packed(corpus, 8) for name, corpus in (corpora | {"c": corpus_of([3])}).items()}
    shown = loader_of(fl.Exclude(fl.Mix(sources, dict.fromkeys("abc", 1)), {"a": [1]}), 3).show(0)
    for text in (
        f"document 0, tokens 0:5, {tmp_path}/a.jsonl:1\n    one\\x1b<|endoftext|>",
        f"document 1, tokens 0:4, {tmp_path}/a.jsonl:3, excluded\n    [[two<|endoftext|>]]",
        "source b\n  document 0, tokens 0:7\n    [[ask:]]s<id 999>y",
        "source c\n  document 0, tokens 0:3\n    1 2 3",
    ):
        assert text in shown
    assert "row 1: empty" in loader_of(sources["c"], epochs=1).show(0)


def test_a_refused_state_names_a_change_that_works():
    corpus = corpus_of(SOME)

    def loader(size=2, weights=None, corpus=corpus, seq_len=8, seed=0, **options):
        sources = {"a": fl.Packed(corpus, seq_len, seed=seed), "b": fl.Packed(corpus, seq_len)}
        return iter(loader_of(fl.Mix(sources, weights or {"a": 1, "b": 1}), size, **options))

    take(batches := loader(), 5)
    for changes, advice, advised in [
        ({"size": 4}, "{0: ..., 5: new_size}", {"size": {0: 2, 5: 4}}),
        ({"weights": {"a": 3, "b": 1}}, "add one at row 10", {"weights": {0: {"a": 1, "b": 1}, 10: {"a": 1}}}),
        ({"skip_rows": [(4, 6)]}, "row 10 or later", {"skip_rows": [(10, 12)]}),
        ({"seq_len": 16}, "remaining(5)", {}),
        ({"seed": 1}, "remaining(5)", {}),
        ({"corpus": corpus.select(range(50))}, "fl.Exclude(..., from_row=10)", {}),
    ]:
        with refuses(ValueError, advice):
            loader(**changes).set_state(batches.get_state())
        loader(**advised).set_state(batches.get_state())


def test_a_tighter_filter_on_resume_keeps_the_weights_if_the_advice_is_followed():
    corpus, weights = corpus_of([9] * 400), {0: {"a": 7, "b": 3}}
    sources = {"a": fl.Packed(corpus, 8), "b": fl.Packed(corpus, 8, seed=1)}
    take(batches := iter(old := loader_of(fl.Mix(sources, weights), 10)), 5)
    tighter = {**sources, "a": fl.Packed(corpus.select(range(0, 400, 2)), 8)}
    with refuses(ValueError, "remaining(5).select(...)", "phase at row 50"):
        iter(loader_of(fl.Mix(tighter, weights), 10)).set_state(batches.get_state())
    rest = old.remaining(5, source="a")
    sources["good"], weights[50] = fl.Packed(rest.select(range(0, rest.n_documents, 2)), 8), {"good": 7, "b": 3}
    (resumed := iter(loader_of(fl.Mix(sources, weights), 10))).set_state(batches.get_state())
    learned = sum(np.bincount(b["source"], b["loss_mask"].sum(1), 3) for b in take(resumed, 10))
    assert learned.tolist() == [0, 30 * 8, 70 * 8]


def test_two_sources_of_one_name_are_never_confused(caplog):
    a, b, c = (fl.Packed(corpus_of(SOME), 8, seed=seed) for seed in range(3))
    mix = fl.Mix({"web/en": a, "web": fl.Mix({"en": b, "fr": c}, {"en": 1, "fr": 1})}, {"web/en": 1, "web": 1})
    assert "Two sources are both called 'web/en'" in caplog.text
    loader = loader_of(fl.Exclude(mix, {"web/fr": [1]}), 4)
    assert loader.remaining(1, source="web/fr").n_tokens and loader.find(2, source="web/fr")
    for call in (
        lambda: loader.usage(1),
        lambda: loader.find(2, source="web/en"),
        lambda: loader.remaining(1, source="web/en"),
        lambda: fl.Exclude(mix, {"web/en": [1]}),
        lambda: fl.Exclude(mix, {"web": {"en": [1]}}),
    ):
        with refuses(ValueError, "'web/en'", "Rename one"):
            call()


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_the_advice_for_a_nested_mixture_gives_its_own_row(by):
    a, b, c = (fl.Packed(fl.Corpus.from_arrays(np.arange(n * 100), doc_len=n), 64) for n in (50, 60, 64))

    def loader(weights, **options):
        mix = fl.Mix({"in": fl.Mix({"a": a, "b": b}, weights, by=by), "c": c}, {"in": 1, "c": 1}, by=by)
        return fl.Loader(mix, 16, output="numpy", **options)

    old = loader({"a": 1, "b": 1}, start_step=50)
    state, used = iter(old).get_state(), old.usage(50)
    row = used["in/a"].rows + used["in/b"].rows
    with refuses(ValueError, "source 'in'", f"add one at row {row}:"):
        iter(loader({"a": 1})).set_state(state)
    iter(new := loader({0: {"a": 1, "b": 1}, row: {"a": 1}})).set_state(state)
    assert new.usage(100)["in/b"].rows == used["in/b"].rows


def test_pickling_an_iterator_points_to_its_state():
    with refuses(TypeError, "get_state()"):
        pickle.dumps(iter(loader_of(nested())))
