"""Reorders the rows within a step, so that devices have about equal attention cost. docs/reference/order.md defines it.

Under attention that skips masked blocks, a row costs the sum of its squared segment lengths.
"""

import numpy as np

from fastloader.errors import BadValueError
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.traits import is_transparent
from fastloader.samplers.tree import routes, wrapped_by
from fastloader_kernels.balancing import deal_rows

_SEGMENTS = "segment_ids"
_SLOTS_AT_ONCE = 1 << 20


def _has_segments(sampler: Sampler) -> bool:
    """Whether rows have segments, even if a wrapper then renames or drops the field."""
    if _SEGMENTS in sampler.fields:
        return True
    children = sampler.__children__(0, True)
    return bool(children) and all(_has_segments(child.sampler) for child in children)


def _keeps_segments(sampler: Sampler) -> bool:
    """Whether a sampler's segments are those of its pieces or children. A wrapper is trusted not to move them."""
    inner = wrapped_by(sampler)
    return (
        is_transparent(sampler) or _SEGMENTS not in sampler.fields or (inner is not None and _SEGMENTS in inner.fields)
    )


def _costs(sampler: Sampler, row_numbers: Ints) -> Ints:
    """No token is read, unless a user's code is what makes the segments."""
    costs = np.empty_like(row_numbers)
    for route in routes(sampler, row_numbers, enter=_keeps_segments, filling=True):
        if isinstance(route.sampler, PieceSampler) and is_transparent(route.sampler):
            costs[route.where] = route.sampler.piece_reader.costs(route.numbers, route.members)
        else:
            costs[route.where] = _counted(route.sampler, route.numbers)
    return costs


def _counted(sampler: Sampler, row_numbers: Ints) -> Ints:
    """Finds the costs by building the rows. A segment is a run of one id other than 0."""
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


class Balancer:
    """`groups[i]` labels share `i` of the batch. Rows move only between shares with the same label."""

    def __init__(self, sampler: Sampler, groups: Ints) -> None:
        if sampler.lanes is not None:
            raise BadValueError(
                f"balance=True moves rows within a step, but this sampler has lanes={sampler.lanes}, like any Streams, "
                "so each row must keep its place. Leave out balance."
            )
        if not _has_segments(sampler):
            raise BadValueError(
                f"balance=True needs rows with segments, but those of this {type(sampler).__name__} have no "
                "segment_ids, so all cost the same. Use fl.Packed or windows with segments=True, or leave out balance."
            )
        self._sampler, self._groups = sampler, groups

    def arrange(self, rows: Ints, shape: Shape, slots: Ints) -> Ints:
        """Balances the `[steps, size]` row numbers of some steps, and returns those at places `slots`.

        It finds the costs only of the groups that hold those places. A zero row, numbered -1, costs nothing.
        """
        share = shape.size // shape.n_shares
        group_at, balanced = self._groups.repeat(share), np.empty_like(rows)
        for group in np.unique(group_at[slots]).tolist():
            places = np.flatnonzero(group_at == group)
            own = rows.take(places, 1)
            real, costs, dealt = own >= 0, np.zeros_like(own), np.empty_like(own)
            if real.any():
                costs[real] = _costs(self._sampler, own[real])
            deal_rows(costs, np.argsort(-costs, kind="stable"), len(places) // share, shape.microbatches or 1, dealt)
            balanced[:, places] = np.take_along_axis(own, dealt, 1)
        return balanced[:, slots]
