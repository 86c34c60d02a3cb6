"""Tasks, shards and workers never change what is prepared. The reference reads the input line by line."""

import gzip
import hashlib
import json
import math
import multiprocessing
import os
import pickle
import shutil
import threading
from collections import Counter
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.cli import main
from fastloader.corpus.manifest import read_manifest
from fastloader.io import folders
from fastloader.io.local import LocalFile
from fastloader.prepare import worker
from fastloader.prepare import writer as shards
from helpers import (
    assert_same,
    epoch,
    files_in,
    prepare_bytes,
    refuses,
    small_tasks,
    splits_in,
    start_python,
    take,
    texts_in,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("tasks_of_3_kb")

TEXTS = [f"document {i} " + "wörd " * (i % 7) + "end" for i in range(250)]
RECORDS = [{"text": text, "n": i} for i, text in enumerate(TEXTS)]


def described(corpora):
    """For each split, each document's text, origin and column `n`."""
    return [
        [(c.decode(c.document(i)[:-1]), *c.origin(i), n) for i, n in enumerate(c.column("n").tolist())] for c in corpora
    ]


def write_input(folder, kind, lines):
    """`lines` holds texts, None for an empty line and False for a broken one. Returns the files and their lines."""
    records = [line if not isinstance(line, str) else {"text": line, "n": i} for i, line in enumerate(lines)]
    as_text = [{None: "", False: "{broken"}[r] if not r else json.dumps(r, ensure_ascii=False) for r in records]
    path, data = folder / f"a.{kind}", "\n".join(as_text).encode()
    if kind == "parquet":
        records = [record or {"text": None, "n": 0} for record in records]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=3)
    elif kind == "files":
        path.mkdir()
        for at in range(0, len(records), 4):
            (path / f"{at}.jsonl").write_text("".join(line + "\n" for line in ['{"text": ""}', *as_text[at : at + 4]]))
        return path, [(path / f"{at}.jsonl", [{"text": ""}, *records[at : at + 4]]) for at in range(0, len(records), 4)]
    else:
        variants = {"jsonl.gz": gzip.compress(data), "crlf.jsonl": b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")}
        variants |= {"zstd.jsonl": zstandard.compress(data), "utf16.jsonl": data.decode().encode("utf-16")}
        path.write_bytes(variants.get(kind, data))
    return path, [(path, records)]


def reference(files, limit, split_by, share):
    """Each split's documents and count of skipped records, and the skipped records by reason."""
    documents, skips_before, skipped, pending = [], [], Counter(), 0
    for path, line, record in ((path, n, record) for path, records in files for n, record in enumerate(records, 1)):
        if len(documents) == limit:
            break
        if record is False or (record and not (record["text"] or "").strip()):
            skipped["broken JSON" if record is False else "blank"] += 1
            pending += 1
        elif record:
            documents.append((record["text"].strip(), str(path), line, record["n"]))
            skips_before.append(pending)
            pending = 0
    if split_by == "hash":
        values = [int.from_bytes(hashlib.sha256(d[0].encode()).digest()[:8], "little") / 2**64 for d in documents]
        labels = [2 if value < share else 1 if value < 2 * share else 0 for value in values]
    else:
        held = max(1, math.floor(len(documents) * Fraction(str(share))))
        labels = [0] * (len(documents) - 2 * held) + [1] * held + [2] * held
    skips_before[-1] += pending
    splits = [[d for d, own in zip(documents, labels, strict=True) if own == label] for label in range(3)]
    return splits, np.bincount(labels, skips_before, 3).tolist(), dict(skipped)


LINES = st.lists(st.one_of(st.none(), st.just(False), st.text("ab é中", max_size=150)), max_size=25)
KINDS = "jsonl", "json", "parquet", "files", "jsonl.gz", "crlf.jsonl", "zstd.jsonl", "utf16.jsonl"


@settings(max_examples=80)
@given(
    LINES,
    st.sampled_from(KINDS),
    st.integers(40, 400),
    st.none() | st.integers(3, 12),
    st.sampled_from(["order", "hash"]),
    st.booleans(),
)
def test_documents_origins_and_splits_equal_the_reference(tmp_path_factory, lines, kind, size, limit, by, sharded):
    folder = tmp_path_factory.mktemp("case")
    path, files = write_input(folder, kind, ["first", *lines[:9], "second", *lines[9:], "third", *lines[:2]])
    expected, n_skipped, skipped = reference(files, limit, by, 0.3)
    options = {"max_documents": limit, "split_by": by, "val": 0.3, "test": 0.3, "on_error": "skip", "keep": ["n"]}
    with small_tasks(size), mock.patch.object(shards, "SHARD_TOKENS", size), mock.patch.object(os, "fsync"):
        manifest = prepare_bytes(path, folder / "out", sharded=sharded, workers=1 + size % 3, **options)
    assert described(splits_in(folder / "out")) == list(filter(None, expected))
    assert ([split.n_skipped for split in manifest.splits.values()], manifest.skipped) == (n_skipped, skipped)
    sizes = [sum(len(document[0].encode()) for document in split) for split in expected]
    assert [split.n_bytes for split in manifest.splits.values()] == sizes
    assert [corpus.n_bytes for corpus in splits_in(folder / "out")] == list(filter(None, sizes))
    assert {name for name, data in files_in(folder / "out").items() if data is not False} == {
        "manifest.json",
        *manifest.checksums(),
    }


@pytest.mark.parametrize("texts", [TEXTS, [" ".join(TEXTS)], ["x" * 97, "y"]], ids=["order", "one", "two"])
@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_sharded_and_plain_corpora_give_the_same_rows_and_states(tmp_path, texts, read):
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    prepare_bytes(source, tmp_path / "plain", val=0.2)
    manifest = prepare_bytes(source, tmp_path / "sharded", val=0.2, sharded=True)
    assert (len(manifest.shards) > 2) == (texts is TEXTS) and not list((tmp_path / "sharded").glob("*.bin"))
    for plain, sharded in zip(splits_in(tmp_path / "plain"), splits_in(tmp_path / "sharded", read=read), strict=True):
        sharded = pickle.loads(pickle.dumps(sharded))
        assert_same(sharded.document_offsets, plain.document_offsets)
        assert_same(sharded.tokens(0, sharded.n_tokens), plain.tokens(0, plain.n_tokens))
        assert (sharded.origin(-1), sharded.n_bytes) == (plain.origin(-1), plain.n_bytes)
        assert (plain.n_bytes is None) == (texts is not TEXTS)  # a cut document's size is not known
    plain, sharded = (fl.open_corpus(tmp_path / name / "train", read=read) for name in ("plain", "sharded"))
    for shuffle in True, fl.BlockShuffle(block_tokens=64):
        assert_same(*(epoch(fl.Packed(corpus, 16, shuffle=shuffle)) for corpus in (plain, sharded)))
    first, second = (iter(fl.Loader(fl.Packed(corpus, 16), 2, output="numpy")) for corpus in (plain, sharded))
    next(first)
    second.set_state(first.get_state())
    assert_same(take(second, 2), take(first, 2))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "json"])
