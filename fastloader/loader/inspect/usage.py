"""What a loader has taken from each source before a step. It reads no tokens, and costs the same at any step."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fastloader.corpus import Contents
from fastloader.errors import BadValueError
from fastloader.loader.inspect.remainder import remainder
from fastloader.loader.schedule import Schedule
from fastloader.samplers.base import Node, Sampler
from fastloader.samplers.mix.repeats import repeats_of
from fastloader.samplers.mix.sampler import phases_of
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.totals import known_total
from fastloader.samplers.tree import ambiguous, is_lasting, named, repeated_names, route_of, sources_of, walk
from fastloader_kernels.excluding import FROM_ROW, START, STOP

_NOTABLE_EXCLUSIONS = 0.02


class Usage(NamedTuple):
    """`tokens` counts learned tokens: exactly over whole epochs, and by the mean row within one. None if not known."""

    rows: int
    tokens: int | None
    epochs: float | None


class UsageTable(dict[str | None, Usage]):
    """Prints as a table, with the step at which each phase starts, and any source that is much excluded."""

    def __init__(self, usage: Mapping[str | None, Usage], notes: list[str]) -> None:
        super().__init__(usage)
        self._notes = notes

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return UsageTable, (dict(self), self._notes)

    def __repr__(self) -> str:
        tokens = [usage.tokens for usage in self.values() if usage.rows]
        total = 0 if None in tokens else sum(filter(None, tokens))
        cells = [("source", "rows", "tokens", "share", "epochs")]
        for name, (rows, n, epochs) in self.items():
            fraction = f"{(n or 0) / total:.1%}" if total else "?"
            counts = f"{rows:,}", "?" if n is None else f"{n:,}", fraction, "?" if epochs is None else f"{epochs:,.2f}"
            cells.append(("(all)" if name is None else name, *counts))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
        return "\n".join(lines + self._notes)


def warn_of_phases_within_steps(sampler: Sampler, schedule: Schedule) -> None:
    """Checks only the outermost mixture. An inner one counts its own rows, which do not line up with steps."""
    for name, row in phases_of(sampler):
        step, index = schedule.place_of_row(row)
        if name is None and index:
            logging.getLogger("fastloader").warning(
                "A phase of the Mix starts at row %s, inside step %s. Phases start at rows, not steps, and skip_rows "
                "moves rows to earlier steps. To start one with a step, use "
                "fl.first_row(step, batch_size, skip_rows=...).",
                f"{row:,}",
                f"{step:,}",
            )
            return


def _exclusion_notes(sampler: Sampler, schedule: Schedule, step: int) -> Iterator[str]:
    """Names the sources in which the exclusions that have begun leave many slots empty."""
    remedy = f"make remaining({step}).select(...) a new source in its place"
    for name, inner, n_rows in walk(sampler, schedule.next_row(step)):
        if isinstance(inner, PieceSampler) and inner.exclusions is not None:
            begun = inner.exclusions.ranges[inner.exclusions.ranges[:, FROM_ROW] <= n_rows]
            if (share := (begun[:, STOP] - begun[:, START]).sum() / inner.contents.n_tokens) > _NOTABLE_EXCLUSIONS:
                yield (
                    f"exclusions blank {share:.1%} of the tokens of {'the corpus' if name is None else name}, which "
                    "still count above" + ("" if schedule.lengths else f". To fill their slots, {remedy}")
                )


def _rows_before(sampler: Sampler, schedule: Schedule, step: int) -> list[Node]:
    """Lists each source with the rows that it gave before a step. Skipped rows are not counted."""
    if schedule.lengths:  # its steps are not runs of rows
        return sources_of(sampler, schedule.n_taken(step))
    next_row = schedule.next_row(step)
    sources = sources_of(sampler, next_row)
    if names := repeated_names(sources):
        raise ambiguous(names[0])
    rows = {name: n_rows for name, _, n_rows in sources}
    for start, stop in (skip for skip in schedule.skips if skip[0] < next_row):
        for before, after in zip(sources_of(sampler, start), sources_of(sampler, stop), strict=True):
            rows[before.source] -= after.n_rows - before.n_rows
    return [node._replace(n_rows=rows[node.source]) for node in sources]


def repeats_before(sampler: Sampler, schedule: Schedule, step: int) -> dict[str | None, float]:
    """Unlike `usage_before`, it counts no tokens, which may take a pass over the documents."""
    sources = _rows_before(sampler, schedule, step)
    return repeats_of(
        sampler, {name: n / own.rows_per_epoch if own.rows_per_epoch else None for name, own, n in sources}
    )


def usage_before(sampler: Sampler, schedule: Schedule, step: int) -> UsageTable:
    usage = {}
    for name, source, n in _rows_before(sampler, schedule, step):
        total, n_rows = known_total(source) if is_lasting(source) else None, int(source.rows_per_epoch or 0)
        tokens = n * total // n_rows if total is not None else None if n else 0
        usage[name] = Usage(n, tokens, n / n_rows if n_rows else None)
    notes = []
    for name, row in sorted(phases_of(sampler), key=lambda phase: phase[1]):
        at, index = schedule.place_of_row(row)
        whose = "" if name is None else f" of {name}"
        notes.append(f"a phase{whose} starts at row {row:,}, {'inside' if index else 'with'} step {at:,}")
    return UsageTable(usage, notes + list(_exclusion_notes(sampler, schedule, step)))


def remaining_at(sampler: Sampler, schedule: Schedule, step: int, name: str | None, *, partial: bool) -> Contents:
    """Returns what is left of a source's epoch before a step. Rows that will be skipped count as given."""
    if schedule.lengths:
        raise BadValueError(
            "With lengths=, steps are not runs of rows, so a loader has no remaining(). Finish the epoch, or collect "
            "the documents of explain(step) for the steps that are left, and pass them to corpus.select."
        )
    next_row = schedule.next_row(step)
    _, source, first = named(sources_of(sampler, next_row), name, "source")
    n_rows = int(source.rows_per_epoch or 1)
    epoch, to_come = range(start := first - first % n_rows, start + n_rows), []
    for skip in (skip for skip in schedule.skips if skip[1] > next_row):
        start, stop = (min(named(sources_of(sampler, row), name, "source").n_rows, epoch.stop) for row in skip)
        to_come.append(range(first, start))
        first = stop
    return remainder(
        route_of(source, epoch.start).sampler, epoch, [*to_come, range(first, epoch.stop)], partial=partial
    )
