"""What users have stored must keep working. The files in tests/data are never made again: only added to."""

import hashlib
import json

import numpy as np
import pytest

import fastloader as fl
from fastloader.cli import main
from helpers import DATA, take, write_track

V1, V2 = DATA / "v1", DATA / "v2"


def digest(batches):
    arrays = [(name, np.asarray(batch[name])) for batch in batches for name in sorted(batch)]
    described = b"".join(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes() for name, array in arrays)
    return hashlib.sha256(described).hexdigest()[:16]


def samplers(folder):
    lengths = [(i * i * 7 + i) % 61 for i in range(400)]
    tokens, offsets = np.arange(sum(lengths)), np.cumsum([0, *lengths])
    corpus, masked = fl.Corpus.from_arrays(tokens, offsets), fl.Corpus.from_arrays(tokens, offsets, tokens % 53 < 20)
    for i, n_frames in enumerate([300, 751, 129]):
        write_track(folder, f"t{i}", n_frames, first=1000 * i)
    parts = {name: fl.Windows(corpus, 16, seed=i) for i, name in enumerate("cadbe")}
    return {
        "Windows": fl.Windows(corpus, 16, seed=1),
        "Windows, padded with segments": fl.Windows(masked, 17, pad=True, pad_id=3, segments=True, seed=2**64 - 1),
        "RandomWindows": fl.RandomWindows(corpus, 16, seed=1),
        "RandomWindows, within documents": fl.RandomWindows(corpus, 16, within_documents=True),
        "Packed": fl.Packed(corpus, 48, seed=1),
        "Packed, masked": fl.Packed(masked, 16, overflow="split"),
        "Packed, truncated": fl.Packed(corpus, 32, overflow="truncate"),
        "Packed, dropped": fl.Packed(corpus, 32, overflow="drop"),
        "Packed, leading": fl.Packed(fl.Corpus.from_arrays(tokens * tokens % 37, bos_id=1), 32),
        **{f"Packed, {n} segments": fl.Packed(corpus, 200, max_segments=n) for n in (3, 7, 12)},
        "Streams": fl.Streams(corpus, 16, 8, stream_len=40, seed=1, reset_at_documents=True),
        "Streams, equal shares": fl.Streams(corpus, 16, 8),
        "Mix": fl.Mix(
            parts, {0: {"a": 0.7, "b": 0.2, "c": 0.1}, 37: {"d": 3, "a": 1, "e": 2}, 90: dict.fromkeys(parts, 1)}
        ),
        "MarkPattern": fl.MarkPattern(fl.Windows(fl.Corpus.from_arrays(tokens * tokens % 5), 16), [4, 4]),
        "PerEpoch": fl.PerEpoch(lambda e: fl.Windows(fl.Corpus.from_arrays(tokens + e), 16)),
        "LatentWindows": fl.LatentWindows(folder, seed=1),
        "LatentWindows, cropped": fl.LatentWindows(folder, random_crop=True, pool="bounds"),
    }


def block_and_view_samplers():
    lengths = [(i * i * 7 + i) % 61 for i in range(400)]
    corpus = fl.Corpus.from_arrays(np.arange(sum(lengths)), np.cumsum([0, *lengths]))
    separated = fl.Corpus.from_arrays(np.arange(9000) ** 2 % 37, bos_id=1)
    blocks = fl.BlockShuffle(block_tokens=200, width=12)
    sources = {"a": fl.Packed(corpus, 48, seed=1, shuffle=blocks), "b": fl.Packed(corpus, 48)}
    view = fl.concatenate([corpus.select(range(399, 0, -3)), corpus.select(range(10, 90))])
    return {
        "Windows, by block": fl.Windows(corpus, 16, seed=1, shuffle=blocks),
        "Windows, by block, padded": fl.Windows(corpus, 17, pad=True, segments=True, shuffle=blocks),
        "Packed, by block": sources["a"],
        "Packed, by block, leading": fl.Packed(separated, 32, shuffle=blocks),
        "Mix, by block": fl.Mix(sources, {0: {"a": 1, "b": 9}, 100: {"a": 3, "b": 1}}),
        "Packed, a view": fl.Packed(view, 48),
        "Map": fl.Map(sources["b"], lambda rows, keys: {"key": keys}, name="k", fields={"key": fl.Field((), "u8")}),
    }