def test_one_large_file_is_divided_and_only_workers_read_it(tmp_path, kind):
    path, _ = write_input(tmp_path, kind, TEXTS)
    readers, opened = set(), LocalFile.stream

    def noting(self, *args):
        readers.add(threading.current_thread())
        return opened(self, *args)

    with mock.patch.object(LocalFile, "stream", noting):
        assert len(prepare_bytes(path, tmp_path / "out", sharded=True).shards) > 3
    assert readers and threading.current_thread() not in readers and texts_in(tmp_path / "out") == TEXTS


@pytest.mark.parametrize("line", [2, 77, 249])
def test_errors_name_the_line_of_the_whole_file(tmp_path, line):
    path, _ = write_input(tmp_path, "jsonl", [None, *TEXTS[: line - 2], False, *TEXTS, False])
    with refuses(ValueError, f"a.jsonl, line {line}: broken JSON"):
        prepare_bytes(path, tmp_path / "out")
    if line > 5:  # a bad record beyond the last one wanted is not an error
        prepare_bytes(path, tmp_path / "out", max_documents=line - 2)
        assert texts_in(tmp_path / "out") == TEXTS[: line - 2]


def test_a_damaged_row_group_ends_its_file_whatever_the_tasks(tmp_path):
    path, _ = write_input(tmp_path, "parquet", TEXTS)
    at, data = pyarrow.parquet.read_metadata(path).row_group(40).column(0).dictionary_page_offset, path.read_bytes()
    path.write_bytes(data[:at] + b"\xff" * 40 + data[at + 40 :])
    assert prepare_bytes(path, tmp_path / "out", on_error="skip").skipped == {"damaged file (rest of file)": 1}
    assert texts_in(tmp_path / "out") == TEXTS[:120]


