import errno
import fcntl
import hashlib
import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fastloader as fl
from fastloader.text import fragments
from fastloader.text.encoding import Encoder
from helpers import command, refuses, small_tasks, start_python, texts_in, write_jsonl
from helpers import files_in as contents
from helpers import prepare_bytes as prepare

TEXTS = [f"document {i} " + "word " * (i % 7) + "end" for i in range(250)]


@pytest.fixture
def small_parts():
    with small_tasks():
        yield


@pytest.mark.parametrize(
    "n, options, counts",
    [
        (250, {}, [246, 2, 2]),
        (3, {}, [1, 1, 1]),
        (100, {"val": 0.29, "test": 0.07}, [64, 29, 7]),
        (250, {"max_documents": 100}, [98, 1, 1]),
        (50, {"max_documents": 10**6}, [48, 1, 1]),
        (2, {"test": 0}, [1, 1]),
    ],
)
def test_splits_are_contiguous_and_of_the_documents_read(tmp_path, small_parts, n, options, counts):
    manifest = prepare(TEXTS[:n], tmp_path, **options)
    assert [split.n_documents for split in manifest.splits.values()] == counts
    assert texts_in(tmp_path) == TEXTS[: sum(counts)]


def test_the_files_are_what_other_tools_expect(tmp_path):
    manifest = prepare(iter(["ab", "", "c", "d", " ", "e", "\n"]), tmp_path)
    assert np.fromfile(tmp_path / "train.bin", "<u2").tolist() == [97, 98, 256, 99, 256]
    assert np.load(tmp_path / "train.offsets.npy").tolist() == [0, 3, 5]
    assert [split.n_skipped for split in manifest.splits.values()] == [1, 0, 2]
    checksums = {name: digest for split in manifest.splits.values() for name, digest in split.checksums.items()}
    files = {name: hashlib.sha256(data).hexdigest() for name, data in contents(tmp_path).items()}
    assert files == {**checksums, "manifest.json": files["manifest.json"]}


@pytest.mark.parametrize("texts", [[" ".join(TEXTS)], [" ".join(TEXTS), "short"], ["x" * 97, "y"]])
def test_too_few_documents_are_split_by_position(tmp_path, small_parts, monkeypatch, caplog, texts):
    monkeypatch.setattr(fragments, "FRAGMENT_CHARACTERS", 50)
    (tmp_path / "in").mkdir()
    for i, text in enumerate(texts):
        (tmp_path / "in" / f"{i}.txt").write_text(text)
    assert prepare(tmp_path / "in", tmp_path / "out").split_by == "position" and "position" in caplog.text
    tokens = [token for text in texts for token in [*text.encode(), 256]]
    n, share = len(tokens), len(tokens) // 100
    splits = [fl.open_corpus(tmp_path / "out" / name) for name in ("train", "val", "test")]
    assert [corpus.n_tokens for corpus in splits] == [n - 2 * share, share, share]
    assert [token for corpus in splits for token in corpus.tokens(0, corpus.n_tokens)] == tokens
    ends = np.cumsum(np.concatenate([corpus.document_lengths for corpus in splits])).tolist()
    assert ends == sorted({n - 2 * share, n - share, *(i + 1 for i, token in enumerate(tokens) if token == 256)})


def test_hash_splits_keep_duplicates_together_and_survive_growth(tmp_path):
    texts = TEXTS + [f"{i} " + "long " * 150_000 + "end" for i in range(6)]
    options = {"split_by": "hash", "val": 0.3, "test": 0.2}
    prepare(texts[100:], tmp_path / "small", **options)
    prepare(texts[::-1] + texts[:50], tmp_path / "grown", **options)
    for name, low, high in ("test", 0, 0.2), ("val", 0.2, 0.5), ("train", 0.5, 1):

        def belongs(text, low=low, high=high):
            return low <= int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") / 2**64 < high

        assert texts_in(tmp_path / "small", [name]) == list(filter(belongs, texts[100:]))
        assert texts_in(tmp_path / "grown", [name]) == list(filter(belongs, texts[::-1] + texts[:50]))


