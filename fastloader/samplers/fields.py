"""The fields of a row: their shapes and dtypes, and the role that each plays for the loader."""

import copy
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.io.cache import Arrays
from fastloader_kernels.rows import packed_fields

_DECLARED = "_fastloader_role"  # a key in a field's dict, so that equality, states and signatures leave it out


@dataclasses.dataclass(frozen=True)
class Field:
    """The shape and dtype of one field of one row.

    `axes` has an entry for each size in `shape`: "sequence" for the axis that the second entry of a sharding's spec
    splits, and None for the others. Without `axes`, a field has a sequence axis if it is shaped like `inputs`.
    """

    shape: tuple[int, ...]
    dtype: Any
    axes: tuple[str | None, ...] | None = dataclasses.field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list):
            raise BadTypeError(f"A field's shape must be a tuple, but is {self.shape!r}.")
        object.__setattr__(self, "shape", tuple(check_int("A field's size", n, 0) for n in self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.dtype.hasobject:
            raise BadTypeError("A field cannot hold Python objects. Give it a numeric dtype.")
        if (axes := self.axes) is not None:
            if (
                not isinstance(axes, tuple | list)
                or len(axes) != len(self.shape)
                or [a for a in axes if a is not None] not in ([], ["sequence"])
            ):
                raise BadValueError(
                    f"axes must be a tuple with one entry for each size in {self.shape}, all None but for at most "
                    f"one 'sequence'. It is {axes!r}."
                )
            object.__setattr__(self, "axes", tuple(axes))


class Role(enum.Flag):
    """What the loader and `Layout` do with a field, beyond copying it."""

    NONE = 0
    INPUT = enum.auto()  # holds the ids that the model reads, which `stats.tokens` counts
    LENGTH = enum.auto()  # shows the sequence's length, by which fields that declare no axes are sharded
    INDEX = enum.auto()  # is int64 in PyTorch, whose losses and embeddings need that
    WHOLE_ROW = enum.auto()  # describes the row as a whole, so is never split along the sequence
    STANDARD = enum.auto()  # is a field of token rows, which a `Layout` replaces with the trainer's keys
    COLUMN = enum.auto()  # holds a column's entries, which travel beside compact rows


_IMPLIED = {
    "inputs": Role.INPUT | Role.LENGTH | Role.INDEX | Role.STANDARD,
    "input_ids": Role.INPUT | Role.LENGTH,
    "targets": Role.INDEX | Role.STANDARD,
    "tokens": Role.INPUT | Role.STANDARD,
    "cu_seqlens": Role.WHOLE_ROW | Role.STANDARD,
    **dict.fromkeys(("segment_ids", "positions", "loss_mask", "source"), Role.STANDARD),
    **dict.fromkeys(("input_tokens", "chosen_ids", "rejected_ids"), Role.INPUT),
}


def with_role(name: str, field: Field, role: Role) -> Field:
    """Returns a copy of the field that has `role`. Reused under another name, it has the role that that implies."""
    vars(field := copy.copy(field))[_DECLARED] = name, role
    return field


def role_of(name: str, fields: Mapping[str, Field], ignored_values: Mapping[str, int] | None = None) -> Role:
    """The role that a field declares, or else the one that its name implies among a sampler's `fields`.

    `name` may be missing from `fields`, as when a transform adds it.
    """
    declared_name, role = getattr(fields.get(name), _DECLARED, (None, Role.NONE))
    if declared_name == name:
        return Role(role)
    role = _IMPLIED.get(name, Role.WHOLE_ROW if name.endswith("cu_seqlens") else Role.NONE)
    # Users' own fields may have these names too, and keep their dtype unless the rows are of the matching kind.
    if "labels" in (ignored_values or ()):
        is_index = name in ("input_ids", "position_ids", "labels")
    else:
        is_index = name == "tokens" and fields.keys() >= packed_fields(0, None, shift=False).keys()
    return role | Role.INDEX if is_index else role


def token_fields(
    seq_len: int, *, segments: bool, masked: bool, max_segments: int | None = None, shift: bool = True
) -> dict[str, Field]:
    """The fields that a token sampler fills, with their axes."""
    fields = packed_fields(seq_len, max_segments, shift)
    if not segments:
        del fields["segment_ids"], fields["positions"]
        if not masked:
            del fields["loss_mask"]
    return {name: Field(*field, axes=(None if name == "cu_seqlens" else "sequence",)) for name, field in fields.items()}


def allocate(fields: Mapping[str, Field], n_rows: int) -> Arrays:
    return {name: np.empty((n_rows, *field.shape), field.dtype) for name, field in fields.items()}


def check_fields(name: str, fields: Any) -> Mapping[str, Field]:
    if not isinstance(fields, Mapping) or not fields or not all(isinstance(f, Field) for f in fields.values()):
        raise BadTypeError(f"{name} must map each name to an fl.Field, but is {fields!r}.")
    return fields
