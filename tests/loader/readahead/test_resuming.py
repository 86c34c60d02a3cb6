"""What a resume from a bucket waits for, and when a bucket's index is loaded whole."""

import time

import numpy as np
import pytest

import fastloader as fl
from helpers import Remote, assert_same, refuses, take
from token_files import megatron

BLOCKS = fl.BlockShuffle(block_tokens=256, width=8)


@pytest.fixture
def folder(remote):
    tokens = np.arange(60_000, dtype=np.uint16)
    megatron(remote.folder / "a", tokens[:, None], range(60_001), np.uint16, code=8)  # too many to read on opening
    fl.write_corpus(remote.folder / "own", tokens.reshape(-1, 60))
    remote.upload()
    return remote.folder


def loader_of(corpus, kind=fl.Windows, seed=0, **options):
    return fl.Loader(kind(corpus, 32, shuffle=BLOCKS, seed=seed), 4, output="numpy", **options)


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", [("a.bin", fl.Windows), ("own/train", fl.Packed)])
def test_a_resume_takes_three_round_trips(server, remote, folder, name, kind):
    with iter(loader_of(fl.open_corpus(folder / name), kind, start_step=50)) as batches:
        state, expected = batches.get_state(), next(batches)
    next(iter(loader_of(remote.open(name), kind)))  # compiles
    server.configure(delay=1)
    started = time.monotonic()
    with iter(loader_of(remote.open(name), kind)) as batches:
        batches.set_state(state)
        assert_same(next(batches), expected)
        assert time.monotonic() - started < 4


def test_a_refused_state_leaves_the_iterator_where_it_was_and_runs_no_transform(remote, folder):
    state = iter(loader_of(fl.open_corpus(folder / "a.bin"), seed=1, start_step=50)).get_state()
    called = []
    for transform in lambda batch, rows: called.append(rows) or batch, None:
        with iter(loader := loader_of(remote.open("a.bin"), transform=transform)) as batches:
            with refuses(ValueError, "seed"):
                batches.set_state(state)
            assert batches.step == 0 and (transform is None or not called)
            assert_same(take(batches, 2), [loader.batch_at(0), loader.batch_at(1)])


def test_a_modest_index_is_loaded_once_searching_it_has_cost_as_much(server):
    remote = Remote(server)
    (ends := np.arange(1, 200_001) * 3).tofile(remote.folder / "a.ds.index")
    np.zeros(ends[-1], np.uint16).tofile(remote.folder / "a.ds")
    ours, theirs = (fl.Packed(corpus, 32, shuffle=BLOCKS) for corpus in remote.both("a.ds"))
    server.configure(log=True)
    for rows, is_whole in (range(2), False), (range(2, 2000, 9), True):
        assert_same(ours.rows(rows), theirs.rows(rows))
        sizes = [stop - start for method, key, start, stop in server.log() if method == "GET" and "index" in key]
        assert (max(sizes) == ends.nbytes) == is_whole and len(sizes) < 12


@pytest.mark.slow
def test_the_sources_of_a_mixture_wait_for_the_bucket_together(server, remote, folder):
    def loader(open_corpus, **options):
        sources = {str(i): fl.Packed(open_corpus("a.bin"), 32, shuffle=BLOCKS, seed=i) for i in range(12)}
        return fl.Loader(fl.Mix(sources, dict.fromkeys(sources, 1)), 24, output="numpy", **options)

    with iter(loader(lambda name: fl.open_corpus(folder / name), start_step=50)) as batches:
        state, expected = batches.get_state(), take(batches, 2)
    next(iter(loader(remote.open)))  # compiles
    with iter(loader(remote.open, read_ahead_bytes=1 << 20)) as batches:
        server.configure(delay=0.5)
        started = time.monotonic()
        batches.set_state(state)
        assert_same(take(batches, 2), expected)
        assert time.monotonic() - started < 12 * 0.5  # less than one round trip for each source
