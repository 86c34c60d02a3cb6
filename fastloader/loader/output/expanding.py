"""Decodes compact rows into their fields, on the device.

`fastloader.samplers.compact.row_format` describes the rows.
Each chunk of a row is expanded alone, so the axes before the last may be anything, and sharding them needs no
communication.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fastloader.samplers.compact.row_format import LABELS, MASKS, RowFormat
from fastloader.samplers.layouts import under_keys_of


def _unsigned(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, f"uint{8 * words.dtype.itemsize}").astype(jnp.uint32)


def _number(words: jax.Array) -> jax.Array:
    """Joins little-endian words into one int32, keeping a last axis of size 1."""
    shifts = jnp.arange(0, 32, 8 * words.dtype.itemsize, dtype=jnp.uint32)
    return lax.bitcast_convert_type((_unsigned(words) << shifts).sum(-1, jnp.uint32, keepdims=True), jnp.int32)


def _by_slot(by_bit: jax.Array, seq_len: int) -> jax.Array:
    """Flattens `[..., words, bits]` to `[..., seq_len]`."""
    return lax.collapse(by_bit, by_bit.ndim - 2)[..., :seq_len]


def _flags(words: jax.Array, seq_len: int) -> jax.Array:
    bits = jnp.arange(8 * words.dtype.itemsize, dtype=jnp.uint32)
    return _by_slot((_unsigned(words)[..., None] >> bits) & 1 == 1, seq_len)


def _before(totals: jax.Array) -> jax.Array:
    """Turns running totals into the totals before each word, and adds an axis for the word's bits."""
    return jnp.pad(totals[..., :-1], [(0, 0)] * (totals.ndim - 1) + [(1, 0)])[..., None]


def _segments(starts: jax.Array, seq_len: int) -> tuple[jax.Array, jax.Array]:
    """For each slot, how many segments have started and where the last did.

    Running totals are slow, so they are taken over whole words. Within a word, the bits are counted.
    """
    n_bits, words, last = 8 * starts.dtype.itemsize, _unsigned(starts), starts.ndim - 1
    so_far = words[..., None] & ((jnp.uint32(2) << jnp.arange(n_bits, dtype=jnp.uint32)) - 1)
    firsts = n_bits * jnp.arange(words.shape[-1], dtype=jnp.int32)

    def count(bits: jax.Array) -> jax.Array:
        return lax.population_count(bits).astype(jnp.int32)

    def highest(bits: jax.Array, first: jax.Array) -> jax.Array:
        return jnp.where(bits > 0, first + 31 - lax.clz(bits).astype(jnp.int32), 0)

    counts = _before(lax.cumsum(count(words), last)) + count(so_far)
    latest = jnp.maximum(_before(lax.cummax(highest(words, firsts), last)), highest(so_far, firsts[:, None]))
    return _by_slot(counts, seq_len), _by_slot(latest, seq_len)


def _boundaries(counts: jax.Array, length: jax.Array, max_segments: int) -> jax.Array:
    """`cu_seqlens`. Entry `k` is the number of slots in the first `k` segments, found by bisection."""
    wanted, seq_len = jnp.arange(max_segments + 1, dtype=jnp.int32), counts.shape[-1]
    found = 0 * (length + wanted)
    for bit in reversed(range(seq_len.bit_length())):
        tried = jnp.minimum(found + (1 << bit), length)
        fits = jnp.take_along_axis(counts, jnp.maximum(tried - 1, 0), -1, mode="promise_in_bounds") <= wanted
        found = jnp.where(fits, tried, found)
    return found


def _chunk_fields(rows: jax.Array, form: RowFormat) -> dict[str, jax.Array]:
    seq_len = form.seq_len
    parts = {name: rows[..., column] for name, column in form.columns.items()}
    firsts = {"inputs": 0, "targets": form.targets_at} if form.shift else {"tokens": 0}
    fields = {name: rows[..., first : first + seq_len].astype(jnp.int32) for name, first in firsts.items()}
    if "length" in parts:
        slots, length = jnp.arange(seq_len, dtype=jnp.int32), _number(parts["length"])
        filled = _flags(parts["filled"], seq_len) if "filled" in parts else slots < length
        fields = {name: jnp.where(filled, ids, _number(parts["pad_id"])) for name, ids in fields.items()}
        fields["loss_mask"] = filled
    if "starts" in parts:
        counts, latest = _segments(parts["starts"], seq_len)
        if "first_segment" in parts:
            latest = jnp.where(counts > 0, latest, -_number(parts["first_position"]))
            counts += _number(parts["first_segment"])
        fields["segment_ids"] = jnp.where(filled, counts, 0)
        fields["positions"] = jnp.where(filled, slots - latest, 0)
        if not form.shift:
            fields["loss_mask"] = fields["positions"] > 0
        if "cu_seqlens" in parts:
            words, each = parts["cu_seqlens"], 4 // rows.dtype.itemsize
            fields["cu_seqlens"] = _number(words.reshape(*words.shape[:-1], words.shape[-1] // each, each))[..., 0]
        elif form.max_segments is not None:
            fields["cu_seqlens"] = _boundaries(counts, length, form.max_segments)
    fields |= {name: _flags(parts[name], seq_len) for name in MASKS if name in parts}
    if form.trainer is not None:
        fields = under_keys_of(form.trainer, fields)
    return fields | {name: _number(parts[part])[..., 0] for name, part in LABELS.items() if part in parts}


def _reshaped(array: jax.Array, sizes: tuple[int, ...], sharding: Any, spec: Sequence[Any]) -> jax.Array:
    """With explicit mesh axes, JAX must be told the result's `spec`. `sharding` is that of the rows' type."""
    return array.reshape(sizes, out_sharding=sharding.update(spec=PartitionSpec(*spec)) if any(sharding.spec) else None)


def fields_of(rows: jax.Array, form: RowFormat) -> dict[str, jax.Array]:
    """The last axis of `rows` holds all of a row's chunks or, within `shard_map`, a run of them."""
    leading, n_chunks = rows.shape[:-1], rows.shape[-1] // (form.sides * form.width)
    sharding, axis, fields = jax.typeof(rows).sharding, len(leading), {}
    # JAX is not consistent in whether a type keeps a mesh axis of one device, so those are left out until the end.
    split = [own if any(sharding.mesh.shape[n] > 1 for n in jax.tree.leaves(own)) else None for own in sharding.spec]
    chunks = _chunk_fields(_reshaped(rows, (*leading, n_chunks, form.sides, form.width), sharding, split), form)
    for name in form.names:
        spec = tuple(sharding.spec)[:-1]
        if name in form.whole_row_names:  # every chunk has the same, and a second side has 0
            array = chunks[name].max((axis, axis + 1)).astype(bool if name == "valid" else jnp.int32)
            sizes = array.shape
        else:
            array, sides = chunks[name].swapaxes(axis, axis + 1), (2,) * (form.sides == 2)
            sizes, spec = (*leading, *sides, n_chunks * form.seq_len), (*spec, *[None] * len(sides), sharding.spec[-1])
        fields[name] = _reshaped(array, sizes, sharding, spec)
    return fields
