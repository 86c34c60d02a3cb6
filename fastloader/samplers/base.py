"""`Sampler`: an endless, numbered sequence of rows of fixed shape."""

import abc
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastloader.arrays import Ints as Ints
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int
from fastloader.io.cache import Arrays as Arrays
from fastloader.samplers.assignments import hold
from fastloader.samplers.routes import Filter, Footprint, Route

Kind = TypeVar("Kind")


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


class Span(NamedTuple):
    """Tokens `[start, stop)` of a document. `source` is its name in a `Mix`, and otherwise None."""

    source: str | None
    document: int
    start: int
    stop: int


class Sampler(abc.ABC):
    """Row `g` is a pure function of `g` and the sampler's data and settings.

    A subclass sets `fields` and `rows_per_epoch`, and implements `fill`. The other methods are optional. To change
    the rows of another sampler, subclass `Wrapper`, which forwards all of this interface.

    Attributes:
        fields: the `Field` of each name in a row.
        rows_per_epoch: `n`, where rows `[e * n, (e + 1) * n)` are epoch `e`; None if there are no epochs.
        lanes: the required batch size, if each row continues the row one step earlier.
        shuffle_within_step: the rows follow a repeating pattern, so the loader must permute the rows of each step.
            Otherwise some hosts might never see some kinds of row.
        runs_user_code: `fill` or `announce` may be slow or expect one batch, so the loader calls them once a step.
            It becomes true in any subclass that overrides either without setting this.
        ignored_values: for a field in which 0 would be learned, the value that is not. The rows that fill the last
            batch hold it in place of 0.
    """

    fields: dict[str, Field]
    rows_per_epoch: int | None = None
    lanes: int | None = None

    shuffle_within_step: bool = False
    runs_user_code: bool = True
    ignored_values: Mapping[str, int] = types.MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        nearest = next(vars(base) for base in cls.__mro__ if {"fill", "announce", "runs_user_code"} & vars(base).keys())
        if "runs_user_code" not in nearest:
            cls.runs_user_code = True

    @abc.abstractmethod
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        """Writes all of row `row_numbers[i]` to `out[name][i]`. `out` is uninitialized. Must be thread-safe."""

    def rows(self, row_numbers: ArrayLike) -> Arrays:
        """Any rows, in any order, as new arrays."""
        numbers = as_row_numbers(row_numbers)
        out = allocate(self.fields, len(numbers))
        if len(numbers):
            self.announce(numbers)
            self.fill(numbers, out)
        return out

    def identity(self, n_rows: int) -> dict[str, Any]:
        """Plain JSON for everything that determines the first `n_rows` rows. A saved state must match it."""
        fields = ", ".join(f"{name}: {f.dtype}{list(f.shape)}" for name, f in sorted(self.fields.items()))
        return {"sampler": type(self).__name__, "rows_per_epoch": int(self.rows_per_epoch or 0), "fields": fields}

    def announce(self, row_numbers: Ints) -> None:  # noqa: B027
        """Called just before `fill`, with the same rows, so that all their reads can be started at once."""

    def lengths(self, row_numbers: Ints) -> Ints | None:
        """How many inputs of each row come before its padding. None if there is none, or `segment_ids` shows it."""
        return None

    def spans(self, row_number: int) -> list[Span]:
        """What a row holds, in order."""
        raise BadTypeError(f"{type(self).__name__} cannot explain its rows. Define its spans() method.")

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        """The sorted numbers of the rows whose spans include a document, in one epoch of its source."""
        raise BadTypeError(f"{type(self).__name__} cannot find documents. Define its find() method.")

    def footprints(self) -> list[Footprint]:
        """For the loader: what each token sampler inside this one asks of storage."""
        return []

    def route_rows(self, row_numbers: Ints, wanted: Filter) -> Iterator[Route]:
        """For the loader: which of these rows come from each token sampler whose footprint is `wanted`."""
        return iter(())


def has_built_in_fill(sampler: Sampler) -> bool:
    """False for a user's sampler, and for one of ours whose `fill` was overridden or replaced."""
    return "fill" not in vars(sampler) and type(sampler).fill.__module__.startswith("fastloader.")


