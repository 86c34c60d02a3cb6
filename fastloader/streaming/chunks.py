"""Streams raw text files as chunks of bytes that never split a UTF-8 character."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fastloader.corpus.evidence import sample_every_file
from fastloader.errors import BadValueError, StorageError, check_int
from fastloader.fixed import fixed
from fastloader.io.file import File
from fastloader.io.listing import resolve_shards
from fastloader.io.local import LocalFile
from fastloader.io.paths import Paths
from fastloader.iterators.dataset import Dataset
from fastloader.iterators.stream import StreamIterator
from fastloader.state.compare import State, damaged


class Chunk(NamedTuple):
    shard: int  # an index into `TextChunks.shards`
    data: bytes
    ends_shard: bool


class _Position(NamedTuple):
    epoch: int
    shard: int
    offset: int


def _character_around(data: bytes, at: int) -> tuple[int, int]:
    """Returns the byte range of the character that a cut before `data[at]` would split, or `(at, at)` if none."""
    start = at
    while 0 < start < len(data) and at - start < 3 and data[start] & 0xC0 == 0x80:
        start -= 1
    lead = data[start] if start < at else 0
    size = 0 if not 0xC0 <= lead <= 0xF7 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if start + size <= at:
        return at, at
    end = at
    while end < min(start + size, len(data)) and data[end] & 0xC0 == 0x80:
        end += 1
    return start, end


def content_digest(files: Sequence[File]) -> str:
    """Returns a fingerprint of the files' sizes and samples of their content. Paths and mtimes do not affect it."""
    digest = hashlib.sha256(repr([file.size for file in files]).encode())
    for file in files[:: max(1, len(files) // 16)]:
        for quarter in range(5):
            digest.update(file.read(max(0, file.size - 256) * quarter // 4, 256))
    return digest.hexdigest()[:16]


@dataclass
class _ChunkReader:
    """Reads the chunk at any position. It has no position of its own, so one serves all iterators of a dataset."""

    files: list[LocalFile]
    chunk_bytes: int
    start_offset: int

    @cached_property
    def evidence(self) -> str | None:
        try:
            return sample_every_file(self.files)
        except StorageError:  # the position can still be saved, and `next` raises this if it needs the file
            return None

    def start(self) -> _Position:
        """Returns the position of `start_offset`, moved forward to a character boundary."""
        offset = self.start_offset
        for shard, file in enumerate(self.files):
            if offset < file.size or offset == 0:
                before = min(offset, 3)
                _, end = _character_around(file.read(offset - before, before + 4), before)
                return _Position(0, shard, offset - before + end)
            offset -= file.size
        return _Position(1, 0, 0)

    def read(self, position: _Position) -> tuple[Chunk, _Position]:
        """Returns the chunk at `position`, and the position of the next chunk."""
        epoch, shard, offset = position
        data = self.files[shard].read(offset, self.chunk_bytes + 3)
        start, end = _character_around(data, min(self.chunk_bytes, len(data)))
        data = data[: start or end]
        if offset + len(data) < self.files[shard].size:
            return Chunk(shard, data, False), _Position(epoch, shard, offset + len(data))
        epochs, next_shard = divmod(shard + 1, len(self.files))
        return Chunk(shard, data, True), _Position(epoch + epochs, next_shard, 0)


@fixed("shards")
class TextChunks(Dataset):
    """Yields `(shard, data, ends_shard)`. Concatenating the chunks of a shard gives its exact bytes.

    Args:
        paths: files and globs, as accepted by `resolve_shards`.
        chunk_bytes: the maximum size of a chunk. It is exceeded only if a single character is longer.
        start_offset: the byte at which the first epoch starts, counted across all shards.
        loop: repeat the shards forever.
        prefetch: read one chunk ahead on a thread.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        chunk_bytes: int = 1 << 20,
        start_offset: int = 0,
        loop: bool = False,
        prefetch: bool = True,
    ) -> None:
        super().__init__()
        self.shards = resolve_shards(paths)
        files = [LocalFile.at(path) for path in self.shards]
        chunk_bytes = check_int("chunk_bytes", chunk_bytes)
        total = sum(file.size for file in files)
        start_offset = check_int(f"start_offset (the shards have {total} bytes in total)", start_offset, 0, total)
        if loop and total == 0:
            raise BadValueError(f"Every shard is empty ({self.shards[0]}, ...), so loop=True would never yield text.")
        self._reader, self._loop, self._prefetch = _ChunkReader(files, chunk_bytes, start_offset), loop, prefetch
        settings = {"chunk_bytes": chunk_bytes, "start_offset": start_offset}
        self._identity = {"stream": "TextChunks", "shards": content_digest(files), **settings}

    def __iter__(self) -> "_ChunkIterator":
        return _ChunkIterator(self._reader, self._identity, loop=self._loop, prefetch=self._prefetch)


class _ChunkIterator(StreamIterator):
    def __init__(self, reader: _ChunkReader, identity: State, *, loop: bool, prefetch: bool) -> None:
        self._reader, self._identity, self._loop, self._position = reader, identity, loop, reader.start()
        self._pool = ThreadPoolExecutor(1, "fastloader-chunks") if prefetch else None
        self._ahead: Future[tuple[Chunk, _Position]] | None = None
        super().__init__()

    def _has_more(self) -> bool:
        return self._loop or self._position.epoch == 0

    def _advance(self) -> Chunk:
        if not self._has_more():
            raise StopIteration
        ahead, self._ahead = self._ahead, None
        chunk, self._position = ahead.result() if ahead else self._reader.read(self._position)
        if self._pool and self._has_more():
            self._ahead = self._pool.submit(self._reader.read, self._position)
        return chunk

    def _settings(self) -> State:
        return dict(self._identity)

    def _evidence(self) -> str | None:
        return self._reader.evidence

    def _encode(self, position: _Position) -> State:
        return position._asdict()

    def _restore(self, encoded: State) -> None:
        position, files = _Position(**encoded), self._reader.files
        if position.shard >= len(files) or position.offset > files[position.shard].size:
            raise damaged("TextChunks")
        self._position, self._ahead = position, None

    def _survives_fork(self) -> bool:
        return not (self._started and self._pool)

    def _release(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
