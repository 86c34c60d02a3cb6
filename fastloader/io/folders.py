"""`Folder`: a folder to write to, on a disk or in a bucket. A file in it appears whole or not at all."""

import abc
import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from fastloader.errors import BadValueError, ExistsError, MissingFileError, StorageError, file_errors
from fastloader.io.paths import AnyPath, parse_path
from fastloader.io.remote.client import Client
from fastloader.io.remote.fetching import in_parallel
from fastloader.io.remote.urls import Bucket, Url

DISK_REMEDY = "Free some space or check the permissions, then run it again: finished work is kept."


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Folder(abc.ABC):
    """Names are relative to the folder, and may hold slashes. It can be pickled for a worker. Get one with `folder_at`.

    A file that is written with `durable` survives a power failure, once its folder has been synced.
    """

    path: AnyPath
    is_remote: bool
    report_seconds: float  # how often a running task should report its progress here

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @abc.abstractmethod
    def listing(self) -> tuple[dict[str, int], list[str]]:
        """Returns each file's size by name, and the subfolders' names. Both are empty if the folder does not exist."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None:
        """Returns None if there is no such file."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes | memoryview, *, durable: bool = False) -> None: ...

    @abc.abstractmethod
    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """Makes a temporary local folder, in which to write files for `move_in`."""

    @abc.abstractmethod
    def move_in(self, draft: Path, name: str, *, durable: bool) -> None: ...

    @abc.abstractmethod
    def holds(self, name: str, size: int, checksum: str) -> bool:
        """Whether a file that is named by its content is present and intact."""

    @abc.abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Deletes files, and ignores any that do not exist."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Deletes the folder with everything in it."""

    # A bucket has no locks, drafts, write cache or empty folders, so the rest do nothing there.

    def create(self) -> None:  # noqa: B027
        """Makes the folder writable without `locked`, for writers that share it."""

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Creates the working folder, and refuses if another process is using it."""
        return contextlib.nullcontext()

    def discard_drafts(self) -> None:  # noqa: B027
        """Deletes the files that were left half written."""

    def sync(self) -> None:  # noqa: B027
        """Makes the folder's list of names durable, if the folder exists."""

    def remove_if_empty(self) -> None: ...  # noqa: B027


class LocalFolder(Folder):
    """A file is written in the folder `drafts`, on the same file system, and then renamed."""

    path: Path
    is_remote, report_seconds = False, 1.0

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

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = False) -> None:
        with file_errors(self.path / name, DISK_REMEDY):
            (draft := self.drafts / uuid.uuid4().hex).write_bytes(data)
        self.move_in(draft, name, durable=durable)

    def move_in(self, draft: Path, name: str, *, durable: bool) -> None:
        with file_errors(target := self.path / name, DISK_REMEDY):
            if durable:
                fsync(draft)
            if not target.parent.is_dir():
                target.parent.mkdir(exist_ok=True)
            draft.replace(target)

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

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        import filelock

        with file_errors(out := self.path.parent, "Check that it is a folder that you may write to."):
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "lock").touch()  # so that a permission error is not mistaken for a file system without locks
        with contextlib.ExitStack() as stack:
            try:
                # Forked workers can outlive a killed run. filelock closes the lock in them, so they do not hold it.
                # A soft lock is only a marker file, which a killed run would leave behind.
                stack.enter_context(filelock.FileLock(self.path / "lock", blocking=False, fallback_to_soft=False))
            except filelock.Timeout:
                raise StorageError(f"Another run is writing to {out}. Wait for it, or stop it.") from None
            except OSError:
                pass  # this file system has no locks
            self.discard_drafts()
            self.create()
            yield

    def create(self) -> None:
        with file_errors(self.drafts, DISK_REMEDY):
            self.drafts.mkdir(parents=True, exist_ok=True)

    def discard_drafts(self) -> None:
        shutil.rmtree(self.drafts, ignore_errors=True)

    def sync(self) -> None:
        with file_errors(self.path, DISK_REMEDY):
            if self.path.is_dir():
                fsync(self.path)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()


_recent_client: Client | None = None  # kept, so that a worker's next task reuses the connections


