import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
import reference
from fastloader.corpus.documents import Separated
from helpers import assert_same, counting, documents_of, epoch, refuses, run_python
from token_files import documents, modes, write


@modes
@given(
    sizes=st.lists(st.integers(1, 12), min_size=2, max_size=12),
    dtype=st.sampled_from(["uint8", "uint16", "uint32", "int32", "int64"]),
    seq_len=st.integers(1, 30),
)
def test_many_files_read_as_one_sequence_in_natural_order(tmp_path_factory, read, sizes, dtype, seq_len):
    folder, tokens = tmp_path_factory.mktemp("shards"), np.arange(sum(sizes))
    for i, part in enumerate(np.split(tokens, np.cumsum(sizes)[:-1])):
        write(folder / f"shard{i}.bin", part, dtype)
    corpus = fl.open_corpus(folder / "*.bin", dtype=dtype, read=read)
    assert_same(corpus.tokens(1, len(tokens)), tokens[1:])
    pairs = [(corpus, tokens)]
    if len(tokens) > 3:
        pairs += zip(corpus.split(0.5), np.split(tokens, [len(tokens) // 2]), strict=True)
    for side, expected in pairs:
        rows = epoch(fl.Windows(side, seq_len, shuffle=False, pad=True))
        assert_same(rows["inputs"][rows["loss_mask"]], expected[:-1])
        assert_same(rows["targets"][rows["loss_mask"]], expected[1:])


def test_paths_may_be_a_prefix_a_folder_or_a_list(tmp_path):
    files = [write(tmp_path / f"train_{i}.bin", [i, i]) for i in (10, 2)]
    (tmp_path / "meta.pkl").write_bytes(b"never loaded")
    for paths in tmp_path / "train", tmp_path, files, [tmp_path / "*", files[0]]:
        assert fl.open_corpus(paths).tokens(0, 4).tolist() == [2, 2, 10, 10]
    write(tmp_path / "val.bin", [7, 7])
    assert fl.open_corpus(tmp_path / "val").n_tokens == 2
    with refuses(ValueError, "train and val"):
        fl.open_corpus(tmp_path)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"eos_id": 9}, [[1, 9], [9], [2, 3, 9], [4, 5]]),
        ({"bos_id": 9}, [[1], [9], [9, 2, 3], [9, 4, 5]]),
        ({"doc_len": 4, "eos_id": 9}, [[1, 9, 9, 2], [3, 9, 4, 5]]),
    ],
)
def test_documents_from_separators_or_length(tmp_path, options, expected):
    path = write(tmp_path / "a.bin", [1, 9, 9, 2, 3, 9, 4, 5])
    assert documents(fl.open_corpus(path, **options)) == expected
    assert documents(fl.open_corpus(path, **options)) == expected  # from the cache
    assert fl.open_corpus(path).n_documents is None


def test_the_scan_is_cached_until_the_file_changes(tmp_path, cache_dir, monkeypatch):
    path = write(tmp_path / "a.bin", [1, 9, 2, 9])
    assert fl.open_corpus(path, eos_id=9).n_documents == 2
    with monkeypatch.context() as patch:
        patch.setattr(Separated, "_scan", None)
        assert fl.open_corpus(path, eos_id=9).n_documents == 2
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, [9, 9, 9, 9])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fl.open_corpus(path, eos_id=9).n_documents == 4
    assert len(list(cache_dir.iterdir())) == 1


def test_split_cuts_at_a_document_edge_or_else_at_the_token():
    train, val = documents_of([4, 0, 4, 2]).split(0.75)
    assert (documents(train), documents(val)) == ([[0, 1, 2, 3], []], [[4, 5, 6, 7], [8, 9]])
    assert [side.n_tokens for side in counting(100).split(0.29)] == [29, 71]
    assert [side.n_tokens for side in documents_of([10]).split(0.9)] == [9, 1]
    with refuses(ValueError, "empty"):
        documents_of([9, 1]).split(0.5)
    for fraction in 0, 1, float("nan"), "0.5":
        with refuses(ValueError, "between 0 and 1"):
            counting(10).split(fraction)


