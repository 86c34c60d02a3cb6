"""Datasets from a loopback Hub: streamed, or listed as files for workers to read."""

import bz2
import gzip
import importlib.util
import io
import json
import lzma
import pickle
import zipfile
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

import fastloader as fl
from fastloader.io.hub.files import PREFIX, HubFile
from fastloader.io.local import LocalFile
from fastloader.prepare import tasks
from fastloader.text.hub_datasets import open_dataset
from fastloader.text.readers import read_records
from fastloader.text.readers.base import Wanted, open_input
from helpers import prepare_bytes, refuses, texts_in
from hub_client import LOG_IN
from hub_server import TOKEN

needs_datasets = pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")


def rows(*texts):
    return [{"text": text} for text in texts]


def jsonl(*texts):
    return "".join(json.dumps(row) + "\n" for row in rows(*texts)).encode()


def table(*texts, parquet=True):
    data, sink = pyarrow.Table.from_pylist(rows(*texts)), io.BytesIO()
    if parquet:
        pyarrow.parquet.write_table(data, sink, row_group_size=1)
    else:
        with pyarrow.ipc.new_stream(sink, data.schema) as writer:
            writer.write(data)
    return sink.getvalue()


def zipped(filename, data):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr(filename, data)
    return sink.getvalue()


def card(*configs, **metadata):
    metadata |= {"configs": list(configs)} if configs else {}
    return {"README.md": f"---\n{json.dumps(metadata)}\n---\n"}  # JSON is YAML


def config(data_files, name="default", **options):
    return {"config_name": name, "data_files": data_files, **options}


def declared(dtype):
    return card(dataset_info={"features": [{"name": "text", "dtype": dtype}]})


def records_of(file):
    with open_input(file, None, None) as source:
        return [record for _, record in read_records(source, None, Wanted(("text",), (), False))]


def both_ways(address, config=None, split=None):
    """Returns the streamed rows, and the rows of the data files or None."""
    dataset = open_dataset(address, config, split)
    files, streamed = dataset.data_files(), list(dataset)
    assert dataset.address == address and list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == streamed
    return streamed, files and [record for file in files for record in records_of(file)]


def identity(address, config=None, split=None):
    return json.loads(json.dumps(open_dataset(address, config, split).identity))


def listed(address):
    return open_dataset(address, None, None).data_files()


READABLE = {
    "parquet": {"data/train-10.parquet": table("a", "b"), "data/train-2.parquet": table("c"), "data/test.parquet": b""},
    "arrow": {"a.arrow": table("a", "b", parquet=False), "b.arrow": table("c", parquet=False)},
    "compressed": {
        "a.jsonl.gz": gzip.compress(jsonl("a")),
        "b.json.bz2": bz2.compress(jsonl("b")),
        "c.jsonl.xz": lzma.compress(jsonl("c")),
    },
    "array": {"a.json": json.dumps(rows("a", "b", "c"), indent=1)},
    "order of the card": {"z.jsonl": jsonl("a", "b"), "a.jsonl": jsonl("c"), **card(config(["z.jsonl", "a.jsonl"]))},
    "declared features": {"a.parquet": table("a", "b", "c"), **declared("large_string")},
}
ONLY_STREAMED = {
    "csv": {"a.csv": "text\n1a\n"},
    "text": {"a.txt": "1a\n"},
    "zip": {"a.zip": zipped("a.jsonl", jsonl("1a"))},
    "extension": {"a.gpq": table("1a")},
    "field": {"a.json": json.dumps({"data": rows("1a")}), **card(config("a.json", field="data"))},
    "columns": {"a.parquet": table("1a"), **card(config("a.parquet", columns=["text"]))},
    "filters": {"a.parquet": table("1a", "b"), **card(config("a.parquet", filters=[["text", "==", "1a"]]))},
    "array named jsonl": {"a.jsonl": json.dumps(rows("1a"))},
}


@needs_datasets
@pytest.mark.parametrize("case", READABLE)
def test_data_files_give_the_streamed_rows(hub, client, name, case):
    hub.commit(f"datasets/{name}", READABLE[case])
    assert client(both_ways, PREFIX + name) == (rows("a", "b", "c"),) * 2


