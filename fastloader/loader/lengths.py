"""`Loader(lengths=)`: a step has examples of like length, and is built that short. See docs/reference/order.md.

Every epoch has the same examples, so it has the same number of steps, and a step's epoch follows from its number.
An epoch's steps are listed when one is first needed, in one pass that keeps 4 bytes an example and 5 a step.
"""

import copy
import functools
import os
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int, check_optional_int
from fastloader.loader.schedule import Ramp, Ranges, Schedule
from fastloader.ranges import packed_starts
from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.fields import Field
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import Examples, is_built_in
from fastloader.samplers.tree import unwrapped, walk, wrapped_by
from fastloader_kernels.excluding import FROM_ROW
from fastloader_kernels.lengths import group_steps
from fastloader_kernels.order import derive_key

_AT_ONCE = 1 << 16
_MAX_LENGTHS = 256  # a group's number is one byte
# The workers may straddle two epochs while read-ahead is in a third, and they may be many small epochs ahead.
_FEWEST_HELD, _MOST_HELD, _HELD_ROWS = 3, 256, 1 << 22


def _source_of(sampler: Sampler) -> tuple[PieceSampler, Examples]:
    """Returns the sampler inside all wrappers. Raises unless its rows can be grouped and built shorter."""
    source = unwrapped(sampler)
    if not isinstance(source, PieceSampler) or (examples := source.__traits__().examples) is None:
        raise BadTypeError(
            f"lengths= needs the rows of one fl.Padded or fl.Preferences, but got a {type(source).__name__}. Use one "
            "of those, over fl.concatenate(corpora) if there are several, or leave out lengths."
        )
    for _, inner, _ in walk(sampler):
        if not is_built_in(inner) or (inner is not source and inner.__traits__().runs_user_code):
            what = type(inner).__name__ + (f" {name!r}" if (name := inner.__traits__().name) else "")
            raise BadTypeError(
                f"lengths= groups rows by the length of their documents, but the code of {what} may lengthen a row. "
                "Do its work in transform=, which sees the shortened rows, or leave out lengths."
            )
    n_rows = source.rows_per_epoch
    if source.exclusions is not None and (inside := source.exclusions.ranges[:, FROM_ROW] % n_rows > 0).any():
        row = int(source.exclusions.ranges[inside, FROM_ROW][0])
        raise BadValueError(
            f"With lengths=, steps are not runs of rows, so an Exclude must start with an epoch, but from_row={row}. "
            f"Pass a multiple of rows_per_epoch={n_rows}, such as from_row={row - row % n_rows + n_rows}."
        )
    return source, examples


