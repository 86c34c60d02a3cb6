"""Files that are not tokens, do not belong together, or change under a reader."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import fastloader as fl
from fastloader.corpus import contents_of
from fastloader.io import watching
from fastloader.io.listing import matches
from helpers import ROOT, Remote, assert_same, epoch, refuses
from token_files import DOCUMENTS, MANY_DOCUMENTS, documents, llmc, megatron, modes, write, write_shard

IDS = np.random.default_rng(0).integers(1, 50_000, 2000)
PROSE = (ROOT / "LICENSE").read_bytes()[:1000]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 50240\n"


class Local:
    def __init__(self, folder):
        self.folder = folder

    def open(self, path="", **options):
        return fl.open_corpus(self.folder / path, **options)


@pytest.fixture(params=["local", "bucket"])
def place(request, tmp_path):
    return Local(tmp_path) if request.param == "local" else Remote(request.getfixturevalue("server"))


@pytest.fixture(autouse=True)
def warned(caplog):
    """Takes the one warning so far, which must have these words. Any that is not taken fails the test."""

    def take(*words):
        (message,) = [record.getMessage() for record in caplog.records if record.name == "fastloader"]
        assert all(word in message for word in words), message
        caplog.clear()

    yield take
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "fastloader"] == []


def all_tokens(corpus):
    return corpus.tokens(0, corpus.n_tokens).tolist()


def datatrove(folder, n):
    for i in range(n):
        write_shard("datatrove", folder / f"s{i}", DOCUMENTS)


def archives():
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("a", PROSE)
    with tarfile.open(fileobj=tarred, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    compressed = {"gzip": gzip.compress(PROSE), "xz": lzma.compress(PROSE), "bzip2": bz2.compress(PROSE)}
    return {"zip": zipped.getvalue(), "tar": tarred.getvalue(), "pickle": pickle.dumps(IDS.tolist()), **compressed}


@pytest.mark.parametrize("damage", ["pointer", "zeros", "magic"])
def test_a_damaged_llmc_shard_is_refused(place, damage):
    good = [llmc(place.folder / f"s{i}.bin", IDS) for i in range(3)][1].read_bytes()
    bad = {"pointer": POINTER, "zeros": bytes(len(good)), "magic": b"\x89" + good[1:]}[damage]
    (place.folder / "s1.bin").write_bytes(bad)
    for path in "", "*.bin", *["s1.bin"] * (damage != "zeros"):
        with refuses(ValueError, "s1.bin", "git lfs pull" if damage == "pointer" else "llm.c"):
            place.open(path)


def test_what_is_plainly_not_tokens_is_refused(place):
    others = [("text", PROSE), ("text", b"404: Not Found"), ("text", "déjà vu, très tôt. ".encode("latin-1") * 40)]
    others += [("web page", b"<!DOCTYPE html>\n<html>502</html>"), ("web page", b'<?xml version="1.0"?>\n<Error>')]
    for word, data in [*others, ("pointer", POINTER), *archives().items()]:
        (place.folder / "a.bin").write_bytes(data + b" " * (-len(data) % 4))
        for dtype in None, "uint32":
            with refuses(ValueError, "a.bin", word, "check_tokens=False"):
                place.open("a.bin", dtype=dtype)
        assert place.open("a.bin", check_tokens=False).n_tokens == -(-len(data) // 4) * 2


@pytest.mark.parametrize("name", ["README.md", "LICENSE", "_SUCCESS", "s1.bin.tmp"])
def test_a_glob_that_matches_a_stray_is_refused(place, name):
    write(place.folder / "s0.bin", IDS)
    (place.folder / name).write_bytes(IDS.astype("u2").tobytes() if "tmp" in name else PROSE)
    for dtype in None, "uint8":
        with refuses(ValueError, name, "Narrow the pattern"):
            place.open("*", dtype=dtype)
    assert all_tokens(place.open()) == IDS.tolist()


def test_tokens_that_resemble_other_things_open_without_a_word(tmp_path):
    text, sparse = np.frombuffer(PROSE, np.uint8), np.append(7, np.zeros(999))
    for tokens, dtype in [
        (text, "uint8"),
        (text, None),
        (text, "uint32"),
        (np.frombuffer(b"<html>" + PROSE * 70, np.uint8), "uint8"),
        (np.arange(0x6120, 0x617E), None),
        (np.arange(2**24 - 100, 2**24 + 100), "uint32"),
        (np.zeros(512), None),
        (sparse, "uint32"),
        (sparse, "uint16"),
        (IDS, "int64"),
        ([0x8B1F, 8, *IDS], None),
    ]:
        path = write(tmp_path / "a.bin", tokens, dtype or "uint16")
        assert_same(all_tokens(fl.open_corpus(path, dtype=dtype)), tokens)


def test_bytes_may_be_anything_but_a_pointer(tmp_path, warned):
    (tmp_path / "a.bin").write_bytes(data := gzip.compress(PROSE))
    assert bytes(all_tokens(fl.open_corpus(tmp_path, dtype="uint8"))) == data
    warned("a.bin", "gzip", "check_tokens=False")
    fl.open_corpus(tmp_path, dtype="uint8", check_tokens=False)
    (tmp_path / "a.bin").write_bytes(POINTER)
    with refuses(ValueError, "pointer"):
        fl.open_corpus(tmp_path, dtype="uint8")


def test_int64_is_advised_and_a_narrower_width_refused(place):
    for ids in IDS, IDS % 20 - 1, IDS * 40:
        write(place.folder / "a.bin", ids, np.int64)
        for dtype in None, "uint16", "uint32", "int32":
            with refuses(ValueError, "a.bin", "dtype='int64'"):
                place.open("a.bin", dtype=dtype)
        assert all_tokens(place.open("a.bin", dtype="int64")) == ids.tolist()


@pytest.mark.parametrize("stored, given_", [("uint16", "uint32"), ("uint32", "int64"), ("uint32", "uint16")])
def test_a_doubtful_width_warns_once(place, warned, stored, given_):
    for i in range(3):
        write(place.folder / f"s{i}.bin", IDS, stored)
    corpus = place.open(dtype=given_)
    assert all_tokens(pickle.loads(pickle.dumps(corpus))) == IDS.astype(stored).view(given_).tolist() * 3
    warned("s0.bin", stored, "check_tokens=False")
    place.open(dtype=given_, check_tokens=False)


def test_a_separator_that_never_occurs_warns(place, warned):
    write(place.folder / "a.bin", [*IDS, 50_256])
    for option in "eos_id", "eos_id", "bos_id":  # the second scan comes from the cache
        assert fl.Packed(place.open(**{option: 60_000}), 16).corpus.n_documents == 1
        warned(f"{option}=60000", "doc_len=2001")
    epoch(fl.Packed(place.open(eos_id=60_000), 16, shuffle=fl.BlockShuffle(block_tokens=160, width=2)))
    warned("eos_id=60000")
    assert place.open(doc_len=2001).n_documents == place.open(eos_id=50_256).n_documents == 1


def test_shards_must_agree_on_masks(place):
    datatrove(place.folder, 3)
    (place.folder / "s1.ds.loss").unlink()
    with refuses(ValueError, "s1.ds has no loss mask", "fl.concatenate"):
        place.open()
    assert fl.concatenate([place.open("s0"), place.open("s1")]).has_loss_mask


def test_datasets_in_different_folders_may_differ(tmp_path, warned):
    for name in "a", "b", "c", "d":
        (tmp_path / name).mkdir()
    for name in "a", "b":
        datatrove(tmp_path / name, 1)
    (tmp_path / "b/s0.ds.loss").unlink()
    assert fl.open_corpus([tmp_path / "a", tmp_path / "b"]).n_documents == 6
    warned("no loss mask", "fl.concatenate")
    files = llmc(tmp_path / "c/s.bin", [1, 2]), write(tmp_path / "d/s.bin", [3, 4])
    assert all_tokens(fl.open_corpus(files)) == [1, 2, 3, 4]
    warned("llm.c", "bare", "fl.concatenate")
    fl.write_corpus(tmp_path / "chat", [([1, 2], [0, 1])])
    fl.write_corpus(tmp_path / "web", [[3, 4]])
    assert fl.open_corpus([tmp_path / "chat", tmp_path / "web"]).loss_mask(0, 4).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("kind, index", [("megatron", ".idx"), ("datatrove", ".ds.index"), ("olmo", ".csv.gz")])
def test_a_missing_index_warns(place, warned, kind, index):
    for i in range(3):
        write_shard(kind, place.folder / f"s{i}", DOCUMENTS)
    (place.folder / f"s1{index}").unlink()
    assert place.open().n_documents is None
    warned("s1.", "has no index", "fl.concatenate")
    assert fl.concatenate(place.open(f"s{i}", eos_id=0) for i in range(3)).n_documents == 9


def test_a_sidecar_that_nothing_reads_warns(place, warned):
    for name in "a", "b":
        megatron(place.folder / name, DOCUMENTS, range(4))
    (place.folder / "b.bin").unlink()
    assert documents(place.open()) == documents(place.open("*.bin")) == DOCUMENTS
    warned("b.idx", "b.bin", "glob")
    for suffix in ".bin", ".mask":
        shutil.copy(ROOT / f"tests/data/v1/masked/train{suffix}", place.folder / f"chat_0{suffix}")
    assert place.open("chat").has_loss_mask and place.open("chat*").dtype == "uint32"  # these are read


def test_a_link_finds_the_index_and_mask(tmp_path):
    whole = fl.write_corpus(tmp_path / "own", [([1, 2, 3], [0, 1, 0]), ([4, 5], [1, 0])])
    (tmp_path / "links").mkdir()
    (tmp_path / "first.bin").symlink_to("own/train.bin")
    (tmp_path / "links/train.bin").symlink_to("../first.bin")
    for path in "first.bin", "links", "links/*":
        corpus = pickle.loads(pickle.dumps(fl.open_corpus(tmp_path / path)))
        assert documents(corpus) == documents(whole) and corpus.loss_mask(0, 5).tolist() == [0, 1, 0, 1, 0]


def test_links_keep_their_own_order_and_sidecars(tmp_path):
    for name in "store", "links":
        (tmp_path / name).mkdir()
    for link, target, sequences in ("a", "z", DOCUMENTS[:1]), ("b", "y", DOCUMENTS[1:]):
        megatron(tmp_path / "store" / target, sequences, range(len(sequences) + 1))
        (tmp_path / f"links/{link}.bin").symlink_to(f"../store/{target}.bin")
    assert documents(fl.open_corpus(tmp_path / "links")) == DOCUMENTS
    for suffix in ".bin", ".idx":  # as in Hugging Face's cache
        blob = (tmp_path / f"store/z{suffix}").rename(tmp_path / f"store/blob{suffix[1:]}")
        (tmp_path / f"links/a{suffix}").unlink(missing_ok=True)
        (tmp_path / f"links/a{suffix}").symlink_to(blob)
    assert documents(fl.open_corpus(tmp_path / "links")) == DOCUMENTS


@pytest.mark.parametrize("name", ["s0.ds", "s0.ds.loss", "s0.ds.index"])
@pytest.mark.parametrize("target", ["gone", None])
def test_a_dangling_link_is_refused(tmp_path, name, target):
    datatrove(tmp_path, 1)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to(target or name)
    for path in "", "*", "**/*.ds", "s0", "s0.ds":
        with refuses(OSError, name, f"link to {target or name}"):
            fl.open_corpus(tmp_path / path)


def test_a_glob_over_link_loops_ends(tmp_path):
    for name in "a/b", "a/.hidden", "elsewhere":
        (tmp_path / name).mkdir(parents=True)
    for i, name in enumerate(["a/0.bin", "a/b/1.bin", "elsewhere/2.bin", "a/.hidden/3.bin"]):
        write(tmp_path / name, [i])
    for link, target in ("a/up", "."), ("a/b/up", ".."), ("a/c", "../elsewhere"):
        (tmp_path / link).symlink_to(target)
    for pattern in "a/**", "a/**/*.bin", "[a]/**/**/?.bin":
        assert matches(tmp_path / pattern) == [tmp_path / name for name in ("a/0.bin", "a/b/1.bin", "a/c/2.bin")]
        assert all_tokens(fl.open_corpus(tmp_path / pattern)) == [0, 1, 2]


def test_olmo_masks_go_with_their_tokens(place):
    for i in range(2):
        write(place.folder / f"token_ids_part_{i}.npy", IDS, np.uint32)
        write(place.folder / f"labels_mask_part_{i}.npy", i == IDS % 3, bool)
    mask = np.concatenate([IDS % 3 == 0, IDS % 3 == 1])
    for path, n in ("", 2), ("*.npy", 2), ("token_ids", 2), ("token_ids_part_0.npy", 1):
        for dtype in None, "uint32":
            corpus = place.open(path, dtype=dtype)
            assert all_tokens(corpus) == IDS.tolist() * n
            assert_same(corpus.loss_mask(0, corpus.n_tokens), mask[: corpus.n_tokens])
    with refuses(ValueError, "loss mask", "token_ids_part_1.npy"):
        place.open("labels_mask_part_1.npy")
    (place.folder / "labels_mask_part_1.npy").rename(place.folder / "labels_mask_part_2.npy")
    with refuses(FileNotFoundError, "token_ids_part_2.npy"):
        place.open()
    with refuses(ValueError, "token_ids_part_1.npy has no loss mask"):
        place.open("token_ids", dtype="uint32")


def test_empty_shards_are_left_out_if_their_writer_meant_them(place, warned):
    datatrove(place.folder, 3)
    (place.folder / "s0.ds").write_bytes(b"")
    with refuses(ValueError, "s0.ds is empty", "s0.ds.index"):
        place.open()
    for suffix in ".index", ".loss":
        (place.folder / f"s0.ds{suffix}").write_bytes(b"")
    assert documents(place.open()) == DOCUMENTS * 2
    with refuses(ValueError, "s0.ds is empty"):
        place.open("s0.ds")
    (place.folder / "s0.ds.index").unlink()
    assert documents(place.open()) == DOCUMENTS * 2
    warned("s0.ds is empty")
    write(place.folder / "t0.bin", IDS)
    write(place.folder / "t1.bin", [])
    with refuses(ValueError, "t1.bin is empty"):
        place.open("t")


def test_megatron_sequences_must_be_text(place, monkeypatch):
    megatron(place.folder / "a", DOCUMENTS, range(4), extra=bytes([0, 0, 0]))
    assert documents(place.open()) == DOCUMENTS
    megatron(place.folder / "a", DOCUMENTS, range(4), extra=bytes([0, 0, 1]))
    monkeypatch.setattr("fastloader.corpus.formats.megatron.SCAN_TOKENS", 2)
    with refuses(ValueError, "a.idx", "sequence 2 mode 1", "check_tokens=False"):
        place.open()
    assert documents(place.open(check_tokens=False)) == DOCUMENTS


@pytest.mark.parametrize("names", [("train", "dev"), ("shard_0", "val_0"), ("c4_0", "c4_heldout"), ("0", "eval0")])
def test_held_out_files_do_not_join_unnoticed(place, warned, names):
    files = [write(place.folder / f"{name}.bin", [1, 2]) for name in names]
    with refuses(ValueError, f"{names[1]}.bin", "list"):
        place.open()
    assert place.open("*.bin").n_tokens == 4
    warned(f"{names[1]}.bin", "held out", "list")
    assert fl.open_corpus(files).n_tokens == 4


def test_held_out_folders_and_prepared_splits_warn_and_other_names_do_not(tmp_path, warned):
    for name in "a/train/0", "a/test/0", "b/dev_0", "b/dev_1", "c/medieval", "c/latest":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / f"{name}.bin", [1, 2])
    assert fl.open_corpus(tmp_path / "b").n_tokens == fl.open_corpus(tmp_path / "c").n_tokens == 4
    for pattern in tmp_path / "a/**/*.bin", ROOT / "tests/data/v1/prepared/*.bin":
        fl.open_corpus(pattern)
        warned("test", "held out")


def rewrite(path):
    """In place, at the same size. The time is set because the clock of a file system is coarse."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(watching, "_INTERVAL", 0)
    monkeypatch.setattr(watching, "_FRACTION_OF_TIME", float("inf"))


