"""Other loaders' containers, from their own writers. `tests/data/containers/write.py` wrote the stored ones."""

import pickle
import runpy
import shutil
import struct
from unittest import mock

import numpy as np
import pytest
import zstandard
from array_record.python.array_record_module import ArrayRecordWriter

import fastloader as fl
from fastloader.corpus import contents_of
from fastloader.corpus.formats import samples
from fastloader.io.remote.objects import RemoteFile
from helpers import DATA, assert_same, epoch, refuses
from token_files import BLOCKS, assert_same_run, documents, modes

SAMPLES = DATA / "containers"
DOCUMENTS, MANY_AND_LONG = map(runpy.run_path(str(SAMPLES / "write.py")).get, ["DOCUMENTS", "MANY_AND_LONG"])
PLAIN = fl.Corpus.from_arrays(np.concatenate(DOCUMENTS), np.cumsum([0, *map(len, DOCUMENTS)]))
DTYPES = {"mds-int32": "int32", "mds-merged": "uint16", "mds-columns": "uint16", "litdata-int64": "int64"}
DTYPES |= dict.fromkeys(["litdata-uint16", "litdata-arrays", "litdata-columns"], "uint16")


def copy(name, folder):
    return shutil.copytree(SAMPLES / name, folder / name)


@modes
@pytest.mark.parametrize("name", DTYPES)
def test_each_sample_is_a_document(name, read, caplog):
    corpus = fl.open_corpus(SAMPLES / name, read=read)
    assert (documents(corpus), corpus.dtype, corpus.has_loss_mask) == (DOCUMENTS, DTYPES[name], False)
    assert documents(pickle.loads(pickle.dumps(corpus))) == DOCUMENTS and not caplog.text
    for make in fl.Packed, fl.Windows:
        assert_same(epoch(make(corpus, 16)), epoch(make(PLAIN, 16)))
    assert documents(corpus.select([5, 1])) == [DOCUMENTS[5], DOCUMENTS[1]]


@pytest.mark.parametrize("name", ["mds-int32", "mds-columns", "litdata-int64"])
def test_misaligned_tokens_are_read_in_place(name):
    corpus = fl.open_corpus(SAMPLES / name)
    assert (contents_of(corpus).extents.addresses["tokens"] % corpus.dtype.itemsize).any()
    assert_same(epoch(fl.Windows(corpus, 256)), epoch(fl.Windows(PLAIN, 256)))  # long enough for vector loads


@pytest.mark.parametrize("name", ["mds-merged", "mds-columns", "litdata-int64"])
def test_a_bucket_gives_what_a_disk_gives(remote, name):
    copy(name, remote.folder)
    corpora = remote.both(name)
    assert documents(corpora[0]) == DOCUMENTS
    assert_same_run(lambda corpus: fl.Packed(corpus, 16, shuffle=BLOCKS), corpora)


def test_shards_open_by_glob_and_mds_under_any_name(tmp_path):
    for pattern in "litdata-int64/*.bin", "litdata-columns/*", "mds-int32/*", "mds-merged/*/index.json":
        assert documents(fl.open_corpus(SAMPLES / pattern)) == DOCUMENTS
    assert documents(fl.open_corpus(SAMPLES / "litdata-int64/chunk-0-1.bin")) == DOCUMENTS[4:5]
    for name in "a.bin", "b.npy", "c.ds":
        assert (
            documents(fl.open_corpus(shutil.copy(SAMPLES / "mds-columns/shard.00000.mds", tmp_path / name)))
            == DOCUMENTS
        )
    with refuses(ValueError, "stored as uint16", "Leave dtype out"):
        fl.open_corpus(tmp_path / "a.bin", dtype="uint32")


def test_a_separator_or_a_length_replaces_the_samples():
    assert documents(fl.open_corpus(SAMPLES / "mds-fixed")) == np.arange(1000, 1012).reshape(3, 4).tolist()
    assert fl.open_corpus(SAMPLES / "mds-fixed", eos_id=1005).document_lengths.tolist() == [6, 6]
    assert fl.open_corpus(SAMPLES / "litdata-int64", doc_len=276).n_documents == 2


def test_bytes_need_their_width():
    with refuses(ValueError, "Mosaic MDS", "dtype=", "int64"):
        fl.open_corpus(SAMPLES / "mds-bytes")
    with refuses(ValueError, "looks like int64"):
        fl.open_corpus(SAMPLES / "mds-bytes", dtype="uint16")
    assert documents(fl.open_corpus(SAMPLES / "mds-bytes", dtype="int64")) == DOCUMENTS


