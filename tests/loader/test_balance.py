import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
import reference
from helpers import ROOT, Remote, assert_same, counting, documents_of, finish, free_port, refuses, start_python, take

LENGTHS = [(i * i * 7 + i) % 83 for i in range(300)]
BLOCKS = fl.BlockShuffle(block_tokens=256, width=8)


def corpus(first=0):
    return documents_of(LENGTHS, first=first)


def cost_of(ids):
    return sum(int(np.sum(ids == segment)) ** 2 for segment in set(ids.tolist()) - {0})


def ranks(sampler, size, world_size, **options):
    return [
        fl.Loader(sampler, size, output="numpy", rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


def segments_from_ids(rows, keys):
    return {**rows, "segment_ids": 1 + np.cumsum(rows["inputs"] % 23 == 0, 1)}


def mixture():
    sources = {name: fl.Packed(corpus(), 64, seed=i) for i, name in enumerate("abc")}
    sources["d"] = fl.Exclude(fl.Windows(corpus(), 64, segments=True), [3])
    sources["e"] = fl.Mix({"f": fl.PerEpoch(lambda epoch: fl.Packed(corpus(epoch), 64))}, {"f": 1})
    return fl.Mix(sources, dict.fromkeys(sources, 1))


def mapped():
    windows = fl.Windows(corpus(), 64)
    fields = {**windows.fields, "segment_ids": windows.fields["inputs"]}
    return fl.Map(windows, segments_from_ids, name="segments", fields=fields)


SAMPLERS = {
    "packed": fl.Packed(corpus(), 64),
    "unshifted": fl.Packed(corpus(), 64, shift=False),
    "windows": fl.Windows(corpus(), 64, segments=True, pad=True),
    "mixture": mixture(),
    "layout": fl.Mix({"a": fl.Layout(fl.Packed(corpus(), 64), "maxtext")}, {"a": 1}),
    "mapped": mapped(),
}


@given(
    st.sampled_from(list(SAMPLERS)), st.integers(1, 7), st.integers(1, 3), st.integers(1, 4), st.booleans(), st.data()
)
def test_against_the_reference(name, world_size, n_rows, count, finite, data):
    sampler, size = SAMPLERS[name], world_size * n_rows * count
    options = {"epochs": 1 if finite and sampler.rows_per_epoch else None, "skip_rows": [(5, 9)]}
    plain = fl.Loader(sampler, size, output="numpy", **options)
    step = len(plain) - 1 if options["epochs"] else data.draw(st.integers(0, 20))
    batch = plain.batch_at(step)
    costs = [cost_of(ids) for ids in batch.get("segment_ids", batch.get("inputs_segmentation"))]
    places = reference.balanced(costs, world_size, count)
    loaders = ranks(sampler, size, world_size, balance=True, microbatches=count, **options)
    assert_same(loaders[-1].row_numbers(step), plain.row_numbers(step)[places])
    shares = [loader.batch_at(step) for loader in loaders]
    for field, array in batch.items():
        assert_same(
            np.concatenate([share[field] for share in shares], 1).swapaxes(0, 1).reshape(array.shape), array[places]
        )


@pytest.mark.parametrize("spec, n_shares", [(P("data"), 4), (P("model", "data"), 2), (P(("data", "model")), 8)])
def test_it_balances_the_batch_axis_of_a_sharding(spec, n_shares):
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("data", "model")), spec)
    loader, host = (
        fl.Loader(mixture(), 16, sharding=sharding, balance=True),
        ranks(mixture(), 16, n_shares, balance=True),
    )
    for step, batch in enumerate(take(loader, 30)):  # in tasks of several steps
        assert_same(batch, mixture().rows(host[0].row_numbers(step)) if step % 10 == 9 else loader.batch_at(step))


