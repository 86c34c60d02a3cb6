import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
from fastloader.io.local import LocalFile
from fastloader.text import documents, fragments
from fastloader.text.encoding import Encoder
from fastloader.text.readers import jsons, text
from helpers import command, refuses, texts_in, write_jsonl
from text_files import CLEAN, RECORDS, TEXTS

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def read(inputs, out, **options):
    manifest = fl.prepare(inputs, out, **{"tokenizer": "bytes", "val": 0, "test": 0, "overwrite": True, **options})
    return texts_in(out), manifest.skipped


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them_give_the_same_documents(tmp_path, name):
    clean = CLEAN[name]
    data, half = clean.encode(), len(clean.encode()) // 2
    variants = {
        name: data,
        name.upper(): data,
        f"bom-{name}": clean.encode("utf-8-sig"),
        f"utf16-{name}": clean.encode("utf-16"),
        f"utf16be-{name}": ("\ufeff" + clean).encode("utf-16-be"),
        f"utf32-{name}": clean.encode("utf-32"),
        f"utf32be-{name}": ("\ufeff" + clean).encode("utf-32-be"),
        f"crlf-{name}": data.replace(b"\n", b"\r\n"),
        f"cr-{name}": data.replace(b"\n", b"\r"),
        f"blank-{name}": b"\n \n" + data + b"\n\n",
        f"unended-{name}": data.rstrip(),
        **{f"{name}.{suffix.upper()}": pack(data[:half]) + pack(data[half:]) for suffix, pack in COMPRESSORS.items()},
    }
    for variant, content in variants.items():
        (tmp_path / variant).write_bytes(content)
        assert read(tmp_path / variant, tmp_path / "out", separator="\n===\n") == (TEXTS, {}), variant


def test_a_text_file_is_one_document(tmp_path):
    (tmp_path / "notes").write_bytes(b"\xef\xbb\xbf one\r\n\r\ntwo \r\n")
    assert read(tmp_path / "notes", tmp_path / "out")[0] == ["one\n\ntwo"]
    assert read(tmp_path / "notes", tmp_path / "out", strip=False)[0] == [" one\n\ntwo \n"]


