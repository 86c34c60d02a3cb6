import functools
import pickle
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from helpers import Remote, assert_same, counting, refuses, take, through_json, write_track

DEVICES = np.array(jax.devices("cpu"))
COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
LENGTHS = [(i * i * 7 + i) % 61 for i in range(120)]
expand = jax.jit(fl.expand)


def corpus_of(dtype="uint16", masked=False, lengths=LENGTHS, seed=0):
    """Its ids reach both ends of what the dtype, and int32, can hold."""
    random, held = np.random.default_rng(seed), np.iinfo(dtype)
    low, high = max(held.min, -(2**31)), min(held.max, 2**31 - 1)
    tokens = random.integers(low, high, sum(lengths), endpoint=True)
    tokens[::7], tokens[3::11] = high, low
    mask = random.random(len(tokens)) < 0.6 if masked else None
    return fl.Corpus.from_arrays(tokens.astype(dtype), np.cumsum([0, *lengths]), mask)


def assert_identical(actual, expected):
    assert_same(actual, expected)
    assert {name: array.dtype for name, array in actual.items()} == {name: a.dtype for name, a in expected.items()}


def assert_expands(sampler, batch_size=24, n_steps=3, **options):
    plain, compact = (fl.Loader(sampler, batch_size, compact=flag, **options) for flag in (False, True))
    batches = take(zip(compact, plain, strict=True), n_steps)
    for batch, expected in batches:
        assert len(jax.tree.leaves(batch)) == 1
        assert_identical(expand(batch), expected)
    return batches[0][0]


def mixture(seq_len=40):
    sources = {
        "packed": fl.Packed(corpus_of("uint8"), seq_len, pad_id=-1),
        "masked": fl.Packed(corpus_of(masked=True), seq_len, overflow="split", pad_id=70_000),
        "windows": fl.Windows(corpus_of(seed=1), seq_len, segments=True, pad=True),
        "blocks": fl.Packed(corpus_of(), seq_len, shuffle=fl.BlockShuffle(block_tokens=300, width=4)),
    }
    inner = fl.Mix({"a": sources.pop("masked"), "b": sources.pop("windows")}, {"a": 1, "b": 1})
    return fl.Mix({**sources, "inner": inner}, {"packed": 1, "blocks": 1, "inner": 2})


def excluded(sampler):
    return fl.Exclude(sampler, range(0, 120, 3), from_row=30)


