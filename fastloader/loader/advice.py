"""Advises the user whose state is refused which supported change would do what they seem to want."""

import re
from collections.abc import Sequence

from fastloader.samplers.base import Sampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.tree import sources_of
from fastloader.state.compare import State
from fastloader.state.fingerprint import Difference

_REMAINDER = (
    "To go on with the new setting, make the old loader again. Its remaining({step}) is a corpus of the unseen data, "
    "so start a new sampler and loader on that."
)
_NO_STATE = "To change how the same rows are built from here on, pass start_step={step} in place of the state."
_NEW_DATA = (
    "To drop a few documents, keep the corpus and wrap the whole sampler in fl.Exclude(..., from_row={row}). That "
    "leaves their slots empty, so to drop many, make the old loader's remaining({step}).select(...) a new source in "
    "place of the old one. To add some, make them a new source too. A new source goes in the outermost Mix, with a "
    "phase at row {row}. If the corpus comes from remaining(), give that the same loader and step as before."
)
# The advice for each key in the path of a difference. The first key that is found applies.
# `own_row` counts the rows of the source that the difference is in.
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
    **dict.fromkeys(("name", "pattern", "trainer", "pad_id", "segments", "side"), _NO_STATE),
    "n_documents": _NEW_DATA,
    "excluded": "Keep any earlier exclusions as they were, and give a new one in this place from_row={own_row}.",
    "weights": "Keep the earlier phases of {mix}, and add one at row {own_row}: {{0: ..., {own_row}: ...}}.",
    "batch_size": "To change it from here on, pass a ramp: {{0: ..., {step}: new_size}}.",
    "skip_rows": "Keep the earlier skips. A new one must start at row {row} or later.",
    **dict.fromkeys(("seed", "shuffle", "max_segments", "overflow", "pad", "align"), _REMAINDER),
}
_NO_ORDER = (
    "{kind} has no order to keep, so pass start_step={step} in place of the state, and another seed if it has one."
)
_NO_MIX = "To add data, start a new loader on it and the old remaining({step})."


def _advice(text: str, source: Sampler | None) -> str:
    """Replaces advice that the source which differs could not follow."""
    if text == _REMAINDER and isinstance(source, PieceSampler):
        return text if source.__traits__().disjoint else _NO_ORDER
    return _NO_MIX if source is not None and text == _NEW_DATA and source.lanes is not None else text


def advice_for(differences: Sequence[Difference], state: State, sampler: Sampler) -> str:
    # The run's next row follows from the saved skips, since the new loader's may be the very thing that differs.
    skips = re.findall(r"(\d{1,19}):(\d{1,19})", str(state["settings"].get("skip_rows")))
    row = state["rows"] + sum(int(stop) - int(start) for start, stop in skips)
    for key, text in _ADVICE.items():
        # By tokens, the weights of a mixture differ whenever those of one inside it do, so the inner one comes first.
        for path, _, _ in sorted(differences, key=lambda found: -len(found.path) * (key == "weights")):
            names = [i for i in range(1, len(path)) if path[i - 1] == "sources"]  # where a source is named
            if key in (own for i, own in enumerate(path) if i not in names):
                own_row, settings = row, state["settings"]
                for step in path[:-1]:
                    own_row = (settings := settings[step]).get("rows_given", own_row)
                name = "/".join(path[i] for i in names) if names else None
                source = next((node.sampler for node in sources_of(sampler, 0) if node.source == name), None)
                mix = "these weights" if name is None else f"the weights of source {name!r}, which counts its own rows"
                return _advice(text, source).format(
                    step=state["step"], row=row, own_row=own_row, kind=type(source).__name__, mix=mix
                )
    return ""
