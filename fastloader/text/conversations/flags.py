"""Reads the flags that say whether to learn a record, a message or a part of one."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fastloader.corpus.spelling import Names, bare_name, is_blank, may_say_what_to_learn, truth
from fastloader.text.readers.base import Fault

WEIGHTS = Names(("weight", "loss_weight"))
_MASKED = "masked"  # the only flag that is false for what is learned
FLAGS = Names(
    (*WEIGHTS, "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "label", "kto_tag", _MASKED)
)


@functools.lru_cache(maxsize=1024)
def possible_flags(keys: tuple[str, ...]) -> dict[str, bool]:
    """Returns the keys whose names suggest a flag, each with whether it is one of `FLAGS`."""
    return {key: key in FLAGS for key in keys if key in FLAGS or may_say_what_to_learn(key)}


def says_to_learn(key: str, value: Any) -> bool | None:
    """Returns what one flag says, or None if its value is no truth value."""
    return None if (found := truth(value)) is None else found != (bare_name(key) == _MASKED)


def read_flags(fields: Mapping[str, Any], what: str, altered: Counter[str]) -> dict[str, bool]:
    """Returns what each flag says, and counts those that cannot be read. `what` is "record", "message" or "part"."""
    found = {}
    for key, is_known in possible_flags(tuple(fields)).items():
        if is_blank(value := fields[key]):
            continue
        if not is_known:
            if (
                truth(value) is not None
                or isinstance(value, int | float)
                or (what != "record" and isinstance(value, list))
            ):
                altered[f"{what}s whose {key!r} is not read. If it says what to learn, give that as 'train'"] += 1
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
    record: Mapping[str, Any], keep: tuple[str, ...] | None, altered: Counter[str], *, is_pair: bool
) -> None:
    """Refuses a record whose own flag is false. A kept field is data, and so is the `label` of a preference pair.

    `keep` is None for an object inside a record, whose fields cannot be kept.
    """
    flags = {}
    for key, is_known in possible_flags(tuple(record)).items():
        if key not in Names(keep or ()) and not (is_pair and bare_name(key) == "label"):
            flags[key] = record[key]
        elif is_known and says_to_learn(key, record[key]) is False:
            altered[f"records whose replies are learned although {key!r} marks them as bad, since it is data"] += 1
    for key, learned in read_flags(flags, "record", altered).items():
        if not learned:
            remedy = "rename it" if keep is None else f"pass keep=[{key!r}] (--keep)"
            raise Fault(
                "labelled false",
                f"{key!r} is {record[key]!r}, which marks this answer as one not to learn. If it is data, as for a "
                f"reward model, {remedy}. Otherwise remove the record",
            )
