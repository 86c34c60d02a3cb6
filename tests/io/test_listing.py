"""A path, folder or glob means the same files on a disk and in a bucket, for `open_corpus` and `prepare` alike."""

import glob
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.io.listing import matches, natural_key
from fastloader.io.paths import parse_path
from fastloader.text.inputs import Inputs, Named
from helpers import Remote, prepare_bytes, refuses, texts_in, write_jsonl

STEMS = [
    "a/s2",
    "a/s10",
    "a/.s3",
    "a/b/s1",
    "a/.h/s4",
    "a/b/c/s5",
    "r[1]/s6",
    "r[1]/t[2]",
    "r[1]/t2",
    "r1/s7",
    "q?/s8",
    "qq/s9",
    "{x,y}/s0",
    "x/s0",
]
# `@` stands for the suffix. None means that the path is refused.
TABLE = [
    (["a/b/c"], "a/b/c/s5"),
    (["a/b/c/"], "a/b/c/s5"),
    (["a/*@"], "a/s2 a/s10"),
    (["a/s?@"], "a/s2"),
    (["a/s[!2]*@"], "a/s10"),
    (["a/.*@"], "a/.s3"),
    (["a/.s3@"], "a/.s3"),
    (["a/.h/*@"], "a/.h/s4"),
    (["a/*/*@"], "a/b/s1"),
    (["a/**/*@"], "a/b/c/s5 a/b/s1 a/s2 a/s10"),
    (["a/**/**/*@"], "a/b/c/s5 a/b/s1 a/s2 a/s10"),
    (["**/c/s5@"], "a/b/c/s5"),
    (["a/b/s1@", "a/./b//s1@", "a/b/*@"], "a/b/s1"),
    (["r[1]"], "r[1]/s6 r[1]/t2 r[1]/t[2]"),
    (["r[1]/s*@"], "r[1]/s6"),
    (["r[1]/t[2]@"], "r[1]/t[2]"),
    (["r[1]/t[23]@"], "r[1]/t2"),
    (["r[12]/*@"], "r1/s7"),
    (["r[[]1]/s*@"], "r[1]/s6"),
    (["q?/*@"], "q?/s8"),
    (["q*/*@"], "q?/s8 qq/s9"),
    (["{x,y}/*@"], "{x,y}/s0"),
    (["a/s{2,10}@"], None),
    (["A/*@"], None),
    (["a/b/**/"], "a/b/c/s5 a/b/s1"),
    (["a/b/*/"], "a/b/c/s5"),
    (["a/b/c/*/"], None),
    (["a/b/c/*/*"], None),
    (["nothing"], None),
]


