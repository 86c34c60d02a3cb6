"""Opens an input file as bytes or text, whatever its compression and encoding, and says what is wrong with it."""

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
    """A record that cannot be used. `reason` is what it is counted under.

    A reader yields one to carry on with the next record, and raises one to give up the rest of its file.
    """

    def __init__(self, reason: str, detail: str, line: int | None = None) -> None:
        super().__init__(reason, detail, line)
        self.reason, self.detail, self.line = reason, detail, line


Records = Iterator[tuple[int, Any]]  # each with its line, or its row in a table


def too_large() -> Fault:
    return Fault(
        "record too large", f"a record may have {MAX_RECORD:,} characters, or bytes of JSON Lines, at most. Split it"
    )


def has_surrogate(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode("utf-16-le")  # much faster than a search
        except UnicodeEncodeError:
            return True
    return False


class Source:
    """An open input file. `line` is kept by its reader, and names the place of a fault in the stream."""

    def __init__(self, raw: io.BufferedReader) -> None:
        self.raw, self.line, self.is_utf8 = raw, 1, False
        stream = decompressed(raw)
        self.compressed = stream is not raw
        self.bytes = io.BufferedReader(cast(Any, stream), 1 << 16) if self.compressed else raw

    def text(self) -> io.TextIOWrapper:
        """With no byte-order mark, and every line ending as `\\n`. Pass what is read to `invalid`."""
        head = self.bytes.peek(4)
        detected = json.detect_encoding(head)
        self.is_utf8 = detected not in ("utf-16", "utf-32")  # it returns these two only for a byte-order mark
        encoding = "utf-8-sig" if self.is_utf8 else detected
        if self.is_utf8 and head[:256].count(0) * 3 > len(head[:256]) > 3:
            raise Fault("invalid UTF-8", "it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8")
        # Kept, because a wrapper that is dropped closes its file.
        self._text = io.TextIOWrapper(self.bytes, encoding, "surrogateescape" if self.is_utf8 else "surrogatepass")
        self._text._CHUNK_SIZE = 1 << 16  # type: ignore[attr-defined]
        return self._text

    def invalid(self, text: str, line: int) -> Fault | None:
        """The fault of text that starts at `line`, if its bytes were not UTF-8."""
        if not (self.is_utf8 and has_surrogate(text) and (match := SURROGATE.search(text))):
            return None
        detail = f"byte 0x{ord(match[0]) - 0xDC00:02x} is not UTF-8. Save the file as UTF-8"
        return Fault("invalid UTF-8", detail, line + text.count("\n", 0, match.start()))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Source]:
    with file_errors(path), path.open("rb", buffering=1 << 16) as raw:
        source = Source(cast(io.BufferedReader, raw))
        try:
            if path.suffix.lower() in COMPRESSED_SUFFIXES and not source.compressed and len(source.raw.peek(10)) < 10:
                raise EOFError("It is too short for an archive")
            yield source
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):  # the system failed, not the data
                raise
            reason = (
                "truncated or damaged archive" if source.compressed or isinstance(error, EOFError) else "damaged file"
            )
            raise Fault(reason, f"{error}. Copy the file again", source.line) from error
        except UnicodeDecodeError as error:
            raise Fault(f"invalid {error.encoding}", f"{error.reason}. Save the file as UTF-8", source.line) from error
