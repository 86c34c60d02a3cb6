"""Rows of several samplers, in exact proportion."""

import functools
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastloader.corpus.contents import other_vocabularies
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_choice
from fastloader.pickling import without_cached
from fastloader.samplers.assignments import fixed, same_shapes
from fastloader.samplers.base import (
    Arrays,
    Field,
    Ints,
    Sampler,
    Span,
    as_row_numbers,
    check_fill,
    check_sampler,
    copy_with,
    fill_scattered,
    scattered_lengths,
)
from fastloader.samplers.composite import Composite, Evidence, Part
from fastloader.samplers.evidence import SOURCE_INDEX, corpora_behind, evidence_of, under
from fastloader.samplers.mix.dealing import Dealer
from fastloader.samplers.routes import Filter, Footprint, Route
from fastloader.samplers.rows.token_sampler import PieceReader, PieceSampler
from fastloader.samplers.totals import rows_per_token
from fastloader.samplers.wrappers import unwrapped


def _own_fields(sampler: Sampler) -> dict[str, Field]:
    """The sampler's fields, less the `source` field of an inner mixture, which the outer mixture replaces."""
    return {
        name: field for name, field in sampler.fields.items() if name != "source" or not sampler.shuffle_within_step
    }


def _common_fields(sources: Mapping[str, Sampler]) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    owners: dict[str, str] = {}
    for source, sampler in sources.items():
        for name, field in _own_fields(sampler).items():
            first = fields.setdefault(name, field)
            owners.setdefault(name, source)
            if first == field and first.axes is None:
                fields[name] = field
            elif first == field and field.axes not in (None, first.axes):
                raise BadValueError(
                    f"Field {name!r} has axes {first.axes}, but {field.axes} in {source!r}. Make them equal."
                )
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
                    "Give all sources one seq_len, shift and max_segments; segments=True gives windows the fields of "
                    "Packed."
                )
    return fields


def _each(samplers: Sequence[Sampler], sources: Ints) -> Iterator[tuple[Sampler, Ints]]:
    """Each sampler that `sources` names, with the indices of its rows."""
    for source in np.unique(sources[sources >= 0]).tolist():
        yield samplers[source], np.flatnonzero(sources == source)


class _OtherSources:
    """Like a `PieceReader`, for sources that must be called one at a time, through their own methods."""

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        self.samplers = samplers

    def wants_announce(self) -> bool:
        return True

    def announce(self, sources: Ints, numbers: Ints) -> None:
        for sampler, where in _each(self.samplers, sources):
            sampler.announce(numbers[where])

    def fill(self, sources: Ints, numbers: Ints, out: Arrays) -> None:
        for sampler, where in _each(self.samplers, sources):
            fill_scattered(sampler, numbers, where, out)
            if "loss_mask" in out and "loss_mask" not in sampler.fields:
                out["loss_mask"][where] = True