def test_a_short_validation_split_never_falls_back_to_training_data():
    _, val = counting(1000).split(0.99)
    for sampler in fl.Windows, fl.RandomWindows:
        with refuses(ValueError, "10 tokens", "seq_len=16", "17"):
            sampler(val, 16)
    with refuses(IndexError):
        val.tokens(-1, 5)


@modes
def test_write_corpus_round_trips_and_widens(tmp_path, read):
    given_ = [[1, 2], (np.array([3, 70_000, 5]), [0, 1, 0]), [], (6, 7)]
    fl.write_corpus(tmp_path / "c", iter(given_))
    corpus = fl.open_corpus(tmp_path / "c", read=read)
    assert documents(corpus) == [[1, 2], [3, 70_000, 5], [], [6, 7]] and corpus.dtype == np.uint32
    assert corpus.loss_mask(0, 7).tolist() == [1, 1, 0, 1, 0, 1, 1]
    assert epoch(fl.Windows(corpus, 6))["loss_mask"].tolist() == [[1, 0, 1, 0, 1, 1]]
    with refuses(FileExistsError, "overwrite"):
        fl.write_corpus(tmp_path / "c", [[1]])
    assert fl.write_corpus(tmp_path / "c", [[1, 2]], overwrite=True).dtype == np.uint16
    assert corpus.document(1).tolist() == [3, 70_000, 5]  # what is open keeps its own data
    for bad, word in ([[2**31]], 2**31), ([[1.5]], "float"), ([], "no tokens"), ([([1, 2], [1])], "mask"):
        with refuses(Exception, word):
            fl.write_corpus(tmp_path / "d", bad)


def test_decode_skips_negative_ids(tmp_path):
    path = write(tmp_path / "a.bin", [104, 105])
    assert fl.open_corpus(path, tokenizer="bytes").decode([104, -100, 105]) == "hi"
    with refuses(ValueError, "tokenizer="):
        fl.open_corpus(path).decode([104])


@modes
def test_pickles_hold_paths_and_notice_other_data(tmp_path, read):
    corpus = fl.write_corpus(tmp_path, np.arange(400_000).reshape(-1, 8) % 60_000)
    corpus = fl.open_corpus(tmp_path, read=read)
    packed = fl.Packed(corpus.split(0.5)[1], 16)
    sampler = fl.Mix({"a": packed, "b": fl.RandomWindows(corpus, 16, segments=True)}, {"a": 1, "b": 1})
    expected, pickled = sampler.rows(range(20)), pickle.dumps(sampler)
    assert len(pickled) < 5000
    assert_same(pickle.loads(pickled).rows(range(20)), expected)
    fl.write_corpus(tmp_path, np.ones((50_000, 8), int), overwrite=True)
    with refuses(OSError, "changed"):
        pickle.loads(pickled)


def test_pread_notices_a_file_cut_short(tmp_path):
    sampler = fl.Windows(fl.open_corpus(write(tmp_path / "a.bin", range(100)), read="pread"), 8)
    os.truncate(tmp_path / "a.bin", 20)
    with refuses(OSError, "a.bin", "changed"):
        epoch(sampler)


def test_a_subclass_needs_three_things():
    class Squares(fl.Corpus):
        n_tokens, dtype, eos_id = 50, np.int64, 0

        def tokens(self, start, stop):
            return np.arange(start, stop) ** 2 % 7

    same = fl.Corpus.from_arrays(Squares().tokens(0, 50), eos_id=0)
    for sampler in fl.Windows, fl.Packed:
        assert_same(epoch(sampler(Squares(), 8)), epoch(sampler(same, 8)))
    Squares.tokens = lambda self, start, stop: np.arange(3)
    with refuses(ValueError, "returned 3 ids"):
        epoch(fl.Windows(Squares(), 8))


