"""Turns `segment_ids` into the lengths and offsets that cuDNN's packed attention takes, on the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, check_int


@functools.partial(jax.jit, static_argnums=1)
def _bounds(ids: jax.Array, max_segments: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Also returns the most segments in any row. It has no gather, so sharded rows stay where they are."""
    if (sharding := jax.typeof(ids).sharding).spec[-1] is not None:  # an explicit mesh axis splits the sequence
        ids = jax.sharding.reshard(ids, sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:-1])))
    before = jnp.concatenate([jnp.zeros_like(ids[..., :1]), ids[..., :-1]], -1)
    started = jnp.cumsum((ids > 0) & (ids != before), -1, jnp.int32)[..., None, :]
    numbers = jnp.arange(1, max_segments + 2, dtype=jnp.int32).reshape(*[1] * (ids.ndim - 1), -1, 1)
    lengths = ((started == numbers) & (ids > 0)[..., None, :]).sum(-1, jnp.int32)
    offsets = jnp.where(lengths > 0, (started < numbers).sum(-1, jnp.int32), -1)
    return jnp.where(lengths > 0, lengths, -1)[..., :-1], offsets, started[..., -1].max(initial=0)


def _check_count(max_segments: int, counts: Any) -> Any:
    if (most := int(np.max(counts))) > max_segments:
        raise BadValueError(
            f"A row has {most} segments, but segment_bounds got max_segments={max_segments}. Raise it, or make the "
            f"rows with fl.Packed(..., max_segments={max_segments})."
        )
    return np.zeros_like(counts)


def _zero_or_error(max_segments: int, most: jax.Array) -> Any:
    """The callback must fail on every device. If it ran on one, the others would hang at their next collective."""
    mesh, check = jax.typeof(most).sharding.mesh, functools.partial(_check_count, max_segments)

    def fail(count: jax.Array) -> Any:
        return count + jax.pure_callback(check, jax.ShapeDtypeStruct((), jnp.int32), count, vmap_method="expand_dims")

    def guard(count: jax.Array) -> Any:
        return jax.lax.cond(count > max_segments, fail, jnp.zeros_like, count)

    if mesh.manual_axes:
        most = jax.lax.pmax(most, mesh.manual_axes)
    if not (others := set(mesh.axis_names) - set(mesh.manual_axes)):
        return guard(most)
    whole, names = PartitionSpec(), others if mesh.manual_axes else set()  # an empty set means all
    return jax.shard_map(guard, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=names)(most)


def segment_bounds(segment_ids: Any, max_segments: int) -> tuple[jax.Array, jax.Array]:
    """Each segment's length, int32 `[..., max_segments]`, and first slot, `[..., max_segments + 1]`. Spare ones are -1.

    These are `q_seqlen` and `q_offsets` of JAX's cuDNN attention. A segment is a run of one positive id along the last
    axis, and padding may lie anywhere. A row with too many segments is an error. Under `jit`, a callback raises it,
    and runs only then.
    """
    max_segments = check_int("max_segments, which must be static under jit,", max_segments, 1, INT32_MAX - 2)
    is_array = isinstance(segment_ids, jax.Array | np.ndarray)
    if not is_array or segment_ids.dtype.kind not in "iu" or segment_ids.shape[-1:] in [(), (0,)]:
        found = f"{segment_ids.dtype}{list(segment_ids.shape)}" if is_array else f"a {type(segment_ids).__name__}"
        raise BadTypeError(
            f"segment_ids must be a JAX or NumPy array of integers, [..., seq_len], but is {found}. Pass "
            "batch['segment_ids']."
        )
    lengths, offsets, most = _bounds(segment_ids, max_segments)
    if not isinstance(most, jax.core.Tracer):
        _check_count(max_segments, most)
        return lengths, offsets
    zero = _zero_or_error(max_segments, most)  # the results depend on it, or the compiler would remove the check
    return lengths + zero, offsets + zero
