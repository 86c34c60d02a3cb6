"""What a saved state records of a corpus's shards, beyond the few samples in its identity.

The identity is the same however the tokens are stored. Evidence is stronger, but depends on the storage. So each entry
is a `Digest`, which is compared with another only if their conditions are equal.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastloader.arrays import SCAN_TOKENS, Ints, digest_of
from fastloader.corpus.extents import Extents
from fastloader.corpus.shard import Shard
from fastloader.corpus.stores import Store
from fastloader.io.file import File
from fastloader.state.fingerprint import Digest
from fastloader_kernels.extents import FIRST, OFFSET, STORE

INDEX_CHECKSUMS = "index_checksums"
_CHECKSUMS = {  # in the order of `Shard.checksums`
    "token_checksums": "has other tokens, by its manifest's checksums",
    INDEX_CHECKSUMS: "has other documents, by its manifest's checksums",
    "mask_checksums": "has another loss mask, by its manifest's checksums",
}
_SAMPLE_TOKENS, _MAX_SAMPLES_PER_SHARD = 256, 4
# Up to this many shards are sampled even if they have checksums, since a manifest misses a file replaced beside it.
_FEW_SHARDS = 128
_NUMBER_BITS = 40


def sample_every_file(files: Sequence[File]) -> str:
    """Returns a digest of 1 KB from the middle of each file, for files that do not hold tokens."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read(max(0, file.size - 1024) // 2, 1024))
    return digest.hexdigest()[:16]


def _long_extents(extents: Extents) -> Ints:
    """Returns the index of one of each store's longest extents. It works in chunks, as there may be millions."""
    best = np.zeros(len(extents.stores), np.int64)
    for at in range(0, len(extents), SCAN_TOKENS):
        lengths = np.minimum(np.diff(extents.table[FIRST, at : at + SCAN_TOKENS + 1]), 1 << 20)
        numbers = np.arange(at, at + len(lengths))
        np.maximum.at(best, extents.table[STORE, numbers], lengths << _NUMBER_BITS | numbers)
    return best & (1 << _NUMBER_BITS) - 1


def _samples(extents: Extents, chosen: Ints, dtype: np.dtype[Any]) -> Digest:
    """Samples the chosen extents, with one batch of reads for the tokens and one for the masks."""
    n = min(_MAX_SAMPLES_PER_SHARD, max(1, _FEW_SHARDS // len(chosen)))
    firsts = extents.table[FIRST, chosen, None]
    lengths = extents.table[FIRST, chosen + 1, None] - firsts
    widths = np.minimum(lengths, _SAMPLE_TOKENS)
    starts, counts = (firsts + (lengths - widths) * np.arange(1, 2 * n, 2) // (2 * n)).ravel(), widths.repeat(n)
    digests = [digest_of(extents.read(starts, counts, dtype)), digest_of(extents.read_mask(starts, counts))]
    change = "has other content in a shard, or its shards in another order"
    return Digest(digest_of([digest_of(starts), digest_of(counts)]), digest_of(digests), change)


def gather_evidence(extents: Extents, shards: Mapping[Store, Shard], dtype: np.dtype[Any]) -> dict[str, Digest]:
    """`shards` has every shard behind the corpus, even those that a view leaves out. Only its own tokens are read."""
    found = {}
    if len(sizes := [shard.n_used for shard in shards.values()]) > 1:
        change = "has shards of the same sizes in another order"
        found["shard_order"] = Digest(digest_of(sorted(sizes)), digest_of(sizes), change)

    chosen = _long_extents(extents)
    listed = {i: shard for i, store in enumerate(extents.stores) if (shard := shards.get(store)) and shard.checksums}
    # Files hold the same bytes only if they have the same place in the corpus, size and dtype.
    places = extents.table[:, chosen][[FIRST, OFFSET]].T.tolist()
    layout = [[places[i], s.n_tokens, s.used.start, s.used.stop, s.dtype.name] for i, s in listed.items()]
    for name, checksums in zip(
        _CHECKSUMS, zip(*(s.checksums or () for s in listed.values()), strict=True), strict=False
    ):
        if any(checksums):
            condition = digest_of([layout, list(map(bool, checksums))])
            found[name] = Digest(condition, digest_of(list(checksums)), _CHECKSUMS[name])

    unlisted = np.delete(chosen, list(listed)) if len(chosen) > _FEW_SHARDS else chosen
    if len(chosen) > 1 and len(unlisted):  # the identity already samples a single store
        found["shard_samples"] = _samples(extents, unlisted, dtype)
    return found
