"""`prompts=True` stores what the model is given before its final reply."""

import pytest

import fastloader as fl
from chat_helpers import TEMPLATE, call, reply, user, written
from fastloader.cli import main
from helpers import refuses
from token_files import documents

TALK = [user("a"), reply("b"), user("c"), reply("d")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def texts(corpus):
    assert not corpus.has_loss_mask
    return [corpus.decode(ids) for ids in documents(corpus)]


def before_last_reply(corpus):
    """From a corpus for training, each document's ids before its last run of learned tokens."""
    found = []
    for start, stop in zip(corpus.document_offsets, corpus.document_offsets[1:], strict=False):
        mask = corpus.loss_mask(start, stop)
        found.append(corpus.tokens(start, start + (mask[1:] > mask[:-1]).nonzero()[0][-1] + 1).tolist())
    return found


def test_every_shape_gives_its_prompt(run, chat, caplog):
    shapes = [
        "q",
        {"text": "q"},
        {"prompt": "q"},
        {"Question": "q", "answer": "a long answer that is not reported as unread", "label": False},
        {"prompt": [user("q")], "completion": [reply("r")]},
        {"messages": [user("q")], "response": "r"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
        {"prompt": "q", "chosen": "r", "rejected": "s"},
        {"chosen": [user("q"), reply("r")], "rejected": [user("q"), reply("s")]},
    ]
    assert texts(run([*shapes, {"prompt": ""}, " "], prompts=True, **chat)) == ["<u>q<end><a>"] * len(shapes)
    assert run.manifest.altered == {"records whose final reply is left off": 6} and not caplog.records
    assert run.manifest.skipped == {"blank": 2} and run.manifest.settings["prompts"]
    corpus = run(shapes, prompts=True, tokenizer="bytes")
    assert texts(corpus) == ["q"] * len(shapes) and corpus.eos_id == 256


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_named_fields_and_kept_answers(run, tmp_path, kind):
    path = written(tmp_path, [{"problem": "p", "solution": "s", "text": "t", "dialog": TALK}], kind)
    for field, expected in (None, "t"), ("problem", "p"), (["problem", "solution"], "p"), ("dialog", "a\n\nb\n\nc"):
        corpus = run(path, prompts=True, tokenizer="bytes", text_field=field, keep="solution", bos=True)
        assert texts(corpus) == [f"<|endoftext|>{expected}"] and corpus.column("solution").tolist() == ["s"]
    assert texts(run(path, prompts=True, tokenizer="bytes", text_field=["problem", "absent_reply"])) == ["p"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chat_template": TEMPLATE.partition("{% if add_generation_prompt")[0]},
        {"chat_template": TEMPLATE.replace("<end>", "\n").replace("<u>", "U:"), "eos_token": "</s>"},
        {"chat_template": "{{ bos_token }}" + TEMPLATE, "bos_token": "<call>"},
        {"chat": False, "mask_prompt": True, "tokenizer": "gpt2"},
        {"chat": False, "mask_prompt": True, "tokenizer": "gpt2", "strip": False},
    ],
)
def test_a_prompt_is_what_training_puts_before_the_reply(run, chat, options):
    records = [{"messages": TALK}, {"system": "s", "prompt": "Why?", "completion": " So"}]
    if not options:
        used = [user("a"), reply("", tool_calls=[call("f", x=1)]), {"role": "tool", "content": "2"}, reply("d")]
        records.append({"messages": used, "tools": [{"name": "f"}]})
    expected = before_last_reply(run(records, **chat | options))
    assert documents(run(records, prompts=True, **chat | options)) == expected


@pytest.mark.slow
def test_against_transformers(run):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(MODEL)
    expected = tokenizer.apply_chat_template([TALK[:1], TALK[:3]], add_generation_prompt=True, return_dict=False)
    assert (
        documents(run([{"messages": TALK[:1]}, {"messages": TALK}], tokenizer=tokenizer, chat=True, prompts=True))
        == expected
    )


def test_refusals(run, chat, tmp_path):
    (lines := tmp_path / "a.txt").write_text("one\ntwo\n")
    for inputs, options, words in [
        ([{"messages": [reply("r")]}], {}, "no prompt"),
        ([{"prompt": "", "answer": "r"}], {}, "Fill in the prompt"),
        ([{"problem": "p"}], {}, "text_field="),
        ([{"input_ids": [1]}], {}, "remove prompts=True"),
        ([{"prompt": "p"}], {"preferences": True}, "Remove preferences=True"),
        ([{"messages": TALK}], {"chat_template": "{{ messages[-1].content }}"}, "leaves out the content of message 0"),
        (lines, {}, "separator="),
    ]:
        with refuses(ValueError, words):
            run(inputs, prompts=True, **chat | options)
    flags = "--prompts", "--separator", r"\n", "--val=0", "--test=0", "--tokenizer=bytes", "--bos-token=>"
    assert main(["prepare", str(lines), "--out", str(tmp_path / "lines"), *flags]) == 0
    assert texts(fl.open_corpus(tmp_path / "lines")) == [">one", ">two"]


def test_a_copy_of_prompts_says_that_it_holds_prompts(run, tmp_path):
    corpus = run([{"prompt": "a"}, {"prompt": "b"}], prompts=True, tokenizer="bytes")
    fl.write_corpus(tmp_path / "copy", corpus.select([1]))
    copy = fl.open_corpus(tmp_path / "copy")
    assert texts(copy) == ["b"] and "prompts" in repr(copy).replace(str(tmp_path), "")
