"""Finds the text in a record, and measures the text that it leaves unread."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastloader.corpus.spelling import Speller
from fastloader.corpus.tokenized import IDS
from fastloader.errors import BadTypeError, check_flag
from fastloader.text.readers.base import IDS_REMEDY, PAIRS_REMEDY, Fault, Wanted, has_sides, unknown_schema

_TEXT_FIELDS = ("text", "content")  # the first of these that is not blank is the document
# Otherwise, the document is these fields joined by blank lines.
_JOINED_FIELDS = ("prompt", "question", "instruction", "input", "answer", "response", "output", "completion")

# When unread text is measured, a single word counts only in these fields, and nothing counts in metadata.
_OFTEN_TEXT = {*_TEXT_FIELDS, *_JOINED_FIELDS, "chosen", "rejected", "context", "instances", "solution", "target"}
_METADATA = re.compile(r"(.*_)?(id|url|meta|metadata|source|date|time|timestamp|path|license|created|added)", re.I)
_WARN_FRACTION = 0.1

MISSING = object()
RECORD = dict, Mapping  # for `isinstance`, which is much quicker when it finds a dict first


def field_names(argument: str, value: Any) -> tuple[str, ...]:
    """Checks an argument that is one field name or a sequence of names, and returns the distinct names."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) and name for name in names):
        raise BadTypeError(f"{argument} must be a field's name or a list of names, but is {value!r}.")
    return tuple(dict.fromkeys(names))


def check_switches(**arguments: Any) -> None:
    """Refuses an argument that is on or off, if it is something else, such as text. 0, 1 and None are allowed."""
    for name, value in arguments.items():
        if not (value is None or (type(value) is int and value in (0, 1))):
            check_flag(name, value)


def with_outer(names: tuple[str, ...]) -> tuple[str, ...]:
    """Adds the field "a" for each name "a.b"."""
    return tuple(dict.fromkeys([*names, *(name.partition(".")[0] for name in names)]))


def look_up(record: Any, name: str) -> Any:
    """Returns a field's value, or `MISSING`. "a.b" means `record["a"]["b"]`, unless a field has that whole name."""
    if not isinstance(record, Mapping):
        return None if record is None else MISSING
    if name in record:
        return record[name]
    outer, dot, inner = name.partition(".")
    return look_up(record[outer], inner) if dot and outer in record else MISSING


def as_string(value: Any, name: str) -> str:
    if value is not None and not isinstance(value, str):
        remedy = "Make it a string" + f". {IDS_REMEDY}" * isinstance(value, list | np.ndarray)
        raise Fault("text is not a string", f"{name} is the {type(value).__name__} {value!r:.40}. {remedy}")
    return value or ""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def unread_warning(characters: Mapping[str, int]) -> str | None:
    """Returns a warning if the counts in `TextFields.characters` show that much of the text went unread."""
    total = sum(characters.values())
    unread = Counter({name: n for name, n in characters.items() if name and n})
    if not unread or unread.total() < _WARN_FRACTION * total:
        return None
    largest = ", ".join(f"{name!r} ({n / total:.0%})" for name, n in unread.most_common(5))
    return (
        f"About {unread.total() / total:.0%} of the records' text is in fields that were not read: {largest}. Name the "
        "fields that you want with text_field= (--text-field, or --join-fields for several)."
        + f" {PAIRS_REMEDY}."
        * has_sides(characters)
    )


class TextFields:
    """Extracts the text of records.

    `characters` estimates the amount of text in each unread field. Its key "" counts the text that was read.
    """

    def __init__(self, given: tuple[str, ...], keep: tuple[str, ...]) -> None:
        self._given, self._keep = given, keep
        self.wanted = Wanted(with_outer(given) or _TEXT_FIELDS + _JOINED_FIELDS, keep, sample_rest=not given)
        self._sole = self.wanted.text[0] if len(given) < 2 else None  # if it has text, no other field is read
        self.characters: Counter[str] = Counter()
        self._all, self._joined = (
            Speller((*self.wanted.text, *[IDS] * (not given))),
            Speller(with_outer(given) or _JOINED_FIELDS),
        )

    def spell(self, record: Any) -> Any:
        """Respells the fields of text. `Text` or `Content` does not displace fields that are spelled exactly."""
        if not isinstance(record, RECORD) or (self._sole and isinstance(text := record.get(self._sole), str) and text):
            return record
        return (self._all if record.keys().isdisjoint(self.wanted.text) else self._joined).spell(record)

    def text(self, record: Any) -> str:
        if not isinstance(record, RECORD):
            return as_string(record, "the record")
        if self._given:
            values = {name: value for name in self._given if (value := look_up(record, name)) is not MISSING}
            if not values:
                raise unknown_schema(record, self._given)
            if len(self._given) == 1:
                return as_string(values[self._given[0]], repr(self._given[0]))
            record = values
        else:
            for name in _TEXT_FIELDS:
                text = value if type(value := record.get(name)) is str else as_string(value, repr(name))
                if text and not text.isspace():
                    return text
            if not any(name in record for name in self.wanted.text):
                raise unknown_schema(record, self.wanted.text)
        parts = (as_string(record.get(name), repr(name)).strip() for name in self._given or _JOINED_FIELDS)
        return "\n\n".join(filter(None, parts))

    def is_tokenized(self, record: Any) -> bool:
        """Whether to read the record's ids. If it also has text, the text wins unless `text_field` names the ids."""
        if not isinstance(record, RECORD) or IDS not in record:
            return False
        return self._given == (IDS,) or not (self._given or any(name in record for name in self.wanted.text))

    def measure(self, record: Any, text: str, n_read: int, weight: int) -> None:
        """Counts a sampled record, which stands for `weight` records. `text` has `n_read` of its characters."""
        self.characters[""] += weight * n_read
        if self._given or not isinstance(record, Mapping):
            return
        for name, value in record.items():
            if value is not text and name not in self._keep and not _METADATA.fullmatch(str(name)):
                prose = (s for s in _strings(value) if name in _OFTEN_TEXT or " " in s or not s.isascii())
                # Many data sets have their parts in fields, and all of them together in `text`.
                self.characters[str(name)] += weight * sum(len(s) for s in prose if s.strip() not in text)
