"""Times loaders side by side. `benchmarks/` loads this file by its path, so it imports no part of fastloader."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Measure = Callable[[Any], float]

ROUNDS = 7


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


class Timing(list[float]):
    """Seconds, one for each round."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __str__(self) -> str:
        """The median, and half the range between the quartiles."""
        low, _, high = statistics.quantiles(self, method="inclusive")
        return f"{duration(self.median)} ±{(high - low) / 2 / self.median:.0%}"


def per_call(function: Callable[[], Any], seconds: float = 0.4, calls: int = 24) -> float:
    """The first calls go untimed, because they empty queues that filled while others ran."""
    for share in 0.3, 1:
        started, n = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds * share or n < calls * share:
            function()
            n += 1
    return elapsed / n


def interleave(contenders: Mapping[Key, Any], measure: Measure = per_call, rounds: int = ROUNDS) -> dict[Key, Timing]:
    timings = {name: Timing() for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(0.1)  # lets the last one's prefetching come to rest
            timings[name].append(measure(function))
    return timings


def tuned(make: Callable[[Key], Any], settings: Iterable[Key], measure: Measure = per_call) -> tuple[Key, Any]:
    """Of `make(setting)` for each setting, the fastest, with its setting."""
    candidates = {setting: make(setting) for setting in settings}
    timings = interleave(candidates, measure, 3) if len(candidates) > 1 else None
    best = min(candidates, key=lambda setting: timings[setting].median if timings else 0)
    return best, candidates[best]


def ready(batches: Iterable[Any]) -> Callable[[], Any]:
    """A function that takes the next batch, and waits until all its JAX arrays are on the device."""
    from jax.tree_util import tree_leaves

    iterator = iter(batches)

    def take() -> Any:
        batch = next(iterator)
        for array in tree_leaves(batch):
            if wait := getattr(array, "block_until_ready", None):
                wait()
        return batch

    return take
