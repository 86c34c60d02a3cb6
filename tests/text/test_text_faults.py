"""Text is never dropped or guessed at without a word, and ordinary input draws no warning."""

import gzip
import json
import random
import zlib

import pyarrow
import pyarrow.parquet
import pytest

import fastloader as fl
from fastloader.cli import main
from fastloader.text import fragments
from fastloader.text.readers import arrow
from fastloader.tokenizers import load_tokenizer
from helpers import prepare_bytes, refuses, take, texts_in, through_json, write_jsonl
from text_files import CLEAN, TEXTS

PROSE = "Some words that are worth training on."


@pytest.fixture
def read(tmp_path, caplog):
    """Returns the documents. `caplog` then holds the warnings of this call alone."""

    def call(inputs, **options):
        caplog.clear()
        call.manifest = prepare_bytes(inputs, tmp_path / "out", val=0, test=0, overwrite=True, **options)
        return texts_in(tmp_path / "out")

    return call


def test_arguments_of_the_command_are_always_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["--out", "o", "--tokenizer", "bytes", "--val", "0", "--test", "0"]
    for missing in "My Drive/*", "some words":
        assert main(["prepare", missing, *arguments]) == 1 and missing in capsys.readouterr().err
    (tmp_path / "My Drive").mkdir()
    (tmp_path / "My Drive" / "a").write_text(PROSE)
    assert main(["prepare", "My Drive/*", *arguments]) == 0 and texts_in(tmp_path / "o") == [PROSE]


def test_a_completion_is_read_with_its_prompt(read, caplog):
    assert read([{"prompt": "2+2=", "completion": "4"}]) == ["2+2=\n\n4"] and not caplog.text


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "iterable"])
def test_unread_text_is_reported_with_its_share(tmp_path, read, caplog, kind):
    def saved(records):
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
            return tmp_path / "a.parquet"
        return write_jsonl(tmp_path / "a.jsonl", records) if kind == "jsonl" else records

    unread = {"chosen": "b" * 30, "instances": [{"output": "c" * 50}]}
    data = saved([{"prompt": "a" * 20, **unread}] * 300)
    read(data)
    assert len(caplog.records) == 1 and "80%" in caplog.text and "'instances' (50%), 'chosen' (30%)" in caplog.text
    assert read(data, text_field=["prompt", "chosen"])[0] == "a" * 20 + "\n\n" + "b" * 30 and not caplog.text
    read(data, keep=["chosen", "instances"])
    assert not caplog.text
    read(saved([{"text": PROSE, "context": PROSE[::-1] * (i > 300)} for i in range(600)]))
    assert "not read" in caplog.text
    web = {"id": "<urn:1>", "url": "http://example.com/a", "date": "2019-04-25 12:57:54", "dump": "CC-MAIN-2019"}
    read(saved([{"text": f"Question: {PROSE}", "instruction": PROSE, "meta": {"title": PROSE[::-1]}, **web}]))
    assert not caplog.text


def test_held_out_files_and_a_readme_draw_a_warning(tmp_path, read, caplog):
    (folder := tmp_path / "in").mkdir()
    for name in "train.jsonl", "test.jsonl", "README.md":
        write_jsonl(folder / name, [name])
    for inputs in folder, folder / "*":
        assert len(read(inputs)) == 3 and len(caplog.records) == 1 and "test.jsonl, README.md" in caplog.text
    for inputs in folder / "train*", sorted(folder.iterdir()):
        assert read(inputs) and not caplog.text
    (notes := tmp_path / "notes").mkdir()
    for name in "README.md", "train.md", "test.md", "a.md", "b.md", "c.md":
        (notes / name).write_text(PROSE)
    assert len(read(notes)) == 6 and not caplog.text


