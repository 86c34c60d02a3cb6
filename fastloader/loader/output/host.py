"""What hands this process's rows over, and the output for NumPy arrays and PyTorch tensors."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from fastloader.errors import BadValueError
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Arrays, Ints, Sampler


class Output(Protocol):
    """Takes host batches of flat rows. `Placement` is the one for JAX."""

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> Any: ...

    def place(self, batches: list[Arrays], shape: Shape) -> list[Any]: ...


class HostOutput:
    """Gives each rank a contiguous share of the batch."""

    _ids: tuple[str, ...] = "inputs", "targets"

    def __init__(self, rank: int, world_size: int, sampler: Sampler, *, torch: bool) -> None:
        self.rank, self.world_size, self._torch = rank, world_size, torch
        # Users' own fields may have these names too, and must keep their dtype.
        if "labels" in sampler.ignored_values:
            self._ids += "input_ids", "position_ids", "labels"
        elif sampler.fields.keys() >= {"tokens", "segment_ids", "positions", "loss_mask"}:
            self._ids += ("tokens",)

    def slots(self, batch_size: int) -> Ints:
        """The places in a global batch that this rank holds."""
        share, extra = divmod(batch_size, self.world_size)
        if extra:
            raise BadValueError(
                f"batch_size={batch_size} is not divisible by world_size={self.world_size}. Choose a multiple."
            )
        return np.arange(share * self.rank, share * (self.rank + 1))

    def holders(self) -> Ints:
        """A number for each share of a batch, the same for those that the same processes hold."""
        return np.arange(self.world_size)

    def _dtype(self, name: str, array: Any) -> Any:
        """PyTorch's losses need ids as int64."""
        is_ids = self._torch and name in self._ids and array.dtype == np.int32
        return np.dtype(np.int64) if is_ids else array.dtype

    def spec(self, batch: Mapping[str, Any], shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        leading = shape.leading(shape.size // self.world_size)
        return {name: jax.ShapeDtypeStruct((*leading, *a.shape[1:]), self._dtype(name, a)) for name, a in batch.items()}

    def place(self, batches: list[Arrays], shape: Shape) -> list[dict[str, Any]]:
        if shape.microbatches is not None:
            batches = [{name: shape.stacked(array) for name, array in batch.items()} for batch in batches]
        if not self._torch:
            return batches
        import torch

        return [
            {name: torch.from_numpy(np.require(a, self._dtype(name, a), ["C", "W"])) for name, a in batch.items()}
            for batch in batches
        ]
