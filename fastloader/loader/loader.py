"""`Loader`: groups the rows of a sampler into steps, and hands each step's batch to the devices."""

import functools
import logging
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastloader.corpus.base import BuiltInCorpus, Corpus
from fastloader.errors import (
    MAX_COUNT,
    BadTypeError,
    BadValueError,
    OutOfRangeError,
    check_choice,
    check_flag,
    check_int,
    check_optional_int,
    require,
)
from fastloader.fixed import fixed
from fastloader.iterators.dataset import Dataset
from fastloader.loader.building import Builder, Filler, Transform
from fastloader.loader.datasets import Indexed
from fastloader.loader.hosts import check_hosts
from fastloader.loader.inspect.showing import show_rows
from fastloader.loader.inspect.usage import (
    Usage,
    remaining_at,
    repeats_before,
    usage_before,
    warn_of_phases_within_steps,
)
from fastloader.loader.iterator import LoaderIterator
from fastloader.loader.lengths import LengthSchedule, shortened
from fastloader.loader.order import StepOrder
from fastloader.loader.output.compact_batch import CompactBatch, CompactOutput
from fastloader.loader.output.host import ByLength, HostOutput, Output, pinning_device
from fastloader.loader.output.placement import Placement
from fastloader.loader.output.widening import WideRows
from fastloader.loader.readahead.budget import Budget
from fastloader.loader.schedule import Ramp, Ranges, Schedule
from fastloader.loader.shapes import Shape, Shapes
from fastloader.loader.workers import Workers
from fastloader.samplers.base import Ints, Sampler, Span, check_sampler
from fastloader.samplers.compact.row_format import RowFormat
from fastloader.samplers.compact.writer import CompactRows
from fastloader.samplers.fields import allocate


def _make_output(
    sampler: Sampler, output: str, sharding: Any, rank: int | None, world_size: int | None, pin_for: int | None
) -> Placement | HostOutput:
    if check_choice("output", output, ("jax", "numpy", "torch")) == "jax":
        if (rank, world_size) != (None, None):
            raise BadValueError("rank and world_size are for output='numpy' or 'torch'. With JAX, pass sharding.")
        return Placement(sharding, sampler.fields)
    if sharding is not None:
        raise BadValueError(f"sharding is for output='jax'. With output={output!r}, pass rank and world_size.")
    if (rank is None) != (world_size is None):
        raise BadValueError(f"rank={rank} and world_size={world_size}: pass both, or neither.")
    if output == "torch":
        require("torch", "output='torch'", "torch")
    world_size = check_int("world_size", 1 if world_size is None else world_size)
    rank = check_int("rank", rank or 0, 0, world_size - 1)
    return HostOutput(rank, world_size, sampler, torch=output == "torch", pin_for=pin_for)


def _pin_for(output: str, pin_memory: bool) -> int | None:
    if not check_flag("pin_memory", pin_memory):
        return None
    if output != "torch":
        raise BadValueError(f"pin_memory=True is for output='torch'. With output={output!r}, leave it out.")
    require("torch", "output='torch'", "torch")
    return pinning_device()


def _check_compact(output: str, transform: Transform | None) -> None:
    if transform is not None:
        raise BadValueError(
            "compact=True builds no fields on the host, but transform needs them there. Leave out compact, or do the "
            "transform's work after fl.expand, in the training step."
        )
    if output == "torch":
        raise BadValueError("compact=True is for fl.expand, which runs in JAX. With output='torch', leave it out.")


def _warn_of_a_moved_spec(n_shares: int, n_chunks: int) -> None:
    if n_shares == 1 and n_chunks > 1:
        logging.getLogger("fastloader").warning(
            "The sharding splits the sequence in %s, and does not split the rows. If you meant the rows of each "
            "micro-batch, leave out the spec's first entry: with microbatches, the loader adds that None itself.",
            n_chunks,
        )


def _format_of(filler: Filler) -> RowFormat | None:
    return filler.rows.format if isinstance(filler.rows, CompactRows) else None


def _host_batch(builder: Builder, start: int, index: int) -> Any:
    shape = builder.shapes.at(start + index)[0]
    form = _format_of(filler := builder.fillers[shape.length])
    batch = {name: shape.stacked(array) for name, array in builder.build(start + index, 1)[0].items()}
    if isinstance(filler.rows, WideRows):
        batch |= {name: batch[name].astype(np.int32) for name in filler.rows.narrow}
    return batch if form is None else CompactBatch.of(batch, form)


