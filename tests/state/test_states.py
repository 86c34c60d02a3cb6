"""A state resumes on the same data, however it is stored, and is refused on any other or when it is damaged."""

import copy
import dataclasses
import hashlib
import json
import random

import numpy as np
import pytest

import fastloader as fl
from fastloader.corpus import manifest as layout
from fastloader.corpus.extents import Extents
from helpers import DATA, Remote, assert_same, counting, documents_of, refuses, take, through_json, write_track

TOKENS = np.random.default_rng(0).integers(1, 60_000, 103 * 4000).astype(np.uint16)
EQUAL = np.split(TOKENS, 103)


def write(folder, shards, **options):
    folder.mkdir(exist_ok=True)
    for i, shard in enumerate(shards):
        shard.tofile(folder / f"{i}.bin")
    return fl.open_corpus(folder, dtype=shards[0].dtype, **options)


def write_sharded(folder, shards):
    """A prepared folder with one document in each shard."""
    whole = folder.with_name(folder.name + "-whole")
    fl.write_corpus(whole, shards)
    manifest, entries = layout.read_manifest(whole), []
    (folder / layout.SHARDS).mkdir(parents=True)
    for i, shard in enumerate(shards):
        paths = {suffix: folder / layout.SHARDS / f"{i}{suffix}" for suffix in (layout.SHARD_TOKENS, layout.OFFSETS)}
        shard.astype(manifest.dtype).tofile(paths[layout.SHARD_TOKENS])
        np.save(paths[layout.OFFSETS], np.array([0, len(shard)]))
        sizes = {suffix: path.stat().st_size for suffix, path in paths.items()}
        checksums = {suffix: hashlib.sha256(path.read_bytes()).hexdigest() for suffix, path in paths.items()}
        entries.append(layout.ShardEntry(str(i), 1, len(shard), 0, sizes, checksums))
    splits = {"train": dataclasses.replace(manifest.splits["train"], checksums={})}
    sharded = dataclasses.replace(manifest, splits=splits, shards=entries, format_version=2)
    (folder / layout.MANIFEST).write_text(sharded.to_json())
    return fl.open_corpus(folder / "train"), fl.open_corpus(whole)


def batches_of(source, **options):
    sampler = source if isinstance(source, fl.Sampler) else fl.Windows(source, 8)
    return iter(fl.Loader(sampler, 4, output="numpy", **{"prefetch": 0, **options}))


def state_of(source, step=3):
    return through_json(batches_of(source, start_step=step).get_state())


def assert_resumes_on(old, new):
    batches = batches_of(new)
    batches.set_state(state_of(old))
    assert_same(next(batches), next(batches_of(old, start_step=3)))


def swapped(shards, i, j):
    shards = list(shards)
    shards[i], shards[j] = shards[j], shards[i]
    return shards


def test_replacing_one_of_103_shards_is_refused(tmp_path):
    state = state_of(write(tmp_path, EQUAL, read="pread"))
    for i in 0, 1, 2, 50, 101, 102:
        ((shard := EQUAL[i]) + 1).tofile(tmp_path / f"{i}.bin")
        with refuses(ValueError, "corpus"):
            batches_of(fl.open_corpus(tmp_path)).set_state(state)
        shard.tofile(tmp_path / f"{i}.bin")
    batches_of(fl.open_corpus(tmp_path)).set_state(state)


