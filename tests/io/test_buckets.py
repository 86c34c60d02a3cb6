"""A bucket gives the batches and states of a local copy.

These run against the loopback server. With FASTLOADER_TEST_S3 set to the loopback endpoint of a real S3 server that
accepts the same keys, they run against that too.
"""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.cli import main
from helpers import Remote, assert_same, counting, epoch, refuses, take, through_json
from token_files import BLOCKS, MANY_DOCUMENTS, assert_same_run, write_shard


@pytest.mark.parametrize("eager_index", [True, False])
@pytest.mark.parametrize("kind", ["megatron", "llm.c", "npy", "datatrove", "olmo", "bare"])
def test_every_format(remote, kind, eager_index, monkeypatch):
    if not eager_index:
        monkeypatch.setattr("fastloader.corpus.open.files._EAGER_INDEX_BYTES", 0)
    for i in range(3):
        write_shard(kind, remote.folder / f"part{9 + i}", MANY_DOCUMENTS[100 * i : 100 * i + 100])
    corpora = remote.both(**({"eos_id": 0} if kind == "bare" else {}))
    if kind != "datatrove":
        assert_same_run(lambda corpus: fl.Packed(corpus, 32, shuffle=BLOCKS), corpora, read_ahead_bytes=6000)
    assert_same_run(lambda corpus: fl.Packed(corpus, 32, overflow="split"), corpora)
    assert_same(*(corpus.document_offsets for corpus in corpora))


def test_a_prepared_folder_and_inspect(remote, capsys):
    fl.prepare([{"text": f"document {i} " * (i % 9 + 1)} for i in range(300)], remote.folder / "c", tokenizer="bytes")
    fl.write_corpus(remote.folder / "masked", [(document, document % 3 > 0) for document in MANY_DOCUMENTS])
    for path in "c/train", "c/val.bin", "masked":
        corpora = remote.both(path)
        assert_same_run(lambda corpus: fl.Windows(corpus, 16, segments=True), corpora)
    assert remote.open("c/train").decode(remote.open("c/train").document(0)[:-1]) == "document 0"
    with refuses(ValueError, "train and test"):
        remote.open("c")

    reports, flags = [], ["--json", "--verify", "--seq-len=32", "--step=3"]
    for path in remote.url + "/c", remote.folder / "c":
        assert (
            main(["inspect", str(path), *flags, *(f"--storage-option={k}={v}" for k, v in remote.options.items())]) == 0
        )
        reports.append(json.loads(capsys.readouterr().out.replace(str(path), "")))
    assert reports[0] == reports[1] and len(reports[0]["splits"]["train"]["verified"]["checksums"]) == 3


