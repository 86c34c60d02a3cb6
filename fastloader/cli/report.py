"""Formats the reports of `inspect` and `prepare --preview` for the terminal."""

import json
from typing import Any

from fastloader.corpus.display import escaped, text_of

_BAR_WIDTH = 40


def render_document(document: dict[str, Any]) -> list[str]:
    origin, size = document["origin"], document["n_bytes"]
    lines = [
        f"  document   {document['number']}: {len(document['ids']):,} tokens" + (f", {size:,} bytes" if size else ""),
        f"  origin     {escaped(origin['path'] or 'the iterable')}:{origin['line']}"
        if origin
        else "  origin     not recorded",
    ]
    for name, value in document["columns"].items():
        lines.append(f"  column     {escaped(name)} = {escaped(json.dumps(value, ensure_ascii=False))}")
    return [*lines, f"  text       {text_of(document['runs'])}"]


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
            text = text_of(segment["runs"])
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