def test_a_rerun_reuses_finished_parts_but_not_for_other_text(tmp_path, small_parts, monkeypatch):
    def failing():
        yield from TEXTS[:200]
        raise ConnectionError

    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, given: encoded.extend(given) or encode(self, given))
    with pytest.raises(ConnectionError):
        prepare(failing(), tmp_path / "a", workers=1)
    with refuses(ValueError, "unfinished"):
        fl.open_corpus(tmp_path / "a" / "train")
    (damaged, *_) = (tmp_path / "a").glob(".unfinished/shards/*.tokens")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    changed = [TEXTS[0].upper(), *TEXTS[1:]]
    encoded.clear()
    prepare(changed, tmp_path / "a", workers=3)
    assert 50 <= len(encoded) < 150
    prepare(changed, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_nothing_is_replaced_without_overwrite(tmp_path):
    (tmp_path / "train.bin").write_bytes(b"mine")
    with refuses(FileExistsError, "train.bin", "--overwrite"):
        prepare(TEXTS, tmp_path)
    prepare(TEXTS, tmp_path, overwrite=True)
    with refuses(FileExistsError, "manifest.json"):
        prepare(TEXTS, tmp_path)
    prepare(TEXTS, tmp_path, overwrite=True, test=0)
    assert not list(tmp_path.glob("test*"))


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    prepare(TEXTS[:9], tmp_path / "out")
    for allowed in itertools.count():
        opened, left = Path.open, [allowed]

        def open_until_full(path, mode="r", *args, opened=opened, left=left, **options):
            left[0] -= "w" in mode
            if "w" in mode and left[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return opened(path, mode, *args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_until_full)
            try:
                prepare(TEXTS, tmp_path / "out", overwrite=True, workers=1)
                break
            except fl.FastloaderError as error:
                assert error.errno == errno.ENOSPC and "No space" in str(error)
        assert texts_in(tmp_path / "out") == TEXTS[:9]
    assert allowed > 6 and texts_in(tmp_path / "out") == TEXTS


def test_a_second_run_on_the_same_folder_is_refused(tmp_path):
    def texts():
        second.append(
            command(
                "prepare", write_jsonl(tmp_path / "a.jsonl", TEXTS), "--out", tmp_path / "out", "--tokenizer", "bytes"
            )
        )
        yield from TEXTS

    second = []
    prepare(texts(), tmp_path / "out")
    assert "Another run" in second[0].stderr and texts_in(tmp_path / "out") == TEXTS


@pytest.mark.parametrize(
    "options",
    [
        {"val": -0.1},
        {"val": 0.5, "test": 0.5},
        {"split_by": "random"},
        {"on_error": "ignore"},
        {"max_documents": 0},
        {"workers": 0},
        {"separator": ""},
        {"config": "x"},
        {"executor": 4},
        {"progress": True},
        {"format": "xml"},
        {"encoding": "latin-99"},
        {"encoding": "base64"},
        {"keep": [1]},
        {"keep": "_line"},
        {"text_field": ""},
    ],
)
def test_bad_options_are_named(tmp_path, options):
    with refuses(Exception, *options):
        prepare(TEXTS, tmp_path, **options)


def test_a_forked_worker_that_outlives_a_killed_run_does_not_hold_the_lock(tmp_path):
    run = start_python(
        """
        import os, sys
        import fastloader as fl
        def texts():
            if os.fork() == 0:
                print("forked", flush=True)
                sys.stdin.read()  # stays alive until the test closes the pipe
                os._exit(0)
            os.kill(os.getpid(), 9)
            yield "never reached"
        fl.prepare(texts(), sys.argv[1], tokenizer="bytes")
        """,
        tmp_path,
        stdin=subprocess.PIPE,
    )
    with run:
        assert run.stdout.readline() == "forked\n" and run.wait(60) == -9
        prepare(TEXTS, tmp_path)
    assert texts_in(tmp_path) == TEXTS


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_works(tmp_path, monkeypatch, code):
    def unsupported(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(fcntl, "lockf", unsupported)
    prepare(TEXTS, tmp_path)
    assert texts_in(tmp_path) == TEXTS


@pytest.mark.parametrize("sharded", [False, True])
def test_the_same_finished_call_returns_its_manifest_and_any_other_is_refused(tmp_path, sharded):
    (inputs := tmp_path / "in").mkdir()
    source, out = write_jsonl(inputs / "a.jsonl", TEXTS), tmp_path / "out"
    manifest = prepare(inputs, out, sharded=sharded)
    times = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert prepare(inputs, out, sharded=sharded, workers=1) == manifest
    assert times == {path: path.stat().st_mtime_ns for path in out.rglob("*")}

    def is_refused(given=inputs, **changes):
        with refuses(FileExistsError, "manifest.json", "overwrite"):
            prepare(given, out, **{"sharded": sharded, **changes})

    for changes in (
        {"val": 0.3},
        {"strip": False},
        {"tokenizer": "gpt2"},
        {"max_documents": 9},
        {"sharded": not sharded},
    ):
        is_refused(**changes)
    is_refused(TEXTS)
    is_refused(tmp_path / "missing")
    extra = write_jsonl(inputs / "b.jsonl", TEXTS)
    is_refused()
    extra.unlink()
    (tokens := out / next(iter(manifest.checksums()))).rename(tmp_path / "away")
    is_refused()
    (tmp_path / "away").rename(tokens)
    assert prepare(inputs, out, sharded=sharded) == manifest
    write_jsonl(source, TEXTS[::-1])  # of the same size
    os.utime(source, ns=(1, 1))
    is_refused()
