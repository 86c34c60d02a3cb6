"""The format of compact rows: tokens at their stored width, and the little else that determines the fields.

A row is one run of integers of the tokens' dtype. It has only the parts that its sampler needs:

| part | size | holds |
| --- | --- | --- |
| tokens | `seq_len + 1`, or unshifted `seq_len` | the inputs, then the last target |
| targets | `seq_len` | the targets, if a row joins pieces from different places. Otherwise they are `tokens[1:]` |
| starts, loss_mask, reset | a bit a slot, lowest first | where each segment starts, and those two fields |
| filled | the same | which slots are not padding, if some padding may come before a segment |
| length, pad_id | 4 bytes each, lowest first | where the last segment ends, rounded up to `align`; the padding's id |
| source, valid, n_slots | the same | the fields `source`, `valid` and `length` |

Where a sharding splits the sequence, a row is cut into *chunks*, one for each device, which lie side by side. Each is
laid out like a row, so it can be expanded alone. It also has `first_segment` and `first_position`, which say where the
chunks before it left off, and the whole row's `cu_seqlens`. In a preference pair, each chunk has both sides.

Packed rows could leave out every target but each segment's last. Their number is not bounded, though, and placing them
would take a gather on the device, where this way every token is found by slicing.
"""

import dataclasses
from functools import cached_property

import numpy as np

from fastloader.errors import INT32_MAX, INT32_MIN, BadValueError
from fastloader.samplers.base import Sampler
from fastloader.samplers.fields import Role, role_of
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import is_built_in, is_transparent
from fastloader.samplers.tree import is_lasting, unwrapped, walk, wrapped_by