def test_max_documents_takes_no_record_too_many(tmp_path):
    items = iter([write_jsonl(tmp_path / "a.jsonl", TEXTS[:100]), *TEXTS[100:120], "", 5, "unread"])
    assert prepare_bytes(items, tmp_path / "out", max_documents=120).skipped == {}
    assert texts_in(tmp_path / "out") == TEXTS[:120] and list(items) == ["", 5, "unread"]
    assert splits_in(tmp_path / "out")[-1].origin(-1) == (None, 21)


@pytest.mark.parametrize("split_by", ["order", "hash"])
def test_a_pipe_is_read_once(tmp_path, split_by):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=[text := "word " * 200_000 + "end"], daemon=True)
    writer.start()
    inputs = [write_jsonl(tmp_path / "a.jsonl", TEXTS), pipe]
    prepare_bytes(inputs, tmp_path / "out", split_by=split_by, val=0, test=0)
    assert texts_in(tmp_path / "out") == [*TEXTS, text]


class Twice(Executor):
    """Sends each task through pickle and runs it twice, as a cluster may."""

    def submit(self, function, *args):
        future, sent = Future(), pickle.dumps((function, args))
        for _ in range(2):
            function, args = pickle.loads(sent)
            result = function(*args)
        future.set_result(result)
        return future


@pytest.mark.parametrize("sharded", [False, True])
def test_any_workers_write_the_same_bytes(tmp_path, sharded):
    source, options = write_jsonl(tmp_path / "a.jsonl", RECORDS), {"sharded": sharded, "keep": "n"}
    prepare_bytes(source, tmp_path / "one", workers=1, **options)
    prepare_bytes(source, tmp_path / "many", workers=40, **options)
    prepare_bytes(source, tmp_path / "twice", executor=Twice(), **options)
    assert files_in(tmp_path / "one") == files_in(tmp_path / "many") == files_in(tmp_path / "twice")


def test_a_rerun_reads_only_what_is_unfinished_or_changed(tmp_path):
    (folder := tmp_path / "in").mkdir()
    paths = [write_jsonl(folder / f"{i}.jsonl", TEXTS[80 * i : 80 * i + 80]) for i in range(3)]
    (folder / "3.jsonl").write_text("{broken")
    with refuses(ValueError, "3.jsonl"):
        prepare_bytes(folder, tmp_path / "out", sharded=True)
    with refuses(ValueError, "unfinished"):
        fl.open_corpus(tmp_path / "out" / "train")
    write_jsonl(folder / "3.jsonl", TEXTS[240:])
    times = paths[1].stat()
    paths[1].write_bytes(paths[1].read_bytes().replace(b"document", b"DOCUMENT"))
    os.utime(paths[1], ns=(times.st_atime_ns, times.st_mtime_ns))
    with mock.patch.object(LocalFile, "stream", autospec=True, side_effect=LocalFile.stream) as opened:
        prepare_bytes(folder, tmp_path / "out", sharded=True)
    assert {call.args[0].path.name for call in opened.call_args_list} == {"1.jsonl", "3.jsonl"}
    prepare_bytes(folder, tmp_path / "clean", sharded=True)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "clean")


