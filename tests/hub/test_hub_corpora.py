"""Token files that `open_corpus` downloads from a loopback Hub."""

import pickle
import shutil
from unittest import mock

import pytest

import fastloader as fl
from helpers import DATA, refuses
from hub_client import LOG_IN
from hub_server import TOKEN
from token_files import DOCUMENTS, documents, write_shard

pytestmark = pytest.mark.slow


def described(corpus):
    return documents(corpus), corpus.loss_mask(0, corpus.n_tokens).tolist()


def opened(address, offline=False):
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", offline):
        return described(pickle.loads(pickle.dumps(fl.open_corpus(address))))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def downloads(hub):
    return {r.path.split("/", 6)[-1] for r in hub.requests if r.method == "GET" and "/resolve/" in r.path}


def test_each_format_opens_with_its_sidecars_and_nothing_else_is_downloaded(hub, client, name, tmp_path):
    for kind in "megatron", "datatrove", "olmo":
        (tmp_path / kind).mkdir()
        for stem in "train_2", "train_10", "val_1":
            write_shard(kind, tmp_path / kind / stem, DOCUMENTS[: len(stem) - 5] or DOCUMENTS)
    for folder in "containers/mds-merged", "containers/litdata-labels", "v2/plain", "v2/sharded":
        shutil.copytree(DATA / folder, tmp_path / folder.partition("/")[2])
    hub.commit(f"datasets/{name}", files_in(tmp_path) | {"README.md": "About"})
    paths = ["megatron/train", "datatrove/train*.ds", "olmo/train_*", "litdata-labels/*.bin", "mds-merged"]
    for path in *paths, "plain/train", "sharded/train", "mds-merged/*/":
        assert client(opened, f"hf://datasets/{name}/{path}") == described(fl.open_corpus(f"{tmp_path}/{path}"))
    assert "megatron/train_10.idx" in downloads(hub)
    assert not [path for path in downloads(hub) if "val" in path or "README" in path]


def test_revisions_and_the_cache(hub, client, name, tmp_path):
    commits = {}
    for ref, document in ("v1", [1, 2]), ("refs/pr/1", [3, 4]), ("a/b", [5, 6]), ("main", [7, 8]):
        fl.write_corpus(tmp_path, [document], overwrite=True)
        commits[ref] = hub.commit(f"datasets/{name}", files_in(tmp_path), ref=ref)
    expected = {"@v1": 1, f"@{commits['v1']}": 1, "@refs/pr/1": 3, "@a%2Fb": 5, "": 7}
    for offline in False, True:
        hub.reset()
        found = {at: client(opened, f"hf://datasets/{name}{at}/train", offline)[0][0][0] for at in expected}
        assert found == expected
    assert client(opened, f"hf://datasets/{name}@{commits['main']}")[0] == [[7, 8]] and hub.requests == []
    fl.write_corpus(tmp_path, [[9, 9]], overwrite=True)
    hub.commit(f"datasets/{name}", files_in(tmp_path))
    hub.fail(503, path="/tree/")
    hub.fail("drop", method="GET", path="train.bin")
    assert client(opened, f"hf://datasets/{name}")[0] == [[9, 9]]


def test_what_cannot_be_opened_is_refused_before_it_is_downloaded(hub, client, name, tmp_path):
    shutil.copytree(DATA / "containers/mds-zstd", tmp_path / "mds")
    fl.write_corpus(tmp_path / "own", [[1, 2]])
    hub.commit(f"datasets/{name}", files_in(tmp_path) | {"a.parquet": "x", "train.bin": "x", "val.bin": "x"})
    for path, words in {
        "/*.parquet": ["a.parquet", "fastloader prepare"],
        "/mds": ["compressed"],
        "": ["both train and val"],
        "/*.npy": [f"hf://datasets/{name}/*.npy matches no file"],
        "/nowhere/train": ["no token file"],
        "@v2/own": ["revision 'v2' does not exist"],
        "x/own": ["does not exist, or is private"],
        "/../own": ["OWNER/NAME@revision/GLOB"],
    }.items():
        with refuses(fl.FastloaderError, *words):
            client(opened, f"hf://datasets/{name}{path}")
    assert downloads(hub) == {"mds/index.json"}
    hub.commit(f"datasets/{name}", files_in(tmp_path), gated=True)
    with refuses(PermissionError, "gated", *LOG_IN):
        client(opened, f"hf://datasets/{name}/own")
    assert client(opened, f"hf://datasets/{name}/own", HF_TOKEN=TOKEN)[0] == [[1, 2]]