@needs_datasets
@pytest.mark.parametrize("case", ONLY_STREAMED)
def test_files_that_we_would_read_differently_are_not_listed(hub, client, name, case):
    hub.commit(f"datasets/{name}", ONLY_STREAMED[case])
    assert client(both_ways, PREFIX + name) == (rows("1a"), None)


@needs_datasets
def test_files_whose_values_streaming_converts_are_not_listed(hub, client, name):
    hub.commit(f"datasets/{name}", {"a.jsonl": jsonl(1), **declared("string")})
    assert client(both_ways, PREFIX + name) == (rows("1"), None)
    hub.commit(f"datasets/{name}", {"a.parquet": table('{"a": 1}'), **declared("json")})
    assert client(both_ways, PREFIX + name) == (rows({"a": 1}), None)
    trace = {"type": "session_start", "id": "1", "version": 2, "cwd": "/"}
    hub.commit(f"datasets/{name}", {"a.jsonl": json.dumps(trace)})
    assert client(listed, PREFIX + name) is None


@needs_datasets
def test_many_files_take_few_requests(hub, client, name):
    files = {f"data/{i:04}.ndjson": jsonl("a" * (i % 7)) for i in range(1100)}
    sha = hub.commit(f"datasets/{name}", files | card(config("data/*")))
    expected = [HubFile(f"{PREFIX}{name}@{sha}/{path}", len(data)) for path, data in files.items()]
    assert client(listed, PREFIX + name) == expected and len(hub.requests) < 30


@needs_datasets
def test_a_dataset_is_pinned_and_identified_by_its_commit(hub, client, name):
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    files = {"test.jsonl": jsonl("test"), **card(config(splits), config("test.jsonl", "other"))}
    address, old = PREFIX + name, hub.commit(f"datasets/{name}", files | {"train.jsonl": jsonl("old")})
    opened, first = client(opened_as_bytes, address), client(identity, address)
    hub.commit(f"datasets/{name}", files | {"train.jsonl": jsonl("new")})
    hub.commit(f"datasets/{name}", files | {"train.jsonl": jsonl("pr")}, ref="refs/pr/1")
    assert client(streamed_from_bytes, opened) == rows("old")
    for revision, text in (old, "old"), ("refs/pr/1", "pr"), ("refs%2Fpr%2F1", "pr"):
        assert client(both_ways, f"{address}@{revision}") == (rows(text),) * 2
    assert client(both_ways, address, None, "test+train") == (rows("test", "new"),) * 2
    assert client(identity, f"{address}@{old}", "default", "train") == first
    others = (address,), (f"{address}@{old}", "other"), (f"{address}@{old}", None, "test")
    assert first not in [client(identity, *arguments) for arguments in others]


def opened_as_bytes(address):
    """Unpickling in the tests' own process would import `datasets` with the real endpoint."""
    return pickle.dumps(open_dataset(address, None, None))


def streamed_from_bytes(data):
    return list(pickle.loads(data))


@needs_datasets
def test_dataset_errors_name_the_cause_and_a_remedy(hub, client, name):
    address, files = PREFIX + name, {"a.jsonl": jsonl("a"), **card(config("a.jsonl", "en"), config("a.jsonl", "fr"))}
    hub.commit(f"datasets/{name}", files, gated=True)
    with refuses(PermissionError, "gated", f"{hub.endpoint}/datasets/{name}", *LOG_IN):
        client(identity, address, "en")
    for arguments, kind, words in [
        ((f"{address}@v9",), FileNotFoundError, ["revision 'v9' does not exist"]),
        ((f"{address}x",), FileNotFoundError, ["does not exist", *LOG_IN]),
        ((f"{address}/a.jsonl",), FileNotFoundError, ["owner/name"]),
        ((address,), ValueError, ["several configs", "['en', 'fr']", "--config"]),
        ((address, "de"), ValueError, ["no config 'de'", "['en', 'fr']"]),
        ((address, "en", "dev"), ValueError, ["no split 'dev'", "['train']", "--split"]),
    ]:
        with refuses(kind, arguments[0], *words):
            client(identity, *arguments, HF_TOKEN=TOKEN)
    assert client(both_ways, address, "en", HF_TOKEN=TOKEN) == (rows("a"),) * 2
    hub.commit(f"datasets/{name}", {"notes.unknown": "a"})
    with refuses(OSError, address, "data files"):
        client(identity, address)


