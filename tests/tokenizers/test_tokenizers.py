import base64
import json
import shutil
import sysconfig
from pathlib import Path

import pytest
import tiktoken
import tiktoken.load
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken_ext import openai_public

import fastloader as fl
from chat_helpers import CONTROLS, TEMPLATE, reply, shown, user, write_tokenizer
from fastloader.errors import MissingFileError
from fastloader.text import fragments
from fastloader.text.encoding import Encoder
from fastloader.tokenizers import hub, load_tokenizer, ranks
from helpers import CHAT_MODEL, command, free_port, refuses

PARTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "B",
    "'s",
    "'LL",
    "12",
    "345",
    ".",
    "/",
    "é",
    "中",
    "🙂",
    "\xa0",
    "\x1c",
    "\x85",
]
texts = st.text() | st.lists(st.sampled_from([*PARTS, "<|endoftext|>"]), max_size=60).map("".join)


@pytest.fixture(scope="module")
def gpt2():
    """The reference encoding, built by tiktoken's own code from files with the hashes that it pins."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        files = {"vocab.bpe": "merges.txt", "encoder.json": "vocab.json"}
        patch.setattr(
            tiktoken.load,
            "read_file",
            lambda url: hub.fetch("openai-community/gpt2", files[url.split("/")[-1]]).read_bytes(),
        )
        return tiktoken.Encoding(**openai_public.gpt2())


def rank_file(path, mergeable):
    path.write_bytes(b"".join(b"%s %d\r\n" % (base64.b64encode(word), rank) for word, rank in mergeable.items()))
    return path


@settings(max_examples=400)
@given(texts)
def test_gpt2_gives_tiktokens_ids(gpt2, text):
    tokenizer = load_tokenizer("gpt2")
    assert (
        tokenizer.encode([text])[0].tolist() == tokenizer.encoding.encode_ordinary(text) == gpt2.encode_ordinary(text)
    )
    assert tokenizer.decode(gpt2.encode_ordinary(text)) == text


def test_gpt2_gives_tiktokens_ids_for_every_code_point(gpt2):
    points = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000 and not 0x40000 < point < 0xE0000]
    chunks = ["".join(f"a{c}1{c}'s {c}" for c in points[at : at + 4096]) for at in range(0, len(points), 4096)]
    assert [ids.tolist() for ids in load_tokenizer("gpt2").encode(chunks)] == gpt2.encode_ordinary_batch(chunks)


def test_prepare_gives_tiktokens_ids_on_real_text(gpt2, tmp_path):
    library = Path(sysconfig.get_path("stdlib"))
    sources = [path.read_text() for path in sorted(library.glob("[a-m]*.py"))]
    sources += ["".join(sources), "a <|endoftext|> b", "lone \ud800 surrogate"]
    manifest = fl.prepare(iter(sources), tmp_path, val=0, test=0)
    corpus = fl.open_corpus(tmp_path)
    assert (manifest.dtype, manifest.eos_id) == ("uint16", 50256)
    for i, text in enumerate(sources):
        assert corpus.document(i).tolist() == [*gpt2.encode_ordinary(text.strip()), 50256]


@pytest.fixture(scope="module")
def names(gpt2, tmp_path_factory):
    """A tokenizer for each splitting pattern, and one that marks the start of every text."""
    path = rank_file(tmp_path_factory.mktemp("ranks") / "ranks.tiktoken", gpt2._mergeable_ranks)
    return ["gpt2", "bytes", CHAT_MODEL, "google-t5/t5-small", f"{path}:cl100k_base", f"{path}:o200k_base"]


@pytest.mark.parametrize("which", range(6))
@given(texts, st.integers(1, 9))
def test_cutting_a_document_does_not_change_its_ids(names, which, text, block):
    encoder, text = Encoder.for_tokenizer(names[which]), text + "x" * 70  # no cut is made near the end
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fragments, "FRAGMENT_CHARACTERS", 3)
        blocks = [text[at : at + block] for at in range(0, len(text), block)]
        cut = list(fragments.split_document(blocks, True, encoder.can_cut))
        assert cut == list(fragments.split_document([text], True, encoder.can_cut))
    assert "".join(fragment.text for fragment in cut) == text.strip()
    if cut:
        assert encoder.encode(cut)[0].tolist() == [*encoder.load().encode([text.strip()])[0], encoder.eos_id]


@pytest.mark.parametrize("which", [0, 2, 4, 5])
def test_a_million_spaces_or_letters(names, which, tmp_path, capfd):
    given_ = ["x" + " " * 10**6 + "y", "a" * 10**6, "x" + "\n" * 10**6 + "y"]
    fl.prepare(iter(given_), tmp_path, tokenizer=names[which], val=0, test=0)
    corpus = fl.open_corpus(tmp_path)
    assert [corpus.decode(corpus.document(i)[:-1]) for i in range(3)] == given_
    assert "panic" not in capfd.readouterr().err


def test_the_workaround_for_tiktokens_panic_gives_the_same_ids(gpt2):
    text = "Hello," + " " * 120_000 + "world's\n\n end \n"
    assert ranks.Tiktoken.encode(load_tokenizer("gpt2"), [text])[0].tolist() == gpt2.encode_ordinary(text)


@pytest.mark.parametrize("name", ["r50k_base", "p50k_base", "cl100k_base", "o200k_base"])
def test_patterns_and_end_tokens_are_tiktokens(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **options: {})
    known = getattr(openai_public, name)()
    assert ranks.FAMILIES[name][::2] == (known["pat_str"], known["special_tokens"]["<|endoftext|>"])


def test_rank_files_and_the_narrowest_dtype(gpt2, tmp_path, caplog):
    whole = load_tokenizer(rank_file(tmp_path / "mine.tiktoken", gpt2._mergeable_ranks))
    assert whole.encode(["Hello there"])[0].tolist() == gpt2.encode_ordinary("Hello there") and whole.eos_id == 50256
    wide = rank_file(tmp_path / "wide.tiktoken", {**{bytes([i]): i for i in range(256)}, b"ab": 70_000})
    with refuses(ValueError, "model's tokenizer.json", "Only if", "wide.tiktoken:NAME"):
        load_tokenizer(wide)
    assert fl.prepare(iter(["ab"]), tmp_path / "out", tokenizer=f"{wide}:gpt2", val=0, test=0).dtype == "uint32"
    assert fl.open_corpus(tmp_path / "out").document(0).tolist() == [70_000, 70_001]
    assert caplog.text.count("is not the vocabulary of gpt2") == 1


def test_tiktoken_names_download_or_say_what_to_pass(gpt2, tmp_path, monkeypatch):
    def unreachable(url):
        raise ConnectionError(url)

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr(tiktoken.load, "read_file", unreachable)
    with refuses(FileNotFoundError, "cl100k_base", "bytes"):
        load_tokenizer("cl100k_base")
    data = rank_file(tmp_path / "r", gpt2._mergeable_ranks).read_bytes()
    monkeypatch.setattr(tiktoken.load, "read_file", lambda url: data)
    assert load_tokenizer("r50k_base").encode(["Hello"])[0].tolist() == [15496]


def test_a_tokenizer_folder_that_does_not_exist_is_named(tmp_path, monkeypatch):
    def not_on_the_hub(repository, filename):
        raise MissingFileError("Check the name.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastloader.tokenizers.huggingface.fetch", not_on_the_hub)
    for name in "mine", "models/mine", "runs/1/mine", "mine/", "./mine":
        with refuses(FileNotFoundError, str(tmp_path / name)):
            load_tokenizer(name)


def test_tokens_that_only_the_config_defines(tmp_path, caplog):
    added = {256: "<s>", 259: "<a>", 260: "<end>", 265: "<u>", 257: "<taken>"}
    decoder = {i: {"content": text, "special": True} for i, text in added.items()}
    before = load_tokenizer(write_tokenizer(tmp_path / "plain", [*CONTROLS[:2], "<x>"]))
    folder = write_tokenizer(tmp_path / "more", [*CONTROLS[:2], "<x>"], added_tokens_decoder=decoder, eos_token="<end>")
    record = {"messages": [user("q"), reply("a")]}
    manifest = fl.prepare(
        [record], tmp_path / "out", tokenizer=folder, chat=True, chat_template=TEMPLATE, val=0, test=0
    )
    ids = (corpus := fl.open_corpus(tmp_path / "out")).document(0)
    assert ids[ids > 255].tolist() == [265, 260, 259, 260] and shown(corpus) == ["<u>q<end><a>«a<end>»"]
    assert (manifest.vocab_size, manifest.eos_id) == (266, 260) and "'<taken>' the id 257" in caplog.text
    assert (manifest.vocabulary, load_tokenizer(folder).digest) == (before.vocabulary, before.digest)  # as stored


def test_offline_a_missing_vocabulary_fails_with_no_retries(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    (tmp_path / "a.txt").write_text("some text")
    result = command("prepare", tmp_path / "a.txt", "--out", tmp_path / "out")
    assert result.returncode == 1 and "--tokenizer bytes" in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_tokenizer_json_neither_truncates_nor_parses_special_tokens(tmp_path):
    definition = json.loads(hub.fetch(CHAT_MODEL, "tokenizer.json").read_text())
    definition["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    text = "one two three four five <|im_end|> six"
    fl.prepare(iter([text]), tmp_path / "out", tokenizer=tmp_path / "tokenizer.json", val=0, test=0, bos=True)
    ids = (corpus := fl.open_corpus(tmp_path / "out")).document(0)
    assert corpus.decode(ids) == f"<|endoftext|>{text}<|endoftext|>" and 2 not in ids
    shutil.copy(hub.fetch(CHAT_MODEL, "tokenizer_config.json"), tmp_path)
    assert load_tokenizer(tmp_path).eos_id == 2
    assert Encoder.for_tokenizer(tmp_path, eos_token="<|im_start|>").eos_id == 1
    with refuses(ValueError, "<nope>"):
        Encoder.for_tokenizer(tmp_path, eos_token="<nope>")
    with refuses(FileNotFoundError, "missing.json"):
        load_tokenizer(str(tmp_path / "missing.json"))
