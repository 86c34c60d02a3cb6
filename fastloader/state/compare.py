"""Checks a saved state against the settings of whatever is asked to restore it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from fastloader.errors import BadTypeError, BadValueError
from fastloader.state.fingerprint import Difference, Fingerprint, listed

STATE_VERSION = 1

State = dict[str, Any]
Snapshot = Callable[[], Any]  # a state that is cheap to take, and turned into JSON only on demand


def plain(settings: Any) -> Any:
    """Returns `settings` as they would come back from a JSON file."""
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


def refusal(differences: list[Difference], advice: str = "") -> BadValueError:
    return BadValueError(
        f"The state comes from other data or settings: {listed(differences)}. Restore those to resume, or start "
        f"without the state. {advice}".rstrip()
    )


def check_settings(saved: Any, current: Any, advise: Callable[[list[Difference]], str] = lambda found: "") -> None:
    """Refuses a state whose settings differ. `advise` may add to the message."""
    if found := list(Fingerprint(saved, {}).differences(Fingerprint(current, {}))):
        raise refusal(found, advise(found))


def damaged(owner: str) -> BadValueError:
    return BadValueError(f"This state of {owner} is damaged. Pass what get_state() returned, unchanged.")
