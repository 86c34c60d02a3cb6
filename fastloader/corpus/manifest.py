"""The names of the files in a prepared folder, and `manifest.json`, which describes them."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fastloader.errors import MAX_COUNT, BadValueError, file_errors
from fastloader.io.paths import AnyPath

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test")
TOKENS, OFFSETS, MASK, ORIGINS = ".bin", ".offsets.npy", ".mask", ".origins.parquet"  # suffixes of a split's files
SHARDS = "shards"  # the folder of a sharded corpus's files
SHARD_TOKENS = ".tokens"  # not .bin, so that a folder of shards is not mistaken for a corpus of bare tokens
COLUMN = ".column"  # a file in SHARDS with part of an attached column, in either layout
OFFSETS_HEADER_BYTES = 128
WORK = ".unfinished"  # the working folder of an unfinished run
REPLACING = "replacing"  # a marker in WORK, present while the finished files are being moved into place
_SUFFIXES = OFFSETS, MASK, ORIGINS
SPLIT_FILES = [split + suffix for split in SPLITS for suffix in (TOKENS, *_SUFFIXES)]
OWN_FOLDER = re.compile(rf"{SHARDS}|tokenizer-[0-9a-f]{{16}}")
NAMED_BY_CONTENT = re.compile(
    rf"{SHARDS}/[0-9a-f]{{32}}({'|'.join(map(re.escape, (SHARD_TOKENS, COLUMN, *_SUFFIXES)))})"
    r"|tokenizer-[0-9a-f]{16}/[^/]+"
)

_DTYPES = ("uint8", "uint16", "uint32", "int32")
_VERSION_1_FIELDS = {"format", "format_version", "dtype", "tokenizer", "vocab_size", "eos_id", "bos_id"}
_VERSION_1_FIELDS |= {"has_loss_mask", "split_by", "splits", "skipped"}


def is_own_file(name: str) -> bool:
    """Whether `prepare` would have written a file of this path within its output folder."""
    is_fixed = name in (MANIFEST, *SPLIT_FILES) or name.startswith(f"{WORK}/")
    return is_fixed or bool(NAMED_BY_CONTENT.fullmatch(name))


@dataclass(frozen=True)
class Split:
    """The counts of one split.

    In a corpus that is not sharded, the split has its own files, and `checksums` has the SHA-256 of each. In a sharded
    corpus, it is a range of the concatenated shards, which starts at `first_document` and `first_token`.
    """

    n_documents: int
    n_tokens: int
    n_skipped: int
    checksums: dict[str, str]
    n_bytes: int | None = None
    first_document: int = 0
    first_token: int = 0


@dataclass(frozen=True)
class ShardEntry:
    """What the manifest records of one shard. `sizes` and `checksums` have an entry for each file's suffix.

    A worker that starts in the middle of a file counts lines from there. `lines_before` makes them absolute.
    """

    name: str
    n_documents: int
    n_tokens: int
    n_bytes: int
    sizes: dict[str, int]
    checksums: dict[str, str]
    lines_before: int = 0

    def file_name(self, suffix: str) -> str:
        return f"{SHARDS}/{self.name}{suffix}"


@dataclass(frozen=True)
class Manifest:
    """What `prepare` wrote. `skipped` and `altered` count by reason, and `split_by` is the method really used."""

    dtype: str
    tokenizer: str | None
    vocab_size: int | None
    eos_id: int | None
    bos_id: int | None
    has_loss_mask: bool
    split_by: str
    splits: dict[str, Split]
    skipped: dict[str, int]
    format_version: int = FORMAT_VERSION
    _: dataclasses.KW_ONLY
    altered: dict[str, int] = field(default_factory=dict)
    vocabulary: str | None = None
    tokenizer_files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each, by its path in the folder
    columns: dict[str, str] | None = None  # the type of each kept column; None if not even origins are stored
    inputs: list[dict[str, Any]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    shards: list[ShardEntry] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = [f"{name} {s.n_documents:,} documents, {s.n_tokens:,} tokens" for name, s in self.splits.items()]
        parts.append(
            f"{self.dtype} of {self.tokenizer or 'no recorded tokenizer'}" + ", with a loss mask" * self.has_loss_mask
        )
        counts = {"skipped": self.skipped, "altered": self.altered}
        parts += [f"{sum(own.values()):,} {name}" for name, own in counts.items() if own]
        return f"<Manifest: {'; '.join(parts)}>"

    def to_json(self) -> str:
        fields = {"format": "fastloader", **vars(self), "splits": {k: vars(v) for k, v in self.splits.items()}}
        shards = [vars(shard) for shard in fields.pop("shards")]
        fields["checksum"] = _checksum({**fields, "shards": shards})
        listed = ",".join(f"\n    {json.dumps(shard)}" for shard in shards)  # a line each, as there may be thousands
        return json.dumps(fields, indent=2).removesuffix("\n}") + f',\n  "shards": [{listed}]\n}}\n'

    def parts_of(self, split: Split) -> Iterator[tuple[ShardEntry, range, range]]:
        """Yields each shard that a split overlaps, with the shard's documents and tokens that are in the split."""
        document, token = split.first_document, split.first_token  # counted from the start of the current shard
        for shard in self.shards:
            if documents := range(max(document, 0), min(document + split.n_documents, shard.n_documents)):
                yield shard, documents, range(max(token, 0), min(token + split.n_tokens, shard.n_tokens))
            document, token = document - shard.n_documents, token - shard.n_tokens

    def checksums(self) -> dict[str, str]:
        """The SHA-256 of every file but the manifest, by its path in the folder."""
        found = {name: digest for split in self.splits.values() for name, digest in split.checksums.items()}
        found |= {s.file_name(suffix): digest for s in self.shards for suffix, digest in s.checksums.items()}
        return found | self.tokenizer_files