def _checked(lengths: Any, seq_len: int) -> list[int]:
    if not isinstance(lengths, list | tuple | range) and getattr(lengths, "ndim", 0) != 1:
        raise BadTypeError(f"lengths must be a list of integers that ends with seq_len={seq_len}, but is {lengths!r}.")
    given = [check_int("Each of lengths", n) for n in lengths]
    allowed = sorted({n for n in given if seq_len % n == 0} | {seq_len})
    if given != allowed[-_MAX_LENGTHS:]:
        halved = [seq_len // n for n in (4, 2, 1) if seq_len % n == 0]
        raise BadValueError(
            f"lengths must increase, divide the sampler's seq_len={seq_len} and end with it, so that all steps have as "
            f"many slots, but is {given}. Pass lengths={allowed[-_MAX_LENGTHS:] if allowed[1:] else halved}."
        )
    return given


def _shorter(field: Field, seq_len: int, length: int) -> Field:
    """Returns a copy that keeps the field's role."""
    axes = field.axes or [n == seq_len and i == len(field.shape) for i, n in enumerate(field.shape, 1)]
    sizes = tuple(length if axis else size for axis, size in zip(axes, field.shape, strict=True))
    vars(field := copy.copy(field))["shape"] = sizes
    return field


def shortened(sampler: Sampler, length: int) -> Sampler:
    """A copy of a sampler and its wrappers whose rows have `length` slots. Ask it only for rows that fit."""
    source, examples = _source_of(sampler)
    fields = {name: _shorter(field, source.seq_len, length) for name, field in sampler.fields.items()}
    if (inner := wrapped_by(sampler)) is None:
        return examples.shortened(length, fields)  # type: ignore[no-any-return]
    vars(wrapper := sampler.__rebuild__([shortened(inner, length)]))["fields"] = fields
    return wrapper


class _Epoch(NamedTuple):
    """Step `i` is of group `groups[i]`, and its rows' indices in the epoch start at `rows[firsts[i]]`."""

    rows: NDArray[Any]
    groups: NDArray[np.uint8]
    firsts: NDArray[Any]


class LengthSchedule(Schedule):
    """Here a row's position is the number of rows that are given before it. Thread-safe."""

    def __init__(
        self, sampler: Sampler, lengths: Any, batch_size: Ramp, skip_rows: Ranges, epochs: int | None, drop: bool
    ) -> None:
        super().__init__(batch_size, skip_rows)
        if len(self.sizes) > 1 or self.skips:
            raise BadValueError(
                f"With lengths=, steps are not runs of rows, so there can be no ramp and no skips, but batch_size="
                f"{batch_size} and skip_rows={self.skips}. Pass one batch_size, and leave out skip_rows or lengths."
            )
        source, examples = _source_of(sampler)
        _ = source.locator  # from here on, the sampler refuses another seed
        self._seed, self._drop, self._n_rows = examples.seed, drop, source.rows_per_epoch
        own = _checked(lengths, source.seq_len)
        n_slots = check_int("batch_size * seq_len", self.sizes[0] * source.seq_len)
        self.sizes = [n_slots // n for n in own]
        self.lengths = dict(zip(self.sizes, own, strict=True))

        self._groups, self._counts = np.empty(self._n_rows, np.uint8), np.zeros(len(own), np.int64)
        for at in range(0, self._n_rows, _AT_ONCE):
            slots = examples.slots(np.arange(at, min(at + _AT_ONCE, self._n_rows)))
            self._groups[at : at + _AT_ONCE] = groups = np.searchsorted(own[:-1], slots)
            self._counts += np.bincount(groups, minlength=len(own))
        full, unfinished = np.divmod(self._counts, self.sizes)
        self._n_full, self._n_unfinished = int(full.sum()), int(np.count_nonzero(unfinished))
        self.steps_per_epoch = self._n_full + self._n_unfinished * (not drop)
        self._n_given = self._n_rows - int(unfinished.sum()) * drop
        if self._n_given == 0:
            raise BadValueError(
                f"lengths={own} have {self._counts.tolist()} rows, too few for steps of {self.sizes}. Lower "
                "batch_size, or leave out drop_remainder."
            )
        most = MAX_COUNT // self._n_rows
        self.n_positions = (check_optional_int("epochs", epochs, 1, most) or most) * self._n_given
        self._caches: dict[int, Any] = {}  # by process, because after a fork the lock may never be released

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_caches": {}}

    def _epoch(self, epoch: int) -> _Epoch:
        if (found := self._caches.get(process := os.getpid())) is None:
            n_held = min(max(_FEWEST_HELD, _HELD_ROWS // self._n_rows), _MOST_HELD)
            arguments = self._groups, self._counts, np.array(self.sizes), self._seed
            cache = functools.lru_cache(n_held)(functools.partial(_list_steps, *arguments))
            found = self._caches.setdefault(process, (threading.Lock(), cache))
        with found[0]:  # so that only one thread lists an epoch
            return found[1](epoch)  # type: ignore[no-any-return]

    def batch_size_at(self, step: int) -> int:
        epoch, index = divmod(step, self.steps_per_epoch)
        return int(self.sizes[self._epoch(epoch).groups[index]])

    def position(self, step: int) -> int:
        epoch, index = divmod(step, self.steps_per_epoch)
        return epoch * self._n_given + (int(self._epoch(epoch).firsts[index]) if index else 0)

    def place(self, position: int) -> tuple[int, int]:
        epoch, within = divmod(position, self._n_given)
        firsts = self._epoch(epoch).firsts if within else np.zeros(1, np.int64)
        index = int(np.searchsorted(firsts, firsts.dtype.type(within), "right")) - 1
        return epoch * self.steps_per_epoch + index, within - int(firsts[index])

    def rows(self, positions: Ints) -> Ints:
        """The positions must be those of one step."""
        epoch = int(positions.flat[0]) // self._n_given
        return np.asarray(self._epoch(epoch).rows[positions - epoch * self._n_given], np.int64) + epoch * self._n_rows

    def position_of(self, row: int) -> int | None:
        epoch, index = divmod(row, self._n_rows)
        within = int(np.argmax(self._epoch(epoch).rows == index))
        position = epoch * self._n_given + within
        return position if within < self._n_given and position < self.n_positions else None

    def row_after(self, n_positions: int) -> int:
        """The first row of the first epoch that has not begun."""
        return -(-n_positions // self._n_given) * self._n_rows

    def past(self, step: int, next_row: int) -> dict[str, Any]:
        return {
            "batch_size": f"{self.sizes[-1]} from step 0" if step else "",
            "skip_rows": "",
            "lengths": ", ".join(map(str, self.lengths.values())),
            "drop_remainder": self._drop and self._n_unfinished > 0 and step > self._n_full,
        }


def _list_steps(groups: NDArray[np.uint8], counts: Ints, sizes: Ints, seed: int | None, epoch: int) -> _Epoch:
    dtype, room = np.uint32 if len(groups) < 2**32 else np.int64, np.minimum(counts, sizes)
    rows, steps = np.empty(len(groups), dtype), np.empty((-(-counts // sizes)).sum(), np.uint8)
    key = np.uint64(derive_key(np.uint64(seed or 0), epoch))
    group_steps(groups, seed is not None, key, sizes, packed_starts(room), np.empty(room.sum(), np.int64), rows, steps)
    firsts, unfinished = np.zeros(len(steps) + 1, dtype), (counts % sizes)[counts % sizes > 0]
    firsts[1:] = room.astype(dtype)[steps]
    firsts[len(firsts) - len(unfinished) :] = unfinished
    return _Epoch(rows, steps, np.cumsum(firsts, out=firsts))
