"""Origins, sizes, kept columns and the stored tokenizer."""

import dataclasses
import datetime
import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.cli import main
from fastloader.corpus import recorded_tokenizer
from fastloader.prepare import array_tasks, origins
from fastloader.tokenizers import hub, load_tokenizer
from helpers import CHAT_MODEL, DATA, assert_same, prepare_bytes, refuses, small_tasks, write_jsonl

RECORDS = [{"text": f"text {i} " + "é" * (i % 5) + ".", "n": i} for i in range(120)]
WHOLE = {"val": 0, "test": 0}


@pytest.fixture(autouse=True)
def tasks_of_1_kb():
    with small_tasks(1000):
        yield


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    source = write_jsonl(folder / "a.jsonl", RECORDS)
    with small_tasks(1000), mock.patch.object(origins, "GROUP_ROWS", 7):
        for name in "plain", "sharded":
            prepare_bytes(source, folder / name, keep="n", sharded=name == "sharded", **WHOLE)
    return [fl.open_corpus(folder / name) for name in ("plain", "sharded")]


@settings(max_examples=30)
@given(st.data())
def test_records_follow_documents_through_views(corpora, data):
    view = data.draw(st.sampled_from(corpora))
    for step in data.draw(st.lists(st.sampled_from(["ids", "range", "join", "split", "pickle"]), max_size=4)):
        n = view.n_documents
        if step == "ids":
            view = view.select(data.draw(st.lists(st.integers(0, n - 1), min_size=1, max_size=9)))
        elif step == "range":
            view = view.select(range(data.draw(st.integers(0, n - 1)), n))
        elif step == "join":
            view = fl.concatenate([data.draw(st.sampled_from(corpora)).select(range(50, 60)), view])
        elif step == "pickle":
            view = pickle.loads(pickle.dumps(view))
        elif n > 5:
            view = view.split(0.5)[data.draw(st.integers(0, 1))]
    texts = [view.decode(view.document(i)[:-1]) for i in range(view.n_documents)]
    numbers = [int(text.split()[1]) for text in texts]
    assert view.column("n").tolist() == numbers and view.n_bytes == len("".join(texts).encode())
    assert [view.origin(i).line for i in (0, -1)] == [numbers[0] + 1, numbers[-1] + 1]


def test_corpora_without_records_say_so(corpora):
    old = fl.open_corpus(DATA / "v1" / "prepared" / "train")
    joined = fl.concatenate([corpora[0], old])
    assert old.n_bytes is joined.n_bytes is corpora[0].select([3]).split(0.5)[0].n_bytes is None
    assert joined.origin(5).line == 6 and joined.select([1, 0]).column("n").tolist() == [1, 0]
    for ask in lambda: joined.origin(-1), lambda: joined.column("n"), lambda: old.origin(0):
        with refuses(ValueError, "records no origins", "prepare"):
            ask()
    with refuses(ValueError, "'url'", "['n']", "keep="):
        corpora[1].column("url")
    with refuses(IndexError, "120 documents"):
        corpora[1].origin(120)


def test_a_subclass_may_already_use_the_new_names():
    @dataclasses.dataclass
    class Column(fl.Corpus):
        origin: str
        column: str
        n_bytes: int
        n_tokens: int

    assert vars(Column("a", "b", 3, 4)) == {"origin": "a", "column": "b", "n_bytes": 3, "n_tokens": 4}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "iterable"])
def test_columns_of_every_type(tmp_path, kind, sharded):
    def record(i):
        late = {"score": i + 0.5 * (i > 100), "rare": i if i > 100 else None, "none": None, "big": 2**60 + i}
        meta = {"lang": "fr" if i % 3 else None, "tags": ["a"] * (i % 3)}
        return {"text": "a", "ok": i % 2 == 0, "meta": meta, "day": datetime.date(2020, 1, 1 + i % 9), **late}

    source = records = [record(i) for i in range(120)]
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), source := tmp_path / "a.parquet", 10)
    elif kind == "jsonl":
        as_written = [
            r | {"day": str(r["day"]), "score": r["score"] if r["rare"] else int(r["score"])} for r in records
        ]
        source = write_jsonl(tmp_path / "a.jsonl", as_written)
    keep = ["ok", "score", "rare", "none", "big", "day", "meta", "meta.lang", "meta.tags"]
    prepare_bytes(source, tmp_path / "out", keep=keep, sharded=sharded, **WHOLE)
    corpus = fl.open_corpus(tmp_path / "out")
    assert [corpus.column(name).dtype for name in ("ok", "score", "big", "day")] == [bool, float, int, object]
    for name in "ok", "score", "big", "none", "meta":
        assert corpus.column(name).tolist() == [r[name] for r in records]
    assert_same(corpus.column("rare"), [np.nan] * 101 + list(range(101, 120)))
    assert corpus.column("day")[1] == "2020-01-02" and corpus.column("meta.tags")[2] == ["a", "a"]
    assert corpus.select(corpus.column("meta.lang") == "fr").n_documents == 80


@pytest.mark.parametrize("line", [2, 36, 119])
@pytest.mark.parametrize("value", ["7", True, [1], ...])
def test_a_missing_column_or_a_changed_type_names_the_line(tmp_path, line, value):
    records = [*RECORDS[: line - 1], *[{"text": "a"} if value is ... else {"text": "a", "n": value}] * 3, *RECORDS]
    problem = "kept column missing" if value is ... else "the kept column 'n' changes type from integer"
    for source, where in (write_jsonl(tmp_path / "a.jsonl", records), "a.jsonl, line"), (records, "record"):
        with refuses(ValueError, f"{where} {line}: {problem}"):
            prepare_bytes(source, tmp_path / "out", keep=["n"])