def test_an_input_that_changes_during_the_run_is_refused(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    with refuses(OSError, "a.jsonl changed"):
        prepare_bytes(source, tmp_path / "out", workers=1, progress=lambda *_: write_jsonl(source, TEXTS[::-1]))


KILLED = """
    import os, sys, fastloader as fl
    from fastloader.prepare import tasks
    tasks.MIN_TASK_BYTES = tasks.MAX_TASK_BYTES = 5000
    source, out, sharded, overwrite = sys.argv[1], sys.argv[2], sys.argv[3] == "True", sys.argv[4] == "True"
    os.fsync = lambda descriptor: None
    fl.prepare(source, f"{out}/warm", tokenizer="bytes")  # so that each child need not import the rest
    def die_at_a_change(event, args):
        global left
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            left -= 1
            if left == 0:
                os.kill(os.getpid(), 9)
    for moment in range(1, 100):
        if os.fork() == 0:
            left = moment
            sys.addaudithook(die_at_a_change)
            fl.prepare(source, f"{out}/{moment}", tokenizer="bytes", sharded=sharded, overwrite=overwrite, workers=1)
            os._exit(0)
        if os.wait()[1] == 0:
            print(moment)
            break
"""


@pytest.mark.parametrize(
    "sharded, old_is_sharded", [(False, None), (False, False), (False, True), (True, False), (True, True)]
)
@pytest.mark.slow
def test_killed_at_any_moment_a_rerun_gives_the_same_bytes(tmp_path, sharded, old_is_sharded):
    source, overwrite = write_jsonl(tmp_path / "a.jsonl", TEXTS), old_is_sharded is not None
    with small_tasks(5000), mock.patch.object(os, "fsync"):
        prepare_bytes(source, tmp_path / "clean", sharded=sharded)
        prepare_bytes(TEXTS[:9], tmp_path / "old", sharded=bool(old_is_sharded))
        for moment in range(1, 100) if overwrite else ():
            shutil.copytree(tmp_path / "old", tmp_path / str(moment))
        out, err = start_python(KILLED, source, tmp_path, sharded, overwrite).communicate(timeout=300)
        assert 15 < int(out) < 99, err
        whole = [[c.tokens(0, c.n_tokens).tolist() for c in splits_in(tmp_path / name)] for name in ("clean", "old")]
        for folder in (tmp_path / str(moment) for moment in range(1, int(out))):
            try:
                found = [corpus.tokens(0, corpus.n_tokens).tolist() for corpus in splits_in(folder)]
                assert found in (whole if overwrite else [whole[0], []])
            except fl.FastloaderError as error:
                assert "unfinished" in str(error) and not sharded and not old_is_sharded
            prepare_bytes(source, folder, overwrite=overwrite, sharded=sharded, workers=2)
            assert files_in(folder) == files_in(tmp_path / "clean")


def die_in_the_third_task(marker):
    calls, write = [], worker._write

    def write_or_die(*args):
        calls.append(write(*args))
        if len(calls) == 3 and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), 9)

    worker._write = write_or_die


def test_a_killed_worker_loses_only_its_task(tmp_path):
    source, context = write_jsonl(tmp_path / "a.jsonl", TEXTS), multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context, die_in_the_third_task, [tmp_path / "died"]) as pool,
        refuses(OSError, "worker ended", "Run it again"),
    ):
        prepare_bytes(source, tmp_path / "out", executor=pool, sharded=True)
    assert len(list((tmp_path / "out/.unfinished/finished").iterdir())) == 2
    prepare_bytes(source, tmp_path / "out", sharded=True)
    prepare_bytes(source, tmp_path / "clean", sharded=True)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "clean")


def test_a_long_task_reports_progress_and_stops_when_the_run_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(folders.LocalFolder, "report_seconds", 0.001)
    texts = [os.urandom(500).hex() for _ in range(3000)]
    (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, texts)).encode(), 1))
    seen = []

    def interrupt_midway(n_bytes, total, n_documents):
        seen.append((n_bytes, n_documents))
        if 0 < n_bytes < total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare_bytes(source, tmp_path / "out", workers=1, progress=interrupt_midway)
    assert 0 < seen[-1][1] < 3000 and not list((tmp_path / "out").iterdir())


