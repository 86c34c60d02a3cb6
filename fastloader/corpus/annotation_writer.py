"""Writes a folder of columns shard by shard, from any number of processes that never wait for each other.

Every file appears whole or not at all, in this order: the plan, a shard's columns, then the record that lists them.
The process that finds a record for every shard writes `annotations.json`, and deletes the working folder. So a process
may be killed at any moment, and any other may find the working folder gone.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from fastloader.corpus.annotations import (
    ANNOTATIONS,
    FILES,
    PLAN,
    WORK,
    Annotations,
    corpus_record,
    file_name,
    store_entries,
)
from fastloader.corpus.columns import Kind
from fastloader.corpus.contents import Contents
from fastloader.errors import BadValueError, ExistsError, StorageError
from fastloader.io.folders import folder_at
from fastloader.io.remote.fetching import in_parallel
from fastloader.state.fingerprint import Fingerprint, listed


def _described(kinds: Mapping[str, Kind]) -> dict[str, str]:
    return {name: f"{kind.dtype}{list(kind.shape)}" for name, kind in sorted(kinds.items())}


class AnnotationWriter:
    """Refuses a folder that was begun with other `settings`, or for another corpus.

    `shards` is as in `Annotations`. A folder that was already begun keeps its own, so read them from `plan`.
    """

    def __init__(
        self,
        out: Any,
        storage_options: Mapping[str, Any],
        contents: Contents,
        settings: dict[str, Any],
        shards: Sequence[tuple[int, int]],
    ) -> None:
        self._out, self._contents = folder_at(out, WORK, storage_options), contents
        self._work, self.plan = self._out / WORK, Annotations(settings, corpus_record(contents), {}, list(shards))
        files, folders = self._out.listing()
        foreign = sorted(name for name in {*files, *folders} - {ANNOTATIONS, FILES} if not name.startswith("."))
        if not self._join() and foreign:
            raise ExistsError(f"out is {self._out.path}, which already holds {foreign[0]}. Give a new folder.")

    def _stored(self) -> Annotations | None:
        """The finished folder's list, or else the plan. That is read first, since it goes once the list is there."""
        texts = {f"{WORK}/{PLAN}": self._work.read(PLAN), ANNOTATIONS: self._out.read(ANNOTATIONS)}
        name = f"{WORK}/{PLAN}" if texts[ANNOTATIONS] is None else ANNOTATIONS
        return None if (text := texts[name]) is None else Annotations.parse(self._out.path / name, text)

    def _join(self) -> bool:
        """Checks the folder's plan against ours, and adopts it. Returns whether the folder has one."""
        if (stored := self._stored()) is None:
            return False
        changes = Fingerprint(stored.settings, {}).differences(Fingerprint(self.plan.settings, {}))
        if differences := list(changes) or stored.corpus_differences(self._contents):
            raise BadValueError(
                f"{self._out.path} was begun with other data or settings: {listed(differences)}. Restore those to "
                "finish it, or give a new folder."
            )
        self.plan = stored
        return True

    @contextlib.contextmanager
    def _unless_finished(self) -> Iterator[None]:
        """Ignores a failure that came from another process deleting the working folder."""
        try:
            yield
        except StorageError:
            if self._out.read(ANNOTATIONS) is None:
                raise

    def _plan_digest(self) -> str:
        return hashlib.sha256(dataclasses.replace(self.plan, checksums=[]).to_json()).hexdigest()

    def _finished(self, numbers: Sequence[int]) -> dict[int, dict[str, str]]:
        """The checksums of those of these shards whose files are all there."""
        names: dict[str, int] = {}
        with self._unless_finished():
            names = self._work.listing()[0]
        recorded = [i for i in numbers if f"{i}.json" in names]
        texts = in_parallel(lambda i: self._work.read(f"{i}.json"), recorded, 32 if self._out.is_remote else 1)
        self._join()  # afterwards, since the records are deleted only once `annotations.json` lists them
        digest, sizes = self._plan_digest(), (self._out / FILES).listing()[0]
        found = [(i, self.plan.checksums[i]) for i in numbers if self.plan.checksums]
        for i, text in zip(recorded, texts, strict=True):
            with contextlib.suppress(ValueError, LookupError, TypeError):  # a damaged record's shard is done again
                found.append((i, json.loads(text or "")[digest]))
        return {
            i: checksums
            for i, checksums in found
            if all(sizes.get(file_name(own)) == self.plan.n_bytes(name, i) for name, own in checksums.items())
        }

    def unfinished(self, numbers: Sequence[int]) -> list[int]:
        finished = self._finished(numbers)
        return [i for i in numbers if i not in finished]

    def check_kinds(self, kinds: Mapping[str, Kind]) -> None:
        if self.plan.kinds and _described(kinds) != _described(self.plan.kinds):
            raise BadValueError(
                f"{self._out.path} was begun with the columns {_described(self.plan.kinds)}, but now they are "
                f"{_described(kinds)}. Restore those to finish it, or give a new folder."
            )

    def write(self, shard: int, columns: Mapping[str, tuple[Kind, NDArray[Any]]]) -> None:
        """Stores all the columns of one shard. Each array has the shard's entries, in its kind's dtype and shape."""
        kinds, shards = {name: kind for name, (kind, _) in columns.items()}, self.plan.shards
        self._out.create()
        with self._unless_finished():
            if not self._join():
                self.plan = dataclasses.replace(self.plan, kinds=kinds)
                self._work.write(PLAN, self.plan.to_json(), durable=True)
            elif self.plan.shards != shards:
                raise BadValueError(f"Another run cut {self._out.path} into other shards. Run this one again.")
        self.check_kinds(kinds)
        arrays = [array for _, array in columns.values()]
        checksums = dict(zip(columns, in_parallel(lambda a: store_entries(self._out, a), arrays, 4), strict=True))
        (self._out / FILES).sync()
        # Keyed by the plan, since two runs with other settings may both have found the folder empty.
        record = json.dumps({self._plan_digest(): checksums}, sort_keys=True)
        self._work.write(f"{shard}.json", record.encode(), durable=True)
        with self._unless_finished():  # with that record, another process may already have finished the folder
            self._work.sync()

    def finish(self) -> None:
        """Completes the folder if every shard is stored, by whichever process."""
        numbers = range(len(self.plan.shards))
        if len(finished := self._finished(numbers)) < len(numbers):
            return
        if (checksums := [finished[i] for i in numbers]) != self.plan.checksums:
            with self._unless_finished():
                self._out.create()
                self._out.write(
                    ANNOTATIONS, dataclasses.replace(self.plan, checksums=checksums).to_json(), durable=True
                )
                self._out.sync()
        self._work.remove()
