"""Opens an input file as bytes or text, in any supported compression and encoding, and reports bad data."""

import builtins
import codecs
import contextlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

from fastloader.corpus.spelling import Names, bare_name
from fastloader.errors import FastloaderError
from fastloader.io.file import File
from fastloader.text.readers.archives import COMPRESSED_SUFFIXES, decompressed

MAX_RECORD = 1 << 26  # characters
MAX_DEPTH = 200
_SAMPLE_ALL, _SAMPLE_EVERY = 32, 101

IDS_REMEDY = "Token ids must be in a field at the record's top level, named 'input_ids'"
STREAMING_REMEDY = (
    "Open MDS or LitData tokens with fl.open_corpus. For text, pass the records of its StreamingDataset to fl.prepare"
)
PAIRS_REMEDY = (
    "For preference pairs, pass preferences=True (--preferences), and for their text chat=True or mask_prompt=True"
)
SURROGATE = re.compile("[\ud800-\udfff]")
_ONE_ENCODING = "That option applies to every file, so if they differ, convert the odd ones to UTF-8, as with iconv"


class Fault(Exception):
    """A record that cannot be used. If it is skipped, the manifest counts it under `reason`.

    A reader yields a `Fault` if it can continue with the next record, and raises one if the rest of the file is
    unreadable. A `harmless` one holds no data, and is always skipped.
    """

    def __init__(self, reason: str, detail: str, line: int | None = None, *, harmless: bool = False) -> None:
        super().__init__(reason, detail, line)
        self.reason, self.detail, self.line, self.harmless = reason, detail, line, harmless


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


def has_sides(columns: Any) -> bool:
    """Whether the columns include both sides of a preference pair, such as `chosen` or `chosen_messages`."""
    return all(any(side in bare_name(name) for name in columns) for side in ("chosen", "rejected"))


def unknown_schema(columns: Any, text_fields: Sequence[str]) -> Fault:
    names, remedy = list(columns), "Name the text column with text_field= (--text-field)"
    if has_sides(names) and "chosen" not in text_fields:
        remedy = PAIRS_REMEDY
    elif any(name in Names(names) and name not in text_fields for name in ("messages", "conversations")):
        remedy = "For conversations, pass chat=True (--chat). For text, name its column with text_field= (--text-field)"
    elif "input_ids" in Names(names) and "messages" in text_fields:
        remedy = "To store input_ids as they are, remove chat=True or mask_prompt=True"
    elif {"shards", "version"} <= set(names) or {"chunks", "config"} <= set(names):  # their index.json
        remedy = STREAMING_REMEDY
    elif any(name in Names(("ids", "tokens", "token_ids")) for name in names):
        remedy += f". {IDS_REMEDY}"
    return Fault("unknown schema", f"found the columns {names}, but expected one of {list(text_fields)}. {remedy}")


class TableRow(dict[str, Any]):
    """A row that the `datasets` library read. Its objects may have None for keys that only other rows have."""


class Wanted(NamedTuple):
    """Which fields of a record a reader must return.

    Attributes:
        text: the fields that may hold the record's text.
        others: further fields to read.
        sample_rest: read every field of the sampled records, to measure the text that is left unread.
        instead: the fields to read from a table that has none of `text`, but has `instead[0]`.
        as_json: fields whose Parquet and Arrow values are converted to what JSON would give.
        may_be_flag: tells by its name a further field to read, which may say what to learn.
    """

    text: tuple[str, ...]
    others: tuple[str, ...]
    sample_rest: bool
    instead: tuple[str, ...] = ()
    as_json: tuple[str, ...] = ()
    may_be_flag: Callable[[str], bool] | None = None

    def among(self, columns: Sequence[str]) -> "Wanted":
        """Returns what to read from a table with these columns, in their spelling."""
        text, others, present = Names(self.text), self.others, Names(columns)
        if self.instead and self.instead[0] in present and not any(name in present for name in text):
            text, others = Names(self.instead[:1]), (*self.instead[1:], *others)
        others = Names((*others, *(name.partition(".")[0] for name in others)))
        flags = (
            filter(self.may_be_flag, columns) if self.may_be_flag and (not self.instead or text != self.text) else ()
        )
        return self._replace(
            text=tuple(name for name in columns if name in text) or tuple(text),
            others=(*(name for name in columns if name in others), *flags),
        )


def sample_weight(line: int) -> int:
    """How many records this one stands for when unread text is measured. It is 0 for most."""
    return 1 if line <= _SAMPLE_ALL else _SAMPLE_EVERY * (line % _SAMPLE_EVERY == 0)


