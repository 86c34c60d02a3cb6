import gzip
import warnings

import numpy as np
import pytest

import fastloader as fl
from helpers import epoch, refuses
from token_files import DOCUMENTS, documents, llmc, megatron, modes


def peer(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


@modes
@pytest.mark.parametrize("width", [2, 4])
def test_files_written_by_datatrove(tmp_path, read, width):
    module = peer("datatrove.pipeline.tokens.tokenizer")
    file = module.TokenizedFile(
        str(tmp_path), "a.ds", save_loss_metadata=True, token_size=width, save_final_metadata=True
    )
    for document in DOCUMENTS:
        file.write(document, np.array(document) % 2 == 0)
    file.close()
    for gone in None, "a.ds.metadata":
        if gone:
            (tmp_path / gone).unlink()
        corpus = fl.open_corpus(tmp_path, read=read)
        assert documents(corpus) == DOCUMENTS and corpus.dtype.itemsize == width
        rows = epoch(fl.Packed(corpus, 8))
        assert np.array_equal(rows["loss_mask"], (rows["targets"] % 2 == 0) & (rows["segment_ids"] > 0))


@pytest.mark.parametrize("width", [2, 4])
def test_megatron_files_written_by_datatrove(tmp_path, width):
    file = peer("datatrove.pipeline.tokens.megatron_tokenizer").MegatronTokenizedFile(
        str(tmp_path), "a", token_size=width
    )
    for document in DOCUMENTS:
        file.write(document)
    file.close()
    assert documents(fl.open_corpus(tmp_path / "a")) == DOCUMENTS


@modes
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.slow
def test_files_written_by_megatron(tmp_path, read, dtype, multimodal):
    module = peer("megatron.core.datasets.indexed_dataset")
    builder = module.IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype, multimodal)
    builder.add_document(np.array([1, 2, 3, 4, 5]), [2, 3], [0, 0] if multimodal else None)
    builder.add_document(np.array([6, 7]), [2], [0] if multimodal else None)
    builder.finalize(str(tmp_path / "a.idx"))
    for path in "a", "a.bin", "a.idx", "a*":
        corpus = fl.open_corpus(tmp_path / path, read=read)
        assert documents(corpus) == [[1, 2, 3, 4, 5], [6, 7]] and corpus.dtype == dtype
    assert epoch(fl.Windows(corpus, 6))["targets"].tolist() == [[2, 3, 4, 5, 6, 7]]


def test_indexes_of_many_shards_join(tmp_path):
    megatron(tmp_path / "a", DOCUMENTS, [0, 2, 3])
    megatron(tmp_path / "b", DOCUMENTS[:1], [0, 1])
    assert documents(fl.open_corpus(tmp_path)) == [DOCUMENTS[0] + DOCUMENTS[1], DOCUMENTS[2], DOCUMENTS[0]]


@pytest.mark.parametrize(
    "changes, word",
    [
        ({"code": 6}, "float"),
        ({"extra": b"x"}, "bytes"),
        ({"pointers": [8, 0, 12]}, "out of order"),
        ({"edges": [0, 2, 1, 3]}, "out of order"),
        ({"edges": [0, 4]}, "range"),
        ({"edges": [0, 2]}, "11 tokens"),
    ],
)
def test_a_bad_megatron_index_is_named(tmp_path, changes, word):
    with refuses(ValueError, "a.idx", word):
        fl.open_corpus(megatron(tmp_path / "a", DOCUMENTS, **{"edges": [0, 1, 2, 3], **changes}))


@modes
def test_llmc_separators_lead_and_documents_straddle_shards(tmp_path, read):
    llmc(tmp_path / "s1.bin", [50256, 1, 2, 50256, 3])
    llmc(tmp_path / "s2.bin", [4, 50256, 5])
    assert documents(fl.open_corpus(tmp_path / "s", read=read)) == [[50256, 1, 2], [50256, 3, 4], [50256, 5]]
    wide = llmc(tmp_path / "w.bin", [128000, 1, 128000, 70_000], 20240801, 7, np.uint32)
    assert documents(fl.open_corpus(wide, read=read)) == [[128000, 1], [128000, 70_000]]
    other = llmc(tmp_path / "o.bin", [9, 1, 9, 2])
    assert fl.open_corpus(other).n_documents is None and fl.open_corpus(other, bos_id=9).n_documents == 2