def test_prefixes_folders_globs_and_lists(remote):
    names = [
        "a/train_2.bin",
        "a/train_10.bin",
        "a/val_0.bin",
        "a/.hidden.bin",
        "b/x/1.bin",
        "b/y/z/2.bin",
        "c d/é+1.bin",
    ]
    for i, name in enumerate(names):
        (remote.folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.full(3, i, np.uint16).tofile(remote.folder / name)
    remote.upload()
    for path in (
        "a/train",
        "a/val",
        "a/train_2",
        "a/*.bin",
        "a/train_?.bin",
        "b/x",
        "b/x/",
        "b/*/*",
        "b/**/*.bin",
        "b/**",
        "c d",
        "[ab]/*_1*",
    ):
        ours, theirs = remote.open(path), fl.open_corpus(remote.folder / path)
        assert_same(ours.tokens(0, ours.n_tokens), theirs.tokens(0, theirs.n_tokens))
    listed = [f"{remote.url}/a/train_10.bin", f"{remote.url}/a/train*", remote.folder / "b" / "x"]
    assert fl.open_corpus(listed, storage_options=remote.options).tokens(0, 9)[::3].tolist() == [4, 0, 1]
    for path, word in ("a/test", "no token file"), ("none/train", "no token file"), ("a/*.npy", "matches no file"):
        with refuses(FileNotFoundError, f"{remote.url}/{path}", word):
            remote.open(path)


def test_a_listing_of_more_than_1000_keys_is_whole(remote):
    for i in range(1100):
        np.full(2, i, np.uint16).tofile(remote.folder / f"s{i}.bin")
    remote.upload()
    assert remote.open("s*.bin").tokens(0, 2200)[::2].tolist() == list(range(1100))


SAMPLERS = {
    "windows": lambda c: fl.Windows(c, 16, shuffle=False, pad=True),
    "random": lambda c: fl.RandomWindows(c, 16, within_documents=True),
    "packed": lambda c: fl.Packed(c, 32),
    "streams": lambda c: fl.Streams(c, 16, 12),
    "blocks": lambda c: fl.MarkPattern(fl.Packed(c, 32, shuffle=BLOCKS), [1]),
    "selection": lambda c: fl.Windows(c.select(range(299, 0, -2)), 16, shuffle=BLOCKS),
    "with local tokens": lambda c: fl.Packed(fl.concatenate([counting(900, doc_len=30), c.split(0.5)[1]]), 32),
    "per epoch": lambda c: fl.PerEpoch(lambda e: fl.Windows(c.select(np.roll(np.arange(100), e)), 16, shuffle=BLOCKS)),
    "map": lambda c: fl.Map(fl.Packed(c, 32), lambda rows, keys: rows, name="same"),
    "mix": lambda c: fl.Mix(
        {
            "blocks": fl.Packed(c, 32, shuffle=BLOCKS),
            "small": fl.Packed(c.select(range(9)), 32),
            "inner": fl.Mix(
                {"a": fl.Packed(c, 32, seed=1), "b": fl.Packed(counting(99, doc_len=9), 32)}, {"a": 1, "b": 1}
            ),
        },
        {0: {"blocks": 5, "small": 1, "inner": 2}, 150: {"inner": 1}, 200: {"blocks": 1, "small": 1}},
    ),
}


@pytest.fixture(scope="module")
def corpora(running_server, endpoint):
    running_server.reset()
    remote = Remote(running_server, endpoint)
    for i in range(3):
        write_shard("megatron", remote.folder / f"part{i}", MANY_DOCUMENTS[100 * i : 100 * i + 100])
    return remote.both()


@pytest.mark.parametrize("kind", SAMPLERS)
@settings(max_examples=8)
@given(
    budget=st.sampled_from([0, 1, 300, 2000, 5000, 12_000, 1 << 30]),
    step=st.sampled_from([0, 11, 10**9]),
    world_size=st.sampled_from([1, 2, 3]),
    prefetch=st.sampled_from([None, 0, 9]),
)
def test_any_budget_resume_and_host_count(server, corpora, kind, budget, step, world_size, prefetch):
    ours, theirs = (SAMPLERS[kind](corpus) for corpus in corpora)
    options = {"batch_size": 12} if ours.lanes else {"batch_size": {0: 6, 14: 12}, "skip_rows": [(70, 81)]}
    local = iter(fl.Loader(theirs, output="numpy", start_step=step, **options))
    state, expected, shares = through_json(local.get_state()), take(local, 15), []
    for rank in range(world_size):
        own = {"rank": rank, "world_size": world_size, "read_ahead_bytes": budget, "prefetch": prefetch}
        with iter(fl.Loader(ours, output="numpy", stop_step=step + 15, **own, **options)) as batches:
            batches.set_state(state)
            shares.append(list(batches))
            assert batches.get_state() == local.get_state()
    joined = [{name: np.concatenate([b[name] for b in own]) for name in own[0]} for own in zip(*shares, strict=True)]
    assert_same(joined, expected)


def test_pickles_and_single_batches(server, corpora):
    ours, theirs = (fl.Loader(SAMPLERS["mix"](corpus), 8, output="numpy") for corpus in corpora)
    assert_same(pickle.loads(pickle.dumps(ours)).batch_at(7), theirs.batch_at(7))
    assert (ours.explain(7), ours.find(3, source="blocks")) == (theirs.explain(7), theirs.find(3, source="blocks"))


def test_a_replaced_object_is_refused(remote):
    np.arange(4000, dtype=np.uint16).tofile(remote.folder / "a.bin")
    corpus, _ = remote.both("a.bin")
    batches = iter(fl.Loader(fl.Windows(corpus, 16), 4, read_ahead_bytes=0, prefetch=0))
    next(batches)
    np.ones(4000, np.uint16).tofile(remote.folder / "new")
    (remote.folder / "new").replace(remote.folder / "a.bin")
    remote.upload()
    for _ in range(2):
        with refuses(OSError, f"{remote.url}/a.bin", "replaced"):
            next(batches)
    assert batches.step == 1 and epoch(fl.Windows(remote.open("a.bin"), 16))["inputs"].max() == 1


def test_wrong_keys_are_refused_and_never_shown(remote):
    secrets = {"access_key_id": "AKIAWRONG", "secret_access_key": "hunter2hunter2", "token": "sessionsecret"}
    for path in "train", "*.bin", "a.bin":
        with pytest.raises(PermissionError, match=f"{remote.url}.*denied") as caught:
            fl.open_corpus(f"{remote.url}/{path}", storage_options={**remote.options, **secrets})
        assert caught.value.__cause__ is caught.value.__context__ is None
        assert not any(secret in str(caught.value) for secret in secrets.values())
