"""`prepare` with inputs and output in a bucket: of the loopback server and, as in test_buckets.py, of a real one."""

import dataclasses
import gzip
import itertools
import json
import shutil
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

import fastloader as fl
from fastloader.corpus.manifest import read_manifest
from fastloader.io.folders import BucketFolder
from fastloader.tokenizers import hub
from helpers import (
    CHAT_MODEL,
    Remote,
    assert_same,
    files_in,
    finish,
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

TEXTS = [f"document {i} " + "wörd " * (i % 7) + "end" for i in range(150)]


@pytest.fixture
def bucket(remote):
    (folder := remote.folder / "in" / "sub").mkdir(parents=True)
    write_jsonl(folder.parent / "1.jsonl", TEXTS[:100])
    (folder.parent / "2.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, TEXTS[100:110])).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS[110:]}), folder / "3.parquet", 5)
    remote.upload()
    return remote


def test_inputs_and_output_in_a_bucket(bucket, tmp_path):
    options, out = {"storage_options": bucket.options}, f"{bucket.url}/out"
    manifest = prepare_bytes(f"{bucket.url}/in", out, **options)
    assert manifest == prepare_bytes(f"{bucket.url}/in", tmp_path / "sharded", sharded=True, **options)
    prepare_bytes(f"{bucket.url}/in/**/*.*", tmp_path / "plain", **options)
    for remote_split, local in zip(splits_in(out, **options), splits_in(tmp_path / "plain"), strict=True):
        assert (remote_split.origin(-1), remote_split.n_bytes) == (local.origin(-1), local.n_bytes)
        assert_same(*(take(fl.Loader(fl.Packed(c, 16), 4, output="numpy"), 9) for c in (remote_split, local)))
    assert texts_in(tmp_path / "plain") == TEXTS and local.origin(-1) == (f"{bucket.url}/in/sub/3.parquet", 40)
    with refuses(FileExistsError, out, "overwrite"):
        prepare_bytes(TEXTS, out, **options)
    prepare_bytes(TEXTS[:9], out, overwrite=True, **options)
    assert texts_in(out, **options) == TEXTS[:9]
    assert bucket.options["secret_access_key"] not in manifest.to_json()


def test_a_shard_too_large_for_one_request_goes_to_a_real_server(bucket, endpoint):
    if endpoint is None:
        pytest.skip("the loopback server takes no multipart uploads")
    with small_tasks(1 << 20):
        prepare_bytes(
            iter([text := "word " * 2_000_000]), f"{bucket.url}/out", storage_options=bucket.options, val=0, test=0
        )
    assert bucket.open("out").tokens(0, len(text) - 1).astype("u1").tobytes() == text.strip().encode()


class Killed(BaseException):
    pass


def test_stopped_at_any_request_the_old_corpus_stays_and_a_rerun_finishes(server, tmp_path):
    remote_folder, source = Remote(server), write_jsonl(tmp_path / "a.jsonl", TEXTS[:100])
    options = {"storage_options": remote_folder.options, "overwrite": True, "workers": 1}
    prepare_bytes(source, tmp_path / "clean", sharded=True)
    prepare_bytes(TEXTS[:9], tmp_path / "old", sharded=True)
    for moment in itertools.count():
        shutil.copytree(tmp_path / "old", folder := remote_folder.folder / str(moment))
        requests, ask = itertools.count(), BucketFolder._ask

        def ask_until_killed(*args, requests=requests, ask=ask, moment=moment, **keywords):
            if next(requests) >= moment:
                raise Killed
            return ask(*args, **keywords)

        try:
            with mock.patch.object(BucketFolder, "_ask", ask_until_killed):
                prepare_bytes(source, f"{remote_folder.url}/{moment}", **options)
            break
        except Killed:
            assert texts_in(folder) in (TEXTS[:9], TEXTS[:100])
        prepare_bytes(source, f"{remote_folder.url}/{moment}", **options)
        assert files_in(folder) == files_in(tmp_path / "clean")
    assert moment > 20


def test_of_two_runs_into_one_bucket_the_later_wins(server):
    place = Remote(server)

    def texts():
        prepare_bytes(TEXTS[:9], place.url, storage_options=place.options)
        yield from TEXTS

    with refuses(OSError, "Another run has taken over"):
        prepare_bytes(texts(), place.url, storage_options=place.options, overwrite=True)
    assert texts_in(place.folder) == TEXTS[:9]


def test_failing_and_refused_writes(server):
    place = Remote(server)
    server.configure(faults={"503": 0.1})
    prepare_bytes(TEXTS, f"{place.url}/a", storage_options=place.options)
    assert texts_in(place.folder / "a") == TEXTS and server.counts()["faults"]
    server.configure(faults={}, denied="shards")
    with refuses(PermissionError, "shards", "write"):
        prepare_bytes(TEXTS, f"{place.url}/b", storage_options=place.options)
    with refuses(FileNotFoundError, "NoSuchBucket"):
        prepare_bytes(TEXTS, "s3://nowhere/b", storage_options=place.options)
    with refuses(ValueError, "web server"):
        prepare_bytes(TEXTS, f"{server.endpoint}/bucket/b")


@pytest.mark.parametrize("path", ["train", ""])
def test_ten_thousand_shards_open_in_under_ten_requests(server, path):
    place = Remote(server)
    one = prepare_bytes(iter(["ab", "c"]), place.folder, sharded=True, val=0, test=0)
    train = dataclasses.replace(one.splits["train"], n_documents=20_000, n_tokens=50_000, n_bytes=30_000)
    many = dataclasses.replace(one, splits={"train": train}, shards=one.shards * 10_000)
    (place.folder / "manifest.json").write_text(many.to_json())
    corpus = place.open(path)
    assert (corpus.n_documents, corpus.n_bytes) == (20_000, 30_000) and server.counts()["requests"] < 10
    assert corpus.decode(corpus.document(19_999)) == "c<|endoftext|>"


def test_a_shard_that_differs_from_the_manifest_or_is_replaced_is_refused(server):
    place = Remote(server)
    prepare_bytes(TEXTS, place.folder, sharded=True, val=0, test=0)
    corpus, paths = place.open(), [place.folder / s.file_name(".tokens") for s in read_manifest(place.folder).shards]
    corpus.document(0)
    paths[0].write_bytes(paths[0].read_bytes()[::-1])
    with refuses(OSError, paths[0].name, "replaced"):
        corpus.document(0)
    paths[-1].write_bytes(paths[-1].read_bytes() + b"ab")
    with refuses(OSError, paths[-1].name, "manifest"):
        corpus.document(-1)


CLUSTER = """
    import json, os, shutil, subprocess, sys
    from distributed import LocalCluster
    if __name__ == "__main__":
        url, options, private = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
        addresses = dict(host="127.0.0.1", dashboard_address=None, worker_dashboard_address="127.0.0.1:0")
        addresses["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster, cluster.get_client() as client:
            def hide_the_callers_files():
                def refuse(event, args):
                    if event == "open" and str(args[0]).startswith(private):
                        raise PermissionError(args[0])
                sys.addaudithook(refuse)
            client.run(hide_the_callers_files)
            flags = [f"--storage-option={name}={value}" for name, value in options.items()]
            flags += ["--dask", cluster.scheduler_address, "--tokenizer", private, "--chat", "--out", f"{url}/out"]
            subprocess.run([sys.executable, "-m", "fastloader", "prepare", f"{url}/chats", *flags], check=True)
            print(cluster.scheduler.n_tasks)
"""


@pytest.mark.slow
def test_dask_workers_need_no_shared_disk(remote, tmp_path):
    pytest.importorskip("distributed")
    for folder in (tokenizer := tmp_path / "tokenizer"), (chats := remote.folder / "chats"):
        folder.mkdir()
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hub.fetch(CHAT_MODEL, name), tokenizer / name)
    turns = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in TEXTS]
    write_jsonl(chats / "a.jsonl", [{"messages": messages, "padding": " " * 40_000} for messages in turns])
    remote.upload()
    assert int(finish(start_python(CLUSTER, remote.url, json.dumps(remote.options), tokenizer)).split()[-1]) >= 4
    fl.prepare([{"messages": messages} for messages in turns], tmp_path / "local", tokenizer=tokenizer, chat=True)
    theirs, ours = remote.open("out/train"), fl.open_corpus(tmp_path / "local" / "train")
    for read in fl.Corpus.tokens, fl.Corpus.loss_mask:
        assert_same(read(theirs, 0, theirs.n_tokens), read(ours, 0, ours.n_tokens))
    assert theirs.origin(-1).line == 148
