"""Documents of one length need no offsets: arithmetic gives the same rows, and takes no memory."""

import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
from fastloader.corpus import contents_of
from helpers import epoch


def samplers_of_documents(seq_len):
    return [
        lambda c: fl.Windows(c, seq_len, pad=True, segments=True),
        lambda c: fl.Windows(c, seq_len, pad=True, segments=True, shuffle=fl.BlockShuffle(block_tokens=4 * seq_len)),
        lambda c: fl.RandomWindows(c, seq_len, segments=True),
        lambda c: fl.RandomWindows(c, seq_len, within_documents=True),
        lambda c: fl.Streams(c, seq_len, 2, stream_len=2 * seq_len, reset_at_documents=True),
        lambda c: fl.Packed(c, seq_len),
        lambda c: fl.Packed(c, seq_len, overflow="truncate", max_segments=2),
        lambda c: fl.Packed(c, seq_len, overflow="drop"),
        lambda c: fl.Packed(c, seq_len, overflow="error"),
    ]


@given(
    doc_len=st.integers(1, 12),
    n=st.integers(1, 9),
    short=st.integers(0, 11),
    seq_len=st.integers(1, 14),
    bos=st.booleans(),
)
def test_arithmetic_gives_the_rows_that_offsets_give(doc_len, n, short, seq_len, bos):
    options, short = {"bos_id": 0} if bos else {}, short % doc_len
    corpus = fl.Corpus.from_arrays(np.arange(n * doc_len), doc_len=doc_len, **options)
    if short:
        last = fl.Corpus.from_arrays(np.arange(short), **options)
        last.doc_len = doc_len
        corpus = fl.concatenate([corpus, last])
    assert contents_of(corpus).documents.length == doc_len
    offsets = np.minimum(np.arange(corpus.n_documents + 1) * doc_len, corpus.n_tokens)
    listed = fl.Corpus.from_arrays(np.array(corpus.tokens(0, corpus.n_tokens).tolist()), offsets, **options)

    def outcome(make, corpus):
        try:
            sampler = make(corpus)
        except fl.FastloaderError as error:
            return str(error).replace(contents_of(corpus).name, "")
        identity = {**sampler.identity(1), "corpus": None}
        found = [sampler.find(i) for i in (0, corpus.n_documents - 1)]
        return {k: v.tolist() for k, v in epoch(sampler).items()}, getattr(sampler, "stats", None), identity, found

    for make in samplers_of_documents(seq_len):
        assert outcome(make, corpus) == outcome(make, listed)


def test_equal_documents_take_no_memory(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(1 << 40)
    corpus, makers = fl.open_corpus(tmp_path / "a.bin", doc_len=2048, read="pread"), samplers_of_documents(1500)[:7]
    corpus = fl.concatenate([corpus.split(0.99)[0], corpus, corpus, corpus])
    assert corpus.n_tokens > 2e12
    for make in makers:  # compiles the kernels
        make(corpus.select(range(9))).rows([0])
    tracemalloc.start()
    try:
        for make in makers:
            assert make(corpus).rows([10**9])["inputs"].shape == (1, 1500)
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()
