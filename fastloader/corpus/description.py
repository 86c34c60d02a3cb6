"""Summarizes a corpus for a person: its `repr`, and the report that `describe()` and `inspect` share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastloader.arrays import Ints
from fastloader.corpus.columns import Kind
from fastloader.corpus.contents import Contents
from fastloader.corpus.display import counted, escaped
from fastloader.corpus.documents import Documents
from fastloader.corpus.open.files import FileContents

_BAR_WIDTH = 40


class Description(dict[str, Any]):
    """The facts of a corpus, under the keys of `inspect --json`. It prints as `inspect` does."""

    def __repr__(self) -> str:
        return "\n".join(render(self, "eos_id=, bos_id= or doc_len="))


def _lengths(lengths: Ints) -> dict[str, Any]:
    counts = np.bincount(np.frexp(lengths)[1])  # bin b holds [2 ** (b - 1), 2 ** b)
    bins = [{"from": 2**b // 2, "to": 2**b - 1, "documents": int(n)} for b, n in enumerate(counts)]
    return {
        "min": int(lengths.min()),
        "median": float(np.median(lengths)),
        "mean": float(lengths.mean()),
        "max": int(lengths.max()),
        "histogram": bins[np.flatnonzero(counts)[0] :],
    }


def describe_kind(kind: Kind) -> dict[str, Any]:
    return {"per": kind.per, "kept": False, "dtype": kind.dtype.name, "shape": list(kind.shape)}


def _prepared_as(contents: Contents) -> str | None:
    """What all the files behind a corpus hold, if that is not plain documents."""
    shards = contents.shards_by_store().values()
    kinds = {"prompts" if s.prompts else "preference pairs" if s.preferences else None for s in shards}
    return kinds.pop() if len(kinds) == 1 else None


def _ids(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={values[name]}" for name in ("eos_id", "bos_id", "vocab_size") if values.get(name) is not None]


def describe(contents: Contents, *, lengths: bool = True) -> Description:
    """With `lengths`, it reads all the document offsets."""
    shards, documents = {id(shard): shard for shard in contents.shards_by_store().values()}, contents.documents
    formats = ", ".join(dict.fromkeys(shard.format for shard in shards.values()))
    report = Description(
        path=contents.name,
        format=formats or ("a subclass" if contents.extents.runs_user_code else "in memory"),
        files=len(shards),
        dtype=contents.dtype.name,
        tokenizer=contents.tokenizer and contents.tokenizer.name,
        vocab_size=contents.tokenizer and contents.tokenizer.vocab_size,
        eos_id=contents.eos_id,
        bos_id=contents.bos_id,
        prepared_as=_prepared_as(contents),
        has_loss_mask=contents.has_loss_mask,
        n_tokens=contents.n_tokens,
        n_documents=documents and documents.count,
        n_bytes=contents.records.n_bytes,
        columns={name: {"per": "document", "kept": True} for name in contents.records.columns or ()}
        | {name: describe_kind(column.kind) for name, column in contents.columns.items()},
    )
    if documents is not None and lengths:
        report["lengths"] = _lengths(np.diff(documents.offsets))
    return report


def render_columns(columns: Mapping[str, Mapping[str, Any]]) -> list[str]:
    lines = []
    for i, (name, column) in enumerate(columns.items()):
        entry = "kept," if column["kept"] else f"{column['dtype']}{column['shape'] or ''}"
        lines.append(f"  {'' if i else 'columns':<11}{escaped(name)}: {entry} per {column['per']}")
    return lines


def render(report: Mapping[str, Any], document_options: str) -> list[str]:
    """`document_options` are what the reader can pass to say where documents start."""
    documents = report["n_documents"]
    lines = [
        escaped(report["path"]),
        f"  format     {report['format']}, {report['dtype']}" + ", with a loss mask" * report["has_loss_mask"],
        f"  tokenizer  {escaped(report['tokenizer'] or 'not recorded')}",
        *([f"  ids        {', '.join(ids)}"] if (ids := _ids(report)) else []),
        f"  tokens     {report['n_tokens']:,}",
        f"  documents  {f'not known: pass {document_options}' if documents is None else f'{documents:,}'}"
        + (f", prepared as {report['prepared_as']}" if report["prepared_as"] else ""),
    ]
    if report["n_bytes"] is not None:
        lines.append(f"  text bytes {report['n_bytes']:,}")
    lines += render_columns(report["columns"])
    if verified := report.get("verified"):
        checksums = f"{len(verified['checksums'])} checksums match" if verified["checksums"] else "no checksums stored"
        lines.append(f"  verified   {checksums}; ids from {verified['min_id']} to {verified['max_id']}")
    if lengths := report.get("lengths"):
        max_count = max(entry["documents"] for entry in lengths["histogram"])
        lines.append("  lengths    min {min:,}, median {median:,.0f}, mean {mean:,.1f}, max {max:,}".format(**lengths))
        for entry in lengths["histogram"]:
            bar = "#" * -(-entry["documents"] * _BAR_WIDTH // max_count)
            lines.append(f"  {entry['from']:>11,} - {entry['to']:<11,} {bar:<{_BAR_WIDTH}} {entry['documents']:,}")
    return lines


def _known_documents(contents: Contents) -> Documents | None:
    """The documents, if counting them reads no token.

    It asks a copy, since `eos_id` can no longer be assigned once the contents have been asked.
    """
    if (documents := vars(contents).get("documents")) is None:
        if isinstance(contents, FileContents) and contents.separator_starts_document:
            return None  # a guessed `bos_id` would be looked for
        vars(duplicate := object.__new__(type(contents))).update(vars(contents))
        documents = duplicate.documents
    return None if documents is None or documents.needs_scan else documents


def summary(contents: Contents) -> str:
    """One line, for which no token is read."""
    facts = [f"{counted(contents.n_tokens, 'token')} of {contents.dtype}"]
    if documents := _known_documents(contents):
        facts.append(counted(documents.count, "document"))
    if kind := _prepared_as(contents):
        facts.append(f"prepared as {kind}")
    facts += _ids({"eos_id": contents.eos_id, "bos_id": contents.bos_id})
    if contents.has_loss_mask:
        facts.append("a loss mask")
    if contents.tokenizer:
        facts.append(f"tokenizer {contents.tokenizer.name!r}")
    if columns := [*(contents.records.columns or ()), *contents.columns]:
        facts.append(f"columns {columns[:8]}" + f" and {len(columns) - 8} more" * (len(columns) > 8))
    return f"<Corpus {contents.name}: {', '.join(facts)}>"
