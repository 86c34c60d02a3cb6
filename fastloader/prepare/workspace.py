"""The working folder of a run, and the commit that makes its files the corpus.

Existing output is not touched until the new files are complete, and the manifest is written last. Shards and stored
tokenizers are named by their content, so for a sharded corpus that one write is the whole commit. Other corpora have
fixed file names such as `train.bin`, so the old manifest is deleted before those are replaced. If a run is killed just
then, the folder is marked unfinished and keeps all its work, and running the same command again completes it.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fastloader.corpus import manifest as prepared
from fastloader.corpus.formats.native import ATTACHED, column_file
from fastloader.errors import BadValueError, ExistsError, StorageError, file_errors
from fastloader.io.folders import DISK_REMEDY, Folder, fsync

FINISHED, RUNNING = "finished", "running"  # the subfolders in which tasks report

_OWNER, _STOPPED = "owner", b" wants no more tasks"


class Stopped(StorageError):
    """The working folder is no longer this run's."""


@dataclass(frozen=True)
class Run:
    """The folders that a worker uses. It writes shards below `home`. `token` marks `work` as belonging to this run."""

    out: Folder
    work: Folder
    home: Folder
    sharded: bool
    token: bytes

    def check_owner(self, *, wants_tasks: bool = True) -> None:
        """Raises `Stopped` if another run has taken the folder or, with `wants_tasks`, if this run has stopped."""
        if self.work.read(_OWNER) not in (self.token, self.token + _STOPPED * (not wants_tasks)):
            raise Stopped(
                f"Another run has taken over {self.work.path.parent}, or a worker cannot see it. Run one at a time, "
                "and give all workers that folder at the same path, or write to a bucket."
            )


class Workspace:
    """The calling process's hold on the output folder. Work inside `opened`, and end with `commit`."""

    def __init__(self, out: Folder, *, overwrite: bool, sharded: bool) -> None:
        self._out, self._overwrite, self._work = out, overwrite, out / prepared.WORK
        self.run = Run(out, self._work, out if sharded else self._work, sharded, uuid.uuid4().hex.encode())
        # If a working folder exists, the output may come from a killed run of the same command. Only `commit` can tell,
        # so it checks then.
        if prepared.WORK not in out.listing()[1]:
            self._check_overwrite()

    def _check_overwrite(self) -> None:
        if self._overwrite:
            return
        names = [prepared.MANIFEST, *(prepared.SPLIT_FILES if self._work.read(prepared.REPLACING) is None else ())]
        if present := sorted(self._out.listing()[0].keys() & set(names), key=names.index):
            raise ExistsError(
                f"{self._out.path} already contains {present[0]}. "
                "Choose another folder, or pass overwrite=True (--overwrite)."
            )

    @contextlib.contextmanager
    def opened(self, files: Mapping[str, bytes]) -> Iterator[Run]:
        """Takes over the working folder, and puts `files` there for the workers.

        Removes it afterwards, unless a failed run left work to reuse.
        """
        work = self._work
        with work.locked():
            work.write(_OWNER, self.run.token)
            try:
                for name, data in files.items():
                    work.write(name, data)
                yield self.run
            except BaseException:
                with contextlib.suppress(StorageError):
                    self._give_up()
                raise
            with self._tidying():
                self._work.remove()

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        """Once the corpus is complete, a file that cannot be deleted is no reason to fail."""
        try:
            yield
        except StorageError as error:
            logging.getLogger("fastloader").warning(
                "%s is complete, but files that it does not need are left in it. %s", self._out.path, error
            )

    def stop_workers(self) -> None:
        """Tells tasks to stop when they start or next report. This run keeps the working folder."""
        with contextlib.suppress(StorageError):
            self.run.check_owner()
            self._work.write(_OWNER, self.run.token + _STOPPED)

    def _give_up(self) -> None:
        self.run.check_owner(wants_tasks=False)
        if not ((self._work / FINISHED).listing()[0] or self._work.read(prepared.REPLACING) is not None):
            self._work.remove()
        else:
            self._work.discard_drafts()

    def _named_by_content(self, folders: list[str]) -> dict[str, int]:
        """Returns the size of each shard and tokenizer file in these subfolders of the output, from any run."""
        sizes = {f"{own}/{name}": n for own in folders for name, n in (self._out / own).listing()[0].items()}
        return {name: size for name, size in sizes.items() if prepared.NAMED_BY_CONTENT.fullmatch(name)}

    def _holds_sharded_corpus(self) -> bool:
        with contextlib.suppress(BadValueError):
            return bool((old := prepared.read_manifest(self._out.path)) and old.shards)
        return False

    def _replace_splits(self, staged: Path, manifest: bytes) -> None:
        with file_errors(staged, DISK_REMEDY):  # first, so that a full disk leaves the old corpus whole
            (staged / prepared.MANIFEST).write_bytes(manifest)
            fsync(staged / prepared.MANIFEST)
        self._work.write(prepared.REPLACING, b"")
        if not self._holds_sharded_corpus():
            self._out.delete([prepared.MANIFEST])
        self._sync()
        for name in prepared.SPLIT_FILES:
            if (staged / name).exists():
                self._out.move_in(staged / name, name, durable=False)
            else:
                self._out.delete([name])
        self._sync()
        self._out.move_in(staged / prepared.MANIFEST, prepared.MANIFEST, durable=False)

    def _sync(self) -> None:
        (self._out / prepared.SHARDS).sync()
        self._out.sync()

    def commit(self, manifest: prepared.Manifest, files: Mapping[str, bytes], staged: Path | None) -> None:
        """Publishes the corpus. `files` are the tokenizer's. `staged` has the splits' files if it is not sharded."""
        out, text = self._out, manifest.to_json().encode()
        folders = list(filter(prepared.OWN_FOLDER.fullmatch, out.listing()[1]))
        present = self._named_by_content(folders)
        self.run.check_owner(wants_tasks=False)
        # An identical manifest means that the last run was killed after its commit, while it was cleaning up.
        if out.read(prepared.MANIFEST) != text:
            self._check_overwrite()
        sizes = {shard.file_name(suffix): size for shard in manifest.shards for suffix, size in shard.sizes.items()}
        for column in manifest.settings.get(ATTACHED, {}).values():
            sizes |= zip(map(column_file, column["checksums"]), column["sizes"], strict=True)
        for name, size in sizes.items():
            if present.get(name) != size:
                raise StorageError(
                    f"{out.path / name} is missing or incomplete. Check that all workers write to the same place, "
                    "then run it again."
                )
        for name, data in files.items():
            out.write(name, data, durable=True)
        if staged is not None:
            self._replace_splits(staged, text)
        else:
            self._sync()
            out.write(prepared.MANIFEST, text, durable=True)
        self._sync()

        present |= dict.fromkeys(out.listing()[0].keys() & set(prepared.SPLIT_FILES), 0)
        with self._tidying():
            out.delete(sorted(present.keys() - manifest.checksums().keys()))
        for name in folders:
            (out / name).remove_if_empty()