MASKS = "loss_mask", "reset"
BITS = "starts", "filled", *MASKS
LABELS = {"source": "source", "valid": "valid", "length": "n_slots"}  # the part that holds each of these fields
NUMBERS = "length", "pad_id", *LABELS.values(), "first_segment", "first_position"
_DTYPES = "uint8", "int8", "uint16", "int16", "int32"
_PARTS_OF_FIELDS = {
    "segment_ids": {"starts"},
    "positions": {"starts"},
    "cu_seqlens": {"starts"},
    "loss_mask": {"length", "pad_id"},
    "reset": {"loss_mask", "reset"},
}


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """All that is the same in every compact row of a loader.

    Attributes:
        names: the fields of the plain batch.
        whole_row_names: the fields that have no sequence axis.
        parts: the parts that a row has besides `tokens`.
        seq_len: the slots of one chunk.
        sides: 2 for preference pairs, and otherwise 1.
        trainer: the trainer whose keys the batch has, if it comes from a `Layout`.
    """

    names: tuple[str, ...]
    whole_row_names: tuple[str, ...]
    parts: tuple[str, ...]
    dtype: str
    seq_len: int
    shift: bool
    sides: int
    max_segments: int | None
    trainer: str | None
    n_chunks: int = 1

    @cached_property
    def columns(self) -> dict[str, slice]:
        itemsize, at, columns = np.dtype(self.dtype).itemsize, 0, {}
        sizes = {"tokens": self.seq_len + self.shift, "targets": self.seq_len}
        sizes |= dict.fromkeys(BITS, -(-self.seq_len // (8 * itemsize))) | dict.fromkeys(NUMBERS, 4 // itemsize)
        sizes["cu_seqlens"] = (1 + (self.max_segments or 0)) * 4 // itemsize
        for part, size in sizes.items():
            if part == "tokens" or part in self.parts:
                columns[part], at = slice(at, at + size), at + size
        return columns

    @property
    def width(self) -> int:
        """The number of integers in one chunk of one side."""
        return int(max(column.stop for column in self.columns.values()))

    @property
    def targets_at(self) -> int:
        return self.seq_len + 1 if "targets" in self.parts else int(self.shift)

    def in_chunks(self, n_chunks: int) -> "RowFormat":
        more = ("first_position", "first_segment", *("cu_seqlens",) * (self.max_segments is not None))
        parts = self.parts + more * ("starts" in self.parts and n_chunks > 1)
        return dataclasses.replace(self, parts=parts, seq_len=self.seq_len // n_chunks, n_chunks=n_chunks)


def _trainer_of(sampler: Sampler) -> str | None:
    return sampler.__traits__().trainer if is_built_in(sampler) else None


def refusal(sampler: Sampler, source: str | None) -> BadValueError:
    """The error for a sampler whose `fill` compact rows cannot bypass."""
    what = type(sampler).__name__ + (f" {name!r}" if (name := sampler.__traits__().name) else "")
    what += "" if source is None else f" in source {source!r}"
    remedy = "do that work after fl.expand, in the training step"
    return BadValueError(
        f"compact=True builds no fields on the host, but {what} makes or changes them there. Leave out compact, or "
        f"{'put the Layout around the whole sampler' if _trainer_of(sampler) else remedy}."
    )


def parts_needed(sampler: PieceSampler) -> set[str]:
    """The parts that a sampler's rows need, besides those that the names of its fields call for."""
    traits = sampler.__traits__()
    parts = set() if traits.full_rows else {"length", "pad_id"}
    if sampler.contents.has_loss_mask or sampler.exclusions or not traits.learns_every_pair:
        parts.add("loss_mask")
    if parts and "loss_mask" not in sampler.fields:
        raise BadValueError(
            f"compact=True needs a loss_mask, which was removed from or never in the fields of this "
            f"{type(sampler).__name__}. Keep it: a field that the step does not use costs nothing."
        )
    if sampler.gives_targets and not (traits.contiguous or traits.one_document) and traits.sides == 1:
        parts.add("targets")
    if traits.has_gaps:
        parts.add("filled")
    if traits.counts_slots:
        parts.add("n_slots")
    return parts


def _dtype_for(samplers: list[PieceSampler]) -> str:
    """The narrowest dtype that holds any stored token, and the `pad_id` that excluded tokens become."""
    ids = [sampler.pad_id for sampler in samplers if sampler.exclusions]
    for stored in map(np.iinfo, {sampler.contents.dtype for sampler in samplers}):
        ids += max(stored.min, INT32_MIN), min(stored.max, INT32_MAX)
    return next(dtype for dtype in _DTYPES if np.iinfo(dtype).min <= min(ids) and max(ids) <= np.iinfo(dtype).max)


def format_of(sampler: Sampler, *, with_valid: bool) -> tuple[RowFormat, Sampler]:
    """Returns the format of a sampler's compact rows, and the sampler inside any `Layout`, whose fields they hold."""
    inner = unwrapped(sampler, is_transparent)
    if trainer := _trainer_of(inner):
        inner = unwrapped(wrapped_by(inner) or inner, is_transparent)
    fields = {n: field for n, field in sampler.fields.items() if Role.COLUMN not in role_of(n, sampler.fields)}
    names, samplers = (*fields, *("valid",) * with_valid), []
    parts = {"source", "valid"}.intersection(names).union(*(_PARTS_OF_FIELDS.get(name, ()) for name in inner.fields))
    for source, node, _ in walk(inner, build=True):
        if not is_transparent(node):
            raise refusal(node, source)
        if isinstance(node, PieceSampler):
            samplers.append(node)
            parts |= parts_needed(node)
        elif not is_lasting(node):
            parts |= node.fields.keys() & {"loss_mask"}  # a later epoch may have a mask, or exclusions
    whole = [name for name, field in fields.items() if not field.shape or Role.WHOLE_ROW in role_of(name, fields)]
    form = RowFormat(
        names=names,
        whole_row_names=(*whole, *("valid",) * with_valid),
        parts=tuple(sorted(parts)),
        dtype=_dtype_for(samplers),
        seq_len=samplers[0].seq_len,
        shift=samplers[0].gives_targets,
        sides=samplers[0].__traits__().sides,
        max_segments=inner.fields["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in inner.fields else None,
        trainer=trainer,
    )
    return form, inner
