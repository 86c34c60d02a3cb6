import os
import pickle
import weakref

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
import reference
from fastloader.samplers.packed import planning
from helpers import DATA, assert_same, counting, documents_of, epoch, finish, refuses, start_python


class Zeros(fl.Corpus):
    """Documents of any lengths that take no memory."""

    dtype = np.uint16

    def __init__(self, lengths):
        self.document_offsets = np.concatenate([[0], np.cumsum(lengths)])
        self.n_tokens = int(self.document_offsets[-1])

    def tokens(self, start, stop):
        return np.zeros(stop - start, self.dtype)


def all_segments(sampler, number=0):
    rows = epoch(sampler, number)
    return [segment for row in range(sampler.rows_per_epoch) for segment in reference.segments(rows, row)]


@pytest.mark.parametrize("max_segments, fill", [(None, 0.99949), (12, 0.998129), (3, 0.978)])
def test_fill_on_wikipedia(max_segments, fill):
    pairs, counts = np.loadtxt(DATA / "wikipedia-512.txt", np.int64).T
    stats = fl.Packed(Zeros(np.repeat(pairs + 1, counts)), 512, max_segments=max_segments).stats
    assert stats.kept == pairs @ counts and stats.fill >= fill


@settings(max_examples=200)
@given(st.data(), st.sampled_from([2**k + d for k in range(8) for d in (0, 1)]))
def test_never_more_rows_than_best_fit_decreasing(data, seq_len):
    pairs = data.draw(st.lists(st.integers(1, seq_len), min_size=1, max_size=80)) * data.draw(st.integers(1, 3))
    assert fl.Packed(documents_of(np.add(pairs, 1)), seq_len).rows_per_epoch <= reference.best_fit_rows(pairs, seq_len)


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=50).filter(sum),
    st.integers(1, 24),
    st.sampled_from(["split", "truncate", "drop"]),
    st.none() | st.integers(1, 5),
    st.sampled_from([None, 0.1, 0.6]),
    st.integers(0, 10**9),
)
def test_every_pair_appears_once_or_is_counted(sizes, seq_len, overflow, max_segments, density, number):
    mask = np.random.default_rng(number).random(sum(sizes)) < (density or 1)
    edges = np.cumsum([0, *sizes]).tolist()
    expected = [
        piece
        for a, b in zip(edges, edges[1:], strict=False)  # noqa: RUF007
        for piece in reference.pieces(range(a, b), mask[a:b].tolist(), seq_len, overflow)
    ]
    corpus, options = documents_of(sizes, density and mask), {"overflow": overflow, "max_segments": max_segments}
    if not expected:
        with refuses(ValueError, "nothing to pack"):
            fl.Packed(corpus, seq_len, **options)
        return
    sampler = fl.Packed(corpus, seq_len, **options)
    assert sorted(all_segments(sampler, number)) == expected
    stats, pairs = sampler.stats, [max(0, size - 1) for size in sizes]
    assert stats.kept == sum(map(len, expected))
    assert stats.trained == sum(learned for piece in expected for _, _, learned in piece)
    assert stats.kept + stats.truncated + stats.dropped == stats.pairs == sum(pairs)
    assert stats.truncated == (overflow == "truncate") * sum(max(0, n - seq_len) for n in pairs)
    assert stats.kept + stats.padding == sampler.rows_per_epoch * seq_len
    assert (stats.empty_documents, stats.one_token_documents) == (sizes.count(0), sizes.count(1))


def test_the_mask_is_scanned_in_stretches(monkeypatch):
    corpus = documents_of([30, 3, 9, 0, 41, 7] * 9, np.random.default_rng(0).random(810) < 0.2)
    whole = epoch(fl.Packed(corpus, 4, overflow="split"))
    monkeypatch.setattr(planning, "SCAN_TOKENS", 16)
    assert_same(epoch(fl.Packed(corpus, 4, overflow="split")), whole)


def test_a_reader_keeps_alive_the_plan_that_it_points_to():
    sampler = fl.Packed(documents_of([3, 4, 5] * 50), 9)
    expected, order = epoch(sampler), weakref.ref(sampler._plan.order)
    del sampler._planned  # as when two threads compute it at once, and the other's result is kept
    assert order() is not None
    assert_same(epoch(sampler), expected)


def test_rows_and_companions_change_with_seed_and_epoch():
    corpus = documents_of([3, 4, 5] * 200)
    orders = [epoch(fl.Packed(corpus, 9, seed=seed), number)["inputs"] for seed, number in [(0, 0), (0, 1), (1, 0)]]
    assert len({frozenset(map(bytes, order)) for order in orders}) == 3


def test_no_target_belongs_to_another_document():
    segments = all_segments(fl.Packed(fl.Corpus.from_arrays([1, 2, 3, 4, 5], [0, 3, 5]), 4))
    assert segments == [[(1, 2, True), (2, 3, True)], [(4, 5, True)]]


def test_end_tokens_are_not_mistaken_for_padding_or_edges():
    rows = epoch(fl.Packed(fl.Corpus.from_arrays([1, 9, 2, 9], [0, 4], eos_id=9), 5, pad_id=9))
    assert rows["targets"].tolist() == [[9, 2, 9, 9, 9]]
    assert rows["loss_mask"].tolist() == rows["segment_ids"].tolist() == [[1, 1, 1, 0, 0]]


