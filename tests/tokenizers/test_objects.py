"""`tokenizer=` takes the objects of other libraries, and a corpus keeps them."""

import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
import tiktoken
import tokenizers

import fastloader as fl
from chat_helpers import CONTROLS, TEMPLATE, reply, shown, user, write_tokenizer
from fastloader.corpus import recorded_tokenizer
from fastloader.tokenizers import load_tokenizer
from helpers import prepare_bytes, refuses
from token_files import documents

TEXTS, ALL = ["abab caf\xe9 $1", "ab </s> b"], {"val": 0, "test": 0}


def encoding(**specials):
    ranks = {bytes([i]): i for i in range(256)} | {b"ab": 256, b"b ": 257}
    return tiktoken.Encoding("own", pat_str=r"[$]|(\w)+ ?|\s+|.", mergeable_ranks=ranks, special_tokens=specials)


@pytest.fixture(params=["tiktoken", "tokenizers"])
def own(request, tmp_path):
    """An object, and another way to encode a text with it."""
    if request.param == "tiktoken":
        return (made := encoding(**{"<s>": 299, "</s>": 300})), made.encode_ordinary
    path = write_tokenizer(tmp_path / "own", CONTROLS) / "tokenizer.json"
    return tokenizers.Tokenizer.from_file(str(path)), lambda text: load_tokenizer(path).encode([text])[0].tolist()


def test_a_moved_corpus_encodes_and_decodes(own, tmp_path):
    tokenizer, encode = own
    manifest = fl.prepare(iter(TEXTS), tmp_path / "a", tokenizer=tokenizer, bos=True, **ALL)
    fl.write_corpus(tmp_path / "written", [encode(TEXTS[0])], tokenizer=tokenizer)
    stream = pickle.dumps(fl.TokenizedDocuments([{"text": text} for text in TEXTS], tokenizer=tokenizer, bos=True))
    shutil.move(tmp_path / "a", tmp_path / "b")
    recorded_tokenizer._loaded.clear()
    corpus, expected = fl.open_corpus(tmp_path / "b"), [[manifest.bos_id, *encode(t), manifest.eos_id] for t in TEXTS]
    assert documents(corpus) == expected and corpus.decode(expected[0]) == f"<s>{TEXTS[0]}</s>"
    assert corpus.select([1]).encode(TEXTS[1]).tolist() == encode(TEXTS[1]) and corpus.vocab_size == manifest.vocab_size
    assert fl.concatenate([fl.open_corpus(tmp_path / "written"), corpus]).decode(encode("ab")) == "ab"
    recorded_tokenizer._loaded.clear()
    assert [ids.tolist() for ids in pickle.loads(stream)] == expected
    recorded_tokenizer._loaded.clear()
    shutil.rmtree(next((tmp_path / "b").glob("tokenizer-*")))
    with refuses(FileNotFoundError, "lacks the files", "tokenizer="):
        corpus.decode([1])
    opened = pickle.dumps(fl.open_corpus(tmp_path / "b", tokenizer=tokenizer))
    recorded_tokenizer._loaded.clear()
    assert pickle.loads(opened).decode(encode("ab")) == "ab"


def test_start_and_end_tokens_are_named(tmp_path):
    bare, named = encoding(GO=258, STOP=259), {"bos_token": "GO", "eos_token": "STOP"}
    for options, words in [
        ({}, "does not define an end token"),
        ({"eos_token": "STOP", "bos": True}, "bos_token="),
        (named | {"bos_token": "<s>"}, "has no token '<s>'"),
    ]:
        with refuses(ValueError, words):
            fl.prepare(iter(TEXTS), tmp_path, tokenizer=bare, **options)
        with refuses(ValueError, words):
            fl.TokenizedDocuments(iter(TEXTS), tokenizer=bare, **options)
    long = "a" + " " * 100_000 + "$ab"
    fl.prepare([{"text": long}], tmp_path, tokenizer=bare, **named, **ALL)
    corpus, expected = fl.open_corpus(tmp_path), [[258, *bare.encode_ordinary(long), 259]]
    assert documents(corpus) == expected and (corpus.bos_id, corpus.eos_id) == (258, 259)
    assert [ids.tolist() for ids in fl.TokenizedDocuments([{"text": long}], tokenizer=bare, **named)] == expected
    for options in {"tokenizer": object()}, {"bos_token": 1}, {"bos": "GO"}:
        with refuses(TypeError, *options):
            fl.prepare(iter(TEXTS), tmp_path / "other", **options)


def test_with_chat_the_start_token_is_the_templates(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(write_tokenizer(tmp_path / "own", CONTROLS) / "tokenizer.json"))
    records, options = (
        [{"messages": [user("q"), reply("r")]}],
        {"tokenizer": tokenizer, "chat": True, "bos_token": "<s>"},
    )
    with refuses(ValueError, "does not read it"):
        fl.prepare(records, tmp_path / "out", chat_template=TEMPLATE, **options)
    fl.prepare(records, tmp_path / "out", chat_template="{{ bos_token }}" + TEMPLATE, **options, **ALL)
    assert shown(fl.open_corpus(tmp_path / "out")) == ["<s><u>q<end><a>«r<end>»"]