def _checksum(fields: dict[str, Any]) -> str:
    """Hashes the values and not the text, so that an editor or Git may change the white space."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _check_version_1(manifest: Manifest) -> None:
    """Version 1 has no checksum of its own, so each value is checked."""
    counts = [n for split in manifest.splits.values() for n in (split.n_documents, split.n_tokens, split.n_skipped)]
    counts += [n for n in (manifest.vocab_size, manifest.eos_id, manifest.bos_id) if n is not None]
    digests = [digest for split in manifest.splits.values() for digest in split.checksums.values()]
    suffixes = TOKENS, OFFSETS, *[MASK] * (manifest.has_loss_mask is True)
    valid = {
        "a count or id": all(type(n) is int and 0 <= n <= MAX_COUNT for n in [*counts, *manifest.skipped.values()]),
        "dtype": manifest.dtype in _DTYPES,
        "tokenizer": isinstance(manifest.tokenizer, str | None),
        "has_loss_mask": isinstance(manifest.has_loss_mask, bool),
        "splits": "train" in manifest.splits and manifest.splits.keys() <= set(SPLITS),
        "a checksum": all(isinstance(digest, str) for digest in digests),
        "the list of files": all(
            split.checksums.keys() == {name + suffix for suffix in suffixes} for name, split in manifest.splits.items()
        ),
    }
    if wrong := [name for name, is_valid in valid.items() if not is_valid]:
        raise ValueError(f"{wrong[0]} is not valid")


@functools.lru_cache(maxsize=2)  # opening a corpus looks at its manifest more than once
def _parse(path: str, text: bytes) -> Manifest | None:
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.get("format") != "fastloader":
            return None
        if (version := fields["format_version"]) in (1, FORMAT_VERSION):
            if version != 1 and fields.pop("checksum") != _checksum(fields):
                raise ValueError("its content does not match its checksum")
            if version == 1 and (later := fields.keys() - _VERSION_1_FIELDS):
                raise ValueError(f"version 1 has no field {min(later)!r}")
            del fields["format"]
            fields["splits"] = {name: Split(**split) for name, split in fields["splits"].items()}
            manifest = Manifest(**{**fields, "shards": [ShardEntry(**shard) for shard in fields.get("shards", ())]})
            if version == 1:
                _check_version_1(manifest)
            return manifest
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadValueError(f"{path} is damaged ({error}). Restore it, or prepare the corpus again.") from None
    raise BadValueError(
        f"{path} has format version {version!r}, and this release reads up to {FORMAT_VERSION}. Upgrade fastloader."
    )


def read_manifest(folder: AnyPath) -> Manifest | None:
    """Returns the folder's manifest, or None if it has no `manifest.json` that fastloader wrote."""
    path = folder / MANIFEST
    if not path.is_file():
        return None
    with file_errors(path):
        return _parse(str(path), path.read_bytes())


def unfinished(folder: AnyPath) -> BadValueError:
    return BadValueError(
        f"{folder} is an unfinished corpus: it has no {MANIFEST}. Run the same prepare command or write_corpus call "
        "again to finish it or, if this is a copy, copy that file too."
    )