def test_a_leading_separator_is_still_a_target():
    segments = all_segments(fl.Packed(fl.Corpus.from_arrays([9, 1, 2, 9, 3], bos_id=9), 4))
    assert segments == [[(9, 1, True), (1, 2, True), (2, 9, True)], [(9, 3, True)]]


def test_refusals():
    with refuses(ValueError, "Document 1", "12 tokens", "seq_len=8", "'split'", "'truncate'", "'drop'"):
        fl.Packed(documents_of([9, 12], np.ones(21, bool)), 8)
    assert fl.Packed(documents_of([9, 2], np.ones(11, bool)), 8).rows_per_epoch == 2
    with refuses(ValueError, "eos_id="):
        fl.Packed(counting(50), 8)
    for options in {"overflow": "wrap"}, {"max_segments": 0}:
        with refuses(ValueError, *options):
            fl.Packed(documents_of([4]), 8, **options)


def test_attention_gives_the_same_loss_packed_and_unpacked():
    sizes = [5, 9, 3, 12, 7, 2]
    embed, place, out = np.random.default_rng(0).normal(size=(3, sum(sizes), 16)).astype(np.float32)

    def losses(inputs, targets, positions, mask=None):
        x = (embed[inputs] + place[positions])[None, :, None]
        with jax.default_matmul_precision("highest"):
            logits = jax.nn.dot_product_attention(x, x, x, mask=mask, is_causal=True)[0, :, 0] @ out.T
        return -np.asarray(jax.nn.log_softmax(logits))[np.arange(len(targets)), targets]

    corpus, packed = documents_of(sizes), {}
    rows = epoch(fl.Packed(corpus, 16))
    for inputs, targets, ids, positions, mask in zip(*rows.values(), strict=True):
        packed |= zip(targets[mask], losses(inputs, targets, positions, ids[:, None] == ids)[mask], strict=True)
    for document in map(corpus.document, range(len(sizes))):
        alone = losses(document[:-1], document[1:], np.arange(len(document) - 1))
        np.testing.assert_allclose([packed[token] for token in document[1:]], alone, atol=1e-4)


@pytest.fixture
def large(tmp_path):
    """Enough documents for the plan to be cached."""
    tokens = np.random.default_rng(0).integers(0, 6, 700_000, np.uint16)
    (tmp_path / "data").mkdir()
    tokens.tofile(path := tmp_path / "data" / "a.bin")
    return path


def open_packed(path):
    return fl.Packed(fl.open_corpus(path, eos_id=0), 16)


def test_a_cached_plan_is_used_only_when_whole_and_current(large, cache_dir, monkeypatch):
    large.parent.chmod(0o555)
    expected = open_packed(large).rows(range(500))
    assert os.listdir(large.parent) == ["a.bin"]
    (plan,) = cache_dir.glob("plan-*")
    good = plan.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(planning, "build_index", None)
        assert_same(pickle.loads(pickle.dumps(open_packed(large))).rows(range(500)), expected)
    middle = len(good) // 2
    for damaged in b"", good[:5], good[:middle], good[:middle] + bytes(len(good) - middle), good + b"x":
        plan.unlink()
        plan.write_bytes(damaged)
        assert_same(open_packed(large).rows(range(500)), expected)
        assert plan.read_bytes() == good

    large.parent.chmod(0o755)
    tokens = np.fromfile(large, np.uint16)[::-1]
    tokens.tofile(large.with_name("new"))
    large.with_name("new").replace(large)
    assert_same(
        open_packed(large).rows(range(500)), fl.Packed(fl.Corpus.from_arrays(tokens, eos_id=0), 16).rows(range(500))
    )


def test_packing_works_with_nowhere_to_cache(large, monkeypatch, caplog):
    expected = open_packed(large).rows(range(50))
    monkeypatch.setenv("FASTLOADER_CACHE_DIR", str(large / "under-a-file"))
    assert_same(open_packed(large).rows(range(50)), expected)
    assert "FASTLOADER_CACHE_DIR" in caplog.text


def test_processes_may_build_a_plan_at_once(large, cache_dir):
    code = """
        import sys, fastloader as fl
        print(fl.Packed(fl.open_corpus(sys.argv[1], eos_id=0), 16).rows(range(99))["inputs"].tolist())
    """
    results = [finish(process) for process in [start_python(code, large) for _ in range(3)]]
    assert set(results) == {f"{open_packed(large).rows(range(99))['inputs'].tolist()}\n"}
    assert sorted(path.suffix for path in cache_dir.iterdir()) == [".index", ".index"]


@pytest.mark.parametrize("dropped", ["segment_ids", "positions", "cu_seqlens"])
def test_a_field_can_be_dropped_without_harm_to_the_others(dropped):
    whole, fewer = (fl.Packed(documents_of([3, 9, 5, 14, 2]), 8, max_segments=4) for _ in range(2))
    fewer.fields = {name: field for name, field in whole.fields.items() if name != dropped}
    expected = {name: array for name, array in whole.rows(range(4)).items() if name != dropped}
    assert_same(fewer.rows(range(4)), expected)
    assert_same(fl.expand(fl.Loader(fewer, 4, compact=True).batch_at(0)), expected)
