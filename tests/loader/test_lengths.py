"""`Loader(lengths=)`, against a slow schedule and the sampler's full-length rows."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from by_length import steps_by_length
from helpers import assert_resumes, assert_same, documents_of, refuses, take, through_json

LENGTHS = [4, 8, 16]
SIZES = np.random.default_rng(0).geometric(0.15, 120).clip(1, 16) + 1


def corpus(sizes=SIZES):
    return documents_of(list(sizes), first=1)  # so that 0 is only padding


def padded(**options):
    return fl.Padded(corpus(), 16, **options)


def loader_of(sampler=None, batch_size=4, **options):
    return fl.Loader(sampler or padded(), batch_size, **{"lengths": LENGTHS, "output": "numpy", **options})


def expected_steps(sampler, epoch, *arguments):
    """Measures the rows as they are built at full length."""
    n = sampler.rows_per_epoch
    rows = sampler.rows(range(epoch * n, (epoch + 1) * n))
    slots = np.count_nonzero(rows.get("inputs", rows.get("tokens")), -1).reshape(n, -1).max(1)
    return steps_by_length(slots, *arguments, first_row=epoch * n)


def cut(sampler, numbers, length, side="right"):
    """Builds a step at full length, and slices it."""
    real, batch = np.array(numbers) >= 0, sampler.rows(np.maximum(numbers, 0))
    for name, array in batch.items():
        array[~real] = sampler.ignored_values.get(name, 0)
        if "sequence" in (axes := sampler.fields[name].axes):
            batch[name] = array.take(
                range(length) if side == "right" else range(-length, 0), 1 + axes.index("sequence")
            )
    return batch | {"valid": real}


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 15), max_size=30),
    kind=st.sampled_from(["right", "left", "pairs"]),
    options=st.fixed_dictionaries({"seed": st.integers(0, 2**64 - 1), "shuffle": st.booleans()}),
    shift=st.booleans(),
    overflow=st.sampled_from(["drop", "truncate"]),
    lengths=st.sets(st.sampled_from([1, 2, 3, 4, 6])).map(lambda own: [*sorted(own), 12]),
    batch_size=st.integers(1, 3),
    drop=st.booleans(),
)
def test_every_view_of_a_step_follows_the_definition(sizes, kind, options, shift, overflow, lengths, batch_size, drop):
    data, options = corpus([12] * 6 + sizes[: len(sizes) // 2 * 2]), options | {"overflow": overflow}
    rows = (
        fl.Preferences(data, 12, **options)
        if kind == "pairs"
        else fl.Padded(data, 12, side=kind, shift=shift, **options)
    )
    loader = loader_of(rows, batch_size, lengths=lengths, epochs=2, drop_remainder=drop, prefetch=0)
    steps = [step for epoch in (0, 1) for step in expected_steps(rows, epoch, lengths, batch_size, drop)]
    assert len(loader) == 2 * loader.steps_per_epoch == len(steps)
    expected = [cut(rows, numbers, n, "left" if kind == "left" else "right") for n, numbers in steps]
    assert_same(list(loader), expected)
    n_given, places = 0, {}
    for step, (_, numbers) in enumerate(steps):
        assert loader.row_numbers(step).tolist() == numbers and loader.usage(step)[None].rows == n_given
        assert {k: a.shape for k, a in loader.spec(step).items()} == {k: a.shape for k, a in expected[step].items()}
        n_given += sum(row >= 0 for row in numbers)
        places |= {row: (step, place) for place, row in enumerate(numbers)}
    assert drop or sorted(places.keys() - {-1}) == list(range(2 * rows.rows_per_epoch))
    for document in range(0, data.n_documents, 3):
        assert loader.find(document, epoch=1) == [places[row] for row in rows.find(document, epoch=1) if row in places]
    assert loader.find(0, epoch=2) == []


def test_any_step_is_available_on_demand():
    loader = loader_of(rows := padded(seed=3), start_step=5)
    n, steps = loader.steps_per_epoch, expected_steps(rows, 10**12, LENGTHS, 4)
    for index in 0, n - 1:
        (length, numbers), step = steps[index], 10**12 * n + index
        assert_same(loader.batch_at(step), cut(rows, numbers, length))
        assert loader.explain(step) == [rows.spans(row) if row >= 0 else [] for row in numbers]
    assert f"(number {numbers[0]:,})" in loader.show(step) and f"row {len(numbers) - 1}: empty" in loader.show(step)
    assert_same([loader.as_map_dataset()[i] for i in range(n)], take(loader, n))
    assert loader.usage(3 * n)[None] == (360, 3 * (SIZES - 1).sum(), 3) and loader.repeats(3 * n) == {None: 3}


def test_an_epoch_of_several_chunks_is_listed_in_little_memory():
    sizes = np.random.default_rng(1).integers(2, 18, 70_000)
    loader = loader_of(rows := fl.Padded(corpus(sizes), 16), 500)
    expected = [numbers for _, numbers in steps_by_length(rows.lengths(np.arange(70_000)).tolist(), LENGTHS, 500)]
    assert [loader.row_numbers(step).tolist() for step in range(loader.steps_per_epoch)] == expected
    tracemalloc.start()
    loader.row_numbers(loader.steps_per_epoch)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * len(sizes)


def test_a_run_resumes_on_another_number_of_hosts():
    assert_resumes(lambda: loader_of(batch_size=12, epochs=2, prefetch=0))
    whole, first = list(loader_of(epochs=2)), iter(loader_of(rank=1, world_size=2))
    take(first, 7)
    state = through_json(first.get_state())
    assert state["settings"]["lengths"] == "4, 8, 16" and state["rows"] == sum(b["valid"].sum() for b in whole[:7])
    hosts = [iter(loader_of(rank=rank, world_size=4, epochs=2)) for rank in range(4)]
    for host in hosts:
        host.set_state(state)
    joined = [{name: np.stack([b[name] for b in own]) for name in own[0]} for own in zip(*hosts, strict=True)]
    assert_same([{name: np.concatenate(a) for name, a in batch.items()} for batch in joined], whole[7:])


def state_at(step, *arguments, **options):
    return iter(loader_of(*arguments, start_step=step, **options)).get_state()


def test_a_state_refuses_what_would_have_changed_its_steps():
    n = loader_of().steps_per_epoch
    for name, value in ("lengths", [8, 16]), ("lengths", None), ("batch_size", 8), ("drop_remainder", True):
        with refuses(ValueError, f"{name} was", "start_step=epoch"):
            iter(loader_of(**{name: value})).set_state(state_at(n))
    with refuses(ValueError, "lengths was None"):
        iter(loader_of()).set_state(state_at(1, lengths=None))
    (batches := iter(loader_of(drop_remainder=True))).set_state(state_at(2))
    assert_same(next(batches), loader_of().batch_at(2))
    (batches := iter(loader_of(epochs=2))).set_state(state_at(n, epochs=1))  # no row is missed
    assert len(list(batches)) == n


def test_an_exclusion_starts_with_an_epoch_that_has_not_begun():
    plain, rows = loader_of(), fl.Exclude(padded(), [5], from_row=120)
    with refuses(ValueError, "from_row=240"):
        iter(loader_of(rows)).set_state(state_at(plain.steps_per_epoch + 1))
    iter(loader := loader_of(rows)).set_state(state_at(plain.steps_per_epoch))
    for epoch in 0, 1:
        ((step, place),) = loader.find(5, epoch=epoch)
        assert [(step, place)] == plain.find(5, epoch=epoch)
        assert loader.batch_at(step)["loss_mask"][place].any() == (epoch == 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Layout(fl.Exclude(padded(shift=False, overflow="drop"), [1, 2]), "huggingface"),
        lambda: fl.MarkPattern(padded(), [7, 8]),
        lambda: fl.Exclude(fl.Preferences(corpus(), 16), [4]),
    ],
)
def test_wrappers_are_built_at_the_steps_length_and_survive_a_pickle(make):
    loader = pickle.loads(pickle.dumps(loader_of(rows := make(), epochs=1)))
    for step, batch in enumerate(loader):
        numbers = loader.row_numbers(step)
        assert_same(batch, cut(rows, numbers, 64 // len(numbers)))
        assert all(array.flags.c_contiguous for array in batch.values())


@pytest.mark.parametrize(("side", "compact"), [("left", False), pytest.param("right", True, marks=pytest.mark.slow)])
def test_columns_follow_the_shortened_rows(side, compact):
    wide = np.arange(16 * SIZES.sum(), dtype=np.float32).reshape(-1, 16)  # as wide as a row is long
    data = corpus().attach({"label": wide[:120]}, per="document").attach({"wide": wide}, per="target", fill=-1)
    rows = fl.Exclude(fl.Columns(fl.Padded(data, 16, side=side), ["label", "wide", "_document"]), [3])
    loader = loader_of(rows, 12, lengths=[8, 16], epochs=1, compact=compact)
    for step, batch in enumerate(loader):
        numbers = loader.row_numbers(step)
        assert_same(fl.expand(batch), cut(rows, numbers, 192 // len(numbers), side))


def test_tunix_gets_prompts_that_end_with_the_short_row():
    sizes = np.repeat(SIZES[:30], 2)
    mask = np.concatenate([np.arange(size) > 0 for size in sizes])
    data = fl.Corpus.from_arrays(np.where(mask, 9, 7), np.cumsum([0, *sizes]), mask)
    for batch in loader_of(fl.Layout(fl.Preferences(data, 16), "tunix"), epochs=1):
        assert batch["chosen_ids"].size == 64
        assert_same(batch["prompt_ids"].sum(1), 7 * batch["valid"])
        assert_same(batch["prompt_ids"][:, -1], 7 * batch["valid"])


def test_a_transform_sees_the_shortened_rows():
    loader = loader_of(epochs=1, transform=lambda batch, rows: {"inputs": batch["inputs"][:, ::-1], "rows": rows})
    batches = iter(loader)
    for step, plain in enumerate(loader_of(epochs=1)):
        assert_same(next(batches), {"inputs": plain["inputs"][:, ::-1], "rows": loader.row_numbers(step)})
    assert batches.stats.tokens == 64 * len(loader)


@pytest.mark.parametrize(
    ("kind", "compact"), [pytest.param(fl.Padded, True, marks=pytest.mark.slow), (fl.Preferences, False)]
)
def test_a_sharded_step_compiles_once_for_each_length(kind, compact):
    mesh, traced = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "seq")), []
    options = {"microbatches": 2, "lengths": [8, 16], "epochs": 1, "compact": compact, "balance": kind is fl.Padded}
    loader = loader_of(
        rows := kind(corpus(), 16), output="jax", sharding=NamedSharding(mesh, P("data", "seq")), **options
    )
    train = jax.jit(lambda batch: traced.append(None) or fl.expand(batch))
    plain, batches = loader_of(rows, lengths=[8, 16]), iter(loader)
    for step, batch in enumerate(batches):
        numbers = loader.row_numbers(step)
        assert sorted(numbers) == sorted(plain.row_numbers(step))
        found = train(batch)
        flat = {name: np.concatenate(np.asarray(array).swapaxes(0, 1)) for name, array in found.items()}
        assert_same(flat, cut(rows, numbers, 64 // len(numbers)))
        assert found["inputs"].addressable_shards[0].data.shape[-1] == 32 // len(numbers)
        described = [[(a.shape, a.sharding) for a in jax.tree.leaves(own)] for own in (batch, loader.spec(step))]
        assert described[0] == described[1]
    assert len(traced) == 2 and batches.stats.tokens == 64 * len(loader) * (1 + (kind is fl.Preferences))


@pytest.mark.slow
def test_a_compact_map_dataset_has_each_steps_format():
    compact, plain = loader_of(compact=True, lengths=[8, 16]).as_map_dataset(), loader_of(lengths=[8, 16])
    for step in range(4):
        assert_same(fl.expand(compact[step]), plain.batch_at(step))


@pytest.mark.parametrize("budget", [0, 2000, 1 << 20])
def test_a_bucket_is_read_ahead(remote, budget):
    fl.write_corpus(remote.folder, [np.arange(size) + 20 * i for i, size in enumerate(SIZES)])
    far, near = (loader_of(fl.Padded(own, 16), epochs=2, read_ahead_bytes=budget) for own in remote.both())
    assert_same(list(batches := iter(far)), list(near))
    assert batches.stats.requests == 1 if budget > 2000 else batches.stats.requests <= 240


def test_hosts_compare_their_lengths(monkeypatch):
    sent = []
    monkeypatch.setattr("fastloader.loader.hosts._collective", lambda *_: (0, lambda data: sent.append(data) or [data]))
    for options in {}, {}, {"lengths": [8, 16]}, {"drop_remainder": True}:
        loader_of(stop_step=5, **options).check_hosts()
    assert sent[0] == sent[2] and len(set(sent[::2])) == 3


class Longer(fl.Wrapper):
    def fill(self, row_numbers, out):
        super().fill(row_numbers, out)


def test_refusals():
    rows, line = padded(), NamedSharding(Mesh(np.array(jax.devices()), ("seq",)), P(None, "seq"))
    for sampler, options, kind, *words in [
        (rows, {"lengths": [5, 8, 16]}, ValueError, "[5, 8, 16]", "seq_len=16", "Pass lengths=[8, 16]"),
        (rows, {"lengths": [8, 4]}, ValueError, "Pass lengths=[4, 8, 16]"),
        (rows, {"lengths": []}, ValueError, "Pass lengths=[4, 8, 16]"),
        (rows, {"lengths": 8}, TypeError, "list of integers"),
        (rows, {"lengths": [0, 16]}, ValueError, "at least 1"),
        (rows, {"batch_size": {0: 4, 9: 8}}, ValueError, "no ramp"),
        (rows, {"skip_rows": [(1, 2)]}, ValueError, "skip_rows"),
        (rows, {"epochs": 0}, ValueError, "epochs"),
        (rows, {"batch_size": 99, "drop_remainder": True}, ValueError, "too few", "drop_remainder"),
        (rows, {"batch_size": 3, "rank": 0, "world_size": 2}, ValueError, "batch_size=3"),
        (rows, {"microbatches": 8}, ValueError, "batch_size=4"),
        (rows, {"output": "jax", "sharding": line}, ValueError, "(16, 4)", "not divisible"),
        (fl.Packed(corpus(), 16), {}, TypeError, "Packed", "fl.Padded"),
        (fl.Mix({"a": rows}, {"a": 1}), {"epochs": 1}, TypeError, "Mix", "concatenate"),
        (fl.PerEpoch(lambda epoch: rows), {}, TypeError, "PerEpoch"),
        (fl.Exclude(rows, [1], from_row=7), {}, ValueError, "from_row=7", "from_row=120"),
        (fl.Exclude(fl.Map(rows, lambda own, _: own, name="same"), [1]), {}, TypeError, "Map 'same'", "transform"),
        (Longer(rows), {}, TypeError, "Longer", "transform"),
    ]:
        with refuses(kind, *words):
            loader_of(sampler, **options)
    with refuses(ValueError, "remaining"):
        loader_of().remaining(1)
    loader_of(unused := padded())
    with refuses(ValueError, "seed"):
        unused.seed = 1
