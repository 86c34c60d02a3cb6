import json
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

import fastloader as fl
from fastloader.loader.output import transfer
from helpers import assert_same, counting, documents_of, finish, free_port, refuses, start_python, take, through_json

DEVICES = np.array(jax.devices("cpu"))
RAMP = {0: 12, 3: 24}


def mixture():
    sources = {name: documents_of([3, 9, 5, 14, 2] * 6, first=1000 * i) for i, name in enumerate("ab")}
    packed = {name: fl.Packed(corpus, 8, max_segments=7) for name, corpus in sources.items()}
    return fl.Mix(packed, {0: {"a": 3, "b": 1}, 50: {"a": 1, "b": 2}})


@pytest.mark.parametrize("route", ["direct", "public"])
@pytest.mark.parametrize("axes", [("data", "model"), ("model", "data")])
@pytest.mark.parametrize("spec", [P("data"), P("data", "model"), P(("model", "data")), P(None, "data"), P()])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_every_device_holds_its_part_of_every_field(axes, spec, axis_type, route, monkeypatch):
    monkeypatch.setenv("FASTLOADER_PLACEMENT", route)
    mesh = Mesh(DEVICES[::-1].reshape(2, 4), axes, axis_types=(axis_type,) * 2)
    loader = fl.Loader(mixture(), 16, sharding=NamedSharding(mesh, spec))
    for batch, host in zip(take(loader, 3), fl.Loader(mixture(), 16, output="numpy"), strict=False):
        for name, array in batch.items():
            expected = NamedSharding(mesh, P(*tuple(spec)[:1]) if name in ("source", "cu_seqlens") else spec)
            assert array.sharding == loader.spec()[name].sharding == expected
            assert jax.typeof(array) == jax.typeof(jax.device_put(host[name], expected))
            for shard in array.addressable_shards:
                assert_same(shard.data, host[name][shard.index])


BY_ROWS = NamedSharding(Mesh(DEVICES, ("data",)), P("data"))


def public_calls(make):
    """How often JAX's public functions are called for the second batch. The first also checks the direct route."""
    batches = iter(make())
    next(batches)
    with (
        mock.patch.object(jax, "device_put", wraps=jax.device_put) as put,
        mock.patch.object(jax, "make_array_from_callback", wraps=jax.make_array_from_callback) as from_callback,
    ):
        batch = next(batches)
    assert_same(batch, fl.Loader(mixture(), 8, output="numpy").batch_at(1))
    return put.call_count + from_callback.call_count


@pytest.mark.parametrize("sharding", [None, DEVICES[1], BY_ROWS, BY_ROWS.with_memory_kind("pinned_host")], ids=str)
@pytest.mark.parametrize("route, calls_a_field", [("", 0), ("public", 1)])
def test_a_field_takes_no_public_call_by_default_and_one_on_the_public_route(
    sharding, route, calls_a_field, monkeypatch
):
    monkeypatch.setenv("FASTLOADER_PLACEMENT", route)
    loader = fl.Loader(mixture(), 8, sharding=sharding, prefetch=0)
    placed = fl.to_device(fl.Loader(mixture(), 8, output="numpy"), sharding, prefetch=0)
    monkeypatch.setenv("FASTLOADER_PLACEMENT", "only read when the loader is made")
    assert public_calls(lambda: loader) == public_calls(lambda: placed) == calls_a_field * len(mixture().fields)
    with refuses(ValueError, "FASTLOADER_PLACEMENT", "'public'", "only read"):
        fl.Loader(mixture(), 8)


@pytest.mark.parametrize("fault", ["missing", "another signature", "other values"])
def test_a_changed_jaxlib_falls_back_to_the_public_route_with_a_warning(fault, monkeypatch, caplog):
    def reversed_shards(kind, sharding, shards, *args, **options):
        return xla_client.batched_device_put(kind, sharding, shards[::-1], *args, **options)

    changed = {"another signature": lambda: None, "other values": reversed_shards}.get(fault)
    module = types.SimpleNamespace(batched_device_put=changed) if changed else types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "jaxlib.xla_client", module)
    transfer._warn_once.cache_clear()
    assert public_calls(lambda: fl.Loader(mixture(), 8, sharding=BY_ROWS, prefetch=0)) == len(mixture().fields)
    assert caplog.text.count("FASTLOADER_PLACEMENT=public") == 1


