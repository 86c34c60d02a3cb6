"""A selection under `BlockShuffle` is fetched across its gaps, and only the wanted bytes are kept."""

import types
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
from fastloader.io.remote import fetching
from fastloader.io.remote.requests import Fetcher
from helpers import Remote, assert_same

N_TOKENS, BATCH_SIZE = 1 << 22, 32
BLOCKS = fl.BlockShuffle(block_tokens=1 << 14, width=4)
GROUP_BYTES = 2 * 4 << 14


@pytest.fixture(scope="module")
def remote(running_server):
    remote, random = Remote(running_server), np.random.default_rng(0)
    for name in "ab":
        ends = np.cumsum(random.integers(20, 400, N_TOKENS // 40))
        random.integers(0, 50_000, N_TOKENS // 2, np.uint16).tofile(remote.folder / f"{name}.ds")
        np.append(ends[ends < N_TOKENS // 2], N_TOKENS // 2).tofile(remote.folder / f"{name}.ds.index")
    np.save(remote.folder / "weights.npy", random.random(N_TOKENS, np.float32))
    return remote


def traffic(remote, make, n_steps, budget):
    """Compares the batches with those from the disk. Returns the requests for each block, and fetched over used."""
    samplers = [make(corpus) for corpus in remote.both("*.ds")]
    options = {"output": "numpy", "stop_step": n_steps, "prefetch": 2}
    with iter(fl.Loader(samplers[0], BATCH_SIZE, read_ahead_bytes=budget, **options)) as batches:
        first = next(batches)
        assert_same([first, *batches], list(fl.Loader(samplers[1], BATCH_SIZE, **options)))
        stats = batches.stats
    n_pieces = sum(map(len, fl.Loader(samplers[1], BATCH_SIZE).explain(0)))  # the first batch may be read in pieces
    return (stats.requests - n_pieces) / (stats.tokens / BLOCKS.block_tokens), stats.bytes_fetched / (2 * stats.tokens)


def kept(corpus, share, seed=0):
    return np.flatnonzero(np.random.default_rng(seed).random(corpus.n_documents) < share)


@pytest.mark.parametrize("share, kind", [(0.5, fl.Windows), (0.1, fl.Packed)])
def test_a_filter_costs_bytes_but_few_requests(server, remote, share, kind, caplog):
    requests, ratio = traffic(
        remote, lambda c: kind(c.select(kept(c, share)), 256, shuffle=BLOCKS), 48, 2 * GROUP_BYTES
    )
    assert requests < 1.5 and 0.8 < ratio * share < 1.3 and not caplog.records


@pytest.mark.parametrize("budget", [8 * GROUP_BYTES, 1 << 30])
def test_upsampled_and_interleaved_selections_are_fetched_by_block(server, remote, budget):
    def make(corpus):
        ids = kept(corpus, 0.4)
        views = {"a": np.repeat(ids, 1 + ids % 3), "b": np.setdiff1d(range(corpus.n_documents), ids), "c": ids[::2]}
        sources = {name: fl.Packed(corpus.select(own), 256, shuffle=BLOCKS) for name, own in views.items()}
        return fl.Mix(sources, dict.fromkeys(sources, 1))

    assert traffic(remote, make, 48, budget)[0] < 2


def test_the_columns_of_a_selection_are_fetched_by_block(server, remote):
    def make(corpus):
        is_remote = fl.corpus.contents_of(corpus).extents.remote_bytes
        place = f"{remote.url}/weights.npy" if is_remote else remote.folder / "weights.npy"
        corpus = corpus.attach({"w": place}, per="target", storage_options=remote.options if is_remote else None)
        return fl.Columns(fl.Packed(corpus.select(kept(corpus, 0.1)), 256, shuffle=BLOCKS), ["w"])

    assert traffic(remote, make, 48, 7 * GROUP_BYTES)[0] < 6  # the first batch's pieces count twice


def test_a_shuffled_selection_is_not_fetched_across_its_gaps(server, remote):
    def make(corpus):
        return fl.Packed(corpus.select(np.random.default_rng(0).permutation(corpus.n_documents)), 256, shuffle=BLOCKS)

    assert traffic(remote, make, 8, 2 * GROUP_BYTES)[1] < 1.5


RANGES = st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 30), st.integers(0, 2)), min_size=1, max_size=12)


@given(RANGES, st.booleans())
def test_lasting_requests_keep_exactly_the_wanted_bytes(ranges, by_block):
    gaps, sizes, needs = np.array(ranges).T
    starts = 200 + np.cumsum(gaps + sizes) - sizes
    content, file = np.random.default_rng(0).integers(0, 256, 800, np.uint8), types.SimpleNamespace(base=0)
    wanted = fetching.Wanted([file], starts, starts + sizes, needs)
    with mock.patch.multiple(fetching, _MAX_REQUEST=8, MAX_GAP=6, _NEAR=2):
        requests, order = fetching.make_lasting_requests(wanted, 1 / 4, np.full(3, by_block))
    for request in requests:
        request.keep(content[request.start : request.stop])
        request.address = request.data.ctypes.data
        assert request.stop - request.start <= 16
    positions = np.concatenate([np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    assert sum(len(request.data) for request in requests) == len(set(positions)) and order.tolist() == sorted(order)
    out = np.zeros(sizes.sum(), np.uint8)
    assert len(fetching.Fetched(Fetcher(), requests).copy(starts, starts + sizes, np.cumsum(sizes) - sizes, out)) == 0
    assert_same(out, content[positions])