@modes
def test_beyond_four_billion_tokens_and_steps(tmp_path, read):
    n, seq_len, step = 2**32 + 2**20, 16, 2**33
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(2 * n)
    windows = (n - 1) // seq_len

    rows = [divmod(4 * step + i, windows) for i in range(4)]
    starts = [seq_len * reference.permute(i, windows, reference.key_of(0, e)) for e, i in rows] + [2**32 + 16]
    with (tmp_path / "big.bin").open("r+b") as file:
        for i, start in enumerate(starts):
            file.seek(2 * start)
            file.write(np.arange(100 * i, 100 * i + 17, dtype=np.uint16).tobytes())
    corpus = fl.open_corpus(tmp_path / "big.bin", read=read)
    batch = next(iter(fl.Loader(fl.Windows(corpus, seq_len), 4, start_step=step)))
    assert_same(batch["targets"], 100 * np.arange(4)[:, None] + np.arange(1, 17))
    assert_same(fl.Windows(corpus, seq_len, shuffle=False).rows([2**28 + 1])["inputs"][0], np.arange(400, 416))


@pytest.mark.slow
def test_five_thousand_files_with_few_descriptors(tmp_path):
    for i in range(5000):
        write(tmp_path / f"s{i}.bin", np.arange(10 * i, 10 * i + 10))
    out = run_python(
        """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import numpy as np, fastloader as fl
        for read in "mmap", "pread":
            sampler = fl.Windows(fl.open_corpus(sys.argv[1] + "/*.bin", read=read), 25, pad=True)
            batches = fl.Loader(sampler, 500, epochs=1, output="numpy")
            seen = np.sort(np.concatenate([b["targets"][b["loss_mask"]] for b in batches]))
            print(np.array_equal(seen, np.arange(1, 50_000)))
        """,
        tmp_path,
    )
    assert out.split() == ["True", "True"]


def test_bad_files_are_named(tmp_path):
    (tmp_path / "empty.bin").touch()
    (tmp_path / "odd.bin").write_bytes(b"abc")
    (tmp_path / "text.txt").write_bytes(b"some text!")
    write(tmp_path / "wide.bin", np.arange(1000) * 97, np.uint32)
    for name, kind, word in [
        ("empty.bin", ValueError, "empty"),
        ("odd.bin", ValueError, "3 bytes"),
        ("text.txt", ValueError, "prepare"),
        ("wide.bin", ValueError, "dtype="),
        ("missing.bin", FileNotFoundError, "no token file"),
        ("none*.bin", FileNotFoundError, "matches no file"),
    ]:
        with refuses(kind, name, word):
            fl.open_corpus(tmp_path / name)
    for options in {"dtype": "float32"}, {"read": "direct"}, {"doc_len": 0}, {"doc_len": 7}, {"eos_id": 70_000}:
        with refuses(ValueError, *options):
            fl.open_corpus(write(tmp_path / "good.bin", range(10)), **options)


@modes
@pytest.mark.parametrize("dtype, value", [("uint32", 2**31), ("int64", 2**32 + 1), ("int64", -(2**40))])
@pytest.mark.parametrize("position", [0, 299, 300, 600])
def test_an_id_beyond_int32_is_named(tmp_path, read, dtype, value, position):
    tokens = np.ones(601, dtype)
    tokens[position] = value
    files = write(tmp_path / "a1.bin", tokens[:300], dtype), write(tmp_path / "a2.bin", tokens[300:], dtype)
    with refuses(ValueError, "a1.bin", f"Token {position} ", value, "int32"):
        epoch(fl.Windows(fl.open_corpus(files, dtype=dtype, read=read), 600))


def test_bad_arrays_are_named():
    for arguments, word in [
        (([],), "empty"),
        (([[1, 2]],), "one dimension"),
        (([0.5],), "integer"),
        (([1, 2, 3], [0, 2]), "doc_offsets"),
        (([1, 2, 3], [0, 2, 1, 3]), "out of order"),
        (([1, 2, 3], None, [1, 1]), "loss_mask"),
        (([1, 2, 3], None, [1, -100, 1]), "loss_mask"),
    ]:
        with refuses(Exception, word):
            fl.Corpus.from_arrays(*arguments)


def test_strided_and_foreign_arrays_are_read_right():
    for tokens in np.arange(20)[::2], np.arange(0, 20, 2, dtype=">u4"), np.arange(0, 20, 2, dtype=np.uint64):
        assert epoch(fl.Windows(fl.Corpus.from_arrays(tokens), 9))["targets"].tolist() == [list(range(2, 20, 2))]
