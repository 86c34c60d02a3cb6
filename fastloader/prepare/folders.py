"""The folder that `prepare` writes to, on a disk or in a bucket. A file in it appears whole or not at all."""

import abc
import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from fastloader.errors import BadValueError, ExistsError, MissingFileError, file_errors
from fastloader.io.paths import AnyPath, as_path
from fastloader.io.remote.client import Client, check_process, connect
from fastloader.io.remote.urls import Url, parse_url
from fastloader.prepare.token_files import sha256_of

DISK_REMEDY = "Free some space or check the permissions, then run it again: finished work is kept."
DRAFTS = "drafts"


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder(abc.ABC):
    """Names are relative, and may hold slashes. It can be sent to a worker."""

    path: AnyPath
    report_seconds: float  # how often a running task reports its progress here

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @abc.abstractmethod
    def listing(self) -> tuple[dict[str, int], list[str]]:
        """The size of each file by name, and the names of the folders. Both are empty if this one does not exist."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, *, durable: bool = False) -> None: ...

    @abc.abstractmethod
    def move_in(self, source: Path, name: str, *, durable: bool) -> None: ...

    @abc.abstractmethod
    def holds(self, name: str, size: int, checksum: str) -> bool: ...

    @abc.abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Files that do not exist are ignored."""

    @abc.abstractmethod
    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """A temporary local folder, from which files can be moved in."""


class LocalFolder(Folder):
    path: Path
    report_seconds = 1.0

    def __init__(self, path: Path, drafts: Path) -> None:
        self.path, self.drafts = path, drafts

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name, self.drafts)

    def listing(self) -> tuple[dict[str, int], list[str]]:
        with file_errors(self.path):
            paths = list(self.path.iterdir()) if self.path.is_dir() else []
            return {p.name: p.stat().st_size for p in paths if p.is_file()}, [p.name for p in paths if p.is_dir()]

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(MissingFileError), file_errors(self.path / name):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, data: bytes, *, durable: bool = False) -> None:
        with file_errors(self.path / name, DISK_REMEDY):
            (draft := self.drafts / uuid.uuid4().hex).write_bytes(data)
        self.move_in(draft, name, durable=durable)

    def move_in(self, source: Path, name: str, *, durable: bool) -> None:
        with file_errors(target := self.path / name, DISK_REMEDY):
            if durable:
                fsync(source)
            if not target.parent.is_dir():
                target.parent.mkdir(exist_ok=True)
            source.replace(target)

    def holds(self, name: str, size: int, checksum: str) -> bool:
        with contextlib.suppress(OSError):
            return sha256_of(self.path / name) == checksum
        return False

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with file_errors(self.path / name):
                (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with file_errors(self.drafts, DISK_REMEDY), tempfile.TemporaryDirectory(dir=self.drafts) as folder:
            yield Path(folder)


_recent_client: Client | None = None  # kept, so that a worker's tasks share its connections


class BucketFolder(Folder):
    report_seconds = 5.0

    def __init__(self, url: Url) -> None:
        self._url = url

    @property
    def path(self) -> Url:  # type: ignore[override]
        """A new one each time, since a `Url` remembers what it has seen."""
        return Url(self._url.bucket.fresh(), self._url.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketFolder, (self._url,)

    def __truediv__(self, name: str) -> "BucketFolder":
        return BucketFolder(self._url / name)

    @cached_property
    def _client(self) -> Client:
        global _recent_client
        options = self._url.bucket.options
        # The server is silent for as long as an upload takes, which the time-out for reads would not allow.
        client_options = {"read_timeout": timedelta(minutes=2), **(options.get("client_options") or {})}
        _recent_client = connect(self._url.bucket.root, {**options, "client_options": client_options})
        return _recent_client

    def _ask(self, name: str, request: Callable[[Any, str], Any], *, may_be_missing: bool = True) -> Any:
        check_process(url := self._url / name if name else self._url)
        store = self._client.store
        try:
            return request(store, url.key)
        except Exception as error:
            failure = self._client.explain(url, error, writing=True)
        if not (may_be_missing and isinstance(failure, MissingFileError)):
            raise failure

    def listing(self) -> tuple[dict[str, int], list[str]]:
        if not (found := self._ask("", lambda store, key: store.list_with_delimiter(key or None))):
            return {}, []
        sizes = {meta["path"].rpartition("/")[2]: meta["size"] for meta in found["objects"]}
        return sizes, [key.rstrip("/").rpartition("/")[2] for key in found["common_prefixes"]]

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._ask(name, lambda store, key: bytes(store.get(key).bytes()))
        return data

    def write(self, name: str, data: bytes | Path, *, durable: bool = False) -> None:
        # Parts of 16 MB, four at a time, bound the memory that an upload takes.
        self._ask(name, lambda s, key: s.put(key, data, chunk_size=1 << 24, max_concurrency=4), may_be_missing=False)

    def move_in(self, source: Path, name: str, *, durable: bool) -> None:
        self.write(name, source)
        source.unlink()

    def holds(self, name: str, size: int, checksum: str) -> bool:
        """The size is enough: an upload is atomic, and a shard is named by its content."""
        return bool((meta := self._ask(name, lambda store, key: store.head(key))) and meta["size"] == size)

    def delete(self, names: Sequence[str]) -> None:
        if names:
            self._ask("", lambda store, _: store.delete([(self._url / name).key for name in names]))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        remedy = "A worker writes each shard here before uploading it. Free some space, or set TMPDIR."
        with file_errors(tempfile.gettempdir(), remedy), tempfile.TemporaryDirectory(prefix="fastloader-") as folder:
            yield Path(folder)


def folder_at(out: Any, work: str, storage_options: Mapping[str, Any]) -> Folder:
    """`work` is the subfolder that may hold drafts."""
    if (url := parse_url(out, storage_options, {})) is None:
        path = as_path(out, "out").absolute()
        if path.is_file():
            raise ExistsError(f"out is the file {path}. Give a folder.")
        return LocalFolder(path, path / work / DRAFTS)
    if not url.bucket.client.can_list:
        raise BadValueError(f"Cannot write to the web server {url}. Use a folder, or an s3://, gs:// or az:// URL.")
    return BucketFolder(url)