def test_an_early_nul_does_not_make_a_file_utf16(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\0bcdefgh")
    assert read(tmp_path / "a.txt", tmp_path / "out")[0] == ["a\0bcdefgh"]


def test_an_input_with_no_records_is_counted(tmp_path):
    for name, data in {"a.jsonl": "", "b.json": "[]", "c.csv": "id,text\n", "d.txt": "kept"}.items():
        (tmp_path / name).write_text(data)
    assert read(tmp_path, tmp_path / "out") == (["kept"], {"input with no records": 3})


def test_parquet_and_arrow(tmp_path):
    table = pyarrow.Table.from_pylist([*RECORDS, {"id": 9, "text": None}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    for name, opener in ("file.arrow", pyarrow.ipc.new_file), ("stream.arrow", pyarrow.ipc.new_stream):
        with opener(tmp_path / name, table.schema) as writer:
            writer.write_table(table, 3)
    (tmp_path / "a.parquet.zst").write_bytes(zstandard.compress((tmp_path / "a.parquet").read_bytes()))
    for name in "a.parquet", "file.arrow", "stream.arrow", "a.parquet.zst":
        assert read(tmp_path / name, tmp_path / "out") == (TEXTS, {"blank": 1})
        with refuses(ValueError, name, "['id', 'text']", "body"):
            read(tmp_path / name, tmp_path / "out", text_field="body")
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with refuses(ValueError, name, "damaged"):
            read(tmp_path / name, tmp_path / "out")


@given(st.lists(st.text().filter(str.strip), min_size=1, max_size=5), st.integers(1, 40), st.sampled_from([None, 2]))
def test_an_array_is_read_alike_in_chunks_of_any_size(tmp_path_factory, values, chunk, indent):
    path = tmp_path_factory.mktemp("array") / "a.json"
    path.write_text(json.dumps([{"n": -1.5e-3, "ok": [True, None], "text": v} for v in values], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsons, "CHUNK", chunk)
        reader = documents.DocumentReader(documents.ReadOptions(strip=False), Encoder.for_tokenizer("bytes"))
        assert [
            fragment.text for document in reader.read(LocalFile.at(path)) for fragment in document.fragments
        ] == values


def test_which_field_is_the_text(tmp_path):
    records = [
        {"content": "no", "text": " text "},
        {"text": " ", "content": "content", "prompt": "no"},
        {
            "output": "7",
            "response": "6",
            "answer": "5",
            "input": " ",
            "instruction": "3",
            "question": " 2 ",
            "prompt": "1",
        },
        {"text": None},
        {"text": "", "answer": "\n"},
        {"text": "lone \ud83d here"},
    ]
    expected = ["text", "content", "1\n\n2\n\n3\n\n5\n\n6\n\n7", "lone \ufffd here"]
    for inputs in records, write_jsonl(tmp_path / "a.jsonl", records):
        assert read(inputs, tmp_path / "out") == (expected, {"blank": 2})
    assert read([{"text": "no", "body": "yes"}], tmp_path / "out", text_field="body")[0] == ["yes"]


@pytest.mark.parametrize(
    "line, reason",
    [
        (b'{"text": "cut', "broken JSON"),
        (b'{"text": 5}', "text is not a string"),
        (b'{"text": ["a"]}', "text is not a string"),
        (b'{"title": "a", "body": "b"}', "unknown schema"),
        (b'{"text": "caf\xe9"}', "invalid UTF-8"),
        (b'{"text": "a", "x": ' + b"[" * 300 + b"]" * 300 + b"}", "nested too deeply"),
        (b"[" * 900, "nested too deeply|broken JSON"),
        (b'{"text": "' + b"a" * 5000 + b'"}', "record too large"),
    ],
)
def test_a_bad_line_raises_with_its_number_or_is_counted(tmp_path, line, reason, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD", 1000)
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    with refuses(ValueError, "a.jsonl, line 3", "on_error", *["['title', 'body']"] * (b"title" in line)):
        read(path, tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
    found, skipped = read(path, tmp_path / "out", on_error="skip")
    assert found == ["a", "b"] and skipped in [{one: 1} for one in reason.split("|")]


@pytest.mark.parametrize(
    "name, data, place",
    [
        ("a.txt", b"fine\nfine\nbad \xff\n", "line 3"),
        ("a.txt", "no mark".encode("utf-16-le"), "byte-order mark"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }]', "line 3"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3"),
        ("a.json", b"[" * 10**6, "nested too deeply"),
        ("a.jsonl", b"[" * 10**6, "nested too deeply"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,"open\n3,c\n', "line 4"),
        ("a.csv", b"title,body\n1,a\n", "['title', 'body']"),
        ("a.csv", b"My report\nid,text\n1,a\n", "header seems to be line 2"),
        ("a.csv", b"Text,\n,\nid,text\n1,a\n", "header seems to be line 3"),
        ("a.csv", b"Content\nid;text\n1;a\n", "header seems to be line 2"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
    ids=range(13),
)
def test_errors_in_other_formats_name_the_line_or_cause(tmp_path, name, data, place):
    (tmp_path / name).write_bytes(data)
    with refuses(ValueError, name, place):
        read(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("lost", [1, 9, 40, -1, 10**6])
def test_a_truncated_archive(tmp_path, suffix, lost):
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(COMPRESSORS[suffix](CLEAN["a.jsonl"].encode())[:-lost])
    with refuses(ValueError, path.name, "line", "truncated"):
        read(path, tmp_path / "out")
    found, skipped = read([path, write_jsonl(tmp_path / "b.jsonl", RECORDS[:1])], tmp_path / "out", on_error="skip")
    assert found == [*TEXTS[: len(found) - 1], "plain"] and skipped == {
        "truncated or damaged archive (rest of file)": 1
    }


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
@pytest.mark.parametrize("padding", [4, 20_000])
def test_zero_padding_between_streams_loses_nothing(tmp_path, suffix, padding):
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(
        (COMPRESSORS[suffix](CLEAN["a.jsonl"].encode()) + bytes(padding)) * 2
    )
    assert read(path, tmp_path / "out") == (TEXTS * 2, {})


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_or_truncated_second_stream_is_an_error(tmp_path, suffix):
    stream = COMPRESSORS[suffix](CLEAN["a.jsonl"].encode())
    for second in stream[:2], stream[:-1], stream[:8] + b"\xff" * 30 + stream[38:]:
        (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(stream + second)
        with refuses(ValueError, path.name, "truncated or damaged"):
            read(path, tmp_path / "out")


@pytest.mark.parametrize("suffix", ["bz2", "xz"])
def test_other_bytes_after_the_last_stream_are_ignored(tmp_path, suffix):
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(COMPRESSORS[suffix](CLEAN["a.jsonl"].encode()) + b"a trailer")
    assert read(path, tmp_path / "out") == (TEXTS, {})


def test_a_long_text_file_with_a_late_fault_is_skipped_whole(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_bytes(b"word " * 500_000 + b"\xff")
    (tmp_path / "b.txt").write_text("good")
    assert read(tmp_path / "*.txt", tmp_path / "out", on_error="skip") == (
        ["good"],
        {"invalid UTF-8 (rest of file)": 1},
    )
    monkeypatch.setattr(fragments, "MAX_UNBROKEN", 10**6)
    with refuses(ValueError, "record 1", "too large"):
        read(iter(["a" * 2_000_000]), tmp_path / "out")


def test_folders_globs_and_iterables(tmp_path):
    for name in "sub/p10.txt", "sub/p2.md", "a.TXT", ".hidden.txt", "image.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for _ in range(2):  # its own output is no input
        assert read(tmp_path, tmp_path / "out") == (["a.TXT", "sub/p2.md", "sub/p10.txt"], {"file of unknown type": 1})
    assert read([tmp_path / "sub/p10.txt", f"{tmp_path}/**/p*"], tmp_path / "out")[0] == ["sub/p10.txt", "sub/p2.md"]
    assert read((tmp_path / "sub").glob("*.md"), tmp_path / "out")[0] == ["sub/p2.md"]
    assert read(["two words", "three"], tmp_path / "out")[0] == ["two words", "three"]
    for missing in ["my notes.txt"], ["data"], "no such folder", tmp_path / "*.csv":
        with refuses(FileNotFoundError):
            read(missing, tmp_path / "out")
    with refuses(ValueError, "no documents", "'blank': 2"):
        read(iter(["", " "]), tmp_path / "out")


def test_a_hugging_face_dataset_is_streamed(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "dataset").mkdir()
    write_jsonl(folder / "stories.jsonl", RECORDS)
    write_jsonl(folder / "other.jsonl", [{"text": "other"}])
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("other", "stories"))
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    arguments = "prepare", f"hf://datasets/{folder}", "--tokenizer", "bytes", "--out", tmp_path / "out", "--config"
    failed, passed = command(*arguments, "nope"), command(*arguments, "stories", "--max-documents", 3)
    assert failed.returncode == 1 and "stories" in failed.stderr and "Traceback" not in failed.stderr
    assert passed.returncode == 0, passed.stderr
    assert texts_in(tmp_path / "out") == TEXTS[:3]