def test_a_saved_dataset_gives_its_listed_files(tmp_path, read, caplog):
    datasets = pytest.importorskip("datasets")
    splits = {
        name: datasets.Dataset.from_dict({"text": [f"{name} {i}" for i in range(4)]}) for name in ("train", "test")
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved" / "train").map(lambda row: {"text": "cached"})
    assert list((tmp_path / "saved" / "train").glob("cache-*"))
    for folder in tmp_path / "saved", tmp_path / "saved" / "train":
        assert read(folder) == list(splits["train"]["text"]) and not caplog.text
    assert read(tmp_path / "saved", split="test") == list(splits["test"]["text"])
    with refuses(ValueError, "['train', 'test']", "'dev'"):
        read(tmp_path / "saved", split="dev")


def test_records_under_another_name(tmp_path, read, caplog):
    (folder := tmp_path / "in").mkdir()
    (path := folder / "part-00000.gz").write_bytes(gzip.compress(CLEAN["a.jsonl"].encode()))
    (folder / "_SUCCESS").touch()
    assert len(read(path)) == 1 and "format='jsonl'" in caplog.text
    assert len(read(path, format="text")) == 1 and not caplog.text
    with refuses(FileNotFoundError, "format="):
        read(folder)
    assert read(folder, format="jsonl") == TEXTS and not caplog.text


def test_quotes_in_tsv_do_not_swallow_rows(tmp_path, read):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello there\n2\tplain\n3\tshe left."\n')
    with refuses(ValueError, "a.tsv, line 2", "format='tsv'", "format='csv'"):
        read(path)
    assert read(path, format="tsv") == ['"Hello there', "plain", 'she left."']
    assert read(path, format="csv") == ["Hello there\n2\tplain\n3\tshe left."]
    path.write_text('id\ttext\n1\t"Hi," she said\n')
    with refuses(ValueError, "a.tsv, line 2", "format='tsv'"):
        read(path)


@pytest.mark.parametrize("name, form", [("a.txt", "{}"), ("a.jsonl", '{{"text": "{}"}}'), ("a.csv", "id,text\n1,{}")])
def test_other_encodings(tmp_path, read, caplog, name, form):
    (path := tmp_path / name).write_text(form.format("café crème"), "latin-1")
    with refuses(ValueError, name, "0xe9", "encoding="):
        read(path)
    assert read(path, encoding="latin-1") == ["café crème"] and not caplog.text
    with refuses(ValueError, name, "0xe9 is not ascii"):
        read(path, encoding="ascii")
    path.write_text(form.format("café crème"), "utf-16-le")
    assert read(path, encoding="utf-16-le") == ["café crème"]
    path.write_text(form.format("café"), "utf-8-sig")
    assert read(path, encoding="latin-1") == ["café"] and not caplog.text
    path.write_text(form.format("café"), "utf-8")
    assert read(path, encoding="latin-1") == ["cafÃ©"] and "looks like UTF-8" in caplog.text


@pytest.mark.parametrize("line_end", ["。\n\n", "\n\n", "。"])
def test_a_long_text_with_no_spaces_is_prepared(tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(fragments, "FRAGMENT_CHARACTERS", 500)
    monkeypatch.setattr(fragments, "MAX_UNBROKEN", 2000)
    letters = random.Random(0)
    text = "".join("".join(letters.choices("中文字的一是", k=80)) + line_end for _ in range(100)).strip()
    (tmp_path / "a.txt").write_text(text)
    fl.prepare(tmp_path / "a.txt", tmp_path / "out", val=0, test=0)
    assert (
        fl.open_corpus(tmp_path / "out").document(0)[:-1].tolist() == load_tokenizer("gpt2").encode([text])[0].tolist()
    )


def test_a_document_is_not_cut_inside_a_token_that_holds_a_space(tmp_path, monkeypatch):
    monkeypatch.setattr(fragments, "FRAGMENT_CHARACTERS", 100)
    words = [*"<>/ab \n", "> ", "> <", "> </", "<eos>"]
    model = {
        "type": "BPE",
        "vocab": {p: i for i, p in enumerate(words)},
        "merges": [[">", " "], ["> ", "<"], ["> <", "/"]],
    }
    (path := tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    (tmp_path / "a.txt").write_text(text := ("<a> </a>" * 20 + "a b") * 20)
    fl.prepare(tmp_path / "a.txt", tmp_path / "out", tokenizer=path, eos_token="<eos>", val=0, test=0)
    assert fl.open_corpus(tmp_path / "out").document(0)[:-1].tolist() == load_tokenizer(path).encode([text])[0].tolist()


def test_text_that_becomes_a_special_token_or_is_replaced_is_counted(tmp_path, read, caplog):
    read(iter(["a </s> b </s>", "plain", "中"]), tokenizer="google-t5/t5-small")
    assert [(what.split()[-1], n) for what, n in read.manifest.altered.items()] == [("</s>", 2), ("<unk>", 1)]
    assert "2 places where text became the special token </s>" in caplog.text
    read(iter(["lone \ud83d", "<|endoftext|>"]), tokenizer="gpt2")
    assert list(read.manifest.altered.values()) == [1] and "lone surrogate" in caplog.text


def test_an_archive_that_expands_without_end_is_refused_early(tmp_path, read, monkeypatch):
    monkeypatch.setattr(arrow, "MAX_UNPACKED_BYTES", 1 << 20)
    member = zlib.compress(b"PAR1" + bytes(1 << 24), wbits=31)
    (path := tmp_path / "a.parquet.gz").write_bytes(member * 4000)  # 64 GB
    with refuses(ValueError, path.name, "limit", "Unpack"):
        read(path)


def test_links_that_dangle_or_loop(tmp_path, read):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.txt").write_text(PROSE)
    for name in "one", "two":
        (folder / name).symlink_to(folder)
    assert read(folder) == [PROSE]
    (folder / "b.txt").symlink_to(folder / "gone")
    for inputs in folder, folder / "*.txt", folder / "b.txt":
        with refuses(FileNotFoundError, "b.txt"):
            read(inputs)


def test_a_stream_refuses_other_inputs(tmp_path):
    paths = [write_jsonl(tmp_path / f"{i}.jsonl", [f"text {i:02}"]) for i in range(40)]
    running = iter(fl.TokenizedDocuments(tmp_path, tokenizer="bytes"))
    state = through_json(running.get_state())
    write_jsonl(tmp_path / "new", ["TEXT 01"]).replace(paths[1])
    with refuses(ValueError, "other data"):
        iter(fl.TokenizedDocuments(tmp_path, tokenizer="bytes")).set_state(state)
    with refuses(OSError, "1.jsonl changed"):
        take(running, 2)


def test_a_stream_warns_once(tmp_path, caplog):
    assert len(list(fl.TokenizedDocuments([{"prompt": "a", "chosen": "b" * 600_000}] * 5, tokenizer="bytes"))) == 5
    assert len(caplog.records) == 1 and "'chosen'" in caplog.text


@pytest.mark.parametrize("name", [*CLEAN, "a.parquet", "a.arrow", "a.jsonl.gz"])
def test_a_mutated_file_gives_documents_or_one_of_our_errors(tmp_path, name):
    path, table, chance = tmp_path / name, pyarrow.table({"text": TEXTS}), random.Random(0)
    if name == "a.parquet":
        pyarrow.parquet.write_table(table, path)
    elif name == "a.arrow":
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        path.write_bytes(CLEAN[name].encode() if name in CLEAN else gzip.compress(CLEAN["a.jsonl"].encode()))
    clean, refused = path.read_bytes(), 0
    for _ in range(100):
        at = chance.randrange(len(clean))
        path.write_bytes(
            clean[:at] + chance.randbytes(chance.randrange(3)) + clean[at + chance.choice([0, 1, 2, 999]) :]
        )
        try:
            documents = list(fl.TokenizedDocuments(path, tokenizer="bytes"))
            assert not name.endswith(".gz") or [bytes(d[:-1].tolist()).decode() for d in documents] == TEXTS
        except fl.FastloaderError:
            refused += 1
    assert refused > 10


def test_a_table_or_raw_lines_as_an_iterable(tmp_path, read, caplog):
    with refuses(TypeError, "DataFrame", "records"):
        read(pytest.importorskip("pandas").DataFrame({"text": ["a"]}))
    with write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]).open() as lines:
        assert read(lines) == ['{"text": "a"}'] and "looks like JSON" in caplog.text


def test_skipping_loses_no_more_than_it_must_and_names_lost_files(tmp_path, read, caplog):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n' + bytes(4096) + b'\n{"text": "b"}\n')
    assert read(path, on_error="skip") == ["a", "b"] and not caplog.text
    (other := tmp_path / "b.json").write_text('{"text": "cut\n{"text": "c"}\n')
    assert read([path, other], on_error="skip") == ["a", "b"]
    assert "b.json, line 1" in caplog.text and "format='jsonl'" in caplog.text
    assert read(other, on_error="skip", format="jsonl") == ["c"]


def test_joined_csv_files_and_a_tsv_of_one_column(tmp_path, read):
    (path := tmp_path / "a.csv").write_text("\ufeffid,text\n1,a\n" * 2)
    assert read(path) == ["a", "a"] and read.manifest.skipped == {"repeated header": 1}
    (path := tmp_path / "a.tsv").write_text('text\nHello, world\n"two\nlines"\n')
    assert read(path) == ["Hello, world", "two\nlines"]


def test_files_that_repeat_others_draw_a_warning(tmp_path, read, caplog):
    (tmp_path / "in" / "_temporary").mkdir(parents=True)
    for name in "a.jsonl", "_temporary/b.jsonl":
        write_jsonl(tmp_path / "in" / name, ["a"])
    (tmp_path / "in" / "a.jsonl.gz").write_bytes(gzip.compress(b'"a"'))
    assert read(tmp_path / "in") and "_temporary/b.jsonl, a.jsonl.gz" in caplog.text


def test_named_text_fields_may_be_nested_or_absent(tmp_path, read):
    records = [{"doc": {"body": "a"}, "title": "T"}, {"doc": {"body": "b"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for data in records, tmp_path / "a.parquet":
        assert read(data, text_field=["title", "doc.body"]) == ["T\n\na", "b"]


@pytest.mark.parametrize("sharded", [False, True])
def test_brackets_in_the_name_of_a_folder_are_not_a_pattern(tmp_path, sharded):
    (folder := tmp_path / "run [1]").mkdir()
    write_jsonl(folder / "a.jsonl", TEXTS)
    prepare_bytes(folder / "*.jsonl", folder / "out", sharded=sharded)
    assert texts_in(folder / "out") == TEXTS
    with refuses(ValueError, "train"):
        fl.open_corpus(folder / "out")
    with refuses(FileExistsError, "a.jsonl", "folder"):
        prepare_bytes(TEXTS, folder / "a.jsonl")
