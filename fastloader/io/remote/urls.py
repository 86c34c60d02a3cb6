"""`Url`, which has the methods of `pathlib.Path`, so that the same code finds and opens local and remote files.

A `Bucket` caches its listings and HEAD requests, so looking for a shard's index in a listed folder costs no request.
The cache never expires, so each call of `open_corpus` or `prepare` makes new buckets.
"""

import logging
import re
import threading
import urllib.parse
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from fastloader.errors import AccessError, BadValueError, MissingFileError, StorageError
from fastloader.io.remote.client import STORES, Client, check_process, connect

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://([^/]*)/?(.*)", re.DOTALL)
_BUCKET, _WEB_HOST = re.compile(r"[\w.-]+", re.ASCII), re.compile(r"([\w.-]+|\[[\w:.]+\])(:\d+)?")
_MANGLED = re.compile(rf"({'|'.join(STORES)}):/[^/]")  # what `Path` makes of a URL

Meta = Mapping[str, Any]


class Bucket:
    """A bucket, a container or a web host."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self.root, self.options = root, options
        self._contents: dict[str, bytes] = {}  # of the objects that were read whole, such as a manifest
        self._folders: dict[str, tuple[list[str], list[str]]] = {}
        self._objects: dict[str, Meta | StorageError] = {}
        self._hides_missing: dict[str, bool] = {}  # by folder
        self._lock = threading.Lock()
        self._reading: dict[str, threading.Lock] = {}  # by key

    @cached_property
    def client(self) -> Client:
        """Connects on first use, since an error during unpickling would end a pool's worker with no message."""
        return connect(self.root, self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.root, self.options)

    def ask(self, key: str, request: Callable[[Any], Any], *, writing: bool = False) -> Any:
        """Returns `request(store)`. If that fails, it returns our error, which the caller can raise with no chain."""
        check_process(url := Url(self, key))
        store = self.client.store
        try:
            return request(store)
        except Exception as error:
            return self.client.explain(url, error, writing=writing)

    def listing(self, folder: str) -> tuple[list[str], list[str]]:
        """Returns the names of the objects and of the folders in a folder."""
        if not self.client.can_list:
            if isinstance(denied := self._objects.get(folder), AccessError):
                raise denied
            raise MissingFileError(
                f"There is no token file at {Url(self, folder)}, and a web server cannot be listed. Give the URL of "
                "each file."
            )
        if folder not in self._folders:
            found = self.ask(folder, lambda store: store.list_with_delimiter(folder or None))
            if isinstance(found, AccessError):
                raise AccessError(f"{found} If they may only read, name each file, or a split such as .../train.")
            if isinstance(found, StorageError):
                raise found
            start = f"{folder}/" if folder else ""
            # Consoles mark a folder with an empty object of the folder's own name.
            objects = {meta["path"]: meta for meta in found["objects"] if meta["path"].startswith(start)}
            self._objects.update(objects)
            self._folders[folder] = (
                [key[len(start) :] for key in objects],
                [key.rstrip("/")[len(start) :] for key in found["common_prefixes"]],
            )
        return self._folders[folder]

    def describe(self, key: str) -> Meta | StorageError:
        """Returns the object's size and version, or the error that asking for them gave."""
        if (known := self._objects.get(key)) is None:
            if not key or key.rpartition("/")[0] in self._folders:
                return MissingFileError(f"{Url(self, key)} does not exist. Check the URL.")
            known = self._objects[key] = self.ask(key, lambda store: store.head(key))
        return known

    def read(self, key: str) -> bytes:
        """Returns a whole object, from one request."""
        with self._reading.setdefault(key, threading.Lock()):  # several threads may want one manifest
            if key not in self._contents:
                if isinstance(data := self.ask(key, lambda store: bytes(store.get(key).bytes())), StorageError):
                    raise data
                self._contents[key] = data
        return self._contents[key]

    def has(self, key: str) -> bool:
        found = self.describe(key)
        if isinstance(found, AccessError) and self._denies_what_is_missing(key.rpartition("/")[0]):
            return False
        if isinstance(found, StorageError) and not isinstance(found, MissingFileError):
            raise found
        return not isinstance(found, StorageError)

    def _denies_what_is_missing(self, folder: str) -> bool:
        """S3 answers 403 for a missing object if the caller may not list. Asking for a made-up name detects that."""
        with self._lock:
            if folder not in self._hides_missing:
                made_up = Url(self, folder) / uuid.uuid4().hex
                self._hides_missing[folder] = isinstance(self.describe(made_up.key), AccessError)
        return self._hides_missing[folder]

    def warn_of_hidden_files(self) -> None:
        """Warns if a denied file may have been taken for a missing one. Call it once the corpus has opened."""
        if any(self._hides_missing.values()):
            logging.getLogger("fastloader").warning(
                "%s denies access to files that do not exist, so an index or mask that you may not read would be "
                "taken as missing. Check the corpus with `fastloader inspect`, or allow listing.",
                self.root,
            )


@dataclass(frozen=True)
class Url:
    """An object or a folder. `key` is its path in the bucket, with no slash at either end."""

    bucket: Bucket
    key: str

    def __str__(self) -> str:
        return f"{self.bucket.root}/{self.key}"

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        return Url(self.bucket, f"{self.key}/{name}" if self.key else name)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        return Url(self.bucket, self.key.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> "Url":
        return self.parent / (self.stem + suffix)

    def absolute(self) -> "Url":
        return self

    def is_file(self) -> bool:
        return self.bucket.has(self.key)

    def is_dir(self) -> bool:
        return not self.key or any(self.bucket.listing(self.key))

    def describe(self) -> Meta:
        if isinstance(found := self.bucket.describe(self.key), StorageError):
            raise found
        return found

    def read_bytes(self) -> bytes:
        return self.bucket.read(self.key)


def parse_url(path: object, options: Mapping[str, Any], buckets: dict[str, Bucket]) -> Url | None:
    """Returns None unless `path` is a URL. `buckets` maps each root to its `Bucket`, and gains any new one."""
    if not isinstance(path, str) or not (match := _URL.fullmatch(path)):
        if mangled := _MANGLED.match(str(path)):
            raise BadValueError(f"A path starts with '{mangled[1]}:/'. Pass a URL as a str: pathlib drops one slash.")
        return None
    scheme, host, key = match[1].lower(), match[2], match[3]
    if scheme not in STORES:
        raise BadValueError(f"{scheme}:// URLs cannot be opened. Use s3://, gs://, az://, https:// or a local path.")
    web = scheme.startswith("http")
    if not host:
        raise BadValueError(f"A {scheme}:// URL names no bucket or host. Write it as {scheme}://bucket/path.")
    # These do not quote the URL, since this is where secrets go. In a bucket, a "?" alone is part of a glob.
    if not (_WEB_HOST if web else _BUCKET).fullmatch(host) or re.search(r"\?" if web else r"\?[^/]*=", key):
        raise BadValueError(
            f"A {scheme}:// URL has a user name, a query or a bad {'host' if web else 'bucket'} name. Write it as "
            f"{scheme}://name/path, and pass any credentials or endpoint in storage_options."
        )
    if re.search(r"[\0-\x1f\x7f]", key):
        raise BadValueError(f"{path!r} holds a line break or another control character. Remove it.")
    key = "/".join(part for part in (urllib.parse.unquote(key) if web else key).split("/") if part not in ("", "."))
    if ".." in key.split("/"):
        raise BadValueError(f"{path} holds '..', which object stores do not resolve. Give the full path.")
    if (root := f"{scheme}://{host}") not in buckets:
        buckets[root] = Bucket(root, options)
    return Url(buckets[root], key)