@fixed()
class Loader(Dataset):
    """Batches of a sampler's rows. Each is a pure function of the data, the settings and its step.

    Args:
        batch_size: rows in the global batch, or `{first_step: size}` for a ramp.
        sharding: a JAX sharding or device. The first entry of its spec splits the batch, and the second the
            sequence axis of the fields that have one. Each process builds only the rows that its devices need.
        start_step, stop_step: iterate over `[start_step, stop_step)`. The default is endless.
        epochs: stop after this many. The last batch is filled with zero rows, and every batch gets `valid`.
        drop_remainder: with `epochs`, leave out a partial last batch instead, and `valid` too.
        skip_rows: `(start, stop)` ranges of rows to leave out.
        output: "jax", or "numpy" or "torch" for host arrays.
        rank, world_size: with host arrays, take this contiguous share of each batch.
        transform: `transform(batch, row_numbers)` returns a new dict of host arrays. It runs in the workers,
            so it must be row-wise, and draw any randomness from the row numbers.
        workers: threads that build batches.
        prefetch: batches built ahead. With 0, each is built when it is asked for.
        read_ahead_bytes: the most that an iterator holds of corpora in object stores, all sources together.
            It never changes the batches.
        microbatches: `m`, or `{first_step: m}`. Fields are then `[m, batch_size // m, ...]`, with the sharding moved
            one axis right. Place `j` of the batch is row `j // m` of micro-batch `j % m`.
        balance: reorder the rows within each step, so that all devices or ranks have about the same attention cost in
            each micro-batch. Divide the loss by the learned tokens of the whole step, and the gradient is unchanged.
        compact: give each batch as one small array, which `fl.expand` turns into the fields inside the jitted step.
        lengths: for `Padded` or `Preferences`, increasing divisors of `seq_len`, ending with it. A step of length `n`
            has `batch_size * seq_len // n` rows that fit `n` slots and no shorter length. Every batch gets `valid`.
            Each epoch ends with a partial step for each length, unless `drop_remainder` is set.
        pin_memory: with output="torch", the workers copy tensors to pinned memory, if PyTorch has an accelerator.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: Ramp,
        *,
        sharding: Any = None,
        start_step: int = 0,
        stop_step: int | None = None,
        epochs: int | None = None,
        drop_remainder: bool = False,
        skip_rows: Ranges = (),
        output: str = "jax",
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        workers: int | None = None,
        prefetch: int | None = None,
        read_ahead_bytes: int = 1 << 30,
        microbatches: Ramp | None = None,
        balance: bool = False,
        compact: bool = False,
        lengths: Sequence[int] | None = None,
        pin_memory: bool = False,
    ) -> None:
        super().__init__()
        self.sampler = check_sampler("sampler", sampler)
        self._plan_steps(batch_size, lengths, skip_rows, start_step, stop_step, epochs, drop_remainder)
        warn_of_phases_within_steps(sampler, self._schedule)
        where = output, sharding, rank, world_size, _pin_for(output, pin_memory)
        self._plain = plain = _make_output(sampler, *where)
        slots = {size: plain.slots(size) for size in sorted(self._schedule.sizes)}
        shapes = Shapes(self._schedule, len(holders := plain.holders()), microbatches)
        self._balance = check_flag("balance", balance)
        order = StepOrder(sampler, self._schedule, shapes, holders, self._balance)
        with_valid = lengths is not None or (epochs is not None and not drop_remainder)
        if with_valid and "valid" in sampler.fields:
            raise BadValueError("The sampler has a field 'valid', which epochs= or lengths= adds itself. Rename it.")
        if transform is not None and not callable(transform):
            raise BadTypeError(f"transform must be a function of (batch, row_numbers), but is {transform!r}.")
        n_chunks = plain.n_chunks() if isinstance(plain, Placement) else 1
        if microbatches is not None:
            _warn_of_a_moved_spec(len(holders), n_chunks)
        if check_flag("compact", compact):
            _check_compact(output, transform)
        fillers: dict[int | None, Filler] = {}
        outputs: dict[int | None, Output] = {}
        for length, shape in {own.length: own for own in reversed(shapes.all)}.items():
            rows = sampler if length is None else shortened(sampler, length)
            outputs[length] = plain if length is None else _make_output(rows, *where)
            if transform is None and output == "jax":  # so that a length which the mesh cannot split fails now
                outputs[length].spec(allocate(rows.fields, 0), shape)
            written = CompactRows(rows, with_valid=with_valid, n_chunks=n_chunks) if compact else rows
            if isinstance(written, CompactRows):
                outputs[length] = CompactOutput(outputs[length], written.format)
            elif output == "torch" and transform is None:
                written = WideRows(rows)
            fillers[length] = Filler(rows, written, with_valid and not compact)
        self._builder, self._output = Builder(order, slots, fillers, transform), ByLength(outputs)
        threads, ahead = check_optional_int("workers", workers), check_optional_int("prefetch", prefetch, 0)
        self._workers = Workers.choose(self._builder, threads, ahead, to_jax=output == "jax")
        hosts = min(size / len(own) for size, own in slots.items())
        self._budget = Budget(check_int("read_ahead_bytes", read_ahead_bytes, 0), order.footprints, hosts)
        shown: dict[str, Any] = {"batch_size": batch_size, "lengths": list(self._schedule.lengths.values())}
        shown |= {"epochs": epochs, "microbatches": microbatches, "balance": balance, "compact": compact}
        shown |= {"drop_remainder": drop_remainder, "output": output}
        self._summary = ", ".join(f"{name}={value!r}" for name, value in shown.items() if value)
        self._summary += f", rank={rank}, world_size={world_size}" if world_size else ""

    def _plan_steps(
        self, batch_size: Ramp, lengths: Any, skips: Ranges, start: int, stop: int | None, epochs: Any, drop: bool
    ) -> None:
        n_rows, lanes, end_row = self.sampler.rows_per_epoch, self.sampler.lanes, None
        if epochs is not None and lengths is None:
            if n_rows is None:
                raise BadValueError(f"epochs={epochs} needs a sampler with epochs, and a Mix has none. Use stop_step.")
            end_row = check_int("epochs", epochs, 1, MAX_COUNT // n_rows) * int(n_rows)
        self._schedule = schedule = (
            Schedule(batch_size, skips, end_row)
            if lengths is None
            else LengthSchedule(self.sampler, lengths, batch_size, skips, epochs, bool(drop))
        )
        if lanes is not None and (schedule.sizes != [lanes] or schedule.skips):
            raise BadValueError(
                f"This sampler has lanes={lanes}, so each row continues the one a step earlier, but "
                f"batch_size={batch_size} and skip_rows={schedule.skips}. Pass batch_size={lanes}, with no ramp and "
                "no skips."
            )
        self._start = check_int("start_step", start, 0)
        self._finite = stop is not None or epochs is not None
        whole_steps, extra_rows = schedule.place(schedule.n_positions)
        self._end = whole_steps + bool(extra_rows and epochs and not drop)  # no step from here on has rows
        if self._end == 0:
            raise BadValueError(
                f"epochs={epochs} gives {schedule.n_positions} rows, too few for a batch of {schedule.sizes[0]}. "
                "Lower batch_size, or leave out drop_remainder."
            )
        self._stop = self._end if stop is None else min(self._end, check_int("stop_step", stop, self._start))

    def __repr__(self) -> str:
        steps = f"{self._start:,} to {self._stop:,}" if self._finite else f"from {self._start:,} on"
        return f"{type(self).__name__}({self._summary}), steps {steps}\n{textwrap.indent(repr(self.sampler), '  ')}"

    def __iter__(self) -> LoaderIterator:
        steps = range(self._start, self._stop)
        return LoaderIterator(self._builder, self._output, self._workers, self._budget, steps, finite=self._finite)

    def __len__(self) -> int:
        if not self._finite:
            raise BadTypeError("This loader is endless, so it has no len(). Pass epochs or stop_step.")
        return max(0, self._stop - self._start)

    def __bool__(self) -> bool:
        return self._stop > self._start

    @property
    def has_microbatches(self) -> bool:
        """Lets `to_device` refuse batches whose rows are not on the first axis."""
        return self._builder.shapes.has_microbatches

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps in an epoch, rounded up, or None for a `Mix` or a ramp."""
        if isinstance(self._schedule, LengthSchedule):
            return self._schedule.steps_per_epoch
        n_rows, sizes = self.sampler.rows_per_epoch, self._schedule.sizes
        return None if n_rows is None or len(sizes) > 1 else -(-int(n_rows) // sizes[0])

    def _checked(self, step: int) -> tuple[int, Shape]:
        """Checks that a step has rows, and returns it with its shape."""
        if (step := check_int("step", step, 0)) >= self._end:
            raise OutOfRangeError(f"The rows end after {self._end} steps, so there is no step {step}.")
        return step, self._builder.shapes.at(step)[0]

    def batch_at(self, step: int) -> Any:
        """Builds the batch that iteration yields at a step."""
        step, shape = self._checked(step)
        return self._output.place(self._builder.build(step, 1), shape)[0]

    def spec(self, step: int = 0) -> Any:
        """A step's batch with a sharded `jax.ShapeDtypeStruct` for each array, for compiling ahead of time."""
        step, shape = self._checked(step)
        fields = self._builder.fillers[shape.length].fields
        batch = self._builder.build(step, 1)[0] if self._builder.transform else allocate(fields, 0)
        return self._output.spec(batch, shape)

    def row_numbers(self, step: int) -> Ints:
        """The sampler's row at each place of a step's global batch, with -1 for the zero rows that fill it up."""
        step, shape = self._checked(step)
        return np.asarray(self._builder.order.row_numbers(step, 1, np.arange(shape.size))[0])

    def explain(self, step: int) -> list[list[Span]]:
        """For each row of a step's global batch, the spans of documents that it holds."""
        return [self.sampler.spans(row) if row >= 0 else [] for row in self.row_numbers(step).tolist()]

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[tuple[int, int]]:
        """The sorted `(step, place)` pairs that hold a document, in one epoch of its source."""
        rows = self.sampler.find(document, epoch=epoch, source=source)
        positions = (self._schedule.position_of(int(row)) for row in rows)
        steps = {self._schedule.place(position)[0] for position in positions if position is not None}
        return [
            (step, index)
            for step in sorted(steps)
            if step < self._end
            for index in np.flatnonzero(np.isin(self.row_numbers(step), rows)).tolist()
        ]

    def usage(self, step: int) -> dict[str | None, Usage]:
        """Each source's `rows`, learned `tokens` and `epochs` before a step, on all hosts. It prints as a table.

        A sampler with no sources has the one key None. It reads no tokens, so `tokens` is None where that would be
        needed. Skipped rows are left out, and exclusions are not taken into account.
        """
        return usage_before(self.sampler, self._schedule, self._checked_or_last(step))

    def repeats(self, step: int) -> dict[str | None, float]:
        """For each source, how often its most repeated document was given before a step, by all sources together.

        The figure is copies times epochs: exact over whole epochs, and an average within one. So it overstates where a
        view from `remaining` follows the source that it came from. It reads no tokens, and ignores exclusions.
        """
        return repeats_before(self.sampler, self._schedule, self._checked_or_last(step))

    def show(self, step: int, *, places: int | Iterable[int] | None = None) -> str:
        """A step's global batch as text: each row's source, and each piece's document, origin and decoded tokens.

        With `places`, only the rows at those places are read and shown.
        """
        return show_rows(self.sampler, step, self.row_numbers(step).tolist(), places)

    def remaining(self, step: int, *, source: str | None = None, partial: bool = True) -> Corpus:
        """A view of what a source's current epoch has not given before a step. Excluded documents are left out.

        Unseen documents are whole. Each unseen stretch of a partly seen one is a document of its own, or with
        `partial=False` is left out. So `Packed` over the view, at any length, gives each unseen pair once an epoch.
        """
        step = self._checked_or_last(step)
        return BuiltInCorpus(remaining_at(self.sampler, self._schedule, step, source, partial=bool(partial)))

    def _checked_or_last(self, step: int) -> int:
        if (step := check_int("step", step, 0)) > self._end:
            raise OutOfRangeError(f"The rows end after {self._end} steps, so step {step} is never reached.")
        return step

    def check_hosts(self) -> None:
        """Raises on every host unless all have the same data and settings. All hosts must call it."""
        output, steps = self._plain, {"start_step": self._start, "stop_step": self._stop if self._finite else None}
        form = _format_of(next(iter(self._builder.fillers.values())))
        options = {
            "microbatches": self._builder.shapes.description,
            "balance": self._balance,
            "compact": form is not None and f"True, in {form.dtype} with {', '.join(form.columns)}",
        }
        settings = self._schedule.past(MAX_COUNT, MAX_COUNT) | steps | options
        if isinstance(output, HostOutput):
            check_hosts(self.sampler, settings, output.rank, output.world_size, uses_jax=not output.is_torch)
        else:
            check_hosts(self.sampler, settings, 0, 1, uses_jax=True)

    def as_map_dataset(self) -> Any:
        """A `grain.MapDataset` of this process's NumPy batches, from `start_step` on."""
        length = len(self) if self._finite else sys.maxsize
        batches = functools.partial(_host_batch, self._builder, self._start)
        return Indexed(batches, length, has_microbatches=self.has_microbatches)
