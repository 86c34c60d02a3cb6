"""Hands this process's rows over as NumPy arrays or PyTorch tensors. `Placement` has the same methods, for JAX."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fastloader.errors import BadValueError
from fastloader.samplers.base import Arrays, Ints, Sampler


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

    def _dtype(self, name: str, array: Any) -> Any:
        """PyTorch's losses need ids as int64."""
        is_ids = self._torch and name in self._ids and array.dtype == np.int32
        return np.dtype(np.int64) if is_ids else array.dtype

    def spec(self, batch: Mapping[str, Any], batch_size: int) -> dict[str, jax.ShapeDtypeStruct]:
        n_rows = batch_size // self.world_size
        return {name: jax.ShapeDtypeStruct((n_rows, *a.shape[1:]), self._dtype(name, a)) for name, a in batch.items()}

    def place(self, batches: list[Arrays], batch_size: int) -> list[dict[str, Any]]:
        if not self._torch:
            return batches
        import torch

        return [
            {name: torch.from_numpy(np.require(a, self._dtype(name, a), ["C", "W"])) for name, a in batch.items()}
            for batch in batches
        ]