SAMPLERS = {
    "random windows": lambda: fl.RandomWindows(corpus_of(), 33),
    "padded windows": lambda: fl.Windows(corpus_of(), 100, pad=True, pad_id=-5),
    "masked windows": lambda: fl.Windows(corpus_of(masked=True), 16),
    "windows with segments": lambda: fl.Windows(corpus_of(), 100, segments=True, pad=True),
    "leading separators": lambda: fl.Windows(
        fl.Corpus.from_arrays(np.arange(999) ** 2 % 37, bos_id=1), 9, segments=True
    ),
    "cu_seqlens": lambda: fl.Packed(corpus_of(), 130, max_segments=5),
    "one slot": lambda: fl.Packed(corpus_of(), 1, max_segments=1),
    "unshifted": lambda: fl.Packed(corpus_of(), 40, shift=False, pad_id=9),
    "streams": lambda: fl.Streams(corpus_of(), 16, 24, stream_len=40, reset_at_documents=True),
    "mixture": mixture,
    "mixed windows": lambda: fl.Mix(
        {"a": fl.Windows(corpus_of("int8"), 8), "b": fl.Windows(corpus_of(masked=True), 8)}, {"a": 1, "b": 2}
    ),
    "mixed preferences": lambda: fl.Mix(
        {name: excluded(fl.Preferences(corpus_of(masked=True), 64, pad_id=ord(name))) for name in "ab"},
        {"a": 1, "b": 2},
    ),
    "excluded": lambda: excluded(fl.Packed(corpus_of(), 40, pad_id=7)),
    "excluded, with a pad_id that needs 32 bits": lambda: excluded(fl.Packed(corpus_of(), 40, pad_id=-1, shift=False)),
    "excluded windows": lambda: excluded(fl.Windows(corpus_of(), 40, segments=True, pad_id=7)),
    "packed across extents": lambda: fl.Packed(
        fl.Corpus.from_arrays(np.arange(999, dtype="uint16") ** 2 % 37, bos_id=1).select(range(39, 0, -3)), 24
    ),
    "per epoch": lambda: fl.PerEpoch(lambda epoch: fl.Windows(corpus_of(masked=epoch == 1, seed=epoch), 100, pad=True)),
    "maxtext": lambda: fl.Layout(mixture(), "maxtext"),
    "tunix": lambda: excluded(fl.Layout(fl.Packed(corpus_of(masked=True), 64, shift=False), "tunix")),
    "huggingface": lambda: fl.Layout(fl.Packed(corpus_of(masked=True), 64, shift=False), "huggingface"),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_expand_gives_the_plain_batch(name):
    sampler = SAMPLERS[name]()
    assert_expands(sampler, n_steps=12, epochs=sampler.rows_per_epoch and 2)


@pytest.mark.parametrize(
    "name", ["cu_seqlens", "unshifted", "streams", "mixture", "mixed windows", "mixed preferences"]
)
def test_a_split_sequence(name):
    sampler = SAMPLERS[name]()
    sharding = NamedSharding(Mesh(DEVICES[: 5 if name == "cu_seqlens" else 8].reshape(1, -1), ("a", "b")), P("a", "b"))
    assert_expands(sampler, n_steps=12, epochs=sampler.rows_per_epoch and 2, sharding=sharding)


def test_a_batch_with_a_split_sequence_can_be_moved_and_indexed():
    mesh = Mesh(DEVICES.reshape(2, 4), ("data", "seq"))
    options = {
        "sampler": fl.Packed(corpus_of(), 64),
        "batch_size": 8,
        "sharding": NamedSharding(mesh, P("data", "seq")),
    }
    expected, batch = (fl.Loader(**options, compact=flag).batch_at(1) for flag in (False, True))
    assert_identical(fl.expand(pickle.loads(pickle.dumps(jax.device_get(batch)))), expected)
    for n in 0, 1:
        assert_identical(*(fl.expand(jax.tree.map(lambda a: a[:n], own)) for own in (batch, expected)))  # noqa: B023
    for spec in P("seq", "data"), P("data"):
        assert_identical(jax.jit(jax.shard_map(fl.expand, mesh=mesh, in_specs=spec, out_specs=spec))(batch), expected)
    with refuses(ValueError, "to_device", "compact", "sharding"):
        take(fl.to_device(fl.Loader(options["sampler"], 8, compact=True, output="numpy"), options["sharding"]), 1)


@pytest.mark.parametrize("shape, seq_len", [((8, 1), 16), ((1, 4), 4)])
def test_explicit_axes_of_one_device(shape, seq_len):
    mesh = Mesh(DEVICES[: np.prod(shape)].reshape(shape), ("data", "seq"), axis_types=(AxisType.Explicit,) * 2)
    options = {"sharding": NamedSharding(mesh, P("data", "seq")), "epochs": 1, "batch_size": shape[0]}
    sampler = fl.Packed(corpus_of(), seq_len, max_segments=2)
    expected, batch = (fl.Loader(sampler, compact=flag, **options).batch_at(0) for flag in (False, True))
    assert_identical(expand(batch), expected)
    assert jax.tree.map(jax.typeof, expand(batch)) == jax.tree.map(jax.typeof, expected)


def test_strict_settings_and_host_memory():
    sampler, mesh = SAMPLERS["cu_seqlens"](), Mesh(DEVICES, ("data",))
    loader = fl.Loader(sampler, 8, sharding=NamedSharding(mesh, P("data"), memory_kind="pinned_host"), compact=True)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_identical(fl.expand(loader.batch_at(0)), sampler.rows(range(8)))
    assert fl.expand(loader.spec())["cu_seqlens"].shape == (8, 6)


@pytest.mark.parametrize("dtype, sent", [("uint8", 1), ("int16", 2), ("uint32", 4), ("int32", 4), ("int64", 4)])
def test_tokens_keep_their_width(dtype, sent):
    windows = assert_expands(fl.Windows(corpus_of(dtype), 64))
    assert jax.tree.leaves(windows)[0].nbytes == 24 * 65 * sent
    assert_expands(fl.Packed(corpus_of(dtype, masked=True), 70, max_segments=6, pad_id=-(2**31)))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 40), max_size=30), st.booleans())
