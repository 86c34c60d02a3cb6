"""Reads the flags that say whether to learn a record, a message or a part of one."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fastloader.corpus.spelling import (
    FLAGS,
    WEIGHTS,
    Names,
    bare_name,
    false_flags,
    is_blank,
    may_say_what_to_learn,
    says_to_learn,
)
from fastloader.text.readers.base import Fault


@functools.lru_cache(maxsize=1024)
def possible_flags(keys: tuple[str, ...]) -> dict[str, bool]:
    """Returns the keys whose names suggest a flag, each with whether it is one of `FLAGS`."""
    return {key: key in FLAGS for key in keys if key in FLAGS or may_say_what_to_learn(key)}


def count_inner_flags(fields: Mapping[str, Any], what: str, altered: Counter[str], keep: tuple[str, ...] = ()) -> None:
    """Counts the false flags in objects that are not read, such as `metadata`."""
    for name, value in fields.items():
        for key in false_flags(value) if isinstance(value, dict) and name not in keep else ():
            if f"{name}.{key}" not in keep:
                altered[_unread(what, f"{name}.{key}")] += 1


def _unread(what: str, key: str) -> str:
    return f"{what}s whose {key!r} is not read. If it says what to learn, give that as the {what}'s 'train'"


def read_flags(fields: Mapping[str, Any], what: str, altered: Counter[str]) -> dict[str, bool]:
    """Returns what each flag says, and counts those that cannot be read. `what` is "record", "message" or "part"."""
    found = {}
    for key, is_known in possible_flags(tuple(fields)).items():
        if is_blank(value := fields[key]):
            continue
        if not is_known:
            if not (isinstance(value, list | dict) and not value):
                altered[_unread(what, key)] += 1
        elif (verdict := says_to_learn(key, value)) is not None:
            found[key] = verdict
        elif key in WEIGHTS and what != "record":
            raise Fault(
                "bad weight", f"a {what} has the weight {value!r:.40}, but a mask can only hold 0 or 1. Use those"
            )
        else:
            altered[f"{what}s whose {key!r} is neither true (1) nor false (0), and has no effect"] += 1
    return found


def check_record(
    record: Mapping[str, Any], keep: tuple[str, ...] | None, altered: Counter[str], *, is_pair: bool, within: str = ""
) -> None:
    """Refuses a record whose own flag is false. A kept field is data, and so is the `label` of a preference pair.

    `keep` is None for an object inside a record, whose fields cannot be kept. `within` is the start of their
    dotted names, if they can.
    """
    flags = {}
    for key, is_known in possible_flags(tuple(record)).items():
        if f"{within}{key}" not in Names(keep or ()) and not (is_pair and bare_name(key) == "label"):
            flags[key] = record[key]
        elif is_known and says_to_learn(key, record[key]) is False:
            altered[f"records whose replies are learned although {key!r} marks them as bad, since it is data"] += 1
    for key, learned in read_flags(flags, "record", altered).items():
        if not learned:
            remedy = "rename it" if keep is None else f"pass keep=[{within + key!r}] (--keep)"
            raise Fault(
                "labelled false",
                f"{key!r} is {record[key]!r}, which marks this answer as one not to learn. If it is data, as for a "
                f"reward model, {remedy}. Otherwise remove the record",
            )