def tuning_samplers():
    lengths = [(i * i * 7 + i) % 61 for i in range(400)]
    tokens, offsets = np.arange(sum(lengths)), np.cumsum([0, *lengths])
    corpus, masked = fl.Corpus.from_arrays(tokens, offsets), fl.Corpus.from_arrays(tokens, offsets, tokens % 53 < 20)
    unshifted = fl.Packed(masked, 16, overflow="split", shift=False)
    places = tokens - np.repeat(offsets[:-1], lengths)
    answers = fl.Corpus.from_arrays(np.where(places < 3, places, tokens), offsets, places >= 3)
    return {
        "Packed, unshifted": fl.Packed(corpus, 48, seed=1, shift=False),
        "Packed, unshifted, masked": unshifted,
        "Packed, unshifted, 7 segments": fl.Packed(corpus, 200, max_segments=7, shift=False),
        "Packed, unshifted, leading": fl.Packed(fl.Corpus.from_arrays(tokens**2 % 37, bos_id=1), 32, shift=False),
        "Preferences": fl.Preferences(corpus, 64, seed=1, pad_id=3),
        "Preferences, dropped": fl.Preferences(masked, 40, overflow="drop"),
        "Preferences, truncated": fl.Preferences(masked, 16, overflow="truncate"),
        "Layout, MaxText": fl.Layout(fl.Packed(masked, 64), "maxtext"),
        "Layout, Tunix": fl.Layout(unshifted, "tunix"),
        "Layout, Tunix DPO": fl.Layout(fl.Preferences(answers, 64), "tunix"),
        "Layout, Hugging Face": fl.Layout(unshifted, "huggingface"),
    }


def steering_samplers():
    lengths = [(i * i * 7 + i) % 61 for i in range(400)]
    tokens, offsets = np.arange(sum(lengths)), np.cumsum([0, *lengths])
    corpus, masked = fl.Corpus.from_arrays(tokens, offsets), fl.Corpus.from_arrays(tokens, offsets, tokens % 53 < 20)
    sources = {"a": fl.Packed(corpus, 64), "b": fl.Packed(masked, 64), "c": fl.Windows(corpus, 64, segments=True)}
    mix = fl.Mix(sources, {0: {"a": 1, "b": 2}, 80: {"a": 3, "b": 1, "c": 2}}, by="tokens")
    return {
        "Mix, by tokens": mix,
        "Exclude": fl.Exclude(mix, {"a": range(0, 400, 3), "c": range(1, 400, 2)}, from_row=9),
        "Packed, a remainder": fl.Packed(fl.Loader(fl.Packed(corpus, 16), 8).remaining(40), 48),
    }


def example_samplers():
    lengths = [(i * i * 7 + i) % 61 for i in range(400)]
    tokens, offsets = np.arange(sum(lengths)), np.cumsum([0, *lengths])
    corpus, masked = fl.Corpus.from_arrays(tokens, offsets), fl.Corpus.from_arrays(tokens, offsets, tokens % 53 < 20)
    left = fl.Padded(masked, 40, seed=1, shift=False, side="left", overflow="truncate_start", pad_id=3)
    return {
        "Padded": fl.Padded(corpus, 64, seed=1),
        "Padded, dropped, in order": fl.Padded(masked, 40, shuffle=False, overflow="drop"),
        "Padded, left, unshifted": left,
        "Padded, leading": fl.Padded(fl.Corpus.from_arrays(tokens**2 % 37, bos_id=1), 24, overflow="truncate"),
        "Preferences, in order": fl.Preferences(corpus, 64, shuffle=False),
        "Packed, in order": fl.Packed(corpus, 48, shuffle=False),
        "Packed, aligned": fl.Packed(corpus, 48, seed=1, align=8),
        "Packed, aligned, unshifted, 7 segments": fl.Packed(masked, 256, max_segments=7, shift=False, align=16),
        "Layout, Hugging Face, padded": fl.Layout(left, "huggingface"),
    }


def example_loaders():
    samplers = example_samplers()
    found = {name: fl.Loader(sampler, 8, output="numpy") for name, sampler in samplers.items()}
    return found | {
        "Padded, by length": fl.Loader(samplers["Padded"], 16, lengths=[16, 32, 64], output="numpy"),
        "Preferences, by length, full steps": fl.Loader(
            samplers["Preferences, in order"], 8, lengths=[32, 64], drop_remainder=True, output="numpy"
        ),
    }


def loaders(folder):
    found = samplers(folder) | block_and_view_samplers() | tuning_samplers() | steering_samplers()
    return {name: fl.Loader(sampler, 8, output="numpy") for name, sampler in found.items()}


def balanced_loaders():
    samplers = steering_samplers() | block_and_view_samplers()
    options = {"output": "numpy", "rank": 1, "world_size": 3, "microbatches": 2, "balance": True}
    return {
        f"{name}, balanced": fl.Loader(samplers[name], 24, **options) for name in ("Mix, by tokens", "Mix, by block")
    }


def row_digests(folder):
    steps, found = [*range(30), 10**9], loaders(folder) | balanced_loaders() | example_loaders()
    return {name: digest(map(own.batch_at, steps)) for name, own in found.items()}


def stateful(folder):
    chunks = fl.TextChunks(V1 / "text.jsonl", chunk_bytes=50)
    stored = fl.Packed(fl.open_corpus(V1 / "prepared" / "train"), 16)
    documents = fl.TokenizedDocuments(V1 / "text.jsonl", tokenizer="bytes")
    return {
        **loaders(folder),
        "a ramp with skips": fl.Loader(stored, {0: 2, 2: 3}, skip_rows=[(1, 3)]),
        "PacketPairs": fl.PacketPairs(chunks, fl.SpanAtomizer()).map(
            lambda pair: {"pair": np.array(list(repr(list(map(tuple, pair))).encode()))}
        ),
        "PacketBatches": fl.PacketBatches(chunks, 4),
        "raw files": fl.to_device(fl.pack_stream(documents, 16, 2, min_samples=3)),
    }


