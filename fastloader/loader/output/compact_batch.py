"""A compact batch as users see it, and `expand`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import jax

from fastloader.errors import BadTypeError, BadValueError
from fastloader.loader.output.expanding import fields_of
from fastloader.loader.output.host import Output
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays
from fastloader.samplers.compact.row_format import RowFormat
from fastloader.samplers.compact.writer import FIELD


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data", "columns"], meta_fields=["form"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CompactBatch:
    """A pytree of one array, whose last axis is opaque, and any columns. Pass it to `fl.expand`."""

    data: Any
    form: RowFormat
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(batch: Mapping[str, Any], form: RowFormat) -> "CompactBatch":
        """From the fields of `CompactRows`."""
        return CompactBatch(batch[FIELD], form, {name: array for name, array in batch.items() if name != FIELD})

    def __repr__(self) -> str:
        data = f"{', '.join(self.form.names)} in {self.form.dtype}{list(getattr(self.data, 'shape', ()))}"
        return f"CompactBatch({'; '.join([data, *self.columns])})"

    def _refuse(self, *_: Any) -> NoReturn:
        raise BadTypeError(
            f"A compact batch is not a dict. To get {', '.join(self.form.names)}, call fl.expand(batch) inside the "
            "jitted step."
        )

    __getitem__ = __setitem__ = get = items = keys = values = _refuse


class CompactOutput(NamedTuple):
    """An output that wraps the arrays from another output in a `CompactBatch`."""

    output: Output
    form: RowFormat

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> CompactBatch:
        return CompactBatch.of(self.output.spec(batch, shape), self.form)

    def place(self, batches: list[Arrays], shape: Shape) -> list[CompactBatch]:
        return [CompactBatch.of(batch, self.form) for batch in self.output.place(batches, shape)]


@jax.jit
def _expand(batch: CompactBatch) -> dict[str, jax.Array]:
    with jax.numpy_rank_promotion("allow"):
        return fields_of(jax.device_put(batch.data, jax.memory.Space.Device), batch.form)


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
    chunk = form.sides * form.width
    if dtype != form.dtype or not shape or shape[-1] % chunk or not 0 < shape[-1] // chunk <= form.n_chunks:
        raise BadValueError(
            f"This compact batch holds {dtype}{list(shape)}, but the loader gave {form.dtype}[..., "
            f"{chunk * form.n_chunks}]. Keep its dtype and its last axis, which the in_specs of a shard_map may split "
            "only as the loader's sharding splits the sequence."
        )
    rows = CompactBatch(batch.data, form)
    fields = jax.eval_shape(_expand, rows) if isinstance(batch.data, jax.ShapeDtypeStruct) else _expand(rows)
    return {name: fields[name] for name in form.names} | batch.columns