def test_spec_compiles_ahead_of_time():
    loader = fl.Loader(mixture(), RAMP, sharding=NamedSharding(Mesh(DEVICES[:4], ("data",)), P("data")))
    compiled = jax.jit(lambda batch: batch["inputs"].sum()).lower(loader.spec(3)).compile()
    assert compiled(loader.batch_at(5)) == np.asarray(loader.batch_at(5)["inputs"]).sum()


def test_thread_local_defaults_are_captured():
    sampler, mesh = fl.Windows(counting(99), 4), Mesh(DEVICES, ("data",))
    with jax.default_device(DEVICES[3]):
        on_default = fl.Loader(sampler, 8)
    with jax.set_mesh(mesh):
        on_mesh, by_spec = fl.Loader(sampler, 8), fl.Loader(sampler, 8, sharding=P("data"))
        plain = jax.device_put(np.zeros(8))
    default, unsharded, split, chosen = (
        take(loader, 2)[1]["inputs"]
        for loader in (on_default, on_mesh, by_spec, fl.Loader(sampler, 8, sharding=DEVICES[5]))
    )
    assert default.devices() == {DEVICES[3]} and not default.committed
    assert chosen.devices() == {DEVICES[5]} and chosen.committed
    assert unsharded.sharding == plain.sharding and split.sharding == NamedSharding(mesh, P("data"))


def test_sizes_that_the_mesh_does_not_divide():
    mesh = Mesh(DEVICES.reshape(4, 2), ("data", "model"))
    with refuses(ValueError, "batch_size=6", "divisible"):
        fl.Loader(fl.Windows(counting(99), 4), {0: 8, 9: 6}, sharding=NamedSharding(mesh, P("data")))
    with refuses(ValueError, "'inputs'", "(8, 5)"):
        fl.Loader(fl.Windows(counting(99), 5), 8, sharding=NamedSharding(mesh, P("data", "model")))


def test_resuming_on_four_three_one_and_six_ranks():
    state, batches = None, []
    for world_size in 4, 3, 1, 6:
        ranks = [
            iter(fl.Loader(mixture(), RAMP, output="numpy", rank=r, world_size=world_size)) for r in range(world_size)
        ]
        for rank in ranks if state else ():
            rank.set_state(state)
        for shares in take(zip(*ranks, strict=True), 2):
            batches.append({name: np.concatenate([share[name] for share in shares]) for name in shares[0]})
        state = through_json(ranks[-1].get_state())
        assert all(rank.get_state() == state for rank in ranks)
    assert_same(batches, take(fl.Loader(mixture(), RAMP), 8))


HOST = """
    import json, os, sys, jax, numpy as np
    port, process, n_processes, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    if n_processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, n_processes, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    import fastloader as fl, orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    from orbax.checkpoint import v1
    from test_placement import RAMP, mixture

    def report(batch, step):
        for name, array in batch.items():
            for shard in array.addressable_shards:
                rows = shard.index[0].indices(len(array))[:2]
                print(json.dumps(["shard", step, name, len(array), *rows, np.asarray(shard.data).tolist()]))

    devices = np.array(jax.devices()).reshape(2, -1)
    for axes in ("data", "model"), ("model", "data"):
        sharding, built = NamedSharding(Mesh(devices, axes), P("data")), []
        loader = fl.Loader(mixture(), RAMP, sharding=sharding, transform=lambda b, rows: built.append(len(rows)) or b)
        loader.batch_at(0)
        print(json.dumps(["built", axes[0], built[0]]))
        batches, twin = iter(loader), iter(loader)
        checkpointer, path = ocp.Checkpointer(ocp.JsonCheckpointHandler()), f"{folder}/{axes[0]}"
        if n_processes == 1:
            batches.set_state(checkpointer.restore(path + "-json"))
            v1.load_checkpointables(path, {"loader": twin})
            assert twin.step == batches.step == 4
        for _ in range(4):
            report(step=batches.step, batch=next(batches))
        if n_processes > 1:
            checkpointer.save(path + "-json", args=ocp.args.JsonSave(batches.get_state()))
            v1.save_checkpointables(path, {"loader": batches})

    if n_processes > 1:
        os.environ["FASTLOADER_PLACEMENT"] = "public"
        if process == 1:  # the other process does not wait for this one, so a collective would fail
            report(fl.Loader(mixture(), RAMP, sharding=NamedSharding(sharding.mesh, P("model"))).batch_at(4), 4)
        local = fl.Loader(mixture(), RAMP, output="numpy", rank=process, world_size=2)
        report(next(iter(fl.to_device(local, NamedSharding(Mesh(devices, ("data", "model")), P("data"))))), 0)
        try:
            fl.Loader(mixture(), 12)
        except fl.FastloaderError:
            print(json.dumps(["refused"]))
"""


