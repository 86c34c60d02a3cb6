"""The shapes of fine-tuning records from every input format, `mask_prompt`, preference pairs and token ids."""

import json
import logging

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import fastloader as fl
from chat_helpers import TEMPLATE, call, reply, shown, user, written
from fastloader.cli import main
from fastloader.text import encoding
from helpers import refuses, small_tasks, splits_in

END = "<|endoftext|>"
QA = "<u>q<end><a>«a<end>»"
CALLS = '[{"name": "f"}]<u>q<end><a>«<call>f{"x": 1}<end>»<result>r<end><a>«a<end>»'
RESULT = {"role": "tool", "content": "r"}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


SHAPES = [
    ({"messages": [user("q"), reply("a")]}, QA),
    ({"messages": [user([{"type": "text", "text": "q"}]), reply([{"type": "text", "value": "a"}])]}, QA),
    ({"system": "s", "messages": [user("q"), reply("a", reasoning="t")]}, "system:s<end><u>q<end><a>«(t)a<end>»"),
    ({"messages": [user("q"), {"role": "gpt", "content": "a"}, user("q"), reply("a")]}, QA * 2),
    (
        {
            "tools": '[{"name": "f"}]',
            "messages": [
                user("q"),
                reply(None, tool_calls=[{"function": {"name": "f", "arguments": '{"x":1}'}}]),
                RESULT,
                reply("a"),
            ],
        },
        CALLS,
    ),
    (
        {
            "tools": [{"name": "f"}],
            "conversations": sharegpt(
                ("human", "q"),
                ("function_call", '{"name":"f","arguments":{"x":1}}'),
                ("observation", "r"),
                ("gpt", "a"),
            ),
        },
        CALLS,
    ),
    ({"instruction": "q", "input": "", "output": "a", "history": [["q", "a"]]}, QA * 2),
    ({"instruction": "q", "context": "c", "response": "a"}, "<u>q\n\nc<end><a>«a<end>»"),
    ({"prompt": "q", "completion": "a"}, QA),
    ({"question": "q", "answer": "a"}, QA),
    ({"prompt": [user("p"), reply("b"), user("q")], "completion": [reply("a")]}, "<u>p<end><a>b<end>" + QA),
    ({"system_prompt": "s", "query": "q", "response": "a"}, f"system:s<end>{QA}"),
    ({"conversation": [{"role": "prompter", "content": "q"}], "response": "a"}, QA),
    ({"messages": [user("q"), reply("no", train=False), user("q"), reply("a")]}, f"<u>q<end><a>no<end>{QA}"),
    ({"prompt": "\n\nHuman: q\n\nAssistant:", "completion": "a"}, QA),
    ({"prompt": [user("q")], "completion": [user("q"), reply("a")]}, QA),
    (
        {"functions": [{"name": "f"}], "messages": [user("q"), reply("a")]},
        '[{"type": "function", "function": {"name": "f"}}]' + QA,
    ),
]
SIDES = {"chosen": [user("q"), reply("a")], "rejected": [user("q"), reply("b")]}
PAIRS = [
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"instruction": "q", "input": "", "chosen": "a", "rejected": "b"},
    {"prompt": [user("q")], "chosen": [reply("a")], "rejected": [reply("b")]},
    {"conversations": sharegpt(("human", "q")), "chosen": sharegpt(("gpt", "a"))[0], "rejected": reply("b")},
    SIDES,
    {"prompt": "q", "messages": SIDES["chosen"], **SIDES},
    {"messages": SIDES["chosen"], **SIDES},
    {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow"])
def test_every_shape_from_every_format(run, chat, tmp_path, kind, caplog):
    def files(records):
        for i, record in enumerate(records):
            (folder := tmp_path / f"{len(records)}-{i}").mkdir()
            yield written(folder, [record], kind)

    assert shown(run(list(files([record for record, _ in SHAPES])), **chat)) == [text for _, text in SHAPES]
    assert shown(run(list(files(PAIRS)), **chat, preferences=True)) == [QA, "<u>q<end><a>«b<end>»"] * len(PAIRS)
    assert run.manifest.settings["preferences"] is True and not caplog.text


@pytest.mark.skipif(not hasattr(pyarrow, "json_"), reason="this PyArrow cannot write a JSON column")
def test_calls_from_parquet_have_no_nulls_of_other_rows(run, chat, tmp_path):
    records = [{"messages": [user("q"), reply("", tool_calls=[call("f", **a)])]} for a in ({"x": 1}, {"day": "Mon"})]
    expected = shown(run(written(tmp_path, records, "jsonl"), **chat))
    assert shown(run(written(tmp_path, records, "parquet"), **chat)) == expected
    texts = pyarrow.array([json.dumps(m) for record in records for m in record["messages"]], pyarrow.json_())
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2, 4], texts)})
    assert shown(run(written(tmp_path, table, "parquet"), **chat)) == expected

    class Dataset(list):
        features = None

    assert shown(run(Dataset(pyarrow.Table.from_pylist(records).to_pylist()), **chat)) == expected
    real_null = {"messages": [user("q"), reply("", tool_calls=[call("f", day=None)])]}
    assert '{"day": null}' in shown(run([real_null], **chat))[0]


