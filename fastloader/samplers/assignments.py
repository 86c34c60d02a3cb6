"""Refuses an assignment to a setting that the constructor has already acted on.

Such an assignment would be ignored, put a false setting in saved states, or let a kernel read out of bounds.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastloader.errors import INT32_MAX, INT32_MIN, BadValueError, check_int, check_seed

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


def same_shapes(sampler: Any, fields: Any) -> Any:
    """Kernels trust the shapes and dtypes of the fields. Only a subclass's own `fill` can write a new one."""
    if not isinstance(fields, dict) or any(
        fields[name] != sampler.fields[name] for name in fields.keys() & sampler.fields
    ):
        return REFUSED
    dropped = sampler.fields.keys() - fields.keys()
    if "loss_mask" in dropped and fields.keys() & {"segment_ids", "positions", "cu_seqlens", "reset"}:
        return REFUSED  # the kernel that writes these runs only for rows with a mask
    is_ours = type(sampler).fill.__module__.startswith("fastloader.")
    return REFUSED if is_ours and fields.keys() - sampler.fields else fields


def hold(sampler: Any) -> None:
    """A loader, wrapper or mixture has taken this sampler, and has acted on the size of its epochs."""
    if _GUARDED in getattr(sampler, "__dict__", ()):
        vars(sampler)[_HELD] = True


def _until_held(rule: Rule) -> Rule:
    return lambda sampler, value: REFUSED if _HELD in vars(sampler) else rule(sampler, value)


def _until_used(rule: Rule) -> Rule:
    """A token sampler passes its settings to its kernel when the first row is built, and to a block order earlier."""
    return lambda sampler, value: (
        REFUSED if "locator" in vars(sampler) or vars(sampler).get("blocks") else rule(sampler, value)
    )


def _within_documents(sampler: Any, value: Any) -> Any:
    fits = not value or np.any(sampler.corpus.document_lengths > sampler.seq_len)
    return any_flag(sampler, value) if fits else REFUSED


def _fewer_rows(sampler: Any, value: Any) -> Any:
    n_rows = check_int("rows_per_epoch", value)
    return n_rows if n_rows <= sampler.rows_per_epoch else REFUSED


_flag = _until_used(any_flag)
_TOKEN_RULES: dict[str, Rule] = {
    "fields": same_shapes,
    "seed": _until_used(any_seed),
    "pad_id": _until_used(lambda sampler, value: check_int("pad_id", value, INT32_MIN, INT32_MAX)),
}

fixed_windows = fixed(**_TOKEN_RULES, shuffle=_flag, rows_per_epoch=_until_held(_until_used(_fewer_rows)))
fixed_random_windows = fixed(
    **_TOKEN_RULES,
    within_documents=_until_used(_within_documents),
    rows_per_epoch=_until_held(_until_used(lambda sampler, value: check_int("rows_per_epoch", value))),
)
fixed_packed = fixed("rows_per_epoch", **_TOKEN_RULES)
fixed_preferences = fixed("rows_per_epoch", "stats", **_TOKEN_RULES)
fixed_streams = fixed("rows_per_epoch", **_TOKEN_RULES, shuffle=_flag, reset_at_documents=_flag)
