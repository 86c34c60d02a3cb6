"""The layout of a prepared folder, and the manifest that describes it."""

import dataclasses
import json
from dataclasses import dataclass

from fastloader.corpus.locations import AnyPath
from fastloader.errors import BadValueError, file_errors

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test")
TOKENS, OFFSETS, MASK = ".bin", ".offsets.npy", ".mask"  # suffixes of a split's files
WORK = ".unfinished"  # the working folder of an unfinished run
REPLACING = "replacing"  # a marker in WORK, present while the finished files are being moved into place


@dataclass(frozen=True)
class Split:
    """The counts of one split. `checksums` has the SHA-256 of each of its files."""

    n_documents: int
    n_tokens: int
    n_skipped: int
    checksums: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    """What `prepare` wrote. `skipped` counts by reason, and `split_by` is the method really used."""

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

    def to_json(self) -> str:
        return json.dumps({"format": "fastloader", **dataclasses.asdict(self)}, indent=2) + "\n"


def read_manifest(folder: AnyPath) -> Manifest | None:
    """The folder's manifest, or None if it has none of ours."""
    path = folder / MANIFEST
    if not path.is_file():
        return None
    with file_errors(path):
        text = path.read_bytes()
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.pop("format", None) != "fastloader":
            return None
        if (version := fields["format_version"]) == FORMAT_VERSION:
            splits = {name: Split(**split) for name, split in fields["splits"].items()}
            return Manifest(**{**fields, "splits": splits})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadValueError(f"{path} is damaged ({error}). Restore it, or prepare the corpus again.") from None
    raise BadValueError(
        f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. Upgrade fastloader."
    )


def unfinished(folder: AnyPath) -> BadValueError:
    return BadValueError(
        f"{folder} is an unfinished corpus: it has no {MANIFEST}. Run the same prepare command again to finish it or, "
        "if this is a copy, copy that file too."
    )
