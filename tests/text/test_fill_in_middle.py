"""Every document that `fim=` cuts can be put back together, however it was read."""

import json
import os
import threading
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from chat_helpers import CONTROLS, write_tokenizer
from fastloader.cli import main
from fastloader.text import documents as reading
from fastloader.text import fragments
from helpers import files_in, refuses, small_tasks, texts_in, write_jsonl
from token_files import documents

MARKS, TOKENS = ("\1", "\2", "\3"), ("<P>", "<M>", "<S>")
TEXTS = [f"def f{i}(x):\n    return 'caf\xe9 \U0001f600' * {i}  # and so on" for i in range(1000)]


def parts(ids, marks):
    """The form of a document without its end token, and its ids in the order of the text."""
    prefix, middle, suffix = marks
    if ids[0] != prefix:
        return "whole", [ids]
    assert [ids.count(mark) for mark in marks] == [1, 1, 1]
    s, m = ids.index(suffix), ids.index(middle)
    return "suffix first" if s == 1 else "prefix first", [ids[1:s], ids[m + 1 :], ids[s + 1 : m]]


def restored(corpus):
    """For the byte tokenizer. Each part must be whole characters."""
    assert all(ids[-1] == 256 and 256 not in ids[1:-1] for ids in documents(corpus))
    cut = (parts(ids[corpus.bos_id is not None : -1], (1, 2, 3))[1] for ids in documents(corpus))
    return ["".join(bytes(part).decode() for part in own) for own in cut]


def test_forms_come_at_their_rates_and_cuts_fall_evenly(run):
    corpus = run(iter(TEXTS), tokenizer="bytes", fim=fl.FillInMiddle(*MARKS, rate=0.7, suffix_first=0.2))
    assert restored(corpus) == TEXTS and corpus.n_bytes == len("".join(TEXTS).encode()) and not corpus.has_loss_mask
    forms, cut = zip(*(parts(ids[:-1], (1, 2, 3)) for ids in documents(corpus)), strict=True)
    shares = [forms.count(form) / 1000 for form in ("whole", "suffix first", "prefix first")]
    assert shares == pytest.approx([0.3, 0.14 + 0.02, 0.56 - 0.02], abs=0.04)  # an empty prefix looks like the other
    sizes = np.sum([[len(part) for part in own] for own in cut if len(own) == 3 and own[0]], axis=0)
    assert sizes / sizes.sum() == pytest.approx([1 / 3] * 3, abs=0.05)
    assert run.manifest.settings["fim"]["rate"] == 0.7


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(st.text(st.sampled_from("ab \n\xe9\U0001f600"), max_size=300).map("x{}".format), min_size=1, max_size=8),
    st.booleans(),
)
def test_a_document_in_many_fragments_is_cut_as_if_it_were_one(tmp_path_factory, texts, bos):
    def prepared():
        options = {"tokenizer": "bytes", "strip": False, "bos": bos, "val": 0, "test": 0}
        fl.prepare(iter(texts), out := tmp_path_factory.mktemp("out"), fim=fl.FillInMiddle(*MARKS, rate=0.9), **options)
        return fl.open_corpus(out)

    whole = prepared()
    with mock.patch.object(fragments, "FRAGMENT_CHARACTERS", 4), mock.patch.object(reading, "FRAGMENT_CHARACTERS", 4):
        assert documents(prepared()) == documents(whole) and restored(whole) == texts


@pytest.mark.slow
def test_a_long_file_or_pipe(run, tmp_path):
    text, options = "\n".join(TEXTS * 20), {"tokenizer": "bytes", "fim": fl.FillInMiddle(*MARKS, rate=1)}
    (path := tmp_path / "a.txt").write_text(text)
    corpus = run(path, **options)
    assert restored(corpus) == [text]
    expected = documents(corpus)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    assert documents(run(pipe, **options)) == expected