@modes
def test_npy_of_one_and_two_dimensions(tmp_path, read):
    np.save(tmp_path / "flat.npy", np.arange(6, dtype=np.int32))
    np.save(tmp_path / "rows1.npy", np.arange(6).reshape(2, 3))
    np.save(tmp_path / "rows2.npy", np.arange(2).reshape(1, 2))
    assert fl.open_corpus(tmp_path / "flat", read=read).tokens(0, 6).tolist() == [0, 1, 2, 3, 4, 5]
    assert fl.open_corpus(tmp_path / "rows1", read=read).doc_len == 3
    assert documents(fl.open_corpus(tmp_path / "rows", read=read)) == [[0, 1, 2], [3, 4, 5], [0, 1]]


@pytest.mark.parametrize("text", ["0,4,id,x\n4,6,a,b\n6,11,c,d\n", "\ufeff0,4\r\n\r\n4,6\r\n6,11"])
def test_olmo_npy_has_no_header(tmp_path, text):
    np.concatenate(DOCUMENTS).astype(np.uint32).tofile(tmp_path / "a.npy")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert documents(fl.open_corpus(tmp_path / "a.npy", dtype="uint32")) == DOCUMENTS
    with refuses(ValueError, "dtype="):
        fl.open_corpus(tmp_path / "a.npy")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"0,4\n3,11\n"))
    with refuses(ValueError, "a.csv.gz", "line 2"):
        fl.open_corpus(tmp_path / "a.npy", dtype="uint32")


def test_headers_that_disagree_with_their_files_are_named(tmp_path):
    llmc(tmp_path / "count.bin", [1, 2], count=3)
    llmc(tmp_path / "eval.bin", [1, 2], magic=20240522)
    llmc(tmp_path / "version.bin", [1, 2], version=2)
    megatron(tmp_path / "cut", DOCUMENTS, [0, 3])
    np.save(tmp_path / "short.npy", np.arange(9))
    np.save(tmp_path / "float.npy", np.zeros(9))
    np.save(tmp_path / "fortran.npy", np.zeros((2, 3), int, order="F"))
    fl.write_corpus(tmp_path / "own", DOCUMENTS)
    for name in "cut.bin", "short.npy", "own/train.bin":
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-2])
    for name in "count.bin eval.bin version.bin cut.bin short.npy float.npy fortran.npy own/train.bin".split():  # noqa: SIM905
        with refuses(ValueError, name):
            fl.open_corpus(tmp_path / name)

    np.arange(10, dtype=np.uint16).tofile(tmp_path / "a.ds")
    for suffix, data in ("index", np.array([6, 4, 10])), ("index", np.array([4, 11])), ("loss", np.ones(9, bool)):
        data.tofile(sidecar := tmp_path / f"a.ds.{suffix}")
        with refuses(ValueError, sidecar.name):
            fl.open_corpus(tmp_path / "a.ds")
        sidecar.unlink()


def test_own_format_checks_its_manifest(tmp_path):
    fl.write_corpus(tmp_path, DOCUMENTS)
    manifest = tmp_path / "manifest.json"
    with refuses(ValueError, "uint16", "dtype=uint32"):
        fl.open_corpus(tmp_path, dtype="uint32")
    text = manifest.read_text()
    for changed, word in (
        (text.replace('"format_version": 2', '"format_version": 3'), "Upgrade"),
        (text[:50], "damaged"),
    ):
        manifest.write_text(changed)
        with refuses(ValueError, "manifest.json", word):
            fl.open_corpus(tmp_path)
    manifest.unlink()
    with refuses(ValueError, "unfinished"):
        fl.open_corpus(tmp_path / "train")
