"""Takes the kept columns from records, and checks that each has one type throughout."""

import datetime
import decimal
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastloader.corpus.records import OWN_COLUMNS
from fastloader.corpus.spelling import Speller
from fastloader.errors import BadValueError
from fastloader.text.fields import MISSING, RECORD, field_names, look_up
from fastloader.text.fragments import replace_surrogates
from fastloader.text.readers.base import Fault

_WIDER_INTEGERS = ("number", "large integer")

# For each column, the types seen so far, in order, each with where it first appeared, such as ("a.jsonl, line", 7).
Sightings = dict[str, dict[str, tuple[str, int]]]


class ChangedType(BadValueError):
    """A kept column has two types. This is never skipped as a bad record, since either type may be the wrong one."""


def check_keep(keep: Any) -> tuple[str, ...]:
    names = field_names("keep", () if keep is None else keep)
    if taken := [name for name in names if name in OWN_COLUMNS]:
        raise BadValueError(f"keep names {taken[0]!r}, which the table of origins uses itself. Rename that field.")
    return names


def _as_stored(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return float(value)
    raise TypeError(f"a {type(value).__name__}")


def _typed(value: Any) -> tuple[str, Any]:
    """Returns the name of the value's type, and the value as it will be stored."""
    if isinstance(value, str):
        return "text", replace_surrogates(value)
    if value is None or isinstance(value, bool | float):
        return "null" if value is None else "bool" if isinstance(value, bool) else "number", value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise TypeError(f"{value}, which does not fit int64")
        return "integer" if abs(value) <= 2**53 else "large integer", value
    if isinstance(value, list | tuple | dict):
        return "object" if isinstance(value, dict) else "list", json.dumps(value, default=_as_stored)
    return _typed(_as_stored(value))


def common_type(types: Iterable[str]) -> str | None:
    """Returns the type of a column that holds values of these types, or None if they are incompatible."""
    found = set(types) - {"null"}
    if found.intersection(_WIDER_INTEGERS):
        found.discard("integer")  # JSON writers often give 1 for 1.0
    return "null" if not found else found.pop() if len(found) == 1 else None


def type_of(values: Iterable[Any]) -> str:
    """Returns the column type for values that were already checked. Lists and objects are JSON text by now."""
    return common_type(_typed(value)[0] for value in {type(value): value for value in values}.values()) or "number"


class KeptColumns:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.seen: Sightings = {name: {} for name in names}
        self._speller = Speller((*names, *(name.partition(".")[0] for name in names)))

    @property
    def types(self) -> dict[str, str]:
        return {name: common_type(types) or "null" for name, types in self.seen.items()}

    def _see(self, name: str, kind: str, where: str, line: int) -> None:
        types = self.seen[name]
        if kind not in types:
            types[kind] = where, line
            if common_type(types) is None:
                first = next(other for other in types if common_type((other, kind)) is None)
                raise ChangedType(
                    f"{where} {line}: the kept column {name!r} changes type from {first} to {kind}. It was {first} at "
                    f"{types[first][0]} {types[first][1]}. Give it one type in all records, or leave it out of keep."
                )

    def add(self, seen: Sightings, lines_before: int) -> None:
        """Merges in the types that another instance saw in the next stretch of input."""
        for name, types in seen.items():
            for kind, (where, line) in types.items():
                self._see(name, kind, where, line + lines_before)

    def values(self, record: Any, where: str, line: int) -> tuple[Any, ...]:
        typed, record = {}, self._speller.spell(record) if isinstance(record, RECORD) else record
        for name in self.seen:
            if (value := look_up(record or {}, name)) is MISSING:
                found = f"the fields {list(record)}" if isinstance(record, Mapping) else "plain text"
                raise Fault("kept column missing", f"found {found}, but no {name!r}. Add it, or leave it out of keep")
            try:
                typed[name] = _typed(value)
            except (TypeError, ValueError) as error:
                raise Fault("kept column cannot be stored", f"{name!r} holds {error}. Make it text") from None
        for name, (kind, _) in typed.items():
            self._see(name, kind, where, line)
        return tuple(value for _, value in typed.values())
