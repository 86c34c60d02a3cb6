"""A compact batch as users see it, and `expand`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import jax
from jax import lax
from jax.sharding import PartitionSpec

from fastloader.errors import BadTypeError, BadValueError
from fastloader.loader.expanding import fields_of
from fastloader.loader.outputs import Output
from fastloader.loader.placement import SequenceSplit
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays
from fastloader.samplers.compact import FIELD
from fastloader.samplers.compact_format import RowFormat

_WITHOUT_SEQUENCE = "cu_seqlens", "source", "valid"


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data"], meta_fields=["form", "split"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CompactBatch:
    """A pytree of one array, whose last axis is opaque. Pass it to `fl.expand`."""

    data: Any
    form: RowFormat
    split: SequenceSplit | None = None

    def __repr__(self) -> str:
        return f"CompactBatch({', '.join(self.form.names)} in {self.form.dtype}{list(getattr(self.data, 'shape', ()))})"

    def __getitem__(self, name: Any) -> NoReturn:
        raise BadTypeError(
            f"A compact batch has no fields, so no [{name!r}]. Call fl.expand(batch) first, inside the jitted step."
        )


class CompactOutput(NamedTuple):
    """Wraps the one array that `output` gives."""

    output: Output
    form: RowFormat
    split: SequenceSplit | None

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> CompactBatch:
        return CompactBatch(self.output.spec(batch, shape)[FIELD], self.form, self.split)

    def place(self, batches: list[Arrays], shape: Shape) -> list[CompactBatch]:
        return [CompactBatch(batch[FIELD], self.form, self.split) for batch in self.output.place(batches, shape)]


def _gathered_and_expanded(data: jax.Array, form: RowFormat, axes: tuple[str, ...]) -> dict[str, jax.Array]:
    """For one device. It was sent only a part of each row, and gets the rest from the others on the sequence axes."""
    fields = fields_of(lax.all_gather(data, axes, axis=data.ndim - 1, tiled=True), form)
    size = form.seq_len // lax.axis_size(axes)
    return {
        name: array
        if name in _WITHOUT_SEQUENCE
        else lax.dynamic_slice_in_dim(array, size * lax.axis_index(axes), size, -1)
        for name, array in fields.items()
    }


@jax.jit
def _expand(batch: CompactBatch) -> dict[str, jax.Array]:
    data, form, split = batch.data, batch.form, batch.split
    if split is None:
        return fields_of(data, form)
    on_device = functools.partial(_gathered_and_expanded, form=form, axes=split.axes)
    current = jax.sharding.get_abstract_mesh()
    manual = set(current.manual_axes)  # those of a `shard_map` that the caller is in
    if manual.issuperset(split.axes):
        return on_device(data)
    rows = None if manual.intersection(jax.tree.leaves(split.rows)) else split.rows
    leading = (*[None] * (data.ndim - 2), rows)[: data.ndim - 1]
    specs = {
        name: PartitionSpec(*leading)
        if name in _WITHOUT_SEQUENCE
        else PartitionSpec(*leading, *[None] * (form.sides - 1), split.axes)
        for name in form.names
    }
    mesh = split.mesh if current.empty else current
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=PartitionSpec(*leading, split.axes),
        out_specs=specs,
        axis_names=set(mesh.axis_names) - manual,
        check_vma=False,
    )(data)


def expand(batch: Any) -> dict[str, Any]:
    """The fields of a batch from `Loader(compact=True)`, exactly as they are without `compact`.

    Call it inside the jitted step: on the whole batch, or on one micro-batch in `jax.lax.scan`. A plain batch is
    returned as it is, so one step function serves both.
    """
    if isinstance(batch, Mapping) and not any(isinstance(value, CompactBatch) for value in batch.values()):
        return dict(batch)
    if not isinstance(batch, CompactBatch):
        raise BadTypeError(f"expand takes one batch of a Loader, but got {batch!r:.80}.")
    form, shape, dtype = batch.form, getattr(batch.data, "shape", ()), getattr(batch.data, "dtype", None)
    width = form.sides * form.width
    if batch.split is not None and set(jax.sharding.get_abstract_mesh().manual_axes).issuperset(batch.split.axes):
        width //= form.multiple
    if shape[-1:] != (width,) or dtype != form.dtype:
        raise BadValueError(
            f"This compact batch holds {dtype}{list(shape)}, but must hold {form.dtype}[..., {width}]. "
            "Before fl.expand, keep its dtype and its last axis as the loader gave them."
        )
    fields = _expand(batch)
    return {name: fields[name] for name in form.names}
