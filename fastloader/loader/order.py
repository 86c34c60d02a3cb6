"""Decides which of a step's rows goes to each place in its batch. docs/reference/order.md defines it."""

import numpy as np

from fastloader.arrays import Mask
from fastloader.loader.balancing import Balancer
from fastloader.loader.schedule import Schedule
from fastloader.loader.shapes import Shapes
from fastloader.samplers.base import Ints, Sampler
from fastloader.samplers.rows.piece_sampler import token_routes
from fastloader.samplers.traits import Footprint
from fastloader_kernels.order import STEP_SEED, derive_keys, permute_steps


def _has_blocks(footprint: Footprint) -> bool:
    return footprint.group_fraction > 0


class StepOrder:
    """Maps steps to row numbers. `holders[i]` identifies the processes that hold share `i` of the batch."""

    def __init__(self, sampler: Sampler, schedule: Schedule, shapes: Shapes, holders: Ints, balance: bool) -> None:
        self.sampler, self.schedule, self.shapes, self.footprints = sampler, schedule, shapes, sampler.__footprints__()
        self._by_block = any(map(_has_blocks, self.footprints))
        # Under BlockShuffle a process fetches only its own blocks, so rows must not leave it.
        self._balancer = Balancer(sampler, holders if self._by_block else 0 * holders) if balance else None

    def row_numbers(self, step: int, n_steps: int, slots: Ints) -> Ints:
        """The rows at these places of consecutive steps of one shape, as `[n_steps, len(slots)]`.

        The zero rows that fill the last step of a finite pass, or of a length, are -1.
        """
        if self._balancer is None:
            return self._unbalanced(step, n_steps, slots)
        shape = self.shapes.at(step)[0]
        return self._balancer.arrange(self._unbalanced(step, n_steps, np.arange(shape.size)), shape, slots)

    def rows_of_process(self, step: int, n_steps: int, slots: Ints) -> Ints:
        """Like `row_numbers` for all of a process's places, but in any order within a step, so it reads no block."""
        return (self._unbalanced if self._by_block else self.row_numbers)(step, n_steps, slots)

    def _unbalanced(self, step: int, n_steps: int, slots: Ints) -> Ints:
        """`row_numbers` before balancing. The zero rows of a last step come last."""
        size, first = self.schedule.batch_size_at(step), self.schedule.position(step)
        firsts = np.arange(first, first + n_steps * size, size)[:, None]
        stop = self.schedule.n_taken(step + n_steps)
        if first + n_steps * size == stop and not self._by_block:
            return self.schedule.rows(firsts + self._permuted(step, n_steps, size, slots))
        everywhere = np.arange(size)
        positions = firsts + everywhere
        exists, rows = positions < stop, self.schedule.rows(np.minimum(positions, stop - 1))
        order, by_block = self._block_order(rows, exists)
        if not by_block.all():
            plain = np.broadcast_to(self._permuted(step, n_steps, size, everywhere), rows.shape)
            last = np.argsort(~np.take_along_axis(exists, plain, 1), kind="stable")
            order = np.where(by_block[:, None], order, np.take_along_axis(plain, last, 1))
        return np.take_along_axis(np.where(exists, rows, -1), order[:, slots], 1)

    def _permuted(self, step: int, n_steps: int, size: int, slots: Ints) -> Ints:
        if not self.sampler.shuffle_within_step:
            return slots
        permute_steps(step, size, slots, permuted := np.empty((n_steps, len(slots)), np.int64))
        return permuted

    def _block_order(self, rows: Ints, exists: Mask) -> tuple[Ints, Mask]:
        """Returns each step's rows sorted so that a block stays in one share, and whether the step uses any block."""
        flat, n_real = rows.reshape(-1), np.count_nonzero(exists)
        keys, in_block = np.full(len(flat), 2**64 - 1, np.uint64), np.zeros(len(flat), bool)
        derive_keys(np.uint64(STEP_SEED), flat[:n_real], keys)
        for sampler, route in token_routes(self.sampler, flat[:n_real], _has_blocks) if self._by_block else ():
            if (blocks := sampler.blocks) is not None:
                keys[route.where], in_block[route.where] = blocks.sort_keys(route.numbers), True
        return np.argsort(keys.reshape(rows.shape), kind="stable"), np.asarray(in_block.reshape(rows.shape).any(1))
