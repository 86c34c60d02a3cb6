"""Show what token files hold, how they would pack, and any batch."""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import sys
from typing import Any, cast

import numpy as np

from fastloader.arrays import SCAN_TOKENS
from fastloader.cli.arguments import add_storage_options
from fastloader.cli.report import ends_of, render, render_annotations
from fastloader.corpus import Corpus, contents_of, description, open_corpus
from fastloader.corpus.annotations import FILES, FORMAT, Annotations, file_name, read_annotations
from fastloader.corpus.display import runs_of
from fastloader.corpus.manifest import TOKENS, read_manifest
from fastloader.corpus.open.files import FileContents
from fastloader.corpus.records import BYTES
from fastloader.errors import INT32_MAX, BadValueError, FastloaderError, StorageError, check_int
from fastloader.io.hub.repositories import parse_hub_path
from fastloader.io.paths import AnyFile, AnyPath, file_at, parse_path
from fastloader.loader.schedule import first_row
from fastloader.samplers import Packed, Windows
from fastloader.samplers.packed.sampler import POLICIES
from fastloader.tokenizers import Tokenizer

_HASH_BYTES = 1 << 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="any path or URL that open_corpus takes, or a folder that annotate wrote",
    )
    add("--seq-len", type=int, metavar="N", help="show the fill and cuts of packing at this length")
    add("--overflow", choices=POLICIES, help="for documents longer than a row (default: split)")
    add("--max-segments", type=int, metavar="N", help="the most documents in a row")
    add("--step", type=int, metavar="N", help="show this batch, decoded (needs --seq-len)")
    add("--batch-size", type=int, default=4, metavar="N", help="for --step (default: 4)")
    add("--seed", type=int, default=0, metavar="N", help="for --step (default: 0)")
    add("--document", type=int, metavar="N", help="show this document, with its origin and kept columns")
    add("--full", action="store_true", help="show all of a long document, not only its two ends, as --json does")
    add("--verify", action="store_true", help="check the checksums and the range of the ids")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add_opening_arguments(parser)


def add_opening_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dtype", help="for files that do not record their width")
    add("--field", metavar="NAME", help="the column of tokens, where MDS or LitData samples have several")
    add("--eos-id", type=int, metavar="ID", help="the token that ends a document")
    add("--bos-id", type=int, metavar="ID", help="the token that starts a document")
    add("--doc-len", type=int, metavar="N", help="the length of every document")
    add(
        "--no-check-tokens", dest="check_tokens", action="store_false", help="accept files that do not look like tokens"
    )
    add("--tokenizer", help="for decoding, where the files do not say")
    add_storage_options(parser)