def allocate(fields: Mapping[str, Field], n_rows: int) -> Arrays:
    return {name: np.empty((n_rows, *field.shape), field.dtype) for name, field in fields.items()}


def copy_with(sampler: Kind, /, *forgotten: str, **changes: Any) -> Kind:
    """Unlike `copy.copy`, it shares what the sampler has already worked out, except the attributes `forgotten`."""
    duplicate = object.__new__(type(sampler))
    vars(duplicate).update({name: value for name, value in vars(sampler).items() if name not in forgotten}, **changes)
    return duplicate


def fill_scattered(sampler: Sampler, row_numbers: Ints, where: Ints, out: Arrays) -> None:
    """Has `sampler` fill only the rows `where` of `out`."""
    part = allocate(sampler.fields, len(where))
    sampler.fill(row_numbers[where], part)
    for name, array in part.items():
        out[name][where] = array


def scattered_lengths(shares: Iterable[tuple[Sampler, Ints]], row_numbers: Ints) -> Ints:
    """`lengths` of rows that come from several samplers. Each share is a sampler and the indices of its rows."""
    lengths = np.empty(len(row_numbers), np.int64)
    for sampler, where in shares:
        own = sampler.lengths(row_numbers[where])
        lengths[where] = sampler.fields["inputs"].shape[0] if own is None else own
    return lengths


def as_row_numbers(values: ArrayLike) -> Ints:
    numbers = np.asarray(values)
    if numbers.ndim != 1 or (numbers.dtype.kind not in "iu" and numbers.size):
        raise BadTypeError(
            f"row_numbers must be a flat sequence of integers, not {numbers.dtype}{list(numbers.shape)}."
        )
    numbers = np.ascontiguousarray(numbers, np.int64)
    if numbers.size and np.maximum.reduce(numbers.view(np.uint64)) > MAX_COUNT:
        worst = numbers[numbers.view(np.uint64).argmax()]
        raise BadValueError(f"row_numbers must lie from 0 to 2**62, but one is {worst}.")
    return numbers


def check_fill(fields: Mapping[str, Field], row_numbers: ArrayLike, out: Arrays) -> tuple[Ints, Arrays]:
    """Checks the arguments of `fill` so that kernels can trust them. The returned `out` has only `fields`."""
    numbers, own = as_row_numbers(row_numbers), {}
    for name, field in fields.items():
        array, shape = out.get(name), (len(numbers), *field.shape)
        if not (
            isinstance(array, np.ndarray) and array.shape == shape and array.dtype == field.dtype and array.flags.carray
        ):
            raise BadValueError(f"out[{name!r}] must be a writable C-contiguous array of {field.dtype}{list(shape)}.")
        own[name] = array
    return numbers, own


def check_fields(name: str, fields: Any) -> Mapping[str, Field]:
    if not isinstance(fields, Mapping) or not fields or not all(isinstance(f, Field) for f in fields.values()):
        raise BadTypeError(f"{name} must map each name to an fl.Field, but is {fields!r}.")
    return fields


def check_sampler(name: str, sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise BadTypeError(
            f"{name} must be a Sampler, such as fl.Windows(corpus, seq_len), but is a {type(sampler).__name__}."
        )
    if not hasattr(sampler, "fields"):
        raise BadTypeError(
            f"{type(sampler).__name__} has no fields. Set them or, in a Wrapper, call super().__init__(sampler)."
        )
    check_fields(f"{type(sampler).__name__}.fields", sampler.fields)
    if sampler.rows_per_epoch is not None:
        check_int(f"{type(sampler).__name__}.rows_per_epoch", sampler.rows_per_epoch)
    hold(sampler)
    return sampler


def check_find(document: int, n_documents: int, epoch: int, source: str | None) -> tuple[int, int]:
    if source is not None:
        raise BadValueError(f"source={source!r} was given, but only a Mix has sources. Leave it out.")
    return check_int("document", document, 0, n_documents - 1), check_int("epoch", epoch, 0)
