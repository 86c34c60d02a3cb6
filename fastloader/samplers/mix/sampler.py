"""`Mix`: rows of several samplers, in exact proportion."""

import functools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastloader.corpus.contents import other_vocabularies
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_choice
from fastloader.fixed import fixed
from fastloader.pickling import without_cached
from fastloader.samplers.base import (
    Arrays,
    Ints,
    Node,
    Route,
    Sampler,
    Span,
    as_row_numbers,
    check_fill,
    check_sampler,
    copy_with,
    fill_scattered,
    routed_lengths,
)
from fastloader.samplers.fields import Field, Role, role_of
from fastloader.samplers.mix.dealing import Dealer, in_force
from fastloader.samplers.rows.piece_sampler import FillAssignments, PieceSampler, token_samplers
from fastloader.samplers.rows.reader import PieceReader
from fastloader.samplers.settings import same_shapes
from fastloader.samplers.totals import rows_per_token
from fastloader.samplers.traits import Traits, is_built_in, is_transparent, transparent
from fastloader.samplers.tree import ambiguous, evidence_of, repeated_names, sources_of, under, unwrapped, within
from fastloader.state.fingerprint import SOURCE_INDEX

_SAME_OPTIONS = (
    "Give all sources one seq_len, shift and max_segments; segments=True gives windows the fields of Packed. "
    "Padded mixes only with Padded."
)
_SAME_WRAPPERS = "Wrap every source so that all have that field, or put the wrapper around the whole Mix."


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
                    + (_SAME_OPTIONS if Role.STANDARD in role_of(name, fields) else _SAME_WRAPPERS)
                )
    return fields


class _Groups(NamedTuple):
    """The sources of a mixture, grouped so that one call fills the rows of many.

    Attributes:
        joined: for each group, a copy of its first source with a reader that serves the whole group.
        group: for each source, the index of its group, or -1 if it must be called through its own methods.
        member: for each source, its index within its group.
    """

    joined: list[PieceSampler]
    group: Ints
    member: Ints


def _grouped(samplers: Sequence[Sampler]) -> _Groups:
    kinds: dict[Hashable, dict[int, PieceSampler]] = defaultdict(dict)
    for i, sampler in enumerate(samplers):
        is_plain = is_transparent(sampler) and is_built_in(sampler, "announce") and not sampler.runs_user_code
        if isinstance(sampler, PieceSampler) and is_plain:
            kinds[sampler.reader_kind][i] = sampler
    groups = _Groups([], np.full(len(samplers), -1), np.zeros(len(samplers), np.int64))
    for number, members in enumerate(kinds.values()):
        sources = list(members.values())
        groups.joined.append(copy_with(sources[0], piece_reader=PieceReader.join([s.piece_reader for s in sources])))
        groups.group[list(members)], groups.member[list(members)] = number, range(len(members))
    return groups


def _groups_of(samplers: Sequence[Sampler], cache: dict[int, _Groups]) -> _Groups:
    if (groups := cache.get(count := FillAssignments.count)) is None:
        cache.clear()
        groups = cache[count] = _grouped(samplers)
    return groups


def check_sources(sources: Any) -> dict[str, Sampler]:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise BadTypeError("sources must map names to samplers, as in {'web': web, 'code': code}.")
    return {name: check_sampler(f"Source {name!r}", sampler) for name, sampler in sources.items()}


def _ratios(sources: Mapping[str, Sampler]) -> dict[str, dict[int, Fraction]]:
    """Each source's rows for each learned token, as `{first_row: ratio}`. That of a mixture changes with its phases."""
    mixes = {name: inner for name, sampler in sources.items() if isinstance(inner := unwrapped(sampler), Mix)}
    plain = rows_per_token({name: sampler for name, sampler in sources.items() if name not in mixes})
    found = {name: {0: ratio} for name, ratio in plain.items()}
    for name, mix in mixes.items():
        phases, found[name] = mix._dealer.row_weights, {}
        used = set().union(*phases.values())
        ratios = _ratios({f"{name}/{own}": s for own, s in zip(mix.names, mix._samplers, strict=True) if own in used})
        for row in sorted({0, *(row for _, row in mix.phases())}):
            weights, given = in_force(phases, row), dict(zip(mix.names, mix._dealer.given(row), strict=True))
            tokens = sum((w / in_force(ratios[f"{name}/{own}"], given[own]) for own, w in weights.items()), Fraction())
            found[name][row] = (sum(weights.values()) / tokens).limit_denominator(MAX_COUNT)
    return found