def test_any_lengths(lengths, shift):
    sampler = fl.Packed(corpus_of(lengths=[*lengths, 2]), 34, max_segments=20, shift=shift)
    assert_expands(sampler, 8, n_steps=99, epochs=1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64"])
def test_outputs_large_enough_to_be_streamed_are_right_at_every_alignment(dtype):
    corpus = corpus_of(dtype, lengths=[n * 9 + 1 for n in LENGTHS])
    batch = assert_expands(fl.Packed(corpus, 1001), 4200, n_steps=1, prefetch=0)
    assert jax.tree.leaves(batch)[0].nbytes > 8 << 20


@pytest.mark.parametrize("kind", [fl.Packed, functools.partial(fl.Packed, shift=False), fl.Windows])
def test_rows_that_join_pieces_of_several_dtypes(kind):
    joined = fl.concatenate([corpus_of("uint8"), corpus_of(masked=True), corpus_of("uint8", seed=1)])
    assert_expands(kind(joined.select(np.random.default_rng(0).permutation(360)), 64), n_steps=9)


def test_bytes_for_each_token():
    corpus = corpus_of(masked=True, lengths=LENGTHS * 9)
    windows = fl.Windows(corpus_of(lengths=LENGTHS * 9), 128, pad=True)
    for sampler, most in (windows, 2.1), (fl.Packed(corpus, 128, max_segments=128), 5):
        with iter(fl.Loader(sampler, 8, compact=True)) as batches:
            (array,) = jax.tree.leaves(next(batches))
            assert batches.stats.tokens == 8 * 128 and batches.stats.bytes == array.nbytes <= most * 8 * 128


def test_a_batch_does_not_depend_on_what_its_memory_held():
    loader = fl.Loader(mixture(), 6, compact=True, output="numpy", prefetch=0)
    first = [jax.tree.leaves(loader.batch_at(step))[0].copy() for step in range(20)]
    for step in range(20):
        jax.tree.leaves(loader.batch_at(step))[0][:] = 255
        assert_same(jax.tree.leaves(loader.batch_at(step))[0], first[step])


MESHES = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "both": (AxisType.Explicit, AxisType.Auto),
}


@pytest.mark.parametrize("kind", MESHES)
@pytest.mark.parametrize("spec", [P("data"), P("data", "seq"), P(None, ("data", "seq"))], ids=str)
def test_shardings(kind, spec):
    sharding = NamedSharding(Mesh(DEVICES.reshape(2, 4), ("data", "seq"), axis_types=MESHES[kind]), spec)
    sampler = fl.Packed(corpus_of(masked=True), 72, max_segments=6)
    options = {"sharding": sharding, "epochs": 1, "microbatches": 3, "balance": True}
    plain, compact = (fl.Loader(sampler, 12, compact=flag, **options) for flag in (False, True))
    compiled = expand.lower(compact.spec()).compile()
    assert len(spec) > 1 or not COLLECTIVES.search(compiled.as_text())
    by_slot = jax.jit(lambda batch: [array for array in fl.expand(batch).values() if array.shape[-1] == 72])
    assert not COLLECTIVES.search(by_slot.lower(compact.spec()).compile().as_text())
    for batch, expected in zip(compact, plain, strict=True):
        assert_identical(fields := compiled(batch), expected)
    for name, array in expected.items():
        assert fields[name].sharding.is_equivalent_to(array.sharding, array.ndim)
        assert jax.typeof(fields[name]) == jax.typeof(array)
    if len(spec) > 1:  # no byte is sent twice
        (array,) = jax.tree.leaves(batch)
        assert sum(shard.data.nbytes for shard in array.addressable_shards) == array.nbytes


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("data"), P("data", "seq")], ids=str)
def test_inside_scan_vmap_and_shard_map(kind, spec):
    mesh = Mesh(DEVICES.reshape(4, 2), ("data", "seq"), axis_types=MESHES[kind])
    sampler, moved = fl.Preferences(corpus_of(), 64), P(None, *spec)
    options = {"sharding": NamedSharding(mesh, spec), "microbatches": 2}
    expected, batch = (fl.Loader(sampler, 8, compact=flag, **options).batch_at(1) for flag in (False, True))
    by_sides = P(None, "data", None, *spec[1:])
    ways = [
        lambda batch: jax.lax.scan(lambda _, one: (None, fl.expand(one)), None, batch)[1],
        jax.vmap(jax.vmap(fl.expand)),
        jax.shard_map(fl.expand, mesh=mesh, in_specs=moved, out_specs=by_sides),
        jax.shard_map(fl.expand, mesh=mesh, in_specs=P(None, "data"), out_specs=P(None, "data"), axis_names={"data"}),
    ]
    with jax.set_mesh(mesh):
        for way in ways:
            assert_identical(jax.jit(way)(batch), expected)
    assert_identical(fl.expand(batch), expected)


