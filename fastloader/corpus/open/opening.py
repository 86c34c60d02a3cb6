"""`open_corpus`: checks its arguments, finds the token files and opens them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastloader.corpus.base import BuiltInCorpus, Corpus
from fastloader.corpus.open.downloading import downloaded
from fastloader.corpus.open.files import FileContents, OpenOptions
from fastloader.corpus.open.listing import find_token_files
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.errors import BadTypeError, BadValueError, check_choice, check_optional_int
from fastloader.io.hub.repositories import parse_hub_path
from fastloader.io.listing import names_folders
from fastloader.io.paths import Paths, as_items, parse_path
from fastloader.io.remote.client import check_options
from fastloader.io.remote.urls import Bucket
from fastloader.tokenizers import TokenizerLike


def open_corpus(
    paths: Paths,
    *,
    dtype: DTypeLike | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    doc_len: int | None = None,
    read: str = "mmap",
    tokenizer: TokenizerLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    check_tokens: bool = True,
    field: str | None = None,
) -> Corpus:
    """Opens token files in place, as one sequence, in natural order.

    Args:
        paths: a file, a prefix such as `data/train`, a folder, a glob, or a list of them. Each is a local
            path, or an `s3://`, `gs://`, `az://` or `https://` URL. A folder may be one that `save_to_disk` wrote.
            Files at `hf://datasets/NAME@revision/GLOB` are downloaded to Hugging Face's cache, and read there.
        dtype: for files that do not record their width. The default is uint16.
        eos_id: the token that ends a document, for files with no index of documents.
        bos_id: the token that starts one.
        doc_len: the length of every document.
        read: for local files: "mmap", or "pread" for network file systems and to keep tokens out of resident memory.
        tokenizer: what `decode` uses, where the files do not say.
        storage_options: for URLs, the keywords of obstore's store, such as `endpoint` and `access_key_id`, or an AWS
            `profile`. They may be grouped by scheme or bucket, as in `{"s3": {...}}`.
        check_tokens: False takes files as tokens of `dtype` even if their content looks like something else.
        field: the column that holds the tokens, where the samples of MDS or LitData have several.
    """
    try:
        stored = None if dtype is None else np.dtype(dtype)
        if stored is not None and (stored.kind not in "iu" or not stored.isnative):
            raise TypeError
    except TypeError:
        raise BadValueError(f"dtype must be a little-endian integer type like 'uint16', but is {dtype!r}.") from None
    if not isinstance(field, str | None) or field == "":
        error = BadValueError if field == "" else BadTypeError
        raise error(f"field must be the name of one column, as a str, but is {field!r}. Give one, or leave it out.")
    options = OpenOptions(
        dtype=stored,
        eos_id=eos_id,
        bos_id=bos_id,
        doc_len=check_optional_int("doc_len", doc_len),
        read=check_choice("read", read, ("mmap", "pread")),
        tokenizer=None if tokenizer is None else RecordedTokenizer.given(tokenizer),
        check_tokens=bool(check_tokens),
        field=field,
    )
    buckets: dict[str, Bucket] = {}
    storage_options = check_options(storage_options)
    items = as_items(paths)
    given = [parse_hub_path(item, buckets) or parse_path(item, "paths", storage_options, buckets) for item in items]
    files, doubts = find_token_files(given, [names_folders(item) for item in items])
    contents = FileContents(downloaded(files, options.hints), options)
    for doubt in sorted(doubts)[:1] + contents.doubts:
        logging.getLogger("fastloader").warning("%s", doubt)
    for bucket in buckets.values():
        bucket.warn_of_hidden_files()
    return BuiltInCorpus(contents)
