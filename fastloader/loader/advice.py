"""For a state that is refused: the supported change that would do what the user seems to want."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastloader.state.compare import State

_REMAINDER = (
    "To change it with nothing repeated, make the old loader again, and start a new one on its remaining({step})."
)
_NO_STATE = "To change how the same rows are built from here on, pass start_step={step} in place of the state."
_NEW_DATA = (
    "To drop documents, keep the corpus and wrap the whole sampler in fl.Exclude(..., from_row={row}). To add some, "
    "make them a new source of the outermost Mix, with a phase at row {row}. If the corpus comes from remaining(), "
    "give that the same loader and step as before."
)
# By a name in the path of a difference. The first that is found applies. `own_row` counts the rows of the source that
# the difference is in.
_ADVICE = {
    **dict.fromkeys(
        ("first_epoch", "current_epoch"), "What make_sampler gives may change only from its next epoch on."
    ),
    "sampler": (
        f"{_NO_STATE} That also lets you mix in more data: make the old sampler the only source of a Mix until a phase "
        "at row {row}."
    ),
    **dict.fromkeys(("seq_len", "lanes", "stream_len", "shift"), _REMAINDER),
    "corpus": _NEW_DATA,
    **dict.fromkeys(("name", "pattern", "trainer", "pad_id", "segments"), _NO_STATE),
    "n_documents": _NEW_DATA,
    "excluded": "Keep any earlier exclusions as they were, and give a new one in this place from_row={own_row}.",
    "weights": "Keep the earlier phases of these weights, and add one at row {own_row}: {{0: ..., {own_row}: ...}}.",
    "batch_size": "To change it from here on, pass a ramp: {{0: ..., {step}: new_size}}.",
    "skip_rows": "Keep the earlier skips. A new one must start at row {row} or later.",
    **dict.fromkeys(("seed", "shuffle", "max_segments", "overflow", "pad"), _REMAINDER),
}
# Where a kind of sampler cannot follow that advice.
_INSTEAD = {
    ("RandomWindows", _REMAINDER): "RandomWindows has no order to keep, so pass another seed and start_step={step}.",
    ("Streams", _NEW_DATA): "To add data, start a new loader on it and the old remaining({step}).",
}


def _along(settings: Any, path: str, key: str, default: Any) -> Any:
    """The innermost value of `key` on the way to a path. A source's name may itself hold dots."""
    while isinstance(settings, Mapping):
        default = settings.get(key, default)
        name = max((str(name) for name in settings if path.startswith(f"{name}.")), key=len, default="")
        settings, path = settings.get(name), path[len(name) + 1 :]
    return default


def advice_for(paths: Sequence[str], state: State) -> str:
    # The run's next row follows from the saved skips, since the new loader's may be the very thing that differs.
    skips = re.findall(r"(\d{1,19}):(\d{1,19})", str(state["settings"].get("skip_rows")))
    row = state["rows"] + sum(int(stop) - int(start) for start, stop in skips)
    for name, text in _ADVICE.items():
        for path in paths:
            if name in re.sub(r"sources\.[^.]*", "", path).split("."):
                text = _INSTEAD.get((str(_along(state["settings"], path, "sampler", "")), text), text)
                return text.format(
                    step=state["step"], row=row, own_row=_along(state["settings"], path, "rows_given", row)
                )
    return ""
