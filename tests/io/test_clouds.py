"""What real clouds and web servers do, imitated by the loopback server."""

import gzip
import json
import pickle
import resource
import sys
from datetime import timedelta

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import fastloader as fl
from fastloader.cli import main
from fastloader.io.paths import file_at, parse_path
from fastloader.io.remote.failures import explain
from file_contract import CONTENT, check_file
from helpers import Remote, files_in, free_port, prepare_bytes, refuses, run_python, texts_in, write_jsonl

TEXTS = [f"text {i}" for i in range(20)]


@pytest.fixture
def place(server):
    """A folder with `a.jsonl` and `t/a.bin`. `web` is its address on a web server."""
    place = Remote(server)
    place.web = f"{server.endpoint}/{place.url[5:]}"
    write_jsonl(place.folder / "a.jsonl", TEXTS)
    (place.folder / "t").mkdir()
    np.arange(100, dtype=np.uint16).tofile(place.folder / "t/a.bin")
    return place


def key_of(place, name):
    return f"{place.folder.name}/{name}"


def streamed(paths, options=None, **keywords):
    documents = fl.TokenizedDocuments(paths, tokenizer="bytes", storage_options=options, **keywords)
    return [bytes(ids[:-1].tolist()).decode() for ids in documents]


@pytest.mark.parametrize("slash", ["", "/"])
def test_an_empty_object_that_marks_a_folder_is_no_file(server, place, tmp_path, slash):
    (place.folder / "in/sub").mkdir(parents=True)
    write_jsonl(place.folder / "in/a.jsonl", ["a"])
    write_jsonl(place.folder / "in/sub/b.jsonl", ["b"])
    server.configure(extra_keys=[key_of(place, name + slash) for name in ("in", "in/sub", "t")])
    assert prepare_bytes(f"{place.url}/in", tmp_path, storage_options=place.options, val=0, test=0).skipped == {}
    assert texts_in(tmp_path) == streamed(f"{place.url}/in/**", place.options, format="jsonl") == ["a", "b"]
    assert streamed(f"{place.url}/in/sub", place.options) == ["b"] and place.open("t").n_tokens == 100


def test_keys_with_an_empty_name_in_their_path(server, place, caplog):
    (server.root / "odd/t").mkdir(parents=True)
    (server.root / "odd/t/a.bin").write_bytes(bytes(8))
    server.configure(extra_keys=["/log.txt"])
    assert fl.open_corpus("s3://odd/**/*.bin", storage_options=place.options).n_tokens == 4
    assert "start with '/'" in caplog.text
    for name, shown in ("t//log.txt", "t//log.txt"), ("t/../log.txt", "t/../"):
        server.configure(extra_keys=[key_of(place, name)])
        with refuses(OSError, key_of(place, shown), "name each file"):
            place.open("t")
    assert place.open("t/a.bin").n_tokens == 100


def test_a_folder_with_brackets_is_itself(place):
    for folder, n_bytes in ("run[1]/t", 6), ("run1/t", 8):
        (place.folder / folder).mkdir(parents=True)
        (place.folder / folder / "a.bin").write_bytes(bytes(n_bytes))
    assert [corpus.n_tokens for corpus in place.both("run[1]/t/*.bin")] == [3, 3]


def test_nothing_lasts_of_a_file_with_no_version(server, place, cache_dir):
    server.configure(etags=False, times=False)
    versions = set()
    for tokens, lengths in ([1, 0, 1, 1, 1, 0], [2, 4]), ([1, 1, 1, 0, 1, 0], [4, 2]):
        np.array(tokens, np.uint16).tofile(place.folder / "t/a.bin")
        corpus = pickle.loads(pickle.dumps(fl.open_corpus(f"{place.web}/t/a.bin", eos_id=0)))
        assert corpus.document_lengths.tolist() == lengths
        versions.add(repr(file_at(parse_path(f"{place.web}/t/a.bin", "path", {})).version))  # the key of a task
    assert len(versions) == 2 and not list(cache_dir.iterdir())


@pytest.mark.parametrize("name", ["endpoint", "aws_endpoint_url", "config"])
def test_an_argument_wins_over_a_variable(server, place, monkeypatch, name):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
    endpoint = place.options.pop("endpoint")
    place.options |= {name: {"endpoint": endpoint} if name == "config" else endpoint}
    assert place.open("t").n_tokens == 100


def test_given_keys_do_not_take_the_token_of_the_environments_keys(place, monkeypatch):
    import obstore

    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN":
        monkeypatch.setenv(f"AWS_{name}", "other")
    store, _ = parse_path(place.url, "path", place.options).bucket.client.locate("")
    assert "other" not in obstore.sign(store, "GET", "a", timedelta(minutes=1)) and place.open("t").n_tokens == 100