@pytest.mark.parametrize("many_files", [0, 256])
@pytest.mark.parametrize("name", ["s1.ds", "s1.ds.loss"])
def test_a_map_that_is_rewritten_is_refused(tmp_path, monkeypatch, always_due, many_files, name):
    monkeypatch.setattr(watching, "_MANY_FILES", many_files)
    datatrove(tmp_path, 3)
    corpus = fl.open_corpus(tmp_path)
    samplers = fl.Windows(corpus, 4), fl.Packed(corpus.select([4, 3]), 8)
    expected = list(map(epoch, samplers))
    (tmp_path / name).chmod(0o600)
    os.link(tmp_path / name, tmp_path / "hard")
    write(tmp_path / "new", IDS).replace(tmp_path / "s0.ds")
    (tmp_path / "s2.ds").unlink()
    assert_same(list(map(epoch, samplers)), expected)
    rewrite(tmp_path / "hard")
    for sampler in samplers * 2:
        with refuses(OSError, name, "changed in place"):
            epoch(sampler)
    with refuses(OSError, name):
        corpus.tokens(0, 1)


@modes
def test_check_unchanged_does_not_wait_but_batches_do(tmp_path, monkeypatch, read):
    monkeypatch.setattr(watching, "_INTERVAL", 1e9)
    corpus = fl.open_corpus(write(tmp_path / "a.bin", IDS), read=read)
    epoch(sampler := fl.Windows(corpus, 4))
    with monkeypatch.context() as patch:
        patch.setattr(watching, "_was_rewritten", None)
        epoch(sampler)
    rewrite(tmp_path / "a.bin")
    for use in contents_of(corpus).extents.check_unchanged, lambda: epoch(sampler):
        with refuses(OSError, "a.bin", "changed"):
            use()


