import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from helpers import documents_of, refuses


def masked(corpus):
    return documents_of(corpus.document_lengths, np.arange(corpus.n_tokens) % 11 < 3)


SAMPLERS = {
    "windows": lambda c: fl.Windows(c, 4, seed=1),
    "padded": lambda c: fl.Windows(c, 5, pad=True, shuffle=False, segments=True),
    "random": lambda c: fl.RandomWindows(c, 4, segments=True),
    "within": lambda c: fl.RandomWindows(c, 4, within_documents=True),
    "packed": lambda c: fl.Packed(c, 6, max_segments=2),
    "windows by block": lambda c: fl.Windows(c, 3, pad=True, shuffle=fl.BlockShuffle(block_tokens=10, width=3)),
    "packed by block": lambda c: fl.Packed(c, 6, shuffle=fl.BlockShuffle(block_tokens=20, width=4)),
    "truncated": lambda c: fl.Packed(c, 6, overflow="truncate"),
    "dropped": lambda c: fl.Packed(c, 6, overflow="drop"),
    "masked": lambda c: fl.Packed(masked(c), 3, overflow="split"),
    "unshifted": lambda c: fl.Packed(masked(c), 4, overflow="split", max_segments=2, shift=False),
    "preferences": lambda c: fl.Preferences(c.select([0, 0, *range(c.n_documents // 2 * 2)]), 12, overflow="drop"),
    "streams": lambda c: fl.Streams(c, 4, 3, stream_len=6, reset_at_documents=True),
    "marked": lambda c: fl.MarkPattern(fl.Packed(c, 6), [1]),
    "per epoch": lambda c: fl.PerEpoch(lambda e: fl.Packed(c, 6, seed=e)),
}


def check_spans(loader, step, corpora):
    """Returns what `explain` says of a step, having checked that its spans hold the batch's tokens."""
    batch, explained = loader.batch_at(step), loader.explain(step)
    for row, spans in enumerate(explained):
        parts = [corpora[span.source].document(span.document)[span.start : span.stop] for span in spans]
        if "tokens" in batch:
            assert batch["tokens"][row][batch["segment_ids"][row] > 0].tolist() == [t for part in parts for t in part]
            continue
        if isinstance(loader.sampler, fl.Preferences):
            for side, part in enumerate(parts):
                assert batch["targets"][row, side][batch["loss_mask"][row, side]].tolist() == part[1:].tolist()
            continue
        if parts and isinstance(loader.sampler, fl.Windows | fl.RandomWindows | fl.Streams):
            parts = [np.concatenate(parts)]
        inputs, targets = [t for part in parts for t in part[:-1]], [t for part in parts for t in part[1:]]
        assert batch["inputs"][row].tolist() == inputs + [0] * (batch["inputs"].shape[1] - len(inputs))
        assert batch["targets"][row, : len(targets)].tolist() == targets
    return explained


@pytest.mark.parametrize("kind", SAMPLERS)
@settings(max_examples=15)
@given(sizes=st.lists(st.integers(0, 25), max_size=40))
def test_find_and_explain_invert_each_other(kind, sizes):
    corpus = documents_of([7, *sizes])
    sampler = SAMPLERS[kind](corpus)
    corpus = getattr(sampler, "corpus", corpus)
    options = {"batch_size": 3} if sampler.lanes else {"batch_size": {0: 2, 2: 3}, "skip_rows": [(1, 2), (9, 12)]}
    loader, expected = fl.Loader(sampler, epochs=2, output="numpy", **options), {}
    for step in range(len(loader)):
        numbers = loader.row_numbers(step)
        for row, spans in enumerate(check_spans(loader, step, {None: corpus})):
            for span in spans:
                expected.setdefault((span.document, numbers[row] // sampler.rows_per_epoch), set()).add((step, row))
    for document in range(corpus.n_documents):
        for number in 0, 1:
            assert loader.find(document, epoch=number) == sorted(expected.get((document, number), ()))


def test_find_and_explain_in_a_mixture_with_phases():
    corpora = {name: documents_of([3, 9, 5, 14, 2] * 3, first=1000 * i) for i, name in enumerate(["a", "b", "c"])}
    sources = {name: fl.Packed(corpus, 6) for name, corpus in corpora.items()}
    weights = {0: {"a": 3, "b": 1, "c": 0.7}, 31: {"b": 1, "c": 2}, 60: {"a": 1, "b": 5}}
    loader, seen = fl.Loader(fl.Mix(sources, weights), {0: 4, 3: 8}, output="numpy"), {}
    for step in range(40):
        for row, spans in enumerate(check_spans(loader, step, corpora)):
            for span in spans:
                seen.setdefault((span.source, span.document), set()).add((step, row))
    for (source, document), places in seen.items():
        found = {place for number in range(20) for place in loader.find(document, epoch=number, source=source)}
        assert {place for place in found if place[0] < 40} == places
    assert loader.find(0, epoch=99, source="c") == []
    with refuses(ValueError, "source"):
        loader.find(0)


def test_a_mixture_of_mixtures_names_both_levels():
    packed = fl.Packed(documents_of([5, 5]), 4)
    inner = fl.Mix({"x": packed, "y": packed}, {"x": 1, "y": 1})
    loader = fl.Loader(fl.Mix({"in": inner, "z": packed}, {"in": 1, "z": 1}), 4, output="numpy")
    ((step, row),) = loader.find(1, epoch=3, source="in/y")
    assert loader.explain(step)[row] == [fl.Span("in/y", 1, 0, 5)]
    assert loader.batch_at(step)["inputs"][row].tolist() == [5, 6, 7, 8]