@pytest.mark.parametrize(
    ("status", "code", "kind", "word"),
    [
        (400, "ExpiredToken", PermissionError, "expired"),
        (400, "InvalidToken", PermissionError, "does not accept"),
        (403, "SignatureDoesNotMatch", PermissionError, "does not accept"),
        (403, "RequestTimeTooSkewed", PermissionError, "clock"),
        (400, "KMS.DisabledException", PermissionError, "encryption key"),
        (400, "UserProjectMissing", OSError, "bills"),
    ],
)
def test_the_error_code_decides_before_the_status(server, place, status, code, kind, word):
    corpus = place.open("t/a.bin")
    server.configure(error=(status, code))
    for action in (
        lambda: place.open("t/a.bin"),  # the reply to HEAD has no code
        lambda: place.open("t/*.bin"),
        lambda: corpus.tokens(0, 9),
        lambda: prepare_bytes(TEXTS, f"{place.url}/out", storage_options=place.options),
    ):
        with refuses(kind, place.url, code, word):
            action()


def test_an_archived_object_is_no_matter_of_credentials(server, place):
    corpus = place.open("t/a.bin")
    server.configure(error=(403, "InvalidObjectState"))
    with refuses(OSError, "a.bin is archived"):
        corpus.tokens(0, 9)


def test_errors_that_only_a_cloud_can_cause():
    """obstore has no setting for Google's token address, so these are the texts that its source would make."""
    token = "Error performing token request: Error performing POST https://tokens.invalid/token in 1ms - Server "
    refused = "returned non-2xx status code: 400 Bad Request: "
    for text, word in [
        (token + refused + '{\n  "error": "invalid_grant",\n  "error_description": "hunter2"}', "gcloud auth"),
        (token + "returned non-2xx status code: 404 Not Found: hunter2", "no role"),
        (refused + "<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region>hunter2", "region=eu-west-3"),
        ("Error performing GET https://x.invalid/certificate.bin?hunter2 in 1s - connection refused", "network"),
    ]:
        message = str(explain("gs://b/a", Exception(text), False, None))
        assert word in message and "hunter2" not in message


def test_a_machine_with_no_role(server, place):
    options = {"endpoint": server.endpoint, "metadata_endpoint": server.endpoint}
    for path in "t/a.bin", "t/*.bin":
        with refuses(PermissionError, "no role", "profile=", "skip_signature"):
            fl.open_corpus(f"{place.url}/{path}", storage_options=options)
    assert fl.open_corpus(f"{place.url}/t", storage_options={**options, "skip_signature": True}).n_tokens == 100


def test_a_profile_without_boto3(server, place, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    options = {"endpoint": server.endpoint, "metadata_endpoint": server.endpoint}
    with refuses(ImportError, "'work'", "pip install boto3"):
        fl.open_corpus(place.url, storage_options={**options, "profile": "work"})
    with refuses(ValueError, "'work'", "Remove one"):
        fl.open_corpus(place.url, storage_options={**place.options, "profile": "work"})
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert place.open("t").n_tokens == 100 and not caplog.text  # keys come first
    with refuses(PermissionError, "no role"):  # the machine's role is still tried
        fl.open_corpus(place.url, storage_options=options)
    assert "pip install boto3" in caplog.text


def test_a_bucket_in_another_region(server, place):
    server.configure(region="eu-west-3")
    for path in "t/a.bin", "t/*.bin":
        with refuses(OSError, "region=eu-west-3"):
            place.open(path)
    place.options["region"] = "eu-west-3"
    assert place.open("t").n_tokens == 100


@pytest.mark.parametrize("status", [400, 501])
def test_a_store_with_no_bulk_delete(server, place, tmp_path, status, caplog):
    server.configure(no_bulk_delete=status)
    for texts in TEXTS[:3], TEXTS:
        prepare_bytes(texts, f"{place.url}/out", storage_options=place.options, overwrite=True)
    prepare_bytes(TEXTS, tmp_path, sharded=True)
    assert files_in(place.folder / "out") == files_in(tmp_path) and "left" not in caplog.text


def test_a_finished_run_that_may_not_delete_warns(server, place, caplog):
    def texts():
        yield from TEXTS
        server.configure(denied="unused")

    (place.folder / "out/.unfinished").mkdir(parents=True)
    (place.folder / "out/.unfinished/unused").touch()
    prepare_bytes(texts(), f"{place.url}/out", storage_options=place.options)
    assert texts_in(f"{place.url}/out", storage_options=place.options) == TEXTS and "is complete, but" in caplog.text


@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_an_object_stored_with_content_encoding_gzip(server, place, scheme):
    fl.write_corpus(place.folder / "c", [[1, 2, 3]])
    for path in place.folder / "a.jsonl", place.folder / "c/manifest.json":
        path.write_bytes(gzip.compress(path.read_bytes()))
    server.configure(gzipped="json")
    root = place.web if scheme == "http" else scheme + place.url[2:]
    options = server.gcs_options if scheme == "gs" else place.options
    for name in ["a.jsonl"] if scheme == "http" else ["a.jsonl", "*.jsonl"]:
        assert streamed(f"{root}/{name}", options) == TEXTS
    assert fl.open_corpus(f"{root}/c/train", storage_options=options).tokens(0, 3).tolist() == [1, 2, 3]


def test_a_server_with_no_ranges_is_read_in_sequence(server, place, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), place.folder / "b.parquet")
    server.configure(ranges=False)
    prepare_bytes([f"{place.web}/a.jsonl", f"{place.web}/b.parquet"], tmp_path, val=0, test=0)
    assert texts_in(tmp_path) == 2 * TEXTS
    assert streamed(f"{place.web}/a.jsonl") == TEXTS
    with refuses(OSError, "ignores Range", "Download"):
        fl.open_corpus(f"{place.web}/t/a.bin").tokens(0, 9)


