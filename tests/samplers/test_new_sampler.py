"""A token sampler that is defined outside the package gets every feature, or a clear refusal."""

import pickle
from unittest import mock

import numpy as np
import pytest

import fastloader as fl
from fastloader.samplers.fields import token_fields
from helpers import Remote, assert_resumes, assert_same, documents_of, refuses, take
from spliced import Spliced

LENGTHS, SEQ_LEN, HALF = [9, 30, 5, 17] * 6, 8, 4
N_TOKENS = sum(LENGTHS)


def corpus():
    """Each token is its position plus one, so 0 is padding."""
    return documents_of(LENGTHS, first=1)


def mixed():
    return fl.Mix({"new": Spliced(corpus(), SEQ_LEN), "packed": fl.Packed(corpus(), SEQ_LEN)}, {"new": 2, "packed": 1})


def test_its_rows_hold_its_pieces():
    rows = Spliced(corpus(), SEQ_LEN).rows([1])
    end = N_TOKENS - 2 * HALF
    assert rows["inputs"].tolist() == [[5, 6, end, end + 1, end + 2, end + 3, 0, 0]]
    assert rows["targets"].tolist() == [[6, 7, end + 1, end + 2, end + 3, end + 4, 0, 0]]
    assert rows["segment_ids"].tolist() == [[1, 1, 2, 2, 2, 2, 0, 0]]
    assert rows["positions"].tolist() == [[0, 1, 0, 1, 2, 3, 0, 0]]
    assert rows["loss_mask"].tolist() == [[True] * 6 + [False] * 2]


def test_in_a_mixture_beside_another_of_its_kind():
    sources = {"a": Spliced(corpus(), SEQ_LEN), "b": Spliced(documents_of([50, 70], first=1000), SEQ_LEN)}
    rows = pickle.loads(pickle.dumps(fl.Mix(sources, {"a": 1, "b": 1}))).rows(range(60))
    for i, source in enumerate(sources.values()):
        assert_same({name: rows[name][rows["source"] == i] for name in source.fields}, source.rows(range(30)))


def test_exclude_blanks_one_document():
    before, after = (sampler.rows(range(90)) for sampler in (mixed(), fl.Exclude(mixed(), {"new": [1]})))
    inputs, targets = (
        np.isin(before[name], range(10, 40)) & (before["source"] == 0)[:, None] for name in list(before)[:2]
    )
    assert inputs.any()
    assert_same(after["inputs"], np.where(inputs, 0, before["inputs"]))
    assert_same(after["targets"], np.where(targets, 0, before["targets"]))
    assert_same(after["loss_mask"], before["loss_mask"] & ~inputs & ~targets)


@pytest.mark.parametrize("make", [lambda: Spliced(corpus(), SEQ_LEN), lambda: fl.Exclude(mixed(), {"new": [1]})])
def test_compact_batches_expand_to_the_plain_ones(make):
    compact, plain = (take(fl.Loader(make(), 8, compact=flag), 6) for flag in (True, False))
    assert_same(list(map(fl.expand, compact)), plain)


def test_balance_evens_out_its_costs():
    def slowest(balance):
        loader = fl.Loader(Spliced(corpus(), SEQ_LEN), 4, output="numpy", rank=0, world_size=2, balance=balance)
        ids = loader.sampler.rows(loader.row_numbers(0))["segment_ids"]
        return ((ids == 1).sum(1) ** 2 + (ids == 2).sum(1) ** 2).reshape(2, 2).sum(1).max()

    assert (slowest(False), slowest(True)) == (9 + 16 + 32, 1 + 16 + 32)


def test_explain_find_show_and_usage():
    loader, offsets = fl.Loader(mixed(), 6, output="numpy"), np.cumsum([0, *LENGTHS])
    for step in range(10):
        batch = loader.batch_at(step)
        for place, spans in enumerate(loader.explain(step)):
            held = {int(offsets[s.document]) + i + 1 for s in spans for i in range(s.start, s.stop)}
            assert held == {*batch["inputs"][place].tolist(), *batch["targets"][place].tolist()} - {0}
            assert all((step, place) in loader.find(s.document, source=s.source) for s in spans)
    assert "source new" in loader.show(0)
    assert loader.usage(10)["new"] == (40, None, 40 / 45)  # its learned tokens are not known without a scan
    with refuses(TypeError, "Spliced", "with replacement"):
        loader.remaining(3, source="new")


def test_states_resume_and_know_its_data():
    assert_resumes(lambda: fl.Loader(mixed(), 6, output="numpy"), 5)
    state = iter(fl.Loader(Spliced(corpus(), SEQ_LEN), 4, start_step=2)).get_state()
    with refuses(ValueError, "corpus.tokens"):
        iter(fl.Loader(Spliced(documents_of(LENGTHS), SEQ_LEN), 4)).set_state(state)


def test_its_state_knows_its_documents_and_padding_without_being_told():
    state, padded = iter(fl.Loader(Spliced(corpus(), SEQ_LEN), 4, start_step=2)).get_state(), Spliced(corpus(), SEQ_LEN)
    padded.pad_id = 1
    for sampler, word in (Spliced(documents_of(LENGTHS[::-1], first=1), SEQ_LEN), "documents"), (padded, "pad_id"):
        with refuses(ValueError, f"{word} was"):
            iter(fl.Loader(sampler, 4)).set_state(state)


