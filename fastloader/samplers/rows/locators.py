"""Locators: from row numbers to pieces. They know nothing of files or addresses."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastloader.arrays import Ints
from fastloader.errors import BadValueError
from fastloader_kernels.packing import locate_packed, sum_squared_lengths
from fastloader_kernels.pieces import PIECE, Pieces, locate, make_recipe
from fastloader_kernels.windows import cut_at_documents


class Locator(abc.ABC):
    """Thread-safe. One that was made by `join` serves several samplers."""

    @property
    def kind(self) -> Hashable:
        """Locators of equal kinds can be joined."""
        return type(self)

    @abc.abstractmethod
    def locate(self, sources: Ints, numbers: Ints) -> Pieces:
        """The pieces of each row `i`, which is number `numbers[i]` of sampler `sources[i]`.

        Every row has at least one piece. The pieces of a row are adjacent and in order.
        """

    def costs(self, sources: Ints, numbers: Ints, lead: int) -> Ints:
        """For each row, the sum over its pieces of `(lead + length) ** 2`."""
        pieces, costs = self.locate(sources, numbers), np.zeros_like(numbers)
        np.add.at(costs, pieces["row"], (lead + pieces["length"]) ** 2)
        return costs

    @classmethod
    def join(cls, locators: Sequence[Self], bases: Ints) -> "Locator":
        """One locator for all, which adds `bases[i]` to the starts of the pieces of `locators[i]`."""
        return _OneByOne(locators, bases)


class _OneByOne(Locator):
    def __init__(self, locators: Sequence[Locator], bases: Ints) -> None:
        self._locators, self._bases = locators, bases

    def locate(self, sources: Ints, numbers: Ints) -> Pieces:
        found = [np.empty(0, PIECE)]
        for source in np.unique(sources).tolist():
            where = np.flatnonzero(sources == source)
            found.append(pieces := self._locators[source].locate(0 * where, numbers[where]))
            pieces["row"] = where[pieces["row"]]
            pieces["start"] += self._bases[source]
        return np.concatenate(found)


class Limits(NamedTuple):
    """What the pieces of a row must keep to. `lead` is as for `lay_out`."""

    n_tokens: int
    seq_len: int
    lead: int
    max_segments: int | None
    full: bool
    contiguous: bool


class FunctionLocator(Locator):
    """Locates rows with a Python function, and checks its result, which the kernels trust.

    `function(row_numbers)` returns three integer arrays with an entry for each piece: the index of its row in
    `row_numbers`, the position of its first token, and its number of pairs. They are broadcast together and flattened.
    """

    def __init__(self, function: Callable[[Ints], Any], pad_id: int, limits: Limits) -> None:
        self._function, self._pad_id, self._limits = function, pad_id, limits

    def locate(self, sources: Ints, numbers: Ints) -> Pieces:
        found = np.broadcast_arrays(*self._function(numbers))
        pieces = np.zeros(found[0].size, PIECE)
        pieces["pad_id"] = self._pad_id
        for name, values in zip(("row", "start", "length"), found, strict=True):
            np.copyto(pieces[name], values.reshape(-1), "same_kind")
        rows, starts, lengths, limits = pieces["row"], pieces["start"], pieces["length"], self._limits
        name = self._function.__qualname__
        if np.any(np.diff(rows) < 0) or not np.array_equal(np.unique(rows), np.arange(len(numbers))):
            raise BadValueError(
                f"{name} must give every row a piece, and list the pieces sorted by row. For a row of padding, give "
                "one piece of length 0."
            )
        slots, counts = np.bincount(rows, lengths + limits.lead)[rows], np.bincount(rows)[rows]
        apart = np.append(False, (rows[1:] == rows[:-1]) & (starts[1:] != (starts + lengths)[:-1]))[: len(rows)]
        outside = (starts < 0) | (lengths < 0) | (starts >= limits.n_tokens - lengths)
        for faulty, rule in (
            (outside, f"lie within the corpus's {limits.n_tokens} tokens; `length` pairs read one token more"),
            (slots > limits.seq_len, f"fit its {limits.seq_len} slots"),
            (counts > (limits.max_segments or np.inf), f"be no more than max_segments={limits.max_segments}"),
            (
                limits.full & (slots < limits.seq_len),
                "fill it, unless it has a loss_mask and full_rows is not declared",
            ),
            (limits.contiguous & apart, "follow each other in the corpus, since contiguous is declared"),
        ):
            if faulty.any():
                raise BadValueError(f"The pieces that {name} gives row {numbers[rows[faulty.argmax()]]} must {rule}.")
        return pieces


class KernelLocator(Locator):
    """Runs one kernel over a *recipe* for each sampler, so a single call locates the rows of a whole mixture."""

    def __init__(self, kernel: Any, settings: Sequence[dict[str, Any]]) -> None:
        # Recipes hold the addresses of the settings' arrays, so the settings are kept too.
        self._kernel, self._settings = kernel, settings
        self._recipes = np.concatenate([make_recipe(own) for own in settings])
        self._pieces_per_row, self._cuts = 1.0, any(own.get("boundary_flags", -1) >= 0 for own in settings)

    @property
    def kind(self) -> Hashable:
        return id(self._kernel)

    def locate(self, sources: Ints, numbers: Ints) -> Pieces:
        capacity = int(len(numbers) * self._pieces_per_row)
        pieces = locate(self._kernel, self._recipes, sources, numbers, len(numbers) if self._cuts else capacity)
        if self._cuts:
            pieces = locate(cut_at_documents, self._recipes, sources, pieces, capacity)
        if len(pieces) > len(numbers) * self._pieces_per_row:  # only a hint, so a race between threads is harmless
            self._pieces_per_row = 1.5 * len(pieces) / len(numbers)
        return pieces

    def costs(self, sources: Ints, numbers: Ints, lead: int) -> Ints:
        if self._kernel is not locate_packed:
            return super().costs(sources, numbers, lead)
        sum_squared_lengths(self._recipes, sources, numbers, lead, costs := np.zeros_like(numbers))
        return costs

    @classmethod
    def join(cls, locators: Sequence[Self], bases: Ints) -> Locator:
        settings = [{**locator._settings[0], "base": base} for locator, base in zip(locators, bases, strict=True)]
        return cls(locators[0]._kernel, settings)
