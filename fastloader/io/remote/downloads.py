"""Reads an object whose server ignores Range requests, through a temporary file that grows as far as it is read."""

import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fastloader.errors import StorageError, file_errors
from fastloader.io.remote.failures import replaced
from fastloader.io.remote.urls import Meta, Url

_CHUNK_BYTES = 1 << 20


class Download:
    """Thread-safe. `is_wanted` says whether a reply is of the right version. Get one with `download_of`."""

    def __init__(self, url: Url, is_wanted: Callable[[Meta], bool]) -> None:
        self._url, self._is_wanted, self._lock = url, is_wanted, threading.Lock()
        self._chunks: Iterator[Any] | None = None
        with self._disk_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def _disk_errors(self) -> Any:
        return file_errors(tempfile.gettempdir(), f"{self._url} is copied here. Free some space, or set TMPDIR.")

    def _next_chunk(self, store: Any, key: str) -> Any:
        chunks, self._chunks = self._chunks, None  # after a failure, the only way on is from the start
        if chunks is None:
            if not self._is_wanted((reply := store.get(key)).meta):
                return replaced(self._url)
            chunks = iter(reply.stream(_CHUNK_BYTES))
            self._file.seek(0)
        chunk = next(chunks, None)
        self._chunks = chunks
        return replaced(self._url) if chunk is None else chunk

    def read(self, start: int, stop: int) -> bytes:
        with self._lock, self._disk_errors():
            while os.fstat(self._file.fileno()).st_size < stop:
                chunk = self._url.bucket.ask(self._url.key, self._next_chunk, purpose="download")
                if isinstance(chunk, StorageError):
                    raise chunk
                chunks, self._chunks = self._chunks, None  # likewise if the disk is full
                self._file.write(chunk)
                self._file.flush()
                self._chunks = chunks
            return os.pread(self._file.fileno(), stop - start, start)


_lock = threading.Lock()
_in_use: "weakref.WeakValueDictionary[str, Download]" = weakref.WeakValueDictionary()
_latest: deque[Download] = deque(maxlen=1)  # kept, because a worker's next task is often in the same file


def download_of(url: Url, label: object, is_wanted: Callable[[Meta], bool]) -> Download:
    """Returns the download of the version that `label` names, which all readers in this process use."""
    with _lock:
        _latest.append(_in_use.get(key := f"{url} {label}") or Download(url, is_wanted))
        return _in_use.setdefault(key, _latest[0])
