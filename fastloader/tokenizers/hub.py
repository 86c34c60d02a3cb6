"""Fetches tokenizer files from Hugging Face. Fails quickly if there is no network."""

import contextlib
from pathlib import Path

from fastloader.errors import MissingFileError

OFFLINE_REMEDY = (
    "Without a network, pass the path of a tokenizer.json or a .tiktoken rank file as the tokenizer, or "
    "tokenizer='bytes' (--tokenizer bytes), which needs no download."
)


def fetch(repository: str, filename: str) -> Path | None:
    """Returns the file's path in the Hugging Face cache, downloading it if needed, or None if it does not exist."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # Look in the cache directly, because importing the client takes longer than tokenizing 20 MB. The cache's layout is
    # documented.
    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with contextlib.suppress(OSError):
        revision = (folder / "refs" / "main").read_text()
        if (path := folder / "snapshots" / revision / filename).is_file():
            return path
        if (folder / ".no_exist" / revision / filename).is_file():
            return None
    return _download(repository, filename)


def _download(repository: str, filename: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        # Request the metadata first, because a download retries an unreachable host for half a minute. If the file does
        # not exist, still try the download, so that the cache records that it is missing.
        with contextlib.suppress(EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename), timeout=10)
        return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # the client's errors depend on its version and its HTTP library
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise MissingFileError(
            f"Cannot get {filename} of the tokenizer {repository!r} from Hugging Face ({reason}). "
            f"Check the name. {OFFLINE_REMEDY}"
        ) from error
