import grain
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
import reference
from helpers import assert_resumes, assert_same, refuses, take, through_json, write_jsonl


def filled(lengths, budget=10, **options):
    buffer = fl.PackBuffer(budget, **options)
    for i, n in enumerate(lengths):
        buffer.append({"input_ids": [1] * n, "id": i})
    return buffer


def sizes(batches):
    return [[len(sample["input_ids"]) for sample in batch] for batch in batches]


@pytest.mark.parametrize(
    "lengths, expected",
    [
        ([6, 5, 4, 3, 2], [[6, 4], [5, 3, 2]]),
        ([6, 5, 5, 3], [[6, 3], [5, 5]]),
        ([2, 15, 3], [[2, 3], [15]]),
        ([15, 0, 3], [[15], [0, 3]]),
    ],
)
def test_a_pop_takes_what_fits_in_arrival_order(lengths, expected):
    assert sizes(filled(lengths).drain()) == expected


def test_the_other_methods_of_the_buffer():
    assert [filled(lengths, min_samples=3).ready for lengths in ([5, 5], [3, 3, 3], [3, 3, 4])] == [False, False, True]
    buffer, other = filled([15, 4, 3]), filled([2])
    other.append({"input_ids": np.zeros(50), "attention_mask": np.arange(50) < 5})
    buffer.merge(other)
    assert (len(buffer), buffer.n_tokens, len(other), other.n_tokens) == (5, 29, 0, 0)
    assert buffer.pop(budget=3) == [{"input_ids": [1, 1, 1], "id": 2}]
    assert sizes([buffer.pop(), buffer.pop()]) == [[4, 2], [50]]
    with refuses(ValueError, "15 tokens", "force=True"):
        buffer.pop()
    assert sizes([buffer.pop(force=True)]) == [[15]]
    with refuses(ValueError, "empty"):
        buffer.pop(force=True)
    with refuses(TypeError, "input_ids"):
        buffer.append({"text": "x"})


def samples_of(lengths, density=None):
    documents = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    if density is None:
        return documents
    return [
        {"input_ids": ids, "loss_mask": np.random.default_rng(i).random(len(ids)) < density}
        for i, ids in enumerate(documents)
    ]


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=60),
    st.integers(1, 16),
    st.integers(1, 4),
    st.integers(0, 12),
    st.sampled_from(["split", "truncate", "drop"]),
    st.none() | st.integers(1, 3),
    st.sampled_from([None, 0.3]),
)
def test_pack_stream_follows_the_buffers_rule(lengths, seq_len, batch_size, min_samples, overflow, limit, density):
    samples = samples_of(lengths, density)
    given_ = [(s["input_ids"], s["loss_mask"]) if density else (s, np.ones(len(s), bool)) for s in samples]
    pieces = [
        piece for ids, mask in given_ for piece in reference.pieces(ids.tolist(), mask.tolist(), seq_len, overflow)
    ]
    expected = reference.buffered_rows(pieces, seq_len, min_samples, limit)
    batches = iter(
        fl.pack_stream(
            iter(samples), seq_len, batch_size, min_samples=min_samples, overflow=overflow, max_segments=limit
        )
    )
    rows = [reference.segments(batch, row) for batch in batches for row in range(batch_size)]
    assert rows == expected + [[]] * (-len(expected) % batch_size)
    stats = batches.stats
    assert stats.kept == sum(map(len, pieces)) and stats.kept + stats.padding == len(rows) * seq_len
    assert stats.kept + stats.truncated + stats.dropped == stats.pairs == sum(max(0, n - 1) for n in lengths)


SAMPLES = samples_of([3, 9, 1, 14, 5, 6, 0, 7] * 5, 0.8)


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: SAMPLES,
        lambda: iter(SAMPLES),
        lambda: grain.MapDataset.source(SAMPLES).shuffle(0).filter(lambda sample: len(sample["input_ids"]) != 5),
        lambda: grain.MapDataset.source(SAMPLES).to_iter_dataset(grain.ReadOptions(2, 4)),
    ],
)
def test_the_state_covers_the_buffer(make_input):
    def make():
        return fl.pack_stream(make_input(), 8, 2, min_samples=5)

    expected, running = list(make()), iter(make())
    for step in range(len(expected) + 1):
        restored = iter(make())
        restored.set_state(through_json(running.get_state()))
        assert_same(list(restored), expected[step:])
        next(running, None)


