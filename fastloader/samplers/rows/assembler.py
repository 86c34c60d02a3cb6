"""The assembler: from pieces and the bytes of a corpus to the fields of rows. It knows nothing of their order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus import Contents
from fastloader.corpus.extents import Extents
from fastloader.errors import BadValueError
from fastloader.io.local import DiskWatch
from fastloader.ranges import packed_starts
from fastloader.samplers.base import Arrays, Field
from fastloader_kernels.compact import copy_narrow
from fastloader_kernels.extents import addresses_of, find_extents, whole_store
from fastloader_kernels.files import prefetch_pieces
from fastloader_kernels.pieces import Pieces
from fastloader_kernels.rows import copy_pieces, copy_unshifted, describe_rows, packed_fields


def token_fields(
    seq_len: int, *, segments: bool, masked: bool, max_segments: int | None = None, shift: bool = True
) -> dict[str, Field]:
    """The fields that an assembler fills, with their axes."""
    fields = packed_fields(seq_len, max_segments, shift)
    if not segments:
        del fields["segment_ids"], fields["positions"]
        if not masked:
            del fields["loss_mask"]
    return {name: Field(*field, axes=(None if name == "cu_seqlens" else "sequence",)) for name, field in fields.items()}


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
        self._on_disk = not all(store.is_remote or store.runs_user_code for store in extents.stores)
        self._masked = any(corpus.has_loss_mask for corpus in corpora)
        # The copying kernel is compiled for one dtype, so it runs once for each, with the other stores hidden.
        self._passes, dtypes = [], {store.dtype for store in extents.stores}
        if (addresses := extents.addresses) is not None:
            for dtype in dtypes:
                own = addresses if len(dtypes) == 1 else addresses * [[s.dtype == dtype] for s in extents.stores]
                self._passes.append((np.empty(0, dtype), own))

    def wants_prefetch(self) -> bool:
        """Whether recent reads went to a disk. If not, locating pieces for `prefetch` is wasted."""
        return self._on_disk and self._watch.is_cold()

    def prefetch(self, pieces: Pieces) -> None:
        """Starts reading the pieces from disk, without waiting."""
        if (addresses := self._extents.addresses) is not None:
            prefetch_pieces(self._extents.table, addresses, pieces, find_extents(self._extents.table, pieces))
        else:
            self._extents.prefetch(pieces["start"], pieces["length"] + 1)

    def fill(self, pieces: Pieces, out: Arrays, narrow: Narrow | None = None) -> None:
        """Writes each row that has a piece, whole, with its tokens in `narrow` if that is given.

        `out` must have passed `check_fill`.
        """
        if len(pieces) == 0:
            return
        self._extents.check_if_due()
        table, addresses, passes, located = self._extents.table, self._extents.addresses, self._passes, pieces
        if addresses is None:
            starts, counts = pieces["start"], pieces["length"] + 1
            tokens = self._extents.read(starts, counts, self._corpora[0].dtype)
            mask = self._extents.read_mask(starts, counts) if self._masked else None
            table, addresses, located = whole_store(len(tokens)), addresses_of(tokens, mask), pieces.copy()
            located["start"], passes = packed_starts(counts), [(tokens, addresses)]
        found = find_extents(table, located)
        for like, own in passes:
            if narrow is not None:
                failed = copy_narrow(like, table, own, located, found, narrow.seq_len, narrow.targets_at, narrow.ids)
            elif self.shift:
                failed = copy_pieces(like, table, own, located, found, out["inputs"], out["targets"])
            else:
                failed = copy_unshifted(like, table, own, located, found, out["tokens"])
            if failed >= 0:
                raise self._overflow(pieces[failed], np.iinfo(np.int32 if narrow is None else narrow.ids.dtype))
        if not self._masked and table.shape[1] > 2:  # there is no mask to look up, and a large table misses the cache
            table, found = whole_store(self._extents.n_tokens), np.zeros_like(found)
        describe_rows(table, addresses, located, found, out, self.shift)

    def _overflow(self, piece: Any, held: "np.iinfo[Any]") -> BadValueError:
        which = int(np.searchsorted(self.bases, piece["start"], "right")) - 1
        corpus, start = self._corpora[which], int(piece["start"] - self.bases[which])
        tokens = corpus.tokens(start, start + int(piece["length"]) + 1)
        at = int(np.argmax((tokens > held.max) | (tokens < held.min)))
        remedy = f"Check that dtype={tokens.dtype} is right for this data."
        if held.bits < 32:
            remedy = "compact=True took that dtype from epoch 0. Store every epoch in one dtype, or leave out compact."
        return BadValueError(
            f"Token {start + at} of {corpus.name} is {tokens[at]}, which does not fit {held.dtype}. {remedy}"
        )
