"""Rows of several samplers, in exact proportion."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fastloader.corpus.storage import DiskWatch
from fastloader.errors import BadTypeError, BadValueError
from fastloader.samplers.base import (
    Arrays,
    Field,
    Ints,
    Sampler,
    Span,
    as_row_numbers,
    check_fill,
    check_sampler,
    fill_scattered,
    is_built_in,
    scattered_lengths,
    without_cached,
)
from fastloader.samplers.dealing import Dealer
from fastloader.samplers.pieces import PieceReader, PieceSampler


def _own_fields(sampler: Sampler) -> dict[str, Field]:
    """Without the `source` of an inner mixture, which the outer one replaces."""
    return {name: field for name, field in sampler.fields.items() if name != "source" or not sampler._periodic}


def _common_fields(sources: Mapping[str, Sampler]) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    owners: dict[str, str] = {}
    for source, sampler in sources.items():
        for name, field in _own_fields(sampler).items():
            fields.setdefault(name, field)
            owners.setdefault(name, source)
    if "source" in fields:
        raise BadValueError(f"Source {owners['source']!r} has a field 'source', which Mix adds itself. Rename it.")
    for source, sampler in sources.items():
        for name, field in fields.items():
            own = sampler.fields.get(name)
            if own is None and name == "loss_mask":  # it is filled with true
                own = Field(sampler.fields.get("targets", field).shape, bool)
            if own != field:
                raise BadValueError(
                    f"Field {name!r} is {field} in source {owners[name]!r}, but {own or 'missing'} in {source!r}. "
                    "Give all sources one seq_len and max_segments; segments=True gives windows the fields of Packed."
                )
    return fields


class Mix(Sampler):
    """Each source gives its rows in its own order, and repeats by its own epochs.

    Args:
        sources: samplers by name. The field `source` indexes `names`, which keeps their order.
        weights: `{name: weight}`, or `{first_row: {name: weight}}` for phases, the first at row 0.
            A source that is left out weighs 0.
    """

    _periodic = True

    def __init__(self, sources: Mapping[str, Sampler], weights: Mapping[Any, Any]) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise BadTypeError("sources must map names to samplers, as in {'web': web, 'code': code}.")
        self.names = tuple(sources)
        self._samplers = [check_sampler(f"Source {name!r}", sampler) for name, sampler in sources.items()]
        for name, sampler in sources.items():
            if sampler.lanes is not None:
                raise BadValueError(f"Source {name!r} has lanes that a Mix would break. Give it a Loader of its own.")
        self.fields = {**_common_fields(sources), "source": Field((), np.int32)}
        self._built_in = all(is_built_in(sampler) for sampler in self._samplers)
        self._dealer = Dealer(self.names, weights)
        self._watch = DiskWatch()

    @cached_property
    def _fused(self) -> tuple[list[tuple[PieceReader, Ints]], Ints]:
        """Readers that each serve many sources in one call, with each source's place in them or -1.
        Then the sources that no reader serves, likewise."""
        groups: dict[Any, dict[int, PieceSampler]] = {}
        alone = np.arange(len(self.names))
        for i, sampler in enumerate(self._samplers):
            if isinstance(sampler, PieceSampler) and is_built_in(sampler) and sampler.corpus._table is not None:
                groups.setdefault((type(sampler)._locator, sampler.corpus.dtype), {})[i] = sampler
                alone[i] = -1
        readers = []
        for group in groups.values():
            places = np.full(len(self.names), -1)
            places[list(group)] = range(len(group))
            readers.append((PieceReader(list(group.values())), places))
        return readers, alone if alone.max() >= 0 else alone[:0]

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def _each(self, sources: Ints) -> Iterator[tuple[Sampler, Ints]]:
        for source in np.unique(sources[sources >= 0]).tolist():
            yield self._samplers[source], np.flatnonzero(sources == source)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        rows, out = check_fill(self.fields, row_numbers, out)
        sources, numbers = self._dealer.deal(rows)
        readers, alone = self._fused
        for reader, places in readers:
            reader.fill(places[sources], numbers, out)
        if len(alone):
            for sampler, where in self._each(alone[sources]):
                fill_scattered(sampler, numbers, where, out)
                if "loss_mask" in out and "loss_mask" not in sampler.fields:
                    out["loss_mask"][where] = True
        out["source"][:] = sources

    def announce(self, row_numbers: Ints) -> None:
        (readers, alone), cold = self._fused, self._watch.is_cold()
        if cold or len(alone):
            sources, numbers = self._dealer.deal(as_row_numbers(row_numbers))
            for reader, places in readers if cold else ():
                reader.announce(reader.locate(places[sources], numbers))
            for sampler, where in self._each(alone[sources]) if len(alone) else ():
                sampler.announce(numbers[where])

    def lengths(self, row_numbers: Ints) -> Ints:
        sources, numbers = self._dealer.deal(as_row_numbers(row_numbers))
        return scattered_lengths(self._each(sources), numbers)

    def identity(self, n_rows: int) -> dict[str, Any]:
        given = zip(self.names, self._samplers, self._dealer.given(n_rows), strict=True)
        sources = {name: {"rows_given": n, **sampler.identity(n)} for name, sampler, n in given}
        return {"sampler": "Mix", "weights": self._dealer.describe(n_rows), "sources": sources}

    def spans(self, row_number: int) -> list[Span]:
        """A span from a mixture within this one has the source `outer/inner`."""
        (source,), (number,) = self._dealer.deal(as_row_numbers([row_number]))
        name, spans = self.names[source], self._samplers[source].spans(int(number))
        return [span._replace(source=name if span.source is None else f"{name}/{span.source}") for span in spans]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        for i, name in sorted(enumerate(self.names), key=lambda entry: -len(entry[1])):
            if source == name or (source or "").startswith(f"{name}/"):
                inner = (source or "")[len(name) + 1 :] or None
                numbers = self._samplers[i].find(document, epoch=epoch, source=inner)
                rows = (self._dealer.row_of(i, int(number)) for number in numbers)
                return [row for row in rows if row is not None]
        raise BadValueError(f"To find a document in a Mix, source must be one of {self.names}, but is {source!r}.")
