"""`prepare --preview`: shows what the first records would become, and writes nothing."""

import itertools
import json
import logging
from typing import Any

import numpy as np

from fastloader.cli.report import render_document
from fastloader.corpus.display import runs_of
from fastloader.corpus.paths import as_path
from fastloader.corpus.remote.urls import parse_url
from fastloader.prepare.documents import DocumentReader, ReadOptions
from fastloader.prepare.encoding import Encoder
from fastloader.prepare.inputs import Inputs

_SHOWN_TOKENS = 512  # from each end of a longer document


def _shown(tokens: Any, mask: Any, encoder: Encoder) -> list[dict[str, Any]]:
    mask, tokenizer = np.ones(len(tokens), bool) if mask is None else mask, encoder.load()
    if (n_hidden := len(tokens) - 2 * _SHOWN_TOKENS) <= 0:
        return runs_of(tokens, mask, tokenizer)
    first, last = (
        runs_of(tokens[end], mask[end], tokenizer) for end in (np.s_[:_SHOWN_TOKENS], np.s_[-_SHOWN_TOKENS:])
    )
    return [*first, {"learned": True, "text": f" ... {n_hidden:,} more tokens ... "}, *last]


def show_preview(n: int, inputs: Any, out: str | None, storage_options: dict[str, Any], **given: Any) -> None:
    """`given` are the other options of `prepare`."""
    options = ReadOptions.checked(**{name: given[name] for name in ReadOptions.__dataclass_fields__})
    sources = Inputs(
        inputs,
        config=given["config"],
        split=given["split"],
        any_type=bool(options.format),
        out=None if out is None else parse_url(out, storage_options, {}) or as_path(out, "--out"),
        storage_options=storage_options,
    )
    sources.list_datasets()
    encoder = Encoder.for_tokenizer(given["tokenizer"], **{name: given[name] for name in ("eos_token", "bos", "chat")})
    reader, number = DocumentReader(options, encoder), -1
    documents = itertools.chain.from_iterable(map(reader.read, sources.sources))
    for number, document in enumerate(itertools.islice(documents, min(n, given["max_documents"] or n))):
        tokens, _, mask, leaked = encoder.encode(fragments := list(document.fragments))
        reader.findings.altered.update(leaked)
        columns = zip(reader.kept.types.items(), document.columns, strict=True)
        report = {
            "number": number,
            "ids": tokens,
            "n_bytes": sum(len(fragment.text.encode()) for fragment in fragments),
            "origin": {"path": document.path, "line": document.line},
            "columns": {name: json.loads(v) if v and kind in ("list", "object") else v for (name, kind), v in columns},
            "runs": _shown(tokens, mask, encoder),
        }
        print("\n".join(render_document(report)), end="\n\n")
    for reason, count in sorted((sources.skipped + reader.findings.skipped).items()):
        print(f"skipped {count:,}: {reason}")
    masked = " [[ ]] surrounds what is masked." * encoder.chat
    print(f"A preview of {number + 1:,} documents in tokens of {encoder.name}. Nothing was written.{masked}")
    for message in reader.findings.warnings().values():
        logging.getLogger("fastloader").warning("%s", message)
