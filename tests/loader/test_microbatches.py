import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from helpers import assert_resumes, assert_same, counting, documents_of, refuses, take

DEVICES = np.array(jax.devices("cpu"))
SIZES, COUNTS = {0: 24, 3: 48}, {0: 1, 2: 3, 5: 6}


def packed():
    return fl.Packed(documents_of([3, 9, 5, 14, 2] * 41), 8, max_segments=7)


def strided(batch, count):
    return {name: np.stack([np.asarray(array)[i::count] for i in range(count)]) for name, array in batch.items()}


def count_at(step):
    return COUNTS[max(first for first in COUNTS if first <= step)]


@pytest.mark.parametrize("route", ["direct", "public"])
@pytest.mark.parametrize("spec", [P("data"), P("data", "model"), P(("model", "data")), P(None, "data"), P()], ids=str)
def test_every_device_keeps_its_rows(spec, route, monkeypatch):
    monkeypatch.setenv("FASTLOADER_PLACEMENT", route)
    mesh = Mesh(DEVICES[::-1].reshape(2, 4), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    options = {"sharding": NamedSharding(mesh, spec), "epochs": 2}
    flat, loader = (fl.Loader(packed(), SIZES, microbatches=counts, **options) for counts in (None, COUNTS))
    for step, (batch, whole) in enumerate(zip(loader, flat, strict=True)):
        expected, specs = strided(whole, count_at(step)), loader.spec(step)
        assert batch.keys() == specs.keys() == whole.keys()
        for name, array in batch.items():
            assert array.sharding == specs[name].sharding == NamedSharding(mesh, P(None, *whole[name].sharding.spec))
            assert (array.shape, array.dtype) == (specs[name].shape, specs[name].dtype)
            for shard, own in zip(array.addressable_shards, whole[name].addressable_shards, strict=True):
                assert_same(shard.data, expected[name][shard.index])
                assert_same(shard.data, strided({name: own.data}, count_at(step))[name])
    assert step > 5 and not whole["valid"].all()
    assert_same(loader.as_map_dataset()[step], expected)
    assert_same(loader.row_numbers(step), flat.row_numbers(step))


@pytest.mark.parametrize("output", ["jax", "numpy", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("transformed", [False, True])
def test_every_output_with_and_without_a_transform(output, transformed):
    if output == "torch":
        pytest.importorskip("torch")
    seen = []

    def add_numbers(batch, row_numbers):
        seen.append(row_numbers.tolist())
        assert batch["input_ids"].shape == (len(row_numbers), 8)
        return {**batch, "numbers": row_numbers, "pairs": np.stack([row_numbers, -row_numbers], 1)}

    sampler = fl.Layout(fl.Packed(documents_of([3, 9, 5, 14, 2] * 40), 8, shift=False), "huggingface")
    options = {"output": output, "epochs": 1, "transform": add_numbers if transformed else None, "prefetch": 0}
    options |= {} if output == "jax" else {"rank": 1, "world_size": 2}
    flat, loader = (fl.Loader(sampler, SIZES, microbatches=counts, **options) for counts in (None, COUNTS))
    for step, (batch, whole) in enumerate(zip(loader, flat, strict=True)):
        assert_same(batch, strided(whole, count_at(step)))
        assert seen[-1:] == seen[-2:-1]
        for name, spec in loader.spec(step).items():
            assert (spec.shape, spec.dtype) == (batch[name].shape, np.asarray(batch[name]).dtype)
    assert (np.asarray(batch["labels"])[~np.asarray(batch["valid"])] == -100).all() and not batch["valid"].all()


def test_lanes_keep_their_places():
    streams = fl.Streams(counting(999), 4, 6)
    first, second = take(fl.Loader(streams, 6, microbatches=3), 2)
    assert_same(second["inputs"][..., 0], first["targets"][..., -1])


def test_a_state_records_none_of_the_three_options():
    plain, other = (
        iter(fl.Loader(packed(), 8)),
        iter(fl.Loader(packed(), 8, microbatches=2, balance=True, compact=True)),
    )
    take(plain, 3), take(other, 3)
    assert plain.get_state() == other.get_state()
    assert_resumes(lambda: fl.Loader(packed(), SIZES, microbatches=COUNTS, balance=True, epochs=2, output="numpy"))


def test_refusals():
    sharding = NamedSharding(Mesh(DEVICES[:4], ("data",)), P("data"))
    with refuses(ValueError, "batch_size=8", "microbatches=3"):
        fl.Loader(packed(), 8, microbatches=3)
    with refuses(ValueError, "step 9", "batch_size=12", "microbatches=2", "4 devices", "multiple of 8"):
        fl.Loader(packed(), {0: 8, 9: 12}, microbatches=2, sharding=sharding)
    with refuses(ValueError, "microbatches=4", "2 devices or ranks"):
        fl.Loader(packed(), 12, microbatches=4, output="numpy", rank=0, world_size=2)
    for value in 0, True, 2.0, {3: 2}:
        with refuses(Exception, "microbatches"):
            fl.Loader(packed(), 8, microbatches=value)
    with refuses(TypeError, "microbatches", "{first_step: value}"):
        fl.Loader(packed(), 8, microbatches=[1, 2])
    host = fl.Loader(packed(), 16, microbatches=4, output="numpy")
    for batches in host, iter(host), host.as_map_dataset():
        with refuses(ValueError, "microbatches", "sharding"):  # it would split the micro-batches, not their rows
            fl.to_device(batches, sharding)


def test_a_spec_that_was_already_moved(caplog):
    mesh = Mesh(DEVICES.reshape(4, 2), ("data", "seq"))
    batch = fl.Loader(packed(), 8, microbatches=2, sharding=NamedSharding(mesh, P("data", None, None))).batch_at(0)
    assert batch["inputs"].sharding.spec == P(None, "data", None) and not caplog.text
    fl.Loader(packed(), 8, microbatches=2, sharding=NamedSharding(mesh, P(None, "data")))
    assert "does not split the rows" in caplog.text
    with refuses(ValueError, "sharding", "two entries", "microbatches"):
        fl.Loader(packed(), 8, microbatches=2, sharding=NamedSharding(mesh, P(None, "data", "seq")))
