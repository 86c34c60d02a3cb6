"""`cap_weights`: weights for a `Mix` under which no source is repeated more often than its cap."""

import bisect
import logging
import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError
from fastloader.samplers.base import Node, Sampler
from fastloader.samplers.mix.dealing import whole_weights
from fastloader.samplers.mix.repeats import most_repeats
from fastloader.samplers.mix.sampler import check_sources
from fastloader.samplers.totals import rows_per_token
from fastloader.samplers.tree import sources_of, within


def _positive(name: str, value: Any, allowed: str = "a finite number above 0") -> Fraction:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadTypeError(f"{name} must be a number, but is {value!r}.")
    if not 0 < float(value) < math.inf:
        raise BadValueError(f"{name} must be {allowed}, but is {value!r}.")
    return Fraction(str(value))


def _caps(max_epochs: Any, names: Mapping[str, int], weighted: Mapping[str, int]) -> dict[str, Fraction]:
    """The caps of the `weighted` sources that have one."""
    given = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(names, max_epochs)
    if unknown := [name for name in given if name not in names]:
        raise BadValueError(f"max_epochs names {unknown[0]!r}, but the sources are {', '.join(names)}.")
    if missing := [name for name in weighted if name not in given]:
        raise BadValueError(f"max_epochs has no entry for source {missing[0]!r}. Give it a number, or None for no cap.")
    return {
        name: _positive(
            "max_epochs" + f"[{name!r}]" * (given is max_epochs), given[name], "above 0, or None for no cap"
        )
        for name in weighted
        if given[name] is not None and given[name] != math.inf
    }


def _rows_within(name: str, source: Sampler, cap: Fraction) -> list[tuple[str, Sampler, Fraction]]:
    """The rows that each source inside this one has given, when the first of them reaches the cap."""

    def epochs(node: Node) -> Fraction:
        return Fraction(node.n_rows, node.sampler.rows_per_epoch or 1)

    if source.rows_per_epoch:
        return [(name, source, cap * source.rows_per_epoch)]
    n_rows = bisect.bisect_right(range(MAX_COUNT), cap, key=lambda n: max(map(epochs, sources_of(source, n)))) - 1
    nodes = [node for node in sources_of(source, n_rows) if node.n_rows or not node.sampler.rows_per_epoch]
    return [(str(within(name, node.source)), node.sampler, Fraction(node.n_rows)) for node in nodes]


def _warn_of_overlaps(sources: Mapping[str, Sampler]) -> None:
    inner = [(within(name, node.source), node.sampler) for name, own in sources.items() for node in sources_of(own, 0)]
    copies = most_repeats([sampler for _, sampler in inner], [1.0] * len(inner))
    if names := [name for (name, _), n in zip(inner, copies, strict=True) if n > 1]:
        logging.getLogger("fastloader").warning(
            "Some documents have up to %d copies in the sources %s. max_epochs bounds each source's own epochs, so "
            "those documents can be given more often than that. loader.repeats(step) says how often.",
            max(copies),
            ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20),
        )


def cap_weights(
    sources: Mapping[str, Sampler],
    weights: Mapping[str, float],
    n_tokens: float,
    *,
    max_epochs: float | Mapping[str, float | None],
) -> dict[str, float]:
    """Returns shares that sum to 1, for `Mix(by="tokens")`, under which no source passes its cap in a run.

    A source that would pass its cap is held to it, and the rest goes to the others in proportion to their weights,
    until none passes. A source that is itself a `Mix` is held to where the first of its own sources reaches the cap.

    Args:
        weights: the wanted share of learned tokens for each source. One that is left out gets 0.
        n_tokens: the tokens that the run learns.
        max_epochs: the cap of every source, or `{source: cap}`. None means no cap.
    """
    names = {name: i for i, name in enumerate(check_sources(sources))}
    if isinstance(weights, Mapping) and any(isinstance(own, Mapping) for own in weights.values()):
        raise BadTypeError(
            "weights has phases. Call cap_weights for each phase, with its tokens and its part of the cap."
        )
    wanted, total = whole_weights(weights, names, 0), _positive("n_tokens", n_tokens)
    rows = {name: _rows_within(name, sources[name], cap) for name, cap in _caps(max_epochs, names, wanted).items()}
    ratios = rows_per_token({inner: sampler for own in rows.values() for inner, sampler, _ in own}, "cap_weights")
    room = {name: sum((n / ratios[inner] for inner, _, n in own), Fraction()) for name, own in rows.items()}
    if len(room) == len(wanted) and (longest := math.floor(sum(room.values()))) < total:
        raise BadValueError(
            f"n_tokens is {math.ceil(total):,}, but within max_epochs the sources that have a weight give at most "
            f"{longest:,} learned tokens. Lower n_tokens to that, raise max_epochs, or add a source."
        )
    _warn_of_overlaps({name: sources[name] for name in wanted})

    held, tokens_left, weight_left = {}, total, sum(wanted.values())
    for name in sorted(room, key=lambda name: room[name] / wanted[name]):
        if room[name] * weight_left < tokens_left * wanted[name]:
            held[name], tokens_left, weight_left = room[name], tokens_left - room[name], weight_left - wanted[name]
    return {name: float(held.get(name, tokens_left * wanted.get(name, 0) / weight_left) / total) for name in names}
