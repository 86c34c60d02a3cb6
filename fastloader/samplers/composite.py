"""`Composite`: the base of the samplers that take their rows from several others."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.rows.token_sampler import PieceReader

Evidence = dict[str, Any]


class Part(NamedTuple):
    """Rows `where` of those that were asked about are rows `numbers` of `filler`.

    Attributes:
        sources: each row's source in a `Mix`, and otherwise 0.
        members: each row's sampler, among those that a `PieceReader` serves.
    """

    filler: Sampler | PieceReader
    where: Ints
    numbers: Ints
    sources: Ints
    members: Ints


class Composite(Sampler):
    @abc.abstractmethod
    def divide(self, row_numbers: Ints) -> Iterator[Part]:
        """What fills each of these rows."""

    @abc.abstractmethod
    def inner_samplers(self, n_rows: int) -> dict[str, tuple[Sampler, int]]:
        """By name, those in use after `n_rows` rows, each with its own number of rows. It builds none."""

    @abc.abstractmethod
    def inner_evidence(self, n_rows: int) -> Evidence: ...
