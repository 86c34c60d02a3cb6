"""Refuses an assignment to a setting that the constructor has already acted on.

Such an assignment would be ignored, put a false setting in saved states, or let a kernel read out of bounds.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastloader.errors import BadValueError, check_seed

Class = TypeVar("Class", bound=type)
# Takes the instance and the value. Returns the checked value, or REFUSED if it cannot take effect.
Rule = Callable[[Any, Any], Any]

REFUSED = object()
# Keys in an instance's dict: the names that the running constructor has set, and later the names that are guarded.
_ASSIGNED, _GUARDED = "_fastloader_assigned", "_fastloader_guarded"
_HELD = "_fastloader_held"


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | str) and np.isscalar(new) and bool(old == new))


def fixed(*derived: str, **rules: Rule) -> Callable[[Class], Class]:
    """A class decorator that guards the constructor's arguments, the `derived` attributes and the names with rules.

    In a subclass, it guards only those that this constructor sets. Any other name is the subclass's own. A
    decorated class must not inherit from another.
    """

    def decorate(kind: Any) -> Any:
        construct, assign = kind.__init__, kind.__setattr__
        names = frozenset([*list(inspect.signature(construct).parameters)[1:], *derived, *rules])

        @functools.wraps(construct)
        def __init__(self: Any, *args: Any, **options: Any) -> None:
            vars(self).update({_ASSIGNED: set(), _GUARDED: frozenset()})
            construct(self, *args, **options)
            assigned = vars(self).pop(_ASSIGNED)
            vars(self)[_GUARDED] = names if type(self) is kind else names & assigned

        def __setattr__(self: Any, name: str, value: Any) -> None:
            if name in names:
                own = vars(self)
                if _ASSIGNED in own:
                    own[_ASSIGNED].add(name)
                elif name in own.get(_GUARDED, ()):
                    if _is_same(own.get(name, REFUSED), value):
                        return
                    if (checked := rules[name](self, value) if name in rules else REFUSED) is REFUSED:
                        raise BadValueError(
                            f"Setting {name} to {value!r:.80} cannot take effect on this {type(self).__name__}, which "
                            f"has already acted on its settings. Make a new {type(self).__name__} instead."
                        )
                    value = checked
            assign(self, name, value)

        kind.__init__, kind.__setattr__ = __init__, __setattr__
        return kind

    return decorate


def any_value(instance: Any, value: Any) -> Any:
    return value


def any_seed(instance: Any, value: Any) -> int:
    return check_seed(value)


def any_flag(instance: Any, value: Any) -> Any:
    return bool(value) if isinstance(value, int | np.bool_) else REFUSED


def hold(sampler: Any) -> None:
    """Notes that a loader, wrapper or mixture has taken this sampler, and so relies on the size of its epochs."""
    if _GUARDED in getattr(sampler, "__dict__", ()):
        vars(sampler)[_HELD] = True


def until_held(rule: Rule) -> Rule:
    return lambda sampler, value: REFUSED if _HELD in vars(sampler) else rule(sampler, value)
