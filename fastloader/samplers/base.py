"""`Sampler`: an endless, numbered sequence of rows of fixed shape."""

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int

Ints = NDArray[np.int64]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Field:
    """The shape and dtype of one field of one row."""

    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list):
            raise BadTypeError(f"A field's shape must be a tuple, but is {self.shape!r}.")
        object.__setattr__(self, "shape", tuple(check_int("A field's size", n, 0) for n in self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.dtype.hasobject:
            raise BadTypeError("A field cannot hold Python objects. Give it a numeric dtype.")


class Span(NamedTuple):
    """Tokens `[start, stop)` of a document. `source` is its name in a `Mix`, and otherwise None."""

    source: str | None
    document: int
    start: int
    stop: int


class Sampler(abc.ABC):
    """Row `g` is a pure function of `g` and the sampler's data and settings.

    A subclass sets `fields` and `rows_per_epoch`, and implements `fill`. The other methods are optional.

    Attributes:
        fields: the `Field` of each name in a row.
        rows_per_epoch: `n`, where rows `[e * n, (e + 1) * n)` are epoch `e`; None if there are no epochs.
        lanes: the one batch size that is right, where each row continues the one a step earlier.
    """

    fields: dict[str, Field]
    rows_per_epoch: int | None = None
    lanes: int | None = None

    _periodic = False  # the rows follow a pattern, so the loader permutes each step's
    _built_in = False  # `fill` runs no user code, so the loader may build many steps in one call

    @abc.abstractmethod
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        """Writes row `row_numbers[i]` to `out[name][i]`, whole: `out` holds leftovers. Must be thread-safe."""

    def rows(self, row_numbers: ArrayLike) -> Arrays:
        """Any rows, in any order, as new arrays."""
        numbers = as_row_numbers(row_numbers)
        out = allocate(self.fields, len(numbers))
        if len(numbers):
            self.announce(numbers)
            self.fill(numbers, out)
        return out

    def identity(self, n_rows: int) -> dict[str, Any]:
        """Plain JSON that names all that decides the first `n_rows` rows. A state must match it."""
        fields = ", ".join(f"{name}: {f.dtype}{list(f.shape)}" for name, f in sorted(self.fields.items()))
        return {"sampler": type(self).__name__, "rows_per_epoch": int(self.rows_per_epoch or 0), "fields": fields}

    def announce(self, row_numbers: Ints) -> None:  # noqa: B027
        """Called before `fill` with the same rows: a chance to start all their reads at once."""

    def lengths(self, row_numbers: Ints) -> Ints | None:
        """How many inputs of each row precede its padding. None if all do, or if `segment_ids` tells."""
        return None

    def spans(self, row_number: int) -> list[Span]:
        """What a row holds, in order."""
        raise BadTypeError(f"{type(self).__name__} cannot explain its rows. Define its spans() method.")

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        """The sorted numbers of the rows whose spans include a document, in one epoch of its source."""
        raise BadTypeError(f"{type(self).__name__} cannot find documents. Define its find() method.")


def allocate(fields: Mapping[str, Field], n_rows: int) -> Arrays:
    return {name: np.empty((n_rows, *field.shape), field.dtype) for name, field in fields.items()}


def fill_scattered(sampler: Sampler, row_numbers: Ints, where: Ints, out: Arrays) -> None:
    """Has `sampler` fill only the rows `where` of `out`."""
    part = allocate(sampler.fields, len(where))
    sampler.fill(row_numbers[where], part)
    for name, array in part.items():
        out[name][where] = array


def scattered_lengths(shares: Iterable[tuple[Sampler, Ints]], row_numbers: Ints) -> Ints:
    """`lengths` of rows that are shared out among samplers."""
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
    """The arguments of `fill`, fit for kernels, with `out` cut down to `fields`."""
    numbers, own = as_row_numbers(row_numbers), {}
    for name, field in fields.items():
        array, shape = out.get(name), (len(numbers), *field.shape)
        if not (
            isinstance(array, np.ndarray) and array.shape == shape and array.dtype == field.dtype and array.flags.carray
        ):
            raise BadValueError(f"out[{name!r}] must be a writable C-contiguous array of {field.dtype}{list(shape)}.")
        own[name] = array
    return numbers, own


def check_sampler(name: str, sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise BadTypeError(
            f"{name} must be a Sampler, such as fl.Windows(corpus, seq_len), but is a {type(sampler).__name__}."
        )
    fields = getattr(sampler, "fields", None)
    if not isinstance(fields, Mapping) or not fields or not all(isinstance(f, Field) for f in fields.values()):
        raise BadTypeError(f"{type(sampler).__name__}.fields must map each name to an fl.Field, but is {fields!r}.")
    if sampler.rows_per_epoch is not None:
        check_int(f"{type(sampler).__name__}.rows_per_epoch", sampler.rows_per_epoch)
    return sampler


def check_find(document: int, n_documents: int, epoch: int, source: str | None) -> tuple[int, int]:
    if source is not None:
        raise BadValueError(f"source={source!r} was given, but only a Mix has sources. Leave it out.")
    return check_int("document", document, 0, n_documents - 1), check_int("epoch", epoch, 0)


def without_cached(sampler: Sampler) -> dict[str, Any]:
    """What to pickle. Cached properties hold addresses, or arrays as large as an index, and are made again."""
    kind = type(sampler)
    return {k: value for k, value in vars(sampler).items() if not isinstance(getattr(kind, k, None), cached_property)}


def is_built_in(sampler: Sampler) -> bool:
    """Whether filling runs only this package's code, which a subclass's `fill` is not."""
    return sampler._built_in and type(sampler).fill.__module__.startswith("fastloader.")