def test_from_a_bucket_and_through_pread(server):
    remote, source = Remote(server), corpus_of(masked=True)
    fl.write_corpus(remote.folder / "a", [source.document(i) for i in range(120) if LENGTHS[i]], eos_id=1)
    there, here = remote.both("a")
    for shuffle in True, fl.BlockShuffle(block_tokens=300, width=4):
        expected = take(fl.Loader(fl.Packed(here, 40, shuffle=shuffle), 8, balance=True, microbatches=2), 9)
        for corpus in there, fl.open_corpus(remote.folder / "a", read="pread"):
            loader = fl.Loader(fl.Packed(corpus, 40, shuffle=shuffle), 8, balance=True, microbatches=2, compact=True)
            assert_same([expand(batch) for batch in take(loader, 9)], expected)


def test_states_pickles_and_host_arrays():
    plain, compact = (fl.Loader(mixture(), 8, output="numpy", compact=flag) for flag in (False, True))
    batches, resumed = iter(plain), iter(pickle.loads(pickle.dumps(compact)))
    take(batches, 5)
    resumed.set_state(through_json(batches.get_state()))
    assert resumed.get_state() == batches.get_state()
    batch, expected = pickle.loads(pickle.dumps(next(resumed))), next(batches)
    assert isinstance(jax.tree.leaves(batch)[0], np.ndarray) and list(fl.expand(batch)) == list(expected)
    for same in batch, compact.as_map_dataset()[5], take(fl.to_device(compact), 6)[5], expected:
        assert_identical(fl.expand(same), expected)
    with jax.enable_x64():
        assert_identical(fl.expand(batch), expected)


def test_refusals(tmp_path):
    class Reversed(fl.Windows):
        def fill(self, row_numbers, out):
            super().fill(row_numbers, out)
            out["inputs"][:] = out["inputs"][:, ::-1]

    windows, unmasked = fl.Windows(counting(99), 4), fl.Windows(counting(99), 4, pad=True)
    mapped = fl.Map(windows, lambda rows, keys: rows, name="same")
    unmasked.fields = windows.fields
    replaced = fl.Windows(counting(99), 4)
    replaced.fill = mapped.fill
    write_track(tmp_path, "a", 300)
    for sampler, word in [
        (mapped, "Map 'same'"),
        (replaced, "Windows"),
        (fl.Mix({"a": windows, "b": mapped}, {0: {"a": 1}, 999: {"b": 1}}), "source 'b'"),
        (fl.MarkPattern(windows, [1]), "MarkPattern"),
        (Reversed(counting(99), 4), "Reversed"),
        (fl.LatentWindows(tmp_path), "LatentWindows"),
        (fl.Mix({"a": SAMPLERS["tunix"]()}, {"a": 1}), "Layout"),
        (unmasked, "loss_mask"),
    ]:
        with refuses(ValueError, "compact", word):
            fl.Loader(sampler, 4, compact=True)
    with refuses(ValueError, "compact", "transform"):
        fl.Loader(windows, 4, compact=True, transform=lambda batch, rows: batch)
    with refuses(TypeError, "compact", "'no'"):
        fl.Loader(windows, 4, compact="no")
    batch = fl.Loader(windows, 4, compact=True).batch_at(0)
    for use in (lambda: batch["inputs"]), (lambda: {**batch}), batch.items:
        with refuses(TypeError, "fl.expand", "inputs"):
            use()
    with refuses(TypeError, "expand", "None"):
        fl.expand(None)
    for change in (lambda array: array[:, :-1]), (lambda array: array.astype(float)):
        with refuses(ValueError, "int32[..., 5]"):
            fl.expand(jax.tree.map(change, batch))


def test_a_later_epoch_that_the_rows_cannot_hold_is_an_error():
    def wider(epoch):
        return fl.Windows(fl.Corpus.from_arrays(np.full(17, 200 * epoch, "uint16" if epoch else "uint8")), 4)

    def other(epoch):
        return (
            fl.Packed(counting(17, doc_len=17), 4) if epoch else fl.Windows(counting(17, doc_len=17), 4, segments=True)
        )

    assert_expands(fl.PerEpoch(wider), 4, n_steps=2)
    with refuses(ValueError, "400", "uint8", "epoch 0"):
        fl.Loader(fl.PerEpoch(wider), 4, compact=True).batch_at(2)
    with refuses(ValueError, "make_sampler(1)", "compact"):
        fl.Loader(fl.PerEpoch(other), 4, compact=True).batch_at(1)
    with refuses(ValueError, 2**31, "int32"):
        fl.Loader(fl.Windows(fl.Corpus.from_arrays(np.full(9, 2**31, "uint32")), 4), 2, compact=True).batch_at(0)
