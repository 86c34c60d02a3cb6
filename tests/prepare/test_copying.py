"""`write_corpus` of views and of iterables, on disks and in buckets."""

import base64
import json
import multiprocessing
import os
import pickle
from concurrent.futures import Future, ProcessPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.cli import main
from fastloader.corpus import contents_of
from fastloader.prepare import array_tasks, copying
from helpers import DATA, assert_same, epoch, files_in, prepare_bytes, refuses, small_tasks, start_python, write_jsonl
from token_files import MANY_DOCUMENTS, documents, llmc, write

KEPT = ["n", "tags", "score"]
RECORDS = [
    {"text": f"text {i} " + "x" * (i * i % 90), "n": i, "tags": [i, "a"], "score": None if i % 7 == 0 else i / 2}
    for i in range(40)
]


@pytest.fixture(autouse=True)
def many_tasks_and_batches():
    with small_tasks(500), mock.patch.object(copying, "DISK_BATCH", 300), mock.patch.object(os, "fsync"):
        yield


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same records as a plain and as a sharded corpus."""
    source = write_jsonl((folder := tmp_path_factory.mktemp("sources")) / "a.jsonl", RECORDS)
    with small_tasks(1000):
        for name in "plain", "sharded":
            prepare_bytes(source, folder / name, keep=KEPT, val=0, test=0, bos=False, sharded=name == "sharded")
    return [fl.open_corpus(folder / name) for name in ("plain", "sharded")]


def attached(corpus):
    per_token = np.arange(2 * corpus.n_tokens).reshape(-1, 2).astype(ml_dtypes.bfloat16)
    corpus = corpus.attach({"weight": np.arange(corpus.n_documents) / 4}, per="document", fill=-1)
    return corpus.attach({"teacher": per_token}, per="target")


def everything(corpus, columns=()):
    rows = fl.Packed(corpus, 32, overflow="split", seed=1)
    settings = corpus.eos_id, corpus.bos_id, corpus.has_loss_mask, corpus.n_bytes, corpus.columns
    found = epoch(fl.Columns(rows, list(columns)) if columns else rows)
    return {name: (values.shape, values.tobytes()) for name, values in found.items()}, documents(corpus), settings


class Pickling:
    """An executor whose tasks get only what a process would."""

    def submit(self, *call):
        function, *arguments = pickle.loads(pickle.dumps(call))
        (future := Future()).set_result(function(*arguments))
        return future


@settings(max_examples=12)
@given(st.lists(st.integers(0, 79), min_size=1, max_size=30), st.booleans(), st.booleans())
def test_a_copy_has_the_rows_origins_and_columns_of_its_view(sources, tmp_path_factory, ids, in_order, sharded):
    ids = sorted(ids) if in_order else ids
    view = fl.concatenate(map(attached, sources)).select(ids)
    copy = fl.write_corpus(tmp_path_factory.mktemp("copy"), view, sharded=sharded, executor=Pickling())
    assert everything(copy, ["weight", "teacher"]) == everything(view, ["weight", "teacher"])
    expected = [RECORDS[i % 40] for i in ids]
    assert [copy.decode(document[:-1]) for document in documents(copy)] == [r["text"].strip() for r in expected]
    assert [copy.origin(i) for i in range(len(ids))] == [(sources[0].origin(0).path, i % 40 + 1) for i in ids]
    assert copy.column("tags").tolist() == [r["tags"] for r in expected] and copy.column("n").dtype == np.int64
    np.testing.assert_equal(copy.column("score"), np.array([r["score"] for r in expected], float))
    assert copy.column("weight").tolist() == [i % 40 / 4 for i in ids]


@pytest.mark.parametrize("sharded", [False, True])
def test_any_number_of_workers_writes_the_same_files_and_a_repeat_is_recognised(sources, tmp_path, sharded, capsys):
    view = attached(sources[1]).select(range(0, 40, 2))
    for workers in 1, 3, 3:
        fl.write_corpus(tmp_path / str(workers), view, sharded=sharded, workers=workers)
    assert files_in(tmp_path / "1") == files_in(tmp_path / "3")
    assert main(["inspect", str(tmp_path / "1"), "--verify", "--json"]) == 0
    checked = json.loads(capsys.readouterr().out)["splits"]["train"]["verified"]["checksums"]
    assert {*checked, "manifest.json", "shards"} == files_in(tmp_path / "1").keys() and len(checked) > 8
    both = fl.open_corpus([tmp_path / "1", tmp_path / "3"])
    assert both.column("weight").tolist() == view.column("weight").tolist() * 2
    with refuses(FileExistsError, "overwrite"):
        fl.write_corpus(tmp_path / "1", view.attach({"more": np.ones(20)}, per="document"), sharded=sharded)
    own = fl.write_corpus(tmp_path / "1", fl.open_corpus(tmp_path / "1").select([3]), overwrite=True)
    assert own.column("weight").tolist() == [1.5] and len(list(tmp_path.glob("1/shards/*"))) == 2


class Counting(fl.Corpus):
    n_tokens, dtype, has_loss_mask = 900, np.int64, True
    document_offsets = np.array([0, 0, 800, *[900] * 20])

    def tokens(self, start, stop):
        return np.arange(start, stop) - 5

    def loss_mask(self, start, stop):
        return np.arange(start, stop) % 3 > 0


def test_every_kind_of_corpus_is_copied(sources, tmp_path):
    starting = fl.open_corpus(llmc(tmp_path / "a.bin", [50256, 1, 2, 50256, 3, 4, 5] * 20))
    in_memory = fl.Corpus.from_arrays([70000, 2, 3, 4], [0, 1, 4])
    masked = fl.open_corpus(DATA / "containers/mds-labels")
    mixed = fl.concatenate([sources[0].select([3]), in_memory, masked, fl.open_corpus(DATA / "containers/mds-columns")])
    cut = sources[0].select([9]).split(0.5)[1]
    for i, view in enumerate([Counting(), starting.select([7, 2, 3]), in_memory, masked, cut, mixed]):
        copy = fl.write_corpus(tmp_path / str(i), view, sharded=True, executor=Pickling())
        assert everything(copy) == everything(view)
    assert [copy.origin(0), copy.origin(1)] == [sources[0].origin(3), (None, 0)]


@pytest.mark.parametrize("sharded", [False, True])
def test_tokens_without_documents_stay_so(tmp_path, sharded):
    view = fl.open_corpus(write(tmp_path / "a.bin", np.arange(3000) % 700)).split(0.9)[0]
    copy = fl.write_corpus(tmp_path / "copy", view, sharded=sharded)
    assert copy.n_documents is None and fl.open_corpus(tmp_path / "copy", eos_id=699).n_documents == 4
    assert_same(epoch(fl.Windows(copy, 16)), epoch(fl.Windows(view, 16)))


def test_preference_pairs_stay_pairs(tmp_path, caplog):
    records = [{"prompt": f"q{i}", "chosen": "yes" * i, "rejected": "no"} for i in range(1, 9)]
    prepare_bytes(records, tmp_path / "a", preferences=True, mask_prompt=True, val=0, test=0)
    whole = fl.open_corpus(tmp_path / "a")
    copy = fl.write_corpus(tmp_path / "b", view := whole.select([6, 7, 2, 3]))
    assert_same(epoch(fl.Preferences(copy, 32)), epoch(fl.Preferences(view, 32)))
    chosen = fl.write_corpus(tmp_path / "c", whole.select([0, 2]))
    assert not caplog.text
    for broken in copy.select([1, 2]), chosen, fl.write_corpus(tmp_path / "d", whole.select([1, 0])):
        with refuses(ValueError, "not the chosen and the rejected"):
            fl.Preferences(broken, 32)
    assert "1 rejected answers are copied as plain documents" in caplog.text


def test_a_stored_tokenizer_is_copied(tmp_path):
    ranks = [f"{base64.b64encode(bytes([i])).decode()} {i}" for i in range(256)]
    (tmp_path / "a.tiktoken").write_text("\n".join(ranks))
    path = f"{tmp_path}/a.tiktoken:gpt2"
    fl.write_corpus(tmp_path / "a", [[104, 105], [33]], tokenizer=path)
    fl.write_corpus(tmp_path / "b", fl.open_corpus(tmp_path / "a").select([0]))
    named = fl.write_corpus(tmp_path / "c", fl.open_corpus(write(tmp_path / "c.bin", [104]), tokenizer=path))
    stored = [{p.name: p.read_bytes() for p in tmp_path.glob(f"{name}/tokenizer-*/*")} for name in "abc"]
    assert stored[0] and stored[0] == stored[1] == stored[2] and named.decode([104, 105]) == "hi"


def test_what_cannot_be_copied_is_refused_or_reported(sources, tmp_path, caplog):
    prepare_bytes([{"text": "a", "n": "one"}], tmp_path / "other", keep="n", val=0, test=0)
    other, starts = fl.open_corpus(tmp_path / "other"), [fl.Corpus.from_arrays([i, 5], bos_id=i) for i in (1, 2)]
    for view, options, words in [
        (fl.concatenate([sources[0], other]), {}, ["'n'", "['integer', 'text']", "each part on its own"]),
        (fl.concatenate(starts), {}, ["different separators"]),
        (fl.Corpus.from_arrays([1, 2**31]), {}, [2**31, "int32"]),
        (fl.Corpus.from_arrays([1, 300]), {"tokenizer": "bytes"}, [300, "0 to 256"]),
        (other, {"eos_id": 70000}, [70000, "uint16"]),
        (other, {"executor": 4}, ["executor"]),
        (7, {}, ["or a Corpus"]),
    ]:
        with refuses(fl.FastloaderError, *words):
            fl.write_corpus(tmp_path / "out", view, **options)
    copy = fl.write_corpus(tmp_path / "out", fl.concatenate([attached(sources[0]), sources[1]]))
    assert copy.columns == KEPT and "['teacher', 'weight'] do not cover" in caplog.text


@pytest.mark.parametrize("last", [[70000], [-1], [4]])
def test_an_iterable_is_sharded_and_its_first_shards_are_widened(remote, tmp_path, monkeypatch, last):
    monkeypatch.setattr(array_tasks, "BATCH_TOKENS", 1)
    items = [[], [1, 2], [], ([3], [0]), [66000], last, [], []] if last != [4] else [[1, 2], (last, [0])]
    plain = fl.write_corpus(tmp_path, items)
    sharded = fl.write_corpus(f"{remote.url}/c", iter(items), storage_options=remote.options)
    assert everything(sharded) == everything(plain) and sharded.dtype == plain.dtype
    assert documents(plain) == [item[0] if isinstance(item, tuple) else item for item in items]


def test_a_selection_in_stored_order_reads_a_bucket_once_in_few_requests(remote, server, tmp_path):
    whole = fl.write_corpus(remote.folder / "a", MANY_DOCUMENTS, sharded=True)
    np.save(remote.folder / "w.npy", np.arange(whole.n_tokens, dtype=np.int16))
    remote.upload()
    source = remote.open("a").attach({"w": f"{remote.url}/w.npy"}, per="input", storage_options=remote.options)
    view = source.select(np.repeat(np.arange(0, 300, 3), 2))
    server.reset()
    with small_tasks(10000):
        copy = fl.write_corpus(f"{remote.url}/b", view, storage_options=remote.options)
    reads = [entry for entry in server.log() if entry[0] == "GET" and ("/a/" in entry[1] or "w.npy" in entry[1])]
    assert len(reads) < 12 and sum(stop - start for _, _, start, stop in reads) <= 4 * whole.n_tokens
    assert everything(copy, ["w"]) == everything(view, ["w"]) and contents_of(copy).extents.remote_bytes


def test_a_rerun_reuses_finished_tasks_unless_the_source_changed(tmp_path):
    def interrupted(source):
        failing = [mock.DEFAULT] * 2 + [KeyboardInterrupt] * 9
        patched = mock.patch.object(copying, "publish", wraps=copying.publish, side_effect=failing)
        with patched, pytest.raises(KeyboardInterrupt):
            fl.write_corpus(tmp_path / "out", source, sharded=True, workers=1, overwrite=True)

    def tasks_run(source):
        with mock.patch.object(copying, "publish", wraps=copying.publish) as publish:
            copy = fl.write_corpus(tmp_path / "out", source, sharded=True, overwrite=True)
        assert documents(copy) == documents(source)
        return publish.call_count

    interrupted(source := fl.open_corpus(write(tmp_path / "a.bin", np.arange(5000)), doc_len=1000))
    assert tasks_run(source) == 3
    interrupted(source)
    write(tmp_path / "b.bin", np.arange(5000) + 1).replace(tmp_path / "a.bin")
    assert tasks_run(fl.open_corpus(tmp_path / "a.bin", doc_len=1000)) == 5


KILLED = """
    import os, sys, numpy as np, fastloader as fl
    from fastloader.prepare import tasks
    tasks.MIN_TASK_BYTES = tasks.MAX_TASK_BYTES = 500
    os.fsync = lambda descriptor: None
    view = fl.open_corpus(sys.argv[1]).attach({"w": np.arange(40.0)}, per="document").select(range(0, 40, 7))
    out, sharded = sys.argv[2], sys.argv[3] == "True"
    fl.write_corpus(f"{out}/clean", view, sharded=sharded)
    def die_at_a_change(event, args):
        global left
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and (left := left - 1) == 0:
            os.kill(os.getpid(), 9)
    for moment in range(1, 200, 3):
        if os.fork() == 0:
            left = moment
            sys.addaudithook(die_at_a_change)
            fl.write_corpus(f"{out}/{moment}", view, sharded=sharded, workers=1)
            os._exit(0)
        if os.wait()[1] == 0:
            print(moment)
            break
"""


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_killed_at_many_moments_a_rerun_gives_the_same_bytes(sources, tmp_path, sharded):
    path = contents_of(sources[0]).paths[0]
    out, err = start_python(KILLED, path, tmp_path, sharded).communicate(timeout=300)
    assert 15 < int(out) < 199, err
    view = fl.open_corpus(path).attach({"w": np.arange(40.0)}, per="document").select(range(0, 40, 7))
    for folder in (tmp_path / str(moment) for moment in range(1, int(out), 3)):
        try:
            assert documents(fl.open_corpus(folder / "train")) == documents(view)
        except fl.FastloaderError as error:
            assert "unfinished" in str(error) or "no token file" in str(error)
        fl.write_corpus(folder, view, sharded=sharded, workers=2)
        assert files_in(folder) == files_in(tmp_path / "clean")


@pytest.mark.slow
def test_processes_write_what_threads_do(sources, tmp_path):
    view = attached(fl.concatenate(sources)).select(range(70, 0, -3))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fl.write_corpus(tmp_path / "a", view, sharded=True, executor=pool)
    fl.write_corpus(tmp_path / "b", view, sharded=True)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
