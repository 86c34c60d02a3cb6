"""What object stores and web servers do wrong, and the other schemes, against the loopback server."""

import json
import logging
import os
import pickle
import time
from datetime import timedelta
from pathlib import Path

import pytest

import fastloader as fl
from fastloader.io.remote import options as defaults
from helpers import Remote, assert_same, command, epoch, refuses, run_python, take
from token_files import BLOCKS, MANY_DOCUMENTS, assert_same_run, write_shard

IMPATIENT = {"client_options": {"read_timeout": "200ms"}, "retry_config": {"retry_timeout": timedelta(seconds=0.5)}}


def prepared(server, **options):
    remote = Remote(server, **options)
    fl.write_corpus(remote.folder, MANY_DOCUMENTS)
    return remote


@pytest.mark.parametrize("shuffle", [True, BLOCKS])
@pytest.mark.slow
def test_one_reply_in_20_fails_is_cut_or_stalls(server, shuffle):
    remote = prepared(server, client_options={"read_timeout": "300ms"})
    server.configure(faults=dict.fromkeys(["503", "cut", "stall"], 1 / 60))
    corpora = remote.both("train")
    ours, theirs = (
        fl.Loader(fl.Packed(c, 32, shuffle=shuffle), 8, stop_step=150, read_ahead_bytes=5000, prefetch=3)
        for c in corpora
    )
    assert_same(list(ours), list(theirs))
    assert server.counts()["faults"] >= 10


@pytest.mark.parametrize("outage", ["503", "stall", "reset"])
@pytest.mark.parametrize("shuffle", [True, BLOCKS])
@pytest.mark.slow
def test_an_outage_is_reported_and_the_iterator_carries_on(server, outage, shuffle):
    remote = prepared(server, **IMPATIENT)
    options = {"output": "numpy", "prefetch": 8, "read_ahead_bytes": 8000}
    ours, theirs = (fl.Loader(fl.Packed(corpus, 32, shuffle=shuffle), 8, **options) for corpus in remote.both("train"))
    seen = take(batches := iter(ours), 3)
    server.configure(outage=outage)
    for _ in range(2):
        with refuses(OSError, f"{remote.url}/train.bin", "retries"):
            for _ in range(500):
                seen.append(next(batches))
        assert batches.step == len(seen)
    server.configure(outage=None)
    seen += take(batches, 20)
    assert_same(seen, take(theirs, len(seen)))


def test_the_default_time_limits_are_those_that_the_manual_states():
    longest = defaults.RETRY_CONFIG["retry_timeout"] + defaults.RETRY_CONFIG["backoff"]["max_backoff"]
    assert 2 * (longest + defaults.CLIENT_OPTIONS["read_timeout"]) < timedelta(minutes=2)


def test_an_outage_that_ended_before_anyone_waited_is_not_reported(server):
    corpora = prepared(server, **IMPATIENT).both("train")
    ours, theirs = (iter(fl.Loader(fl.Windows(corpus, 32), 2, prefetch=2, read_ahead_bytes=0)) for corpus in corpora)
    server.configure(outage="503")
    ours.start_prefetch()
    before = -1
    while before != (before := server.counts()["requests"]):  # until it has given up
        time.sleep(1)
    server.configure(outage=None)
    assert_same(take(ours, 9), take(theirs, 9))


def test_missing_deleted_and_denied_objects(server):
    remote = Remote(server)
    write_shard("datatrove", remote.folder / "a", MANY_DOCUMENTS)
    with refuses(FileNotFoundError, "s3://nowhere/", "NoSuchBucket"):
        fl.open_corpus("s3://nowhere/train", storage_options=remote.options)
    server.configure(denied="loss")
    with refuses(PermissionError, f"{remote.url}/a.ds.loss"):  # not taken for a corpus without a mask
        remote.open("a.ds")
    server.reset()
    batches = iter(fl.Loader(fl.Windows(remote.open("a.ds"), 16), 4))
    server.configure(denied=r"\.ds$")
    with refuses(PermissionError, f"{remote.url}/a.ds", "403"):
        next(batches)
    server.reset()
    (remote.folder / "a.ds").unlink()
    with refuses(FileNotFoundError, f"{remote.url}/a.ds", "deleted"):
        next(batches)

    remote = prepared(server)
    (remote.folder / "train.bin").write_bytes(bytes(20))
    with refuses(ValueError, f"{remote.url}/train.bin", "20 bytes"):
        remote.open("train")
    (remote.folder / "manifest.json").unlink()
    with refuses(ValueError, remote.url, "unfinished"):
        remote.open("train")


def test_a_bucket_that_may_not_be_listed(server, caplog):
    remote = prepared(server)
    server.configure(hide_missing=True)
    assert_same_run(lambda corpus: fl.Packed(corpus, 32), remote.both("train"))
    assert len(caplog.records) == 1 and "denies access to files that do not exist" in caplog.text
    with refuses(PermissionError, "list"):
        remote.open("*.bin")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_buckets(server, scheme):
    remote = Remote(server)
    write_shard("megatron", remote.folder / "part1", MANY_DOCUMENTS)
    options = server.gcs_options if scheme == "gs" else server.azure_options
    for path in "", "/part1", "/*.bin":
        corpus = fl.open_corpus(scheme + remote.url[2:] + path, storage_options=options)
        assert_same_run(lambda c: fl.Packed(c, 32), [corpus, fl.open_corpus(remote.folder)])