def test_every_sampler_gives_the_rows_that_it_always_gave(tmp_path):
    assert row_digests(tmp_path) == json.loads((DATA / "row-digests.json").read_text())


def test_states_of_version_1_resume(tmp_path):
    datasets, saved = stateful(tmp_path), json.loads((V1 / "states.json").read_text())
    saved |= json.loads((V1 / "block-and-view-states.json").read_text())
    saved |= json.loads((V1 / "tuning-states.json").read_text())
    saved |= json.loads((V1 / "steering-states.json").read_text())
    assert saved.keys() == datasets.keys()
    for name, sample in saved.items():
        iterator = iter(datasets[name])
        iterator.set_state(sample["state"])
        assert digest(take(iterator, 2)) == sample["next"], name


def with_evidence(folder):
    for i, shard in enumerate(np.split(np.arange(9000, dtype=np.uint16), [2000, 5000])):
        shard.tofile(folder / f"{i}.bin")
    shards, prepared = fl.open_corpus(folder, doc_len=10), fl.open_corpus(V1 / "prepared" / "train")
    sources = {
        "shards": fl.Packed(shards.select(range(899, 0, -7)), 16),
        "masked": fl.PerEpoch(lambda epoch: fl.Packed(fl.open_corpus(V1 / "masked"), 16)),
        "joined": fl.Packed(fl.concatenate([prepared, shards]), 16),
    }
    return {
        "Loader": fl.Loader(fl.Mix(sources, dict.fromkeys(sources, 1)), 8, output="numpy"),
        "PacketBatches": fl.PacketBatches(fl.TextChunks(V1 / "text.jsonl", chunk_bytes=50), 4),
    }


def test_states_with_evidence_and_checksums_resume_and_keep_their_meaning(tmp_path):
    """Evidence that was computed in another way would not be compared, and nothing else would notice."""
    saved = json.loads((V1 / "evidence-states.json").read_text())
    for name, dataset in with_evidence(tmp_path).items():
        iterator, state = iter(dataset), saved[name]["state"]
        iterator.set_state(state)
        now = json.loads(iterator.get_state().get("evidence", "{}"))
        assert [path for path, entry in json.loads(state.get("evidence", "{}")).items() if now[path] != entry] == []
        assert digest(take(iterator, 2)) == saved[name]["next"], name


@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_corpora_of_version_1_open_whole(read):
    texts = [json.loads(line)["text"] for line in (V1 / "text.jsonl").read_text("utf-8").splitlines()]
    splits = [fl.open_corpus(V1 / "prepared" / name, read=read) for name in ("train", "val", "test")]
    assert [c.decode(c.document(i)) for c in splits for i in range(c.n_documents)] == [
        f"{t}<|endoftext|>" for t in texts
    ]
    masked = fl.open_corpus(V1 / "masked", read=read)
    assert masked.tokens(0, 5).tolist() == [1, 70_000, 3, 4, 5] and masked.document_lengths.tolist() == [3, 2]
    assert masked.loss_mask(0, 5).tolist() == [False, True, True, True, True]
    assert main(["inspect", str(V1 / "prepared"), "--verify"]) == 0


def test_prepare_writes_what_it_always_wrote(tmp_path):
    fl.prepare(V1 / "text.jsonl", tmp_path, tokenizer="bytes")
    for path in (V1 / "prepared").iterdir():
        assert path.name == "manifest.json" or (tmp_path / path.name).read_bytes() == path.read_bytes()
    old, new = (json.loads((folder / "manifest.json").read_text()) for folder in (V1 / "prepared", tmp_path))
    assert all(new[name] == old[name] for name in old.keys() - {"format_version", "splits"})
    for name, split in old["splits"].items():
        assert all(new["splits"][name][count] == split[count] for count in ("n_documents", "n_tokens", "n_skipped"))


@pytest.mark.parametrize("layout", ["plain", "sharded"])
@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_corpora_of_version_2_open_whole(layout, read):
    records = [json.loads(line) for line in (V2 / "records.jsonl").read_text("utf-8").splitlines()]
    whole = fl.concatenate([fl.open_corpus(V2 / layout / name, read=read) for name in ("train", "val", "test")])
    lines = [whole.origin(i).line for i in range(whole.n_documents)]
    assert sorted(lines) == [i + 1 for i, record in enumerate(records) if record["prompt"]]
    kept = [records[line - 1] for line in lines]
    texts = [record["prompt"] + record["completion"] for record in kept]
    assert [whole.decode(whole.document(i)[:-1]) for i in range(len(kept))] == texts
    learned = whole.tokens(0, whole.n_tokens)[whole.loss_mask(0, whole.n_tokens)]
    assert whole.decode(learned) == "".join(record["completion"] + "<|endoftext|>" for record in kept)
    assert whole.column("score").tolist() == [record["score"] for record in kept]
    assert whole.n_bytes == len("".join(texts).encode()) and whole.origin(0).path == "/data/records.jsonl"
    assert main(["inspect", str(V2 / layout), "--verify"]) == 0
