"""The folder of a run in progress, and the step that makes its result the corpus.

Nothing in the output folder is touched until the new files are whole. Then the old manifest goes, the
files are renamed into place, and the new manifest comes last. A run killed in between leaves a folder that
says it is unfinished, with all its parts, and the same command finishes it.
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Workspace:
    def __init__(self, out: Path, overwrite: bool) -> None:
        self._out, self._overwrite, self._work = out, overwrite, out / layout.WORK
        self.parts, self.staged, self._marker = self._work / "parts", self._work / "new", self._work / layout.REPLACING
        self._lock = self._work / "lock"
        if not self._work.exists():  # else the files may be a killed run's own, which only `commit` can tell
            self._refuse_to_replace()

    def _refuse_to_replace(self) -> None:
        names = [layout.MANIFEST] if self._marker.exists() else [layout.MANIFEST, *_FILES]
        if not self._overwrite and (present := [name for name in names if (self._out / name).exists()]):
            raise ExistsError(
                f"{self._out} already holds {present[0]}. Choose another folder, or pass overwrite=True (--overwrite)."
            )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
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
                keep = self._marker.exists() or any(self.parts.iterdir())
                shutil.rmtree(self.staged if keep else self._work, ignore_errors=True)
                raise
        shutil.rmtree(self._work, ignore_errors=True)

    def commit(self, manifest: layout.Manifest) -> None:
        current, new = self._out / layout.MANIFEST, self.staged / layout.MANIFEST
        new.write_text(manifest.to_json())
        _sync(new)
        if not (current.exists() and current.read_bytes() == new.read_bytes()):  # equal: killed while tidying up
            self._refuse_to_replace()
        self._marker.touch()
        current.unlink(missing_ok=True)
        _sync(self._out)
        for name in _FILES:
            if (self.staged / name).exists():
                (self.staged / name).replace(self._out / name)
            else:
                (self._out / name).unlink(missing_ok=True)
        _sync(self._out)
        new.replace(current)
        _sync(self._out)
