"""The connection to one bucket or web host: how obstore is set up, and what its errors mean.

obstore's messages quote the server's reply and the signed URL, and either can hold credentials. So no error here
repeats or chains one. Only a status, an error code or a known phrase is taken from it.
"""

import hashlib
import os
import re
import time
import weakref
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from fastloader.errors import (
    AccessError,
    BadTypeError,
    BadValueError,
    ChangedError,
    ForkError,
    MissingFileError,
    OutageError,
    StorageError,
)

STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore", "https": "HTTPStore", "http": "HTTPStore"}

# A silent connection is dropped and retried after 5 s, and a request is given up after 40 s of failures.
_CLIENT_OPTIONS = {"read_timeout": timedelta(seconds=5), "timeout": timedelta(minutes=5)}
_RETRY_CONFIG = {
    "max_retries": 100,
    "retry_timeout": timedelta(seconds=40),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=3), "base": 2},
}

_STATUS = re.compile(r"status code: ([345]\d\d)((?: [A-Z][a-z]+)*)")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_CAUSES = re.compile(
    "connection refused|connection reset|timed ?out|dns error|certificate|redirect without location|"
    "non-partial response|range request not supported|error decoding response body|incomplete ?(?:message|body)",
    re.IGNORECASE,
)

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


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))}


def _wants_http(scheme: str, options: Mapping[str, Any]) -> bool:
    settings = {**_environment(), **options, **(options.get("config") or {})}
    return scheme == "http" or any(
        (re.search("endpoint|base_url", name, re.I) and str(value).startswith("http://"))
        or (name.lower().endswith("allow_http") and str(value).lower() in ("true", "1"))
        for name, value in settings.items()
    )


def _check_values(scheme: str, options: Mapping[str, Any]) -> None:
    """Refuses a value that cannot go into a URL or a header, since obstore would panic on it."""
    prefix = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}.get(scheme, " ")
    variables = {name: value for name, value in _environment().items() if name.startswith(prefix)}
    for name, value in {**variables, **options, **(options.get("config") or {})}.items():
        if not isinstance(value, str) or not value:
            continue
        if re.search("(key_id|access_key|token|region|endpoint|_url|account_name)$", name, re.I) and re.search(
            r"[^!-~]", value
        ):
            raise BadValueError(f"The value of {name} holds a space, a line break or a non-ASCII character. Remove it.")
        if re.search("(?<!use_fabric_)(endpoint|endpoint_url|base_url)$", name, re.I) and not re.match(
            "https?://", value
        ):
            raise BadValueError(f"The value of {name} must start with https:// or http://.")


def _without_secrets(message: str, options: Mapping[str, Any]) -> str:
    """Returns the first line of obstore's complaint about the options, with their values removed."""
    for value in *options.values(), *_environment().values():
        if isinstance(value, Mapping):
            message = _without_secrets(message, value)
        elif isinstance(value, str) and len(value) > 3:
            message = message.replace(value, "...")
    return message.strip().partition("\n")[0].rstrip(".")


class Client:
    """`store` is the obstore object for `root`, such as `s3://bucket`. Get one with `connect`.

    `bulk_store` has separate connections, for large reads. A connection keeps a buffer of 400 kB after a large read,
    which would add up over the hundreds of connections that small reads open.
    """

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        import obstore.store

        scheme, _, name = root.partition("://")
        self.root, self.can_list = root, not scheme.startswith("http")
        _check_values(scheme, options)
        try:
            client_options = {"allow_http": _wants_http(scheme, options), **_CLIENT_OPTIONS}
            keywords = {
                **options,
                "client_options": {**client_options, **(options.get("client_options") or {})},
                "retry_config": {**_RETRY_CONFIG, **(options.get("retry_config") or {})},
            }
            make = getattr(obstore.store, STORES[scheme])
            self.store, self.bulk_store = (make(name if self.can_list else root, **keywords) for _ in range(2))
            return
        except Exception as error:
            reason = _without_secrets(str(error), options)
        raise BadValueError(
            f"Cannot connect to {root} with storage_options {sorted(options)}: {reason}. "
            f"Check their names and types against obstore.store.{STORES[scheme]}. Times are timedelta objects."
        )

    def explain(self, url: object, error: BaseException, *, writing: bool = False) -> StorageError:
        """Returns our error for one of obstore's. Raise it outside the `except` block, so that the two do not chain."""
        text, kind = str(error), type(error).__name__
        status, code, cause = _STATUS.search(text), _CODE.search(text), _CAUSES.search(text)
        number = int(status[1]) if status else None
        reason = ", ".join(filter(None, [status and status[1] + status[2], code and code[1]]))
        reason = reason or (cause[0].lower() if cause else kind)
        if number == 404 or isinstance(error, FileNotFoundError):
            return MissingFileError(f"{url} does not exist ({reason}). Check the URL.")
        if number in (401, 403) or kind in ("PermissionDeniedError", "UnauthenticatedError"):
            return AccessError(
                f"Access to {url} was denied ({reason}). Check the credentials in storage_options or the "
                f"environment, and that they may {'write, delete, ' * writing}read and list this path."
            )
        if number in (412, 416) or kind == "PreconditionError":
            return replaced(url)
        if "non-partial" in reason or "range request" in reason:
            return StorageError(f"The server of {url} ignores Range requests. Use one that supports them.")
        if reason == "certificate":
            return StorageError(
                f"The TLS certificate of {url} is not trusted. For a private authority, pass its PEM text as "
                "storage_options={'client_options': {'root_certificate': ...}}."
            )
        if (number is not None and number < 500 and number not in (408, 429)) or "redirect" in reason:
            return StorageError(f"The request for {url} was refused ({reason}). Check the region and the endpoint.")
        failure = OutageError(
            f"{url} could not be {'written' if writing else 'read'}, even with retries ({reason}). Check the "
            "network, the endpoint and the credentials (a public bucket needs skip_signature=True), then try again."
        )
        failure.time = time.monotonic()
        return failure


def replaced(url: object) -> StorageError:
    return ChangedError(f"{url} was replaced or changed after it was opened. Open the corpus again.")


def check_options(options: object) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise BadTypeError(f"storage_options must be a dict of keywords, but is a {type(options).__name__}.")
    return {name: value for name, value in options.items() if value is not None}


def connect(root: str, options: Mapping[str, Any]) -> Client:
    """Returns the one client for this bucket and these options, so that connections and access tokens are reused."""
    check_process(root)
    key = hashlib.sha256(repr((root, options, _environment())).encode()).hexdigest()
    if (client := _clients.get(key)) is None:
        client = _clients[key] = Client(root, options)
    return client
