import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import fastloader as fl
from helpers import assert_same, documents_of, epoch, refuses, run_python

CORPUS = documents_of([(i * i * 7 + i) % 23 for i in range(40)])
ALIGNED = epoch(fl.Packed(CORPUS, 48, align=4, max_segments=4))["segment_ids"][:6]
LEFT = fl.Padded(CORPUS, 48, side="left", shuffle=False).rows([0, 1])["segment_ids"]  # the first row is empty
IDS = np.concatenate([LEFT, ALIGNED])


def slow_bounds(ids, max_segments):
    lengths, offsets = np.full((len(ids), max_segments), -1), np.full((len(ids), max_segments + 1), -1)
    for i, row in enumerate(ids):
        runs = [list(slots) for id_, slots in itertools.groupby(range(len(row)), row.__getitem__) if id_ > 0]
        lengths[i, : len(runs)], offsets[i, : len(runs)] = [len(run) for run in runs], [run[0] for run in runs]
    return lengths, offsets


@given(st.lists(st.integers(-1, 3), min_size=14, max_size=14))
def test_any_ids_match_the_slow_version(ids):
    found = fl.segment_bounds(ids := np.int32(ids).reshape(2, 7), 7)
    assert_same(found, slow_bounds(ids, 7))
    assert [array.dtype for array in found] == [np.int32] * 2


def test_jax_hands_cudnn_the_slots_of_every_segment():
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    if not hasattr(cudnn, "_fix_seqlen_offsets"):
        pytest.skip("this JAX prepares cuDNN's arguments elsewhere")
    (lengths, offsets), query = fl.segment_bounds(IDS, 4), np.zeros((*IDS.shape, 1, 1), np.float16)
    bounds = lengths, lengths, offsets, offsets
    cudnn.check_layout(query, query, query, None, *bounds, None, None, cudnn.AttentionLayout.BTNH)
    counts, _, starts, _ = (np.ravel(array) for array in jax.jit(cudnn._fix_seqlen_offsets)(*bounds, query, query))
    numbered = ((IDS + 10 * np.arange(len(IDS))[:, None]) * (IDS > 0)).ravel()
    wanted = [np.flatnonzero(numbered == number) for number in np.unique(numbered)[1:]]
    assert_same([np.arange(start, start + n) for start, n in zip(starts, counts, strict=False) if n], wanted)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_maxtext_finds_the_same_bounds(monkeypatch):
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")  # so that it makes no cloud client
    theirs = pytest.importorskip("maxtext.layers.attention_op")._extract_cudnn_packed_seqlens_and_offsets
    assert_same(fl.segment_bounds(IDS, 5), theirs(IDS, 5))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_micro_batches_inside_jit(kind):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"), axis_types=(kind, kind))
    ids = jax.device_put(IDS.reshape(2, 4, 48), NamedSharding(mesh, PartitionSpec(None, "a", "b")))
    found = jax.jit(lambda ids: fl.segment_bounds(ids, 4))(ids)
    assert_same([np.reshape(np.asarray(array), (8, -1)) for array in found], slow_bounds(IDS, 4))


def test_too_many_segments_and_bad_arguments_are_refused():
    with refuses(ValueError, "4 segments", "max_segments=3"):
        fl.segment_bounds(IDS, 3)
    with pytest.raises(jax.errors.JaxRuntimeError, match="4 segments"):
        jax.jit(lambda ids: fl.segment_bounds(ids, 3)[1].sum())(IDS).block_until_ready()
    for ids in IDS > 0, IDS[:, :0], [1, 1], {"segment_ids": IDS}:
        with refuses(TypeError, "segment_ids"):
            fl.segment_bounds(ids, 4)
    with refuses(ValueError, "max_segments"):
        fl.segment_bounds(IDS, 0)


@pytest.mark.slow
def test_one_bad_row_fails_every_device():
    """In a process of its own, because devices that wait for a failed one abort it."""
    code = """
        import jax, numpy as np, fastloader as fl
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        mesh = Mesh(jax.devices()[:2], "a")
        ids = jax.device_put(np.int32([[1, 1, 0], [1, 2, 3]]), NamedSharding(mesh, P("a")))
        whole = lambda ids: fl.segment_bounds(ids, 2)[0].sum()
        summed = jax.shard_map(lambda x: jax.lax.psum(whole(x), "a"), mesh=mesh, in_specs=P("a"), out_specs=P())
        for step in whole, summed:
            try:
                jax.jit(step)(ids).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                print("3 segments" in str(error))
    """
    assert run_python(code).split() == ["True", "True"]
