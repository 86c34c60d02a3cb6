"""Checks a saved state against the settings of whatever is asked to restore it."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fastloader.errors import BadTypeError, BadValueError

STATE_VERSION = 1

State = dict[str, Any]
Snapshot = Callable[[], Any]  # a state that is cheap to take, and turned into JSON only on demand


def plain(settings: Any) -> Any:
    """`settings` as it would come back from a JSON file."""
    try:
        return json.loads(json.dumps(settings))
    except (TypeError, ValueError) as error:
        raise BadTypeError(f"An identity or state must be plain JSON, with no NumPy values: {error}.") from None


def check_layout(state: Any, owner: str, **entries: type) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise BadValueError(f"This is not a state of {owner}: {state!r:.80}. Pass what get_state() returned.")
    if state["version"] != STATE_VERSION:
        raise BadValueError(
            f"The state has version {state['version']!r}, and this release reads {STATE_VERSION}. Upgrade fastloader."
        )
    for name, kind in entries.items():
        if not isinstance(state.get(name), kind):
            raise BadValueError(f"This is not a state of {owner}: its {name!r} is {state.get(name)!r:.80}.")


def _decided_nothing(settings: Any) -> bool:
    """True of a source that has given no row yet, or is not there at all."""
    return settings is None or (isinstance(settings, Mapping) and settings.get("rows_given") == 0)


def _differences(saved: Any, current: Any, path: str) -> Iterator[tuple[str, str]]:
    if _decided_nothing(saved) and _decided_nothing(current):
        return
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        same_kind = saved.get("sampler") == current.get("sampler")
        for name in {**saved, **current} if same_kind else ["sampler"]:
            yield from _differences(saved.get(name), current.get(name), f"{path}.{name}" if path else name)
    elif saved != current:
        was, now = ("set" if isinstance(value, Mapping) else f"{value!r:.200}" for value in (saved, current))
        yield path, f"{path} was {was} but is {now}"


def check_settings(saved: Any, current: Any, advise: Callable[[list[str]], str] = lambda paths: "") -> None:
    """`advise` takes the paths of the settings that differ, and may add to the message."""
    if found := dict(_differences(saved, current, "")):
        more = f", and {len(found) - 5} more" if len(found) > 5 else ""
        raise BadValueError(
            f"The state comes from other data or settings: {'; '.join(list(found.values())[:5])}{more}. Restore those "
            f"to resume, or start without the state. {advise(list(found))}".rstrip()
        )


def damaged(owner: str) -> BadValueError:
    return BadValueError(f"This state of {owner} is damaged. Pass what get_state() returned, unchanged.")