@pytest.mark.slow
def test_a_transformers_tokenizer_as_it_has_been_edited(tmp_path):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("'<|im_end|>'", "eos_token")
    messages = [user("What is 12345?"), reply("A number.")]
    (source := tmp_path / "a.txt").write_text(messages[0]["content"])
    plain = fl.prepare(source, tmp_path / "plain", tokenizer=tokenizer, **ALL)
    tokenizer("a b c", truncation=True, max_length=2)  # changes its backend
    assert fl.prepare(source, tmp_path / "plain", tokenizer=tokenizer, **ALL) == plain
    fl.prepare([{"messages": messages}], tmp_path / "chat", tokenizer=tokenizer, chat=True, **ALL)
    recorded_tokenizer._loaded.clear()
    corpus = fl.open_corpus(tmp_path / "chat")
    assert documents(corpus) == [tokenizer.apply_chat_template(messages, return_dict=False)]
    assert shown(corpus)[0].endswith("«A number.<done>»\n")
    assert (corpus.vocab_size, plain.eos_id) == (len(tokenizer), tokenizer.eos_token_id)


def test_vocab_size_and_encode_need_a_tokenizer_and_yield_to_a_subclass():
    @dataclasses.dataclass
    class Own(fl.Corpus):
        vocab_size: int
        encode: str

    corpus = fl.Corpus.from_arrays(np.arange(4))
    assert corpus.vocab_size is None and vars(Own(7, "mine")) == {"vocab_size": 7, "encode": "mine"}
    with refuses(ValueError, "tokenizer="):
        corpus.encode("a")


def test_a_manifest_prints_a_summary(tmp_path):
    manifest = prepare_bytes(iter(["a" * 999, "b", " ", "\ud800"]), tmp_path, val=0)
    assert repr(manifest) == (
        "<Manifest: train 2 documents, 1,002 tokens; test 1 documents, 4 tokens; uint16 of bytes; 1 skipped; 1 altered>"
    )
    assert fl.open_corpus(tmp_path / "test").encode("\ud800").tolist() == [0xEF, 0xBF, 0xBD]


def test_a_template_that_reads_an_unnamed_token_is_reported(tmp_path, caplog):
    tokenizer = tokenizers.Tokenizer.from_file(str(write_tokenizer(tmp_path / "own", CONTROLS) / "tokenizer.json"))
    records = [{"messages": [user("q"), reply("r")]}]
    options = {"tokenizer": tokenizer, "chat": True, "chat_template": "{{ bos_token }}" + TEMPLATE, **ALL}
    fl.prepare(records, tmp_path / "named", bos_token="<s>", **options)
    assert "left empty" not in caplog.text
    fl.prepare(records, tmp_path / "unnamed", **options)
    assert "reads bos_token" in caplog.text and "bos_token= (--bos-token)" in caplog.text


def small(model, tokens="</s> a b"):
    model = model | {"vocab": {token: i for i, token in enumerate(tokens.split())}}
    definition = {"version": "1.0", "added_tokens": [], "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def test_a_tokenizer_that_cannot_encode_all_text_is_reported(tmp_path, caplog):
    bpe, words = {"type": "BPE", "merges": []}, {"type": "WordLevel", "unk_token": "?"}
    options = {"eos_token": "</s>", "overwrite": True, **ALL}
    for model in bpe | {"unk_token": "?"}, words:
        fl.prepare([{"text": "a c"}], tmp_path, tokenizer=small(model, "</s> a ?"), **options)
        assert documents(fl.open_corpus(tmp_path)) == [[1, 2, 0]]
    assert "leaves out" not in caplog.text
    fl.prepare([{"text": "a c"}], tmp_path, tokenizer=small(bpe), **options)
    assert "leaves out the characters that it has no token for, such as 'cdefghijkl'" in caplog.text
    with refuses(ValueError, "unk_token"):
        fl.prepare([{"text": "a c"}], tmp_path, tokenizer=small(words), **options)
    with refuses(ValueError, "<tokenizers.Tokenizer>"):
        fl.prepare([{"text": "a"}], tmp_path, tokenizer=small(bpe, ""), **options)


def test_a_freshly_trained_byte_level_tokenizer(tmp_path, caplog):
    if not hasattr(tokenizers, "ByteLevelBPETokenizer"):
        pytest.skip("this version of tokenizers has no ByteLevelBPETokenizer")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS, special_tokens=["</s>"], show_progress=False)
    fl.prepare([{"text": TEXTS[0]}], tmp_path, tokenizer=tokenizer, **ALL)
    assert documents(fl.open_corpus(tmp_path)) == [[*tokenizer.encode(TEXTS[0]).ids, 0]]
    assert "leaves out" not in caplog.text
