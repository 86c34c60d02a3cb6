"""Shows a step's batch as text: where each piece came from, and what it says."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fastloader.corpus import Contents
from fastloader.corpus.display import escaped, runs_of, text_of
from fastloader.corpus.records import LINE, PATH
from fastloader.errors import FastloaderError
from fastloader.samplers.base import Sampler
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.tree import route_of
from fastloader.tokenizers import Tokenizer


def _origins(corpus: Contents, documents: set[int]) -> dict[int, str]:
    """Describes the origin of each document that has one."""
    ids = np.array(sorted(documents))
    try:
        found = zip(ids.tolist(), corpus.records.take(PATH, ids), corpus.records.take(LINE, ids), strict=True)
        return {i: f", {escaped(path)}:{line}" if path else f", item {line}" for i, path, line in found}
    except FastloaderError:  # a concatenation may have origins for only some of its parts
        return {} if len(ids) == 1 else {i: text for own in documents for i, text in _origins(corpus, {own}).items()}


def _tokenizer(corpus: Contents) -> Tokenizer | None:
    with contextlib.suppress(FastloaderError):  # the ids are still worth showing
        return corpus.tokenizer.load() if corpus.tokenizer else None
    return None


def show_rows(sampler: Sampler, step: int, rows: Sequence[int]) -> str:
    """The text is the corpus's, before any `Map` or `transform`."""
    found = {row: (route_of(sampler, row), sampler.spans(row)) for row in rows if row >= 0}
    wanted: dict[Contents, set[int]] = defaultdict(set)
    for route, spans in found.values():
        if isinstance(route.sampler, PieceSampler) and spans:
            wanted[route.sampler.contents].update(span.document for span in spans)
    origins = {corpus: _origins(corpus, documents) for corpus, documents in wanted.items()}
    tokenizers = {corpus: _tokenizer(corpus) for corpus in wanted}

    lines = [f"step {step:,}: {len(rows):,} rows. [[ ]] surrounds what is not learned."]
    for place, row in enumerate(rows):
        if row < 0:
            lines.append(f"row {place}: empty")
            continue
        route, spans = found[row]
        name, source, number = route.source, route.sampler, int(route.numbers[0])
        lines.append(f"row {place} (number {row:,})" + ("" if name is None else f", source {name}"))
        for span in spans:
            title = f"  document {span.document}, tokens {span.start}:{span.stop}"
            if not isinstance(source, PieceSampler):
                lines.append(title)
                continue
            corpus = source.contents
            first = int(corpus.documents.entries(span.document, span.document + 1)[0]) if corpus.documents else 0
            ids, mask = (read(first + span.start, first + span.stop) for read in (corpus.tokens, corpus.loss_mask))
            is_excluded = source.exclusions is not None and source.exclusions.covers(first, number)
            lines.append(title + origins[corpus].get(span.document, "") + ", excluded" * is_excluded)
            lines.append("    " + text_of(runs_of(ids, mask & (not is_excluded), tokenizers[corpus])))
    return "\n".join(lines)
