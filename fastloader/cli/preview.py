"""`prepare --preview`: shows what the first records would become, and writes nothing."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastloader.cli.report import ends_of, render_document
from fastloader.corpus.display import counted
from fastloader.io.paths import parse_path
from fastloader.text.conversations.options import Tuning, records_within
from fastloader.text.documents import Document, DocumentReader
from fastloader.text.encoding import Encoder
from fastloader.text.inputs import Inputs
from fastloader.text.read_options import ReadOptions

_TUNING = (
    "chat",
    "mask_prompt",
    "preferences",
    "prompts",
    "chat_template",
    "template_options",
    "eos_token",
    "escape_special_tokens",
)


def _sides(documents: Iterable[Document]) -> Iterator[Document]:
    """Gives each side of a preference pair as a document of its own."""
    for document in documents:
        if document.prompt is None:
            yield document
        else:
            yield from (document._replace(fragments=[fragment]) for fragment in document.fragments)


def show_preview(n: int, inputs: Any, out: str | None, storage_options: dict[str, Any], **given: Any) -> None:
    """`given` are the other options of `prepare`."""
    options = ReadOptions.checked(**{name: given[name] for name in ReadOptions.__dataclass_fields__})
    listed = Inputs(
        inputs,
        config=given["config"],
        split=given["split"],
        any_type=bool(options.format),
        out=None if out is None else parse_path(out, "--out", storage_options),
        storage_options=storage_options,
    )
    listed.list_datasets()
    tuning = Tuning.checked(**{name: given[name] for name in _TUNING})
    separators = {name: given[name] for name in ("eos_token", "bos", "bos_token")}
    encoder = Encoder.for_tokenizer(given["tokenizer"], **separators, tuning=tuning)
    encoder = encoder.with_fim(given["fim"], given["seed"])
    reader, number, is_unnamed, has_mask = DocumentReader(options, encoder), -1, False, encoder.has_mask
    documents = itertools.chain.from_iterable(map(reader.read, listed.items))
    documents_read = itertools.islice(documents, records_within(given["max_documents"], tuning))
    for number, document in enumerate(itertools.islice(_sides(documents_read), n + n % 2 * given["preferences"])):
        tokens, _, mask, leaked = encoder.encode(fragments := list(encoder.arranged(document.fragments)))
        is_unnamed, has_mask = encoder.is_default and bool(fragments[0].ids), has_mask or bool(fragments[0].mask)
        reader.findings.altered.update(leaked)
        columns = zip(reader.kept.types.items(), document.columns, strict=True)
        report = {
            "number": number,
            "ids": tokens,
            "n_bytes": sum(len(fragment.text.encode()) - 4 * fragment.n_escapes for fragment in fragments),
            "origin": {"path": document.path, "line": document.line},
            "columns": {name: json.loads(v) if v and kind in ("list", "object") else v for (name, kind), v in columns},
            "runs": ends_of(
                tokens, np.ones(len(tokens), bool) if mask is None else mask, None if is_unnamed else encoder.load()
            ),
        }
        print("\n".join(render_document(report)), end="\n\n")
    for reason, count in sorted((listed.skipped + reader.findings.skipped).items()):
        print(f"skipped {count:,}: {reason}")
    masked = " [[ ]] surrounds what is masked." * has_mask
    name = "no recorded tokenizer" if is_unnamed else encoder.name
    print(f"A preview of {counted(number + 1, 'document')} in tokens of {name}. Nothing was written.{masked}")
    for message in reader.findings.warnings().values():
        logging.getLogger("fastloader").warning("%s", message)
