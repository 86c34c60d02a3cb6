"""Turns this process's rows into global JAX arrays, with no communication."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from fastloader.errors import BadTypeError, BadValueError
from fastloader.loader.output import device_pickles
from fastloader.loader.output.transfer import Put, direct_put, public_put, wants_direct_route
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays, Ints
from fastloader.samplers.compact.writer import FIELD
from fastloader.samplers.fields import Field, Role, role_of


def _probe(device: Any) -> jax.Array:
    """A scalar on a device, or with None wherever JAX puts arrays by default."""
    with jax.transfer_guard_host_to_device("allow"):
        return jax.device_put(np.zeros((), np.int32), device)  # type: ignore[no-any-return]


class Placement:
    """Works out each field's sharding, and which part of the host's rows each device gets.

    It captures JAX's thread-local settings when it is made, because worker threads do not see them.
    `fields` declare the axes of the arrays that will be placed, as far as they are known.
    """

    def __init__(self, sharding: Any, fields: Mapping[str, Field] | None = None) -> None:
        self._fields = fields or {}
        self._x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self._committed, self._warned, self._direct = True, False, wants_direct_route()
        self._puts: dict[Any, list[tuple[str, Put]]] = {}
        if sharding is None:
            if jax.process_count() > 1:
                raise BadValueError(
                    f"There are {jax.process_count()} JAX processes but no sharding, so all would get the same "
                    "rows. Pass sharding=NamedSharding(mesh, P('data'))."
                )
            probe = _probe(None)
            sharding, self._committed = probe.sharding, probe.committed or len(probe.devices()) > 1
        elif isinstance(sharding, PartitionSpec):
            if (mesh := jax.sharding.get_mesh()).empty:
                raise BadValueError(f"sharding={sharding} needs a mesh. Pass NamedSharding(mesh, {sharding}).")
            sharding = NamedSharding(mesh, sharding)
        elif isinstance(sharding, jax.Device):
            sharding = _probe(sharding).sharding
        if not isinstance(sharding, Sharding):
            raise BadTypeError(f"sharding must be a JAX sharding or device, but is {sharding!r}.")
        if not sharding.addressable_devices:
            raise BadValueError(f"{sharding} has no device of this process. Make the mesh from all of jax.devices().")
        if PartitionSpec.UNCONSTRAINED in tuple(getattr(sharding, "spec", ())):
            raise BadValueError(f"{sharding} leaves an axis UNCONSTRAINED. Name a mesh axis there, or pass None.")
        self._whole = self._by_rows = sharding
        if isinstance(sharding, NamedSharding):
            self._by_rows = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))

    def __getstate__(self) -> bytes:
        return device_pickles.dumps({**vars(self), "_puts": {}})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(device_pickles.loads(state))

    def _indices(self, sharding: Sharding, shape: tuple[int, ...], what: str) -> Mapping[Any, Any]:
        try:
            sharding.shard_shape(shape)
            return sharding.addressable_devices_indices_map(shape)
        except (ValueError, IndexError, AssertionError):
            raise BadValueError(
                f"{what} is not divisible among the devices of {sharding}. Choose a multiple of the size of the "
                "mesh axes that split it."
            ) from None

    def slots(self, batch_size: int) -> Ints:
        """The places in a global batch that this process's devices hold, sorted."""
        indices = self._indices(self._by_rows, (batch_size,), f"batch_size={batch_size}").values()
        return np.unique(np.concatenate([np.arange(*index[0].indices(batch_size)) for index in indices]))

    def holders(self) -> Ints:
        """Entry `i` identifies the processes that hold share `i` of the batch."""
        n_devices, processes = len(self._by_rows.device_set), defaultdict(set)
        indices: Mapping[Any, Any] = self._by_rows.devices_indices_map((n_devices,))
        for device, index in indices.items():
            processes[index[0].start or 0].add(device.process_index)
        numbers: dict[frozenset[int], int] = {}
        return np.array([numbers.setdefault(frozenset(processes[first]), len(numbers)) for first in sorted(processes)])

    def n_chunks(self) -> int:
        """The number of devices among which each row's sequence is split."""
        if not isinstance(self._whole, NamedSharding):
            return 1
        return math.prod(self._whole.mesh.shape[axis] for axis in jax.tree.leaves(tuple(self._whole.spec)[1:2]))

    def global_shape(self, n_local: int) -> Shape:
        """The shape of the batch of which this process holds `n_local` rows."""
        n_devices = len(self._by_rows.device_set)
        size, extra = divmod(n_local * n_devices, len(self.slots(n_devices)))
        if extra:
            raise BadValueError(f"{n_local} rows are not divisible among this process's devices in {self._by_rows}.")
        return Shape(size, len(self.holders()))

    def _axes(self, batch: Mapping[str, Any]) -> dict[str, tuple[str | None, ...]]:
        """Each field's declared axes. Any other field, such as one that a transform added, is judged by its shape."""
        shapes = {name: array.shape[1:] for name, array in batch.items()}
        axes = {
            name: field.axes
            for name, field in self._fields.items()
            if field.axes is not None and field.shape == shapes.get(name)
        }
        if (rows := batch.get(FIELD)) is not None and rows.ndim == 2 and FIELD not in self._fields and axes:
            axes[FIELD] = ("sequence",)  # beside columns, whose length it does not have
        roles = {name: role_of(name.rpartition("/")[2], self._fields) for name in batch}
        flat = {n: s for n, s in shapes.items() if n not in axes and len(s) == 1 and Role.WHOLE_ROW not in roles[n]}
        declared = {field.shape for field in self._fields.values() if field.axes == ("sequence",)}
        # `inputs` comes before a trainer's key for the same tokens.
        named = [
            shapes[n] for n in sorted(batch, key=lambda n: Role.STANDARD not in roles[n]) if Role.LENGTH in roles[n]
        ]
        sequences = named[:1] or declared & {*shapes.values()} or {max(flat.values(), default=())}
        axes |= {name: ("sequence",) for name, shape in flat.items() if shape in sequences}
        if not any("sequence" in own for own in axes.values()):
            self._warn_of_no_sequence({name: shape for name, shape in shapes.items() if shape and name not in axes})
        return {name: axes.get(name, ()) for name in batch}

    def _warn_of_no_sequence(self, undeclared: dict[str, tuple[int, ...]]) -> None:
        spec = self._whole.spec if isinstance(self._whole, NamedSharding) else ()
        if undeclared and any(tuple(spec)[1:]) and not self._warned:
            self._warned = True
            logging.getLogger("fastloader").warning(
                "The sharding %s splits a sequence axis, but none is known in rows of the shapes %s, so only the batch "
                "is split. Declare one with fl.Field(..., axes=), or give the spec only its first entry.",
                spec,
                undeclared,
            )

    def _sharding(self, axes: tuple[str | None, ...]) -> Sharding:
        if "sequence" not in axes:
            return self._by_rows
        if not isinstance(self._whole, NamedSharding) or (len(axes) == 1 and len(self._whole.spec) <= 2):
            return self._whole
        rows, sequence, *others = *self._whole.spec, None, None
        if len(axes) == 1 and any(others):
            raise BadValueError(
                f"sharding has the spec {self._whole.spec}, but takes at most two entries: for rows, and for the "
                "sequence. With microbatches, the loader adds the leading None itself."
            )
        return self._whole.update(spec=PartitionSpec(rows, *(sequence if axis else None for axis in axes)))

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        specs, axes = {}, self._axes(batch)
        for name, array in batch.items():
            sharding, sizes = self._sharding(axes[name]), (*shape.leading(shape.size), *array.shape[1:])
            if shape.microbatches is not None and isinstance(sharding, NamedSharding):
                sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec))
            self._indices(sharding, sizes, f"Field {name!r} of shape {sizes}")
            if array.dtype.kind in "SUMm" or not array.dtype.isnative:
                raise BadValueError(f"Field {name!r} is {array.dtype}, which JAX cannot hold. Convert it with astype.")
            with jax.enable_x64(self._x64):
                specs[name] = jax.ShapeDtypeStruct(sizes, jax.dtypes.canonicalize_dtype(array.dtype), sharding=sharding)
        return specs

    def _make_put(self, name: str, batch: Arrays, shape: Shape) -> Put:
        spec, slots, count = self.spec(batch, shape)[name], self.slots(shape.size), shape.microbatches
        share, axis = shape.size // shape.n_shares, int(count is not None)
        # The host's rows are viewed in units, of one row or of one device's part of a micro-batch.
        unit = 1 if count is None else share // count
        viewed = (len(slots) // unit, *[unit] * axis, *batch[name].shape[1:])
        regions: dict[Any, Any] = {}
        for device, index in self._indices(spec.sharding, spec.shape, name).items():
            first = int(np.searchsorted(slots, (index[axis].start or 0) * (count or 1))) // unit
            regions[device] = (slice(first, first + share // unit), *[slice(None)] * axis, *index[axis + 1 :])

        def converted(array: NDArray[Any]) -> NDArray[Any]:
            return _narrowed(name, array, spec.dtype).reshape(viewed)

        put = public_put(spec, regions, committed=self._committed)
        if self._direct:
            put = direct_put(put, regions, viewed, spec.dtype, x64=self._x64)
        return put if spec.dtype == batch[name].dtype and count is None else lambda array: put(converted(array))

    def place(self, batches: list[Arrays], shape: Shape) -> list[dict[str, Any]]:
        """Sends batches to the devices. All have the same fields and shapes, with their rows in host order."""
        key = shape, *((name, array.shape, array.dtype) for name, array in batches[0].items())
        # Guards are for transfers that the user did not ask for.
        with jax.transfer_guard_host_to_device("allow"), jax.enable_x64(self._x64):
            if (puts := self._puts.get(key)) is None:
                puts = self._puts[key] = [(name, self._make_put(name, batches[0], shape)) for name in batches[0]]
            return [{name: put(batch[name]) for name, put in puts} for batch in batches]


def _narrowed(name: str, array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Converts to JAX's dtype. Floats are rounded, but a 64-bit value that JAX would silently lose is refused."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if array.dtype.kind in "iu" else np.isinf(narrow)
    if lost.any() and len(values := array[lost & np.isfinite(array)]):
        raise BadValueError(
            f"Field {name!r} holds {values[0]}, which does not fit JAX's {narrow.dtype}. "
            "Give it smaller values, or turn on jax_enable_x64 before making the loader."
        )
    return narrow
