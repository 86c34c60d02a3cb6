"""The assembler: copies segments from the stores of a corpus to the fields of rows. It knows nothing of row order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Contents
from fastloader.corpus.extents import Extents
from fastloader.corpus.stores import LOSS_MASK, TOKENS
from fastloader.errors import BadValueError
from fastloader.io.local import DiskWatch
from fastloader.ranges import packed_starts
from fastloader.samplers.base import Arrays
from fastloader_kernels.compact import copy_narrow
from fastloader_kernels.extents import address_of, find_extents, whole_store
from fastloader_kernels.files import prefetch_segments
from fastloader_kernels.pieces import Segments
from fastloader_kernels.rows import copy_segments, copy_unshifted, copy_wide, describe_rows


class Narrow(NamedTuple):
    """Compact rows, as `copy_narrow` takes them."""

    ids: NDArray[Any]
    seq_len: int
    targets_at: int


class Assembler:
    """Serves several corpora as if they lay end to end: corpus `i` starts at position `bases[i]`. Thread-safe.

    Tokens in memory or in mapped files are copied straight into the rows. Any others are first read into one array,
    with one call for each kind of store. Without `shift`, rows get `tokens` in place of `inputs` and `targets`.
    """

    def __init__(self, corpora: Sequence[Contents], shift: bool) -> None:
        self._corpora, self.shift, self._watch = corpora, shift, DiskWatch()
        self.bases = np.array([0, *itertools.accumulate(corpus.n_tokens for corpus in corpora[:-1])])
        self._extents = extents = Extents.join([corpus.extents for corpus in corpora])
        self._masked = any(corpus.has_loss_mask for corpus in corpora)
        # The copying kernel is compiled for one dtype, so it runs once for each, with the other stores hidden.
        self._passes, self._widths, addresses = [], {}, extents.addresses or {}
        for dtype in {store.dtype for store in extents.stores} if addresses else ():
            self._passes.append((np.empty(0, dtype), addresses[TOKENS] * [s.dtype == dtype for s in extents.stores]))
        for name in addresses:
            self._widths[name] = np.array([s.arrays.get(name, s).dtype.itemsize for s in extents.stores])
        self._masks = addresses.get(LOSS_MASK, np.zeros(len(extents.stores), np.int64))

    def wants_prefetch(self) -> bool:
        """Whether recent reads went to a disk. If not, locating pieces for `prefetch` is wasted."""
        return self._extents.may_read_disk and self._watch.is_cold()

    def prefetch(self, segments: Segments) -> None:
        """Starts reading the segments from disk, without waiting."""
        if (addresses := self._extents.addresses) is None:
            self._extents.prefetch(segments["start"], segments["length"] + 1)
            return
        found = find_extents(self._extents.table, segments)
        for name, widths in self._widths.items():
            prefetch_segments(self._extents.table, addresses[name], widths, segments, found)

    def fill(self, segments: Segments, out: Arrays, narrow: Narrow | None = None) -> None:
        """Writes all of each row that has a segment. If `narrow` is given, the tokens go there instead of to `out`.

        `out` must have passed `check_fill`.
        """
        if len(segments) == 0:
            return
        self._extents.check_if_due()
        table, masks, passes, located = self._extents.table, self._masks, self._passes, segments
        if not passes:
            starts, counts = segments["start"], segments["length"] + 1
            tokens = self._extents.read(starts, counts, self._corpora[0].dtype)
            mask = self._extents.read_mask(starts, counts) if self._masked else None
            table, masks, passes = whole_store(len(tokens)), address_of(mask), [(tokens, address_of(tokens))]
            located = segments.copy()
            located["start"] = packed_starts(counts)
        found = find_extents(table, located)
        for like, addresses in passes:
            common = like, table, addresses, located, found
            if narrow is not None:
                failed = copy_narrow(*common, narrow.seq_len, narrow.targets_at, narrow.ids)
            elif self.shift:
                copy = copy_wide if out["inputs"].itemsize == 8 else copy_segments
                failed = copy(*common, out["inputs"], out["targets"])
            else:
                failed = copy_unshifted(*common, out["tokens"])
            if failed >= 0:
                raise self._overflow(segments[failed], np.int32 if narrow is None else narrow.ids.dtype)
        if not self._masked and table.shape[1] > 2:  # there is no mask to look up, and a large table misses the cache
            table, found = whole_store(self._extents.n_tokens), np.zeros_like(found)
        describe_rows(table, masks, located, found, out)

    def _overflow(self, segment: Any, dtype: Any) -> BadValueError:
        which, held = int(np.searchsorted(self.bases, segment["start"], "right")) - 1, np.iinfo(dtype)
        corpus, start = self._corpora[which], int(segment["start"] - self.bases[which])
        tokens = corpus.tokens(start, start + int(segment["length"]) + 1)
        at = int(np.argmax((tokens > held.max) | (tokens < held.min)))
        remedy = f"Check that dtype={tokens.dtype} is right for this data."
        if held.bits < 32:
            remedy = "compact=True took that dtype from epoch 0. Store every epoch in one dtype, or leave out compact."
        return BadValueError(
            f"Token {start + at} of {corpus.name} is {tokens[at]}, which does not fit {held.dtype}. {remedy}"
        )
