"""The sources behind a sampler: what is left once all wrappers and mixtures are looked through.

A source within a nested mixture is named `outer/inner`. A sampler with no mixture has one source, named None.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from fastloader.errors import BadValueError
from fastloader.samplers.base import Sampler
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.wrappers import Wrapper, unwrapped

Item = TypeVar("Item")


class Source(NamedTuple):
    """`n_rows` of the rows that were asked about are its own."""

    sampler: Sampler
    n_rows: int


def within(outer: str | None, inner: str | None) -> str | None:
    return "/".join(name for name in (outer, inner) if name is not None) if (outer, inner) != (None, None) else None


def sources_of(sampler: Sampler, n_rows: int) -> dict[str | None, Source]:
    """Each source, with its share of the first `n_rows` rows."""
    if not isinstance(inner := unwrapped(sampler), Mix):
        return {None: Source(inner, n_rows)}
    return {
        within(name, deeper): source
        for name, own, n in inner.shares(n_rows)
        for deeper, source in sources_of(own, n).items()
    }


def source_of_row(sampler: Sampler, row_number: int) -> tuple[str | None, Sampler, int]:
    """The source of a row, by name and itself, and the row's number there."""
    if not isinstance(inner := unwrapped(sampler), Mix):
        return None, inner, row_number
    name, own, number = inner.source_of(row_number)
    deeper, source, number = source_of_row(own, number)
    return within(name, deeper), source, number


def layers_of(sampler: Sampler, name: str | None = None) -> Iterator[tuple[str | None, Sampler]]:
    """The sampler and every wrapper, mixture and source within it, each with the name of the source that it is in."""
    yield name, sampler
    if isinstance(sampler, Wrapper):
        yield from layers_of(sampler.sampler, name)
    for own, inner, _ in sampler.shares(0) if isinstance(sampler, Mix) else ():
        yield from layers_of(inner, within(name, own))


def named(sources: Mapping[str | None, Item], name: object, argument: str) -> Item:
    if isinstance(name, str | None) and name in sources:
        return sources[name]
    if None in sources:
        raise BadValueError(f"{argument} names the source {name!r}, but only a Mix has sources. Leave the name out.")
    listed = ", ".join(map(repr, list(sources)[:20])) + ", ..." * (len(sources) > 20)
    raise BadValueError(f"{argument} must name one of the sources {listed}, but names {name!r}.")
