"""The `repr` of any sampler: a line for each sampler in its tree. It reads no token, and builds no epoch."""

import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastloader.corpus import Corpus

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


def _lines(sampler: Any, source: str | None, depth: int) -> Iterator[str]:
    indent, traits = "  " * depth, sampler.__traits__()
    facts = [f"{type(sampler).__name__}({', '.join(_settings(sampler))})"]
    if sampler.rows_per_epoch is not None and not traits.wraps:
        facts.append(f"{sampler.rows_per_epoch:,} rows an epoch")
    for name in "weights", "excluded":
        if value := traits.settings_to_come.get(name):
            facts.append(f"{name} {textwrap.shorten(value, _MAX_VALUE)}")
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
