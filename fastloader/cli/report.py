"""Formats the reports of `inspect` and `prepare --preview` for the terminal."""

import json
from typing import Any

from numpy.typing import NDArray

from fastloader.corpus import description
from fastloader.corpus.display import counted, escaped, runs_of, text_of
from fastloader.tokenizers import Tokenizer

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 512, 2048  # from each end of a longer document, or value of a column


def ends_of(ids: NDArray[Any], mask: NDArray[Any], tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """Like `runs_of`, but the middle of a long document is only counted."""
    if (n_hidden := len(ids) - 2 * _SHOWN_TOKENS) <= 0:
        return runs_of(ids, mask, tokenizer)
    first, last = (
        runs_of(ids[end], mask[end], tokenizer) for end in (slice(_SHOWN_TOKENS), slice(-_SHOWN_TOKENS, None))
    )
    return [*first, {"learned": True, "text": f" ... {n_hidden:,} more tokens ... "}, *last]


def render_document(document: dict[str, Any], *, full: bool = False) -> list[str]:
    origin, size = document["origin"], document["n_bytes"]
    lines = [
        f"  document   {document['number']}: {len(document['ids']):,} tokens" + (f", {size:,} bytes" if size else ""),
        f"  origin     {escaped(origin['path'] or 'the iterable')}:{origin['line']}"
        if origin
        else "  origin     not recorded",
    ]
    for name, value in document["columns"].items():
        text = json.dumps(value, ensure_ascii=False)
        if not full and (n_hidden := len(text) - 2 * _SHOWN_CHARACTERS) > 0:
            text = f"{text[:_SHOWN_CHARACTERS]} ... {n_hidden:,} more characters ... {text[-_SHOWN_CHARACTERS:]}"
        lines.append(f"  column     {escaped(name)} = {escaped(text)}")
    return [*lines, f"  text       {text_of(document['runs'])}"]


def _packing(packing: dict[str, Any]) -> list[str]:
    n_long = packing["long_documents"]
    return [
        "  packing    {rows:,} rows of {seq_len:,}, fill {fill:.3%}".format(**packing),
        f"  cuts       {counted(n_long, 'document')} {'is' if n_long == 1 else 'are'} longer than a row "
        f"({packing['overflow']})",
        "  pairs      {kept:,} kept, {trained:,} trained, {truncated:,} truncated, {dropped:,} dropped".format(
            **packing
        ),
        *([f"  refused    {packing['refused']}"] if "refused" in packing else []),
    ]


def _batch(rows: list[list[dict[str, Any]]], has_mask: bool) -> list[str]:
    lines = ["  batch      a line for each segment" + ("; [[ ]] surrounds what is masked" if has_mask else "")]
    for number, row in enumerate(rows):
        lines.append(f"  row {number}")
        for index, segment in enumerate(row, 1):
            text = text_of(segment["runs"])
            lines.append(f"    segment {index}, document {segment['document']} from {segment['start']}: {text}")
    return lines


def render_annotations(report: dict[str, Any]) -> str:
    settings = ", ".join(f"{name}={value!r}" for name, value in report["settings"].items())
    lines = [
        escaped(report["path"]),
        f"  format     {report['format']}, with {settings}",
        f"  corpus     {report['n_tokens']:,} tokens in {counted(report['n_documents'], 'document')}",
        f"  stored     {report['stored_bytes']:,} bytes in {counted(report['shards'], 'shard')}",
        *description.render_columns(report["columns"]),
    ]
    if "verified" in report:
        lines.append(f"  verified   {len(report['verified']['checksums'])} checksums match")
    return "\n".join(lines)


def render(report: dict[str, Any], *, full: bool = False) -> str:
    lines = description.render(report, "--eos-id, --bos-id or --doc-len")
    if "document" in report:
        lines += render_document(report["document"], full=full)
    if "packing" in report:
        lines += _packing(report["packing"])
    if "batch" in report:
        lines += _batch(report["batch"], report["has_loss_mask"])
    return "\n".join(lines)
