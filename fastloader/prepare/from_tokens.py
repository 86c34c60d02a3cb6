"""`write_corpus`: writes a corpus from documents that are already tokenized."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask, as_int32, mask_array, token_array
from fastloader.corpus import Corpus, Manifest, open_corpus
from fastloader.corpus import manifest as prepared
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, check_optional_int
from fastloader.io.folders import LocalFolder, folder_at
from fastloader.io.paths import PathLike
from fastloader.prepare.joining import join
from fastloader.prepare.workspace import Workspace
from fastloader.prepare.writer import ShardWriter
from fastloader.tokenizers import load_tokenizer

BATCH_TOKENS = 1 << 21


def _tokens_and_mask(item: Any, number: int) -> tuple[NDArray[np.int32], Mask | None]:
    name = f"Document {number}"
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and hasattr(item[0], "__len__")
    tokens = as_int32(name, token_array(name, item[0] if is_pair else item)).copy()  # the caller may reuse its arrays
    if not is_pair or item[1] is None:
        return tokens, None
    return tokens, mask_array(f"The mask of document {number}", item[1], len(tokens)).copy()


def _batches(documents: Iterable[Any]) -> Iterator[tuple[NDArray[np.int32], Mask | None, Ints]]:
    """Yields the tokens, mask and document ends of a few million tokens at a time."""
    numbered = enumerate(documents)
    while True:
        batch, size = [], 0
        for number, item in numbered:
            batch.append(_tokens_and_mask(item, number))
            if (size := size + len(batch[-1][0]) + 128) >= BATCH_TOKENS:
                break
        if not batch:
            return
        mask = None
        if any(own is not None for _, own in batch):
            mask = np.concatenate([np.ones(len(tokens), bool) if own is None else own for tokens, own in batch])
        yield np.concatenate([tokens for tokens, _ in batch]), mask, np.cumsum([len(tokens) for tokens, _ in batch])


def write_corpus(
    out: PathLike,
    documents: Iterable[Any],
    *,
    eos_id: int | None = None,
    overwrite: bool = False,
    tokenizer: PathLike | None = None,
) -> Corpus:
    """Writes token arrays, or `(tokens, mask)` pairs, to the local folder `out` as one `train` split, and opens it.

    `documents` is streamed. Token ids are stored unchanged, as uint16 if they fit. `eos_id` is recorded in the manifest
    but is not appended to the documents. If `tokenizer` is given, it is recorded too, the ids must fit its vocabulary,
    and its end token is the default `eos_id`.
    """
    eos_id = check_optional_int("eos_id", eos_id, 0, INT32_MAX)
    if not isinstance(folder := folder_at(out, prepared.WORK, {}), LocalFolder):
        raise BadValueError(f"write_corpus cannot write to {folder.path}. Write to a local folder, and upload that.")
    if not isinstance(documents, Iterable):
        raise BadTypeError(f"documents must be an iterable of token arrays, but is a {type(documents).__name__}.")
    workspace = Workspace(folder, overwrite=overwrite, sharded=False)
    loaded = None if tokenizer is None else load_tokenizer(tokenizer)
    recorded = RecordedTokenizer.of(loaded) if loaded else None
    eos_id = loaded.eos_id if loaded and eos_id is None else eos_id
    with workspace.opened({}) as run, run.home.scratch() as scratch, ShardWriter(run, scratch, 0, None) as writer:
        low, high = 0, eos_id or 0
        for tokens, mask, ends in _batches(documents):
            low, high = min(low, tokens.min(initial=0)), max(high, tokens.max(initial=0))
            if loaded and (low < 0 or high >= loaded.vocab_size):
                raise BadValueError(
                    f"documents or eos_id holds the id {low or high}, but {loaded.name!r} has ids from 0 to "
                    f"{loaded.vocab_size - 1}. Pass the tokenizer that made them."
                )
            dtype = np.dtype(np.int32 if low < 0 else np.uint16 if high < 2**16 else np.uint32)
            writer.append(tokens.astype(dtype), mask, ends, ())
            writer.end_shard()
        shards = [part.entry for part in writer.parts]
        if not (n_tokens := sum(shard.n_tokens for shard in shards)):
            raise BadValueError("documents contains no tokens. Pass at least one non-empty document.")
        manifest = Manifest(
            dtype=dtype.name,
            tokenizer=loaded.name if loaded else None,
            vocab_size=loaded.vocab_size if loaded else None,
            eos_id=eos_id,
            bos_id=None,
            has_loss_mask=any(prepared.MASK in shard.sizes for shard in shards),
            split_by="order",
            splits={"train": prepared.Split(sum(shard.n_documents for shard in shards), n_tokens, 0, {})},
            skipped={},
            vocabulary=loaded.vocabulary if loaded else None,
            tokenizer_files=dict(recorded.files) if recorded else {},
            shards=shards,
        )
        manifest, staged = join(folder / prepared.WORK, manifest)
        workspace.commit(manifest, recorded.contents() if recorded else {}, staged)
    return open_corpus(folder.path / "train.bin")
