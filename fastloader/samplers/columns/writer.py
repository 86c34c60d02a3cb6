"""Finds each source's columns, checks that they agree, and copies their entries into rows."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Contents
from fastloader.corpus.attaching import checked_value, find_column, names_of_columns
from fastloader.corpus.columns import Column, Kind
from fastloader.errors import INT32_MAX, BadValueError
from fastloader.pickling import without_cached
from fastloader.samplers.base import Arrays, Route, Sampler
from fastloader.samplers.columns.places import Places, Runs
from fastloader.samplers.fields import Field, Role, with_role
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import is_built_in, is_transparent
from fastloader_kernels.columns import as_bytes, repeat_entries_into
from fastloader_kernels.pieces import Segments

DOCUMENT = "_document"

Sources = Sequence[tuple[str | None, PieceSampler]]


def _called(sampler: Sampler, source: str | None) -> str:
    what = type(sampler).__name__ + (f" {name!r}" if (name := sampler.__traits__().name) else "")
    return what + ("" if source is None else f" in source {source!r}")


def check_keeps_slots(sampler: Sampler, source: str | None) -> None:
    """Refuses a sampler whose tokens may not be where its pieces, or its children, put them."""
    traits = sampler.__traits__()
    if not (is_transparent(sampler) or (is_built_in(sampler) and traits.keeps_slots)):
        remedy = "Put Columns inside it, and move the columns with the tokens."
        raise BadValueError(
            f"Columns cannot tell where {_called(sampler, source)} puts each token. "
            + (remedy if traits.wraps else "Put Columns around a built-in sampler, and change its rows with fl.Map.")
        )


def _repeat(entries: NDArray[Any], runs: Runs, out: NDArray[Any], width: int) -> None:
    if len(runs.slots):
        repeat_entries_into(as_bytes(entries, width), runs.slots, runs.counts, as_bytes(out, width))


def _promoted(column: Column, entries: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if entries.dtype.kind in "iu" and dtype.kind == "f" and len(lost := entries[entries.astype(np.float32) != entries]):
        raise BadValueError(
            f"{column.name} holds {lost[0]}, which would be rounded, since another source has floats in that column. "
            "Give it one dtype in all sources."
        )
    return entries.astype(dtype, copy=False)


class ColumnWriter:
    """Thread-safe. `names` maps each field to its column, and `defaults` has values by field.

    Attributes:
        kinds: each field's kind, on which all sources agree.
    """

    def __init__(
        self, sources: Sources, names: Mapping[str, str], defaults: Mapping[str, Any], per_segment: bool
    ) -> None:
        self.names, self._defaults, first = names, defaults, sources[0][1]
        self._one_document, self._sides = first.__traits__().one_document, first.__traits__().sides
        self._n_entries = 1 if self._one_document else None  # of a document column in a row, unless one for each slot
        if per_segment and not self._one_document:
            if "cu_seqlens" not in first.fields:
                raise BadValueError(
                    "per_segment=True needs rows with a known number of segments. Use fl.Packed with max_segments=."
                )
            self._n_entries = first.fields["cu_seqlens"].shape[0] - 1
        self.kinds = {field: self._common_kind(field, sources) for field in names}
        self._fills = {f: np.array(np.full(k.shape, k.fill, k.dtype), order="C") for f, k in self.kinds.items()}
        self._values = {
            field: checked_value(f"defaults[{field!r}]", value, self.kinds[field].dtype, self.kinds[field].shape)
            for field, value in defaults.items()
        }
        for source, sampler in sources:
            self.columns_of(sampler, source)

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    @cached_property
    def _found(self) -> "weakref.WeakKeyDictionary[Contents, dict[str, Column | None]]":
        return weakref.WeakKeyDictionary()

    def _find(self, contents: Contents) -> dict[str, Column | None]:
        if (found := self._found.get(contents)) is None:
            wanted = {field: name for field, name in self.names.items() if name != DOCUMENT}
            found = {field: find_column(contents, name, self._defaults.get(field)) for field, name in wanted.items()}
            self._found[contents] = found
        return found

    def _lacking(self, field: str, contents: Contents, source: str | None, *, others_have_it: bool) -> BadValueError:
        name, whose = self.names[field], "" if source is None else f" of source {source!r}"
        return BadValueError(
            f"{contents.name}{whose} has no column {name!r}, only {[*names_of_columns(contents), DOCUMENT]}. "
            f"Make the sampler from what corpus.attach(...) returns, or prepare it with keep=[{name!r}]"
            + (f", or pass defaults={{{field!r}: value}}." if others_have_it else ".")
        )

    def _common_kind(self, field: str, sources: Sources) -> Kind:
        if self.names[field] == DOCUMENT:
            return Kind("document", np.dtype(np.int32), (), -1)
        kinds = [column.kind for _, sampler in sources if (column := self._find(sampler.contents)[field])]
        if not kinds:
            raise self._lacking(field, sources[0][1].contents, sources[0][0], others_have_it=False)
        # The dtype of a kept column follows its values, so whole weights in one source are integers.
        if kinds[0].per == "document" and all(kind.dtype.kind in "biuf" for kind in kinds):
            return kinds[0]._replace(dtype=np.result_type(*(kind.dtype for kind in kinds)))
        return kinds[0]

    def columns_of(self, sampler: Sampler, source: str | None) -> dict[str, Column]:
        """The checked columns of a token sampler, by field. It leaves out `_document`, and those with defaults."""
        check_keeps_slots(sampler, source)
        if not isinstance(sampler, PieceSampler):
            raise BadValueError(f"{_called(sampler, source)} takes no rows from a corpus, so it has no columns.")
        contents, columns = sampler.contents, {}
        if sampler.__traits__().one_document != self._one_document:
            raise BadValueError(f"{_called(sampler, source)} differs from the first source in its documents a row.")
        for field, column in self._find(contents).items():
            kind, name = self.kinds[field], self.names[field]
            if column is None:
                if field not in self._values:
                    raise self._lacking(field, contents, source, others_have_it=True)
                continue
            own = column.kind._replace(annotated=kind.annotated)
            if own.per == "document" and np.can_cast(own.dtype, kind.dtype):
                own = own._replace(dtype=kind.dtype)
            if own[:3] != kind[:3] or not np.array_equal(own.fill, kind.fill, equal_nan=True):
                raise BadValueError(
                    f"Column {name!r} is {column.kind} for {_called(sampler, source)}, but {kind} for the first source "
                    "or epoch that has it. Attach them alike."
                )
            if column.kind.annotated and not (self._one_document or "segment_ids" in sampler.fields):
                raise BadValueError(
                    f"Column {name!r} comes from annotate, which stores no result where one document follows another, "
                    f"but the rows of {_called(sampler, source)} would learn there. Use fl.Packed, or windows with "
                    "segments=True."
                )
            columns[field] = column
        if DOCUMENT in self.names.values() and sampler.known_documents.count > INT32_MAX:
            raise BadValueError(f"{contents.name} has too many documents to number in int32. Leave out {DOCUMENT}.")
        return columns

    def field(self, name: str, seq_len: int) -> Field:
        kind, sides = self.kinds[name], (2,) * (self._sides == 2)
        by_slot = kind.per != "document" or self._n_entries is None
        sizes = (seq_len,) if by_slot else () if self._one_document else (self._n_entries or 0,)
        axes = (*[None] * len(sides), *["sequence" if by_slot else None] * len(sizes), *[None] * len(kind.shape))
        return with_role(name, Field((*sides, *sizes, *kind.shape), kind.dtype, axes=axes), Role.COLUMN)

    def write(self, route: Route, out: Arrays, segments: Segments | None = None) -> None:
        """Writes these fields for the rows of a route that ends at a token sampler, whose `segments` may be known.

        `out` must have passed `check_fill`.
        """
        columns = self.columns_of(sampler := route.sampler, route.source)
        assert isinstance(sampler, PieceSampler)
        segments = sampler.piece_reader.segments(route.numbers) if segments is None else segments
        places = Places(sampler, route.numbers, segments, route.where)
        for field, kind in self.kinds.items():
            if (array := out.get(field)) is None:
                continue
            if kind.per != "document":
                runs, blank = places.of_tokens(kind.per)
            else:
                runs, blank = places.of_documents if self._n_entries is None else places.of_segments(self._n_entries)
            if self.names[field] == DOCUMENT:
                _repeat(runs.entries.astype(np.int32), runs, array, kind.width)
            elif field not in columns:
                _repeat(self._values[field], runs, array, kind.width)
            elif kind.per == "document":
                entries = columns[field].read(runs.entries, np.ones_like(runs.entries))
                _repeat(_promoted(columns[field], entries, kind.dtype), runs, array, kind.width)
            else:
                columns[field].copy(runs.entries, runs.counts, runs.slots, array)
            for empty in blank:
                _repeat(self._fills[field], empty, array, kind.width)
