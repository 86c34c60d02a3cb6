"""PyTorch's `DataLoader` and Grain over a plain array of tokens, for `fastloader benchmark` and `benchmarks/`.

Each pipeline yields shuffled windows without end, as the `inputs` and `targets` that `Loader` gives for `output`.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import require

Batches = Iterator[dict[str, Any]]


def _width(output: str) -> Any:
    return np.int64 if output == "torch" else np.int32


def _converter(output: str) -> Callable[[dict[str, Any]], Any]:
    if output == "jax":
        import jax

        return jax.device_put
    if output == "torch":
        import torch

        return lambda batch: {name: torch.from_numpy(array) for name, array in batch.items()}
    return lambda batch: batch


def placer(output: str) -> Callable[[NDArray[Any]], Any]:
    """Returns a function that makes a batch from `[batch, seq_len + 1]` ids of any dtype."""
    convert, dtype = _converter(output), _width(output)
    return lambda ids: convert({"inputs": ids[:, :-1].astype(dtype), "targets": ids[:, 1:].astype(dtype)})


class Windows:
    def __init__(self, tokens: NDArray[Any], seq_len: int) -> None:
        self.tokens, self.seq_len = tokens, seq_len

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.seq_len

    def __getitem__(self, i: int) -> Any:
        return self.tokens[i * self.seq_len : (i + 1) * self.seq_len + 1]


class Pairs(Windows):
    def __init__(self, tokens: NDArray[Any], seq_len: int, dtype: Any = np.int32) -> None:
        import torch

        super().__init__(tokens, seq_len)
        self._dtype, self._tensor = dtype, torch.from_numpy

    def __getitem__(self, i: int) -> Any:
        window = self._tensor(super().__getitem__(i).astype(self._dtype))
        return window[:-1], window[1:]


def collate_narrow(windows: list[NDArray[Any]]) -> Any:
    """Stacks windows in a tensor of their stored width, which is the cheapest way out of a worker."""
    import torch

    return torch.from_numpy(np.stack(windows).view(f"i{windows[0].itemsize}"))


def torch_loader(
    dataset: Any, batch_size: int, workers: int, kind: Any = None, collate: Any = collate_narrow, shuffle: bool = True
) -> Any:
    import torch

    options = {"num_workers": workers, "collate_fn": collate, "drop_last": True, "persistent_workers": workers > 0}
    return (kind or torch.utils.data.DataLoader)(dataset, batch_size, shuffle, **options)


def pytorch(tokens: NDArray[Any], batch_size: int, seq_len: int, workers: int, output: str = "jax") -> Batches:
    """As it is usually written: a pair of tensors for each sample, and the default `collate_fn`."""
    loader = torch_loader(Pairs(tokens, seq_len, _width(output)), batch_size, workers, collate=None)
    pairs, convert = itertools.chain.from_iterable(itertools.repeat(loader)), _converter(output)
    if output == "torch":
        return ({"inputs": x, "targets": y} for x, y in pairs)
    return (convert({"inputs": x.numpy(), "targets": y.numpy()}) for x, y in pairs)


def tuned_pytorch(tokens: NDArray[Any], batch_size: int, seq_len: int, workers: int, output: str = "jax") -> Batches:
    loader, place = torch_loader(Windows(tokens, seq_len), batch_size, workers), placer(output)
    return (place(batch.numpy().view(tokens.dtype)) for _ in itertools.count() for batch in loader)


def grain_dataset(tokens: NDArray[Any], batch_size: int, seq_len: int, threads: int) -> Any:
    grain = require("grain", "Timing Grain", "grain")
    examples = grain.MapDataset.source(Windows(tokens, seq_len)).shuffle(0).repeat()
    return examples.batch(batch_size, batch_fn=np.stack).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))


def grain_pipeline(tokens: NDArray[Any], batch_size: int, seq_len: int, threads: int, output: str = "jax") -> Batches:
    return map(placer(output), grain_dataset(tokens, batch_size, seq_len, threads))
