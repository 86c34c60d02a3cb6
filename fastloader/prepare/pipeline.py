"""`prepare`: workers turn stretches of the input into shards, which are then divided into splits."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from fastloader.corpus import Manifest
from fastloader.corpus import manifest as prepared
from fastloader.errors import BadTypeError, BadValueError, ExistsError, check_choice, check_optional_int, check_seed
from fastloader.io.file import File
from fastloader.io.folders import LocalFolder, folder_at
from fastloader.io.paths import PathLike
from fastloader.io.remote.client import check_options
from fastloader.prepare.joining import join
from fastloader.prepare.repeats import CALL, call_digest, finished_manifest
from fastloader.prepare.runner import Runner, check_executor, start_early, workers_for
from fastloader.prepare.sampling import DIVISIBLE, Sample
from fastloader.prepare.splits import Fractions, check_fractions, make_splits
from fastloader.prepare.tally import Tally
from fastloader.prepare.tasks import Planner, Task
from fastloader.prepare.worker import Job
from fastloader.prepare.workspace import Run, Workspace
from fastloader.prepare.writer import WrittenShard
from fastloader.text.conversations.options import Tuning, records_within, settings_of
from fastloader.text.documents import DocumentReader
from fastloader.text.encoding import DEFAULT_TOKENIZER, Encoder
from fastloader.text.fields import check_switches
from fastloader.text.fill_in_middle import FillInMiddle
from fastloader.text.inputs import Inputs
from fastloader.text.read_options import ReadOptions
from fastloader.text.readers import format_of
from fastloader.tokenizers import TokenizerLike

_log = logging.getLogger("fastloader")


def _finish(
    run: Run, draft: Manifest, parts: list[WrittenShard], fractions: Fractions, last_label: int
) -> tuple[Manifest, Path | None]:
    """Runs on a worker. Returns the full manifest and, unless the corpus is sharded, the folder of the joined files."""
    parts = sorted(parts, key=lambda part: part.label)
    splits, method = make_splits(
        run.home, parts, fractions, draft.split_by, pairs=draft.settings.get("preferences", False)
    )
    # Skipped files, and records with no document after them, are counted in the split of the last document.
    last = prepared.SPLITS[last_label] if method == "hash" else list(splits)[-1]
    unplaced = sum(draft.skipped.values()) - sum(split.n_skipped for split in splits.values())
    splits[last] = dataclasses.replace(splits[last], n_skipped=splits[last].n_skipped + unplaced)
    if not any(part.entry.n_bytes for part in parts):  # the records were ids, so the size of their text is unknown
        splits = {name: dataclasses.replace(split, n_bytes=None) for name, split in splits.items()}
    manifest = dataclasses.replace(draft, splits=splits, split_by=method, shards=[part.entry for part in parts])
    return join(run.home, manifest) if isinstance(run.home, LocalFolder) and not run.sharded else (manifest, None)


def _token_fields(encoder: Encoder, tally: Tally, sharded: bool) -> dict[str, Any]:
    """Returns the manifest's fields that describe the tokens and the tokenizer."""
    fields: dict[str, Any] = {"bos_id": encoder.bos_id, "has_loss_mask": tally.has_mask or encoder.has_mask}
    if tally.tokenized and encoder.is_default:
        dtype = "uint32" if sharded or tally.max_id >= 2**16 else "uint16"  # shards are narrowed only by joining
        return fields | {"dtype": dtype, "tokenizer": None, "vocab_size": None, "eos_id": None}
    loaded = encoder.load()
    return fields | {
        "dtype": loaded.dtype.name,
        "tokenizer": loaded.name,
        "vocab_size": loaded.vocab_size,
        "eos_id": encoder.eos_id,
        "vocabulary": loaded.vocabulary,
        "tokenizer_files": dict(encoder.tokenizer.files),
    }


def _warn(manifest: Manifest, tally: Tally, out: object) -> None:
    for message in tally.findings.warnings().values():
        _log.warning("%s", message)
    if manifest.split_by == "position":
        _log.warning("Too few documents (%d) to split by document, so %s is split by position.", tally.n_documents, out)
    for name in (name for name, written in manifest.splits.items() if not written.n_documents):
        _log.warning("No document hashed into the %s split of %s. Add documents or increase its fraction.", name, out)