def test_unshifted_rows_follow_from_its_fields():
    class Single(Spliced):
        def _locate(self, row_numbers):
            return np.arange(len(row_numbers)), 9 * row_numbers, 2 * row_numbers % 4

    sampler = Single(corpus(), SEQ_LEN)
    sampler.fields, sampler.rows_per_epoch = token_fields(SEQ_LEN, segments=True, masked=True, shift=False), 2
    assert sampler.rows([0, 1])["tokens"][:, :4].tolist() == [[1, 0, 0, 0], [10, 11, 12, 0]]
    assert (sampler.find(0), sampler.find(1)) == ([0], [1])


def test_a_false_trait_or_a_missing_mask_is_refused():
    class Contiguous(Spliced):
        def __traits__(self):
            return super().__traits__()._replace(contiguous=True)

    with refuses(ValueError, "row 0", "contiguous is declared"):
        fl.Loader(Contiguous(corpus(), SEQ_LEN), 2, compact=True).batch_at(0)
    for mask, word in (None, "fill it"), (np.ones(N_TOKENS, bool), "masked=True"):
        sampler = Spliced(documents_of(LENGTHS, mask), SEQ_LEN)
        sampler.fields = token_fields(SEQ_LEN, segments=False, masked=False)
        with refuses(ValueError, word):
            sampler.rows([0])


def test_a_bucket_is_read_ahead(server):
    remote = Remote(server)
    np.arange(1, 5000, dtype=np.uint16).tofile(remote.folder / "a.bin")
    ours, theirs = (iter(fl.Loader(Spliced(c, SEQ_LEN), 4, output="numpy")) for c in remote.both(dtype="uint16"))
    assert_same(take(ours, 100), take(theirs, 100))
    assert ours.get_state() == theirs.get_state() and 0 < ours.stats.requests < 5


@pytest.mark.parametrize(
    "pieces, word",
    [
        (([0], [0], [1]), "every row a piece"),
        (([1, 0], [0, 0], [1, 1]), "sorted by row"),
        (([0, 1], [0, N_TOKENS - 1], [1, 1]), "within the corpus"),
        (([0, 1], [0, -1], [1, 1]), "within the corpus"),
        (([0, 1, 1], [0, 0, 0], [1, 5, 4]), "8 slots"),
    ],
)
def test_pieces_that_would_corrupt_memory_are_refused(pieces, word):
    class Faulty(Spliced):
        def _locate(self, row_numbers):
            return pieces

    with refuses(ValueError, "Faulty._locate", word):
        Faulty(corpus(), SEQ_LEN).rows([0, 1])


def negated(fill):
    def replacement(row_numbers, out):
        fill(row_numbers, out)
        out["inputs"] *= -1

    return replacement


@pytest.mark.parametrize("used_before", [False, True])
def test_a_fill_that_is_replaced_on_an_instance_is_never_bypassed(used_before):
    source, expected = fl.Packed(corpus(), SEQ_LEN), mixed().rows(range(30))
    mix = fl.Mix({"new": Spliced(corpus(), SEQ_LEN), "packed": source}, {"new": 2, "packed": 1})
    compact = fl.Loader(mix, 6, compact=True)
    if used_before:
        mix.rows([0, 1, 2]), compact.batch_at(0)
    with mock.patch.object(source, "fill", negated(source.fill)):
        assert mix.runs_user_code
        assert_same(mix.rows(range(30))["inputs"], expected["inputs"] * np.where(expected["source"], -1, 1)[:, None])
        for use in lambda: compact.batch_at(0), lambda: fl.Loader(mix, 6, compact=True):
            with refuses(ValueError, "compact=True", "Packed in source 'packed'"):
                use()
        with refuses(TypeError, "fill() that was assigned to this Packed"):
            fl.Exclude(mix, {"packed": [1]})
    assert_same(mix.rows(range(30)), expected)


def test_a_subclass_may_use_any_plain_name():
    names = "children", "route", "rebuild", "traits", "evidence", "role", "footprints", "route_rows", "shares", "divide"

    def cluttered(kind, *args):
        return type(kind.__name__, (kind,), dict.fromkeys(names, "the user's"))(*args)

    sources = {"new": Spliced(corpus(), SEQ_LEN), "packed": cluttered(fl.Packed, corpus(), SEQ_LEN)}
    sampler = cluttered(fl.Wrapper, cluttered(fl.Mix, sources, {"new": 2, "packed": 1}))
    ours, theirs = (
        iter(fl.Loader(fl.Exclude(own, {"packed": [1]}), 6, balance=True, compact=True)) for own in (sampler, mixed())
    )
    assert_same(fl.expand(next(ours)), fl.expand(next(theirs)))
    assert ours.get_state()["settings"] == theirs.get_state()["settings"]


def test_a_role_is_not_part_of_a_field_and_does_not_follow_it_to_another_name():
    layout = fl.Layout(fl.Packed(corpus(), SEQ_LEN, shift=False), "huggingface")
    assert layout.fields["input_ids"] == fl.Field((SEQ_LEN,), np.int32)
    fields = {**layout.fields, "copy": layout.fields["input_ids"]}
    copied = fl.Map(layout, lambda rows, keys: {**rows, "copy": rows["input_ids"]}, name="copy", fields=fields)
    next(batches := iter(fl.Loader(copied, 2, output="numpy")))
    assert batches.stats.tokens == 2 * SEQ_LEN