def fill(remote, names):
    """File `i` holds the number `i`, as tokens or as text."""
    for i, name in enumerate(names):
        (path := remote.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(np.full(2, 300 + i, np.uint16).tobytes() if name.lower().endswith(".bin") else b"%d" % i)
    remote.upload()


def opened(paths, options):
    corpus = fl.open_corpus(paths, storage_options=options)
    return (corpus.tokens(0, corpus.n_tokens)[::2] - 300).tolist()


def streamed(paths, options):
    documents = fl.TokenizedDocuments(paths, tokenizer="bytes", storage_options=options)
    return [int(bytes(ids[:-1].tolist())) for ids in documents]


@pytest.mark.parametrize("read, suffix", [(opened, ".bin"), (streamed, ".txt")])
def test_what_each_path_means(remote, read, suffix):
    fill(remote, [stem + suffix for stem in STEMS])
    for paths, expected in TABLE:
        for root in remote.folder, remote.url:
            given_ = [f"{root}/{path}".replace("@", suffix) for path in paths]
            if expected is None:
                with refuses(FileNotFoundError):
                    read(given_, remote.options)
            else:
                assert [STEMS[i] for i in read(given_, remote.options)] == expected.split(), given_


def test_a_folder_has_its_subfolders_for_text_only_and_suffixes_have_any_case(remote):
    fill(remote, ["t/1.BIN", "t/2.bin", "t/3.bin/4.bin", "t/5.TXT", "t/6/7.txt", "t/.8/9.txt"])
    for root in remote.folder, remote.url:
        assert opened(f"{root}/t", remote.options) == [0, 1] and opened(f"{root}/t/*.bin", remote.options) == [1]
        assert streamed(f"{root}/t", remote.options) == [3, 4] and streamed(f"{root}/t/**/*.txt", remote.options) == [4]


def test_prepare_gives_the_same_corpus_and_counts(remote, tmp_path):
    fill(remote, ["in [1]/a.txt", "in [1]/b/c.txt", "in [1]/b/d.png"])
    (remote.folder / "in [1]/empty.txt").touch()
    remote.upload()
    for name, root in ("disk", remote.folder), ("bucket", remote.url):
        inputs = [f"{root}/in [1]/**/**/c.txt", f"{root}/in [1]/"]
        manifest = prepare_bytes(inputs, tmp_path / name, storage_options=remote.options, val=0, test=0)
        assert texts_in(tmp_path / name) == ["1", "0"]
        assert manifest.skipped == {"blank": 1, "file named twice": 1, "file of unknown type": 1}


def test_a_glob_in_a_folder_with_a_space_is_not_taken_for_a_text(remote):
    fill(remote, ["my texts/a.txt"])
    for root in remote.folder, remote.url:
        assert streamed([f"{root}/my texts/*"], remote.options) == [0]


def outcome(function, root, options, paths):
    """The result or the kind of error, with the root left out."""
    try:
        return repr(function([f"{root}/{path}" for path in paths], options)).replace(str(root), "")
    except fl.FastloaderError as error:
        return type(error)


def inputs_of(paths, options):
    inputs = Inputs(Named(paths), storage_options=options)
    return [(file.name, file.size) for file in inputs.items], inputs.skipped, inputs.described


FOLDERS = ["a", "a1", "a[1]", "a*", ".h", "d 2", "d 10"]
FILES = [stem + suffix for stem in ("s2", "s10", "s[2]", "s?", ".s", "val") for suffix in (".bin", ".txt", ".BIN")]
PATTERNS = ["*", "**", "**", "?", "a?", "[!a]*", ".*", "*.bin", "*.txt", "s?.*", "s[0-9]*", "s", "s2", "{a,a1}", ""]
NAMES = st.tuples(st.lists(st.sampled_from(FOLDERS), max_size=2), st.sampled_from(FILES)).map(
    lambda pair: "/".join([*pair[0], pair[1]])
)


@st.composite
def paths_near(draw, names):
    """The path of a file or of a folder above it, with some of its names replaced by patterns."""
    parts = draw(st.sampled_from(names)).split("/")
    parts = parts[: draw(st.integers(0, len(parts)))] if draw(st.booleans()) else parts
    return "/".join(draw(st.one_of(st.just(part), st.sampled_from(PATTERNS))) for part in parts)


@settings(max_examples=80)
@given(names=st.lists(NAMES, min_size=1, max_size=12, unique=True), data=st.data())
def test_any_tree_and_paths(server, endpoint, names, data):
    fill(remote := Remote(server, endpoint), names)
    if data.draw(st.integers(0, 4)) == 4:
        (remote.folder / names[0]).write_bytes(b"")
        remote.upload()
    for paths in data.draw(st.lists(st.lists(paths_near(names), min_size=1, max_size=2), min_size=3, max_size=3)):
        for function in opened, inputs_of:
            on_disk, in_bucket = (
                outcome(function, root, remote.options, paths) for root in (remote.folder, remote.url)
            )
            assert on_disk == in_bucket


@given(names=st.lists(NAMES, min_size=1, max_size=12, unique=True), data=st.data())
def test_a_glob_matches_what_the_standard_library_does(server, names, data):
    names = [name for name in names if not glob.has_magic(name)] or ["s2.bin"]  # for those, we differ on purpose
    fill(remote := Remote(server), names)
    pattern = os.path.normpath(f"./{data.draw(paths_near(names))}/{data.draw(st.sampled_from(['', '*', '**']))}")
    found = glob.glob(pattern, root_dir=remote.folder, recursive=True)
    expected = sorted({name for name in found if os.path.isfile(f"{remote.folder}/{name}")}, key=natural_key)
    for root in (remote.folder, remote.url) if glob.has_magic(pattern) else ():
        path = parse_path(f"{root}/{pattern}", "path", remote.options)
        if expected:
            assert [str(file).removeprefix(f"{root}/") for file in matches(path)] == expected
        else:
            with refuses(FileNotFoundError, "matches no file"):
                matches(path)


def test_a_glob_lists_each_folder_once_and_no_other(server):
    fill(remote := Remote(server), [stem + ".bin" for stem in STEMS])
    server.configure(log=True)
    opened(f"{remote.url}/a/**/*.bin", remote.options)
    listed = sorted(key.partition("/")[2] for method, key, _, _ in server.log() if method == "LIST")
    assert listed == ["a/", "a/b/", "a/b/c/"]


def test_a_folder_that_two_names_lead_to_is_read_once_and_counted(tmp_path):
    (tmp_path / "in/z").mkdir(parents=True)
    for name in "m", "z/n":
        (tmp_path / f"in/{name}.txt").write_text(name)
    (tmp_path / "in/a").symlink_to("z")
    assert prepare_bytes(tmp_path / "in", tmp_path / "out", val=0, test=0).skipped == {"file named twice": 1}
    assert texts_in(tmp_path / "out") == ["z/n", "m"]


def test_a_saved_dataset_that_selects_rows_by_an_index_is_refused_by_both(tmp_path):
    state = {"_data_files": [{"filename": "a.arrow"}], "_indices_data_files": [{"filename": "indices.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(state))
    for read in opened, streamed:
        with refuses(ValueError, "state.json", "selects rows"):
            read(tmp_path, None)


def test_prepare_knows_the_held_out_names_that_open_corpus_does(tmp_path, caplog):
    for name in "fwTrain", "fwHoldout":
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    assert len(Inputs(tmp_path).items) == 2 and "includes fwHoldout.jsonl," in caplog.text
