"""The connections to one bucket or web host, as obstore stores."""

import contextlib
import hashlib
import os
import re
import threading
import time
import urllib.parse
import weakref
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

from fastloader.errors import BadTypeError, BadValueError, ForkError, StorageError
from fastloader.io.remote.connections import allowance
from fastloader.io.remote.failures import explain
from fastloader.io.remote.options import STORES, environment, keywords_for, without_secrets
from fastloader.io.remote.profiles import Profile

ENCODED_SLASH = re.compile("%(25)*2F", re.IGNORECASE)  # a name in a web URL that has one is kept as it was written

Purpose = Literal["small", "bulk", "download"]

_lock = threading.RLock()
_clients: "weakref.WeakValueDictionary[str, Client]" = weakref.WeakValueDictionary()
_first_process: int | None = None


def check_process(url: object) -> None:
    """Refuses a forked child. obstore's threads do not survive a fork, so a request would wait for them for ever."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
    elif _first_process != os.getpid():
        raise ForkError(
            f"{url} cannot be read in a forked child of a process that has used an object store. Start workers "
            "with the 'spawn' or 'forkserver' method, or use the Loader's own threads."
        )


class Client:
    """The stores for `root`, such as `s3://bucket`. Get one with `connect`.

    Large reads have a store of their own. A connection keeps a buffer of 400 kB after a large read, which would add up
    over the hundreds of connections that small reads open.

    Attributes:
        gzipped: the keys that are served in ranges only to a client that accepts gzip. Google decompresses an object
            with `Content-Encoding: gzip` for any other client.
    """

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self.root, self._scheme, self._options = root, root.partition("://")[0], options
        self.can_list, self.gzipped = not self._scheme.startswith("http"), set[str]()
        self._keywords = keywords_for(self._scheme, options)
        self._stores: dict[tuple[str, Purpose, bool], Any] = {}  # None for one that was closed to make room
        self._most_idle, self._region = 0, ""
        self.locate("")

    def locate(self, key: str, purpose: Purpose = "small", gzip: bool = False) -> tuple[Any, str]:
        """Returns the store through which to reach an object, and the object's path in that store."""
        base = ""
        if not self.can_list and ENCODED_SLASH.search(key):  # obstore would encode it again, except in a store's URL
            names = key.split("/")
            n = max(i + 1 for i, name in enumerate(names) if ENCODED_SLASH.search(name))
            quoted = (urllib.parse.quote(x, "%+,:=@" if ENCODED_SLASH.search(x) else "+,:=@") for x in names[:n])
            base, key = "/" + "/".join(quoted), "/".join(names[n:])
        if (store := self._stores.get(kind := (base, purpose, gzip))) is None:
            with _lock:
                if (store := self._stores.setdefault(kind, None)) is None:
                    self._share_idle_connections()
                    store = self._stores[kind] = self._make(*kind)
        return store, key

    def _share_idle_connections(self) -> None:
        """A store's limit cannot be changed, so those that have more than their share are closed and made again."""
        clients = {self, *_clients.values()}
        is_small = [purpose == "small" for client in clients for _, purpose, _ in client._stores]
        n_stores = max(is_small.count(True), is_small.count(False))
        share = min(1024, allowance() >> (n_stores - 1).bit_length())
        for client in clients:
            if client._most_idle > share:
                client._stores, client._most_idle = dict.fromkeys(client._stores), share
        self._most_idle = share

    def _make(self, base: str, purpose: Purpose, gzip: bool) -> Any:
        import obstore.store

        try:
            most_idle = self._most_idle // (1 if purpose == "small" else 4)  # fewer large reads run at once
            options = {"pool_max_idle_per_host": str(most_idle), **self._keywords["client_options"]}
            if gzip:
                options["default_headers"] = {**options.get("default_headers", {}), "Accept-Encoding": "gzip"}
            if purpose == "download":
                options["timeout"] = timedelta(days=1)
            name = self.root.partition("://")[2] if self.can_list else self.root + base
            return getattr(obstore.store, STORES[self._scheme])(name, **{**self._keywords, "client_options": options})
        except Exception as error:
            reason = without_secrets(str(error), self._options)
        raise BadValueError(
            f"Cannot connect to {self.root} with storage_options {sorted(self._options)}: {reason}. Check their names "
            f"and types against obstore.store.{STORES[self._scheme]}. Times are timedelta objects. Put options that "
            "are for another store under its scheme, as in {'s3': {...}}."
        )

    def pauses(self, started: float) -> Iterator[float]:
        """Yields the seconds to wait before each retry that obstore leaves to us, within the same limits."""
        config = self._keywords["retry_config"]
        for n in range(config["max_retries"]):
            if time.monotonic() - started < config["retry_timeout"].total_seconds():
                yield min(0.05 * 2 ** min(n, 6), 3)

    def explain(self, url: object, error: BaseException, *, writing: bool = False) -> StorageError:
        """Returns our error for one of obstore's. Raise it outside the `except` block, so that the two do not chain."""
        if isinstance(profile := self._keywords.get("credential_provider"), Profile) and profile.failure:
            return profile.failure
        return explain(url, error, writing, self._region_at)

    def _region_at(self, address: str) -> str:
        """S3 names a bucket's region in a header of any reply, even to an unsigned request. obstore drops it."""
        import http.client
        import urllib.error
        import urllib.request

        if not self._region and self._scheme == "s3" and "proxy_url" not in self._keywords["client_options"]:
            with contextlib.suppress(OSError, http.client.HTTPException):
                try:
                    reply = urllib.request.urlopen(urllib.request.Request(address, method="HEAD"), timeout=5)
                except urllib.error.HTTPError as refusal:
                    reply = refusal
                with reply:
                    self._region = re.sub(r"[^\w-]", "", reply.headers.get("x-amz-bucket-region", ""))
        return self._region


def check_options(options: object) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise BadTypeError(f"storage_options must be a dict of keywords, but is a {type(options).__name__}.")
    return {name: value for name, value in options.items() if value is not None}


def connect(root: str, options: Mapping[str, Any]) -> Client:
    """Returns the one client for this bucket and these options, so that connections and access tokens are reused."""
    check_process(root)
    key = hashlib.sha256(repr((root, options, environment())).encode()).hexdigest()
    with _lock:
        if (client := _clients.get(key)) is None:
            client = _clients[key] = Client(root, options)
    return client
