"""The one rule for the names of fields, and the one for truth values. Records, messages and parts all follow them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TELLING = re.compile(
    r"(un)?mask(s|ed)?|train(ing|able)?|learn(ed)?|loss|weights?|labels?|ignored?|kto|skip|excluded?|(un)?desirable"
)
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


@functools.lru_cache(maxsize=4096)
def bare_name(name: object) -> str:
    """Two names match if this is equal for them: case, spaces, hyphens and underscores make no difference."""
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def may_say_what_to_learn(name: object) -> bool:
    """Whether a field's name has a word such as "mask" or "train". If such a field is not read, that is reported."""
    return any(_TELLING.fullmatch(word.lower()) for word in _WORD.findall(str(name)))


def is_blank(value: Any) -> bool:
    """Whether a value stands for a missing one, as null, an empty CSV cell and pandas' NaN do."""
    return not value.strip() if isinstance(value, str) else value is None or (type(value) is float and value != value)


def truth(value: Any) -> bool | None:
    """Reads true, yes or 1, and false, no or 0, as values or as text in any case. Returns None for anything else."""
    if isinstance(value, str) and (word := value.strip().casefold()) in _TRUTHS:
        return _TRUTHS[word]
    try:
        return None if np.ndim(value) else {0.0: False, 1.0: True}.get(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


class Names(tuple[str, ...]):
    """The names that a reader knows. `in` is true for any spelling of one."""

    __slots__ = ()

    def __contains__(self, key: object) -> bool:
        return bare_name(key) in map(bare_name, self)

    def spell(self, keys: Sequence[Any]) -> list[Any]:
        """Replaces each key that matches a name by that name, unless another key is exactly that name."""
        missing, known = {bare_name(name): name for name in reversed(self) if name not in keys}, set(self)
        return [key if key in known else missing.get(bare_name(key), key) for key in keys]


WEIGHTS = Names(("weight", "loss_weight"))
_MASKED = "masked"  # the only flag that is false for what is learned
FLAGS = Names(
    (*WEIGHTS, "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "label", "kto_tag", _MASKED)
)


def says_to_learn(key: str, value: Any) -> bool | None:
    """Returns what one flag says, or None if its value is no truth value."""
    return None if (found := truth(value)) is None else found != (bare_name(key) == _MASKED)


@functools.lru_cache(maxsize=1024)
def flags_among(keys: tuple[str, ...]) -> list[str]:
    """For places where flags are not obeyed. There `label` is a class, unless it is beside a completion, as in KTO."""
    is_kto = any(bare_name(key).startswith("completion") for key in keys)
    return [key for key in keys if key in FLAGS and key not in Names(("loss_mask", *["label"] * (not is_kto)))]


def false_flags(fields: Mapping[str, Any]) -> list[str]:
    return [key for key in flags_among(tuple(fields)) if says_to_learn(key, fields[key]) is False]


def unobeyed(key: str) -> str:
    return (
        f"records that are learned although {key!r} marks them as bad. Remove them or, if it is data, rename or keep it"
    )


class Speller:
    """Gives a record's fields the spelling of `names`. It decides once for each set of keys."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = Names(names)
        self._new_keys = functools.lru_cache(maxsize=1024)(self._find_keys)

    def _find_keys(self, keys: tuple[Any, ...]) -> tuple[list[Any], list[list[Any]]] | None:
        """Returns the new keys, and each group of keys that spell one name. None if there is nothing to change."""
        spelled, groups = self._names.spell(keys), defaultdict(list)
        spelled = [new if spelled.count(new) == 1 else key for key, new in zip(keys, spelled, strict=True)]
        for key in keys:
            if key in self._names:
                groups[bare_name(key)].append(key)
        rivals = [group for group in groups.values() if len(group) > 1]
        return None if spelled == list(keys) and not rivals else (spelled, rivals)

    def spell(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the record itself, or a copy with other keys. Two wrong spellings of one name are both left.

        A blank field gives way to another spelling, since each row of a table has the columns of all the others.
        """
        if (found := self._new_keys(tuple(record))) is None:
            return record
        for group in found[1]:
            blank = [key for key in group if is_blank(record[key])]
            if 0 < len(blank) < len(group) and sum(map(group.__contains__, set(self._names))) < 2:
                return self.spell({key: value for key, value in record.items() if key not in blank})
        return dict(zip(found[0], record.values(), strict=True))
