"""Compact rows: tokens at their stored width, and the little else that determines a row's fields.

A row is one run of integers of the tokens' dtype. Of these parts, it has those that its sampler needs:

| part | size | holds |
| --- | --- | --- |
| tokens | `seq_len + 1`, or unshifted `seq_len` | the inputs, then the last target |
| targets | `seq_len` | the targets, if a row joins pieces from different places. Otherwise they are `tokens[1:]` |
| starts, loss_mask, reset | a bit a slot, lowest first | where each segment starts, and those two fields |
| length, pad_id, source, valid | 4 bytes each, lowest first | the filled slots, the padding's id, and those fields |

Packed rows could leave out every target but each segment's last. Their number is not bounded, though, and placing them
would take a gather on the device, where this way every token is found by slicing.
"""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import INT32_MAX, INT32_MIN, BadValueError
from fastloader.samplers.assembler import Narrow
from fastloader.samplers.base import Arrays, Field, Ints, Sampler, check_fill, has_built_in_fill
from fastloader.samplers.composite import Composite
from fastloader.samplers.layouts import Layout
from fastloader.samplers.mix import Mix
from fastloader.samplers.packed import Packed
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.pieces import PieceReader, PieceSampler
from fastloader.samplers.preferences import Preferences
from fastloader.samplers.windows import RandomWindows, Windows
from fastloader.samplers.wrappers import Wrapper
from fastloader_kernels.compact import describe_compact

