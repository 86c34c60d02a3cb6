"""Which of a step's rows goes to each place in its batch. docs/order.md defines it."""

import numpy as np

from fastloader.corpus.arrays import Mask
from fastloader.loader.schedule import Schedule
from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.routes import Footprint
from fastloader_kernels.order import STEP_SEED, derive_keys, permute_steps


def _has_blocks(footprint: Footprint) -> bool:
    return footprint.group_share > 0


class StepOrder:
    def __init__(self, sampler: Sampler, schedule: Schedule, footprints: list[Footprint]) -> None:
        self._sampler, self._schedule = sampler, schedule
        self._by_block = any(map(_has_blocks, footprints))

    def row_numbers(self, step: int, n_steps: int, slots: Ints) -> Ints:
        """The rows at these places of consecutive steps of one size, as `[n_steps, len(slots)]`.

        The zero rows that fill the last step of a finite pass are -1, and come last.
        """
        size, first = self._schedule.batch_size_at(step)[0], self._schedule.position(step)
        firsts = np.arange(first, first + n_steps * size, size)[:, None]
        is_full = first + n_steps * size <= self._schedule.n_positions
        if is_full and not self._by_block:
            return self._schedule.rows(firsts + self._permuted(step, n_steps, size, slots))
        everywhere = np.arange(size)
        positions = firsts + everywhere
        exists, rows = positions < self._schedule.n_positions, self._schedule.rows(positions)
        order, by_block = self._block_order(rows, exists)
        if not by_block.all():
            plain = np.broadcast_to(self._permuted(step, n_steps, size, everywhere), rows.shape)
            last = np.argsort(~np.take_along_axis(exists, plain, 1), kind="stable")
            order = np.where(by_block[:, None], order, np.take_along_axis(plain, last, 1))
        return np.take_along_axis(np.where(exists, rows, -1), order[:, slots], 1)

    def _permuted(self, step: int, n_steps: int, size: int, slots: Ints) -> Ints:
        if not self._sampler.shuffle_within_step:
            return slots
        permute_steps(step, size, slots, permuted := np.empty((n_steps, len(slots)), np.int64))
        return permuted

    def _block_order(self, rows: Ints, exists: Mask) -> tuple[Ints, Mask]:
        """For each step, the order in which a contiguous share of the batch keeps to its own blocks, and whether any
        row is from a block."""
        flat, n_real = rows.reshape(-1), np.count_nonzero(exists)
        keys, in_block = np.full(len(flat), 2**64 - 1, np.uint64), np.zeros(len(flat), bool)
        derive_keys(np.uint64(STEP_SEED), flat[:n_real], keys)
        for route in self._sampler.route_rows(flat[:n_real], _has_blocks) if self._by_block else ():
            if (blocks := route.sampler.blocks) is not None:
                keys[route.where], in_block[route.where] = blocks.sort_keys(route.numbers), True
        return np.argsort(keys.reshape(rows.shape), kind="stable"), np.asarray(in_block.reshape(rows.shape).any(1))
