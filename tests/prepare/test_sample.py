"""`prepare(sample=)` takes a share of the tasks, and says truly what it took."""

import json
import os
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

import fastloader as fl
from fastloader.cli import main
from fastloader.io.local import LocalFile
from helpers import files_in, prepare_bytes, refuses, texts_in, write_jsonl

pytestmark = pytest.mark.usefixtures("tasks_of_3_kb")
TEXTS, ALL = [f"{i:04} {'word ' * 18}en" for i in range(900)], {"val": 0, "test": 0}


def sampled(inputs, out, share, **options):
    manifest = prepare_bytes(inputs, out, sample=share, **{"overwrite": True} | ALL | options)
    return texts_in(out), manifest.settings["sampled_share"]


def test_a_larger_share_contains_a_smaller_one(tmp_path, caplog):
    path, out = write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "out"
    n_tasks, smaller = round(path.stat().st_size / 3000), []
    for share, n_chosen in (0.02, 1), (0.1, 3), (0.21, 7), (1, 30):
        texts, real = sampled(path, out, share)
        assert n_tasks == 30 and real == pytest.approx(n_chosen / 30) and len(texts) == 30 * n_chosen
        assert set(smaller) < set(texts) and texts == sorted(texts)
        smaller = texts
    assert smaller == TEXTS and fl.open_corpus(out).origin(-1) == (str(path), 900) and not caplog.records
    assert sampled(path, out, 0.1, seed=1) != sampled(path, out, 0.1, workers=1)
    sampled(path, tmp_path / "other", 0.1, workers=3)
    assert files_in(out) == files_in(tmp_path / "other")
    assert sampled(path, out, 0.1, overwrite=False)
    with refuses(FileExistsError):
        sampled(path, out, 0.1, seed=1, overwrite=False)


def test_origins_and_errors_lead_to_their_records(tmp_path):
    def line_at(path, line):
        name, _, start = path.partition("#byte=")
        data = b"\n" + (tmp_path / name).read_bytes()
        return data[data.index(b"\n", int(start or 0)) + 1 :].splitlines()[line - 1]

    path = write_jsonl(tmp_path / "a.jsonl", [text[: 60 + i % 29] + "." for i, text in enumerate(TEXTS[:300])])
    texts, _ = sampled(path, tmp_path / "out", 0.7, sharded=True)
    corpus = fl.open_corpus(tmp_path / "out")
    assert [json.loads(line_at(*corpus.origin(i))) for i in range(corpus.n_documents)] == texts
    path.write_text(path.read_text().replace(f'{texts[-1]}"', f"{texts[-1]}'"))
    with pytest.raises(fl.FastloaderError, match="broken JSON") as caught:
        sampled(path, tmp_path / "out", 0.7)
    where, line, _ = caught.value.args
    assert texts[-1].encode() in line_at(where.removesuffix(", line"), line)


def test_other_files_are_not_opened(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for i in range(200):
        (folder / f"{i}.txt").write_text(f"{i:03} " * 750)
    with mock.patch.object(LocalFile, "stream", autospec=True, side_effect=LocalFile.stream) as opened:
        texts, real = sampled(folder, tmp_path / "out", 0.01)
    assert real == 0.01 and opened.call_count == len(texts) == 2
    flags = "--tokenizer=bytes", "--sample=0.01", "--val=0", "--test=0"
    assert main(["prepare", str(folder), "--out", str(tmp_path / "command"), *flags]) == 0
    assert texts_in(tmp_path / "command") == texts


@pytest.mark.slow
def test_the_real_share_of_files_that_are_cut_elsewhere(tmp_path, caplog):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), table := tmp_path / "a.parquet", 90, compression="none")
    texts, real = sampled(table, tmp_path / "out", 0.5)
    assert real == pytest.approx(len(texts) / len(TEXTS), abs=0.01)
    assert fl.open_corpus(tmp_path / "out").origin(-1) == (str(table), TEXTS.index(texts[-1]) + 1)
    (array := tmp_path / "a.json").write_text(json.dumps(TEXTS[:120]))
    found = []
    for seed in range(20):
        try:
            found.append(sampled(array, tmp_path / "out", 0.25, seed=seed))
        except fl.FastloaderError as error:
            assert "chose 1 of 4 tasks" in str(error) and "Raise sample" in str(error)
    assert 0 < len(found) < 20 and all(own == (TEXTS[:120], 1) for own in found)
    assert caplog.text.count("which hold 100.00% of the input") == len(found)


@pytest.mark.slow
def test_splits_by_order_warn_and_by_hash_stay(tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:300])
    for share in 0.2, 0.5:
        sampled(path, tmp_path / str(share), share, val=0.2, split_by="hash")
    assert {*texts_in(tmp_path / "0.2", ["val"])} < {*texts_in(tmp_path / "0.5", ["val"])} and not caplog.records
    sampled(path, tmp_path / "out", 0.2, val=0.2)
    assert "split_by='hash'" in caplog.text


def test_refusals(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for inputs, words in (iter(TEXTS), "iterable"), (pipe, "pipe is a pipe"):
        with refuses(ValueError, words, "max_documents="):
            sampled(inputs, tmp_path / "out", 0.5)
    for share in 0, 10, True, "0.1", float("nan"):
        with refuses(ValueError, "sample must be", repr(share)):
            sampled(pipe, tmp_path / "out", share)