def prepare(
    inputs: Any,
    out: PathLike,
    *,
    tokenizer: TokenizerLike = DEFAULT_TOKENIZER,
    text_field: str | Sequence[str] | None = None,
    max_documents: int | None = None,
    val: float = 0.01,
    test: float = 0.01,
    split_by: str = "order",
    chat: bool = False,
    bos: bool = False,
    strip: bool = True,
    on_error: str = "raise",
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    separator: str | None = None,
    eos_token: str | None = None,
    config: str | None = None,
    split: str | None = None,
    progress: Callable[[int, int | None, int], None] | None = None,
    sharded: bool = False,
    keep: str | Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    encoding: str | None = None,
    chat_template: PathLike | None = None,
    template_options: Mapping[str, Any] | None = None,
    mask_prompt: bool = False,
    preferences: bool = False,
    escape_special_tokens: bool = False,
    prompts: bool = False,
    bos_token: str | None = None,
    sample: float | None = None,
    fim: FillInMiddle | None = None,
    seed: int = 0,
) -> Manifest:
    """Tokenizes text into `train`, `val` and `test` splits in the folder `out`. A rerun reuses finished work.

    Args:
        inputs: files, folders and globs, by path or URL, and `hf://datasets/NAME@revision` addresses. Or an iterable
            of texts or dicts.
        out: a local folder, or an `s3://`, `gs://` or `az://` URL, which implies `sharded`.
        tokenizer: "bytes", a tiktoken name or rank file, or a Hugging Face name, folder or `tokenizer.json`. Or a
            `tokenizers.Tokenizer`, a `tiktoken.Encoding` or a transformers tokenizer, which is stored with the corpus.
            Records with `input_ids` are stored as they are, and record a tokenizer only if one is passed.
        text_field: the field that holds a record's text, or several to join, in place of the default fields.
        max_documents: stop reading after this many.
        val, test: the fraction of the documents for each split. With 0, that split is not written.
        split_by: "order" for contiguous splits, or "hash" to split by content.
        chat: read conversations, apply the chat template, and store a mask of what the model would generate.
        bos: put the start token before each document.
        strip: remove white space around each document.
        on_error: "raise", or "skip" to count bad records by reason.
        overwrite: replace an existing corpus, once the new one is complete.
        workers: how many tasks to run at once. With an `executor`, the default leaves that to it.
        executor: runs the tasks instead of a thread pool. Its workers must reach the input files and `out`.
        separator: the string that divides a text file into documents.
        eos_token: the text of the end token, if the tokenizer does not define one.
        config, split: which configuration and split of a Hugging Face dataset to read. The default split is "train".
        progress: called as `progress(bytes_read, total_bytes, documents_done)`. `total_bytes` is None if unknown.
        sharded: keep each task's output as a shard, instead of copying them all into `train.bin`.
        keep: fields to store for each document, for `Corpus.column`. A dot reaches into an object.
        storage_options: for URLs, the keywords of obstore's store, such as `endpoint` and `access_key_id`, or an AWS
            `profile`. They may be grouped by scheme or bucket, as in `{"s3": {...}}`.
        format: the type of all input files, whatever their names: "text", "jsonl", "json", "csv", "tsv", "parquet",
            "arrow" or "array_record".
        encoding: the encoding of text, JSON and CSV files with no byte-order mark. The default is UTF-8.
        chat_template: Jinja text, or the path of a file, in place of the tokenizer's template.
        template_options: variables for the template, such as `{"enable_thinking": False}`.
        mask_prompt: use no template, and store a mask of each record's answer.
        preferences: read pairs. `chosen` is document `2i`, and `rejected` is `2i + 1`. Text needs `chat` or
            `mask_prompt` too.
        escape_special_tokens: with `chat`, encode the text of a special token inside a message as ordinary text.
        prompts: store each record up to its final reply, with no end token and no mask, to generate from. With `chat`,
            it ends with the generation prompt.
        bos_token: the text of a token to put before each document. With `chat`, it is the template's `bos_token`.
        sample: read only this share of the input files' tasks. A larger share contains a smaller one.
        fim: a `FillInMiddle`, which moves the middle of some documents to their end.
        seed: decides the choices of `sample` and `fim`.
    """
    storage_options, fractions = check_options(storage_options), check_fractions(val, test)
    max_documents, workers = check_optional_int("max_documents", max_documents), check_optional_int("workers", workers)
    check_executor(executor)
    if progress is not None and not callable(progress):
        raise BadTypeError(
            f"progress must be a function of (bytes_read, total_bytes, documents_done), not {progress!r}."
        )
    check_switches(overwrite=overwrite, sharded=sharded)
    seed = check_seed(seed)
    sampled, hash_limits = None if sample is None else Sample(sample, seed), None
    if check_choice("split_by", split_by, ("order", "hash")) == "hash":
        hash_limits = math.floor(fractions[1] * 2**64), math.floor(sum(fractions) * 2**64)
    options = ReadOptions.checked(
        text_field=text_field,
        separator=separator,
        on_error=on_error,
        format=format,
        encoding=encoding,
        strip=strip,
        keep=keep,
    )
    tuning = Tuning.checked(
        chat=chat,
        mask_prompt=mask_prompt,
        preferences=preferences,
        chat_template=chat_template,
        template_options=template_options,
        escape_special_tokens=escape_special_tokens,
        eos_token=eos_token,
        prompts=prompts,
    )
    limit, per_record = records_within(max_documents, tuning), 2 if preferences else 1
    folder = folder_at(out, prepared.WORK, storage_options)
    sharded = bool(sharded) or folder.is_remote

    def open_inputs() -> tuple[Inputs, Encoder, str | None]:
        listed = Inputs(
            inputs, config=config, split=split, any_type=bool(format), out=folder.path, storage_options=storage_options
        )
        listed.list_datasets()
        start_early(executor, listed.total_bytes)
        encoder = Encoder.for_tokenizer(tokenizer, eos_token=eos_token, bos=bos, bos_token=bos_token, tuning=tuning)
        encoder, choices = (
            encoder.with_fim(fim, seed),
            (max_documents, fractions, split_by, sampled and sampled.settings),
        )
        return listed, encoder, call_digest(listed, encoder, (options, choices, sharded))

    try:
        workspace = Workspace(folder, overwrite=overwrite, sharded=sharded)
    except ExistsError:
        if (finished := finished_manifest(folder, lambda: open_inputs()[2])) is None:
            raise
        return finished
    listed, encoder, call = open_inputs()
    DocumentReader(options, encoder)  # raises now, rather than on a worker, if the chat template is unusable
    if any(isinstance(s, File) and (format or format_of(s.name)) == "text" for s in listed.items):
        encoder.load()  # these cannot hold ids, so a default tokenizer that cannot be fetched fails now
    recorded, total_bytes = encoder.tokenizer, listed.total_bytes
    stored_files, tally = recorded.contents(), Tally(options.keep)
    planned: Iterable[Task | None] = Planner(listed, options, encoder, limit, lambda: tally.n_documents)
    if sampled:
        planned = chosen = sampled.choose(listed, planned)
        total_bytes = sum(task.n_bytes for task in chosen)

    with workspace.opened(stored_files) as run, workers_for(executor, workers, total_bytes) as (pool, n_workers):
        # Workers load the tokenizer from the working folder, so they need no copy of their own.
        encoder = dataclasses.replace(encoder, tokenizer=dataclasses.replace(recorded, folder=run.work.path, held={}))
        tasks = iter(planned)
        first = list(itertools.islice(tasks, n_workers)) if total_bytes is not None and n_workers else []
        runner = Runner(
            Job(run, options, encoder, hash_limits),
            pool,
            max_submitted=n_workers and n_workers + 1,
            threads=max(1, (n_workers or 1) // len(first)) if first else 1,  # if tasks are few, they use the idle cores
            limit=limit,
            on_progress=progress and (lambda n_bytes, n: progress(n_bytes, total_bytes, n * per_record)),
        )
        try:
            runner.run(itertools.chain(first, tasks), tally)
        finally:
            runner.wind_down(workspace.stop_workers)
        skipped = dict(sorted((listed.skipped + tally.findings.skipped).items()))
        if not tally.parts:
            remedy = f"{sampled.described}. {DIVISIBLE} Raise sample." if sampled else "Check the inputs and options."
            raise BadValueError(f"The inputs contain no documents (skipped: {skipped or 'nothing'}). {remedy}")
        settings: dict[str, Any] = {
            "max_documents": max_documents,
            "val": float(fractions[0]),
            "test": float(fractions[1]),
        }
        settings |= {
            "split_by": split_by,
            **settings_of(encoder.tuning),
            "bos": encoder.bos_id is not None,
            "eos_token": eos_token,
        }
        settings |= {name: value for name, value in {"bos_token": bos_token, CALL: call}.items() if value}
        settings |= {"fim": dataclasses.asdict(fim), "seed": seed} if fim else {}
        if sampled:
            settings |= sampled.report(tally.findings, splits_by_order=split_by == "order" and any(fractions))
        if tally.tokenized and not tally.has_mask:
            for part in tally.parts:  # the commit deletes files that no shard lists
                del part.entry.sizes[prepared.MASK], part.entry.checksums[prepared.MASK]
        draft = Manifest(
            **_token_fields(encoder, tally, run.sharded),
            split_by=split_by,
            splits={},
            skipped=skipped,
            altered=dict(sorted(tally.findings.altered.items())),
            columns=tally.kept.types,
            inputs=listed.described,
            settings={name: list(v) if isinstance(v, tuple) else v for name, v in (vars(options) | settings).items()},
        )
        manifest, staged = pool.submit(_finish, run, draft, tally.parts, fractions, tally.last_label).result()
        workspace.commit(manifest, stored_files, staged)
    _warn(manifest, tally, folder.path)
    return manifest
