"""What `inspect`, `describe()` and `repr` show."""

import dataclasses
import json
import re
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import fastloader as fl
from fastloader.cli import main
from fastloader.corpus.extents import Extents
from helpers import DATA, Numbers, counting, documents_of


@pytest.fixture
def inspect(capsys):
    def call(*args, status=0):
        assert main(["inspect", *map(str, args)]) == status
        return capsys.readouterr()[status]

    return call


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    records = [{"text": "x" * n, "score": n / 2} for n in (3, 9, 40)]
    fl.prepare(records, out := tmp_path_factory.mktemp("data"), tokenizer="bytes", keep=["score"], val=0, test=0)
    return out


class Counting(fl.Corpus):
    n_tokens, dtype, doc_len, n_bytes, columns = 100, np.int32, 10, "mine", "mine too"

    def tokens(self, start, stop):
        return np.arange(start, stop)


def test_describe_shows_what_inspect_does(folder, inspect):
    for path in folder / "train", DATA / "v2/sharded/train", DATA / "v1/masked/train":
        report = fl.open_corpus(path).describe()
        assert f"{report}\n" == f"{report!r}\n" == inspect(path) and report == json.loads(inspect(path, "--json"))
    assert "columns    score: kept, per document" in inspect(folder)


def test_describe_takes_any_corpus(folder):
    corpus = fl.open_corpus(folder / "train").attach({"ids": np.zeros((55, 4), np.uint16)}, per="input")
    report = corpus.select([2, 0]).describe()
    assert [report[key] for key in ("format", "n_tokens", "n_documents", "n_bytes")] == ["fastloader", 45, 2, 43]
    assert re.search(
        r"score: kept, per document\n +ids: uint16\[4\] per input\n +lengths +min 4, .* max 41", str(report)
    )
    assert "in memory, int32" in (text := str(counting(9).describe())) and "not known: pass eos_id=" in text
    assert re.search(r"a subclass, int32\n.*\n +tokens +100\n +documents +10\n +lengths", str(Counting().describe()))


def test_inspect_shows_the_columns_that_were_stored_with_a_corpus(folder, tmp_path, inspect):
    columns = {"pair": np.array([[1, 2], [0.5, np.nan], [3, 4]], jnp.bfloat16), "label": np.array([7, 8, 9])}
    fl.write_corpus(tmp_path, fl.open_corpus(folder / "train").attach(columns, per="document"))
    assert "pair: bfloat16[2] per document" in inspect(tmp_path, "--verify")
    shown = json.loads(inspect(tmp_path / "train", "--document", 1, "--json"))["document"]["columns"]
    assert shown == {"score": 4.5, "pair": [0.5, None], "label": 8}


def test_a_subclass_may_have_its_own_describe():
    @dataclasses.dataclass
    class Own(Counting):
        describe: str

    with pytest.raises(TypeError):
        Own()
    assert Own("text").describe == "text"


def test_inspect_takes_a_folder_of_annotations(tmp_path, inspect, remote):
    shutil.copytree(DATA / "annotations-v1/input", remote.folder, dirs_exist_ok=True)
    corpus, files = fl.open_corpus(DATA / "v2/sharded/train"), sorted((remote.folder / "columns").iterdir())
    text, size = inspect(remote.folder, "--verify"), sum(path.stat().st_size for path in files)
    assert f"{corpus.n_tokens:,} tokens in {corpus.n_documents} documents" in text and f"{size:,} bytes in 2" in text
    assert all(words in text for words in ("name='echo', seq_len=8", "pair: uint16[2] per input", "4 checksums match"))
    remote.upload()
    options = [f"--storage-option={name}={value}" for name, value in remote.options.items() if isinstance(value, str)]
    assert json.loads(inspect(remote.url, "--json", *options))["columns"]["half"]["dtype"] == "bfloat16"
    assert "Leave out --seq-len" in inspect(remote.folder, "--seq-len", 8, status=1)
    files[0].write_bytes(files[0].read_bytes()[::-1])
    assert files[0].name in inspect(remote.folder, "--verify", status=1)
    (tmp_path / "annotations.json").write_text('{"images": []}')
    assert "damaged" not in inspect(tmp_path, status=1)
    (tmp_path / "half/.annotating").mkdir(parents=True)
    assert "unfinished" in inspect(tmp_path / "half", status=1)