def test_explain_find_and_show_give_the_real_places():
    (loader, *_) = loaders = ranks(SAMPLERS["packed"], 24, 4, balance=True, microbatches=2, epochs=1)
    offsets = np.cumsum([0, *LENGTHS])
    for step in 0, len(loader) - 1:
        inputs = np.concatenate([own.batch_at(step)["inputs"] for own in loaders], 1)
        shown = loader.show(step)
        for place, spans in enumerate(loader.explain(step)):
            assert inputs[place % 2, place // 2, 0] == (offsets[spans[0].document] + spans[0].start if spans else 0)
            assert all((step, place) in loader.find(span.document) for span in spans)
            assert (f"row {place}: empty" in shown) == (not spans)


def test_it_reads_no_token():
    class Unreadable(fl.Corpus):
        n_tokens, dtype, document_offsets = sum(LENGTHS), np.dtype("int32"), np.cumsum([0, *LENGTHS])

        def tokens(self, start, stop):
            raise AssertionError

    sources = {"a": fl.Packed(Unreadable(), 64), "b": fl.Map(fl.Packed(corpus(), 64), lambda r, k: 1 / 0, name="no")}
    loader = fl.Loader(fl.Mix(sources, {"a": 1, "b": 1}), 8, microbatches=2, balance=True)
    assert sorted(loader.row_numbers(2)) == list(range(16, 24))


def test_under_block_shuffle_rows_stay_on_their_rank_and_nothing_more_is_fetched(server):
    remote = Remote(server)
    fl.write_corpus(remote.folder / "a", [np.arange(1, n + 1) for n in LENGTHS if n], eos_id=0)
    fetched = []
    for balance in False, True:
        sampler = fl.Packed(remote.open("a"), 64, shuffle=BLOCKS)
        loaders = ranks(sampler, 16, 2, balance=balance, microbatches=4, stop_step=6, read_ahead_bytes=9000)
        with iter(loaders[1]) as batches:
            fetched.append((list(batches), batches.stats.bytes_fetched, loaders[0].row_numbers(5)))
    (plain, plain_bytes, before), (balanced, balanced_bytes, after) = fetched
    assert balanced_bytes <= plain_bytes
    for rank in range(2):
        own = before[8 * rank : 8 * rank + 8]
        costs = [cost_of(ids) for ids in sampler.rows(own)["segment_ids"]]
        assert_same(after[8 * rank : 8 * rank + 8], own[reference.balanced(costs, 1, 4)])
    assert_same(balanced[5]["inputs"].swapaxes(0, 1).reshape(8, 64), sampler.rows(after[8:])["inputs"])
    assert not np.array_equal(plain[5]["inputs"], balanced[5]["inputs"])


def test_refusals():
    for sampler, word in [
        (fl.Windows(counting(99), 4), "segments=True"),
        (fl.Mix({"a": fl.PerEpoch(lambda epoch: fl.Windows(counting(99), 4))}, {"a": 1}), "segment_ids"),
        (fl.Preferences(corpus(), 99), "Preferences"),
        (fl.Streams(corpus(), 4, 8, reset_at_documents=True), "Streams"),
    ]:
        with refuses(ValueError, "balance", word):
            fl.Loader(sampler, 8, balance=True)
    with refuses(TypeError, "balance", "'yes'"):
        fl.Loader(SAMPLERS["packed"], 8, balance="yes")


def text(shuffle, dtype="u1"):
    tokens = np.frombuffer((ROOT / "LICENSE").read_bytes() * 20, np.uint8)[: sum(LENGTHS)].astype(dtype)
    return fl.Packed(fl.Corpus.from_arrays(tokens, np.cumsum([0, *LENGTHS])), 64, shuffle=shuffle)


HOST = """
    import sys, jax, numpy as np
    address, process = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    sys.path.append("../../docs/examples")
    import fastloader as fl, tiny_transformer as model
    from jax.flatten_util import ravel_pytree
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    from test_balance import BLOCKS, text

    @jax.jit
    def gradient(batch):
        def add(totals, compact):
            micro = fl.expand(compact)
            own = ravel_pytree(jax.grad(model.summed_loss)(model.init(), micro))[0]
            return (totals[0] + own, totals[1] + micro["loss_mask"].sum()), None

        total, n_targets = jax.lax.scan(add, (0 * ravel_pytree(model.init())[0], 0), batch)[0]
        return jax.lax.with_sharding_constraint(total / n_targets, NamedSharding(mesh, P()))

    mesh = Mesh(np.array(jax.devices()), ("data",))
    options = {"sharding": NamedSharding(mesh, P("data")), "microbatches": 2, "compact": True}
    for i, shuffle in enumerate([True, BLOCKS]):
        loader = fl.Loader(text(shuffle), 32, balance=True, **options)
        loader.check_hosts()
        found = gradient(next(iter(fl.Loader(text(shuffle), 32, balance=True, start_step=3, **options))))
        np.savez(f"{sys.argv[3]}/{process}-{i}", rows=loader.row_numbers(3), gradient=found)
    try:
        fl.Loader(text(True, ["u1", "u2"][process]), 32, balance=process == 0, **options).check_hosts()
    except fl.FastloaderError as error:
        print(error)
"""


@pytest.mark.slow
def test_two_real_processes_accumulate_the_gradient_of_the_plain_batch(monkeypatch, tmp_path):
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}
    options, port = {"env": {**env, "GLOO_SOCKET_IFNAME": "lo"}, "cwd": ROOT / "tests" / "loader"}, free_port()
    for process in [start_python(HOST, port, i, tmp_path, **options) for i in range(2)]:
        assert "balance is True on host 0, but False on host 1; compact is 'True, in uint8 with" in finish(process)

    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    from tiny_transformer import init, summed_loss

    gradient = jax.jit(jax.grad(summed_loss))
    for i, (shuffle, n_groups) in enumerate([(True, 1), (BLOCKS, 2)]):
        found, other = (dict(np.load(tmp_path / f"{process}-{i}.npz")) for process in range(2))
        assert_same(found, other)
        plain = fl.Loader(text(shuffle), 32, output="numpy")
        batch, groups = plain.batch_at(3), plain.row_numbers(3).reshape(n_groups, -1)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = ravel_pytree(gradient(init(), batch))[0] / batch["loss_mask"].sum()
        np.testing.assert_allclose(found["gradient"], expected, rtol=1e-4, atol=1e-7)
        costs = np.reshape([cost_of(ids) for ids in batch["segment_ids"]], groups.shape)
        dealt = [own[reference.balanced(c, 4 // n_groups, 2)] for own, c in zip(groups, costs, strict=True)]
        assert found["rows"].tolist() == np.concatenate(dealt).tolist() != groups.reshape(-1).tolist()
