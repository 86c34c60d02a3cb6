"""What corpora and samplers leave out of their pickles."""

from functools import cached_property
from typing import Any


def without_cached(instance: object) -> dict[str, Any]:
    """The attributes to pickle. Cached properties hold addresses or large arrays, and are computed again."""
    kind = type(instance)
    return {k: value for k, value in vars(instance).items() if not isinstance(getattr(kind, k, None), cached_property)}
