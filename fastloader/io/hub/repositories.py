"""A dataset on the Hugging Face Hub as a tree of files, which `huggingface_hub` downloads to its own cache.

A revision is resolved to a commit once. A commit's listings never change, so they are cached too, and files that were
downloaded open again with no request.
"""

import contextlib
import functools
import json
import logging
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from fastloader.errors import BadValueError, MissingFileError, StorageError, file_errors
from fastloader.io.cache import Arrays, CacheKey, cached
from fastloader.io.hub.files import PREFIX, RESUME
from fastloader.io.hub.requests import hub_errors, split_revision, with_retries
from fastloader.io.remote.fetching import in_parallel
from fastloader.io.remote.urls import Bucket, Meta, Url

_ADDRESS = re.compile(r"([\w.-]+/[\w.-]+(?:@(?:refs/(?:pr|convert)/)?[^/]*)?)(?:/(.*))?")
_DOWNLOADS = 8  # at once, as in huggingface_hub's own snapshots
_OFFLINE = "Check the network. To open files that were opened here before, set HF_HUB_OFFLINE=1."

_T = TypeVar("_T")


class Repository(Bucket):
    """Lists folders and reads whole files, as a bucket does. It serves no byte ranges: `download` those files."""

    def __init__(self, address: str) -> None:
        super().__init__(PREFIX + address, {})
        self._name, self._revision = split_revision(unquote(address))

    def _request(self, key: str, call: Callable[[Any], _T]) -> _T:
        import huggingface_hub

        action, page = f"Cannot open {Url(self, key)}", f"datasets/{self._name}"
        with hub_errors(action, page, self._revision, offline=_OFFLINE, otherwise=RESUME):
            return with_retries(lambda: call(huggingface_hub))

    @functools.cached_property
    def _cache(self) -> Path:
        """The repository's folder in Hugging Face's cache, whose layout is documented."""
        from huggingface_hub.constants import HF_HUB_CACHE

        return Path(HF_HUB_CACHE, f"datasets--{self._name.replace('/', '--')}").expanduser().absolute()

    @functools.cached_property
    def commit(self) -> str:
        from huggingface_hub.constants import HF_HUB_OFFLINE

        if re.fullmatch("[0-9a-f]{40}", revision := self._revision or "main"):
            return revision
        ref = self._cache / "refs" / revision
        if HF_HUB_OFFLINE and ref.is_file():
            return ref.read_text()
        commit: str = self._request("", lambda hub: hub.dataset_info(self._name, revision=revision, timeout=10).sha)
        with contextlib.suppress(OSError):  # the cache may be read-only
            if not ref.is_file() or ref.read_text() != commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)
        return commit

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        def sizes(hub: Any) -> dict[str, int | None]:
            with contextlib.suppress(hub.errors.EntryNotFoundError):
                found = hub.list_repo_tree(self._name, folder or None, repo_type="dataset", revision=self.commit)
                return {entry.path.rpartition("/")[2]: getattr(entry, "size", None) for entry in found}
            return {}

        def build() -> Arrays:
            return {"json": np.frombuffer(json.dumps(self._request(folder, sizes)).encode(), np.uint8)}

        with self._reading.setdefault(folder, threading.Lock()):
            if folder not in self._folders:
                key, at = CacheKey([], (self._name, self.commit, folder)), Url(self, folder)
                found = json.loads(cached("hub-listing", key, build)["json"].tobytes())
                files = {name: size for name, size in found.items() if size is not None}
                self._objects.update({(at / name).key: {"size": size} for name, size in files.items()})
                self._folders[folder] = list(files), [name for name in found if name not in files]
        return self._folders[folder]

    def describe(self, key: str) -> Meta | StorageError:
        self.listing(key.rpartition("/")[0])
        return self._objects.get(key) or MissingFileError(f"{Url(self, key)} does not exist. Check the address.")

    def peek(self, key: str) -> None:
        """Nothing is downloaded on a guess."""

    def has(self, key: str) -> bool:
        return not isinstance(self.describe(key), StorageError)

    def read(self, key: str) -> bytes:
        self.download([key])
        with file_errors(path := self.local_path(key)):
            return path.read_bytes()

    def local_path(self, key: str) -> Path:
        return self._cache / "snapshots" / self.commit / key

    def download(self, keys: Sequence[str]) -> None:
        """Fetches the files that exist and are not yet in the cache. The client shows a progress bar for each."""

        def fetch(key: str) -> None:
            self._request(
                key, lambda hub: hub.hf_hub_download(self._name, key, repo_type="dataset", revision=self.commit)
            )

        if keys := [key for key in dict.fromkeys(keys) if self.has(key) and not self.local_path(key).is_file()]:
            megabytes = sum(self._objects[key]["size"] for key in keys) / 1e6  # type: ignore[index]
            logging.getLogger("fastloader").info(
                "Downloading %d files (%.1f MB) of %s to %s.", len(keys), megabytes, self.root, self.local_path("")
            )
            in_parallel(fetch, keys, _DOWNLOADS)


def parse_hub_path(path: object, buckets: dict[str, Bucket]) -> Url | None:
    """Returns None unless `path` starts with `hf://`. It makes no request."""
    if not isinstance(path, str) or not path.startswith("hf://"):
        return None
    match = _ADDRESS.fullmatch(path.removeprefix(PREFIX))
    if not match or ".." in path.split("/"):
        raise BadValueError(
            f"{path} is not the address of a dataset's files. Write it as {PREFIX}OWNER/NAME@revision/GLOB, where the "
            "revision is optional."
        )
    repository = buckets.setdefault(PREFIX + match[1], Repository(match[1]))
    return Url(repository, "/".join(name for name in (match[2] or "").split("/") if name not in ("", ".")))
