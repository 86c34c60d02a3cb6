"""`Url`, which has the methods of `pathlib.Path`, so that the same code finds and opens local and remote files.

A `Bucket` caches its listings and HEAD requests, so looking for a shard's index in a listed folder costs no request.
The cache never expires, so each call of `open_corpus` or `prepare` makes new buckets.
"""

import contextlib
import gzip
import logging
import re
import threading
import time
import urllib.parse
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from fastloader.errors import AccessError, BadValueError, ChangedError, MissingFileError, StorageError
from fastloader.io.remote.client import ENCODED_SLASH, Client, Purpose, check_process, connect
from fastloader.io.remote.connections import turn
from fastloader.io.remote.failures import BadKeyError, CredentialsError, CutError, NoRangesError
from fastloader.io.remote.options import STORES, options_for

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://([^/]*)/?(.*)", re.DOTALL)
_BUCKET, _WEB_HOST = re.compile(r"[\w.-]+", re.ASCII), re.compile(r"([\w.-]+|\[[\w:.]+\])(:\d+)?")
_MANGLED = re.compile(rf"({'|'.join(STORES)}):/[^/]")  # what `Path` makes of a URL
_NAMES_A_SERVER = re.compile(r"(endpoint|_url|_url_s3|account_name)$", re.I)

HEAD_BYTES = 1024  # every format looks at the start of a file, so it is fetched once

Meta = Mapping[str, Any]


def _meta_by_get(store: Any, key: str) -> Meta:
    (reply := store.get(key, options={"range": (0, 1)})).bytes()  # reading the body lets the connection be reused
    meta: Meta = reply.meta
    return meta


def _head(store: Any, key: str) -> tuple[Meta, bytes]:
    reply = store.get(key, options={"range": (0, HEAD_BYTES)})
    return reply.meta, bytes(reply.bytes())


def _whole(store: Any, key: str) -> bytes:
    is_gzip = (reply := store.get(key)).attributes.get("Content-Encoding") == "gzip"
    return gzip.decompress(reply.bytes()) if is_gzip else bytes(reply.bytes())


