"""The format of compact rows: tokens at their stored width, and the little else that determines the fields.

A row is one run of integers of the tokens' dtype. Of these parts, it has those that its sampler needs:

| part | size | holds |
| --- | --- | --- |
| tokens | `seq_len + 1`, or unshifted `seq_len` | the inputs, then the last target |
| targets | `seq_len` | the targets, if a row joins pieces from different places. Otherwise they are `tokens[1:]` |
| starts, loss_mask, reset | a bit a slot, lowest first | where each segment starts, and those two fields |
| length, pad_id, source, valid | 4 bytes each, lowest first | the filled slots, the padding's id, and those fields |

Where a sharding splits the sequence, a row is cut into *chunks*, one for each device, which lie side by side. Each is
laid out like a row, so it can be expanded alone. It also has `first_segment` and `first_position`, which say where the
chunks before it left off, and the whole row's `cu_seqlens`. In a preference pair, each chunk has both sides.

Packed rows could leave out every target but each segment's last. Their number is not bounded, though, and placing them
would take a gather on the device, where this way every token is found by slicing.
"""

import dataclasses
from functools import cached_property
from typing import TypeGuard

import numpy as np

from fastloader.errors import INT32_MAX, INT32_MIN, BadValueError
from fastloader.samplers.base import Sampler, has_built_in_fill
from fastloader.samplers.composite import Composite
from fastloader.samplers.layouts import Layout
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.packed.sampler import Packed
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.preferences import Preferences
from fastloader.samplers.rows.token_sampler import PieceSampler
from fastloader.samplers.sources import within
from fastloader.samplers.windows import RandomWindows, Windows
from fastloader.samplers.wrappers import Map, Wrapper

MASKS = "loss_mask", "reset"
BITS, NUMBERS = ("starts", *MASKS), ("length", "pad_id", "source", "valid", "first_segment", "first_position")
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
        parts: those that a row has besides `tokens`.
        seq_len: the slots of one chunk.
        sides: 2 for preference pairs, and otherwise 1.
        trainer: that of a `Layout`.
    """

    names: tuple[str, ...]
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
        """Of one chunk of one side."""
        return int(max(column.stop for column in self.columns.values()))

    @property
    def targets_at(self) -> int:
        return self.seq_len + 1 if "targets" in self.parts else int(self.shift)

    def in_chunks(self, n_chunks: int) -> "RowFormat":
        more = ("first_position", "first_segment", *("cu_seqlens",) * (self.max_segments is not None))
        parts = self.parts + more * ("starts" in self.parts and n_chunks > 1)
        return dataclasses.replace(self, parts=parts, seq_len=self.seq_len // n_chunks, n_chunks=n_chunks)


def _looked_through(sampler: Sampler) -> Sampler:
    """Looks through the wrappers that pass rows on as they are."""
    while isinstance(sampler, Wrapper) and getattr(sampler.fill, "__func__", None) is Wrapper.fill:
        sampler = sampler.sampler
    return sampler


def checked_for_compact(sampler: Sampler, source: str | None = None) -> Composite | PieceSampler:
    sampler = _looked_through(sampler)
    if isinstance(sampler, Composite | PieceSampler) and has_built_in_fill(sampler):
        return sampler
    what = type(sampler).__name__ + (f" {sampler.name!r}" if isinstance(sampler, Map) else "")
    what += "" if source is None else f" in source {source!r}"
    remedy = "do that work after fl.expand, in the training step"
    if _is_expandable_layout(sampler):
        remedy = "put the Layout around the whole sampler"
    raise BadValueError(
        f"compact=True builds no fields on the host, but {what} makes or changes them there. Leave out compact, or "
        f"{remedy}."
    )


def _is_expandable_layout(sampler: Sampler) -> TypeGuard[Layout]:
    return isinstance(sampler, Layout) and has_built_in_fill(sampler) and not sampler.divides_pairs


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


def survey(sampler: Sampler, parts: set[str], source: str | None = None) -> list[PieceSampler]:
    """The token samplers inside. It adds what their rows need to `parts`."""
    sampler = checked_for_compact(sampler, source)
    if isinstance(sampler, PieceSampler):
        parts |= _parts_of(sampler)
        return [sampler]
    if isinstance(sampler, PerEpoch):
        parts |= sampler.fields.keys() & {"loss_mask"}  # a later epoch may have a mask, or exclusions
        return survey(sampler.sampler_of(0), parts, source)
    shares = sampler.shares(0) if isinstance(sampler, Mix) else ()
    return [found for name, inner, _ in shares for found in survey(inner, parts, within(source, name))]


def _dtype_for(samplers: list[PieceSampler]) -> str:
    """The narrowest that holds the stored dtypes, and the `pad_id` that excluded tokens become."""
    ids = [sampler.pad_id for sampler in samplers if sampler.exclusions]
    for stored in map(np.iinfo, {sampler.contents.dtype for sampler in samplers}):
        ids += max(stored.min, INT32_MIN), min(stored.max, INT32_MAX)
    return next(dtype for dtype in _DTYPES if np.iinfo(dtype).min <= min(ids) and max(ids) <= np.iinfo(dtype).max)


def format_of(sampler: Sampler, *, with_valid: bool) -> tuple[RowFormat, Sampler]:
    """The format of a sampler's rows, and the sampler inside any `Layout`, whose fields they hold."""
    inner, trainer = _looked_through(sampler), None
    if _is_expandable_layout(layout := inner):
        inner, trainer = _looked_through(layout.sampler), layout.trainer
    parts: set[str] = set()
    samplers, names = survey(inner, parts), (*sampler.fields, *("valid",) * with_valid)
    parts.update(*(_PARTS_OF_FIELDS.get(name, ()) for name in inner.fields), {"source", "valid"}.intersection(names))
    form = RowFormat(
        names=names,
        parts=tuple(sorted(parts)),
        dtype=_dtype_for(samplers),
        seq_len=samplers[0].seq_len,
        shift=samplers[0].gives_targets,
        sides=1 + isinstance(samplers[0], Preferences),
        max_segments=inner.fields["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in inner.fields else None,
        trainer=trainer,
    )
    return form, inner
