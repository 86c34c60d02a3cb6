"""Seeded damage to manifests, headers and indexes. Every outcome is the right data or a `FastloaderError`."""

import gzip
import hashlib
import json
import random
import shutil

import numpy as np
import pytest

import fastloader as fl
from fastloader.corpus import manifest as layout
from helpers import DATA, Remote
from token_files import MANY_DOCUMENTS, write_shard

ROUNDS = 120
VALUES = [None, True, -1, 0, 1, 2, 2**70, 1.5, "", "uint8", "../x", [], [1], {}, {"a": 1}]


def damaged_bytes(data, rng, within=None):
    at, kind = rng.randrange(min(len(data), within or len(data))), rng.randrange(6)
    word = rng.choice([bytes(8), b"\xff" * 8, b"\xff" * 7 + b"\x7f", rng.randbytes(8)])
    return [
        data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
        data[:at] + rng.choice([b"-", b"9", b",", b"'", b"L", b"\\", b"\n"]) + data[at + 1 :],
        (data[:at] + word + data[at + 8 :])[: len(data)],
        data[: rng.randrange(len(data))],
        data[:at] + data[at + rng.choice([1, 8]) :],
        data + word[: rng.choice([1, 2, 8])],
    ][kind]


def damaged_json(data, rng):
    def places(node):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            if isinstance(value, dict | list):
                yield from places(value)

    fields = json.loads(data)
    node, key = rng.choice(list(places(fields)))
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice([*VALUES, *[node[key] + 1] * 5] if type(node[key]) is int else VALUES)
    return json.dumps(fields).encode()


def everything(open_corpus):
    """The tokens, mask and offsets, after asking in each way that reads an index."""
    corpus = open_corpus()
    if n := corpus.n_documents:
        corpus.document(n // 2)
        fl.Windows(corpus, 4, pad=True).spans(0)
        fl.Packed(corpus, 8, overflow="split").rows(range(8))
    whole = 0, corpus.n_tokens
    return corpus.tokens(*whole).tolist(), corpus.loss_mask(*whole).tolist(), n and corpus.document_offsets.tolist()


def fuzz(path, open_corpus, damage, rounds=ROUNDS, allowed=lambda found, expected: False):
    good, expected, rng, refused = path.read_bytes(), everything(open_corpus), random.Random(path.name), 0
    for _ in range(rounds):
        path.unlink()
        path.write_bytes(bad := damage(good, rng))
        try:
            found = everything(open_corpus)
        except fl.FastloaderError:
            refused += 1
        else:
            assert found == expected or allowed(found, expected), bad
    path.write_bytes(good)
    assert refused


def moved_boundaries(found, expected):
    """An index that still rises from 0 to the total is a valid one, and nothing that is read contradicts it."""
    offsets = found[2]
    return found[:2] == expected[:2] and offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, len(found[0]))


def write_sharded(folder, n_shards, write_files=True):
    (folder / layout.SHARDS).mkdir(parents=True)
    files = {
        ".tokens": np.arange(5, dtype="u2").tobytes(),
        ".offsets.npy": (DATA / "v1/masked/train.offsets.npy").read_bytes(),
    }
    sizes, sums = {s: len(d) for s, d in files.items()}, {s: hashlib.sha256(d).hexdigest() for s, d in files.items()}
    shards = [layout.ShardEntry(f"{i:05}", 2, 5, 0, sizes, sums) for i in range(n_shards)]
    for shard in shards if write_files else ():
        for suffix, data in files.items():
            (folder / shard.file_name(suffix)).write_bytes(data)
    splits = {"train": layout.Split(2 * n_shards, 5 * n_shards, 0, {})}
    manifest = layout.Manifest("uint16", None, None, None, None, False, "order", splits, {}, shards=shards)
    (folder / layout.MANIFEST).write_text(manifest.to_json())


@pytest.mark.parametrize("damage", [damaged_bytes, damaged_json])
@pytest.mark.parametrize("kind", ["v1/prepared", "v1/masked", "whole", "sharded"])
def test_manifests(tmp_path, kind, damage):
    if kind == "whole":
        fl.write_corpus(tmp_path, [(document, document % 2) for document in MANY_DOCUMENTS[:5]])
    elif kind == "sharded":
        write_sharded(tmp_path, 2)
    else:
        shutil.copytree(DATA / kind, tmp_path, dirs_exist_ok=True)
    fuzz(tmp_path / "manifest.json", lambda: fl.open_corpus(tmp_path / "train"), damage)


def test_a_manifest_is_trusted_so_that_many_shards_open_in_a_few_requests(server):
    remote = Remote(server)
    write_sharded(remote.folder, 10_000, write_files=False)
    server.clear()
    assert remote.open("train").n_tokens == 50_000 and server.counts()["requests"] < 10


@pytest.mark.parametrize("kind, name, header", [("llm.c", "s1.bin", 12), ("npy", "s1.npy", 80)])
@pytest.mark.parametrize("alone", [False, True])
def test_headers(tmp_path, kind, name, header, alone):
    for i in range(2):
        write_shard(kind, tmp_path / f"s{i}", MANY_DOCUMENTS[:9])

    def nothing_vouches(found, expected):
        """With both its magic number and its layout gone, a lone file is as good as any bare one."""
        return alone and found[0] == np.fromfile(tmp_path / name, "u2").tolist()

    path = tmp_path / name if alone else tmp_path
    fuzz(
        tmp_path / name,
        lambda: fl.open_corpus(path),
        lambda *given: damaged_bytes(*given, header),
        allowed=nothing_vouches,
    )


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(
    "kind, name",
    [("megatron", "s1.idx"), ("datatrove", "s1.ds.index"), ("olmo", "s1.csv.gz"), ("own", "train.offsets.npy")],
)
def test_indexes(tmp_path, monkeypatch, kind, name, eager):
    if not eager:
        monkeypatch.setattr("fastloader.corpus.open.files._EAGER_INDEX_BYTES", 0)
    if kind == "own":
        fl.write_corpus(tmp_path, MANY_DOCUMENTS[:5])
    for i in range(2 * (kind != "own")):
        write_shard(kind, tmp_path / f"s{i}", MANY_DOCUMENTS[:5])
    allowed = moved_boundaries if kind != "olmo" else lambda *_: False  # gzip has a checksum
    fuzz(tmp_path / name, lambda: fl.open_corpus(tmp_path), damaged_bytes, allowed=allowed)


def test_text_sidecars(tmp_path):
    write_shard("olmo", tmp_path / "a", MANY_DOCUMENTS[:5])
    write_shard("datatrove", tmp_path / "b", MANY_DOCUMENTS[:5])
    (tmp_path / "b.ds.metadata").write_text("gpt2|2\n100\n100 T")

    def damaged_text(data, rng):
        return gzip.compress(damaged_bytes(gzip.decompress(data), rng))

    fuzz(tmp_path / "a.csv.gz", lambda: fl.open_corpus(tmp_path / "a.npy"), damaged_text, allowed=moved_boundaries)
    fuzz(tmp_path / "b.ds.metadata", lambda: fl.open_corpus(tmp_path / "b.ds"), damaged_bytes)


@pytest.mark.parametrize("kind, name", [("megatron", "a.idx"), ("datatrove", "a.ds.index")])
def test_indexes_in_a_bucket(server, monkeypatch, kind, name):
    monkeypatch.setattr("fastloader.corpus.open.files._EAGER_INDEX_BYTES", 0)
    remote = Remote(server)
    write_shard(kind, remote.folder / "a", MANY_DOCUMENTS[:5])
    fuzz(remote.folder / name, remote.open, damaged_bytes, 20, moved_boundaries)