def test_columns_that_cannot_be_kept(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    (tmp_path / "a.txt").write_text("plain")
    for name, place in ("a.parquet", "row 1"), ("a.txt", "line 1"):
        with refuses(ValueError, f"{name}, {place}", "'url'"):
            prepare_bytes(tmp_path / name, tmp_path / "out", keep="url")
    for values, problem in ([2**64], "int64"), ([b"raw"], "bytes"), ([0.5, 2**60], "from number to large integer"):
        with refuses(ValueError, f"record {len(values)}", problem):
            prepare_bytes([{"text": "a", "n": value} for value in values], tmp_path / "out", keep="n")
    skipped = prepare_bytes([{"text": "a"}, *RECORDS], tmp_path / "out", keep="n", on_error="skip").skipped
    assert skipped == {"kept column missing": 1}


def test_origins_that_were_replaced_lost_or_damaged_are_never_wrong(tmp_path):
    prepare_bytes(RECORDS, tmp_path, keep="n", **WHOLE)
    before = fl.open_corpus(tmp_path)
    prepare_bytes(RECORDS[::-1], tmp_path, keep="n", overwrite=True, **WHOLE)
    with refuses(OSError, "train.origins.parquet", "changed"):
        before.column("n")
    data = (path := tmp_path / "train.origins.parquet").read_bytes()
    for at in range(0, len(data), 37):
        path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        try:
            assert fl.open_corpus(tmp_path).column("n").tolist() == list(range(120))[::-1]
        except fl.FastloaderError as error:
            assert path.name in str(error)
    path.unlink()
    assert fl.open_corpus(tmp_path).n_documents == 120
    with refuses(FileNotFoundError, path.name):
        fl.open_corpus(tmp_path).origin(0)


def test_a_moved_corpus_decodes_with_its_stored_tokenizer(tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hub.fetch(CHAT_MODEL, name), folder / name)
    fl.prepare(iter(["Hello there"]), tmp_path / "a", tokenizer=folder, sharded=True, **WHOLE)
    ids = fl.open_corpus(tmp_path / "a").document(0)
    assert fl.write_corpus(tmp_path / "b", [ids], tokenizer=CHAT_MODEL).eos_id == ids[-1]
    shutil.rmtree(folder)
    recorded_tokenizer._loaded.clear()
    moved = [fl.open_corpus(shutil.move(tmp_path / name, tmp_path / f"moved-{name}")) for name in "ab"]
    assert moved[0].decode(ids) == "Hello there<|im_end|>"
    assert fl.concatenate(moved).n_documents == 2  # two names for one vocabulary
    with refuses(ValueError, "bytes", "vocabulary"):
        fl.concatenate([moved[0], fl.write_corpus(tmp_path / "c", [[1]], tokenizer="bytes")])
    (stored,) = (tmp_path / "moved-b").glob("tokenizer-*/tokenizer.json")
    stored.write_text("{}")
    with refuses(ValueError, stored, "checksum"):
        moved[1].decode(ids)
    assert load_tokenizer("gpt2").vocabulary == load_tokenizer("openai-community/gpt2").vocabulary


def test_write_corpus_checks_ids_and_widens_across_batches(tmp_path, monkeypatch):
    with refuses(ValueError, 257, "0 to 256"):
        fl.write_corpus(tmp_path, [[1, 257]], tokenizer="bytes")
    monkeypatch.setattr(array_tasks, "BATCH_TOKENS", 1)
    corpus = fl.write_corpus(tmp_path, [[], [65535], ([70_000, 2], [0, 1]), [], [-1], []])
    assert corpus.tokens(0, 4).tolist() == [65535, 70_000, 2, -1] and corpus.n_bytes is None
    assert corpus.loss_mask(0, 4).tolist() == [1, 0, 1, 1] and corpus.document_lengths.tolist() == [0, 1, 2, 0, 1, 0]


def test_preview_and_inspect_show_a_document(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", [{"text": " "}, {"text": "one\x1b", "n": None}, *RECORDS, "never read", 5])
    options = ["prepare", "a.jsonl", "--tokenizer", "bytes", "--keep", "n", "--out", "out"]
    assert main([*options, "--preview", "2"]) == 0 and not (tmp_path / "out").exists()
    shown = capsys.readouterr().out
    first = f"0: 5 tokens, 4 bytes\n  origin     {tmp_path}/a.jsonl:2\n  column     n = null\n"
    assert first + r"  text       one\x1b<|endoftext|>" in shown and "text 0" in shown and "text 1" not in shown
    assert "skipped 1: blank" in shown
    assert main([*options, "--sharded", "--max-documents", "99"]) == main(["inspect", "out", "--document", "0"]) == 0
    assert first in capsys.readouterr().out
    assert main(["inspect", "out/val", "--document", "0", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)["document"]
    assert (document["origin"]["line"], document["columns"], document["n_bytes"]) == (99, {"n": 96}, 11)
    assert main(options[:-2]) == main(["inspect", "out", "--document", "500"]) == 1
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == "fastloader 0.1.0\n"