def opening_options(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `open_corpus`, from the flags of `add_opening_arguments`."""
    names = "dtype", "field", "eos_id", "bos_id", "doc_len", "tokenizer", "check_tokens"
    return {name: options[name] for name in names} | {"storage_options": dict(options["storage_options"])}


def _sha256(file: AnyFile) -> str:
    digest = hashlib.sha256()
    for at in range(0, file.size, _HASH_BYTES):
        digest.update(file.read(at, _HASH_BYTES))
    return digest.hexdigest()


def _verify(corpus: FileContents) -> dict[str, Any]:
    checked, limit = [], INT32_MAX + 1
    for path in corpus.paths:
        if (
            path.suffix == TOKENS
            and (manifest := read_manifest(path.parent))
            and (split := manifest.splits.get(path.stem))
        ):
            limit = manifest.vocab_size or limit
            shards = [shard for shard, _, _ in manifest.parts_of(split)]
            for name, expected in dataclasses.replace(manifest, splits={"": split}, shards=shards).checksums().items():
                if _sha256(file_at(path.parent / name)) != expected:
                    raise BadValueError(f"{path.parent / name} does not match its checksum. Copy or prepare it again.")
                checked.append(name)
    if corpus.options.tokenizer and corpus.tokenizer:
        limit = corpus.tokenizer.load().vocab_size
    low, high = limit, 0
    for at in range(0, corpus.n_tokens, SCAN_TOKENS):
        ids = corpus.tokens(at, min(at + SCAN_TOKENS, corpus.n_tokens))
        low, high = min(low, int(ids.min())), max(high, int(ids.max()))
        if low < 0 or high >= limit:
            bad = int(ids.argmin() if low < 0 else ids.argmax())
            raise BadValueError(
                f"Token {at + bad} of {corpus.name} is {ids[bad]}, outside the ids 0 to {limit - 1}. "
                "Check --dtype and --tokenizer."
            )
    return {"checksums": checked, "min_id": low, "max_id": high}


def _tokenizer(corpus: Corpus) -> Tokenizer | None:
    return recorded.load() if (recorded := contents_of(corpus).tokenizer) else None


def _batch(corpus: Corpus, sampler: Packed | Windows, step: int, batch_size: int) -> list[list[dict[str, Any]]]:
    """Returns each row's segments. Each has its tokens, divided into runs that are learned or masked."""
    numbers = first_row(step, batch_size) + np.arange(batch_size)
    batch = sampler.rows(numbers)
    real = np.arange(sampler.seq_len) < sampler.lengths(numbers)[:, None]
    rows: list[list[dict[str, Any]]] = []
    for i, number in enumerate(numbers.tolist()):
        rows.append([])
        for segment, span in enumerate(sampler.spans(number), 1):
            inside = batch.get("segment_ids", real)[i] == segment
            ids = np.append(batch["inputs"][i][inside][:1], batch["targets"][i][inside])
            shown = np.append(not corpus.has_loss_mask, batch["loss_mask"][i][inside])
            runs = runs_of(ids, shown, _tokenizer(corpus))
            rows[-1].append({"document": span.document, "start": span.start, "ids": ids.tolist(), "runs": runs})
    return rows


def _document(corpus: Corpus, number: int, full: bool) -> dict[str, Any]:
    contents, ids = contents_of(corpus), corpus.document(number)
    number %= (documents := contents.require_documents("--document")).count
    mask = corpus.loss_mask(*documents.entries(number, number + 2).tolist())
    report: dict[str, Any] = {"number": number, "ids": ids, "origin": None, "n_bytes": None, "columns": {}}
    if (names := contents.records.columns) is not None:
        size, *values = (contents.records.take(name, np.array([number])).tolist()[0] for name in (BYTES, *names))
        report |= {"origin": corpus.origin(number)._asdict(), "n_bytes": None if size != size else size}
        report["columns"] = {name: None if v != v else v for name, v in zip(names, values, strict=True)}  # NaN is null
    for name, column in contents.columns.items():
        if column.kind.per == "document":
            value = column.read(np.array([number]), np.array([1]))[0]
            value = value.astype({"V": float, "c": str}.get(value.dtype.kind, value.dtype))  # as JSON can hold it
            report["columns"][name] = np.where(value != value, np.array(None), value).tolist()
    return report | {"runs": (runs_of if full else ends_of)(ids, mask, _tokenizer(corpus))}


def _report(corpus: Corpus, options: dict[str, Any]) -> dict[str, Any]:
    files = cast(FileContents, contents_of(corpus))
    report: dict[str, Any] = description.describe(files, lengths=options["document"] is None)
    if options["document"] is not None:
        report["document"] = _document(corpus, options["document"], options["full"] or options["as_json"])
    if options["verify"]:
        report["verified"] = _verify(files)
    if (seq_len := options["seq_len"]) is not None:
        sampler: Packed | Windows
        if corpus.n_documents is None and options["step"] is not None:
            sampler = Windows(corpus, seq_len, seed=options["seed"], pad=True)
        else:
            overflow = options["overflow"] or "split"
            sampler = Packed(
                corpus, seq_len, seed=options["seed"], overflow=overflow, max_segments=options["max_segments"]
            )
            report["packing"] = {"seq_len": seq_len, "overflow": overflow, "rows": sampler.rows_per_epoch}
            report["packing"] |= dataclasses.asdict(sampler.stats)
            if corpus.has_loss_mask and sampler.stats.long_documents and not options["overflow"]:
                report["packing"]["refused"] = (
                    "By default Packed refuses a corpus with a loss mask if a document is longer than a row. Raise "
                    f"seq_len to {int(corpus.document_lengths.max()) - 1}, or pass overflow='split' (as shown here), "
                    "'truncate' or 'drop'."
                )
        if options["step"] is not None:
            report["batch"] = _batch(corpus, sampler, options["step"], check_int("--batch-size", options["batch_size"]))
    return report


def _annotations_report(folder: AnyPath, stored: Annotations, options: dict[str, Any]) -> dict[str, Any]:
    if options["seq_len"] is not None or options["document"] is not None:
        raise BadValueError(f"{folder} holds columns and no tokens. Leave out --seq-len and --document.")
    files = [(name, i, own[name]) for i, own in enumerate(stored.checksums) for name in own]
    report: dict[str, Any] = {
        "path": str(folder),
        "format": FORMAT,
        "settings": stored.settings,
        "n_tokens": sum(n for _, n in stored.shards),
        "n_documents": sum(n for n, _ in stored.shards),
        "shards": len(stored.shards),
        "stored_bytes": sum(stored.n_bytes(name, i) for name, i, _ in files),
        "columns": {name: description.describe_kind(kind) for name, kind in stored.kinds.items()},
    }
    if options["verify"]:
        for name, i, checksum in files:
            if not (path := folder / FILES / file_name(checksum)).is_file() or _sha256(file_at(path)) != checksum:
                raise BadValueError(
                    f"{path}, shard {i} of column {name!r}, is missing or does not match its checksum. Copy it again, "
                    "or delete it and run annotate again, which does only that shard."
                )
        report["verified"] = {"checksums": [f"{FILES}/{file_name(checksum)}" for _, _, checksum in files]}
    return report


def run(paths: list[str], **options: Any) -> None:
    if options["step"] is not None and options["seq_len"] is None:
        raise BadValueError(f"--step {options['step']} needs the length of a row. Add --seq-len.")
    opening = opening_options(options)

    def report(given: Any, **changes: Any) -> dict[str, Any]:
        return _report(open_corpus(given, **opening), options | changes)

    folder = parse_hub_path(paths[0], {}) or parse_path(paths[0], "paths", opening["storage_options"])
    if len(paths) == 1 and (manifest := read_manifest(folder)):
        # Rows and documents are shown for the training split alone.
        splits = {
            name: report(f"{paths[0]}/{name}{TOKENS}", **({} if name == "train" else {"step": None, "seq_len": None}))
            for name, split in manifest.splits.items()
            if split.n_tokens and (name == "train" or options["document"] is None)
        }
        result, reports = {"splits": splits, "skipped": manifest.skipped}, list(splits.values())
    else:
        try:
            reports = [result := report(paths)]
        except FastloaderError:  # annotations are looked for last, so that a corpus in a bucket costs no more requests
            stored = None
            with contextlib.suppress(StorageError):
                stored = read_annotations(folder) if len(paths) == 1 else None
            if stored is None:
                raise
            result, reports = _annotations_report(folder, stored, options), []
    if options["as_json"]:
        json.dump(result, sys.stdout, indent=2, default=np.ndarray.tolist)  # in pieces, as a document may be long
        print()
    else:
        print("\n\n".join(render(own, full=options["full"]) for own in reports) or render_annotations(result))
