import inspect
import json
import re
import time
import tracemalloc

import numpy as np
import pytest

import fastloader as fl
from fastloader.cli import main
from helpers import command, epoch, refuses, write_jsonl

TEXTS = ["red \x1b[31m\nline", "b" * 40, "", "tiny", "c" * 9, "last one"]


@pytest.fixture
def run(capsys):
    def call(*args, status=0):
        assert main(list(map(str, args))) == status
        out, err = capsys.readouterr()
        return err if status else out

    return call


@pytest.fixture
def folder(tmp_path):
    fl.prepare(TEXTS, tmp_path / "data", tokenizer="bytes")
    return tmp_path / "data"


def test_prepare_shows_progress_and_a_table(tmp_path):
    result = command(
        "prepare", write_jsonl(tmp_path / "a.jsonl", TEXTS), "--out", tmp_path / "out", "--tokenizer", "bytes"
    )
    assert re.search(r"100%.*<00:00.*B/s", result.stderr)
    assert re.search(r"train +3 +61 +1\nval +1 +10 +0\ntest +1 +9 +0\nskipped 1: blank", result.stdout)


def test_every_option_of_prepare_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["prepare", "--help"])
    flags = set(re.findall(r"--([a-z-]+)", capsys.readouterr().out))
    names = {name.replace("_", "-") for name in inspect.signature(fl.prepare).parameters}
    assert names - flags == {"inputs", "executor", "progress"}


def test_an_error_is_one_line_with_no_traceback(tmp_path):
    result = command("inspect", tmp_path / "nothing")
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and "nothing" in result.stderr


def test_inspect_agrees_with_the_library(folder, run):
    report = json.loads(run("inspect", folder / "train", "--json", "--seq-len", 16, "--step", 1, "--batch-size", 2))
    packed = fl.Packed(fl.open_corpus(folder / "train"), 16)
    assert (report["format"], report["n_tokens"], report["n_documents"]) == ("fastloader", 61, 3)
    assert [entry["documents"] for entry in report["lengths"]["histogram"]] == [1, 1, 0, 1]
    assert (report["packing"]["fill"], report["packing"]["long_documents"]) == (packed.stats.fill, 1)
    for row, inputs, mask in zip(
        report["batch"], *(epoch(packed)[name][2:] for name in ("inputs", "loss_mask")), strict=True
    ):
        assert [token for segment in row for token in segment["ids"][:-1]] == inputs[mask].tolist()


def test_inspect_escapes_control_characters_and_marks_masks(folder, tmp_path, run):
    out = run("inspect", folder, "--seq-len", 64, "--step", 0)
    assert r"red \x1b[31m\nline<|endoftext|>" in out and "\x1b" not in out and "###" in out and "val.bin" in out
    fl.write_corpus(tmp_path / "chat", [(list(b"ask:say"), [0, 0, 0, 0, 1, 1, 1])])
    assert "[[ask:]]say" in run("inspect", tmp_path / "chat", "--seq-len", 8, "--step", 0, "--tokenizer", "bytes")
    np.arange(300, 306, dtype=np.uint16).tofile(tmp_path / "bare.bin")
    assert "300 301 302 303 304 305" in run("inspect", tmp_path / "bare.bin", "--seq-len", 8, "--step", 0)
    assert "--seq-len" in run("inspect", folder, "--step", 0, status=1)


def test_inspect_says_when_packed_would_refuse(tmp_path, run):
    corpus = fl.write_corpus(tmp_path, [(range(20), [0] + [1] * 19), (range(5), [1] * 5)])
    with refuses(ValueError, "overflow"):
        fl.Packed(corpus, 18)
    assert re.search(r"refused +By default Packed refuses.*seq_len to 19", run("inspect", tmp_path, "--seq-len", 18))
    assert "refused" in json.loads(run("inspect", tmp_path / "train", "--seq-len", 18, "--json"))["packing"]
    assert fl.Packed(corpus, 19).stats.kept == 23 and "refuses" not in run("inspect", tmp_path, "--seq-len", 19)
    assert "refuses" not in run("inspect", tmp_path, "--seq-len", 18, "--overflow", "split")


def test_inspect_shows_the_ends_of_a_long_document_unless_asked(tmp_path, run):
    (tmp_path / "long.bin").write_bytes(b"first " + b"x" * 10**7 + b" last")
    options = "--dtype", "uint8", "--doc-len", 10**7 + 11, "--tokenizer", "bytes"
    start = time.process_time()
    tracemalloc.start()
    try:
        out = run("inspect", tmp_path / "long.bin", "--document", 0, *options)
        assert tracemalloc.get_traced_memory()[1] < 100e6 and time.process_time() - start < 10
    finally:
        tracemalloc.stop()
    assert len(out) < 6000 and re.search(r"first x+ \.\.\. 9,998,987 more tokens \.\.\. x+ last", out)
    record, show = {"text": "x" * 3000, "note": "y" * 10**4}, ("inspect", tmp_path / "out/train", "--document", 0)
    fl.prepare([record], tmp_path / "out", tokenizer="bytes", val=0, test=0, keep=["note"])
    assert all(value in run(*show, "--full") and value not in run(*show) for value in record.values())
    assert json.loads(run(*show, "--json"))["document"]["ids"] == [*record["text"].encode(), 256]


def test_inspect_survives_an_ascii_terminal(tmp_path, monkeypatch):
    fl.prepare(iter(["naïve"]), tmp_path, tokenizer="bytes", val=0, test=0)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"na\xefve" in command("inspect", tmp_path, "--seq-len", 8, "--step", 0).stdout


def test_verify_checks_checksums_and_ids(folder, tmp_path, run):
    assert run("inspect", folder, "--verify").count("3 checksums match") == 3
    (folder / "val.bin").write_bytes(b"\1" + (folder / "val.bin").read_bytes()[1:])
    assert "val.bin does not match" in run("inspect", folder, "--verify", status=1)
    np.array([1, 300, 2], np.uint16).tofile(tmp_path / "bare.bin")
    assert "Token 1 " in run("inspect", tmp_path / "bare.bin", "--verify", "--tokenizer", "bytes", status=1)


@pytest.mark.slow
def test_the_demo_learns_resumes_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = command("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.search(r"fell from ([\d.]+) to (\d\.\d+)", result.stdout).groups())
    assert last < first / 2 and list(tmp_path.iterdir()) == []
    assert all(words in result.stdout for words in ("at step 200", "% of the time", "tokens a second"))


def test_the_advice_for_an_untidy_folder_works(tmp_path, capsys):
    (folder := tmp_path / "texts").mkdir()
    for name, encoding in ("a.txt", "utf-8"), ("b.txt", "cp1252"), ("c.py", "utf-8"), ("d.arrows", "utf-8"):
        (folder / name).write_text("caf\xe9 au lait", encoding)

    def prepare(*flags):
        options = "--tokenizer=bytes", "--val=0", "--test=0", "--overwrite"
        return main(["prepare", str(folder), "--out", str(tmp_path / "out"), *options, *flags]), capsys.readouterr()

    assert "convert the odd ones" in prepare()[1].err
    (folder / "b.txt").write_text("caf\xe9 au lait", "utf-8")
    assert "if it is not Arrow, rename it" in prepare()[1].err
    (folder / "d.arrows").rename(folder / "d.txt")
    assert "pass --format text" in prepare()[1].out
    assert prepare("--format=text")[0] == 0
    corpus = fl.open_corpus(tmp_path / "out")
    assert corpus.decode(corpus.tokens(0, corpus.n_tokens)) == "caf\xe9 au lait<|endoftext|>" * 4