def test_a_corpus_prints_one_line_and_reads_no_token(folder, tmp_path):
    np.arange(300, 400, dtype=np.uint16).tofile(tmp_path / "bare.bin")
    prepared, bare = fl.open_corpus(folder / "train"), fl.open_corpus(tmp_path / "bare.bin")
    with mock.patch.object(Extents, "read", side_effect=AssertionError):
        assert repr(prepared) == (
            f"<Corpus {folder}/train.bin: 55 tokens of uint16, 3 documents, eos_id=256, tokenizer 'bytes', "
            "columns ['score']>"
        )
        assert repr(bare).endswith("bare.bin: 100 tokens of uint16>")
        assert repr(counting(9, eos_id=3)) == "<Corpus the in-memory corpus: 9 tokens of int32, eos_id=3>"
        assert repr(documents_of([4], np.ones(4, bool))).endswith("1 document, a loss mask>")
        assert repr(Counting()) == "<Corpus the Counting: 100 tokens of int32>"
    bare.eos_id = 349  # which is refused once anything has asked for the documents
    assert bare.n_documents == 2


def test_a_sampler_prints_its_tree():
    corpus, epochs = documents_of([5, 9, 30]), mock.Mock(side_effect=lambda e: fl.Packed(corpus, 8, seed=e))
    sources = {"web": fl.Packed(corpus, 8, seed=3), "new": fl.PerEpoch(epochs)}
    rows = fl.Map(fl.Mix(sources, {"web": 3, "new": 1}), lambda rows, keys: rows, name="same")
    with mock.patch.object(Extents, "read", side_effect=AssertionError):
        lines = repr(rows).replace(repr(corpus), "CORPUS").splitlines()
    assert lines[0] == "Map(name='same')" and re.fullmatch(r"  Mix\(weights .*web.*\)", lines[1])
    assert lines[2:5] == [
        "    web: Packed(seq_len=8, seed=3, overflow='split'), 6 rows an epoch, from CORPUS",
        "    new: PerEpoch(), 6 rows an epoch",
        "      Packed(seq_len=8, overflow='split'), 6 rows an epoch, from CORPUS",
    ]
    assert lines[5].startswith("  fields: inputs int32[8], ") and lines[5].endswith("source int32")
    assert epochs.call_count == 1
    many = fl.Mix({f"s{i}": sources["web"] for i in range(100)}, {f"s{i}": 1 for i in range(100)})
    assert "... and 92 more" in repr(many) and len(repr(many)) < 2000


def test_wrappers_print_what_they_add_or_leave_out():
    rows = fl.Columns(fl.Exclude(fl.Packed(documents_of([5, 3]), 8), [1]), ["_document"])
    assert repr(rows).splitlines()[:2] == ["Columns({'_document'})", "  Exclude(1 document from row 0)"]
    assert "1 row an epoch" in repr(rows)


@pytest.mark.parametrize("option, kind", [("prompts", "prompts"), ("preferences", "preference pairs")])
def test_summaries_say_what_a_corpus_was_prepared_as(tmp_path, option, kind):
    record = {"prompt": "a", **({"completion": "b"} if option == "prompts" else {"chosen": "b", "rejected": "c"})}
    options = {option: True, "mask_prompt": option != "prompts"}
    fl.prepare([record], tmp_path, tokenizer="bytes", val=0, test=0, **options)
    corpus = fl.open_corpus(tmp_path)
    assert f"prepared as {kind}" in repr(corpus) and f"prepared as {kind}" in str(corpus.describe())
    assert "ids        eos_id=256, vocab_size=257" in str(corpus.describe())


def test_any_sampler_has_a_repr():
    class Own(Numbers):
        def __init__(self, width, password):
            self.width, self.password, self.fields = width, password, {"x": fl.Field((width,), np.uint8)}

    assert repr(Own(3, "secret")).startswith("Own(width=3)") and "secret" not in repr(Own(3, "secret"))
    assert repr(object.__new__(fl.Mix)) == "<Mix>" and repr(object.__new__(fl.Map)) == "<Map>"
