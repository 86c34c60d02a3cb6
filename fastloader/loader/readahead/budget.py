"""Divides `read_ahead_bytes` among a loader's sources, and warns if their order does not suit an object store."""

import itertools
import logging

from fastloader.samplers.traits import Footprint

# A bucket allows about 5,000 requests a second, and one process can make about half as many.
_HIGH_REQUEST_RATE = 2000


class Budget:
    """`hosts` is the global batch size over this process's share of it.

    Attributes:
        n_bytes: the most that may be held. Unless the sources need it, a quarter of the budget is left for the HTTP
            client's buffers and for fragmentation of the heap.
        is_remote: whether any source lies in an object store.
        resident_bytes: sources up to this size are fetched once and kept.
        columns_by_block: whether columns are fetched in the blocks of `BlockShuffle`. If those do not fit, they are
            fetched piece by piece.
        has_columns: whether any column lies in an object store.
        rows_ahead: how far ahead rows may be listed, or None for any distance.
    """

    def __init__(self, n_bytes: int, footprints: list[Footprint], hosts: float) -> None:
        remote = sorted((own for own in footprints if own.remote_bytes), key=lambda own: own.remote_bytes)
        self.is_remote, self._hosts, self._warned = bool(remote), hosts, False
        # PerEpoch holds few epochs at once, so looking further ahead would make it build some twice.
        self.rows_ahead = min((own.rows_valid // 2 for own in remote if own.rows_valid), default=None)

        # If not all corpora fit, small ones are kept whole in up to half of the budget that the blocks in use leave.
        # Corpora of one size are all kept, or none is.
        sizes = [own.remote_bytes for own in remote]
        room = n_bytes if sum(sizes) <= n_bytes else (n_bytes - self._block_bytes(remote)) // 2
        totals = dict(zip(sizes, itertools.accumulate(sizes), strict=True))
        self.resident_bytes = max((size for size, total in totals.items() if total <= room), default=0)
        by_block = [own for own in remote if not self.keeps(own)]
        self.has_columns = any(own.is_column for own in remote)
        self.columns_by_block = self._block_bytes(by_block) <= n_bytes
        self._reads_pieces = any(not own.group_fraction for own in by_block)
        if not self.columns_by_block:
            self._warn_of_blocks(by_block, n_bytes)
        needed = self._block_bytes([own for own in by_block if self.columns_by_block or not own.is_column])
        in_use = needed + totals.get(self.resident_bytes, 0)
        self.n_bytes = min(n_bytes, max(n_bytes * 3 // 4, in_use + (needed // 4 if hosts > 1 else 0) + n_bytes // 16))

    def _warn_of_blocks(self, footprints: list[Footprint], n_bytes: int) -> None:
        # Half of the budget, since small corpora may be kept in the other half.
        fitting = int(n_bytes / 2 * self._hosts / sum(own.width_bytes for own in footprints))
        logging.getLogger("fastloader").warning(
            "BlockShuffle needs %s bytes in this process for the blocks in use, but read_ahead_bytes is %s. The rows "
            "are the same, but many will cost requests of their own. Raise read_ahead_bytes, or change the order: "
            "lower the width of BlockShuffle%s.",
            f"{self._block_bytes(footprints):,}",
            f"{n_bytes:,}",
            f", or give it block_tokens={1 << fitting.bit_length() - 1}" if fitting >= 1024 else "",
        )

    def _block_bytes(self, footprints: list[Footprint]) -> int:
        return round(sum(own.remote_bytes * own.group_fraction for own in footprints) / self._hosts)

    def keeps(self, footprint: Footprint) -> bool:
        return footprint.remote_bytes <= self.resident_bytes

    def check_request_rate(self, per_second: float) -> None:
        """Warns once if this process's steady rate of requests for pieces is too high for a bucket."""
        if self._reads_pieces and not self._warned and per_second * self._hosts > _HIGH_REQUEST_RATE:
            self._warned = True
            logging.getLogger("fastloader").warning(
                "This job makes about %s requests a second to its object store, and a bucket allows about 5,000. "
                "Windows and Packed need far fewer with shuffle=fl.BlockShuffle(), which changes the order.",
                f"{per_second * self._hosts:,.0f}",
            )