@pytest.mark.parametrize("large", [False, True])
def test_an_index_that_is_copied_over_changes_nothing(tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr("fastloader.corpus.open.files._EAGER_INDEX_BYTES", 0)
        monkeypatch.setattr("fastloader.corpus.documents._SHARED_DOCUMENTS", 0)
    corpus, unread = fl.write_corpus(tmp_path, MANY_DOCUMENTS), fl.open_corpus(tmp_path)
    samplers = fl.Packed(corpus, 32), fl.Windows(corpus, 32, segments=True)
    expected, index = list(map(epoch, samplers)), tmp_path / "train.offsets.npy"
    for data in b"\x7f" * index.stat().st_size, b"":
        index.write_bytes(data)
        assert_same(list(map(epoch, samplers)), expected)
    assert_same(unread.document_offsets, corpus.document_offsets)
    if large:
        corpus = fl.write_corpus(tmp_path / "other", MANY_DOCUMENTS)
        shutil.copy(tmp_path / "train.bin", tmp_path / "other/train.offsets.npy")
        with refuses(OSError, "train.offsets.npy", "changed"):
            fl.Packed(corpus, 32)


def is_mapped_from(array, folder):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(folder) in line]
    return any(int(start, 16) <= array.ctypes.data < int(stop, 16) for start, stop in spans)


