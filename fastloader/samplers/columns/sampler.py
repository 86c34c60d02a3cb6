"""`Columns`: the rows of another sampler, with a field for each of some columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastloader.errors import BadTypeError, BadValueError, check_flag
from fastloader.fixed import fixed
from fastloader.samplers.base import Arrays, Ints, Route, Sampler, check_fill
from fastloader.samplers.columns.writer import ColumnWriter, check_keeps_slots
from fastloader.samplers.fields import Role, role_of
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import Footprint, Traits, is_transparent, transparent
from fastloader.samplers.tree import is_lasting, routes, under, walk
from fastloader.samplers.wrappers import Wrapper

_RESERVED = "valid", "reset", "compact"  # the loader and the kernels act on fields with these names


def _by_field(names: Any, fields: Mapping[str, Any]) -> dict[str, str]:
    given = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else []
    columns = list(names.values()) if isinstance(names, Mapping) else given
    if not given or not all(isinstance(name, str) for name in (*given, *columns)):
        raise BadTypeError(f"columns must be a list of names, or {{field: column}}, but is {names!r:.80}.")
    for field, name in (found := dict(zip(given, columns, strict=True))).items():
        if field in fields or field in _RESERVED or Role.STANDARD in role_of(field, {}):
            raise BadValueError(
                f"{field!r} is {'already a field of these rows' if field in fields else 'the name of a standard field'}"
                f", so a column cannot take it. Choose another, as in fl.Columns(rows, {{'my_{field}': {name!r}}})."
            )
    return found


def _defaults_by_field(defaults: Any, names: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(defaults := {} if defaults is None else defaults, Mapping):
        raise BadTypeError(f"defaults must be {{name: value}}, but is {defaults!r:.80}.")
    if unknown := defaults.keys() - {*names, *names.values()}:
        raise BadValueError(f"defaults names {unknown.pop()!r}, which is not one of the columns {list(names)}.")
    return {field: defaults[key] for field, name in names.items() for key in (name, field) if key in defaults}


@fixed("fields", "writer")
class Columns(Wrapper):
    """Adds a field for each column: `[seq_len, ...]`, in which a slot has the entry of its token or its document.

    Rows that hold one document, as in `Padded` and `Preferences`, get one entry of a document column for each row or
    side. Padding and excluded tokens get the column's `fill`.

    Args:
        columns: names, or `{field: column}`. "_document" is each document's number, in int32, and -1 for padding.
        defaults: `{name: value}`, for the sources of a `Mix` that lack a column, and for nulls in a kept one.
        per_segment: with `Packed(max_segments=m)`, document columns are `[m, ...]`, with an entry for each segment.
    """

    def __init__(
        self,
        sampler: Sampler,
        columns: Iterable[str] | Mapping[str, str],
        *,
        defaults: Mapping[str, Any] | None = None,
        per_segment: bool = False,
    ) -> None:
        super().__init__(sampler)
        names, sources = _by_field(columns, sampler.fields), []
        for source, inner, _ in walk(sampler, build=True):
            check_keeps_slots(inner, source)
            if isinstance(inner, PieceSampler):
                sources.append((source, inner))
        per_segment = check_flag("per_segment", per_segment)
        self.writer = writer = ColumnWriter(sources, names, _defaults_by_field(defaults, names), per_segment)
        self.fields |= {name: writer.field(name, sources[0][1].seq_len) for name in names}
        self.ignored_values = {**self.ignored_values, **{name: kind.fill for name, kind in writer.kinds.items()}}
        rows_valid = min(filter(None, (own.rows_valid for own in sampler.__footprints__())), default=None)
        self._footprints = [
            inner.footprint_of(column.extents)._replace(rows_valid=rows_valid, is_column=True)
            for source, inner in sources
            for column in writer.columns_of(inner, source).values()
            if column.extents.remote_bytes
        ]

    @transparent
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        inner = self.sampler
        if isinstance(inner, PieceSampler) and is_transparent(inner):  # the usual case, which locates the rows once
            segments = inner.piece_reader.fill(numbers, out)
            self.writer.write(Route(inner, np.arange(len(numbers)), numbers), out, segments)
            return
        super().fill(numbers, out)
        for route in routes(inner, numbers):
            self.writer.write(route, out)

    def identity(self, n_rows: int) -> dict[str, Any]:
        """Columns are evidence, not settings, so that a run can add or remove one."""
        return self.sampler.identity(n_rows)

    def __traits__(self) -> Traits:
        return Traits(wraps=True, settings_to_come={"columns": str(self.writer.names)}, data=self._evidence)

    def __route__(self, row_numbers: Ints, filling: bool) -> list[Route]:
        return [route._replace(columns=(self.writer,)) for route in super().__route__(row_numbers, filling)]

    def __footprints__(self) -> list[Footprint]:
        return super().__footprints__() + self._footprints

    def _evidence(self, n_rows: int) -> dict[str, Any]:
        """That of the columns of each source that has given one of the first `n_rows` rows. For 0, of every source."""
        found: dict[str, Any] = {}
        given = {node.source for node in walk(self.sampler, n_rows, enter=is_lasting) if node.n_rows or not n_rows}
        for source, inner, _ in walk(self.sampler, max(0, n_rows - 1), build=True):
            if isinstance(inner, PieceSampler) and source in given:
                for field, column in self.writer.columns_of(inner, source).items():
                    column.extents.check_unchanged()
                    found |= under(f"{'' if source is None else f'sources.{source}.'}columns.{field}", column.evidence)
        return found
