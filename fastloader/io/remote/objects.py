"""One version of one object, with the reading methods of a local `File`."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import ChangedError, MissingFileError
from fastloader.io.remote.client import Client, replaced
from fastloader.io.remote.fetching import MAX_GAP, fetch_each, fetch_into

_HEAD_BYTES = 1024  # every format looks at the start of a file, so it is fetched once
_SMALL = 1 << 19  # a smaller reply may be a slice of the HTTP client's buffer, and would keep all of that alive

_base_lock, _next_base = threading.Lock(), 0


def _reserve(size: int) -> int:
    """Numbers for an object's bytes, far enough from the next object's that no request is merged across them."""
    global _next_base
    with _base_lock:
        base, _next_base = _next_base, _next_base + size + MAX_GAP + 1
    return base


def _version(meta: Mapping[str, Any]) -> tuple[int, object]:
    """The size, and the ETag or else the modification time. Listings and replies may quote an ETag differently."""
    tag = meta["e_tag"]
    return meta["size"], tag.removeprefix("W/").strip('"') if tag else meta["last_modified"].replace(microsecond=0)


class RemoteFile:
    """One version of an object. Reading it after it was replaced is an error.

    `label` tells this version from others in any process: an ETag, a time, or a manifest's checksum. The version is the
    one that the first read finds, unless the file comes from `described`.
    """

    def __init__(self, client: Client, key: str, path: Any, size: int, label: object) -> None:
        self._client, self._key, self._label = client, key, label
        self.path, self.size, self.base = path, size, _reserve(size)
        self._version: tuple[int, object] | None = None
        self._condition: dict[str, str] = {}
        self._head: bytes | None = None

    @staticmethod
    def described(client: Client, key: str, path: Any, meta: Mapping[str, Any]) -> "RemoteFile":
        """Pinned to the version in a listing or in the reply to a HEAD request."""
        file = RemoteFile(client, key, path, *_version(meta))
        file._pin(meta)
        return file

    def _pin(self, meta: Mapping[str, Any]) -> None:
        tag, self._version = meta["e_tag"], _version(meta)
        self._condition = {"if_match": tag} if tag and not tag.startswith("W/") else {}  # weak tags never match

    def __repr__(self) -> str:
        """Keys the cache of derived indexes."""
        return f"RemoteFile({self.path}, {(self.size, self._label)})"

    async def get(self, offset: int, size: int) -> NDArray[np.uint8]:
        try:
            options = {"range": (offset, offset + size), **self._condition}
            store = self._client.store if size < _SMALL else self._client.bulk_store
            reply = await store.get_async(self._key, options=options)
            if self._version is None and reply.meta["size"] == self.size:
                self._pin(reply.meta)
            # Checked here too, because a web server may ignore If-Match.
            if _version(reply.meta) == self._version:
                data = np.frombuffer(await reply.bytes_async(), np.uint8)
                if len(data) == size:
                    return data.copy() if size < _SMALL else data
            failure = replaced(self.path)
        except Exception as error:
            failure = self._client.explain(self.path, error)
        if self._version is None and isinstance(failure, MissingFileError | ChangedError):
            problem = "does not exist" if isinstance(failure, MissingFileError) else f"does not have {self.size} bytes"
            raise type(failure)(
                f"{self.path} {problem}, which contradicts the manifest. Copy the whole folder again or, if the corpus "
                "was prepared again, open it again."
            )
        if isinstance(failure, MissingFileError):
            raise MissingFileError(f"{self.path} was deleted after it was opened. Restore it.")
        raise failure

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes."""
        stop = self.size if size is None else min(offset + size, self.size)
        if stop > _HEAD_BYTES:
            return self._fetch(offset, stop).tobytes()
        if self._head is None:
            self._head = self._fetch(0, min(_HEAD_BYTES, self.size)).tobytes()
        return self._head[offset:stop]

    def read_whole(self) -> bytes:
        """In one request."""
        return fetch_each(self, [(0, self.size)])[0].tobytes() if self.size else b""

    def map(self) -> NDArray[np.uint8]:
        """The whole object, in memory."""
        return self._fetch(0, self.size)

    def _fetch(self, start: int, stop: int) -> NDArray[np.uint8]:
        fetch_into(self, start, out := np.empty(max(0, stop - start), np.uint8))
        return out