FIELD = "compact"
BITS, NUMBERS = ("starts", "loss_mask", "reset"), ("length", "pad_id", "source", "valid")
_DTYPES = "uint8", "int8", "uint16", "int16", "int32"
_PARTS_OF_FIELDS = {
    "segment_ids": {"starts"},
    "positions": {"starts"},
    "cu_seqlens": {"starts"},
    "loss_mask": {"length", "pad_id"},
    "reset": {"loss_mask", "reset"},
    "source": {"source"},
    "valid": {"valid"},
}


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """All that is the same in every compact row of a loader.

    Attributes:
        names: the fields of the plain batch.
        parts: those that a row has besides `tokens`.
        sides: 2 for preference pairs, which are two such rows side by side, and otherwise 1.
        trainer: that of a `Layout`.
        multiple: rows are padded to a multiple of this, so that the devices of a sequence axis get equal parts.
    """

    names: tuple[str, ...]
    parts: tuple[str, ...]
    dtype: str
    seq_len: int
    shift: bool
    sides: int
    max_segments: int | None
    trainer: str | None
    multiple: int

    @cached_property
    def columns(self) -> dict[str, slice]:
        itemsize, at, columns = np.dtype(self.dtype).itemsize, 0, {}
        sizes = {"tokens": self.seq_len + self.shift, "targets": self.seq_len}
        sizes |= dict.fromkeys(BITS, -(-self.seq_len // (8 * itemsize))) | dict.fromkeys(NUMBERS, 4 // itemsize)
        for part, size in sizes.items():
            if part == "tokens" or part in self.parts:
                columns[part], at = slice(at, at + size), at + size
        return columns

    @property
    def width(self) -> int:
        """Of one side."""
        used: int = max(column.stop for column in self.columns.values())
        return used + -used % self.multiple

    @property
    def targets_at(self) -> int:
        return self.seq_len + 1 if "targets" in self.parts else int(self.shift)


def _unchanged(sampler: Sampler) -> Sampler:
    """Looks through the wrappers that pass rows on as they are."""
    while isinstance(sampler, Wrapper) and type(sampler).fill is Wrapper.fill:
        sampler = sampler.sampler
    return sampler


def _checked(sampler: Sampler) -> Composite | PieceSampler:
    sampler = _unchanged(sampler)
    if isinstance(sampler, Composite | PieceSampler) and has_built_in_fill(sampler):
        return sampler
    if isinstance(sampler, Layout):
        raise BadValueError(
            "compact=True takes a Layout only around the whole sampler, and not Tunix's layout of preference pairs. "
            "Move the Layout outside any Mix or PerEpoch, or leave out compact."
        )
    raise BadValueError(
        f"compact=True builds no fields on the host, but {type(sampler).__name__} makes or changes them there. Leave "
        "out compact, or do that work after fl.expand, in the training step."
    )


def _parts_of(sampler: PieceSampler) -> set[str]:
    """What a sampler's rows need, beyond what its fields show."""
    windows = sampler if isinstance(sampler, Windows | RandomWindows) else None
    parts = set() if windows and not getattr(windows, "pad", False) else {"length", "pad_id"}
    if isinstance(sampler, Packed) and sampler.shift:
        parts.add("targets")
    joins_documents = windows and windows.segments and not sampler.contents.separator_starts_document
    if sampler.contents.has_loss_mask or sampler.exclusions or joins_documents:
        parts.add("loss_mask")
    if parts and "loss_mask" not in sampler.fields:
        raise BadValueError(
            f"compact=True needs the loss_mask that was removed from the fields of this {type(sampler).__name__}. Keep "
            "it: a field that the step does not use costs nothing."
        )
    return parts


def _survey(sampler: Sampler, parts: set[str]) -> list[PieceSampler]:
    """The token samplers inside. It adds what their rows need to `parts`."""
    sampler = _checked(sampler)
    if isinstance(sampler, PieceSampler):
        parts |= _parts_of(sampler)
        return [sampler]
    if isinstance(sampler, PerEpoch):
        parts |= sampler.fields.keys() & {"loss_mask"}  # a later epoch may have a mask, or exclusions
        return _survey(sampler.sampler_of(0), parts)
    return [found for inner, _ in sampler.inner_samplers(0).values() for found in _survey(inner, parts)]


def _dtype_for(samplers: list[PieceSampler]) -> str:
    """The narrowest that holds the stored dtypes, and the `pad_id` that excluded tokens become."""
    ids = [sampler.pad_id for sampler in samplers if sampler.exclusions]
    for stored in map(np.iinfo, {sampler.contents.dtype for sampler in samplers}):
        ids += max(stored.min, INT32_MIN), min(stored.max, INT32_MAX)
    return next(dtype for dtype in _DTYPES if np.iinfo(dtype).min <= min(ids) and max(ids) <= np.iinfo(dtype).max)


class CompactRows(Wrapper):
    """The rows of `sampler` as the one field `FIELD`. A row of zeros stands for a zero row, with `valid` false."""

    def __init__(self, sampler: Sampler, *, with_valid: bool, multiple: int) -> None:
        super().__init__(sampler)
        self._inner, trainer = _unchanged(sampler), None
        if isinstance(layout := self._inner, Layout) and has_built_in_fill(layout) and not layout.divides_pairs:
            self._inner, trainer = _unchanged(layout.sampler), layout.trainer
        parts: set[str] = set()
        samplers, fields, valid = _survey(self._inner, parts), self._inner.fields, ("valid",) * with_valid
        for name in (*fields, *valid):
            parts |= _PARTS_OF_FIELDS.get(name, set()) if name != "source" or trainer is None else set()
        self.format = RowFormat(
            names=(*sampler.fields, *valid),
            parts=tuple(sorted(parts)),
            dtype=_dtype_for(samplers),
            seq_len=samplers[0].seq_len,
            shift=samplers[0].gives_targets,
            sides=1 + isinstance(samplers[0], Preferences),
            max_segments=fields["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in fields else None,
            trainer=trainer,
            multiple=multiple,
        )
        self.fields = {FIELD: Field((self.format.sides * self.format.width,), self.format.dtype)}

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return self.sampler.runs_user_code

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        writer = _Writer(self.format, out[FIELD])
        writer.write(self._inner, np.arange(len(numbers)), numbers, outermost=True)
        writer.finish()


class _Writer:
    """Fills one array of compact rows. To the kernels, each side of a preference pair is a row."""

    def __init__(self, form: RowFormat, out: NDArray[Any]) -> None:
        self._form, rows = form, out.reshape(-1, form.width)
        self._narrow, self._bytes = Narrow(rows, form.seq_len, form.targets_at), rows.view(np.uint8)
        self._byte_at = {part: column.start * rows.itemsize for part, column in form.columns.items()}
        self._masks = {name: np.empty((len(rows), form.seq_len), bool) for name in BITS[1:] if name in form.parts}
        self._numbers = np.empty(len(rows), np.int64)  # each row's number in its own sampler
        rows[:, form.targets_at + form.seq_len :] = 0

    def _number(self, part: str) -> NDArray[np.int32]:
        return self._bytes[:: self._form.sides, self._byte_at[part] : self._byte_at[part] + 4].view(np.int32)[:, 0]

    def write(self, sampler: Sampler, where: Ints, numbers: Ints, *, outermost: bool = False) -> None:
        """Writes rows `numbers` of `sampler` to the rows `where`."""
        if isinstance(sampler := _checked(sampler), PieceSampler):
            self._write_pieces(sampler.piece_reader, where, np.zeros_like(numbers), numbers)
            return
        for part in sampler.divide(numbers):
            if isinstance(part.filler, PieceReader):
                self._write_pieces(part.filler, where[part.where], part.members, part.numbers)
            else:
                if isinstance(sampler, PerEpoch):
                    self._check_epoch(part.filler, int(part.numbers[0]) // sampler.rows_per_epoch)
                self.write(part.filler, where[part.where], part.numbers)
            if outermost and isinstance(sampler, Mix) and "source" in self._byte_at:
                self._number("source")[part.where] = part.sources

    def _check_epoch(self, sampler: Sampler, epoch: int) -> None:
        parts: set[str] = set()
        pads, held = [own.pad_id for own in _survey(sampler, parts) if own.exclusions], np.iinfo(self._form.dtype)
        if not parts.issubset(self._form.parts) or not all(held.min <= pad <= held.max for pad in pads):
            raise BadValueError(
                f"compact=True laid out its rows for epoch 0, but make_sampler({epoch}) gives another kind of sampler, "
                f"or excludes documents with a pad_id beyond {held.dtype}. Keep those the same, or leave out compact."
            )

    def _write_pieces(self, reader: PieceReader, where: Ints, members: Ints, numbers: Ints) -> None:
        form, pieces = self._form, reader.locator.locate(members, numbers)
        if form.sides == 2:
            where, numbers = np.add.outer(2 * where, [0, 1]).reshape(-1), numbers.repeat(2)
            pieces["row"] = where
        elif len(where) < len(self._numbers):
            pieces["row"] = where[pieces["row"]]
        self._numbers[where] = numbers
        reader.assemble(pieces, self._numbers, self._masks, self._narrow)
        if "length" in (at := self._byte_at):
            describe_compact(pieces, int(not form.shift), at.get("starts", -1), at["length"], at["pad_id"], self._bytes)

    def finish(self) -> None:
        for name, mask in self._masks.items():
            bits = np.packbits(mask, 1, "little")
            self._bytes[:, self._byte_at[name] : self._byte_at[name] + bits.shape[1]] = bits
        if "valid" in self._byte_at:
            self._number("valid")[:] = 1