class BucketFolder(Folder):
    is_remote, report_seconds = True, 5.0

    def __init__(self, url: Url) -> None:
        self._url = url

    @property
    def path(self) -> Url:  # type: ignore[override]
        """A new `Url` each time, since a `Bucket` caches listings, and writing makes those stale."""
        return Url(Bucket(self._url.bucket.root, self._url.bucket.options), self._url.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketFolder, (self._url,)

    def __truediv__(self, name: str) -> "BucketFolder":
        return BucketFolder(self._url / name)

    @cached_property
    def _bucket(self) -> Bucket:
        global _recent_client
        options = self._url.bucket.options
        # The server is silent for as long as an upload takes, which the time-out for reads would not allow.
        client_options = {"read_timeout": timedelta(minutes=2), **(options.get("client_options") or {})}
        bucket = Bucket(self._url.bucket.root, {**options, "client_options": client_options})
        _recent_client = bucket.client
        return bucket

    def _ask(self, name: str, request: Callable[[Any, str], Any], *, may_be_missing: bool = True) -> Any:
        """Returns `request(store, key)` for a file, or for the folder if `name` is empty. None means it is missing."""
        key = (self._url / name if name else self._url).key
        answer = self._bucket.ask(key, request, writing=True)
        if may_be_missing and isinstance(answer, MissingFileError):
            return None
        if isinstance(answer, StorageError):
            raise answer
        return answer

    def listing(self) -> tuple[dict[str, int], list[str]]:
        if not (found := self._ask("", lambda store, key: store.list_with_delimiter(key or None))):
            return {}, []
        sizes = {meta["path"].rpartition("/")[2]: meta["size"] for meta in found["objects"]}
        return sizes, [key.rstrip("/").rpartition("/")[2] for key in found["common_prefixes"]]

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._ask(name, lambda store, key: bytes(store.get(key).bytes()))
        return data

    def write(self, name: str, data: bytes | memoryview | Path, *, durable: bool = False) -> None:
        # Parts of 16 MB, four at a time, bound the memory that an upload takes.
        self._ask(name, lambda s, key: s.put(key, data, chunk_size=1 << 24, max_concurrency=4), may_be_missing=False)

    def move_in(self, draft: Path, name: str, *, durable: bool) -> None:
        self.write(name, draft)
        draft.unlink()

    def holds(self, name: str, size: int, checksum: str) -> bool:
        """The size is enough: an upload is atomic, and the name fixes the content."""
        return bool((meta := self._ask(name, lambda store, key: store.head(key))) and meta["size"] == size)

    def delete(self, names: Sequence[str]) -> None:
        if not names:
            return
        folder, root, options = self, self._url.bucket.root, self._url.bucket.options
        if root.startswith("s3:"):  # a store with no bulk delete may answer 501, which obstore would retry
            retry_config = {**options.get("retry_config", {}), "max_retries": 1}
            folder = BucketFolder(Url(Bucket(root, {**options, "retry_config": retry_config}), self._url.key))
            options = {**options, "disable_bulk_delete": True}
        keys = [(self._url / name).key for name in names]
        with contextlib.suppress(StorageError):
            folder._ask("", lambda store, _: store.delete(keys), may_be_missing=False)
            return
        folder = BucketFolder(Url(Bucket(root, options), self._url.key))
        in_parallel(lambda name: folder._ask(name, lambda store, key: store.delete(key)), names, 32)

    def remove(self) -> None:
        files, folders = self.listing()
        for name in folders:
            (self / name).remove()
        self.delete(list(files))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        remedy = "A worker writes each shard here before uploading it. Free some space, or set TMPDIR."
        with file_errors(tempfile.gettempdir(), remedy), tempfile.TemporaryDirectory(prefix="fastloader-") as folder:
            yield Path(folder)


def folder_at(out: Any, work: str, storage_options: Mapping[str, Any]) -> Folder:
    """Returns the folder at a user's path or URL. `work` names the subfolder to lock, in which drafts are kept."""
    if isinstance(path := parse_path(out, "out", storage_options), Url):
        if not path.bucket.client.can_list:
            raise BadValueError(
                f"Cannot write to the web server {path}. Use a folder, or an s3://, gs:// or az:// URL."
            )
        return BucketFolder(path)
    if (path := path.absolute()).is_file():
        raise ExistsError(f"out is the file {path}. Give a folder.")
    return LocalFolder(path, path / work / "drafts")
