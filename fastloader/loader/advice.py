"""For a state that is refused: the supported change that would do what the user seems to want."""

import re
from collections.abc import Sequence

from fastloader.iterators.state import State

_REMAINDER = "make the old loader again, and start a new one on its remaining({step})"
_NEW_DATA = (
    "To drop documents, keep the corpus and use fl.Exclude(..., from_row={row}). To add some, make them a new source "
    "of a Mix, with a phase at row {row}."
)
# By the name of a setting in the path of a difference. The first that is found applies.
_ADVICE = {
    "sampler": (
        "To mix more data into a run, make its sampler the only source of a Mix until a phase at row {row}, and pass "
        "start_step={step} in place of the state. For another kind of sampler, " + _REMAINDER + "."
    ),
    "seq_len": f"To change the length with nothing repeated, {_REMAINDER}.",
    "corpus": _NEW_DATA,
    "n_documents": _NEW_DATA,
    "excluded": "Keep the earlier exclusions as they were, and add a new fl.Exclude(..., from_row={row}) around them.",
    "weights": "To change the weights, keep the earlier phases and add one at row {row}: {{0: ..., {row}: ...}}.",
    "batch_size": "To change it from here on, pass a ramp: {{0: ..., {step}: new_size}}.",
    "skip_rows": "Keep the earlier skips. A new one must start at row {row} or later.",
    "seed": f"To reshuffle with nothing repeated, {_REMAINDER}.",
    **dict.fromkeys(("shuffle", "max_segments", "overflow"), f"To change that with nothing repeated, {_REMAINDER}."),
}


def advice_for(paths: Sequence[str], state: State) -> str:
    # The run's next row follows from the saved skips, since the new loader's may be the very thing that differs.
    skips = re.findall(r"(\d{1,19}):(\d{1,19})", str(state["settings"].get("skip_rows")))
    step, next_row = state["step"], state["rows"] + sum(int(stop) - int(start) for start, stop in skips)
    names = {name for path in paths for name in path.split(".")[-2:]}
    return next((text for name, text in _ADVICE.items() if name in names), "").format(step=step, row=next_row)
