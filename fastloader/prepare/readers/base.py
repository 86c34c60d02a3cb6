"""Opens an input file as bytes or text, in any supported compression and encoding, and reports bad data."""

import contextlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from fastloader.errors import file_errors
from fastloader.prepare.readers.archives import COMPRESSED_SUFFIXES, decompressed

MAX_RECORD = 1 << 26  # characters
MAX_DEPTH = 200

SURROGATE = re.compile("[\ud800-\udfff]")


class Fault(Exception):
    """A record that cannot be used. If it is skipped, the manifest counts it under `reason`.

    A reader yields a `Fault` if it can continue with the next record, and raises one if the rest of the file is
    unreadable.
    """

    def __init__(self, reason: str, detail: str, line: int | None = None) -> None:
        super().__init__(reason, detail, line)
        self.reason, self.detail, self.line = reason, detail, line


Records = Iterator[tuple[int, Any]]  # (line number, record); for Parquet and Arrow, (row number, record)


def too_large() -> Fault:
    return Fault("record too large", f"the limit is {MAX_RECORD:,} characters (bytes, in JSON Lines). Split the record")


def has_surrogate(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode("utf-16-le")  # much faster than a regex search
        except UnicodeEncodeError:
            return True
    return False


class Source:
    """An open input file. The reader keeps `line` up to date, so that errors can name the line."""

    def __init__(self, raw: io.BufferedReader) -> None:
        self.raw, self.line, self.is_utf8 = raw, 1, False
        stream = decompressed(raw)
        self.compressed = stream is not raw
        self.bytes = io.BufferedReader(cast(Any, stream), 1 << 16) if self.compressed else raw

    def text(self) -> io.TextIOWrapper:
        """Returns the file as text, without its byte-order mark and with every line ending converted to `\\n`.

        Invalid UTF-8 does not raise here. Check what you read with `utf8_fault`.
        """
        head = self.bytes.peek(4)
        detected = json.detect_encoding(head)
        self.is_utf8 = detected not in ("utf-16", "utf-32")  # it returns these two only for a byte-order mark
        encoding = "utf-8-sig" if self.is_utf8 else detected
        if self.is_utf8 and head[:256].count(0) * 3 > len(head[:256]) > 3:
            raise Fault("invalid UTF-8", "the file is binary, or UTF-16 with no byte-order mark. Save it as UTF-8")
        # Keep a reference, because a TextIOWrapper closes its file when it is garbage collected.
        self._text = io.TextIOWrapper(self.bytes, encoding, "surrogateescape" if self.is_utf8 else "surrogatepass")
        self._text._CHUNK_SIZE = 1 << 16  # type: ignore[attr-defined]
        return self._text

    def utf8_fault(self, text: str, line: int) -> Fault | None:
        """Returns a `Fault` if `text`, which starts at `line`, was decoded from invalid UTF-8."""
        if not (self.is_utf8 and has_surrogate(text) and (match := SURROGATE.search(text))):
            return None
        detail = f"byte 0x{ord(match[0]) - 0xDC00:02x} is not UTF-8. Save the file as UTF-8"
        return Fault("invalid UTF-8", detail, line + text.count("\n", 0, match.start()))


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Opens `path`. Decompression and decoding errors inside the `with` block are raised as a `Fault`."""
    with file_errors(path), path.open("rb", buffering=1 << 16) as raw:
        source = Source(cast(io.BufferedReader, raw))
        try:
            if path.suffix.lower() in COMPRESSED_SUFFIXES and not source.compressed and len(source.raw.peek(10)) < 10:
                raise EOFError("The file is too short to be an archive")
            yield source
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):  # an operating system error, not bad data
                raise
            reason = (
                "truncated or damaged archive" if source.compressed or isinstance(error, EOFError) else "damaged file"
            )
            raise Fault(reason, f"{error}. Copy the file again", source.line) from error
        except UnicodeDecodeError as error:
            raise Fault(f"invalid {error.encoding}", f"{error.reason}. Save the file as UTF-8", source.line) from error
