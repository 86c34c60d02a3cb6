"""Recognises files that are plainly not tokens, by their first bytes.

Any bytes are valid tokens, so each pattern here is long enough that real ids all but never match it.
"""

import codecs
import re
import struct

HEAD_BYTES = 1024
POINTER, TEXT, ARROW = "a Git LFS or git-annex pointer", "text", "an Arrow file"

_SIGNATURES = {
    POINTER: rb"version https://(?:git-lfs|hawser)\.|(?:\.\./|/)*(?:\.git/)?annex/objects/",
    "gzip data": rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\x02\x04][\0-\x13\xff]",
    "zstd data": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\0\0\0",
    "xz data": rb"\xfd7zXZ\0",
    "bzip2 data": rb"BZh[1-9]1AY&SY",
    "LZ4 data": rb"\x04\x22\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]",
    "a zip archive, as torch.save and np.savez write": rb"PK\x03\x04[\0-\x3f]\0",
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a tar archive": rb".{257}ustar[\0 ][0 ]",
    "a Parquet file": rb"PAR1\x15",
    ARROW: rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0\0\0\x0a\0",
    "an HDF5 file": rb"\x89HDF\r\n",
    "an SQLite database": rb"SQLite format 3",
    "a safetensors file": rb'.{4}\0{4}\{"[ -~]{6}',
    "a pickle": rb"\x80[\x04\x05]\x95.{3}\0{5}[(\]}\x8c]",
    "a PDF file": rb"%PDF-\d\.",
    "an image": rb"\x89PNG\r\n|\xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)",
    "a Megatron index": rb"MMIDIDX\0",
    "a NumPy file with a damaged header": rb".{10,12}\{'descr': ",
}
_SIGNATURE = re.compile(b"|".join(b"(%b)" % pattern for pattern in _SIGNATURES.values()), re.DOTALL)
_ERROR_PAGE = re.compile(rb"\s*(?:<\?xml[^>]*>\s*<Error>|<!doctype html|<html)", re.IGNORECASE)
_MAX_PAGE_BYTES = 1 << 16  # a larger file that starts with a web page may be a crawl
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")


def _is_text(head: bytes) -> bool:
    # A short run of neighbouring uint16 ids can be all printable, but then their upper bytes hardly vary.
    if len(head) < 12 or _CONTROL.search(head) or len(set(head[1::2])) < 4:
        return False
    try:
        codecs.utf_8_decode(head)  # allows a character that is cut off at the end
    except UnicodeDecodeError:  # another encoding needs more evidence
        return len(head) >= 256 and head.count(b" ") > len(head) // 16
    return True


def _has_llmc_layout(head: bytes, size: int) -> bool:
    """Whether the third int32 counts the tokens after a header whose remainder is zeros."""
    if size <= HEAD_BYTES:
        return False
    (n_tokens,) = struct.unpack_from("<I", head, 8)
    return size - HEAD_BYTES in (2 * n_tokens, 4 * n_tokens) and not any(head[12:])


def identify(head: bytes, size: int) -> str | None:
    """What a file of `size` bytes that starts with `head` is, or None if it may be tokens."""
    if match := _SIGNATURE.match(head):
        return list(_SIGNATURES)[(match.lastindex or 0) - 1]
    if _has_llmc_layout(head, size):
        return "an llm.c file with a damaged or unknown magic number"
    if size <= _MAX_PAGE_BYTES and _ERROR_PAGE.match(head):
        return "a web page or a server's error message"
    return TEXT if _is_text(head) else None