@needs_datasets
def test_opening_and_listing_are_retried(hub, client, name):
    hub.commit(f"datasets/{name}", {"a.jsonl": jsonl("a"), **card(config("*.jsonl"))})
    paths = "/api/", "README.md", "/tree/", "a.jsonl", "/paths-info/"
    for path in paths:
        hub.fail(503, path=path)
    assert len(client(listed, PREFIX + name)) == 1 and len(client.waits) == len(paths)


def download(name, commit):
    import datasets

    datasets.load_dataset(name, revision=commit)


def offline(function, *arguments):
    with mock.patch("datasets.config.HF_HUB_OFFLINE", True):
        return function(*arguments)


@needs_datasets
def test_a_downloaded_copy_is_used_offline_but_never_for_another_commit(hub, client, name):
    address, old = PREFIX + name, hub.commit(f"datasets/{name}", {"a.jsonl": jsonl("old")})
    client(download, name, old)
    assert client(offline, both_ways, address) == (rows("old"), None)
    assert client(offline, identity, address) == client(identity, address)
    new = hub.commit(f"datasets/{name}", {"a.jsonl": jsonl("new")})
    with refuses(OSError, old, new):
        client(offline, identity, f"{address}@{new}")
    hub.fail(503, path="README.md")
    assert client(both_ways, address) == (rows("new"),) * 2


@needs_datasets
def test_a_local_folder_may_move(hub, client, tmp_path):
    (folder := tmp_path / "stories@v1").mkdir()
    (folder / "a.jsonl").write_bytes(jsonl("a", "b"))
    assert client(listed, f"{PREFIX}{folder}") == [LocalFile.at(folder / "a.jsonl")]
    assert client(both_ways, f"{PREFIX}{folder}") == (rows("a", "b"),) * 2
    before, folder = client(identity, f"{PREFIX}{folder}"), folder.rename(tmp_path / "moved")
    assert client(identity, f"{PREFIX}{folder}") == before
    (folder / "a.jsonl").write_bytes(jsonl("a"))
    assert client(identity, f"{PREFIX}{folder}") != before
    with refuses(ValueError, "local folder"):
        client(identity, f"{PREFIX}{folder}@main")
    (folder / "state.json").write_text("{}")
    with refuses(ValueError, "save_to_disk", "*.arrow"):
        client(identity, f"{PREFIX}{folder}")
    assert hub.requests == []


def prepared(address, out):
    with mock.patch.multiple(tasks, MIN_TASK_BYTES=500, MAX_TASK_BYTES=500):
        n_shards = len(prepare_bytes(address, out, sharded=True).shards)
    return n_shards, texts_in(out), fl.open_corpus(out / "test").origin(-1)


def resumed(saved, current):
    before, after = (
        iter(fl.TokenizedDocuments(address, tokenizer="bytes", split=s)) for address, s in (saved, current)
    )
    next(before)
    after.set_state(before.get_state())
    return bytes(next(after)[:-1].tolist())


@needs_datasets
def test_workers_read_a_datasets_files_and_a_stream_knows_its_dataset(hub, client, name, tmp_path):
    texts, address = [f"text {i}" for i in range(100)], PREFIX + name
    sha = hub.commit(f"datasets/{name}", {"train.jsonl": jsonl(*texts), "test.jsonl": jsonl("a", "b")})
    n_shards, found, origin = client(prepared, f"{address}@main", tmp_path)
    assert n_shards > 2 and found == texts and origin == (f"{address}@{sha}/train.jsonl", 100)
    assert client(resumed, (address, None), (f"{address}@{sha}", "train")) == b"text 1"
    with refuses(ValueError, "another dataset, split"):
        client(resumed, (address, "train"), (address, "test"))
