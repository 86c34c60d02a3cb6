"""The folder in which columns are stored, and its reader. `docs/reference/columns.md` defines the format.

The corpus is cut into shards of whole documents. A shard has one file for each column, named by its content, and
`annotations.json` lists them. That file is written last, so a folder that has it is complete.
"""

import contextlib
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import digest_of
from fastloader.corpus.columns import Column, FileColumn, Kind, Run
from fastloader.corpus.contents import Contents
from fastloader.errors import BadValueError, MissingFileError, file_errors
from fastloader.io.folders import Folder
from fastloader.io.paths import AnyFile, AnyPath, listed_file
from fastloader.state.fingerprint import Fingerprint, listed

FORMAT, FORMAT_VERSION = "fastloader annotations", 1
ANNOTATIONS, FILES = "annotations.json", "columns"
WORK, PLAN = ".annotating", "plan.json"  # the working folder of an unfinished run, and its `Annotations` in there


def file_name(checksum: str) -> str:
    return f"{checksum[:32]}.column"


def store_entries(out: Folder, entries: NDArray[Any]) -> str:
    """Writes one column of one shard, and returns its SHA-256."""
    data = np.ascontiguousarray(entries).reshape(-1).view(np.uint8).data
    name = file_name(checksum := hashlib.sha256(data).hexdigest())
    if not (out / FILES).holds(name, len(data), checksum):
        (out / FILES).write(name, data, durable=True)
    return checksum


def corpus_record(contents: Contents) -> dict[str, Any]:
    """What a folder records of its corpus. It is the same wherever the corpus lies."""
    has_documents = contents.documents is not None
    return {
        "tokens": contents.identity,
        "documents": contents.document_identity() if has_documents else None,
        "documents_without_scan": contents.document_identity(scan=False) if has_documents else None,
        "evidence": Fingerprint({}, contents.evidence).stored_evidence(),
    }


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def kind_to_json(kind: Kind) -> dict[str, Any]:
    fill = np.asarray(kind.fill, kind.dtype).tobytes().hex()  # JSON has no NaN, infinity or complex number
    return {**kind._asdict(), "dtype": kind.dtype.name, "shape": list(kind.shape), "fill": fill}


def kind_from_json(fields: dict[str, Any]) -> Kind:
    import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and the like)

    fill = np.frombuffer(bytes.fromhex(fields["fill"]), fields["dtype"])
    return Kind(fields["per"], fill.dtype, tuple(fields["shape"]), fill.item() or 0, fields["annotated"])


@dataclass(frozen=True)
class Annotations:
    """What `annotations.json` holds.

    Attributes:
        settings: plain JSON that says how the columns were made.
        corpus: from `corpus_record`.
        shards: how many entries each shard has of a document column, and of a token column.
        checksums: for each shard, the SHA-256 of each column's file. Empty in the plan of an unfinished run.
    """

    settings: dict[str, Any]
    corpus: dict[str, Any]
    kinds: dict[str, Kind]
    shards: list[tuple[int, int]]
    checksums: list[dict[str, str]] = field(default_factory=list)

    def n_entries(self, name: str, shard: int) -> int:
        return self.shards[shard][self.kinds[name].per != "document"]

    def n_bytes(self, name: str, shard: int) -> int:
        return self.n_entries(name, shard) * self.kinds[name].width

    def corpus_differences(self, contents: Contents) -> list[str]:
        """How a corpus differs from the recorded one. It is scanned only if it finds its documents in another way."""
        stored, was, now = self.corpus, {**self.corpus["tokens"]}, {**contents.identity}
        if was == now and stored["documents"] is not None:
            contents.require_documents("A folder of annotations")
            if contents.document_identity(scan=False) != stored["documents_without_scan"]:
                was, now = stored["documents"], contents.document_identity()
        evidence = {f"corpus.{key}": value for key, value in contents.evidence.items()}
        recorded = {f"corpus.{key}": value for key, value in Fingerprint.load({}, stored["evidence"]).evidence.items()}
        return list(map(str, Fingerprint(was, recorded).differences(Fingerprint(now, evidence))))

    def to_json(self) -> bytes:
        fields = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "corpus": self.corpus,
            "columns": {name: kind_to_json(kind) for name, kind in sorted(self.kinds.items())},
            "shards": self.shards,
            "checksums": [dict(sorted(own.items())) for own in self.checksums],
        }
        lines = (f'  "{key}": {json.dumps(value)}' for key, value in {**fields, "checksum": _checksum(fields)}.items())
        return b"{\n%s\n}\n" % ",\n".join(lines).encode()

    @staticmethod
    def parse(path: object, text: bytes) -> "Annotations":
        try:
            if (fields := json.loads(text))["format"] != FORMAT:
                raise ValueError("fastloader did not write it")
            if (version := fields["format_version"]) == FORMAT_VERSION:
                if fields.pop("checksum") != _checksum(fields):
                    raise ValueError("its content does not match its checksum")
                kinds = {name: kind_from_json(kind) for name, kind in fields["columns"].items()}
                shards = [(n_documents, n_tokens) for n_documents, n_tokens in fields["shards"]]
                return Annotations(fields["settings"], fields["corpus"], kinds, shards, fields["checksums"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise BadValueError(f"{path} is damaged ({error}). Restore it, or annotate into a new folder.") from None
        raise BadValueError(
            f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. Upgrade fastloader."
        )


def read_annotations(folder: AnyPath) -> Annotations | None:
    """Returns None if `annotate` has stored nothing in the folder. Refuses one that is unfinished."""
    if (path := folder / ANNOTATIONS).is_file():
        with file_errors(path):
            text = path.read_bytes()
        return Annotations.parse(path, text) if FORMAT.encode() in text else None
    with contextlib.suppress(MissingFileError):  # a web server cannot be listed
        if (folder / WORK).is_dir():
            raise BadValueError(
                f"{folder} is unfinished: it has no {ANNOTATIONS}. Wait until annotate has returned on every rank or, "
                "if one was stopped, run it again: finished shards are kept."
            )
    return None


def _listed(folder: AnyPath, size: int, checksum: str) -> AnyFile:
    path, remedy = (
        folder / FILES / file_name(checksum),
        "Copy it again, or call annotate again, which does only its shard.",
    )
    try:
        return listed_file(path, size, checksum)
    except MissingFileError:
        raise MissingFileError(f"{path} is missing. {remedy}") from None
    except BadValueError:
        raise BadValueError(f"{path} does not have the {size} bytes that {ANNOTATIONS} promises. {remedy}") from None


def open_annotations(path: AnyPath, contents: Contents) -> dict[str, Column]:
    """Returns the columns in a folder, which must be complete and belong to this corpus. It reads none of them."""
    if (stored := read_annotations(path)) is None:
        raise MissingFileError(
            f"{path} has no {ANNOTATIONS} that annotate wrote. Give the folder that was its out. To attach a .npy "
            "file, pass {name: path}."
        )
    if differences := stored.corpus_differences(contents):
        raise BadValueError(
            f"{path} was written for another corpus than {contents.name}: {listed(differences)}. Attach it to the "
            "corpus that was annotated, opened in the same way, and take any view afterwards."
        )
    columns: dict[str, Column] = {}
    for name, kind in stored.kinds.items():
        checksums = [own[name] for own in stored.checksums]
        runs = [
            Run(_listed(path, stored.n_bytes(name, i), checksum), 0, n_entries)
            for i, checksum in enumerate(checksums)
            if (n_entries := stored.n_entries(name, i))
        ]
        columns[name] = FileColumn(f"column {name!r} of {path}", kind, runs, digest_of(checksums))
    return columns
