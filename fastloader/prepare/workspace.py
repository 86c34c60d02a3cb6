"""The working folder of a run, and the commit that moves its files into the output folder.

Existing output is not touched until the new files are complete. The commit then deletes the old manifest, renames the
files into place, and moves the new manifest in last. If a run is killed during the commit, the folder is marked
unfinished and keeps all its parts, and running the same command again completes it.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from fastloader.corpus import manifest as layout
from fastloader.errors import ExistsError, StorageError, file_errors
from fastloader.prepare.parts import DISK_REMEDY

_FILES = [split + suffix for split in layout.SPLITS for suffix in (layout.TOKENS, layout.OFFSETS, layout.MASK)]


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Workspace:
    def __init__(self, out: Path, overwrite: bool) -> None:
        self._out, self._overwrite, self._work = out, overwrite, out / layout.WORK
        self.parts, self.staged = self._work / "parts", self._work / "new"
        self._lock, self._commit_marker = self._work / "lock", self._work / layout.REPLACING
        # If a working folder exists, the output may come from a killed run of the same command. Only `commit` can tell,
        # so it checks then.
        if not self._work.exists():
            self._check_overwrite()

    def _check_overwrite(self) -> None:
        names = [layout.MANIFEST] if self._commit_marker.exists() else [layout.MANIFEST, *_FILES]
        if not self._overwrite and (present := [name for name in names if (self._out / name).exists()]):
            raise ExistsError(
                f"{self._out} already contains {present[0]}. "
                "Choose another folder, or pass overwrite=True (--overwrite)."
            )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Creates and locks the working folder. Removes it afterwards, unless a failed run left work to reuse."""
        import filelock

        with file_errors(self._out, "Check that it is a folder that you may write to."):
            self.parts.mkdir(parents=True, exist_ok=True)
            self._lock.touch()  # so that a permission error is not mistaken for a file system without locks
        with contextlib.ExitStack() as stack:
            try:
                # Forked workers can outlive a killed run. filelock closes the lock in them, so they do not hold it.
                # A soft lock is only a marker file, which a killed run would leave behind.
                stack.enter_context(filelock.FileLock(self._lock, blocking=False, fallback_to_soft=False))
            except filelock.Timeout:
                raise StorageError(f"Another run is writing to {self._out}. Wait for it, or stop it.") from None
            except OSError:
                pass  # this file system has no locks
            try:
                shutil.rmtree(self.staged, ignore_errors=True)
                with file_errors(self.staged, DISK_REMEDY):
                    self.staged.mkdir()
                yield
            except BaseException:
                keep = self._commit_marker.exists() or any(self.parts.iterdir())
                shutil.rmtree(self.staged if keep else self._work, ignore_errors=True)
                raise
        shutil.rmtree(self._work, ignore_errors=True)

    def commit(self, manifest: layout.Manifest) -> None:
        current, new = self._out / layout.MANIFEST, self.staged / layout.MANIFEST
        new.write_text(manifest.to_json())
        _fsync(new)
        # An identical manifest means that the last run was killed after its commit, while it was cleaning up.
        if not (current.exists() and current.read_bytes() == new.read_bytes()):
            self._check_overwrite()
        self._commit_marker.touch()
        current.unlink(missing_ok=True)
        _fsync(self._out)
        for name in _FILES:
            if (self.staged / name).exists():
                (self.staged / name).replace(self._out / name)
            else:
                (self._out / name).unlink(missing_ok=True)
        _fsync(self._out)
        new.replace(current)
        _fsync(self._out)
