"""Reorders the rows within a step, so that devices have about equal attention cost. docs/order.md defines it."""

import numpy as np

from fastloader.errors import BadValueError
from fastloader.loader.shapes import Shape
from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.costs import attention_costs, has_segments
from fastloader_kernels.balancing import deal_rows


class Balancer:
    """`groups` has a number for each share. Rows move only between shares that have the same."""

    def __init__(self, sampler: Sampler, groups: Ints) -> None:
        if sampler.lanes is not None:
            raise BadValueError(
                f"balance=True moves rows within a step, but this sampler has lanes={sampler.lanes}, like any Streams, "
                "so each row must keep its place. Leave out balance."
            )
        if not has_segments(sampler):
            raise BadValueError(
                f"balance=True needs rows with segments, but those of this {type(sampler).__name__} have no "
                "segment_ids, so all cost the same. Use fl.Packed or windows with segments=True, or leave out balance."
            )
        self._sampler, self._groups = sampler, groups

    def arrange(self, rows: Ints, shape: Shape, slots: Ints) -> Ints:
        """The rows at places `slots`, from the `[steps, size]` row numbers of unbalanced steps.

        It finds the costs only of the groups that hold those places. A zero row, numbered -1, costs nothing.
        """
        share = shape.size // shape.n_shares
        group_at, balanced = self._groups.repeat(share), np.empty_like(rows)
        for group in np.unique(group_at[slots]).tolist():
            places = np.flatnonzero(group_at == group)
            own = rows.take(places, 1)
            real, costs, dealt = own >= 0, np.zeros_like(own), np.empty_like(own)
            if real.any():
                costs[real] = attention_costs(self._sampler, own[real])
            deal_rows(costs, np.argsort(-costs, kind="stable"), len(places) // share, shape.microbatches or 1, dealt)
            balanced[:, places] = np.take_along_axis(own, dealt, 1)
        return balanced[:, slots]
