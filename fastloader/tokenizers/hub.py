"""Fetches a tokenizer's files from the Hugging Face Hub, through the Hub's local cache."""

import contextlib
import re
from pathlib import Path

from fastloader.errors import MissingFileError, StorageError
from fastloader.io.hub.requests import hub_errors, split_revision, with_retries

OFFLINE_REMEDY = (
    "Without a network, pass the path of a tokenizer.json or a .tiktoken rank file as the tokenizer, or "
    "tokenizer='bytes' (--tokenizer bytes), which needs no download."
)


def fetch(repository: str, filename: str) -> Path | None:
    """Returns the file's path in the Hugging Face cache, downloading it if needed, or None if it does not exist.

    `repository` may end in `@revision`. A branch stays at the commit that the cache has for it.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    name, revision = split_revision(repository)
    # Look in the cache directly, because importing the client takes longer than tokenizing 20 MB. The cache's layout is
    # documented.
    folder = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with contextlib.suppress(OSError):
        commit = revision or "main"
        if not re.fullmatch("[0-9a-f]{40}", commit):
            commit = (folder / "refs" / commit).read_text()
        if (path := folder / "snapshots" / commit / filename).is_file():
            return path
        if (folder / ".no_exist" / commit / filename).is_file():
            return None
    action = f"Cannot get {filename} of the tokenizer {repository!r} from Hugging Face"
    try:
        with hub_errors(action, name, revision, offline=OFFLINE_REMEDY, otherwise=f"Check the name. {OFFLINE_REMEDY}"):
            return with_retries(lambda: _download(name, revision, filename))
    except StorageError as error:  # one type for every cause, which callers catch to do without an optional file
        raise MissingFileError(str(error)) from error.__cause__


def _download(repository: str, revision: str | None, filename: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    # Request the metadata first, because a download retries an unreachable host for half a minute. If the file does
    # not exist, still try the download, so that the cache records that it is missing.
    with contextlib.suppress(EntryNotFoundError):
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename, revision=revision), timeout=10)
    try:
        return Path(hub.hf_hub_download(repository, filename, revision=revision))
    except LocalEntryNotFoundError:  # a request failed, so the file may exist
        raise
    except EntryNotFoundError:
        return None
