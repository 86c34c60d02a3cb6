"""A loader's state: the step, the settings that determined the batches before it, and evidence of the data."""

import json
import logging
from typing import Any

from fastloader.errors import BadValueError, check_int
from fastloader.loader.advice import advice_for
from fastloader.loader.schedule import Schedule
from fastloader.samplers.base import Sampler
from fastloader.samplers.composite import Evidence
from fastloader.samplers.evidence import SOURCE_INDEX, corpora_behind, evidence_of
from fastloader.state.compare import STATE_VERSION, State, check_layout, check_settings, damaged, plain

# By the last part of a path in the evidence, for entries of the form "condition:digest".
_CHANGES = {
    "shard_order": "has shards of the same sizes in another order",
    "shard_samples": "has other content in a shard, or its shards in another order",
    "token_checksums": "has other tokens, by its manifest's checksums",
    "index_checksums": "has other documents, by its manifest's checksums",
    "mask_checksums": "has another loss mask, by its manifest's checksums",
}


def _past(sampler: Sampler, schedule: Schedule, step: int, n_taken: int) -> tuple[State, int]:
    """The settings that determined the steps before this one, and the first row not yet taken.

    Saving and restoring both start here, before either reads a corpus.
    """
    next_row = schedule.row_after(n_taken)
    for contents in corpora_behind(sampler, next_row).values():
        contents.extents.check_unchanged()
    return {**plain(sampler.identity(next_row)), **schedule.past(step, next_row)}, next_row


def state_at(sampler: Sampler, schedule: Schedule, step: int) -> State:
    n_taken = min(schedule.position(step), schedule.n_positions)
    settings, next_row = _past(sampler, schedule, step, n_taken)
    # One string, because its entries change from step to step, and checkpoints of trees need a constant structure.
    evidence = json.dumps(evidence_of(sampler, next_row))
    return {"version": STATE_VERSION, "step": step, "rows": n_taken, "settings": settings, "evidence": evidence}


def _check_evidence(text: Any, current: Evidence) -> None:
    """Compares what both sides have."""
    try:
        saved = json.loads(text)
    except (TypeError, ValueError):
        saved = None
    if not isinstance(saved, dict):
        raise damaged("a Loader")
    changes, moved = [], []
    for path, now in current.items():
        if (was := saved.get(path, now)) == now:
            continue
        owner, _, name = path.rpartition(".")
        if name == SOURCE_INDEX:
            moved.append(f"{owner} was {was!r:.20} but is {now}")
        elif name not in _CHANGES:
            changes.append(f"{path} was {was!r:.200} but is {now!r}")
        elif str(was).partition(":")[0] == now.partition(":")[0]:
            changes.append(f"{owner} {_CHANGES[name]}")
    if changes:
        raise BadValueError(
            f"The state comes from other data or settings: {'; '.join(changes[:5])}. Restore those to resume, or start "
            "without the state. If you know that the rows are the same, delete the state's 'evidence'."
        )
    if moved:
        logging.getLogger("fastloader").warning(
            "The sources of a Mix are in another order than when the state was saved. The rows are the same, but their "
            "field 'source' changes: %s. To keep it, list the sources in their earlier order, and new ones last.",
            "; ".join(moved[:5]),
        )


def step_of(sampler: Sampler, schedule: Schedule, state: State) -> int:
    """The state's step, if this sampler and schedule would have given the same batches before it."""
    check_layout(state, "a Loader", step=int, rows=int, settings=dict)
    step, n_taken = (check_int(f"The state's {name}", state[name], 0) for name in ("step", "rows"))
    settings, next_row = _past(sampler, schedule, step, n_taken)
    check_settings(state["settings"], settings, lambda paths: advice_for(paths, state))
    if n_taken > schedule.position(step):
        raise damaged("a Loader")
    if n_taken < min(schedule.position(step), schedule.n_positions):
        raise BadValueError(
            f"The state ends a finite pass after {n_taken} rows, in a batch filled up with zero rows. With more "
            "epochs, the rows in their place would never be seen. Keep epochs, or resume from an earlier state."
        )
    _check_evidence(state.get("evidence", "{}"), evidence_of(sampler, next_row))
    return step
