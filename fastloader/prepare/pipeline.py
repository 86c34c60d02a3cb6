"""`prepare`: tokenizes documents into parts in parallel, then joins the parts into a corpus."""

import contextlib
import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastloader.corpus import Manifest
from fastloader.corpus.paths import PathLike, as_path
from fastloader.errors import BadTypeError, BadValueError, check_choice, check_optional_int, file_errors
from fastloader.prepare.chat import ChatTemplate
from fastloader.prepare.documents import DocumentReader
from fastloader.prepare.encoding import Encoder
from fastloader.prepare.inputs import Inputs
from fastloader.prepare.parts import DISK_REMEDY, Job, Part, make_jobs, make_part
from fastloader.prepare.splitting import check_shares, write_splits
from fastloader.prepare.workspace import Workspace

_MAX_WORKERS = 8  # input is read on one thread, which cannot keep more workers busy
_log = logging.getLogger("fastloader")


def _run_jobs(
    jobs: Iterable[Job], folder: Path, encoder: Encoder, executor: Executor | None, workers: int
) -> Iterator[Part]:
    """Runs the jobs and yields their parts in order. At most `workers + 1` are in flight, which bounds memory."""
    running: deque[Future[Part]] = deque()
    with ThreadPoolExecutor(workers) if executor is None else contextlib.nullcontext(executor) as pool:
        try:
            for job in jobs:
                running.append(pool.submit(make_part, folder, encoder, job))
                if len(running) > workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()


def prepare(
    inputs: Any,
    out: PathLike,
    *,
    tokenizer: PathLike = "gpt2",
    text_field: str | None = None,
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
) -> Manifest:
    """Tokenizes text into `train`, `val` and `test` files in the folder `out`. A rerun reuses finished work.

    Args:
        inputs: files, folders, globs and `hf://datasets/NAME` addresses, or an iterable of texts or dicts.
        tokenizer: "bytes", a tiktoken name or rank file, or a Hugging Face name, folder or `tokenizer.json`.
        text_field: the field that holds a record's text, if it is not one of the default fields.
        max_documents: stop reading after this many.
        val, test: the fraction of the documents for each split. With 0, that split is not written.
        split_by: "order" for contiguous splits, or "hash" to split by content.
        chat: read `messages`, apply the chat template, and store a mask of the assistant's turns.
        bos: put the start token before each document.
        strip: remove white space around each document.
        on_error: "raise", or "skip" to count bad records by reason.
        overwrite: replace an existing corpus, once the new one is complete.
        workers: how many parts (about 2 MB of text each) to tokenize at once.
        executor: tokenizes the parts instead of a thread pool. Its workers need access to `out` and the tokenizer.
        separator: the string that divides a text file into documents.
        eos_token: the text of the end token, if the tokenizer does not define one.
        config, split: which configuration and split of a Hugging Face dataset to read. The default split is "train".
        progress: called as `progress(bytes_read, total_bytes, documents_done)`. `total_bytes` is None if unknown.
    """
    folder, shares = as_path(out, "out").absolute(), check_shares(val, test)
    max_documents = check_optional_int("max_documents", max_documents)
    workers = check_optional_int("workers", workers) or min(os.cpu_count() or 1, _MAX_WORKERS)
    if executor is not None and not hasattr(executor, "submit"):
        raise BadTypeError(f"executor must be a concurrent.futures.Executor, but is {executor!r}.")
    hash_limits = None
    if check_choice("split_by", split_by, ("order", "hash")) == "hash":
        hash_limits = math.floor(shares[1] * 2**64), math.floor(sum(shares) * 2**64)
    workspace = Workspace(folder, overwrite)
    sources = Inputs(inputs, config=config, split=split, exclude=folder)
    encoder = Encoder.for_tokenizer(tokenizer, eos_token=eos_token, bos=bos, chat=chat)
    loaded = encoder.load()
    template = ChatTemplate(loaded) if chat else None
    reader = DocumentReader(text_field=text_field, separator=separator, strip=strip, on_error=on_error, chat=template)

    with workspace.opened():
        jobs = make_jobs(
            itertools.chain.from_iterable(map(reader.read, sources.sources)), reader, max_documents, hash_limits
        )
        parts, total_bytes, n_documents = [], sources.total_bytes(), 0
        for part in _run_jobs(jobs, workspace.parts, encoder, executor, workers):
            parts.append(part)
            n_documents += part.n_documents
            if progress is not None:
                progress(reader.bytes_read, total_bytes, n_documents)
        skipped = dict(sorted((sources.skipped + reader.skipped).items()))
        if not parts:
            raise BadValueError(
                f"The inputs contain no documents (skipped: {skipped or 'nothing'}). Check the inputs and text_field."
            )
        with file_errors(folder, DISK_REMEDY):
            splits, method = write_splits(
                parts, workspace.staged, loaded.dtype, chat, shares, split_by, sum(skipped.values())
            )
            ids = loaded.vocab_size, encoder.eos_id, encoder.bos_id
            manifest = Manifest(loaded.dtype.name, loaded.name, *ids, bool(chat), method, splits, skipped)
            workspace.commit(manifest)
    if method == "position":
        _log.warning("Too few documents (%d) to split by document, so %s is split by position.", n_documents, folder)
    for name in (name for name, written in splits.items() if not written.n_documents):
        _log.warning("No document hashed into the %s split of %s. Add documents or increase its share.", name, folder)
    return manifest
