"""`PerEpoch`: a sampler whose data is made anew for each epoch."""

import contextlib
import functools
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from fastloader.errors import BadTypeError, BadValueError, FastloaderError, check_int
from fastloader.fixed import fixed
from fastloader.samplers.base import (
    Arrays,
    Ints,
    Node,
    Route,
    Sampler,
    Span,
    check_fill,
    check_sampler,
    fill_scattered,
    routed_lengths,
)
from fastloader.samplers.settings import same_shapes
from fastloader.samplers.traits import Footprint, Traits, transparent
from fastloader.samplers.tree import evidence_of, under

_HELD = 3  # a batch may straddle two epochs while the next is built
_IDENTITIES = 4096


def _built(future: Future[Sampler] | None) -> Sampler | None:
    return future.result() if future is not None and future.done() and future.exception() is None else None


@fixed("rows_per_epoch", "lanes", fields=same_shapes)
class PerEpoch(Sampler):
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
        self._footprints = [own._replace(rows_valid=self.rows_per_epoch) for own in first.__footprints__()]
        # Identities outlive their samplers, because a state may be saved for an epoch that prefetching has left.
        self._identities = {0: first.identity(self.rows_per_epoch)}
        self._evidence: dict[int, dict[str, Any]] = {}  # taken for a state, or just before the sampler is dropped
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

    def _evidence_of(self, epoch: int, sampler: Sampler | None = None) -> dict[str, Any]:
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

    def __route__(self, row_numbers: Ints, filling: bool) -> Iterator[Route]:
        for epoch in np.unique(epochs := row_numbers // self.rows_per_epoch).tolist():
            sampler, where = self._get(epoch), np.flatnonzero(epochs == epoch)
            if filling:
                self._request(epoch + 1)
            last = (epoch + 1) * self.rows_per_epoch - 1
            yield Route(sampler, where, row_numbers[where], outer_row=functools.partial(min, last))

    @transparent
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        for route in self.__route__(numbers, True):
            if len(route.where) == len(numbers):
                route.sampler.fill(numbers, out)
            else:
                fill_scattered(route.sampler, route.numbers, route.where, out)

    def announce(self, row_numbers: Ints) -> None:
        for route in itertools.islice(self.__route__(row_numbers, False), _HELD - 1):
            route.sampler.announce(route.numbers)

    def lengths(self, row_numbers: Ints) -> Ints:
        return routed_lengths(self, row_numbers)

    def __traits__(self) -> Traits:
        return Traits(runs_user_code=True, varies_by_epoch=True)

    def __footprints__(self) -> list[Footprint]:
        """Epoch 0 stands for all."""
        return self._footprints

    def _epoch_in_state(self, n_rows: int) -> int:
        epoch, within = divmod(n_rows, self.rows_per_epoch)
        return epoch if within else 0  # at a boundary, the last epoch may be gone and the next not yet built

    def identity(self, n_rows: int) -> dict[str, Any]:
        epoch = self._epoch_in_state(n_rows)
        current = self._identities.get(epoch) or self._get(epoch).identity((epoch + 1) * self.rows_per_epoch)
        return {"sampler": "PerEpoch", "first_epoch": self._identities[0], "current_epoch": current}

    def __children__(self, n_rows: int, build: bool) -> list[Node]:
        epoch, held = n_rows // self.rows_per_epoch, self._held if self._process == os.getpid() else OrderedDict()
        sampler = self._get(epoch) if build else _built(held.get(epoch))
        return [] if sampler is None else [Node(None, sampler, n_rows)]

    def __evidence__(self, n_rows: int) -> dict[str, Any]:
        current = self._evidence_of(self._epoch_in_state(n_rows))
        return under("first_epoch", self._evidence_of(0)) | under("current_epoch", current)

    def spans(self, row_number: int) -> list[Span]:
        return self._get(check_int("row_number", row_number, 0) // self.rows_per_epoch).spans(row_number)

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        return self._get(check_int("epoch", epoch, 0)).find(document, epoch=epoch, source=source)