@pytest.mark.parametrize("kind", ["megatron", "datatrove", "olmo"])
def test_the_offsets_of_many_documents_are_mapped_from_the_cache(place, monkeypatch, cache_dir, kind):
    monkeypatch.setattr("fastloader.corpus.documents._SHARED_DOCUMENTS", 10)
    monkeypatch.setattr("fastloader.corpus.formats.megatron._CHUNK", 64)
    for order in MANY_DOCUMENTS, MANY_DOCUMENTS[::-1]:  # new files must not get the old entry
        for i in range(3):
            write_shard(kind, place.folder / f"s{i}", order[100 * i : 100 * i + 100])
        offsets = np.cumsum([0, *map(len, order)])
        for corpus in place.open(), place.open(), fl.concatenate([place.open(f"s{i}") for i in range(3)]):
            assert is_mapped_from(corpus.document_offsets, cache_dir)
            assert_same(corpus.document_offsets, offsets)
            for first in 50, 51:
                part = corpus.select(range(first, 250)).document_offsets
                assert is_mapped_from(part, cache_dir)
                assert_same(part, offsets[first:251] - offsets[first])
        same = fl.Corpus.from_arrays(corpus.tokens(0, corpus.n_tokens), offsets)
        for seq_len in 8, 9:
            rows = [fl.RandomWindows(c, seq_len, within_documents=True).rows(range(9)) for c in (corpus, same)]
            assert_same(*(own["inputs"] for own in rows))


