"""Which column and which folder `open_corpus` reads, and shards that contradict their index."""

import json
import pickle
import runpy
import shutil

import numpy as np
import pyarrow
import pytest

import fastloader as fl
from fastloader.corpus.formats import samples
from helpers import DATA, refuses
from token_files import documents, write

SAMPLES = DATA / "containers"
DOCUMENTS = runpy.run_path(str(SAMPLES / "write.py"))["DOCUMENTS"][:3]
REVERSED = [document[::-1] for document in DOCUMENTS]


@pytest.mark.parametrize(
    ("name", "first", "second"), [("mds-fields", "chosen", "rejected"), ("litdata-fields", "a.ids", "b.ids")]
)
def test_field_chooses_the_column_also_from_the_cache(remote, monkeypatch, caplog, name, first, second):
    monkeypatch.setattr(samples, "_CACHE_BYTES", 0)
    shutil.copytree(SAMPLES / name, remote.folder / name)
    for field, expected in [(first, DOCUMENTS), (second, REVERSED)] * 2:
        for corpus in remote.both(name, field=field):
            assert documents(corpus) == documents(pickle.loads(pickle.dumps(corpus))) == expected
            assert not corpus.has_loss_mask
        lengths = fl.open_corpus(remote.folder / name, field=field, eos_id=0).document_lengths
        assert np.cumsum(lengths)[0] == expected[0].index(0) + 1
    assert not caplog.text


def test_masks_belong_to_input_ids_and_naming_it_ends_the_warning(caplog):
    assert fl.open_corpus(SAMPLES / "mds-fields", field="input_ids").has_loss_mask and not caplog.text
    assert documents(fl.open_corpus(SAMPLES / "mds-fields")) == DOCUMENTS and "field='input_ids'" in caplog.text


def test_a_mask_that_is_named_as_the_field_warns(caplog):
    assert fl.open_corpus(SAMPLES / "mds-fields", field="labels", check_tokens=False).n_documents == 3
    assert not caplog.text
    assert fl.open_corpus(SAMPLES / "mds-fields", field="labels").document(0)[0] == -100
    assert "that name means a mask" in caplog.text


@pytest.mark.parametrize(
    ("name", "field", "words"),
    [
        ("litdata-fields", None, ["['a.ids', 'b.ids']", "field="]),
        ("mds-columns", "url", ["named url", "['input_ids']", "field="]),
        ("mds-weights", "weights", ["named weights", "['input_ids']"]),
        ("litdata-uint16", "input_ids", ["named input_ids", "['tokens']"]),
        ("mds-text", "text", ["fl.prepare"]),
        ("../v2/plain/train", "ids", ["fastloader format", "Leave field out"]),
        ("mds-int32", 0, ["field must be"]),
        ("mds-int32", "", ["field must be"]),
        ("mds-fields", "other", ["Pass one of ['chosen', 'input_ids', 'rejected']"]),
    ],
)
def test_a_field_that_holds_no_tokens_is_refused(name, field, words):
    with refuses(fl.FastloaderError, *words):
        fl.open_corpus(SAMPLES / name, field=field)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mds-int32", "samples"),
        ("litdata-columns", "chunk_size"),
        *(("litdata-int64", c) for c in ("dim", "chunk_size")),
    ],
)
def test_a_shard_that_contradicts_its_index_is_refused(tmp_path, name, count):
    path = shutil.copytree(SAMPLES / name, tmp_path / name) / "index.json"
    index = json.loads(path.read_text())
    (index.get("shards") or index["chunks"])[0][count] += 2
    path.write_text(json.dumps(index))
    with refuses(
        ValueError, "00000.mds" if "mds" in name else "chunk-0-0.bin", "index.json promises", "write it again"
    ):
        fl.open_corpus(path.parent)


@pytest.mark.parametrize("chunk", ["chunk-0-1.bin", "chunk-0-2.bin"])
def test_a_chunk_of_one_or_two_items_that_is_cut_short_is_refused(tmp_path, chunk):
    for name, dtypes in (chunk, [None, "uint16", "int32", "int64"]), ("a.bin", [None, "uint8", "uint16", "int64"]):
        (tmp_path / name).write_bytes((SAMPLES / "litdata-int64" / chunk).read_bytes()[:120])
        for dtype in dtypes:
            with refuses(ValueError, name, "LitData chunk", "index.json"):
                fl.open_corpus(tmp_path / name, dtype=dtype)


def test_a_final_slash_means_folders(remote, caplog):
    for first, name in enumerate(["train.bin", "train/a.bin", "val/b.bin", "m/own/a.bin"]):
        (path := remote.folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(path, [1000 + first] * 4)
    shutil.copytree(SAMPLES / "mds-fixed", remote.folder / "m/mds")
    fl.write_corpus(remote.folder / "p", [[5, 6]])
    remote.upload()
    expected = {"train": [1000], "train/": [1001], "[tv]*/": [1001, 1002], "m/*/": [1000, 1004, 1008, 1003]}
    for root in remote.folder, remote.url:
        for path, firsts in {**expected, "p/train/": [5]}.items():
            corpus = fl.open_corpus(f"{root}/{path}", storage_options=remote.options)
            assert corpus.tokens(0, corpus.n_tokens)[::4].tolist() == firsts
        with refuses(FileNotFoundError, "matches no folder", "final slash"):
            fl.open_corpus(f"{root}/train/*/", storage_options=remote.options)
    assert caplog.text.count("looks held out") == 2
    with refuses(FileNotFoundError, "for a folder, give a glob"):
        fl.resolve_shards(f"{remote.folder}/*/")


def test_a_saved_dataset_with_a_flag_for_each_row_warns(tmp_path, caplog):
    table = pyarrow.table({"input_ids": [[1, 2], [3]], "weight": [1, 0]})
    with pyarrow.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "a.arrow"}]}))
    assert documents(fl.open_corpus(tmp_path)) == [[1, 2], [3]] and "'weight' is not read" in caplog.text
