"""The `repr` of any sampler: a line for each sampler in its tree. It reads no token, and builds no epoch."""

import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastloader.corpus import Corpus
from fastloader.corpus.display import counted

_MAX_CHILDREN, _MAX_LINES, _MAX_VALUE = 8, 24, 100


def _is_shown(value: Any, is_ours: bool) -> bool:
    """A user's class shows only numbers, since a string may be a secret, and another object may be slow to print."""
    if isinstance(value, bool | int | float | np.number):
        return True
    return is_ours and (isinstance(value, str) or dataclasses.is_dataclass(value))


def _settings(sampler: Any) -> Iterator[str]:
    """The constructor's arguments that are kept under their own names, and differ from their defaults."""
    kind, held = type(sampler), vars(sampler)
    for name, parameter in inspect.signature(kind.__init__).parameters.items():
        if _is_shown(value := held.get(name), kind.__init__.__module__.startswith("fastloader.")):
            is_default = type(value) is type(parameter.default) and value == parameter.default
            yield from () if is_default else [f"{name}={value!r:.{_MAX_VALUE}}"]


def _declared(settings: Mapping[str, str]) -> Iterator[str]:
    """The settings that a sampler describes in its traits. Their text is stored in states, so it is tidied here."""
    for name, label in ("weights", "weights "), ("excluded", ""), ("columns", ""):
        if text := settings.get(name):
            text = re.sub(r" \([0-9a-f]{16}\)", "", re.sub("^1 documents", "1 document", text))
            text = re.sub(r"('[^']*'): \1", r"\1", text)  # a column whose field has its name
            yield label + textwrap.shorten(text, _MAX_VALUE)


def _lines(sampler: Any, source: str | None, depth: int) -> Iterator[str]:
    indent, traits = "  " * depth, sampler.__traits__()
    arguments = ", ".join([*_declared(traits.settings_to_come), *_settings(sampler)])
    facts = [f"{type(sampler).__name__}({arguments})"]
    if sampler.rows_per_epoch is not None and not traits.wraps:
        facts.append(f"{counted(sampler.rows_per_epoch, 'row')} an epoch")
    if isinstance(corpus := vars(sampler).get("corpus"), Corpus):
        facts.append(f"from {corpus!r}")
    yield indent + ("" if source is None else f"{source}: ") + ", ".join(facts)
    children = sampler.__children__(0, False)
    for child in children[:_MAX_CHILDREN]:
        yield from _lines(child.sampler, child.source, depth + 1)
    if len(children) > _MAX_CHILDREN:
        yield f"{indent}  ... and {len(children) - _MAX_CHILDREN:,} more"


def summary(sampler: Any) -> str:
    try:
        lines = list(itertools.islice(_lines(sampler, None, 0), _MAX_LINES + 1))
        fields = ", ".join(f"{name} {field.dtype}{list(field.shape) or ''}" for name, field in sampler.fields.items())
    except Exception:  # a debugger or a traceback may show a sampler that is only half made
        return f"<{type(sampler).__name__}>"
    return "\n".join([*lines[:_MAX_LINES], *["  ..."] * (len(lines) > _MAX_LINES), f"  fields: {fields}"])
