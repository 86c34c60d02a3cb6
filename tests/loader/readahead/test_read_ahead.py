"""What an iterator requests from an object store, as the server counts it."""

import gc
import threading
import time

import numpy as np
import pytest

import fastloader as fl
from fastloader.io.remote.requests import Request
from fastloader.loader.readahead import budget
from fastloader.loader.readahead import fetching as readahead
from helpers import Remote, take

SEQ_LEN, N_TOKENS = 256, 1 << 23
BLOCKS = fl.BlockShuffle(block_tokens=1 << 14, width=32)
GROUP_BYTES, GROUP_STEPS = 2 * 32 << 14, 32 * 64 // 32  # with 32 rows a step


@pytest.fixture(scope="module")
def remote(running_server):
    remote = Remote(running_server)
    ends = np.cumsum(np.random.default_rng(0).integers(20, 400, N_TOKENS // 20))
    np.zeros(N_TOKENS, np.uint16).tofile(remote.folder / "a.ds")
    np.append(ends[ends < N_TOKENS], N_TOKENS).tofile(remote.folder / "a.ds.index")
    return remote


@pytest.fixture
def corpus(server, remote):
    return remote.open("a.ds")


def traffic(server, sampler, n_steps, batch_size=32, **options):
    """Requests, and bytes fetched for each byte used."""
    server.clear()
    with iter(fl.Loader(sampler, batch_size, output="numpy", stop_step=n_steps, **options)) as batches:
        assert sum(1 for _ in batches) == n_steps
        stats, counts = batches.stats, server.counts()
    assert (stats.requests, stats.bytes_fetched) == (counts["requests"], counts["bytes"])
    return stats.requests, stats.bytes_fetched / (2 * stats.tokens)


def test_the_global_order_fetches_little_that_it_does_not_use(server, corpus):
    requests, ratio = traffic(server, fl.Windows(corpus, SEQ_LEN), 60, read_ahead_bytes=1 << 20)
    assert requests <= 60 * 32 and 0.95 < ratio < 1.15


@pytest.mark.parametrize(
    "make", [lambda c: fl.Windows(c, SEQ_LEN, shuffle=False), lambda c: fl.Streams(c, SEQ_LEN, 32)]
)
def test_neighbours_are_merged(server, corpus, make):
    requests, ratio = traffic(server, make(corpus), 500, read_ahead_bytes=8 << 20)
    assert requests < 500 * 32 / 10 and ratio < 1.05


@pytest.mark.parametrize("view", [lambda c: c.split(0.1)[0], lambda c: c.select(range(0, 3000, 3))])
@pytest.mark.parametrize("shuffle", [True, BLOCKS])
def test_a_corpus_that_fits_the_budget_is_fetched_once(server, corpus, view, shuffle):
    sampler = fl.Packed(view(corpus), SEQ_LEN, shuffle=shuffle)
    _, ratio = traffic(server, sampler, 4 * sampler.rows_per_epoch // 32, read_ahead_bytes=3 << 20)
    assert 4 * ratio < (1.01 if sampler.corpus.n_documents > 1000 else 1.3 if shuffle is True else 3.3)  # with gaps


@pytest.mark.parametrize("room", [1.01, 4])
@pytest.mark.parametrize(
    "wrap", [fl.Wrapper, lambda s: fl.PerEpoch(lambda e: s), lambda s: fl.Map(s, lambda r, k: r, name="m")]
)
def test_each_block_is_fetched_once(server, corpus, wrap, room, caplog):
    sampler = wrap(fl.Packed(corpus, SEQ_LEN, shuffle=BLOCKS))
    requests, ratio = traffic(server, sampler, 4 * GROUP_STEPS, read_ahead_bytes=int(room * GROUP_BYTES), prefetch=2)
    assert requests < 4 * 32 + 200 and ratio < 1.02 and not caplog.records  # the first batch is in pieces


def test_eight_ranks_share_the_blocks_of_a_mixture(server, corpus):
    sources = {str(i): fl.Windows(part, SEQ_LEN, shuffle=BLOCKS) for i, part in enumerate(corpus.split(0.5))}
    for sampler, n_steps in (sources["0"], 32), (fl.Mix(sources, {"0": 3, "1": 1}), 32):
        options = {"world_size": 8, "read_ahead_bytes": GROUP_BYTES}
        assert np.mean([traffic(server, sampler, n_steps, 256, rank=rank, **options)[1] for rank in range(8)]) < 1.3


def test_a_rare_source_keeps_its_blocks_between_visits(server, corpus):
    sources = {
        name: fl.Windows(part, SEQ_LEN, shuffle=BLOCKS) for name, part in zip("ab", corpus.split(0.8), strict=True)
    }
    server.configure(log=True)
    traffic(server, fl.Mix(sources, {"a": 200, "b": 1}), 10 * GROUP_STEPS, read_ahead_bytes=5 * GROUP_BYTES // 2)
    rare = [stop - start for _, _, start, stop in server.log() if start >= 2 * sources["a"].corpus.n_tokens]
    assert sum(rare) < 1.05 * GROUP_BYTES


@pytest.mark.parametrize(
    "shuffle, room, every",
    [(True, 100_000, 1), (BLOCKS, 3 * GROUP_BYTES // 2, 1), (BLOCKS, GROUP_BYTES // 3, 1), (BLOCKS, GROUP_BYTES, 3)],
)
def test_what_is_read_ahead_stays_within_the_budget(server, corpus, shuffle, room, every, monkeypatch):
    corpus = corpus.select(range(0, corpus.n_documents, every))
    held, peak, lock, submit = [0], [0], threading.RLock(), readahead.Fetcher.submit

    class Counted(Request):
        size = 0

        def __del__(self):
            with lock:
                held[0] -= self.size

    def counting(fetcher, requests, *, urgent):
        with lock:
            for request in () if urgent else requests:
                request.size = request.n_bytes
                held[0] += request.size
            peak[0] = max(peak[0], held[0])
        submit(fetcher, requests, urgent=urgent)

    monkeypatch.setattr("fastloader.io.remote.fetching.Request", Counted)
    monkeypatch.setattr(readahead.Fetcher, "submit", counting)
    traffic(server, fl.Windows(corpus, SEQ_LEN, shuffle=shuffle), 3 * GROUP_STEPS, read_ahead_bytes=room, prefetch=3)
    assert room / 3 < peak[0] <= room


def test_the_first_batch_waits_only_for_its_own_bytes(server, corpus):
    sampler = fl.Packed(corpus, SEQ_LEN, shuffle=BLOCKS)
    server.configure(log=True, delay=0.05)
    with iter(fl.Loader(sampler, 8, start_step=10**9, read_ahead_bytes=1 << 22, output="numpy")) as batches:
        next(batches)
    sizes = [stop - start for _, _, start, stop in server.log()]
    n_pieces = sum(map(len, fl.Loader(sampler, 8).explain(10**9)))
    assert max(sizes[: n_pieces // 2]) < 4 * SEQ_LEN and sum(sizes[: n_pieces // 2]) < 8 * 2 * 2 * SEQ_LEN


def test_only_the_index_pages_of_blocks_in_use_are_read(server):
    remote, n = Remote(server), 2_000_000
    ends = np.cumsum(np.random.default_rng(0).integers(1, 2000, n) * np.where(np.arange(n) < n // 2, 1, 30))
    ends.tofile(remote.folder / "a.ds.index")
    with (remote.folder / "a.ds").open("wb") as file:
        file.truncate(2 * ends[-1])
    ours, theirs = (
        fl.Loader(fl.Packed(c, 512, shuffle=fl.BlockShuffle()), 4, output="numpy") for c in remote.both("a.ds")
    )
    assert np.array_equal(ours.batch_at(10**9)["segment_ids"], theirs.batch_at(10**9)["segment_ids"])
    assert server.counts()["bytes"] < ends.nbytes / 10


@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_an_iterator_stops_its_requests(server, corpus, how):
    server.configure(delay=0.1)
    batches = iter(fl.Loader(fl.Windows(corpus, SEQ_LEN), 256, read_ahead_bytes=8 << 20, output="numpy"))
    take(batches, 4)
    if how == "close":
        batches.close()
    else:
        del batches
        gc.collect()
    time.sleep(0.5)
    before = server.counts()["requests"]
    time.sleep(0.5)
    assert server.counts()["requests"] == before
    assert "fastloader-read-ahead" not in [thread.name for thread in threading.enumerate()]


def test_warnings_come_once_and_name_the_remedies(server, corpus, caplog, monkeypatch):
    monkeypatch.setattr(readahead, "_RATE_SECONDS", 0)
    monkeypatch.setattr(budget, "_HIGH_REQUEST_RATE", 1)
    options = {"read_ahead_bytes": 1 << 21, "prefetch": 2}
    traffic(server, fl.Windows(corpus, SEQ_LEN, shuffle=BLOCKS), 60, **options)
    traffic(server, fl.Windows(corpus.split(0.1)[0], SEQ_LEN), 60, **options)
    assert not caplog.records
    traffic(server, fl.Windows(corpus, SEQ_LEN), 60, **options)
    assert len(caplog.records) == 1 and "BlockShuffle" in caplog.text

    caplog.clear()
    sampler = fl.Windows(corpus, SEQ_LEN, shuffle=BLOCKS)
    fl.Loader(sampler, 32, read_ahead_bytes=GROUP_BYTES // 2, output="numpy", rank=0, world_size=2)
    assert not caplog.records
    fl.Loader(sampler, 32, read_ahead_bytes=GROUP_BYTES // 2)
    assert len(caplog.records) == 1 and all(word in caplog.text for word in ("read_ahead_bytes", "width", "524,288"))