@pytest.mark.slow
def test_only_the_seed_and_the_text_matter(tmp_path):
    def prepared(name, inputs, **options):
        options = {"tokenizer": "bytes", "fim": fl.FillInMiddle(*MARKS), "split_by": "hash", "val": 0.2} | options
        fl.prepare(inputs, tmp_path / name, **options)
        return sorted(texts_in(tmp_path / name))

    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:200])
    with small_tasks():
        first = prepared("one", path, workers=1)
        assert prepared("three", path, workers=3) == first and files_in(tmp_path / "one") == files_in(
            tmp_path / "three"
        )
    assert prepared("reversed", reversed(TEXTS[:200])) == first != prepared("seed", path, seed=1)
    prepared("plain", path, fim=None)
    assert restored(fl.open_corpus(tmp_path / "seed/val")) == restored(fl.open_corpus(tmp_path / "plain/val"))
    with refuses(FileExistsError):
        prepared("seed", path, seed=2)
    flags = "--tokenizer=bytes", "--split-by=hash", "--val=0.2", "--fim", *MARKS, "--fim-rate=0.5", "--seed=1"
    assert main(["prepare", str(path), "--out", str(tmp_path / "command"), *flags]) == 0
    assert texts_in(tmp_path / "command") == texts_in(tmp_path / "seed")


def edited(folder, edit):
    path = write_tokenizer(folder, [*CONTROLS, *TOKENS]) / "tokenizer.json"
    edit(definition := json.loads(path.read_text()))
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def test_a_tokenizer_that_adds_a_leading_space_adds_it_once(run, tmp_path):
    spaced = edited(tmp_path / "own", lambda own: own.update(normalizer={"type": "Prepend", "prepend": " "}))
    corpus = run(iter(TEXTS[:100]), tokenizer=spaced, fim=fl.FillInMiddle(*TOKENS, rate=1))
    joined = [[i for part in parts(ids[:-1], (263, 264, 265))[1] for i in part] for ids in documents(corpus)]
    assert list(map(corpus.decode, joined)) == [f" {text}" for text in TEXTS[:100]]


def test_text_that_becomes_one_of_the_tokens_is_not_cut(run, tmp_path):
    def loosen(definition):
        definition["added_tokens"][-1]["special"] = False

    texts, fim = ["a <S> b", "c <M> d"], fl.FillInMiddle(*TOKENS, rate=1)
    corpus = run(iter(texts), tokenizer=edited(tmp_path / "own", loosen), fim=fim)
    assert (
        corpus.decode(corpus.document(0)) == "a <S> b</s>"
        and parts(documents(corpus)[1], (263, 264, 265))[0] != "whole"
    )
    assert run.manifest.altered == {"places where text became the special token <S>": 1}


def test_refusals(run, chat):
    fim, text = fl.FillInMiddle(*CONTROLS[2:5]), [{"text": "a"}]
    for inputs, options, words in [
        (text, chat, "chat=True"),
        (text, {"mask_prompt": True}, "mask_prompt=True"),
        (text, {"prompts": True}, "prompts=True"),
        ([{"input_ids": [1, 2]}], {}, "fim= cannot apply"),
        (text, {"tokenizer": "bytes"}, "no such special token"),
        (text, {"fim": fl.FillInMiddle(*"abc")}, "no such special token"),
        (text, {"fim": fl.FillInMiddle("<u>", "<u>", "<a>")}, "three different"),
        (text, {"fim": fl.FillInMiddle("<u>", "</s>", "<a>")}, "end tokens"),
        (text, {"seed": -1}, "seed"),
    ]:
        with refuses(ValueError, words):
            run(inputs, **{"tokenizer": chat["tokenizer"], "fim": fim} | options)
    with refuses(TypeError, "fl.FillInMiddle"):
        run(text, tokenizer="bytes", fim=True)
    for kind, options in (ValueError, {"rate": 50}), (TypeError, {"suffix_first": "0.5"}), (TypeError, {"middle": 7}):
        with refuses(kind, *options):
            fl.FillInMiddle(**dict(zip(["prefix", "middle", "suffix"], TOKENS, strict=True)) | options)
