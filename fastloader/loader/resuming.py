"""A loader's state: the step, and the settings that determined the batches before it."""

from fastloader.errors import BadValueError, check_int
from fastloader.iterators.state import STATE_VERSION, State, check_layout, check_settings, damaged, plain
from fastloader.loader.schedule import Schedule
from fastloader.samplers.base import Sampler


def _past(sampler: Sampler, schedule: Schedule, step: int, n_taken: int) -> State:
    next_row = schedule.row(n_taken - 1) + 1 if n_taken else 0
    return {**plain(sampler.identity(next_row)), **schedule.past(step, next_row)}


def state_at(sampler: Sampler, schedule: Schedule, step: int) -> State:
    n_taken = min(schedule.position(step), schedule.n_positions)
    settings = _past(sampler, schedule, step, n_taken)
    return {"version": STATE_VERSION, "step": step, "rows": n_taken, "settings": settings}


def step_of(sampler: Sampler, schedule: Schedule, state: State) -> int:
    """The state's step, if this sampler and schedule would have given the same batches before it."""
    check_layout(state, "a Loader", step=int, rows=int, settings=dict)
    step, n_taken = (check_int(f"The state's {name}", state[name], 0) for name in ("step", "rows"))
    check_settings(state["settings"], _past(sampler, schedule, step, n_taken))
    if n_taken > schedule.position(step):
        raise damaged("a Loader")
    if n_taken < min(schedule.position(step), schedule.n_positions):
        raise BadValueError(
            f"The state ends a finite pass after {n_taken} rows, in a batch filled up with zero rows. With more "
            "epochs, the rows in their place would never be seen. Keep epochs, or resume from an earlier state."
        )
    return step
