"""How often stored tokens have been given, summed over their copies in all sources. It reads no tokens.

It counts pairs, since two ranges that have one token in common teach nothing twice.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fastloader.corpus.copies import Copies
from fastloader.corpus.extents import Extents
from fastloader.samplers.base import Sampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.tree import route_of, sources_of
from fastloader_kernels.copies import find_peaks

_CHUNK = 1 << 15  # rows located at once


def _given(sampler: PieceSampler) -> Extents:
    """The sampler's corpus, less what no epoch holds, such as dropped documents."""
    extents, traits, n_rows = sampler.contents.extents, sampler.__traits__(), sampler.rows_per_epoch
    if traits.complete or not traits.disjoint or (traits.contiguous and not traits.full_rows):
        return extents
    if traits.contiguous:  # windows, which leave out the corpus's end
        starts, stops = np.array([[0], [n_rows * sampler.seq_len]])
    else:
        starts, stops = sampler.pairs_in(np.arange(at, min(at + _CHUNK, n_rows)) for at in range(0, n_rows, _CHUNK))
    return extents.take(lambda: [(starts, stops - starts + 1)]) if len(starts) else extents


def most_repeats(sources: Sequence[Sampler], epochs: Sequence[float]) -> list[float]:
    """For each source, the greatest sum of `epochs` over the copies of any pair that it gives.

    In a `PerEpoch`, the first epoch stands for all.
    """
    found = list(epochs)
    plain = {i: own for i, source in enumerate(sources) if isinstance(own := route_of(source, 0).sampler, PieceSampler)}
    shared = Copies([own.contents.extents for own in plain.values()]).shared if plain else []
    if not (chosen := np.array(list(plain), int)[shared].tolist()):
        return found
    copies = Copies(corpora := [_given(plain[i]) for i in chosen])
    events, at, bits = np.empty(2 * sum(map(len, corpora)), np.int64), 0, len(chosen).bit_length()
    for number in range(len(chosen)):
        first = at
        for starts, stops in copies.chunks(number):
            pairs = stops - starts > 1
            keys = np.stack([2 * starts[pairs] + 1, 2 * stops[pairs] - 2], axis=1).ravel()
            events[at : at + len(keys)] = keys << bits | number
            at += len(keys)
        if np.any((own_events := events[first:at])[1:] < own_events[:-1]):  # not a view in stored order
            own_events.sort()
    events[:at].sort(kind="stable")  # merges the sorted runs, several times faster than sorting afresh
    weights = np.array([epochs[i] for i in chosen], float)
    find_peaks(events[:at], bits, weights, np.zeros((3, len(chosen)), np.int64), peaks := weights.copy())
    for i, peak in zip(chosen, peaks.tolist(), strict=True):
        found[i] = peak
    return found


def repeats_of(sampler: Sampler, epochs: Mapping[str | None, float | None]) -> dict[str | None, float]:
    """`most_repeats` by the name of each source, given its epochs. A source that has no epochs gets NaN."""
    sources = sources_of(sampler, 0)
    given = [math.nan if (own := epochs[node.source]) is None else own for node in sources]
    found = most_repeats([node.sampler for node in sources], given)
    return {node.source: own for node, own in zip(sources, found, strict=True)}
