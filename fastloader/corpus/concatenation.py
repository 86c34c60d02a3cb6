"""`Concatenation`: the contents of several corpora end to end. It copies no tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastloader.arrays import Ints, digest_of, sample_ranges
from fastloader.corpus.columns import join_columns
from fastloader.corpus.contents import Contents, other_vocabularies, shared_value
from fastloader.corpus.documents import Documents, Joined
from fastloader.corpus.extents import Extents
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.corpus.records import JoinedRecords, Records
from fastloader.corpus.shard import Shard
from fastloader.corpus.stores import Store
from fastloader.corpus.views import without_columns
from fastloader.errors import BadValueError
from fastloader.io.cache import CacheKey, joined_key


class Concatenation(Contents):
    def __init__(self, given: Sequence[Contents]) -> None:
        # Flattened, so that adding one part at a time does not nest without limit.
        parts = [
            p for own in map(without_columns, given) for p in (own._parts if isinstance(own, Concatenation) else [own])
        ]
        self.columns, faults = join_columns([(part.name, part.columns) for part in given])
        self.column_faults = {name: fault for part in given for name, fault in part.column_faults.items()} | faults
        self._parts: list[Contents] = parts
        self.name = f"the concatenation of {parts[0].name} and {len(parts) - 1} more"
        names = {part: f"part {i} ({part.name})" for i, part in enumerate(parts)}
        self.n_tokens = sum(part.n_tokens for part in parts)
        self.has_loss_mask = any(part.has_loss_mask for part in parts)
        dtype = np.result_type(*{part.dtype for part in parts})
        self.dtype = dtype if dtype.kind in "iu" else np.dtype(np.int64)  # NumPy makes uint64 and int64 a float
        self.eos_id, self.bos_id, self.doc_len = (shared_value(parts, name) for name in ("eos_id", "bos_id", "doc_len"))
        if self.doc_len and any(part.n_tokens % self.doc_len for part in parts):
            self.doc_len = None

        if differing := other_vocabularies({names[part]: part for part in parts}):
            raise BadValueError(f"In a concatenation, {differing}")
        self._lacking = next((part for part in parts if part.documents is None), None)
        if self._lacking is not None:
            self.how_to_give_documents = f"The cause is {names[self._lacking]}. {self._lacking.how_to_give_documents}"
        elif len(kinds := {part.separator_starts_document: part for part in parts}) > 1:
            raise BadValueError(
                f"A separator starts each document in {names[kinds[True]]}, but not in {names[kinds[False]]}, so they "
                "cannot be packed as one. Give each a sampler and Mix those, or open both with eos_id=."
            )

    @property
    def separator_starts_document(self) -> bool:
        return all(part.separator_starts_document for part in self._parts)

    @cached_property
    def tokenizer(self) -> RecordedTokenizer | None:
        return next((part.tokenizer for part in self._parts if part.tokenizer), None)

    @cached_property
    def records(self) -> Records:
        parts = self._parts
        return JoinedRecords([p.records for p in parts], lambda: [p.require_documents("").count for p in parts])

    @cached_property
    def preference_numbers(self) -> Ints | None:
        if self._lacking is not None or all(part.preference_numbers is None for part in self._parts):
            return None
        found, base = [], 0
        for part in self._parts:
            if (own := part.preference_numbers) is None:
                own = np.full(part.require_documents("").count, -1)
            found.append(np.where(own < 0, -1, own + base))  # so that no pair is made of two corpora's documents
            base += int(own.max()) // 2 * 2 + 2
        return np.concatenate(found)

    def shards_by_store(self) -> dict[Store, Shard]:
        return {store: shard for part in self._parts for store, shard in part.shards_by_store().items()}

    @cached_property
    def selection(self) -> str | None:
        """Samples of every part, so that swapping two of equal size shows."""
        samples, first = [], 0
        for part in self._parts:
            starts, counts = sample_ranges(part.n_tokens)
            samples.append((starts[::5] + first, counts[::5]))
            first += part.n_tokens
        tokens = self.read(*map(np.concatenate, zip(*samples, strict=True)))
        return digest_of([digest_of(tokens), *([part.n_tokens, part.selection] for part in self._parts)])

    @property
    def cache_key(self) -> CacheKey | None:
        return joined_key([part.cache_key for part in self._parts])

    @cached_property
    def extents(self) -> Extents:
        return Extents.join([part.extents for part in self._parts])

    @cached_property
    def documents(self) -> Documents | None:
        if self._lacking is not None:
            return None
        return Joined([part.require_documents("") for part in self._parts], [part.n_tokens for part in self._parts])
