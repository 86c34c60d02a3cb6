"""Samplers that change the rows of another: the base class, and `Map`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadTypeError, BadValueError, check_seed
from fastloader.fixed import REFUSED, any_seed, any_value, fixed
from fastloader.samplers.base import Arrays, Ints, Node, Route, Sampler, Span, check_fill, check_sampler, copy_with
from fastloader.samplers.fields import Field, allocate, check_fields
from fastloader.samplers.traits import Traits, built_in, transparent
from fastloader.samplers.tree import evidence_of
from fastloader_kernels.order import derive_keys


def same_kind_of_rows(wrapper: "Wrapper", sampler: Any) -> Any:
    """The rule for a wrapper's `sampler`. The new one must agree in all that the wrapper copied from the old one."""
    old, new = wrapper.sampler, check_sampler("sampler", sampler)
    copied = "fields", "rows_per_epoch", "lanes", "shuffle_within_step"
    return new if all(getattr(old, name) == getattr(new, name) for name in copied) else REFUSED


class Wrapper(Sampler):
    """Gives the rows of `sampler`, and forwards everything that the loader asks of a sampler.

    A subclass overrides `fill`, calls `super().fill` with the same row numbers, and then changes `out`. It may add to
    `fields`, and should add its own settings to `identity`.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = check_sampler("sampler", sampler)
        self.fields, self.rows_per_epoch, self.lanes = dict(sampler.fields), sampler.rows_per_epoch, sampler.lanes
        self.shuffle_within_step = sampler.shuffle_within_step
        self.ignored_values = dict(sampler.ignored_values)

    @transparent
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        """Fills the wrapped sampler's fields. Any that `out` lacks are built and dropped."""
        fields = self.sampler.fields
        dropped = allocate({name: field for name, field in fields.items() if name not in out}, len(row_numbers))
        self.sampler.fill(row_numbers, {name: out[name] if name in out else dropped[name] for name in fields})

    @transparent
    def identity(self, n_rows: int) -> dict[str, Any]:
        return self.sampler.identity(n_rows)

    @transparent
    def announce(self, row_numbers: Ints) -> None:
        self.sampler.announce(row_numbers)

    def lengths(self, row_numbers: Ints) -> Ints | None:
        return self.sampler.lengths(row_numbers)

    def spans(self, row_number: int) -> list[Span]:
        return self.sampler.spans(row_number)

    def find(self, document: int, *, epoch: int = 0, source: str | None = None) -> list[int]:
        return self.sampler.find(document, epoch=epoch, source=source)

    def __traits__(self) -> Traits:
        return Traits(wraps=True)

    def __children__(self, n_rows: int, build: bool) -> list[Node]:
        return [Node(None, self.sampler, n_rows)]

    def __route__(self, row_numbers: Ints, filling: bool) -> list[Route]:
        return [Route(self.sampler, np.arange(len(row_numbers)), row_numbers)]

    def __rebuild__(self, children: Sequence[Sampler]) -> Self:
        """A subclass may also keep its sampler under a name of its own."""
        return copy_with(self, **{name: children[0] for name, value in vars(self).items() if value is self.sampler})

    def __evidence__(self, n_rows: int) -> dict[str, Any]:
        data = self.__traits__().data
        return evidence_of(self.sampler, n_rows) | dict(data(n_rows) if data and n_rows else {})


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # compiled functions may have no signature
        pass
    return True


@fixed(sampler=same_kind_of_rows, seed=any_seed, function=any_value, name=any_value, fields=any_value)
class Map(Wrapper):
    """The rows of `sampler`, passed through `function(rows, keys)`.

    `rows` is a dict of arrays, which the function may change in place, and `keys` has one uint64 for each row: a hash
    of `seed` and the row number. The function returns a dict of arrays. It must be thread-safe, treat each row alone,
    and draw any randomness from the keys.

    Args:
        name: goes into saved states, in place of the function. Change it whenever the function changes.
        fields: all the fields that the function returns. The default is those of `sampler`.
    """

    def __init__(
        self,
        sampler: Sampler,
        function: Callable[[Arrays, NDArray[np.uint64]], Mapping[str, Any]],
        *,
        name: str,
        fields: Mapping[str, Field] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(sampler)
        if not _takes_two_arguments(function):
            raise BadTypeError(f"function must be a function of (rows, keys), but is {function!r}.")
        if not isinstance(name, str) or not name:
            raise BadTypeError(f"name must be a string that says what the function does, but is {name!r}.")
        self.function, self.name, self.seed = function, name, check_seed(seed)
        if fields is not None:
            self.fields = dict(check_fields("fields", fields))

    @built_in
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        rows, keys = allocate(self.sampler.fields, len(numbers)), np.empty(len(numbers), np.uint64)
        self.sampler.fill(numbers, rows)
        derive_keys(np.uint64(self.seed), numbers, keys)
        result = self.function(rows, keys)
        if not isinstance(result, Mapping):
            raise BadTypeError(f"The function of Map {self.name!r} must return a dict of arrays, not {result!r:.80}.")
        if result.keys() != out.keys():
            raise BadValueError(
                f"The function of Map {self.name!r} returned {list(result)}, but the fields are {list(out)}. Pass "
                "fields= with every field that it returns, as in {**sampler.fields, 'new': fl.Field(shape, dtype)}."
            )
        for name, array in out.items():
            self._store(name, np.asarray(result[name]), array)

    def _store(self, name: str, value: NDArray[Any], out: NDArray[Any]) -> None:
        """Floats may be rounded to a narrower float. Any other conversion must keep every value."""
        if value.shape == out.shape and value.dtype.kind not in "OSU":
            with np.errstate(invalid="ignore"):
                np.copyto(out, value, "unsafe")
            if value.dtype == out.dtype or out.dtype.kind not in "biu" or np.array_equal(out, value):
                return
        raise BadValueError(
            f"The function of Map {self.name!r} returned {name!r} as {value.dtype}{list(value.shape)}, which does not "
            f"fit the field's {out.dtype}{list(out.shape)}. Convert it, or declare it in fields=."
        )

    def lengths(self, row_numbers: Ints) -> Ints | None:
        """A row with padding has its length in the wrapped sampler. Raises if the function moves that padding."""
        if (lengths := super().lengths(row_numbers)) is None or "inputs" not in self.sampler.fields:
            return None
        padded = lengths < self.sampler.fields["inputs"].shape[0]
        if padded.any():
            before, after = (sampler.rows(row_numbers[padded])["inputs"] for sampler in (self.sampler, self))
            padding = np.arange(before.shape[1]) >= lengths[padded, None]
            if before.shape != after.shape or (before != after)[padding].any():
                raise BadValueError(
                    f"The function of Map {self.name!r} moves or changes the padding of rows, so MarkPattern cannot "
                    "tell where it is. Put MarkPattern inside the Map, or return segment_ids that are 0 on padding."
                )
        return np.where(padded, lengths, self.fields["inputs"].shape[0])

    def identity(self, n_rows: int) -> dict[str, Any]:
        return {"sampler": "Map", "name": self.name, "seed": self.seed, "rows": super().identity(n_rows)}

    def __traits__(self) -> Traits:
        return Traits(runs_user_code=True, wraps=True, name=self.name)
