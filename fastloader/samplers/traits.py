"""What a sampler declares about itself, so that no feature has to test its class.

Every default is safe: a sampler that declares nothing gets right rows, or a refusal.

What `fill` writes is declared on the method itself, with `@built_in` or `@transparent`. Overriding or replacing `fill`
therefore resets it, and features that would bypass `fill`, such as `compact`, no longer look at the other traits.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from fastloader.arrays import Ints

Method = TypeVar("Method", bound=Callable[..., Any])

_BUILT_IN: set[Any] = set()
_TRANSPARENT: set[Any] = set()


class Examples(NamedTuple):
    """What `Loader(lengths=)` needs of a sampler with one example a row. Examples are ranked in corpus order."""

    seed: int | None  # index `i` of epoch `e` has rank `permute(i, rows_per_epoch, derive(seed, e))`; with None, `i`
    slots: Callable[[Ints], Ints]  # how many the examples of these ranks fill, whatever is excluded
    shortened: Callable[[int, dict[str, Any]], Any]  # a copy with this `seq_len` and these fields, and the same rows


class Traits(NamedTuple):
    """What `Sampler.__traits__` returns."""

    # Of any sampler:
    runs_user_code: bool = False  # even with a built-in `fill`, as over a user's subclass of `Corpus`
    name: str | None = None  # what the user called it, for messages
    settings_to_come: Mapping[str, str] = types.MappingProxyType({})  # that only later rows use; hosts must agree
    data: Callable[[int], Mapping[str, Any]] | None = None  # a wrapper's own evidence, for states and for hosts

    # Of a sampler with children:
    wraps: bool = False  # it has one child, and makes row `n` from that child's row `n`
    keeps_slots: bool = False  # its built-in `fill` leaves every token in its slot
    varies_by_epoch: bool = False  # it has one child at a time, which is another in each epoch
    trainer: str | None = None  # it only puts its child's fields under this trainer's keys

    # Of a token sampler:
    contiguous: bool = False  # each piece of a row starts where the one before ends
    full_rows: bool = False  # no row has padding
    learns_every_pair: bool = False  # only padding, the corpus's loss mask and `Exclude` keep a pair from being learned
    disjoint: bool = False  # no pair appears twice in an epoch
    complete: bool = False  # every pair appears in each epoch, except in pieces that are wholly masked
    sides: int = 1  # 2 if a row is a preference pair: two pieces, one in each half of `[2, seq_len]`
    one_document: bool = False  # a row, or each side, is one piece, with its document in `flags >> FLAG_BITS`
    examples: Examples | None = None  # given with `one_document`, if rows may be made shorter
    pads_left: bool = False  # a row's only piece ends with the row
    align: int = 1  # each piece starts at a multiple of this many slots
    irregular_pairs: Callable[[], Ints] | None = None  # lists the pairs that are not one prompt and two whole answers

    @property
    def has_gaps(self) -> bool:
        """Whether a row may have padding before a segment."""
        return self.pads_left or self.align > 1

    @property
    def counts_slots(self) -> bool:
        """Whether rows have the field `length`."""
        return self.one_document and self.sides == 1


class Footprint(NamedTuple):
    """What one token sampler asks of storage.

    Attributes:
        remote_bytes: the size of the data that it may read from object stores.
        group_fraction: under `BlockShuffle`, the fraction of the corpus that is in use at once. Otherwise 0.
        rows_valid: for how many rows the sampler is used, if `PerEpoch` replaces it. Otherwise None.
        width_bytes: under `BlockShuffle`, the remote bytes that are in use at once for each of its `block_tokens`.
        is_column: it is of one of the sampler's columns, not of its tokens.
    """

    remote_bytes: int
    group_fraction: float
    rows_valid: int | None = None
    width_bytes: float = 0
    is_column: bool = False


def built_in(method: Method) -> Method:
    """Declares that a sampler's method runs a user's code only through its children, or as its traits say."""
    _BUILT_IN.add(method)
    return method


def transparent(method: Method) -> Method:
    """Declares a built-in method that gives exactly what the sampler's pieces or children give."""
    _TRANSPARENT.add(method)
    return built_in(method)


def _function(sampler: Any, name: str) -> Any:
    method = getattr(sampler, name)
    return method.__func__ if isinstance(method, types.MethodType) and method.__self__ is sampler else None


def is_built_in(sampler: Any, name: str = "fill") -> bool:
    return _function(sampler, name) in _BUILT_IN


def is_transparent(sampler: Any, name: str = "fill") -> bool:
    return _function(sampler, name) in _TRANSPARENT
