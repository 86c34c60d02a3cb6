"""Small corpora, loaders and a nested mixture. Tokens count up from `first`, and 0 is padding."""

import numpy as np

import fastloader as fl

SOME = [(i * i * 7 + i) % 23 + 2 for i in range(60)]


def corpus_of(lengths, leading=False, first=1):
    tokens = np.arange(first, first + sum(lengths))
    return fl.Corpus.from_arrays(tokens, np.cumsum([0, *lengths]), bos_id=0 if leading else None)


def loader_of(sampler, batch_size=2, **options):
    return fl.Loader(sampler, batch_size, output="numpy", prefetch=0, **options)


def nested(first_row=40):
    leaves = {name: fl.Packed(corpus_of(SOME, first=1 + 1000 * i), 8) for i, name in enumerate("bc", 1)}
    inner = fl.Mix(
        {"b": fl.MarkPattern(leaves["b"], [1]), "c": fl.MarkPattern(leaves["c"], [1])},
        {0: {"b": 1}, 9: {"b": 1, "c": 2}},
    )
    outer = {"a": fl.MarkPattern(fl.Packed(corpus_of(SOME).select(range(5, 60)), 8), [1]), "in": fl.Wrapper(inner)}
    return fl.Mix(outer, {0: {"a": 1, "in": 1}, first_row: {"a": 1, "in": 3}})