class OpenInput:
    """An open input file. The reader keeps `line` up to date, so that errors can name the line.

    Attributes:
        span: only the records that start in these bytes are wanted. None for all.
        counts_from_span: `line` is 1 at the start of the span, not of the file.
        covered_bytes: the size of the part of the file whose records are read.
        hints: warnings about the file, by kind.
    """

    def __init__(self, file: File, raw: io.BufferedReader, span: range | None, encoding: str | None) -> None:
        self.name, self.size, self.span, self._raw, self.given_encoding = file.name, file.size, span, raw, encoding
        self.line, self.counts_from_span, self.covered_bytes = 1, False, file.size if span is None else len(span)
        self.hints: dict[str, str] = {}
        stream = decompressed(raw)
        self.compressed = stream is not raw
        self.bytes = io.BufferedReader(cast(Any, stream), 1 << 16) if self.compressed else raw

    @property
    def bytes_read(self) -> int:
        position = self._raw.tell() if not self._raw.closed and self._raw.seekable() else 0
        return position if self.span is None else min(max(0, position - self.span.start), len(self.span))

    @cached_property
    def head(self) -> builtins.bytes:
        """The first bytes, decompressed. Use this before reading from `bytes`, which moves past them."""
        return self.bytes.peek(4)[: 1 << 16]

    @cached_property
    def encoding(self) -> str:
        """The encoding that a byte-order mark shows, or else the one that was given, or else UTF-8."""
        if (detected := json.detect_encoding(self.head)) in ("utf-16", "utf-32", "utf-8-sig"):  # only for a mark
            return detected
        return "utf-8-sig" if self.given_encoding in (None, "utf-8") else self.given_encoding

    @property
    def is_utf8(self) -> bool:
        return self.encoding == "utf-8-sig"

    @property
    def _is_wide(self) -> bool:
        return self.encoding.startswith(("utf-16", "utf-32"))

    def first_text(self) -> str:
        """Returns the start of the text, from which to tell its format. It also checks the encoding."""
        start = self.head[:256]
        in_first_line = 0 in start.lstrip(b"\r\n").partition(b"\n")[0]  # a later hole is one bad record
        if not self._is_wide and in_first_line and start.count(0) * 3 > len(start) > 3:
            raise Fault(
                "invalid UTF-8",
                "the file is binary, or UTF-16 with no byte-order mark. Save it as UTF-8, name its encoding with "
                "encoding='utf-16-le' (--encoding)",
            )
        if not (self.is_utf8 or self._is_wide or self.head.isascii()):
            with contextlib.suppress(UnicodeDecodeError):
                if not codecs.getincrementaldecoder("utf-8")().decode(self.head).isascii():
                    self.hints["encoding"] = (
                        f"{self.name} looks like UTF-8, but was read as {self.encoding}, and other files may have been "
                        f"too. If it is UTF-8, remove encoding=. {_ONE_ENCODING}."
                    )
        return self.head[:4096].decode(self.encoding, "ignore").lstrip()

    def text(self) -> io.TextIOWrapper:
        """Returns the file as text, without its byte-order mark and with every line ending converted to `\\n`.

        Bytes that the encoding lacks do not raise here. Check what you read with `decoding_fault`.
        """
        # Keep a reference, because a TextIOWrapper closes its file when it is garbage collected.
        self._text = io.TextIOWrapper(
            self.bytes, self.encoding, "surrogatepass" if self._is_wide else "surrogateescape"
        )
        self._text._CHUNK_SIZE = 1 << 16  # type: ignore[attr-defined]
        return self._text

    def decoding_fault(self, text: str, line: int) -> Fault | None:
        """Returns a `Fault` if `text`, which starts at `line`, was decoded from invalid bytes."""
        if self._is_wide or not (has_surrogate(text) and (match := SURROGATE.search(text))):
            return None
        name = "UTF-8" if self.is_utf8 else self.encoding
        remedy = (
            "Name the encoding, as in encoding='cp1252' (--encoding cp1252)" if self.is_utf8 else "Correct encoding="
        )
        detail = f"byte 0x{ord(match[0]) - 0xDC00:02x} is not {name}. {remedy}. {_ONE_ENCODING}"
        return Fault(f"invalid {name}", detail, line + text.count("\n", 0, match.start()))


@contextlib.contextmanager
def open_input(file: File, span: range | None, encoding: str | None) -> Iterator[OpenInput]:
    """Opens a file. Decompression and decoding errors while it is open are raised as a `Fault`."""
    with file.stream(span.stop if span else None) as raw:
        opened = OpenInput(file, raw, span, encoding)
        try:
            if file.name.lower().endswith(COMPRESSED_SUFFIXES) and not opened.compressed and len(opened.head) < 10:
                raise EOFError("The file is too short to be an archive")
            if opened.head.startswith(b"version https://git-lfs") and file.size < 1024:
                raise Fault("Git LFS pointer", "the file only points to its content. Run `git lfs pull`")
            yield opened
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, FastloaderError):  # not bad data
                raise
            reason = (
                "truncated or damaged archive" if opened.compressed or isinstance(error, EOFError) else "damaged file"
            )
            raise Fault(reason, f"{error}. Copy the file again", opened.line) from error
        except UnicodeError as error:
            raise Fault(f"invalid {opened.encoding}", f"{error}. Save the file as UTF-8", opened.line) from error
