"""Formats the reports of `inspect` and `prepare --preview` for the terminal."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BAR_WIDTH = 40


def _escaped(text: str) -> str:
    """Escapes control characters, so that text from a corpus cannot move the cursor or start a new line."""
    return "".join(c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)


def runs_of(ids: NDArray[Any], mask: NDArray[Any], decode: Callable[[Any], str] | None) -> list[dict[str, Any]]:
    """The text of each stretch of tokens that is learned or not. Without `decode`, its ids."""
    cuts = np.flatnonzero(np.diff(mask)) + 1
    return [
        {"learned": bool(flags[0]), "text": decode(run.tolist()) if decode else " ".join(map(str, run))}
        for run, flags in zip(np.split(ids, cuts), np.split(mask, cuts), strict=True)
        if len(run)
    ]


def _text(runs: list[dict[str, Any]]) -> str:
    return "".join(("{}" if run["learned"] else "[[{}]]").format(_escaped(run["text"])) for run in runs)


def render_document(document: dict[str, Any]) -> list[str]:
    origin, size = document["origin"], document["n_bytes"]
    lines = [
        f"  document   {document['number']}: {len(document['ids']):,} tokens" + (f", {size:,} bytes" if size else ""),
        f"  origin     {_escaped(origin['path'] or 'the iterable')}:{origin['line']}"
        if origin
        else "  origin     not recorded",
    ]
    for name, value in document["columns"].items():
        lines.append(f"  column     {_escaped(name)} = {_escaped(json.dumps(value, ensure_ascii=False))}")
    return [*lines, f"  text       {_text(document['runs'])}"]


def _histogram(lengths: dict[str, Any]) -> list[str]:
    max_count = max(entry["documents"] for entry in lengths["histogram"])
    lines = ["  lengths    min {min:,}, median {median:,.0f}, mean {mean:,.1f}, max {max:,}".format(**lengths)]
    for entry in lengths["histogram"]:
        bar = "#" * -(-entry["documents"] * _BAR_WIDTH // max_count)
        lines.append(f"  {entry['from']:>11,} - {entry['to']:<11,} {bar:<{_BAR_WIDTH}} {entry['documents']:,}")
    return lines


def _packing(packing: dict[str, Any]) -> list[str]:
    return [
        "  packing    {rows:,} rows of {seq_len:,}, fill {fill:.3%}".format(**packing),
        "  cuts       {long_documents:,} documents are longer than a row ({overflow})".format(**packing),
        "  pairs      {kept:,} kept, {trained:,} trained, {truncated:,} truncated, {dropped:,} dropped".format(
            **packing
        ),
    ]


def _batch(rows: list[list[dict[str, Any]]], has_mask: bool) -> list[str]:
    lines = ["  batch      a line for each segment" + ("; [[ ]] surrounds what is masked" if has_mask else "")]
    for number, row in enumerate(rows):
        lines.append(f"  row {number}")
        for index, segment in enumerate(row, 1):
            text = _text(segment["runs"])
            lines.append(f"    segment {index}, document {segment['document']} from {segment['start']}: {text}")
    return lines


def render(report: dict[str, Any]) -> str:
    documents = report["n_documents"]
    lines = [
        report["path"],
        f"  format     {report['format']}, {report['dtype']}"
        + (", with a loss mask" if report["has_loss_mask"] else ""),
        f"  tokenizer  {report['tokenizer'] or 'not recorded'}",
        f"  tokens     {report['n_tokens']:,}",
        f"  documents  {'not known: pass --eos-id, --bos-id or --doc-len' if documents is None else f'{documents:,}'}",
    ]
    if report["n_bytes"] is not None:
        lines.append(f"  text bytes {report['n_bytes']:,}")
    if verified := report.get("verified"):
        checksums = f"{len(verified['checksums'])} checksums match" if verified["checksums"] else "no checksums stored"
        lines.append(f"  verified   {checksums}; ids from {verified['min_id']} to {verified['max_id']}")
    if "lengths" in report:
        lines += _histogram(report["lengths"])
    if "document" in report:
        lines += render_document(report["document"])
    if "packing" in report:
        lines += _packing(report["packing"])
    if "batch" in report:
        lines += _batch(report["batch"], report["has_loss_mask"])
    return "\n".join(lines)
