"""Tokens with no header, as nanoGPT writes them. Any file could pass for this, so its first bytes are checked."""

from typing import Any

import numpy as np

from fastloader.corpus.formats import foreign
from fastloader.corpus.shard import Hints, Shard
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile, AnyPath

FORMAT = "bare"

_NOT_TOKENS = {".txt", ".jsonl", ".json", ".csv", ".parquet", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".pkl", ".npz"}
_NOT_TOKENS |= {".md", ".html", ".tsv", ".yaml", ".yml"}
_BEYOND_VOCABULARIES = 1 << 21
_OVERRIDE = "If it really is tokens of this dtype, pass check_tokens=False."


def check_name(path: AnyPath, hints: Hints) -> None:
    if hints.check_tokens and hints.dtype is None and path.suffix.lower() in _NOT_TOKENS:
        raise BadValueError(f"{path} is not a token file. Turn text into tokens with `fastloader prepare`.")


def _check_kind(file: AnyFile, head: bytes, dtype: np.dtype[Any] | None) -> str | None:
    """Refuses what is not tokens. A byte-level corpus may hold anything, so for that it returns a warning."""
    kind = foreign.identify(head, file.size)
    # As 32-bit ids, a small file may start like a small chunk that was cut short. Then only its name can tell.
    may_be_ids = dtype is not None and dtype.itemsize == 4 and not foreign.CHUNK_NAME.fullmatch(file.path.name)
    if kind is None and file.size < foreign.promised_size(head) >= _BEYOND_VOCABULARIES * may_be_ids:
        kind = foreign.LITDATA
    if kind is None:
        check_name(file.path, Hints(dtype, check_tokens=True))
    bytewise = dtype is not None and dtype.itemsize == 1
    if kind is None or (kind == foreign.TEXT and bytewise):
        return None
    remedy = {
        **foreign.CONTAINERS,
        foreign.POINTER: "Fetch its content, with `git lfs pull` or `git annex get`.",
        foreign.TEXT: "Leave it out, turn it into tokens with `fastloader prepare`, or pass dtype='uint8' for bytes.",
        foreign.ARROW: "If save_to_disk wrote it, open its folder. Otherwise convert it with `fastloader prepare`.",
    }.get(kind, "Leave it out, or unpack, convert or download it again.")
    message = f"{file.path} is {kind}, not tokens. {remedy} {_OVERRIDE}"
    if bytewise and kind not in (foreign.POINTER, *foreign.CONTAINERS):
        return message
    raise BadValueError(message)


def _whole(raw: bytes, dtype: str) -> Any:
    """Returns the bytes as an array, without any incomplete item at the end."""
    return np.frombuffer(raw, dtype, len(raw) // int(dtype[-1]))


def _looks_like_int64(raw: bytes, size: int) -> bool:
    """Whether the bytes, read as int64, all fit int32. Looking at each sixth byte rules out most files at once."""
    if size % 8 or raw[5::8].strip(b"\0\xff"):
        return False
    ids = _whole(raw, "<i8")
    return bool(np.array_equal(ids, ids.astype(np.int32)))


def _looks_like_uint32(raw: bytes, size: int) -> bool:
    """Whether every second uint16 is near zero, as the upper halves of wider ids would be."""
    if size % 4 or size < 16 or raw[3::4].strip(b"\0"):
        return False
    low, high = _whole(raw, "<u2").reshape(-1, 2).max(axis=0)
    return bool(high == 0 < low or (high < 16 and low > 255))


def _check_default_width(file: AnyFile, head: bytes, check_tokens: bool) -> None:
    """Even without `check_tokens`, a file that looks wider is not taken for uint16 unless the caller says so."""
    if file.size % 4 or file.size < 16:
        return
    raw = head + file.read(file.size // 16 * 8, foreign.HEAD_BYTES) if file.size > len(head) else head
    int64 = _looks_like_int64(raw, file.size)
    if check_tokens and int64 and _varies(raw, "<i8"):
        raise _is_int64(file, "uint16")
    if _looks_like_uint32(raw, file.size):
        wider = "int64" if int64 else "uint32"
        raise BadValueError(
            f"{file.path} does not record its width, and looks like {wider}: every second uint16 is near zero. "
            f"Pass dtype='{wider}', or dtype='uint16' if that is right."
        )


def _varies(raw: bytes, dtype: str) -> bool:
    """Whether there are enough different ids to overrule the caller. Zeros and padding fit any width."""
    return len(set(_whole(raw, dtype).tolist())) >= 8


def _is_int64(file: AnyFile, dtype: object) -> BadValueError:
    return BadValueError(
        f"{file.path} does not record its width, and looks like int64: as {dtype}, at least every second id would be "
        f"0. Pass dtype='int64'. {_OVERRIDE}"
    )


def check_given_width(file: AnyFile, head: bytes, size: int, dtype: np.dtype[Any]) -> str | None:
    """Refuses a width that is plainly wrong, and returns a warning for one that is probably wrong.

    `head` is the start of `size` bytes of tokens.
    """
    width, other = dtype.itemsize, None
    if width < 8 and _looks_like_int64(head, size) and _varies(head, "<i8"):
        raise _is_int64(file, dtype)
    if width < 4 and _looks_like_uint32(head, size) and not head[2::4].strip(b"\0\1\2\3") and _varies(head, "<u4"):
        other = "at least every second id is near zero. Pass dtype='uint32'"
    elif width < 2 and not head[1::2].strip(b"\0") and _varies(head, "<u2"):
        other = "every second id is 0. Pass dtype='uint16'"
    elif dtype == np.int16 and len(set((ids := _whole(head, "<i2"))[ids < 0].tolist())) > 2:
        other = "it has many negative ids. Pass dtype='uint16'"
    elif width > 2:
        ids = _whole(head, f"<{dtype.kind}{width}")
        large = ids[ids >= _BEYOND_VOCABULARIES]
        if 4 * len(large) > len(ids) and len(set((large >> 4 * width).tolist())) > 2:
            other = f"it has ids such as {large.max():,}. Pass a narrower dtype, such as 'uint{4 * width}'"
    return other and f"{file.path} does not look like {dtype}: {other}. {_OVERRIDE}"


def describe(format: str, file: AnyFile, hints: Hints, stored: np.dtype[Any] | None = None, **rest: Any) -> Shard:
    """Returns the shard of a headerless file. Its dtype is `stored` (from a sidecar), `hints.dtype` or uint16."""
    dtype, head = stored or hints.dtype, file.read(0, foreign.HEAD_BYTES)
    doubt = _check_kind(file, head, dtype) if hints.check_tokens else None
    if dtype is None:
        _check_default_width(file, head, hints.check_tokens)
    elif stored is None and hints.check_tokens:
        doubt = doubt or check_given_width(file, head, file.size, dtype)
    dtype = dtype or np.dtype(np.uint16)
    if file.size % dtype.itemsize:
        raise BadValueError(
            f"{file.path} has {file.size} bytes, which is not a whole number of {dtype} tokens. "
            "Pass the right dtype=, or copy the file again if it was cut short."
        )
    return Shard(format, file, dtype, file.size // dtype.itemsize, doubt=doubt, **rest)