@pytest.mark.parametrize(
    "record, words",
    [
        ({"messages": [user("q"), reply("a", weight=0.5)]}, "weight 0.5"),
        ({"messages": [user("q"), reply("a", weight=0)]}, "nothing to train on"),
        ({"messages": [user([{"type": "image"}]), reply("a")]}, "type 'image'"),
        ({"messages": [user("q"), reply("a")], "images": ["a.png"]}, "a.png"),
        ({"messages": [user("q"), reply("", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "'{x'"),
        ({"prompt": "q", "completion": " "}, "'completion' is empty"),
        ({"question": "q", "answer": 4}, "the int 4"),
        (PAIRS[0], "preferences=True"),
        ({"input_ids": [1]}, "remove chat=True"),
    ],
)
def test_bad_records(run, chat, tmp_path, record, words):
    path = written(tmp_path, [SHAPES[0][0], record], "jsonl")
    with refuses(ValueError, "records.jsonl, line 2", words):
        run(path, **chat)
    assert shown(run(path, **chat, on_error="skip")) == [QA] and sum(run.manifest.skipped.values()) == 1


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_unread_fields_and_missing_options_are_reported(run, chat, tmp_path, kind, caplog):
    with caplog.at_level(logging.WARNING):
        run(written(tmp_path, [{"question": "q", "answer": "a", "solution": "all the steps " * 9}], kind), **chat)
    assert "'solution'" in caplog.text
    for record, option in (SHAPES[0][0], "chat=True"), (SIDES, "preferences=True"):
        with refuses(ValueError, "unknown schema", option):
            run(written(tmp_path, [record], kind), tokenizer="bytes")


def test_mask_prompt_masks_the_text_that_would_be_prepared_anyway(run):
    records = [{"prompt": "2+2=", "completion": "4"}, {"instruction": " Add ", "input": "1, 2", "output": "It is 3.\n"}]
    for tokenizer in "bytes", "gpt2":
        plain = run(records, tokenizer=tokenizer, bos=True)
        expected = plain.tokens(0, plain.n_tokens).tolist()
        corpus = run(records, tokenizer=tokenizer, bos=True, mask_prompt=True)
        assert corpus.tokens(0, corpus.n_tokens).tolist() == expected
        assert shown(corpus) == [f"{END}2+2=\n\n«4{END}»", f"{END}Add\n\n1, 2\n\n«It is 3.{END}»"]


def test_mask_prompt_with_other_records(run):
    options = {"tokenizer": "bytes", "mask_prompt": True}
    assert shown(run([{"prompt": "Sky:", "completion": " blue"}], **options, strip=False)) == [f"Sky:« blue{END}»"]
    assert shown(run([{"a": "q", "b": "r"}], **options, text_field=["a", "b"])) == [f"q\n\n«r{END}»"]
    pair = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert shown(run([pair], **options, preferences=True)) == [f"The sky is« {c}{END}»" for c in ("blue", "black")]
    with refuses(ValueError, "chat=True"):
        run([SHAPES[4][0]], **options)


def test_what_a_template_adds_does_not_hide_unread_text(run, chat, caplog):
    wordy = "A long default system prompt. " * 20 + TEMPLATE
    run([{"question": "Why?", "answer": "42", "passage": "It is 42"}], **chat, chat_template=wordy)
    assert "'passage' (57%)" in caplog.text


@pytest.mark.parametrize(
    "chosen, rejected, prompt",
    [
        ("1+1=12", "1+1=13", "1+1="),
        ("2+2=4", "2+2=5", "2+2="),
        ("天空是蓝的", "天空是黑的", "天空是"),
        ("Yes!", "Yes?", "Yes"),
    ],
)
def test_an_inferred_prompt_never_ends_inside_a_word(run, chosen, rejected, prompt):
    options = {"tokenizer": "bytes", "mask_prompt": True, "preferences": True}
    texts = shown(run([{"chosen": chosen, "rejected": rejected}], **options))
    assert texts == [f"{prompt}«{side.removeprefix(prompt)}{END}»" for side in (chosen, rejected)]
    for sides in ("Sure thing", "Sorry, no"), ("Paris", "Parma"), ("Дом", "Дол"), ("Yes!", "Yesterday"):
        with refuses(ValueError, "no common prompt"):
            run([{"prompt": None, "chosen": sides[0], "rejected": sides[1]}], **options)


@pytest.mark.parametrize(
    "pair, words",
    [
        ({"prompt": "", "chosen": "I think yes", "rejected": "I think no"}, "prompt is blank"),
        ({"chosen": "I think yes", "rejected": "I think no"}, None),
        ({"prompt": "q", "chosen": "Yes\n", "rejected": "Yes"}, "the same text"),
        ({"prompt": "In French", "chosen": [user("q"), reply("a")], "rejected": [user("q"), reply("b")]}, "left out"),
        ({"prompt": "q ", "chosen": [user("q"), reply("a")], "rejected": [user("q"), reply("b")]}, None),
    ],
)
def test_doubtful_pairs_are_counted(run, pair, words):
    run([pair], tokenizer="bytes", mask_prompt=True, preferences=True)
    assert [(words in what, n) for what, n in run.manifest.altered.items()] == [(True, 1)] * bool(words)


def test_a_pair_learns_nothing_in_common_and_is_skipped_whole(run, chat):
    start = [user("p"), reply("same")]
    good = {name: start + side for name, side in SIDES.items()}
    bad = [PAIRS[0] | {"rejected": value} for value in ("", "a", [reply("b", weight=2)])]
    texts = shown(run([*bad, {"chosen": "a", "rejected": "b"}, good], **chat, preferences=True, on_error="skip"))
    assert texts == [f"<u>p<end><a>same<end><u>q<end><a>«{answer}<end>»" for answer in "ab"]
    assert run.manifest.splits["train"].n_skipped == 4


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("split_by", ["order", "hash"])
def test_no_split_separates_a_pair(tmp_path, split_by, sharded):
    records = [{"prompt": f"p{i % 31}", "chosen": f"c{i}", "rejected": f"r{i}"} for i in range(150)]
    options = {"tokenizer": "bytes", "mask_prompt": True, "preferences": True, "val": 0.13, "test": 0.21}
    with small_tasks():
        path = written(tmp_path, records, "jsonl")
        fl.prepare(path, tmp_path / "out", **options, split_by=split_by, sharded=sharded, max_documents=203)
    splits = [shown(corpus) for corpus in splits_in(tmp_path / "out")]
    pairs = [pair for texts in splits for pair in zip(texts[::2], texts[1::2], strict=True)]
    expected = [tuple(f"{r['prompt']}\n\n«{r[side]}{END}»" for side in SIDES) for r in records[:101]]
    assert sorted(pairs) == sorted(expected) and all(splits)
    if split_by == "hash":
        assert sum(len({text.split()[0] for text in texts}) for texts in splits) == 31
    else:
        with refuses(ValueError, "too few preference pairs"):
            fl.prepare(records[:2], tmp_path / "few", **options, sharded=sharded)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_ids_are_stored_without_padding_and_need_no_tokenizer(run, tmp_path, kind, monkeypatch, capsys):
    monkeypatch.setattr(encoding, "load_tokenizer", None)
    monkeypatch.setattr(encoding.Encoder, "load", None)
    records = [
        {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "labels": [-100, -100, 6, 7]},
        {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0], "labels": None},
    ]
    corpus, manifest = run(path := written(tmp_path, records, kind)), run.manifest
    assert [corpus.document(i).tolist() for i in range(2)] == [[5, 6, 7], [8, 9]]
    assert corpus.loss_mask(0, 5).tolist() == [False, True, True, True, True]
    assert (manifest.tokenizer, manifest.vocab_size, manifest.eos_id, manifest.dtype) == (None, None, None, "uint16")
    assert main(["prepare", str(path), "--preview", "1"]) == 0
    assert "[[5]]6 7" in capsys.readouterr().out


def test_ids_must_fit_a_tokenizer_that_is_passed(run):
    assert run([{"input_ids": [60_000]}]).document(0).tolist() == [60_000]
    with refuses(ValueError, "record 1", "60000", "'gpt2'"):
        run([{"input_ids": [60_000]}], tokenizer="gpt2")
    assert run([{"input_ids": [15496]}], tokenizer="gpt2").decode([15496]) == "Hello"
    assert run.manifest.tokenizer == "gpt2" and not run.manifest.has_loss_mask
    for record, options in ({"input_ids": [-1]}, {}), ({"input_ids": [1.5]}, {}), ({"input_ids": [1]}, {"bos": True}):
        with refuses(ValueError, "record 1", "input_ids"):
            run([record], **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("last", [{}, {"completion_mask": [0, 1]}])
def test_shards_of_ids_agree_on_dtype_and_mask(run, tmp_path, sharded, last):
    records = [{"input_ids": [i, 1]} for i in range(400)] + [{"input_ids": [70_000, 2], **last}]
    with small_tasks():
        corpus = run(written(tmp_path, records, "jsonl"), sharded=sharded)
    assert corpus.tokens(0, 802).tolist() == [i for record in records for i in record["input_ids"]]
    assert corpus.has_loss_mask == bool(last) == bool(list((tmp_path / "out").rglob("*.mask")))
    assert not last or corpus.loss_mask(0, 802).tolist() == [True] * 800 + [False, True]
    assert len(run.manifest.shards) > 1 or not sharded


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_text_beside_ids_is_read_as_text(run, tmp_path, kind, caplog):
    path = written(tmp_path, [{"text": "a", "input_ids": [1, 2], "labels": [-100, 2]}], kind)
    assert run(path, tokenizer="bytes").document(0).tolist() == [97, 256] and "text_field='input_ids'" in caplog.text
    assert run(path, text_field="input_ids").loss_mask(0, 2).tolist() == [False, True]


@pytest.mark.parametrize("padding", [0, 6000])
def test_text_and_ids_do_not_mix(run, tmp_path, padding):
    path = written(tmp_path, [{"text": "a" + " " * padding}, {"input_ids": [1]}], "jsonl")
    with small_tasks(), refuses(ValueError, "records.jsonl, line 2", "separately"):
        run(path, tokenizer="bytes", on_error="skip")


def test_records_that_would_teach_the_wrong_thing_are_refused_or_reported(tmp_path, caplog):
    def prepare(record, **options):
        caplog.clear()
        fl.prepare([record] * 2, tmp_path, tokenizer="bytes", val=0, test=0, overwrite=True, **options)
        return fl.open_corpus(tmp_path)

    with refuses(ValueError, "as Python prints them", "JSON"):
        prepare({"prompt": "q", "completion": str([reply("a")])}, mask_prompt=True)
    with refuses(ValueError, "'label'"):
        prepare({"prompt": "q", "completion": "a", "label": False}, mask_prompt=True)
    with refuses(ValueError, "preferences=True"):
        fl.Preferences(prepare({"prompt": "q", "completion": "a"}, mask_prompt=True), 16)
    sides = {"chosen": "The sky " + "good " * 99, "rejected": "The sky " + "bad " * 99}
    prepare({"task": "Why so?", **sides}, mask_prompt=True, preferences=True)
    assert "['task']" in caplog.text
