"""Converts host batches to NumPy or PyTorch output, and defines what the loader needs of any output."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from fastloader.errors import BadValueError
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays, Ints, Sampler
from fastloader.samplers.fields import Role, role_of


class Output(Protocol):
    """Turns host batches of flat rows into what the user gets. `Placement` does so for JAX."""

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> Any: ...

    def place(self, batches: list[Arrays], shape: Shape) -> list[Any]: ...


class HostOutput:
    """Gives each rank a contiguous share of the batch."""

    def __init__(self, rank: int, world_size: int, sampler: Sampler, *, torch: bool) -> None:
        self.rank, self.world_size, self.is_torch = rank, world_size, torch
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
        return [
            {n: torch.from_numpy(np.require(a, dtypes[n], ["C", "W"])) for n, a in batch.items()} for batch in batches
        ]
