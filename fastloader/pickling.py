"""The cached properties of corpora and samplers, which their pickles leave out."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

_T = TypeVar("_T")


class cached_read(cached_property[_T]):
    """A cached property that may wait for a bucket. In Python 3.11, the usual one makes all instances take turns."""

    if not TYPE_CHECKING:  # which keeps the base class's overloads

        def __get__(self, instance: Any, owner: type[Any] | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


def without_cached(instance: object) -> dict[str, Any]:
    """The attributes to pickle. Cached properties hold addresses or large arrays, and are computed again."""
    kind = type(instance)
    return {k: value for k, value in vars(instance).items() if not isinstance(getattr(kind, k, None), cached_property)}
