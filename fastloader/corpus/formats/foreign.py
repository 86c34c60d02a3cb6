"""Recognises files that are plainly not tokens, by their first bytes.

Any bytes are valid tokens, so each pattern here is long enough that real ids all but never match it.
"""

import codecs
import re
import struct

HEAD_BYTES = 1024
POINTER, TEXT, ARROW = "a Git LFS or git-annex pointer", "text", "an Arrow file"

LITDATA, _TFRECORD = "a LitData chunk", "a TFRecord file"
CHUNK_NAME = re.compile(r"chunk-\d+-\d+\.(.*\.)?bin")  # of LitData
ARRAY_RECORD, _LIT_GPT, _NANOCHAT = "an ArrayRecord file", "a lit-gpt packed file", "a nanochat shard"
# Other loaders' files, which hold tokens among other data, and what to do with each.
CONTAINERS = {
    ARRAY_RECORD: "Turn it into a corpus with `fastloader prepare`.",
    LITDATA: "Pass its folder to fl.open_corpus, with an intact index.json that lists it.",
    _TFRECORD: "Read its examples with TensorFlow or the tfrecord package, and pass fl.prepare a dict for each, with "
    "'text' as a str or 'input_ids' as integers.",
    _LIT_GPT: "Pass its tokens to fl.write_corpus. They are np.fromfile(path, dtype, offset=24), where dtype is uint16 "
    "if byte 15 is 8, and int32 if it is 4.",
    _NANOCHAT: "Pass its rows to fl.write_corpus. They are np.memmap(path, 'uint16', 'r', 256, (rows, length)), where "
    "length and rows are its third and fourth int32. Their targets follow, with 65535 for those not to learn.",
}

_SIGNATURES = {
    ARRAY_RECORD: rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f",
    _LIT_GPT: rb"LITPKDS",
    _NANOCHAT: re.escape(struct.pack("<I", 20260902)) + rb".\0\0\0",
    LITDATA: rb"LDFZ\d\d\0\0",  # compressed in frames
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


def leading_offsets(head: bytes) -> tuple[int, list[int]]:
    """Reads `head` as a uint32 count `n` and `n + 1` sorted offsets, as MDS and LitData files start.

    Returns the byte at which the offsets end, and those of them that `head` holds, or none if they are not sorted.
    """
    n, *offsets = struct.unpack_from(f"<{max(1, len(head) // 4)}I", head.ljust(4, b"\0"))
    offsets = offsets[: n + 1]
    return 4 * (n + 2), offsets if len(offsets) > 1 and offsets == sorted(offsets) else []


def promised_size(head: bytes) -> int:
    """Returns the last offset that `head` holds if it starts as a LitData chunk does, and otherwise 0."""
    end, offsets = leading_offsets(head)
    return offsets[-1] if offsets[:1] == [end] else 0


def _is_litdata(head: bytes, size: int) -> bool:
    """Whether the first item follows the offsets. A few ids can look like that, so then the last must reach the end."""
    end, offsets = leading_offsets(head)
    if offsets[:1] != [end]:
        return False
    is_cut = len(offsets) > 3 and offsets[-1] > size
    return len(offsets) > 8 or offsets[-1] == size or is_cut or head.startswith(b"ARROW1", end)


def _is_tfrecord(head: bytes) -> bool:
    """Whether a 64-bit length is followed by its CRC-32C, rotated and offset as TensorFlow does."""
    if head[4:8] != bytes(4):
        return False
    crc = int.from_bytes(head[:8], "little") ^ 0xFFFFFFFF
    for _ in range(64):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return head[8:12] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def identify(head: bytes, size: int) -> str | None:
    """What a file of `size` bytes that starts with `head` is, or None if it may be tokens."""
    if match := _SIGNATURE.match(head):
        return list(_SIGNATURES)[(match.lastindex or 0) - 1]
    if _is_litdata(head, size):
        return LITDATA
    if _is_tfrecord(head):
        return _TFRECORD
    if _has_llmc_layout(head, size):
        return "an llm.c file with a damaged or unknown magic number"
    if size <= _MAX_PAGE_BYTES and _ERROR_PAGE.match(head):
        return "a web page or a server's error message"
    return TEXT if _is_text(head) else None