def test_the_tasks_of_a_file_with_no_ranges_download_it_once(server, place, tmp_path, tasks_of_3_kb):
    write_jsonl(place.folder / "b.jsonl", 100 * TEXTS)
    server.configure(ranges=False)
    prepare_bytes(f"{place.web}/b.jsonl", tmp_path, val=0, test=0)
    assert texts_in(tmp_path) == 100 * TEXTS and server.counts()["requests"] == 4  # three find that out


def test_a_long_download_starts_again_when_it_is_cut(server, place):
    (place.folder / "long").write_bytes(content := 2000 * CONTENT)
    server.configure(ranges=False)
    file = file_at(parse_path(f"{place.web}/long", "path", {}))
    server.configure(faults={"cut": 1})
    assert file.read(5, 9) == content[5:14]
    server.configure(faults={})
    assert file.read() == content and server.counts()["faults"] == 1


def test_a_redirect_to_a_link_that_refuses_head(server, place):
    root = f"{server.endpoint}/signed/{place.url[5:]}"
    (place.folder / "empty.txt").touch()
    assert streamed([f"{root}/a.jsonl", f"{root}/empty.txt"]) == TEXTS
    assert fl.open_corpus(f"{root}/t/a.bin").n_tokens == 100


def test_an_encoded_slash_is_kept(place):
    for name, path in ("x y/p|q/a b", "x%20y/p%2Fq/a%20b"), ("r|s", "r%2Fs"), ("u%2Fv", "u%252Fv"):
        (place.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (place.folder / name).write_bytes(CONTENT)
        check_file(file_at(parse_path(f"{place.web}/{path}", "path", {})))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_body_with_no_etag_is_retried(server, place, ranges):
    server.configure(etags=False, ranges=ranges, faults={"cut": 0.4})
    for _ in range(3):
        assert streamed(f"{place.web}/a.jsonl") == TEXTS
        assert parse_path(f"{place.web}/t/a.bin", "path", {}).read_bytes() == (place.folder / "t/a.bin").read_bytes()
    assert server.counts()["faults"] >= 2


def test_each_store_gets_its_own_options(server, place):
    prepare_bytes(f"{place.web}/a.jsonl", f"{place.url}/1", storage_options=place.options)
    groups = {"gs": server.gcs_options, "s3": {**place.options, "region": "wrong"}, "s3://bucket": {"region": "right"}}
    flags = [f"--storage-option={name}={json.dumps(options)}" for name, options in groups.items()]
    assert main(["prepare", f"gs{place.url[2:]}/a.jsonl", "--out", f"{place.url}/2", "--tokenizer=bytes", *flags]) == 0
    assert texts_in(place.folder / "1") == texts_in(place.folder / "2") == TEXTS
    server.configure(region="right")
    assert fl.open_corpus(f"{place.url}/t", storage_options=groups).n_tokens == 100
    with refuses(ValueError, "headers", "HTTPStore"):
        streamed(f"{place.web}/a.jsonl", {"headers": {}})
    with refuses(ValueError, "under its scheme"):
        streamed(f"gs{place.url[2:]}/a.jsonl", {**server.gcs_options, **place.options})


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "n_buckets"), [(256, 1), (256, 3), (1024, 4)])
def test_connections_leave_room_for_other_files(server, limit, n_buckets):
    for i in range(n_buckets):
        (folder := server.root / f"limit{limit}-{n_buckets}-{i}").mkdir()
        for shard in range(300 if i == 0 else 1):
            with (folder / f"{shard}.bin").open("wb") as file:
                file.truncate(1 << 28)
    server.configure(delay=0.02)
    code = """
        import json, os, resource, sys
        limit, hard, n = map(int, sys.argv[2:])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        import fastloader as fl

        options = json.loads(sys.argv[1])
        corpora = [fl.open_corpus(f"s3://limit{limit}-{n}-{i}", storage_options=options) for i in range(n)]
        iterators = [iter(fl.Loader(fl.Windows(c, 16), 300, output="numpy", stop_step=3)) for c in corpora]
        most = 0
        for _ in zip(*iterators):
            most = max(most, len(os.listdir("/dev/fd")))
        print(most)
    """
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert int(run_python(code, json.dumps(server.options), str(limit), str(hard), str(n_buckets))) < 0.65 * limit
