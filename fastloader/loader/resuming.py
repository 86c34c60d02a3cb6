"""A loader's state: the step, the settings that determined the batches before it, and evidence of the data."""

import logging
from typing import Any

from fastloader.errors import BadValueError, check_int
from fastloader.loader.advice import advice_for
from fastloader.loader.schedule import Schedule
from fastloader.samplers.base import Sampler
from fastloader.samplers.rows.piece_sampler import check_and_sample
from fastloader.samplers.tree import evidence_of
from fastloader.state.compare import STATE_VERSION, State, check_layout, check_settings, damaged, plain, refusal
from fastloader.state.fingerprint import SOURCE_INDEX, Difference, Fingerprint, listed


def _past(sampler: Sampler, schedule: Schedule, step: int, n_taken: int) -> tuple[State, int]:
    """Returns the settings that determined the steps before this one, and the first row not yet taken.

    Saving and restoring both start here, before either reads a corpus.
    """
    next_row = schedule.row_after(n_taken)
    check_and_sample(sampler, next_row)
    return {**plain(sampler.identity(next_row)), **schedule.past(step, next_row)}, next_row


def state_at(sampler: Sampler, schedule: Schedule, step: int) -> State:
    n_taken = schedule.n_taken(step)
    settings, next_row = _past(sampler, schedule, step, n_taken)
    evidence = Fingerprint(settings, evidence_of(sampler, next_row)).stored_evidence()
    return {"version": STATE_VERSION, "step": step, "rows": n_taken, "settings": settings, "evidence": evidence}


def _check_evidence(stored: Any, current: dict[str, Any]) -> None:
    try:
        saved = Fingerprint.load({}, stored)
    except (TypeError, ValueError):
        raise damaged("a Loader") from None
    changes, moved = [], []
    for difference in saved.differences(Fingerprint({}, current)):
        owner, _, name = difference.path[0].rpartition(".")
        if name == SOURCE_INDEX:
            moved.append(difference._replace(path=(owner,)))
        else:
            changes.append(difference)
    if changes:
        raise refusal(changes, "If you know that the rows are the same, delete the state's 'evidence'.")
    if moved:
        logging.getLogger("fastloader").warning(
            "The sources of a Mix are in another order than when the state was saved. The rows are the same, but their "
            "field 'source' changes: %s. To keep it, list the sources in their earlier order, and new ones last.",
            listed(moved),
        )


def _advice_by_length(differences: list[Difference], next_row: int) -> str:
    """The usual advice, such as a ramp or `remaining`, cannot be followed with `lengths`."""
    if any("excluded" in difference.path for difference in differences):
        return (
            f"Keep any earlier exclusions as they were, and start a new one with the next epoch: from_row={next_row}."
        )
    return "With lengths=, make such a change between epochs, and pass start_step=epoch * loader.steps_per_epoch."


def step_of(sampler: Sampler, schedule: Schedule, state: State) -> int:
    """Returns the state's step. Raises unless this sampler and schedule would have given the same batches before it."""
    check_layout(state, "a Loader", step=int, rows=int, settings=dict)
    step, n_taken = (check_int(f"The state's {name}", state[name], 0) for name in ("step", "rows"))
    settings, next_row = _past(sampler, schedule, step, n_taken)
    if schedule.lengths or "lengths" in state["settings"]:
        check_settings(state["settings"], settings, lambda found: _advice_by_length(found, next_row))
    check_settings(state["settings"], settings, lambda found: advice_for(found, state, sampler))
    if n_taken > schedule.position(step):
        raise damaged("a Loader")
    if n_taken < schedule.n_taken(step):
        raise BadValueError(
            f"The state ends a finite pass after {n_taken} rows, in a batch filled up with zero rows. With more "
            "epochs, the rows in their place would never be seen. Keep epochs, or resume from an earlier state."
        )
    _check_evidence(state.get("evidence", "{}"), evidence_of(sampler, next_row))
    return step