@pytest.mark.parametrize("name", ["mds-labels", "litdata-labels"])
def test_labels_and_padding_are_honoured_also_from_the_cache(remote, name, monkeypatch, cache_dir):
    monkeypatch.setattr(samples, "_CACHE_BYTES", 0)
    copy(name, remote.folder)
    for corpus in *remote.both(name), *remote.both(name):
        assert documents(corpus) == DOCUMENTS[:3]
        assert corpus.loss_mask(0, corpus.n_tokens).tolist() == [i > 0 for d in DOCUMENTS[:3] for i in range(len(d))]
    assert len(list(cache_dir.glob("samples-*"))) == 2


def test_an_array_that_is_not_read_warns(caplog):
    assert documents(fl.open_corpus(SAMPLES / "mds-weights")) == DOCUMENTS[:3]
    assert "['weights'], which are not read" in caplog.text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mds-codes", ["Mosaic MDS", "not a flat array", "write_corpus"]),
        ("mds-text", ["Mosaic MDS", "{'text': 'str'}", "fl.prepare"]),
        ("mds-zstd", ["Mosaic MDS", "compressed"]),
        ("litdata-zstd", ["LitData", "compression", "write_corpus"]),
        ("litdata-framed", ["LitData", "compression"]),
        ("litdata-lists", ["LitData", "{'input_ids': 'json'}"]),
    ],
)
def test_what_cannot_be_read_in_place_is_refused_by_name(name, words):
    for path in SAMPLES / name, SAMPLES / name / "*":
        for dtype in None, "uint8", "uint16":
            with refuses(ValueError, name, *words):
                fl.open_corpus(path, dtype=dtype)


def test_unpacked_mds_shards_open_without_being_downloaded(remote):
    packed = copy("mds-zstd", remote.folder) / "shard.00000.mds.zstd"
    packed.with_suffix("").write_bytes(zstandard.decompress(packed.read_bytes()))
    with mock.patch.object(RemoteFile, "map", side_effect=AssertionError):
        corpora = remote.both("mds-zstd")
    for corpus in corpora:
        assert corpus.document_lengths.tolist() == list(map(len, MANY_AND_LONG))
        assert_same(corpus.tokens(0, corpus.n_tokens), np.concatenate(MANY_AND_LONG))


@pytest.mark.parametrize("name", ["mds-int32", "mds-columns", "litdata-int64", "litdata-columns"])
def test_damage_is_refused_or_leaves_the_documents_in_place(tmp_path, name):
    path = min(file for file in copy(name, tmp_path).iterdir() if file.suffix != ".json")
    data, index = path.read_bytes(), path.with_name("index.json")
    start = struct.unpack_from("<I", data, 4)[0]
    for at in [*range(40), *range(40, start, 7), *range(start, start + 20)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        try:
            lengths = fl.open_corpus(path.parent).document_lengths.tolist()
        except fl.FastloaderError as error:
            assert name in str(error)
        else:  # LitData has no second record of where a sample starts
            assert lengths == list(map(len, DOCUMENTS)) or (name == "litdata-int64" and sum(lengths) == PLAIN.n_tokens)
    path.write_bytes(data[:-8])
    with refuses(ValueError, path.name, f"promises {len(data)}"):
        fl.open_corpus(path.parent)
    path.unlink()
    with refuses(FileNotFoundError, path.name, "index.json lists it"):
        fl.open_corpus(path.parent)
    for text in index.read_text()[:-9], index.read_text().replace('name"', '"'):
        index.write_text(text)
        with refuses(ValueError, "index.json is damaged"):
            fl.open_corpus(path.parent)


def test_mds_shards_without_their_index_warn(tmp_path, caplog):
    (copy("mds-int32", tmp_path) / "index.json").unlink()
    assert documents(fl.open_corpus(tmp_path / "mds-int32")) == DOCUMENTS and "shards may be missing" in caplog.text


def write_container(kind, path):
    """lit-gpt's and nanochat's writers are not packaged, so their layouts are written out here."""
    rows = np.arange(1000, 1064, dtype=np.uint16).reshape(4, 16)
    if kind == "ArrayRecord":
        writer = ArrayRecordWriter(str(path), "group_size:1")
        writer.write(rows.tobytes())
        writer.close()
    elif kind == "lit-gpt":
        path.write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, rows.size) + rows.tobytes())
    elif kind == "nanochat":
        path.write_bytes(struct.pack("<6i232x", 20260902, 1, 16, 4, 32768, 7) + rows.tobytes() + (rows + 1).tobytes())
    else:
        shutil.copy(SAMPLES / ("examples.tfrecord" if kind == "TFRecord" else f"{kind.lower()}/chunk-0-0.bin"), path)
    return rows


