"""`Sampler`: an endless, numbered sequence of rows of fixed shape, and the checks of its arguments."""

import abc
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastloader.arrays import Ints as Ints
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_int
from fastloader.fixed import hold
from fastloader.io.cache import Arrays as Arrays
from fastloader.samplers.fields import Field, allocate, check_fields
from fastloader.samplers.summary import summary
from fastloader.samplers.traits import Footprint, Traits, built_in, is_built_in

Kind = TypeVar("Kind")


class Span(NamedTuple):
    """Tokens `[start, stop)` of a document. `source` is its name in a `Mix`, and otherwise None."""

    source: str | None
    document: int
    start: int
    stop: int


class Node(NamedTuple):
    """A sampler inside another. `source` is its name in a mixture, or None. It has supplied `n_rows` rows."""

    source: str | None
    sampler: "Sampler"
    n_rows: int


class Route(NamedTuple):
    """Says that entries `where` of some row numbers are rows `numbers` of an inner sampler.

    Attributes:
        source: the inner sampler's name in a mixture, or None.
        indices: for each row, the index of its source in the outermost mixture, if there is one.
        outer_row: maps `n` to the last outer row that is one of the inner sampler's rows up to `n`.
        members: if the reader of `sampler` serves several token samplers at once, the one that each row is from.
        columns: the `ColumnWriter` of each `Columns` on the way.
    """

    sampler: "Sampler"
    where: Ints
    numbers: Ints
    source: str | None = None
    indices: Ints | None = None
    outer_row: Callable[[int], int] = int
    members: Ints | None = None
    columns: tuple[Any, ...] = ()


class _RunsUserCode:
    """Works out `Sampler.runs_user_code`. Unlike a property, it lets a subclass assign the attribute."""

    def __get__(self, sampler: "Sampler | None", owner: type) -> bool:
        return (
            sampler is None
            or not (is_built_in(sampler) and is_built_in(sampler, "announce"))
            or sampler.__traits__().runs_user_code
            or any(child.sampler.runs_user_code for child in sampler.__children__(0, False))
        )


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
            Unless a subclass sets it, it is true if either method is a user's, here or in any sampler inside this one.
        ignored_values: for a field in which 0 would be learned, the value that is not. The rows that fill the last
            batch hold it in place of 0.
    """

    fields: dict[str, Field]
    rows_per_epoch: int | None = None
    lanes: int | None = None

    shuffle_within_step: bool = False
    runs_user_code = _RunsUserCode()
    ignored_values: Mapping[str, int] = types.MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        """A class's own `runs_user_code` does not hold for a subclass that overrides `fill` or `announce` again."""
        super().__init_subclass__(**options)
        nearest = next(vars(base) for base in cls.__mro__ if {"fill", "announce", "runs_user_code"} & vars(base).keys())
        if "runs_user_code" not in nearest:
            cls.runs_user_code = _RunsUserCode()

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

    @built_in  # noqa: B027
    def announce(self, row_numbers: Ints) -> None:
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

    def __repr__(self) -> str:
        return summary(self)

    # The rest is how the package sees a sampler, through `tree.py`. The names cannot clash with a subclass's own.

    def __traits__(self) -> Traits:
        return Traits()

    def __children__(self, n_rows: int, build: bool) -> list[Node]:
        """The samplers directly inside this one that are in use after `n_rows` rows.

        Without `build`, it leaves out any that would have to be made first.
        """
        return []

    def __route__(self, row_numbers: Ints, filling: bool) -> Iterable[Route] | None:
        """Divides rows among the children. Returns None if the sampler makes its rows itself.

        `filling` says that the rows are about to be built, so routes may have `members`.
        """
        return None

    def __rebuild__(self, children: Sequence["Sampler"]) -> Self:
        """Returns a copy with other children, which have the same fields and row numbers."""
        raise NotImplementedError

    def __footprints__(self) -> list[Footprint]:
        """What each token sampler inside this one asks of storage."""
        return [footprint for child in self.__children__(0, True) for footprint in child.sampler.__footprints__()]

    def __evidence__(self, n_rows: int) -> dict[str, Any]:
        """What a state records of the first `n_rows` rows besides the identity. `state/fingerprint.py` describes it."""
        return {}


def copy_with(sampler: Kind, /, *forgotten: str, **changes: Any) -> Kind:
    """Copies a sampler with some attributes changed. It keeps all cached properties but those that are `forgotten`."""
    duplicate = object.__new__(type(sampler))
    vars(duplicate).update({name: value for name, value in vars(sampler).items() if name not in forgotten}, **changes)
    return duplicate


def fill_scattered(sampler: Sampler, row_numbers: Ints, where: Ints, out: Arrays) -> None:
    """Writes these rows of `sampler` to the rows `where` of `out`."""
    rows = allocate(sampler.fields, len(where))
    sampler.fill(row_numbers, rows)
    for name, array in rows.items():
        out[name][where] = array


def routed_lengths(sampler: Sampler, row_numbers: Ints) -> Ints:
    """`lengths` for a sampler whose rows come from several children."""
    lengths = np.empty(len(row_numbers), np.int64)
    for route in sampler.__route__(as_row_numbers(row_numbers), False) or ():
        found = route.sampler.lengths(route.numbers)
        lengths[route.where] = route.sampler.fields["inputs"].shape[0] if found is None else found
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


def check_sampler(name: str, sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler) and hasattr(sampler, "batch"):  # as all Grain datasets have
        raise BadTypeError(
            f"{name} must be a Sampler, such as fl.Packed(corpus, seq_len), but is a dataset of ready items. Iterate "
            "over it directly, or place its batches with fl.to_device(batches, sharding)."
        )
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
