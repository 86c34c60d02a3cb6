"""Views: packing from a selection of documents, and the memory that a selection takes."""

import shutil

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, in_new_process, interleave, memory, reset_peak_memory
from benchmarks.packing import BATCH_SIZE, SEQ_LEN, sparse_corpus

N_SELECTED = 10_000_000


def selection_memory(folder, scattered):
    """The peak of added memory in bytes, from `select` to a first row."""
    corpus, chosen = fl.open_corpus(folder), range(N_SELECTED // 2, 3 * N_SELECTED // 2)
    fl.Windows(corpus.select([1, 0]), SEQ_LEN, pad=True, segments=True).rows([0])  # loads the kernels and the index
    if scattered:
        chosen = np.random.default_rng(0).permutation(2 * N_SELECTED)[:N_SELECTED]
    before = reset_peak_memory()
    view = corpus.select(chosen)
    fl.Windows(view, SEQ_LEN, segments=scattered).rows([0])
    assert view.n_documents == N_SELECTED
    return 1e6 * (memory("VmHWM") - before)


def run(data):
    random, corpus = np.random.default_rng(0), data.corpus()
    # The same tokens as millions of short documents, where searching the selection costs the most.
    ends = np.cumsum(random.geometric(1 / 128, corpus.n_tokens // 128))
    short = fl.Corpus.from_arrays(data.tokens(), np.concatenate([[0], ends[ends < corpus.n_tokens], [corpus.n_tokens]]))
    table = Table(
        "Packed 64 x 2,048 from a view: time a batch", ["documents", "all", "a random half", "half, shuffled"]
    )
    shares = {}
    for name, whole in ("real lengths", corpus), ("128 tokens on average", short):
        half = np.flatnonzero(random.random(whole.n_documents) < 0.5)
        views = whole, whole.select(half), whole.select(random.permutation(half))
        loaders = [fl.Loader(fl.Packed(view, SEQ_LEN), BATCH_SIZE, output="numpy") for view in views]
        timings = interleave({i: iter(loader).__next__ for i, loader in enumerate(loaders)})
        table.rows.append([f"{whole.n_documents:,}, {name}", *map(str, timings.values())])
        shares[name] = timings[0].median / max(timings[1].median, timings[2].median)
    yield table
    for name, share in shares.items():
        yield at_least(f"Packed from half of the documents, against all: {name}", 0.7, share, "%")

    folder = sparse_corpus(data, "selected", np.resize(data.real.document_lengths, 2 * N_SELECTED))
    each = in_new_process(selection_memory, folder, True) / N_SELECTED
    yield at_most("Selecting 10 M documents, peak memory for each", 40, each, " bytes")
    whole = in_new_process(selection_memory, folder, False) / 1e6
    yield at_most("Selecting a range of 10 M documents, peak memory in all", 1, whole, " MB")
    shutil.rmtree(folder)