@fixed("names", fields=same_shapes)
class Mix(Composite):
    """Each source gives its rows in its own order, and repeats by its own epochs.

    Args:
        sources: samplers by name. The field `source` indexes `names`, which keeps their order.
        weights: `{name: weight}`, or `{first_row: {name: weight}}` for phases, the first at row 0.
            A source that is left out weighs 0.
        by: "rows" or "tokens". With "tokens", the weights are shares of the tokens that are learned, which allows for
            padding and loss masks. Phases still start at rows.
    """

    shuffle_within_step = True

    def __init__(self, sources: Mapping[str, Sampler], weights: Mapping[Any, Any], *, by: str = "rows") -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise BadTypeError("sources must map names to samplers, as in {'web': web, 'code': code}.")
        self.names = tuple(sources)
        self._samplers = [check_sampler(f"Source {name!r}", sampler) for name, sampler in sources.items()]
        for name, sampler in sources.items():
            if sampler.lanes is not None:
                raise BadValueError(
                    f"Source {name!r} has lanes, whose rows must stay in order. Give it a Loader of its own."
                )
        self.fields = {**_common_fields(sources), "source": Field((), np.int32, axes=())}
        by_tokens = check_choice("by", by, ("rows", "tokens")) == "tokens"
        ratios = (lambda names: rows_per_token({name: sources[name] for name in names})) if by_tokens else None
        self._dealer = Dealer(self.names, weights, ratios)
        corpora = {f"{path} ({contents.name})": contents for path, contents in corpora_behind(self, 0).items()}
        if differing := other_vocabularies(corpora):
            logging.getLogger("fastloader").warning("In a Mix, %s", differing)

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return any(sampler.runs_user_code for sampler in self._samplers)

    @cached_property
    def _readers(self) -> list[tuple[PieceReader | _OtherSources, Ints]]:
        """Readers that each serve many sources in one call. With each, every source's number in it, or -1."""
        kinds: dict[Hashable, dict[int, Any]] = {}
        for i, sampler in enumerate(self._samplers):
            joinable = type(sampler).fill is PieceSampler.fill and not sampler.runs_user_code
            kinds.setdefault(sampler.reader_kind if joinable else None, {})[i] = sampler  # type: ignore[attr-defined]
        readers = []
        for kind, group in kinds.items():
            numbers, samplers = np.full(len(self.names), -1), list(group.values())
            numbers[list(group)] = range(len(group))
            reader: PieceReader | _OtherSources = _OtherSources(samplers) if kind is None else PieceReader.of(samplers)
            readers.append((reader, numbers))
        return readers

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        rows, out = check_fill(self.fields, row_numbers, out)
        sources, numbers = self._dealer.deal(rows)
        for reader, own in self._readers:
            reader.fill(own[sources], numbers, out)
        out["source"][:] = sources

    def announce(self, row_numbers: Ints) -> None:
        if readers := [entry for entry in self._readers if entry[0].wants_announce()]:
            sources, numbers = self._dealer.deal(as_row_numbers(row_numbers))
            for reader, own in readers:
                reader.announce(own[sources], numbers)

    def divide(self, row_numbers: Ints) -> Iterator[Part]:
        sources, numbers = self._dealer.deal(row_numbers)
        for reader, own in self._readers:
            members = own[sources]
            shares: Iterable[tuple[Sampler | PieceReader, Ints]] = (
                [(reader, np.flatnonzero(members >= 0))]
                if isinstance(reader, PieceReader)
                else _each(reader.samplers, members)
            )
            for filler, where in shares:
                if len(where):
                    yield Part(filler, where, numbers[where], sources[where], members[where])

    def lengths(self, row_numbers: Ints) -> Ints:
        sources, numbers = self._dealer.deal(as_row_numbers(row_numbers))
        return scattered_lengths(_each(self._samplers, sources), numbers)

    @cached_property
    def _footprints(self) -> list[list[Footprint]]:
        return [sampler.footprints() for sampler in self._samplers]

    def footprints(self) -> list[Footprint]:
        return [footprint for own in self._footprints for footprint in own]

    def route_rows(self, row_numbers: Ints, wanted: Filter) -> Iterator[Route]:
        sources, numbers = self._dealer.deal(row_numbers)
        for source in np.unique(sources).tolist():
            if any(map(wanted, self._footprints[source])):
                where = np.flatnonzero(sources == source)
                for route in self._samplers[source].route_rows(numbers[where], wanted):
                    yield route.within(where, functools.partial(self._last_row_up_to, source))

    def _last_row_up_to(self, source: int, number: int) -> int:
        return self._dealer.row_of(source, min(number, self._rows_ever[source] - 1)) or 0

    @cached_property
    def _rows_ever(self) -> list[int]:
        return self._dealer.given(MAX_COUNT)

    def shares(self, n_rows: int) -> list[tuple[str, Sampler, int]]:
        """Each source's name and sampler, and how many of the first `n_rows` rows are its."""
        return list(zip(self.names, self._samplers, self._dealer.given(n_rows), strict=True))

    def source_of(self, row_number: int) -> tuple[str, Sampler, int]:
        """The name and sampler of a row's source, and the row's number there."""
        (source,), (number,) = self._dealer.deal(as_row_numbers([row_number]))
        return self.names[source], self._samplers[source], int(number)

    def with_sources(self, samplers: Sequence[Sampler]) -> Self:
        """The same schedule, over samplers that differ only in their exclusions."""
        return copy_with(self, "_readers", _samplers=list(samplers))

    def describe_weights(self) -> str:
        """Of all phases, even those still to come."""
        return self._dealer.describe(MAX_COUNT)

    def phases(self) -> list[tuple[str | None, int]]:
        """The first row of each phase but the first: this mixture's own under None, and inner ones by name."""
        found: list[tuple[str | None, int]] = [(None, row) for row in self._dealer.starts[1:]]
        for i, (name, sampler) in enumerate(zip(self.names, self._samplers, strict=True)):
            for deeper, number in inner.phases() if isinstance(inner := unwrapped(sampler), Mix) else ():
                if (row := self._dealer.row_of(i, number)) is not None:
                    found.append((name if deeper is None else f"{name}/{deeper}", row))
        return found

    def identity(self, n_rows: int) -> dict[str, Any]:
        sources = {name: {"rows_given": n, **sampler.identity(n)} for name, sampler, n in self.shares(n_rows)}
        return {"sampler": "Mix", "weights": self._dealer.describe(n_rows), "sources": sources}

    def inner_samplers(self, n_rows: int) -> dict[str, tuple[Sampler, int]]:
        return {f"sources.{name}": (sampler, n) for name, sampler, n in self.shares(n_rows)}

    def inner_evidence(self, n_rows: int) -> Evidence:
        found: Evidence = {}
        for index, (path, (sampler, n)) in enumerate(self.inner_samplers(n_rows).items()):
            if n:  # a source that has given no row may still be changed
                found |= under(path, {SOURCE_INDEX: index, **evidence_of(sampler, n)})
        return found

    def spans(self, row_number: int) -> list[Span]:
        """A span from a mixture within this one has the source `outer/inner`."""
        name, sampler, number = self.source_of(row_number)
        spans = sampler.spans(number)
        return [span._replace(source=name if span.source is None else f"{name}/{span.source}") for span in spans]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        for i, name in sorted(enumerate(self.names), key=lambda entry: -len(entry[1])):
            if source == name or (source or "").startswith(f"{name}/"):
                inner = (source or "")[len(name) + 1 :] or None
                numbers = self._samplers[i].find(document, epoch=epoch, source=inner)
                rows = (self._dealer.row_of(i, int(number)) for number in numbers)
                return [row for row in rows if row is not None]
        raise BadValueError(f"To find a document in a Mix, source must be one of {self.names}, but is {source!r}.")