@pytest.mark.parametrize(
    "kind",
    [
        "ArrayRecord",
        "lit-gpt",
        "nanochat",
        "TFRecord",
        "LitData-int64",
        "LitData-labels",
        "LitData-lists",
        "LitData-framed",
    ],
)
def test_a_container_is_refused_by_name_whatever_it_is_called(tmp_path, kind):
    for name in "train.bin", "a.npy", "a.ds", "a.txt", "a", "chunk-0-0.bin":
        write_container(kind, tmp_path / name)
        for dtype in None, "uint8", "uint16", "int32", "int64":
            with refuses(ValueError, name, "LitData" if "LitData" in kind else kind):
                fl.open_corpus(tmp_path / name, dtype=dtype)
    assert fl.open_corpus(tmp_path / "a", dtype="uint8", check_tokens=False).n_tokens == (tmp_path / "a").stat().st_size


@pytest.mark.parametrize(("kind", "name"), [("ArrayRecord", "a.array_record-0-of-1"), ("TFRecord", "a.tfrecords")])
def test_a_folder_of_records_is_refused_by_name(tmp_path, kind, name):
    write_container(kind, tmp_path / name)
    with refuses(ValueError, kind, "prepare"):
        fl.open_corpus(tmp_path)


def test_the_remedies_for_lit_gpt_and_nanochat_give_their_tokens(tmp_path):
    path, names = tmp_path / "a.bin", {"np": np, "path": tmp_path / "a.bin", "dtype": "uint16", "rows": 4, "length": 16}
    for kind in "lit-gpt", "nanochat":
        rows = write_container(kind, path)
        with pytest.raises(fl.FastloaderError) as caught:
            fl.open_corpus(path)
        tokens = eval(str(caught.value).partition("They are ")[2].partition(", where")[0], names)
        assert fl.write_corpus(tmp_path / kind, np.atleast_2d(tokens)).tokens(0, 64).tolist() == rows.ravel().tolist()


def test_a_small_chunk_that_is_cut_short_is_still_refused(tmp_path):
    (tmp_path / "a.bin").write_bytes((SAMPLES / "litdata-int64/chunk-0-0.bin").read_bytes()[:-8])
    with refuses(ValueError, "LitData"):
        fl.open_corpus(tmp_path / "a.bin", dtype="uint16")


def test_ids_that_start_like_a_chunk_are_still_tokens(tmp_path):
    for ids in [1, 12, 450, 29871], [3, 20, 21, 22, 23, 24], [5, 0, 0, 0], [0, 8, 8, 8]:
        np.array(ids, np.uint32).tofile(tmp_path / "part-0.bin")
        (tmp_path / "index.json").write_text('{"shards": ["part-0.bin"]}')
        assert fl.open_corpus(tmp_path, dtype="uint32").tokens(0, len(ids)).tolist() == ids


@pytest.mark.parametrize("first", [5, 70000])
def test_our_own_files_under_another_name_keep_their_mask_and_documents(remote, tmp_path, first, caplog):
    whole = fl.write_corpus(tmp_path, [([first, 2, 3], [0, 1, 0]), ([4, 5], [1, 0])])
    for suffix in ".bin", ".offsets.npy", ".mask":
        shutil.copy(tmp_path / f"train{suffix}", remote.folder / f"sft{suffix}")
    for corpus in (corpus for name in ("sft.bin", "*") for corpus in remote.both(name)):
        assert_same(epoch(fl.Packed(corpus, 4)), epoch(fl.Packed(whole, 4)))
    assert documents(fl.open_corpus(remote.folder, eos_id=2)) == [[first, 2], [3, 4, 5]] and not caplog.text
    (remote.folder / "sft.mask").write_bytes(b"another tool's")
    assert not fl.open_corpus(remote.folder / "sft.bin", dtype=whole.dtype).has_loss_mask
    assert "read without" in caplog.text and "sft.mask" in caplog.text


def test_a_missing_split_names_those_that_there_are(remote):
    for name, options in ("plain", {}), ("sharded", {"sharded": True}):
        fl.prepare(iter(["some text"] * 9), remote.folder / name, tokenizer="bytes", test=0, **options)
    copy("mds-fixed", remote.folder / "mds").rename(remote.folder / "mds/train")
    remote.upload()
    for open_split in remote.open, lambda name: fl.open_corpus(remote.folder / name):
        for name in "plain/validation", "plain/test.bin", "sharded/test":
            with refuses(FileNotFoundError, name, "['train', 'val']"):
                open_split(name)
        with refuses(FileNotFoundError, "['train']"):
            open_split("mds/val")


def test_codes_and_weights_are_refused_with_advice_that_works():
    with refuses(ValueError, "(5, 8)", "misalign the frames", "corpus.attach"):
        fl.Corpus.from_arrays(np.ones((5, 8), int))
    with refuses(ValueError, "Flatten it"):
        fl.Corpus.from_arrays(np.ones((1, 8), int))
    with refuses(ValueError, "other than 0 and 1", "0.5", "corpus.attach"):
        fl.Corpus.from_arrays([1, 2, 3], None, [1, 0.5, 0])