@pytest.mark.parametrize(
    "names, is_mixed",
    [
        ("test_corpus_train test_corpus_test", True),
        ("dev_to_train dev_to_dev", True),
        ("fwTrain fwVal", True),
        ("shard_0 val_shard_0", True),
        ("stackoverflow_0 dev_to_0", False),
        ("dev_to_train_0 wiki_train_0", False),
    ],
)
def test_a_word_in_a_datasets_name_neither_hides_nor_makes_a_held_out_file(tmp_path, names, is_mixed):
    for name in names.split():
        np.arange(300, 400, dtype=np.uint16).tofile(tmp_path / f"{name}.bin")
    with refuses(ValueError, "holds both") if is_mixed else contextlib.nullcontext():
        assert fl.open_corpus(tmp_path).n_tokens == 200


def test_incomplete_or_ambiguous_copies_are_named(tmp_path, caplog):
    (folder := tmp_path / "web").mkdir()
    tokens = np.arange(40_000, 40_100, dtype=np.uint16)
    for path in folder / "s-00000-of-00003.bin", folder / "s-00002-of-00003.bin", tmp_path / "other.bin":
        tokens.tofile(path)
    assert fl.open_corpus(folder).n_tokens == 200 and "only 2 of the 3 files" in caplog.text
    assert fl.open_corpus(tmp_path / "other", dtype="int16") and "negative ids" in caplog.text
    tokens.tofile(tmp_path / "web.bin")
    assert fl.open_corpus(folder).n_tokens == 100 and "also a folder" in caplog.text
    tokens.tofile(folder / "s-00000-of-00003.bin.1")
    with refuses(ValueError, ".bin.1"):
        fl.open_corpus(folder / "*")
    tokens.tofile(tmp_path / "cut.ds")
    (tmp_path / "cut.ds.metadata").write_text("gpt2|2\n900\n900 T")
    with refuses(ValueError, "cut.ds", "promises 1800"):
        fl.open_corpus(tmp_path / "cut.ds")
    fl.prepare(iter("abc"), tmp_path / "sharded", tokenizer="bytes", sharded=True)
    (tmp_path / "sharded" / "manifest.json").unlink()
    with refuses(ValueError, "unfinished"):
        fl.open_corpus(tmp_path / "sharded" / "train")
    caplog.clear()
