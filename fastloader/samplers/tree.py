"""Walks a sampler and the samplers inside it, through the protocol at the end of `Sampler`.

A *source* is what is left once wrappers and mixtures are looked through. One inside a nested mixture is named
`outer/inner`. A sampler with no mixture has one source, named None.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastloader.arrays import Ints
from fastloader.errors import BadValueError
from fastloader.samplers.base import Node, Route, Sampler, as_row_numbers
from fastloader.samplers.traits import is_transparent

Test = Callable[[Sampler], bool]


def within(outer: str | None, inner: str | None) -> str | None:
    """The name of source `inner` of the mixture that is source `outer`."""
    return inner if outer is None else outer if inner is None else f"{outer}/{inner}"


def is_lasting(sampler: Sampler) -> bool:
    """Whether a sampler has the same children in every epoch."""
    return not sampler.__traits__().varies_by_epoch


def walk(sampler: Sampler, n_rows: int = 0, *, enter: Test | None = None, build: bool = False) -> Iterator[Node]:
    """Yields the sampler and all that are in use inside it after `n_rows` rows, parents first.

    It looks inside only those that pass `enter`. `build` is as for `Sampler.__children__`.
    """
    todo = [Node(None, sampler, n_rows)]
    while todo:
        yield (node := todo.pop())
        if enter is None or enter(node.sampler):
            children = node.sampler.__children__(node.n_rows, build)
            todo += [Node(within(node.source, name), child, n) for name, child, n in reversed(children)]


def sources_of(sampler: Sampler, n_rows: int) -> list[Node]:
    """Lists each source with its name, and the number of rows that it supplied to the first `n_rows`."""
    nodes = walk(sampler, n_rows, enter=is_lasting)
    return [node for node in nodes if not (is_lasting(node.sampler) and node.sampler.__children__(0, False))]


def ambiguous(name: object) -> BadValueError:
    return BadValueError(
        f"Two sources are both called {name!r}, since a '/' also joins the names in nested mixtures. Rename one, in a "
        "new run; in one that has begun, use the source's sampler itself."
    )


def named(sources: Sequence[Node], name: object, argument: str) -> Node:
    """Looks up a source by the name that the user passed as `argument`."""
    if found := [node for node in sources if isinstance(name, str | None) and node.source == name]:
        if len(found) > 1:
            raise ambiguous(name)
        return found[0]
    if sources[0].source is None:
        raise BadValueError(f"{argument} names the source {name!r}, but only a Mix has sources. Leave the name out.")
    listed = ", ".join(repr(node.source) for node in sources[:20]) + ", ..." * (len(sources) > 20)
    raise BadValueError(f"{argument} must name one of the sources {listed}, but names {name!r}.")


def repeated_names(sources: Sequence[Node]) -> list[str | None]:
    return [name for name, count in Counter(node.source for node in sources).items() if count > 1]


def wrapped_by(sampler: Sampler) -> Sampler | None:
    """The sampler inside a wrapper, or None for anything else."""
    return sampler.__children__(0, False)[0].sampler if sampler.__traits__().wraps else None


def unwrapped(sampler: Sampler, only: Test | None = None) -> Sampler:
    """Looks through all wrappers, or through `only` those that pass a test."""
    while (inner := wrapped_by(sampler)) is not None and (only is None or only(sampler)):
        sampler = inner
    return sampler


def routes(sampler: Sampler, row_numbers: Ints, *, enter: Test | None = None, filling: bool = False) -> Iterator[Route]:
    """Follows rows down to the samplers that have no children, or that fail `enter`.

    `filling` is as for `Sampler.__route__`.
    """
    found = sampler.__route__(row_numbers, filling) if enter is None or enter(sampler) else None
    if found is None:
        yield Route(sampler, np.arange(len(row_numbers)), row_numbers)
        return
    for outer in found:
        if outer.members is not None:
            yield outer
            continue
        for inner in routes(outer.sampler, outer.numbers, enter=enter, filling=filling):
            yield inner._replace(
                where=outer.where[inner.where],
                source=within(outer.source, inner.source),
                indices=inner.indices if outer.indices is None else outer.indices[inner.where],
                outer_row=_chained(inner.outer_row, outer.outer_row),
                columns=outer.columns + inner.columns,
            )


def _chained(first: Callable[[int], int], second: Callable[[int], int]) -> Callable[[int], int]:
    return lambda number: second(first(number))


def route_of(sampler: Sampler, row_number: int) -> Route:
    """Follows one row all the way down."""
    return next(routes(sampler, as_row_numbers([row_number])))


def rebuilt(sampler: Sampler, change: Callable[[str | None, Sampler], Sampler], name: str | None = None) -> Sampler:
    """Returns a copy of the tree in which `change(name, source)` replaces each source. Unchanged parts are reused."""
    if not (children := sampler.__children__(0, False) if is_lasting(sampler) else []):
        return change(name, sampler)
    changed = [rebuilt(child.sampler, change, within(name, child.source)) for child in children]
    is_same = all(new is old.sampler for new, old in zip(changed, children, strict=True))
    return sampler if is_same else sampler.__rebuild__(changed)


def evidence_of(sampler: Sampler, n_rows: int) -> dict[str, Any]:
    """The sampler's `__evidence__`, with the names of the classes that its identity leaves out."""
    found: dict[str, Any] = {"subclasses": [], **sampler.__evidence__(n_rows)}
    classes = type(sampler).__mro__
    at = next(i for i, kind in enumerate(classes) if "identity" in vars(kind))
    # A subclass that may change the rows, but inherits an identity that does not name it.
    may_change_rows = is_transparent(sampler, "identity") or any("fill" in vars(kind) for kind in classes[:at])
    if at and classes[at] is not Sampler and may_change_rows:
        found["subclasses"] = [*found["subclasses"], type(sampler).__name__]
    return found


def under(key: str, evidence: Mapping[str, Any]) -> dict[str, Any]:
    """Puts `key` before the keys of some evidence."""
    return {f"{key}.{name}": value for name, value in evidence.items()}
