"""Fetches tokenizer files from Hugging Face, and fails at once where there is no network."""

import contextlib
from pathlib import Path

from fastloader.errors import MissingFileError

OFFLINE_REMEDY = (
    "Without a network, pass the path of a tokenizer.json or a .tiktoken rank file as the tokenizer, or "
    "tokenizer='bytes' (--tokenizer bytes), which needs no download."
)


def fetch(repository: str, filename: str) -> Path | None:
    """The file's place in the Hugging Face cache, or None if the repository lacks it."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        known = hub.try_to_load_from_cache(repository, filename)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        # A download would retry an unreachable host for half a minute. It still runs for a file that is
        # not there, to record that in the cache.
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
