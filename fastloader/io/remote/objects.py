"""`RemoteFile`: one version of one object in a bucket or on a web server."""

import asyncio
import contextlib
import io
import threading
import time
import uuid
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints
from fastloader.errors import ChangedError, MissingFileError, StorageError
from fastloader.io.file import File
from fastloader.io.remote.downloads import Download, download_of
from fastloader.io.remote.failures import CutError, NoRangesError, replaced
from fastloader.io.remote.fetching import MAX_GAP, fetch_each, fetch_ranges
from fastloader.io.remote.urls import HEAD_BYTES, Meta, Url

_SMALL = 1 << 19  # a smaller reply may be a slice of the HTTP client's buffer, and would keep all of that alive
_REQUEST_BYTES, _BYTES_AT_ONCE = 2 << 20, 64 << 20  # how `read_into` divides a long read, which bounds its memory

_base_lock, _next_base = threading.Lock(), 0


def _reserve(size: int) -> int:
    """Returns a new object's `base`. The gap after each object keeps requests from being merged across two objects."""
    global _next_base
    with _base_lock:
        base, _next_base = _next_base, _next_base + size + MAX_GAP + 1
    return base


def _version(meta: Meta) -> tuple[int, object]:
    """Returns the size, and the ETag or else the modification time. A listing and a reply may differ in quotes."""
    tag = meta["e_tag"]
    return meta["size"], tag.removeprefix("W/").strip('"') if tag else meta["last_modified"].replace(microsecond=0)


def _has_version(meta: Meta) -> bool:
    return bool(meta["e_tag"] or meta["last_modified"].timestamp())  # obstore reports a missing time as 1970


class RemoteFile(File):
    """Reading it after the object was replaced is an error.

    Args:
        label: identifies the content in every process: an ETag, a time, or a manifest's checksum. If the server
            gives no version, it is random, so that nothing from an earlier opening is reused.
        meta: the version to read, from a listing or a HEAD request. The default is the one that the first read finds.
    """

    is_remote: ClassVar[Literal[True]] = True

    def __init__(self, path: Url, size: int, label: object, meta: Meta | None = None) -> None:
        self.path, self.size, self._label, self._meta = path, size, label, meta
        self.base = _reserve(size)  # see `Readable`
        self._head: bytes | None = None
        self.has_version = meta is None or _has_version(meta)

    @staticmethod
    def at(path: Url) -> "RemoteFile":
        meta = path.describe()
        size, label = _version(meta)
        file = RemoteFile(path, size, label if _has_version(meta) else uuid.uuid4().hex, meta)
        seen, head = path.bucket.heads.get(path.key, (None, b""))
        if seen and _version(seen) == (size, label) and len(head) == min(size, HEAD_BYTES):
            file._head = head
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process needs a new `base`.
        return RemoteFile, (self.path, self.size, self._label, self._meta), {"has_version": self.has_version}

    def __repr__(self) -> str:
        """This is part of the keys of cached indexes."""
        return f"RemoteFile({self.path}, {(self.size, self._label)})"

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def identity(self) -> Hashable:
        return super().identity, self.path.bucket.server

    @property
    def version(self) -> object:
        if self._meta and self.has_version:
            return {key: self._meta[key] for key in ("size", "e_tag", "last_modified")}
        return self._label

    async def _try(self, offset: int, size: int, gzip: bool) -> NDArray[np.uint8] | StorageError:
        client, tag = self.path.bucket.client, self._meta["e_tag"] if self._meta else None
        condition = {"if_match": tag} if tag and not tag.startswith("W/") else {}  # weak tags never match
        store, key = client.locate(self.path.key, "small" if size < _SMALL else "bulk", gzip)
        try:
            reply = await store.get_async(key, options={"range": (offset, offset + size), **condition})
            if self._meta is None and reply.meta["size"] == self.size:
                self._meta = reply.meta
            # The version is checked here too, because a web server may ignore If-Match.
            if self._meta and _version(reply.meta) == _version(self._meta):
                data = np.frombuffer(await reply.bytes_async(), np.uint8)
                if len(data) == size:
                    return data.copy() if size < _SMALL else data
            return replaced(self.path)
        except Exception as error:
            return client.explain(self.path, error)

    async def get(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Makes one request, and more only if it fails. This runs on the event loop of `Fetcher`."""
        client = self.path.bucket.client
        gzip, pauses = self.path.key in client.gzipped, client.pauses(time.monotonic())
        while isinstance(failure := await self._try(offset, size, gzip), StorageError):
            if isinstance(failure, NoRangesError) and not gzip:
                gzip = True
            elif isinstance(failure, CutError) and (pause := next(pauses, None)):
                await asyncio.sleep(pause)
            else:
                break
        else:
            if gzip:
                client.gzipped.add(self.path.key)
            return failure
        if self._meta is None and isinstance(failure, MissingFileError | ChangedError):
            problem = "does not exist" if isinstance(failure, MissingFileError) else f"does not have {self.size} bytes"
            raise type(failure)(
                f"{self.path} {problem}, which contradicts the manifest. Copy the whole folder again or, if the corpus "
                "was prepared again, open it again."
            )
        if isinstance(failure, MissingFileError):
            raise MissingFileError(f"{self.path} was deleted after it was opened. Restore it.")
        raise failure

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        stop = self.size if size is None else min(offset + size, self.size)
        if download := self._download():
            return download.read(min(offset, stop), stop)
        if stop > HEAD_BYTES:
            self.read_into(out := np.empty(max(0, stop - offset), np.uint8), offset)
            return out.tobytes()
        if self._head is None:
            self._head = self.read_each([(0, min(HEAD_BYTES, self.size))]) if self.size else b""
        return self._head[offset:stop]

    def _download(self) -> Download | None:
        """Returns None if the server takes Range requests. Otherwise only `read` and `stream` work, through this."""
        if (ours := self._meta) is None or ours.get("has_ranges", True):
            return None
        return download_of(self.path, (self.size, self._label), lambda meta: _version(meta) == _version(ours))

    @contextlib.contextmanager
    def stream(self, likely_end: int | None = None) -> Iterator[io.BufferedReader]:
        _kept = self._download()  # so that it lasts while other threads read other files
        with super().stream(likely_end) as stream:
            yield stream

    def read_each(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        return b"".join(reply.tobytes() for reply in fetch_each(self, ranges))

    def read_into(self, out: NDArray[Any], offset: int) -> None:
        raw = out.reshape(-1).view(np.uint8)
        for first in range(0, len(raw), _BYTES_AT_ONCE):
            starts = range(first, min(first + _BYTES_AT_ONCE, len(raw)), _REQUEST_BYTES)
            replies = fetch_each(self, [(offset + at, min(_REQUEST_BYTES, len(raw) - at)) for at in starts])
            for at, reply in zip(starts, replies, strict=True):
                raw[at : at + _REQUEST_BYTES] = reply

    @classmethod
    def gather(cls, files: Sequence[Any], which: Ints, offsets: Ints, sizes: Ints) -> NDArray[np.uint8]:
        return fetch_ranges(files, which, offsets, sizes)