def test_progress_rises_to_the_total(tmp_path):
    source, seen = write_jsonl(tmp_path / "a.jsonl", TEXTS), []
    prepare_bytes(source, tmp_path / "out", progress=lambda *counts: seen.append(counts))
    assert len(seen) > 3 and seen == sorted(seen) and seen[-1] == (source.stat().st_size, source.stat().st_size, 250)


def test_two_threads_cannot_write_to_one_folder(tmp_path):
    def texts():
        with ThreadPoolExecutor(1) as pool, refuses(OSError, "Another run"):
            pool.submit(prepare_bytes, iter(["other"] * 9), tmp_path).result()
        yield from TEXTS

    prepare_bytes(texts(), tmp_path)
    assert texts_in(tmp_path) == TEXTS


def test_a_sharded_folder_opens_only_by_split_and_only_whole(tmp_path, capsys):
    manifest = prepare_bytes(TEXTS, tmp_path, sharded=True)
    with refuses(ValueError, "train and"):
        fl.open_corpus(tmp_path)
    with refuses(ValueError, "one shard", "train"):
        fl.open_corpus(tmp_path / "shards" / "*.tokens")
    assert read_manifest(tmp_path) == manifest and main(["inspect", str(tmp_path), "--verify"]) == 0
    data = (path := tmp_path / manifest.shards[1].file_name(".tokens")).read_bytes()
    path.write_bytes(data[::-1])
    assert main(["inspect", str(tmp_path), "--verify"]) == 1 and path.name in capsys.readouterr().err
    path.write_bytes(data[:-2])
    with refuses(ValueError, path.name, "manifest promises"):
        fl.open_corpus(tmp_path / "train")
    path.unlink()
    with refuses(FileNotFoundError, path.name, "whole folder"):
        fl.open_corpus(tmp_path / "train")


def test_its_own_output_is_never_an_input(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "train.parquet")
    for inputs, sharded in (tmp_path, True), (f"{tmp_path}/**/*.parquet", False), (f"{tmp_path}/*", True):
        assert prepare_bytes(inputs, tmp_path, sharded=sharded, overwrite=True).skipped == {}
        assert texts_in(tmp_path) == TEXTS


def test_a_script_needs_no_main_guard_and_the_command_uses_processes(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [text * 3000 for text in TEXTS])
    (script := tmp_path / "script.py").write_text(
        f"import fastloader as fl\nfl.prepare({str(source)!r}, {str(tmp_path / 'script')!r}, tokenizer='bytes')"
    )
    code = """
        import runpy, sys
        from fastloader.cli import main
        from fastloader.io.local import LocalFile
        runpy.run_path(sys.argv[1], run_name="__main__")
        del LocalFile.stream  # so only other processes can read the input
        sys.exit(main(["prepare", *sys.argv[2:], "--tokenizer", "bytes"]))
    """
    process = start_python(code, script, source, "--out", tmp_path / "command")
    assert "100%" in process.communicate(timeout=300)[1] and process.returncode == 0
    assert files_in(tmp_path / "script") == files_in(tmp_path / "command")


def test_a_fork_server_that_is_killed_as_it_starts_gives_one_line(tmp_path):
    (tmp_path / "dying.py").write_text("import os; os.kill(os.getpid(), 9)")
    code = """
        import multiprocessing.forkserver, sys
        from fastloader.cli import main
        from fastloader.prepare import runner
        runner._MIN_BYTES_FOR_PROCESSES, preload = 0, multiprocessing.forkserver.set_forkserver_preload
        multiprocessing.forkserver.set_forkserver_preload = lambda names: preload(["dying"])
        sys.exit(main(["prepare", sys.argv[1], "--out", "out", "--tokenizer", "bytes"]))
    """
    process = start_python(code, write_jsonl(tmp_path / "a.jsonl", TEXTS), cwd=tmp_path)
    errors = process.communicate(timeout=100)[1]
    assert process.returncode == 1 and "Traceback" not in errors, errors
    assert errors.splitlines()[-1].startswith("fastloader: error: A worker ended abruptly")
