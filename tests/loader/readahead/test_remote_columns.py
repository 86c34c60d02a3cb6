"""Columns in a bucket: the same rows as from a disk, read ahead within the budget, and pinned to one version."""

import re

import numpy as np
import pytest

import fastloader as fl
from fastloader.io.remote import requests
from helpers import Remote, assert_same, refuses

SEQ_LEN, N_TOKENS, N_DOCUMENTS = 64, 1 << 17, 1024
WIDTH = 2 + 64


@pytest.fixture(scope="module")
def remote(running_server):
    remote, random = Remote(running_server), np.random.default_rng(0)
    random.integers(0, 1000, N_TOKENS).astype(np.uint16).tofile(remote.folder / "a.ds")
    ends = np.sort(random.choice(N_TOKENS, N_DOCUMENTS - 1, replace=False))
    np.append(ends, N_TOKENS).tofile(remote.folder / "a.ds.index")
    np.save(remote.folder / "top.npy", random.integers(0, 1 << 30, (N_TOKENS, 16), np.int32))
    np.save(remote.folder / "w.npy", random.random(N_DOCUMENTS, np.float32))
    return remote


def rows_from(remote, corpus, place, shuffle):
    corpus = corpus.attach({"top": f"{place}/top.npy"}, per="input", storage_options=remote.options)
    corpus = corpus.attach({"w": f"{place}/w.npy"}, per="document", storage_options=remote.options)
    return fl.Columns(fl.Packed(corpus, SEQ_LEN, shuffle=shuffle), ["top", "w"])


@pytest.mark.parametrize(
    ("shuffle", "budget", "most_requests", "local_tokens"),
    [
        (fl.BlockShuffle(block_tokens=2048, width=8), 3 << 20, 2 * 64 + 100, False),
        (fl.BlockShuffle(block_tokens=2048, width=8), 3 << 20, 64 + 100, True),
        (True, 1 << 30, 20, False),
        (True, 1 << 20, 3000, True),
    ],
)
def test_an_epoch_is_read_ahead_once(server, remote, monkeypatch, caplog, shuffle, budget, most_requests, local_tokens):
    far, near = remote.both("a.ds")
    loader = fl.Loader(
        rows_from(remote, near if local_tokens else far, remote.url, shuffle),
        32, epochs=1, output="numpy", read_ahead_bytes=budget,
    )  # fmt: skip
    expected = list(fl.Loader(rows_from(remote, near, remote.folder, shuffle), 32, epochs=1, output="numpy"))
    urgent, submit = [], requests.Fetcher.submit

    def counting(self, wanted, *, urgent, note=urgent.extend):
        note(wanted if urgent else [])
        submit(self, wanted, urgent=urgent)

    monkeypatch.setattr(requests.Fetcher, "submit", counting)
    server.clear()
    with iter(loader) as batches:
        assert_same(list(batches), expected)
        stats, counts = batches.stats, server.counts()
    assert (stats.requests, stats.bytes_fetched) == (counts["requests"], counts["bytes"])
    assert stats.requests <= most_requests and stats.bytes_fetched < 1.1 * WIDTH * N_TOKENS
    assert len(urgent) < 100 and not caplog.text  # only the first step waits for requests of its own


def test_blocks_that_do_not_fit_are_read_in_pieces_and_a_size_is_named(server, remote, caplog):
    def fetched(block_tokens):
        sampler = rows_from(
            remote, remote.open("a.ds"), remote.url, fl.BlockShuffle(block_tokens=block_tokens, width=8)
        )
        with iter(fl.Loader(sampler, 32, stop_step=16, output="numpy", read_ahead_bytes=2 << 20)) as batches:
            assert len(list(batches)) == 16
            return batches.stats.bytes_fetched / (WIDTH * batches.stats.tokens)

    assert fetched(1 << 14) < 1.3
    (named,) = re.findall(r"block_tokens=(\d+)", caplog.text)
    caplog.clear()
    assert fetched(int(named)) < 1.3 and not caplog.text


def test_a_replaced_column_is_refused(server, remote):
    np.save(path := remote.folder / "new.npy", np.zeros(N_TOKENS, np.int8))
    corpus = remote.open("a.ds").attach({"x": f"{remote.url}/new.npy"}, per="input", storage_options=remote.options)
    np.save(path, np.ones(N_TOKENS, np.int8))
    with refuses(OSError, "new.npy"):
        fl.Columns(fl.Packed(corpus, SEQ_LEN), ["x"]).rows([0])