@pytest.mark.slow
def test_real_processes_two_and_then_one_through_orbax(tmp_path):
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}
    options = {"env": {**env, "GLOO_SOCKET_IFNAME": "lo"}, "cwd": __file__.rpartition("/")[0]}
    port = free_port()
    outputs = [finish(process) for process in [start_python(HOST, port, i, 2, tmp_path, **options) for i in range(2)]]
    outputs.append(finish(start_python(HOST, port, 0, 1, tmp_path, **options)))
    lines = [json.loads(line) for out in outputs for line in out.splitlines() if line.startswith('["')]

    unbroken, covered = take(fl.Loader(mixture(), RAMP, output="numpy"), 8), set()
    for _, step, name, size, start, stop, values in (line for line in lines if line[0] == "shard"):
        assert size == len(unbroken[step][name])
        assert_same(values, unbroken[step][name][start:stop])
        covered |= {(step, row) for row in range(start, stop)}
    assert len(covered) == 3 * 12 + 5 * 24
    assert [line[1:] for line in lines if line[0] == "built"][:2] == [["data", 6], ["model", 12]]
    assert lines.count(["refused"]) == 2
    assert [path.name for path in (tmp_path / "data" / "loader").iterdir()] == ["state.json"]


def test_fields_are_sharded_by_their_declared_axes():
    mesh, windows = Mesh(DEVICES.reshape(2, 4), ("data", "seq")), fl.Windows(counting(999), 8)
    fields = {
        "input_ids": (fl.Field((8,), np.int32, axes=("sequence",)), P("data", "seq")),
        "pair": (fl.Field((2, 8), np.int32, axes=(None, "sequence")), P("data", None, "seq")),
        "features": (fl.Field((8, 3), np.int32, axes=("sequence", None)), P("data", "seq", None)),
        "histogram": (fl.Field((8,), np.int32, axes=(None,)), P("data")),
    }

    def reshape(rows, keys):
        ids = rows["inputs"]
        return {
            "input_ids": ids,
            "pair": np.stack([ids, -ids], 1),
            "features": ids[..., None] * [1, 2, 3],
            "histogram": ids,
        }

    sampler = fl.Map(windows, reshape, name="reshape", fields={name: field for name, (field, _) in fields.items()})
    sharding, host = NamedSharding(mesh, P("data", "seq")), fl.Loader(sampler, 4, output="numpy").batch_at(1)
    for name, array in fl.Loader(sampler, 4, sharding=sharding).batch_at(1).items():
        assert array.sharding.spec == fields[name][1]
        for shard in array.addressable_shards:
            assert_same(shard.data, host[name][shard.index])
    renamed = fl.Loader(windows, 4, sharding=sharding, transform=lambda batch, rows: {"input_ids": batch["inputs"]})
    assert renamed.batch_at(0)["input_ids"].sharding == sharding
    for axes in "sequence", ("time",), (None, None):
        with refuses(ValueError, "axes"):
            fl.Field((8,), np.int32, axes=axes)


def test_a_field_with_no_declared_axes_is_sharded_like_inputs_if_it_has_that_shape():
    class Own(fl.Sampler):
        fields = dict.fromkeys(["inputs", "weights"], fl.Field((8,), np.int32)) | {"other": fl.Field((4,), np.int32)}

        def fill(self, row_numbers, out):
            for array in out.values():
                array[:] = 0

    sharding = NamedSharding(Mesh(DEVICES.reshape(2, 4), ("data", "seq")), P("data", "seq"))
    specs = {name: array.sharding.spec for name, array in fl.Loader(Own(), 2, sharding=sharding).batch_at(0).items()}
    assert specs == {"inputs": P("data", "seq"), "weights": P("data", "seq"), "other": P("data")}


def test_what_jax_cannot_place_is_refused_by_name():
    sampler = fl.Windows(counting(99), 4)
    with refuses(ValueError, "UNCONSTRAINED", "pass None"):
        fl.Loader(sampler, 8, sharding=BY_ROWS.update(spec=P("data", P.UNCONSTRAINED)))
    for dtype in ">i4", "datetime64[s]", "U9":
        with refuses(ValueError, "'odd'", "astype"):
            fl.Loader(sampler, 8, transform=lambda batch, rows, dtype=dtype: {"odd": rows.astype(dtype)}).batch_at(0)
