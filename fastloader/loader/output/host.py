"""Converts host batches to NumPy or PyTorch output, and defines what the loader needs of any output."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadValueError
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays, Ints, Sampler
from fastloader.samplers.fields import Role, role_of


class Output(Protocol):
    """Turns host batches of flat rows into what the user gets. `Placement` does so for JAX."""

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> Any: ...

    def place(self, batches: list[Arrays], shape: Shape) -> list[Any]: ...


class ByLength(NamedTuple):
    """Passes each batch to the output for its length."""

    outputs: dict[int | None, Output]

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> Any:
        return self.outputs[shape.length].spec(batch, shape)

    def place(self, batches: list[Arrays], shape: Shape) -> list[Any]:
        return self.outputs[shape.length].place(batches, shape)


def pinning_device() -> int | None:
    """The index of PyTorch's current accelerator. If memory cannot be pinned, it warns and returns None."""
    import torch

    if not hasattr(getattr(torch, "accelerator", None), "device_index"):
        raise BadValueError(f"pin_memory=True needs torch.accelerator.device_index. Upgrade torch {torch.__version__}.")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is not None and device.type != "mps":
        return int(torch.accelerator.current_device_index())
    logging.getLogger("fastloader").warning(
        "pin_memory=True has no effect, because PyTorch %s.",
        "finds no accelerator" if device is None else "cannot pin memory for MPS",
    )
    return None


def _tensor(torch: Any, name: str, array: NDArray[Any], dtype: Any) -> Any:
    """Returns a contiguous tensor of `dtype`, which shares the array's memory if it can."""
    if array.dtype != dtype or not array.flags.carray:
        array = np.array(array, dtype, order="C")
    try:
        return torch.from_numpy(array)
    except TypeError:  # ml_dtypes' floats have the same names and bits in PyTorch, but `from_numpy` refuses them
        if (kind := array.dtype.name).startswith(("bfloat16", "float8")) and hasattr(torch, kind):
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, kind))
        raise BadValueError(
            f"Field {name!r} is {array.dtype}, which PyTorch {torch.__version__} cannot hold. Convert it with astype."
        ) from None


class HostOutput:
    """Gives each rank a contiguous share of the batch. `pin_for` is the accelerator for which tensors are pinned."""

    def __init__(
        self, rank: int, world_size: int, sampler: Sampler, *, torch: bool, pin_for: int | None = None
    ) -> None:
        self.rank, self.world_size, self.is_torch, self._pin_for = rank, world_size, torch, pin_for
        self._fields, self._ignored_values = sampler.fields, dict(sampler.ignored_values)

    def slots(self, batch_size: int) -> Ints:
        """The places in a global batch that this rank holds."""
        share, extra = divmod(batch_size, self.world_size)
        if extra:
            raise BadValueError(
                f"batch_size={batch_size} is not divisible by world_size={self.world_size}. Choose a multiple."
            )
        return np.arange(share * self.rank, share * (self.rank + 1))

    def holders(self) -> Ints:
        """Entry `i` identifies the process that holds share `i` of the batch."""
        return np.arange(self.world_size)

    def _dtype(self, name: str, array: Any) -> Any:
        """PyTorch's losses need ids as int64."""
        is_ids = (
            self.is_torch
            and array.dtype == np.int32
            and Role.INDEX in role_of(name, self._fields, self._ignored_values)
        )
        return np.dtype(np.int64) if is_ids else array.dtype

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        leading = shape.leading(shape.size // self.world_size)
        return {name: jax.ShapeDtypeStruct((*leading, *a.shape[1:]), self._dtype(name, a)) for name, a in batch.items()}

    def place(self, batches: list[Arrays], shape: Shape) -> list[dict[str, Any]]:
        if shape.microbatches is not None:
            batches = [{name: shape.stacked(array) for name, array in batch.items()} for batch in batches]
        if not self.is_torch:
            return batches
        import torch

        dtypes = {name: self._dtype(name, array) for name, array in batches[0].items()}
        tensors = [{name: _tensor(torch, name, a, dtypes[name]) for name, a in batch.items()} for batch in batches]
        if self._pin_for is None:
            return tensors
        with torch.accelerator.device_index(self._pin_for):  # a new thread would otherwise start a context on device 0
            return [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in tensors]
