"""`write_corpus`: writes token arrays, or a copy of a corpus, with the workers and the working folder of `prepare`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from fastloader.arrays import digest_of
from fastloader.corpus import Corpus, Manifest, contents_of, open_corpus
from fastloader.corpus import manifest as prepared
from fastloader.corpus.formats.native import ATTACHED, column_file
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, ExistsError, check_optional_int
from fastloader.io.folders import LocalFolder, folder_at
from fastloader.io.paths import PathLike
from fastloader.io.remote.client import check_options
from fastloader.prepare.array_tasks import ArrayPlan
from fastloader.prepare.copy_tasks import CopyPlan, bos_and_settings, tokenizer_of
from fastloader.prepare.copying import CopyJob, CopyTask, check_ids
from fastloader.prepare.joining import join
from fastloader.prepare.repeats import CALL, finished_manifest
from fastloader.prepare.runner import Runner, check_executor, workers_for
from fastloader.prepare.tally import Tally
from fastloader.prepare.workspace import Workspace
from fastloader.prepare.writer import WrittenShard
from fastloader.text.fields import check_switches
from fastloader.tokenizers import Tokenizer, TokenizerLike, load_tokenizer

Plan = ArrayPlan | CopyPlan


def _planned(
    documents: object, eos_id: int | None, loaded: Tokenizer | None
) -> tuple[Plan, Manifest, RecordedTokenizer | None]:
    """Returns the tasks, what the manifest will say that does not depend on them, and the tokenizer to store."""
    recorded = RecordedTokenizer.of(loaded) if loaded else None
    plan: Plan
    if isinstance(documents, Iterable):  # even if it is also a user's subclass of `Corpus`
        eos_id = loaded.eos_id if loaded and eos_id is None else eos_id
        plan, bos_id, settings, kept = ArrayPlan(documents, eos_id), None, dict[str, Any](), None
    elif isinstance(documents, Corpus):
        plan = CopyPlan(contents := contents_of(documents))
        if eos_id is not None and eos_id > np.iinfo(plan.dtype).max:
            raise BadValueError(
                f"eos_id is {eos_id}, which does not fit the {plan.dtype} of {contents.name}. Check it."
            )
        recorded = recorded or tokenizer_of(contents)
        eos_id, kept = contents.eos_id if eos_id is None else eos_id, plan.kept
        bos_id, settings = bos_and_settings(contents)
    else:
        raise BadTypeError(
            f"documents must be an iterable of token arrays or a Corpus, but is a {type(documents).__name__}."
        )
    draft = Manifest(
        dtype=plan.dtype.name,
        tokenizer=recorded.name if recorded else None,
        vocab_size=recorded.vocab_size if recorded else None,
        eos_id=eos_id,
        bos_id=bos_id,
        has_loss_mask=False,
        split_by="order",
        splits={},
        skipped={},
        vocabulary=recorded.vocabulary if recorded else None,
        tokenizer_files=dict(recorded.files) if recorded else {},
        columns=kept,
        settings=settings,
    )
    return plan, draft, recorded


def _call_digest(plan: CopyPlan, draft: Manifest, sharded: bool, keys: list[str]) -> str:
    """Hashes all that decides a copy. `keys` are those of its tasks."""
    return digest_of([draft.to_json(), sharded, plan.kinds, keys])


def _completed(draft: Manifest, plan: Plan, parts: Sequence[WrittenShard], sharded: bool) -> Manifest:
    shards, settings, has_sizes = [part.entry for part in parts], dict(draft.settings), False
    if isinstance(plan, CopyPlan):
        settings[CALL], has_sizes = _call_digest(plan, draft, sharded, plan.keys), plan.has_sizes
        settings |= {ATTACHED: plan.attached(parts)} if plan.kinds else {}
    n_documents, n_tokens, n_bytes = np.sum([(s.n_documents, s.n_tokens, s.n_bytes) for s in shards], 0).tolist()
    checksums = {column_file(digest): digest for part in parts for digest, _ in part.attached.values()}
    return dataclasses.replace(
        draft,
        dtype=plan.dtype.name,
        has_loss_mask=any(prepared.MASK in shard.sizes for shard in shards),
        splits={"train": prepared.Split(n_documents, n_tokens, 0, checksums, n_bytes if has_sizes else None)},
        settings=settings,
        shards=shards,
    )


def write_corpus(
    out: PathLike,
    documents: Iterable[Any] | Corpus,
    *,
    eos_id: int | None = None,
    overwrite: bool = False,
    tokenizer: TokenizerLike | None = None,
    sharded: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Corpus:
    """Writes documents to the folder `out` as one `train` split, and opens it. A rerun reuses finished work.

    Args:
        out: a local folder, or an `s3://`, `gs://` or `az://` URL, which implies `sharded`.
        documents: an iterable of token arrays or `(tokens, mask)` pairs, which is streamed. Its ids are stored
            unchanged, as uint16 if they fit. Or a corpus, such as a view, which is copied with its mask, origins,
            columns, separators, tokenizer and preference pairs.
        eos_id: recorded in the manifest, but not appended to the documents. The default is that of the corpus, or
            for an iterable that of `tokenizer`.
        overwrite: replace an existing corpus, once the new one is complete.
        tokenizer: recorded too. The ids must fit its vocabulary.
        sharded, workers, executor, storage_options: as in `prepare`. `storage_options` is only for `out`.
    """
    eos_id, workers = check_optional_int("eos_id", eos_id, 0, INT32_MAX), check_optional_int("workers", workers)
    check_executor(executor)
    check_switches(sharded=sharded)
    folder = folder_at(out, prepared.WORK, check_options(storage_options))
    sharded = bool(sharded) or folder.is_remote
    loaded = None if tokenizer is None else load_tokenizer(tokenizer)
    plan, draft, recorded = _planned(documents, eos_id, loaded)
    check_ids(vocabulary := (loaded.name, loaded.vocab_size) if loaded else None, np.array([draft.eos_id or 0]))

    def this_call() -> str | None:
        return _call_digest(plan, draft, sharded, [task.key for task in plan]) if isinstance(plan, CopyPlan) else None

    def opened() -> Corpus:
        return open_corpus(str(folder.path / f"train{prepared.TOKENS}"), storage_options=storage_options)

    try:
        workspace = Workspace(folder, overwrite=overwrite, sharded=sharded)
    except ExistsError:
        if finished_manifest(folder, this_call) is None:
            raise
        return opened()
    stored_files, n_bytes = (
        recorded.contents() if recorded else {},
        plan.n_bytes if isinstance(plan, CopyPlan) else None,
    )
    with workspace.opened({}) as run, workers_for(executor, workers, n_bytes) as (pool, n_workers):

        def written(tasks: Iterable[CopyTask]) -> list[WrittenShard]:
            job = CopyJob(run, draft.columns or {}, vocabulary)
            runner = Runner(job, pool, n_workers and n_workers + 1, threads=1, limit=None, on_progress=None)
            try:
                runner.run(iter(tasks), tally := Tally(()))
            finally:
                runner.wind_down(workspace.stop_workers)
            return tally.parts

        parts = written(plan)
        if isinstance(plan, ArrayPlan) and sharded and (n := plan.outdated(parts)):  # otherwise joining converts them
            parts[:n] = written(plan.again(run, part.entry) for part in parts[:n])
        manifest, staged = _completed(draft, plan, parts, sharded), None
        if isinstance(run.home, LocalFolder) and not sharded:
            manifest, staged = join(run.home, manifest)
        workspace.commit(manifest, stored_files, staged)
    return opened()
