"""A buffer that groups samples into batches with a maximum number of tokens."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np

from fastloader.corpus.tokenized import spelled
from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader_kernels.firstfit import take_fitting

Sample = Mapping[str, Any]


def _length(sample: Sample) -> int:
    if not isinstance(sample, Mapping) or "input_ids" not in (sample := spelled(sample)):
        found = f"has the keys {list(sample)}" if isinstance(sample, Mapping) else f"is a {type(sample).__name__}"
        raise BadTypeError(f"A sample must be a dict with 'input_ids', but this one {found}.")
    if (mask := sample.get("attention_mask")) is not None:
        return check_int("The sum of attention_mask", int(np.minimum(np.asarray(mask), 1).sum()), 0)
    if len(shape := np.shape(sample["input_ids"])) != 1:
        raise BadValueError(f"input_ids must have one dimension, but has shape {tuple(shape)}. Flatten it.")
    return int(shape[0])


class PackBuffer:
    """Buffers samples, and returns batches of them that have at most `budget` tokens in total.

    A sample is a dict, and is returned unchanged. Its length is the number of tokens that its `attention_mask` marks as
    real, or else the length of its `input_ids`.
    """

    def __init__(self, budget: int, *, min_samples: int = 500) -> None:
        self.budget, self.min_samples = check_int("budget", budget), check_int("min_samples", min_samples, 0)
        self._samples: list[Sample] = []
        self._lengths: list[int] = []
        self._n_tokens = 0

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def n_tokens(self) -> int:
        return self._n_tokens

    @property
    def ready(self) -> bool:
        """Whether the buffer has at least `min_samples` samples and `budget` tokens."""
        return len(self) >= self.min_samples and self._n_tokens >= self.budget

    def append(self, sample: Sample) -> None:
        self._lengths.append(length := _length(sample))
        self._samples.append(sample)
        self._n_tokens += length

    def pop(self, *, budget: int | None = None, force: bool = False) -> list[Sample]:
        """Removes and returns a batch. Goes through the samples oldest first, and takes each one that still fits.

        With `force`, the oldest sample is taken even if it exceeds the budget. `budget` overrides the buffer's budget
        for this call only.
        """
        budget = self.budget if budget is None else check_int("budget", budget)
        lengths, taken = np.array(self._lengths, np.int64), np.zeros(len(self), bool)
        if not take_fitting(lengths, budget, len(self), bool(force), taken, np.empty_like(lengths)):
            if not self._samples:
                raise BadValueError("The buffer is empty. Append samples first, or check .ready.")
            raise BadValueError(
                f"No sample fits budget={budget}: the shortest has {lengths.min()} tokens. "
                "Increase the budget or pass force=True."
            )
        batch = list(compress(self._samples, taken.tolist()))
        self._samples, self._lengths = list(compress(self._samples, (~taken).tolist())), lengths[~taken].tolist()
        self._n_tokens -= int(lengths[taken].sum())
        return batch

    def drain(self) -> Iterator[list[Sample]]:
        """Yields `pop(force=True)` until the buffer is empty."""
        while self._samples:
            yield self.pop(force=True)

    def merge(self, other: "PackBuffer") -> None:
        """Moves all samples from `other` to the end of this buffer."""
        if not isinstance(other, PackBuffer) or other is self:
            raise BadValueError(f"merge() takes another PackBuffer, but got {other!r}.")
        self._samples += other._samples
        self._lengths += other._lengths
        self._n_tokens += other._n_tokens
        other._samples, other._lengths, other._n_tokens = [], [], 0