def test_pack_stream_rejects_bad_input():
    batches = iter(fl.pack_stream([[1, 2], [1] * 10], 8, 1, overflow="error"))
    state = batches.get_state()
    for _ in range(2):
        with refuses(ValueError, "Sample 1", "10 tokens"):
            next(batches)
        assert batches.get_state() == state
    with refuses(ValueError, "seq_len was 8 but is 9"):
        iter(fl.pack_stream([[1, 2]], 9, 1, overflow="error")).set_state(state)
    for sample, word in ([1, 2**31], "int32"), ("text", "integer"), ({"ids": [1]}, "input_ids"):
        with refuses(Exception, word):
            list(fl.pack_stream([sample], 8, 1))


def test_a_source_may_reuse_its_array_and_pad_its_samples():
    def reusing(array):
        for i in range(6):
            array[:] = i
            yield array

    assert next(iter(fl.pack_stream(reusing(np.empty(2, np.int32)), 6, 1)))["inputs"].tolist() == [[0, 1, 2, 3, 4, 5]]
    assert [int(x[0]) for x in list(fl.to_device(reusing(np.empty(1 << 16, np.int32))))] == [0, 1, 2, 3, 4, 5]
    padded = [{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}]
    assert next(iter(fl.pack_stream(padded, 2, 1)))["inputs"].tolist() == [[5, 0]]


@pytest.fixture
def files(tmp_path):
    texts = [f"text {i} " * (i % 5) for i in range(40)]
    return [write_jsonl(tmp_path / f"{i}.jsonl", texts[i : i + 10]) for i in range(0, 40, 10)]


def test_tokenized_documents_match_prepare_and_are_split_across_ranks(files, tmp_path):
    files.append(tmp_path / "long.txt")
    files[-1].write_text("many words " * 200_000)
    fl.prepare(files, tmp_path / "out", val=0, test=0)
    corpus = fl.open_corpus(tmp_path / "out")
    for rank in range(3):
        documents = iter(fl.TokenizedDocuments(files, rank=rank, world_size=3))
        assert_same(list(documents), [corpus.document(i) for i in range(rank, corpus.n_documents, 3)])
        assert documents.skipped == {"blank": 8}
    with refuses(ValueError, "world_size was 3 but is 4"):
        iter(fl.TokenizedDocuments(files, rank=2, world_size=4)).set_state(documents.get_state())


@pytest.mark.parametrize("prefetch", [0, 2])
def test_training_from_raw_files_resumes_exactly(files, prefetch):
    def documents():
        return fl.TokenizedDocuments(files, tokenizer="bytes", rank=1, world_size=2)

    def make():
        return fl.to_device(fl.pack_stream(documents(), 16, 2, min_samples=4), prefetch=prefetch)

    assert_resumes(documents)
    assert_resumes(make)
    grain.experimental.assert_equal_output_after_checkpoint(make().map(jax.device_get))
    assert isinstance(take(make(), 1)[0]["inputs"], jax.Array)


def test_documents_from_a_generator_resume_on_a_new_one_and_never_on_a_used_one():
    def make():
        return iter(fl.TokenizedDocuments((f"{i} " + "word " * 20_000 for i in range(40)), tokenizer="bytes"))

    used, fresh = make(), make()
    take(used, 2)
    state = used.get_state()
    fresh.set_state(state)
    assert bytes(next(fresh)[:2].tolist()) == b"2 "
    used.set_state(state)
    with refuses(ValueError, "cannot go back"):
        next(used)


def test_to_device_shards_trees_and_passes_errors_on():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",)), jax.P("data"))
    good = {"x": np.arange(4), "pair": (np.ones((4, 3)), np.zeros(4, bool))}
    batches = iter(fl.to_device([good, {"x": np.array([1, 2**40])}, good], sharding))
    first = next(batches)
    assert first["x"].sharding == first["pair"][0].sharding == sharding and first["x"].tolist() == [0, 1, 2, 3]
    for _ in range(2):
        with refuses(ValueError, "'x'", 2**40):
            next(batches)