@pytest.mark.parametrize("etags", [True, False])
def test_a_web_server(server, etags):
    remote = Remote(server)
    write_shard("megatron", remote.folder / "a b", MANY_DOCUMENTS)
    server.configure(etags=etags)
    folder = f"{server.endpoint}/{remote.url[5:]}"
    corpus = pickle.loads(pickle.dumps(fl.open_corpus(f"{folder}/a%20b")))
    assert_same_run(lambda c: fl.Packed(c, 32), [corpus, fl.open_corpus(remote.folder)])
    for path in "", "/*.bin", "/other.bin":
        with refuses(FileNotFoundError, "cannot be listed"):
            fl.open_corpus(folder + path)
    server.configure(private=True)
    with refuses(PermissionError, "a b.bin", "403"):
        fl.open_corpus(f"{folder}/a%20b.bin")
    server.configure(private=False, ranges=False)
    with refuses(OSError, "a b.bin", "Range"):
        corpus.tokens(5, 9)
    server.configure(ranges=True)
    path = remote.folder / "a b.bin"
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (0, 10**9))
    with refuses(OSError, "replaced"):
        epoch(fl.Windows(corpus, 16))


def test_bad_urls_and_options_are_refused_without_showing_secrets(server):
    host = server.endpoint.removeprefix("http://")
    for path, options, word in [
        (f"http://me:hunter2@{host}/bucket/a.bin", None, "user name"),
        (f"http://{host}/bucket/a.bin?signature=hunter2", None, "query"),
        ("az://bucket/a.bin?sv=1&sig=hunter2", server.azure_options, "query"),
        ("s3://key:ab/hunter2@bucket/a", server.options, "user name"),
        ("s3://buc ket/a", server.options, "bad bucket"),
        ("s3://bucket/a\n", server.options, "line break"),
        ("s3://bucket/a", {**server.options, "endpoint": host}, "http://"),
        ("s3://bucket/a", {**server.options, "access_key_id": "hunter2\n"}, "access_key_id"),
        ("ftp://127.0.0.1/a", None, "ftp://"),
        ("s3://", server.options, "no bucket"),
        ("s3://bucket/a/../b", server.options, "'..'"),
        (Path("s3://bucket/a"), server.options, "as a str"),
        ("s3://bucket/a", {**server.options, "secret": "hunter2"}, "secret"),
        ("s3://bucket/a", {**server.options, "client_options": {"timeout": "hunter2"}}, "S3Store"),
        ("s3://bucket/a", "hunter2", "dict"),
    ]:
        with pytest.raises(fl.FastloaderError) as caught:
            fl.open_corpus(path, storage_options=options)
        assert word in str(caught.value) and "hunter2" not in str(caught.value) and not caught.value.__context__


def test_credentials_come_from_the_environment_and_reach_no_state_or_log(server, monkeypatch, caplog, cache_dir):
    remote = Remote(server)
    write_shard("bare", remote.folder / "a", MANY_DOCUMENTS)
    server.configure(private=True)
    for name, value in server.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    with caplog.at_level(logging.DEBUG, "fastloader"):
        corpus = fl.open_corpus(remote.url, eos_id=0)
        next(batches := iter(fl.Loader(fl.Packed(corpus, 32), 4)))
    inspected = command("inspect", remote.url)
    assert f"{corpus.n_tokens:,}" in inspected.stdout
    shown = [json.dumps(batches.get_state()), caplog.text, repr(corpus), inspected.stdout, inspected.stderr]
    shown += [path.read_text("latin-1") for path in cache_dir.iterdir()]
    for name in "access_key_id", "secret_access_key":
        assert server.options[name] not in "".join(shown)


def test_a_forked_child_is_refused_a_spawned_one_works_and_the_exit_is_clean(server):
    remote = prepared(server)
    server.configure(delay=0.02)
    code = """
        import json, multiprocessing, os, sys
        import fastloader as fl

        def opened():
            return fl.open_corpus(sys.argv[1], storage_options=json.loads(sys.argv[2]))

        loader = fl.Loader(fl.Windows(opened(), 16), 4, output="numpy", read_ahead_bytes=5000)
        next(batches := iter(loader))
        for action in opened, lambda: loader.batch_at(5), lambda: next(iter(loader)), lambda: list(batches):
            if not (child := os.fork()):
                try:
                    action()
                except fl.FastloaderError as error:
                    print("fork" in str(error) and "spawn" in str(error), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                pool.apply_async(loader.sampler.rows, [[3]]).get(60)
            except fl.FastloaderError as error:
                print("spawn" in str(error))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print((pool.apply(loader.sampler.rows, [[3]])["inputs"] == loader.sampler.rows([3])["inputs"]).all())
        next(left_running := iter(loader))
    """
    assert run_python(code, remote.url, json.dumps(remote.options)).split() == ["True"] * 6