@fixed("names", fields=same_shapes)
class Mix(Sampler):
    """Each source gives its rows in its own order, and repeats by its own epochs.

    Args:
        sources: samplers by name. The field `source` indexes `names`, which keeps their order.
        weights: `{name: weight}`, or `{first_row: {name: weight}}` for phases, the first at row 0.
            A row may be a string of digits, as in JSON. A source that is left out weighs 0.
        by: "rows" or "tokens". With "tokens", the weights are fractions of the tokens that are learned, which allows
            for padding and loss masks. Phases still start at rows.
    """

    shuffle_within_step = True

    def __init__(self, sources: Mapping[str, Sampler], weights: Mapping[Any, Any], *, by: str = "rows") -> None:
        self.names, self._samplers = tuple(check_sources(sources)), list(sources.values())
        for name, sampler in sources.items():
            if sampler.lanes is not None:
                raise BadValueError(
                    f"Source {name!r} has lanes, whose rows must stay in order. Give it a Loader of its own."
                )
        self.fields = {**_common_fields(sources), "source": Field((), np.int32, axes=())}
        by_tokens = check_choice("by", by, ("rows", "tokens")) == "tokens"
        ratios = (lambda names: _ratios({name: sources[name] for name in names})) if by_tokens else None
        self._dealer = Dealer(self.names, weights, ratios)
        corpora = {f"source {name!r} ({inner.contents.name})": inner.contents for name, inner in token_samplers(self)}
        if differing := other_vocabularies(corpora):
            logging.getLogger("fastloader").warning("In a Mix, %s", differing)
        if any("/" in name for name in self.names) and (names := repeated_names(sources_of(self, 0))):
            logging.getLogger("fastloader").warning(
                "%s Until then, explain cannot tell them apart.", ambiguous(names[0])
            )

    @cached_property
    def _readers(self) -> dict[int, _Groups]:
        """The groups, under the `FillAssignments.count` at which they were made."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def __route__(self, row_numbers: Ints, filling: bool) -> Iterator[Route]:
        sources, numbers = self._dealer.deal(row_numbers)
        alone = np.arange(len(sources))
        if filling:
            groups = _groups_of(self._samplers, self._readers)
            if len(groups.joined) == 1 and groups.group.min() == 0:  # the usual case: one reader serves every source
                yield Route(groups.joined[0], alone, numbers, indices=sources, members=sources)
                return
            group_of_row = groups.group[sources]
            for number, sampler in enumerate(groups.joined):
                if len(where := np.flatnonzero(group_of_row == number)):
                    yield Route(
                        sampler, where, numbers[where], None, sources[where], int, groups.member[sources[where]]
                    )
            alone = np.flatnonzero(group_of_row < 0)
        alone = alone[np.argsort(sources[alone], kind="stable")]
        used, firsts = np.unique(sources[alone], return_index=True)
        for i, where in zip(used.tolist(), np.split(alone, firsts[1:]), strict=False):
            outer_row = functools.partial(self._last_row_up_to, i)
            yield Route(self._samplers[i], where, numbers[where], self.names[i], sources[where], outer_row)

    def _last_row_up_to(self, source: int, number: int) -> int:
        return self._dealer.row_of(source, min(number, self._rows_ever[source] - 1)) or 0

    @cached_property
    def _rows_ever(self) -> list[int]:
        return self._dealer.given(MAX_COUNT)

    @transparent
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        rows, out = check_fill(self.fields, row_numbers, out)
        for route in self.__route__(rows, True):
            if route.members is not None and isinstance(route.sampler, PieceSampler):
                route.sampler.piece_reader.fill(route.numbers, out, route.members, route.where)
            else:
                fill_scattered(route.sampler, route.numbers, route.where, out)
                if "loss_mask" in out and "loss_mask" not in route.sampler.fields:
                    out["loss_mask"][route.where] = True
            out["source"][route.where] = route.indices

    @transparent
    def announce(self, row_numbers: Ints) -> None:
        groups = _groups_of(self._samplers, self._readers)
        cold = {id(s): s.piece_reader for s in groups.joined if s.piece_reader.assembler.wants_prefetch()}
        for route in self.__route__(as_row_numbers(row_numbers), True) if cold or groups.group.min() < 0 else ():
            if route.members is None:
                route.sampler.announce(route.numbers)
            elif reader := cold.get(id(route.sampler)):
                reader.prefetch(route.numbers, route.members)

    def lengths(self, row_numbers: Ints) -> Ints:
        return routed_lengths(self, row_numbers)

    def __traits__(self) -> Traits:
        to_come = {"weights": self._dealer.describe(MAX_COUNT), "the order of sources": str(list(self.names))}
        return Traits(settings_to_come=to_come)

    def __children__(self, n_rows: int, build: bool) -> list[Node]:
        return list(map(Node, self.names, self._samplers, self._dealer.given(n_rows)))

    def __rebuild__(self, children: Sequence[Sampler]) -> Self:
        return copy_with(self, "_readers", _samplers=list(children))

    def phases(self) -> list[tuple[str | None, int]]:
        """The first row of each phase but the first: under None for this mixture, and by name for inner ones."""
        found: list[tuple[str | None, int]] = [(None, row) for row in self._dealer.starts[1:]]
        for i, (name, sampler) in enumerate(zip(self.names, self._samplers, strict=True)):
            for inner, number in phases_of(sampler):
                if (row := self._dealer.row_of(i, number)) is not None:
                    found.append((within(name, inner), row))
        return found

    def identity(self, n_rows: int) -> dict[str, Any]:
        children = self.__children__(n_rows, False)
        sources = {name: {"rows_given": n, **sampler.identity(n)} for name, sampler, n in children}
        return {"sampler": "Mix", "weights": self._dealer.describe(n_rows), "sources": sources}

    def __evidence__(self, n_rows: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for index, (name, sampler, n) in enumerate(self.__children__(n_rows, False)):
            if n:  # a source that has given no row may still be changed
                found |= under(f"sources.{name}", {SOURCE_INDEX: index, **evidence_of(sampler, n)})
        return found

    def spans(self, row_number: int) -> list[Span]:
        """A span from a mixture within this one has the source `outer/inner`."""
        route = next(self.__route__(as_row_numbers([row_number]), False))
        spans = route.sampler.spans(int(route.numbers[0]))
        return [span._replace(source=within(route.source, span.source)) for span in spans]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        if source in repeated_names(sources_of(self, 0) if "/" in (source or "") else []):
            raise ambiguous(source)
        for i, name in sorted(enumerate(self.names), key=lambda entry: -len(entry[1])):
            if source == name or (source or "").startswith(f"{name}/"):
                inner = (source or "")[len(name) + 1 :] or None
                numbers = self._samplers[i].find(document, epoch=epoch, source=inner)
                rows = (self._dealer.row_of(i, int(number)) for number in numbers)
                return [row for row in rows if row is not None]
        raise BadValueError(f"To find a document in a Mix, source must be one of {self.names}, but is {source!r}.")


def phases_of(sampler: Sampler) -> list[tuple[str | None, int]]:
    """`Mix.phases` of a mixture inside any wrappers. Other samplers have none."""
    return inner.phases() if isinstance(inner := unwrapped(sampler), Mix) else []
