"""Data that is made anew for each epoch."""

import contextlib
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from fastloader.errors import BadTypeError, BadValueError, FastloaderError, check_int
from fastloader.samplers.assignments import fixed, same_shapes
from fastloader.samplers.base import (
    Arrays,
    Ints,
    Sampler,
    Span,
    check_fill,
    check_sampler,
    fill_scattered,
    scattered_lengths,
)
from fastloader.samplers.composite import Composite, Evidence, Part
from fastloader.samplers.evidence import evidence_of, under
from fastloader.samplers.routes import Filter, Footprint, Route

_HELD = 3  # a batch may straddle two epochs while the next is built
_IDENTITIES = 4096


def _built(future: Future[Sampler] | None) -> Sampler | None:
    return future.result() if future is not None and future.done() and future.exception() is None else None


@fixed("rows_per_epoch", "lanes", fields=same_shapes)
class PerEpoch(Composite):
    """Epoch `e` is epoch `e` of `make_sampler(e)`, which must be pure and keep its size and fields.

    Epoch 0 is built at once, and each later one in the background when the one before is first read.
    At most three are held.
    """

    rows_per_epoch: int

    def __init__(self, make_sampler: Callable[[int], Sampler]) -> None:
        if not callable(make_sampler):
            raise BadTypeError(f"make_sampler must be a function of the epoch, but is {make_sampler!r}.")
        self._make = make_sampler
        first = check_sampler("make_sampler(0)", make_sampler(0))
        if first.rows_per_epoch is None:
            raise BadValueError("make_sampler(0) has no epochs. Mix samplers that are each a PerEpoch instead.")
        self.fields, self.rows_per_epoch, self.lanes = first.fields, first.rows_per_epoch, first.lanes
        self.ignored_values = dict(first.ignored_values)
        self._footprints = [own._replace(rows_valid=self.rows_per_epoch) for own in first.footprints()]
        # Identities outlive their samplers, because a state may be saved for an epoch that prefetching has left.
        self._identities = {0: first.identity(self.rows_per_epoch)}
        self._evidence: dict[int, Evidence] = {}  # taken for a state, or just before the sampler is dropped
        self._reset_cache()
        self._held[0] = Future()
        self._held[0].set_result(first)

    def _reset_cache(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._held: OrderedDict[int, Future[Sampler]] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": None, "_lock": None, "_held": None}

    def _remember(self, records: dict[int, Any], epoch: int, record: Any) -> None:
        with self._lock:
            records[epoch] = record
            if len(records) > _IDENTITIES:
                del records[next(old for old in records if old)]

    def _evidence_of(self, epoch: int, sampler: Sampler | None = None) -> Evidence:
        if (found := self._evidence.get(epoch)) is None:
            found = evidence_of(sampler or self._get(epoch), (epoch + 1) * self.rows_per_epoch)
            self._remember(self._evidence, epoch, found)
        return found

    def _build(self, epoch: int, future: Future[Sampler]) -> None:
        try:
            sampler = check_sampler(f"make_sampler({epoch})", self._make(epoch))
            for name in "rows_per_epoch", "fields", "lanes":
                if (now := getattr(sampler, name)) != (first := getattr(self, name)):
                    raise BadValueError(
                        f"make_sampler({epoch}) has {name}={now}, but epoch 0 had {first}. Keep it the same."
                    )
            identity = sampler.identity((epoch + 1) * self.rows_per_epoch)
            self._remember(self._identities, epoch, identity)
            future.set_result(sampler)
        except BaseException as error:
            future.set_exception(error)

    def _request(self, epoch: int) -> Future[Sampler]:
        if self._process != os.getpid():  # forked or unpickled: the threads that were building epochs do not exist here
            self._reset_cache()
        with self._lock:
            if (future := self._held.get(epoch)) is None:
                future = self._held[epoch] = Future()
                # A daemon, so that an epoch which nobody will read does not hold up the exit.
                threading.Thread(target=self._build, args=(epoch, future), daemon=True).start()
            self._held.move_to_end(epoch)
            old, dropped = self._held.popitem(last=False) if len(self._held) > _HELD else (0, None)
        if (sampler := _built(dropped)) is not None:
            with contextlib.suppress(FastloaderError):  # its files may be gone, which matters only to a state
                self._evidence_of(old, sampler)
        return future

    def _get(self, epoch: int) -> Sampler:
        future = self._request(epoch)
        if future.exception() is not None:
            with self._lock:  # so that the next request tries again
                self._held.pop(epoch, None)
        return future.result()

    def _each(self, numbers: Ints) -> Iterator[tuple[Sampler, Ints]]:
        epochs = numbers // self.rows_per_epoch
        for epoch in np.unique(epochs).tolist():
            sampler = self._get(epoch)
            self._request(epoch + 1)
            yield sampler, np.flatnonzero(epochs == epoch)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        for sampler, where in self._each(numbers):
            if len(where) == len(numbers):
                sampler.fill(numbers, out)
            else:
                fill_scattered(sampler, numbers, where, out)

    def announce(self, row_numbers: Ints) -> None:
        for epoch in np.unique(epochs := row_numbers // self.rows_per_epoch).tolist()[: _HELD - 1]:
            self._get(epoch).announce(row_numbers[epochs == epoch])

    def divide(self, row_numbers: Ints) -> Iterator[Part]:
        for sampler, where in self._each(row_numbers):
            yield Part(sampler, where, row_numbers[where], 0 * where, 0 * where)

    def lengths(self, row_numbers: Ints) -> Ints:
        return scattered_lengths(self._each(row_numbers), row_numbers)

    def footprints(self) -> list[Footprint]:
        """Those of epoch 0."""
        return self._footprints

    def route_rows(self, row_numbers: Ints, wanted: Filter) -> Iterator[Route]:
        for epoch in np.unique(epochs := row_numbers // self.rows_per_epoch).tolist():
            where, last = np.flatnonzero(epochs == epoch), (epoch + 1) * self.rows_per_epoch - 1
            for route in self._get(epoch).route_rows(row_numbers[where], wanted):
                yield route.within(where, functools.partial(min, last))

    def _epoch_in_state(self, n_rows: int) -> int:
        epoch, within = divmod(n_rows, self.rows_per_epoch)
        return epoch if within else 0  # at a boundary, the last epoch may be gone and the next not yet built

    def identity(self, n_rows: int) -> dict[str, Any]:
        epoch = self._epoch_in_state(n_rows)
        current = self._identities.get(epoch) or self._get(epoch).identity((epoch + 1) * self.rows_per_epoch)
        return {"sampler": "PerEpoch", "first_epoch": self._identities[0], "current_epoch": current}

    def inner_samplers(self, n_rows: int) -> dict[str, tuple[Sampler, int]]:
        held = self._held if self._process == os.getpid() else OrderedDict()
        sampler = _built(held.get(n_rows // self.rows_per_epoch))
        return {} if sampler is None else {"current_epoch": (sampler, n_rows)}

    def inner_evidence(self, n_rows: int) -> Evidence:
        current = self._evidence_of(self._epoch_in_state(n_rows))
        return under("first_epoch", self._evidence_of(0)) | under("current_epoch", current)

    def sampler_of(self, row_number: int) -> Sampler:
        return self._get(row_number // self.rows_per_epoch)

    def spans(self, row_number: int) -> list[Span]:
        return self.sampler_of(check_int("row_number", row_number, 0)).spans(row_number)

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        return self._get(check_int("epoch", epoch, 0)).find(document, epoch=epoch, source=source)