class Bucket:
    """A bucket, a container or a web host."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self.root, self.options = root, options
        self._contents: dict[str, bytes] = {}  # of the objects that were read whole, such as a manifest
        self.heads: dict[str, tuple[Meta, bytes]] = {}  # what `peek` found: a version, and its first bytes
        self._folders: dict[str, tuple[list[str], list[str]]] = {}
        self._objects: dict[str, Meta | StorageError] = {}
        self._hides_missing: dict[str, bool] = {}  # by folder
        self._lock = threading.Lock()
        self._reading: dict[str, threading.Lock] = {}  # by key

    @cached_property
    def client(self) -> Client:
        """Connects on first use, since an error during unpickling would end a pool's worker with no message."""
        return connect(self.root, self.options)

    @cached_property
    def server(self) -> frozenset[str]:
        """The options that say where it is. Two servers, or two Azure accounts, may each have a bucket of one name."""
        return frozenset(str(value).rstrip("/") for key, value in self.options.items() if _NAMES_A_SERVER.search(key))

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.root, self.options)

    def ask(
        self,
        key: str,
        request: Callable[[Any, str], Any],
        *,
        writing: bool = False,
        purpose: Purpose = "small",
        gzip: bool = False,
    ) -> Any:
        """Returns `request(store, path)`. If that fails, it returns our error, which can be raised with no chain."""
        check_process(url := Url(self, key))
        pauses = self.client.pauses(time.monotonic())
        while True:
            with turn() as waiter:
                if waiter:
                    waiter.result()
                store, path = self.client.locate(key, purpose, gzip)
                try:
                    return request(store, path)
                except Exception as error:
                    failure = self.client.explain(url, error, writing=writing)
            # obstore resumes a cut download with a Range request, which such a server ignores.
            is_cut = isinstance(failure, CutError | NoRangesError if purpose == "download" else CutError)
            if not is_cut or (pause := next(pauses, None)) is None:
                return failure
            time.sleep(pause)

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
            found = self.ask(folder, lambda store, key: store.list_with_delimiter(key or None))
            start = f"{folder}/" if folder else ""
            if isinstance(found, BadKeyError) and f"{start}/" in str(found):
                # That names only the key's folder. A flat listing from just before it fails on the key itself.
                exact = self.ask(folder, lambda store, key: next(store.list(key or None, offset=f"{start}.~")))
                raise exact if isinstance(exact, BadKeyError) else found
            if isinstance(found, AccessError) and not isinstance(found, CredentialsError):
                raise AccessError(f"{found} If they may only read, name each file, or a split such as .../train.")
            if isinstance(found, StorageError):
                raise found
            below = dict.fromkeys(key.rstrip("/") for key in found["common_prefixes"])
            if "" in below:
                del below[""]
                logging.getLogger("fastloader").warning(
                    "The keys in %s that start with '/' are left out. To read them, rename them.", self.root
                )
            # Consoles and Hadoop mark a folder with an empty object of its name, with or without a slash.
            objects = {
                key: meta
                for meta in found["objects"]
                if (key := meta["path"]).startswith(start) and key and (meta["size"] or key not in below)
            }
            self._objects.update(objects)
            self._folders[folder] = [key[len(start) :] for key in objects], [key[len(start) :] for key in below]
        return self._folders[folder]

    def describe(self, key: str) -> Meta | StorageError:
        """Returns the object's size and version, or the error that asking for them gave."""
        if (known := self._objects.get(key)) is None:
            if not key or key.rpartition("/")[0] in self._folders:
                return MissingFileError(f"{Url(self, key)} does not exist. Check the URL.")
            known = self._objects[key] = self._look_up(key)
        return known

    def _look_up(self, key: str) -> Any:
        """A refused HEAD has no error code, and a signed link allows only GET. So one byte may be fetched instead."""
        if self.client.can_list:
            found = self.ask(key, lambda store, key: store.head(key))
            if type(found) not in (StorageError, NoRangesError):
                return found
        found = self.ask(key, _meta_by_get)
        if isinstance(found, NoRangesError):
            if not isinstance(found := self.ask(key, _meta_by_get, gzip=True), StorageError):
                self.client.gzipped.add(key)
            elif not isinstance(found := self.ask(key, lambda store, key: store.get(key).meta), StorageError):
                return {**found, "has_ranges": False}
        elif isinstance(found, ChangedError):  # an empty object has no first byte
            return self.ask(key, lambda store, key: store.get(key).meta)
        return found

    def read(self, key: str) -> bytes:
        """Returns a whole object, from one request."""
        with self._reading.setdefault(key, threading.Lock()):  # several threads may want one manifest
            if key not in self._contents:
                if isinstance(data := self.ask(key, _whole), NoRangesError):
                    data = self.ask(key, _whole, gzip=True)
                if isinstance(data, StorageError):
                    raise data
                self._contents[key] = data
        return self._contents[key]

    def peek(self, key: str) -> None:
        """Fetches a JSON file, or the start of another, in case it exists. The real read reports any failure."""
        if not self.client.can_list:
            return
        if key.endswith(".json"):
            with contextlib.suppress(StorageError):
                self.read(key)
        elif not isinstance(found := self.ask(key, _head), StorageError):
            self.heads[key] = found

    def has(self, key: str) -> bool:
        found = self.describe(key)
        if type(found) is AccessError and self._denies_what_is_missing(key.rpartition("/")[0]):
            return False
        if isinstance(found, MissingFileError):
            return False
        if type(found) is AccessError and isinstance(cause := self.ask(key, _meta_by_get), StorageError):
            raise cause  # a refused HEAD has no body, so only a GET gives the store's code
        if isinstance(found, StorageError):
            raise found
        if not found["size"] and self.client.can_list:  # it may only mark a folder
            if siblings := self._folders.get(key.rpartition("/")[0]):
                return key.rpartition("/")[2] not in siblings[1]
            with contextlib.suppress(AccessError):
                return not any(self.listing(key))
        return True

    def _denies_what_is_missing(self, folder: str) -> bool:
        """S3 answers 403 for a missing object if the caller may not list. Asking for a made-up name detects that."""
        with self._lock:
            if folder not in self._hides_missing:
                made_up = Url(self, folder) / uuid.uuid4().hex
                if isinstance(found := self.ask(made_up.key, _meta_by_get), CredentialsError):
                    raise CredentialsError(str(found).replace(str(made_up), str(made_up.parent)))
                self._hides_missing[folder] = isinstance(found, AccessError)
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
    names = (urllib.parse.unquote(name) if web and not ENCODED_SLASH.search(name) else name for name in key.split("/"))
    key = "/".join(name for name in names if name not in ("", "."))
    if ".." in key.split("/"):
        raise BadValueError(f"{path} holds '..', which object stores do not resolve. Give the full path.")
    if (root := f"{scheme}://{host}") not in buckets:
        buckets[root] = Bucket(root, options_for(root, options))
    return Url(buckets[root], key)