AROUND = {
    "nothing": lambda c: c,
    "split": lambda c: c.split(0.9)[0],
    "select": lambda c: c.select(range(c.n_documents - 1, 0, -3)),
    "concatenate": lambda c: fl.concatenate([counting(999, doc_len=9), c]),
    "wrappers": lambda c: fl.Map(fl.MarkPattern(fl.Windows(c, 8), [1]), lambda rows, keys: rows, name="same"),
    "PerEpoch": lambda c: fl.PerEpoch(lambda epoch: fl.Windows(c, 8)),
    "Mix": lambda c: fl.Mix({"in": fl.Mix({"a": fl.Windows(c, 8)}, {"a": 1})}, {"in": 1}),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shards = {
        "first": EQUAL,
        "moved": EQUAL,
        "wider": [shard.astype(np.uint32) for shard in EQUAL],
        "resharded": np.array_split(TOKENS, 7),
        "swapped": swapped(EQUAL, 2, 3),
    }
    corpora = {name: write(tmp_path_factory.mktemp(name), own, doc_len=100) for name, own in shards.items()}
    return {**corpora, "in memory": fl.Corpus.from_arrays(TOKENS, doc_len=100)}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_a_swap_is_refused_and_the_same_tokens_in_other_files_resume(stored, around):
    first = around(stored["first"])
    for name in "moved", "wider", "resharded", "in memory":
        assert_resumes_on(first, around(stored[name]))
        assert_resumes_on(around(stored[name]), first)
    assert state_of(first) == state_of(around(stored["moved"]))
    batches, state = batches_of(around(stored["swapped"])), state_of(first)
    with refuses(ValueError, "corpus has other content in a shard", "delete the state's 'evidence'"):
        batches.set_state(state)
    del state["evidence"]
    batches.set_state(state)


def test_the_same_sizes_in_another_order_are_a_swap(tmp_path):
    shards = [*EQUAL[:2], EQUAL[2][:-7], *EQUAL[3:]]
    with refuses(ValueError, "same sizes in another order"):
        batches_of(write(tmp_path / "b", swapped(shards, 2, 3))).set_state(state_of(write(tmp_path / "a", shards)))


def test_checksums_reveal_one_changed_token_mask_or_boundary(tmp_path):
    documents = [(ids, np.ones(200, bool)) for ids in np.split(TOKENS[:400_000], 2000)]

    def segmented(name, documents):
        fl.write_corpus(tmp_path / name, documents)
        return fl.Windows(fl.open_corpus(tmp_path / name), 8, segments=True)

    first, (ids, mask) = segmented("first", documents), documents[100]
    assert_resumes_on(first, segmented("again", documents))
    both = np.append(ids, documents[101][0])
    for word, two in {
        "other tokens": [(np.append(ids[:-1], 0), mask), documents[101]],
        "another loss mask": [(ids, np.arange(200) > 0), documents[101]],
        "other documents": [(both[:150], np.ones(150, bool)), (both[150:], np.ones(250, bool))],
    }.items():
        other = segmented(word, [*documents[:100], *two, *documents[102:]])
        with refuses(ValueError, word, "checksums"):
            batches_of(other).set_state(state_of(first))
    assert_resumes_on(first.corpus, other.corpus)  # plain windows do not depend on documents


def test_many_shards_take_one_batch_of_reads_or_none_and_a_small_state(tmp_path, monkeypatch):
    shards = np.split(TOKENS[:400_000], 200)
    bare, (sharded, whole) = write(tmp_path / "bare", shards), write_sharded(tmp_path / "sharded", shards)
    reads, read = [], Extents.read
    monkeypatch.setattr(Extents, "read", lambda self, *args: reads.append(len(args[0])) or read(self, *args))
    for corpus, expected in (bare, [16, 200]), (sharded, [16]):
        batches = batches_of(corpus)
        assert reads == []
        assert len(json.dumps(batches.get_state())) < 1000 and batches.get_state() == batches.get_state()
        assert reads == expected
        reads.clear()
    for old, new in (whole, sharded), (sharded, whole), (bare, sharded), (sharded, bare):
        assert_resumes_on(old, new)
    with refuses(ValueError, "other tokens", "checksums"):
        batches_of(write_sharded(tmp_path / "swapped", swapped(shards, 2, 3))[0]).set_state(state_of(sharded))


def test_a_bucket_gives_the_same_evidence(server):
    remote = Remote(server)
    state = state_of(write(remote.folder, EQUAL[:40]))
    assert state_of(remote.open()) == state
    EQUAL[50].tofile(remote.folder / "1.bin")
    with refuses(ValueError, "other content in a shard"):
        batches_of(remote.open()).set_state(state)


def test_evidence_outlives_an_epoch_and_is_taken_of_the_current_one(stored):
    def sampler(later):
        return fl.PerEpoch(lambda e: built.append(e) or fl.Windows(stored[later if e else "first"], 40_000))

    built = []
    batches = batches_of(sampler("moved"))
    take(batches, 16)
    state = batches.get_state()
    assert built.count(0) == 1 and state == state_of(sampler("moved"), 16)
    with refuses(ValueError, "current_epoch.corpus has other content"):
        batches_of(sampler("swapped")).set_state(state)


def test_every_text_file_and_audio_track_is_sampled(tmp_path):
    def make():
        return iter(fl.TextChunks(tmp_path / "*.txt")), batches_of(fl.LatentWindows(tmp_path))

    for i in range(33):
        (tmp_path / f"{i}.txt").write_text(f"{i:9}")
        write_track(tmp_path, f"{i:02}", 128, first=i)
    states = [items.get_state() for items in make()]
    (tmp_path / "1.txt").write_text("different")
    (np.fromfile(tmp_path / "01.vae", np.float32) + 1).tofile(tmp_path / "01.vae")
    for items, state, word in zip(make(), states, ["other content", "track_samples"], strict=True):
        with refuses(ValueError, word):
            items.set_state(state)


def test_sources_in_another_order_warn(caplog):
    def mix(names):
        return fl.Mix({name: fl.Windows(counting(99), 8, seed=ord(name)) for name in names}, {"a": 1, "b": 1})

    state = json.loads(json.dumps(state_of(mix("ba")), sort_keys=True))
    batches_of(mix("bac")).set_state(state)
    assert not caplog.records
    batches_of(mix("ab")).set_state(state)
    assert len(caplog.records) == 1 and "sources.a was 1 but is 0" in caplog.text


def test_a_mix_of_vocabularies_warns(tmp_path, caplog):
    TOKENS[:99].tofile(path := tmp_path / "a.bin")
    one, same, other, unknown = (
        fl.Windows(fl.open_corpus(path, tokenizer=name), 8) for name in ("gpt2", "gpt2", "bytes", None)
    )
    inner = fl.Mix({"x": fl.PerEpoch(lambda epoch: one), "y": same, "z": unknown}, {"x": 1})
    assert not caplog.records
    fl.Mix({"a": fl.Wrapper(inner), "b": fl.Wrapper(other)}, {"a": 1})
    assert len(caplog.records) == 1 and "source 'a/x'" in caplog.text and "'bytes'" in caplog.text


@pytest.mark.parametrize(
    "base, arguments", [(fl.Wrapper, [fl.Windows(counting(99), 8)]), (fl.Windows, [counting(99), 8])]
)
def test_a_subclass_that_inherits_its_identity_is_known_by_name(base, arguments):
    class Negated(base):
        def fill(self, row_numbers, out):
            super().fill(row_numbers, out)
            out["inputs"] *= -1

    class Logged(Negated):
        def identity(self, n_rows):
            return super().identity(n_rows)

    plain, negated = fl.Windows(counting(99), 8), Negated(*arguments)
    assert_resumes_on(negated, Negated(*arguments))
    for old, new in (plain, negated), (negated, plain):
        with refuses(ValueError, "subclasses", "Negated"):
            batches_of(fl.Mix({"a": new}, {"a": 1})).set_state(state_of(fl.Mix({"a": old}, {"a": 1})))
    batches_of(Logged(*arguments)).set_state(state_of(plain))
    batches_of(negated).set_state({k: value for k, value in state_of(negated).items() if k != "evidence"})


def test_a_mask_that_would_be_ignored_warns(caplog):
    def make(**members):
        members |= {"n_tokens": 99, "dtype": np.int64, "tokens": lambda self, start, stop: np.arange(start, stop)}
        caplog.clear()
        next(batches_of(type("Own", (fl.Corpus,), members)()))
        return [record.getMessage() for record in caplog.records]

    def mask(self, start, stop):
        return np.ones(stop - start, bool)

    (no_method,), (no_flag,) = make(has_loss_mask=True), make(loss_mask=mask)
    assert "no loss_mask(start, stop)" in no_method and "not has_loss_mask" in no_flag
    assert make() == make(has_loss_mask=True, loss_mask=mask) == make(has_loss_mask=False, loss_mask=mask) == []


def fuzzed():
    text = DATA / "v1" / "text.jsonl"
    chunks, packed = fl.TextChunks(text, chunk_bytes=50), fl.Packed(documents_of([3, 9, 5, 14] * 9), 6)
    mix = fl.Mix({"a": packed, "b": fl.PerEpoch(lambda epoch: packed)}, {0: {"a": 1}, 3: {"a": 1, "b": 2}})
    return {
        "Loader": fl.Loader(mix, {0: 2, 2: 3}, skip_rows=[(1, 3)], output="numpy", prefetch=0),
        "a finite Loader": fl.Loader(packed, 4, epochs=1, output="numpy", prefetch=0),
        "TextChunks": chunks,
        "PacketPairs": fl.PacketPairs(chunks, fl.SpanAtomizer()),
        "PacketBatches": fl.PacketBatches(chunks, 4),
        "a list": fl.pack_stream([np.arange(n) for n in range(30)], 16, 2, min_samples=3),
        "raw files": fl.to_device(fl.pack_stream(fl.TokenizedDocuments(text, tokenizer="bytes"), 16, 2, min_samples=3)),
    }


def places(tree):
    for key, value in tree.items():
        yield tree, key
        if isinstance(value, dict):
            yield from places(value)


def mutated(state, rng):
    state = copy.deepcopy(state)
    tree, key = rng.choice(list(places(state)))
    value, choices = tree.pop(key), [None, True, -1, 0, 10**6, 2**62, 2**70, 1.5, "", "x", "7", [], {}, {"a": 1}]
    if isinstance(value, int):
        choices += [value + 1, value - 1, 2 * value] * 4
    elif isinstance(value, str) and value:
        at = rng.randrange(len(value))
        choices += [value[:at], value[:at] + rng.choice("01aZ ") + value[at + 1 :]] * 6
    if rng.random() < 0.9:
        tree[key] = rng.choice(choices)
    return state


def position_in(state):
    if not isinstance(state, dict):
        return state
    return {key: position_in(state[key]) for key in state.keys() - {"version", "settings", "checksum", "evidence"}}


@pytest.mark.parametrize("name", fuzzed())
def test_a_damaged_state_gives_the_right_data_or_an_error(name):
    def following():
        return [{k: np.asarray(v).tolist() for k, v in b.items()} if isinstance(b, dict) else b for b in take(items, 2)]

    items, rng = iter(fuzzed()[name]), random.Random(0)
    take(items, 4)
    state, expected = through_json(items.get_state()), following()
    unsigned = copy.deepcopy(state)  # as states were before they had checksums
    for tree, key in list(places(unsigned)):
        if key == "checksum":
            del tree[key]
    for i in range(400):
        damaged = mutated(unsigned if i % 2 else state, rng)
        try:
            items.set_state(damaged)
            if (restored := position_in(through_json(items.get_state()))) == position_in(state):
                assert following() == expected
            else:  # without a checksum, one valid position cannot be told from another, and is taken as it stands
                assert i % 2 and unsigned != state and restored == position_in(damaged)
                following()
        except fl.FastloaderError:
            pass
    items.set_state(state)
    assert following() == expected
