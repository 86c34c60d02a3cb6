"""What a row costs under attention that skips masked blocks: the sum of its squared segment lengths."""

import numpy as np

from fastloader.samplers.base import Ints, Sampler, has_built_in_fill
from fastloader.samplers.composite import Composite
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.rows.token_sampler import PieceReader, PieceSampler
from fastloader.samplers.wrappers import Wrapper

_SEGMENTS = "segment_ids"
_SLOTS_AT_ONCE = 1 << 20


def has_segments(sampler: Sampler) -> bool:
    """Whether rows have segments, even if a wrapper then renames or drops the field."""
    if _SEGMENTS in sampler.fields:
        return True
    if isinstance(sampler, Mix):
        return all(has_segments(source) for _, source, _ in sampler.shares(0))
    if isinstance(sampler, PerEpoch):
        return has_segments(sampler.sampler_of(0))
    return isinstance(sampler, Wrapper) and has_segments(sampler.sampler)


def attention_costs(sampler: Sampler, row_numbers: Ints) -> Ints:
    """For a sampler that `has_segments`. No token is read, unless a user's code is what makes the segments."""
    if isinstance(sampler, Wrapper) and (_SEGMENTS in sampler.sampler.fields or _SEGMENTS not in sampler.fields):
        return attention_costs(sampler.sampler, row_numbers)
    if isinstance(sampler, PieceSampler) and has_built_in_fill(sampler):
        return sampler.piece_reader.costs(np.zeros_like(row_numbers), row_numbers)
    if not isinstance(sampler, Composite) or (_SEGMENTS in sampler.fields and not has_built_in_fill(sampler)):
        return _counted(sampler, row_numbers)
    costs = np.empty_like(row_numbers)
    for part in sampler.divide(row_numbers):
        if isinstance(part.filler, PieceReader):
            costs[part.where] = part.filler.costs(part.members, part.numbers)
        else:
            costs[part.where] = attention_costs(part.filler, part.numbers)
    return costs


def _counted(sampler: Sampler, row_numbers: Ints) -> Ints:
    """From the rows themselves. A segment is a run of one id other than 0."""
    costs, n_slots = np.zeros_like(row_numbers), int(np.prod(sampler.fields[_SEGMENTS].shape))
    at_once = max(1, _SLOTS_AT_ONCE // max(1, n_slots))
    for at in range(0, len(row_numbers) if n_slots else 0, at_once):
        ids = np.atleast_2d(sampler.rows(row_numbers[at : at + at_once])[_SEGMENTS].T).T
        opens = np.ones(ids.shape, bool)
        opens[..., 1:] = ids[..., 1:] != ids[..., :-1]
        starts = np.flatnonzero(opens)
        lengths = np.diff(starts, append=ids.size) * (ids.reshape(-1)[starts] != 0)
        np.add.at(costs, at + starts // n_slots, lengths**2)
    return costs
