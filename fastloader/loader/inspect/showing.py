"""Shows a step's batch as text: where each piece came from, and what it says.

Reads that do not depend on each other run at once, so a bucket gives all the tokens in one round of requests.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastloader.corpus import Contents
from fastloader.corpus.display import escaped, runs_of, text_of
from fastloader.corpus.records import LINE, PATH
from fastloader.errors import FastloaderError, check_int
from fastloader.io.remote.fetching import MAX_THREADS, in_parallel
from fastloader.samplers.base import Ints, Sampler, Span
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.tree import route_of
from fastloader.tokenizers import Tokenizer

_Piece = tuple[Span, int, bool]  # with its document's first position, and whether it is excluded


def _column(corpus: Contents, name: str, ids: Ints) -> list[Any]:
    """Gives None for a document that has no origin."""
    try:
        return list(corpus.records.take(name, ids))
    except FastloaderError:  # a concatenation may have origins for only some of its parts
        return (
            [None]
            if len(ids) == 1
            else [value for half in np.array_split(ids, 2) for value in _column(corpus, name, half)]
        )


def _tokenizer(corpus: Contents) -> Tokenizer | None:
    with contextlib.suppress(FastloaderError):  # the ids are still worth showing
        return corpus.tokenizer.load() if corpus.tokenizer else None
    return None


def _described(corpus: Contents, pieces: Sequence[_Piece], threads: int) -> dict[_Piece, tuple[str, str]]:
    """Returns the end of each piece's title, and its text."""
    table = [(span.document, first + span.start, span.stop - span.start) for span, first, _ in pieces]
    ids, starts, counts = np.array(table, np.int64).T.copy()
    reads: list[Any] = [functools.partial(read, starts, counts) for read in (corpus.read, corpus.extents.read_mask)]
    reads += [functools.partial(_column, corpus, name, ids) for name in (PATH, LINE)]
    results: list[Any] = in_parallel(lambda read: read(), [*reads, lambda: _tokenizer(corpus)], threads)
    tokens, masks, paths, lines, tokenizer = results
    found, cuts = {}, np.cumsum(counts[:-1])
    for piece, own, mask, path, line in zip(
        pieces, np.split(tokens, cuts), np.split(masks, cuts), paths, lines, strict=True
    ):
        origin = "" if line is None else f", {escaped(path)}:{line}" if path else f", item {line}"
        found[piece] = origin + ", excluded" * piece[2], text_of(runs_of(own, mask & (not piece[2]), tokenizer))
    return found


def _located(sampler: Sampler, row: int) -> tuple[str | None, Contents | None, list[_Piece]]:
    """Returns a row's source, its corpus if it has one, and its pieces."""
    route, spans = route_of(sampler, row), sampler.spans(row)
    if not isinstance(source := route.sampler, PieceSampler):
        return route.source, None, [(span, 0, False) for span in spans]
    documents, pieces = source.contents.documents, []
    for span in spans:
        first = int(documents.entries(span.document, span.document + 1)[0]) if documents else 0
        is_excluded = source.exclusions is not None and source.exclusions.covers(
            first + span.start, int(route.numbers[0])
        )
        pieces.append((span, first, is_excluded))
    return route.source, source.contents, pieces


def show_rows(sampler: Sampler, step: int, rows: Sequence[int], places: int | Iterable[int] | None) -> str:
    """The text is the corpus's, before any `Map` or `transform`."""
    given = range(len(rows)) if places is None else places if np.iterable(places) else [places]
    chosen = [check_int("Each of places", place, 0, len(rows) - 1) for place in given]
    threads = MAX_THREADS if any(footprint.remote_bytes for footprint in sampler.__footprints__()) else 1
    real = [rows[place] for place in chosen if rows[place] >= 0]
    found: dict[int, tuple[str | None, Contents | None, list[_Piece]]] = {}
    # One row of each source goes first. It may have to scan for the documents, which every thread would repeat.
    for todo in list({id(route_of(sampler, row).sampler): row for row in real}.values()), real:
        todo = [row for row in todo if row not in found]
        found |= zip(todo, in_parallel(lambda row: _located(sampler, row), todo, threads), strict=True)
    wanted: dict[Contents, list[_Piece]] = defaultdict(list)
    for _, corpus, pieces in found.values():
        if corpus is not None and pieces:
            wanted[corpus] += pieces
    described = in_parallel(lambda corpus: _described(corpus, wanted[corpus], threads), list(wanted), threads)
    texts = dict(zip(wanted, described, strict=True))

    count = f"{len(rows):,}" if places is None else f"{len(chosen):,} of {len(rows):,}"
    lines = [f"step {step:,}: {count} rows. [[ ]] surrounds what is not learned."]
    for place in chosen:
        if (row := rows[place]) < 0:
            lines.append(f"row {place}: empty")
            continue
        name, corpus, pieces = found[row]
        lines.append(f"row {place} (number {row:,})" + ("" if name is None else f", source {name}"))
        for piece in pieces:
            lines.append(f"  document {piece[0].document}, tokens {piece[0].start}:{piece[0].stop}")
            if corpus is not None:
                lines[-1] += "{}\n    {}".format(*texts[corpus][piece])
    return "\n".join(lines)
