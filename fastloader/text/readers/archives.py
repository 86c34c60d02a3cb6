"""Decompresses gzip, bzip2, xz and zstd. The format is detected from the content, not from the file name."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable
from typing import IO, Any, cast

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_XZ = b"\xfd7zXZ\0"
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # "BZh" alone could be the start of a text file
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a normal frame or a skippable one
_READ_BYTES = io.DEFAULT_BUFFER_SIZE


class _ConcatenatedStreams(io.RawIOBase):
    """Reads all the streams of a bzip2 or xz file.

    `bz2.open` and `lzma.open` report a normal end of file when a later stream is damaged near its start or
    follows zero padding, which xz allows. Like them, this ignores trailing bytes that do not start with `magic`.
    """

    def __init__(self, raw: IO[bytes], new_decompressor: Callable[[], Any], magic: bytes) -> None:
        self._raw, self._new_decompressor, self._magic = raw, new_decompressor, magic
        self._decompressor, self._ended = new_decompressor(), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ended:
            data = b""
            if self._decompressor.eof:
                data = self._start_of_next_stream()
                self._decompressor, self._ended = self._new_decompressor(), not data
            elif self._decompressor.needs_input and not (data := self._raw.read(_READ_BYTES)):
                raise EOFError("Compressed file ended before the end-of-stream marker was reached")
            if output := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(output)] = output
                return len(output)
        return 0

    def _start_of_next_stream(self) -> bytes:
        data: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while len(data) < len(self._magic) and (more := self._raw.read(_READ_BYTES)):
            data = (data + more).lstrip(b"\0")
        return data if self._magic.startswith(data[: len(self._magic)]) else b""


def decompressed(raw: io.BufferedReader) -> IO[bytes]:
    """Returns a stream of all frames that raises if the file is truncated, or `raw` if it is not compressed."""
    head = raw.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(raw))
    if _BZIP2.match(head):
        return io.BufferedReader(_ConcatenatedStreams(raw, bz2.BZ2Decompressor, b"BZh"))
    if head.startswith(_XZ):
        return io.BufferedReader(_ConcatenatedStreams(raw, lzma.LZMADecompressor, _XZ))
    if _ZSTD.match(head):
        import pyarrow

        return cast(IO[bytes], pyarrow.CompressedInputStream(raw, "zstd"))
    return raw
