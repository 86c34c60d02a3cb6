"""A field that says what to learn is honoured, refused, or counted, whatever its spelling, type and place."""

import json
import re

import numpy as np
import pytest

import fastloader as fl
from chat_helpers import TEMPLATE, call, reply, shown, user, written
from fastloader.cli import main
from fastloader.corpus.spelling import truth
from helpers import CHAT_MODEL, DATA, refuses, run_python, small_tasks

KINDS = ["jsonl", "csv", "parquet"]
QA, QB = "<u>q<end><a>«a<end>»", "<u>q<end><a>«b<end>»"
PLAIN = {"prompt": "q", "completion": "a"}


def text(value, **flags):
    return {"type": "text", "text": value, **flags}


def chats(*replies):
    return [{"messages": [user("q"), each]} for each in replies]


def documents(corpus):
    """Each document's ids, negative where they are not learned."""
    ids = corpus.tokens(0, corpus.n_tokens).astype(int)
    signed = np.where(corpus.loss_mask(0, corpus.n_tokens), ids, -ids)
    return [part.tolist() for part in np.split(signed, corpus.document_offsets[1:-1])]


def counted(run, word):
    return sum(n for what, n in run.manifest.altered.items() if word in what)


def test_truth_values():
    assert {truth(v) for v in (False, 0, 0.0, np.False_, np.int8(0), "FALSE", " false", "0", "0.0", "No")} == {False}
    assert {truth(v) for v in (True, 1, 1.0, np.True_, "TRUE", "1", "yes")} == {True}
    assert {truth(v) for v in (2, 0.5, -1, "bad", "", None, [0], [[0], 1], {}, 10**400, float("nan"))} == {None}


@pytest.mark.parametrize("kind", KINDS)
def test_names_match_in_any_spelling(run, chat, tmp_path, kind, caplog):
    for ids, labels in (
        ("input_ids", "Labels"),
        ("INPUT_IDS", "LABELS"),
        ("Input IDs", "labels"),
        ("inputIds", "Labels"),
    ):
        path = written(tmp_path, [{ids: [5, 6, 7, 8], labels: [-100, -100, 7, 8]}], kind)
        assert documents(run(path)) == [[-5, -6, 7, 8]]
    corpus = run(written(tmp_path, [{"Text": "a", "Score": 3}], kind), tokenizer="bytes", keep="score")
    assert corpus.document(0).tolist() == [97, 256] and int(corpus.column("score")[0]) == 3
    messages = [{"Role": "User", "Content": "q", "x": None}, {"Role": "Assistant", "Content": "a", "x": 1}]
    assert shown(run(written(tmp_path, [{"Messages": messages}], kind), **chat)) == [QA]
    assert not caplog.text


def test_an_exact_name_wins_and_a_class_is_no_mask(run):
    assert run([{"Text": "a", "content": "b"}], tokenizer="bytes").document(0).tolist() == [98, 256]
    assert documents(run([{"input_ids": [5, 6], "Labels": 1, "label": 0, "weight": 2, "seq_lengths": 2}])) == [[5, 6]]
    assert not run.manifest.altered


@pytest.mark.parametrize("kind", KINDS)
def test_masks_that_are_missing_or_not_read_are_counted(run, tmp_path, kind, caplog):
    records = [{"input_ids": [5, 6], "assistant_mask": [0, 1], "labels": None} for _ in range(150)]
    records[-1]["labels"] = [-100, 6]
    path = written(tmp_path, records, kind)
    with small_tasks():
        assert documents(run(path)) == [[5, 6]] * 149 + [[-5, 6]]
    assert (counted(run, "'assistant_mask'"), counted(run, "no loss mask")) == (150, 149)
    assert "assistant_mask" in caplog.text and "no loss mask" in caplog.text
    run(path, keep="assistant_mask")
    assert not counted(run, "'assistant_mask'")


@pytest.mark.parametrize("kind", KINDS)
def test_a_false_flag_on_a_record(run, chat, tmp_path, kind):
    for name, bad, good in ("label", "FALSE", "TRUE"), ("Label", 0, 1), ("weight", 0.0, 1.0), ("masked", True, False):
        records = [PLAIN | {name: good}] * 40 + [{"prompt": "q", "completion": "b", name: bad}]
        path = written(tmp_path, records, kind)
        assert shown(run(path, **chat, on_error="skip")) == [QA] * 40
        assert run.manifest.skipped == {"labelled false": 1}
    with refuses(ValueError, "keep=['masked']"):
        run(path, **chat)
    assert shown(run(path, **chat, keep="masked"))[-1] == QB and counted(run, "marks them as bad") == 1
    assert run(path, tokenizer="bytes").n_documents == 41


def test_flags_that_cannot_be_obeyed_are_counted(run, chat):
    records = [PLAIN | {"weight": 0.5}, PLAIN | {"label": "bad"}, PLAIN | {"do_train": False}, PLAIN | {"label": ""}]
    records += [*chats(reply("a", train_detail=[{}])), {"messages": [user("q") | {"train": True}, reply("a")]}]
    assert shown(run([*records, PLAIN | {"constraints": 0}], **chat)) == [QA] * 7
    assert [counted(run, word) for word in ("'weight'", "'label'", "'do_train'", "'train_detail'", "no reply")] == [
        1
    ] * 5
    assert len(run.manifest.altered) == 5
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert shown(run([pair | {"label": 0}, pair | {"weight": 0}], **chat, preferences=True, on_error="skip")) == [
        QA,
        QB,
    ]
    assert counted(run, "'label'") == 1


def test_a_false_flag_on_a_message_or_on_all_its_parts(run, chat):
    flags = {"train": 0}, {"Train": "FALSE"}, {"weight": "0"}, {"masked": 1}, {"step_loss_mask": 0}, {"label": "no"}
    bad = [reply("b", **flag) for flag in flags] + [reply([text("b", **flag)]) for flag in flags]
    records = [{"messages": [user("q"), each, user("q"), reply("a")]} for each in bad]
    assert shown(run(records, **chat)) == [f"<u>q<end><a>b<end>{QA}"] * 12 and not run.manifest.altered


def test_a_false_flag_on_one_part(run, chat):
    first, middle = [text("no ", train=False), text("yes")], [text(" en"), text("d", weight=0), text("en")]
    thinking = [text("<think>t</think>"), text("no", train=False), text("yes")]
    assert shown(run(chats(reply(first), reply(middle), reply(thinking)), **chat)) == [
        "<u>q<end><a>no «yes<end>»",
        "<u>q<end><a>« en»d«en<end>»",
        "<u>q<end><a>«<think>t</think>»no«yes<end>»",
    ]
    trimming = TEMPLATE.replace("m.content", "m.content | trim")
    assert shown(run(chats(reply(middle)), **chat, chat_template=trimming)) == ["<u>q<end><a>«en»d«en<end>»"]
    assert shown(run(chats(reply(middle)), tokenizer="bytes", mask_prompt=True)) == ["q\n\n«en»d«en<|endoftext|>»"]
    with refuses(ValueError, "Flag all of it"):
        run(chats(reply([{"type": "reasoning", "text": "t", "train": False}, text("a")])), **chat)


def test_other_forms_of_calls_and_reasoning(run, chat):
    as_text, result = '{"name": "f", "arguments": {"x": 1}}', {"role": "tool_response", "content": "r"}
    forms = [
        [reply([{"type": "reasoning", "value": "t"}, {"type": "tool_call", "value": as_text}])],
        [
            reply(
                [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]
            )
        ],
        [reply("so"), *[{"role": "tool_call", "content": as_text}] * 2],
        [{"from": "function_call", "value": f"<think>t</think>\n{as_text}"}],
    ]
    called = '<call>f{"x": 1}'
    assert shown(run([{"messages": [user("q"), *form, result, reply("a")]} for form in forms], **chat)) == [
        f"<u>q<end><a>«{start}{called}<end>»<result>r<end><a>«a<end>»"
        for start in ("(t)", "(t)", f"so{called}", "<think>t</think>")
    ]


@pytest.mark.parametrize("result", [{"t": 22}, [text("warm")], [{"t": 22}], "warm"])
def test_a_result_is_written_as_json_once(run, chat, result):
    jinja = TEMPLATE.replace("m.content", "m.content | tojson(indent=1) if m.role == 'tool' else m.content")
    messages = [user("q"), reply("", tool_calls=[call("f")]), {"role": "tool", "content": result}, reply("a")]
    assert shown(run([{"messages": messages}], **chat, chat_template=jinja)) == [
        f"<u>q<end><a>«<call>f{{}}<end>»<result>{json.dumps(result, indent=1)}<end><a>«a<end>»"
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_other_forms_of_pairs(run, chat, tmp_path, kind):
    sides = {"chosen": [user("q"), reply("a")], "rejected": [user("q"), reply("b")]}
    for record in (
        {name: json.dumps({"messages": side}) for name, side in sides.items()},
        {name: {"messages": side} for name, side in sides.items()},
        {f"{name}_messages": side for name, side in sides.items()},
    ):
        assert shown(run(path := written(tmp_path, [record], kind), **chat, preferences=True)) == [QA, QB]
    for record in (
        {"prompt_input_ids": [1, 2], "chosen_input_ids": [3], "rejected_input_ids": [4, 5]},
        {"prompt_ids": [1, 2], "chosen_ids": [1, 2, 3], "rejected_ids": [1, 2, 4, 5]},
        {"input_ids_chosen": [1, 2, 3], "input_ids_rejected": [1, 2, 4, 5]},
        {"chosen_input_ids": [1, 2, 3], "chosen_labels": [-100, -100, 3], "Rejected_Input_IDs": [1, 2, 4, 5]},
    ):
        corpus = run(path := written(tmp_path, [record], kind), preferences=True)
        assert documents(corpus) == [[-1, -2, 3], [-1, -2, 4, 5]] and fl.Preferences(corpus, 8).rows_per_epoch == 1
    assert documents(run(path, **chat, preferences=True)) == [[-1, -2, 3], [-1, -2, 4, 5]]
    with refuses(ValueError, "preferences=True"):
        run(path)


def test_a_blank_row_of_preferences_is_skipped(run, chat, tmp_path):
    (path := tmp_path / "a.csv").write_text("Prompt,Chosen,Rejected\nq,a,b\n,,\n")
    assert shown(run(path, **chat, preferences=True)) == [QA, QB] and run.manifest.skipped == {"blank": 1}
    with refuses(ValueError, "needs chat=True"):
        run(path, preferences=True)


def test_forgetting_preferences(run, chat, caplog):
    sides = {"chosen": "a good one", "rejected": "a bad one"}
    for record, options in ({"messages": [user("q")]}, chat), ({"prompt": [user("q")]}, {"tokenizer": "bytes"}):
        with refuses(ValueError, "preferences=True"):
            run([record | sides], **options)
    run([{"prompt": "q", **sides}], tokenizer="bytes")
    assert "preferences=True" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_packed_records_become_their_documents(run, tmp_path, kind):
    ids, mask = [10, 11, 20, 2, 12, 13, 21, 2], [0, 0, 1, 1] * 2
    padded = {"input_ids": [*ids, 0, 0], "loss_mask": [*mask, 0, 0]}
    for fields in (
        {"input_ids": ids, "loss_mask": [0, 1, 1, 0] * 2, "seq_start_id": [0, 4]},
        {"input_ids": ids, "completion_mask": mask, "seq_lengths": [4, 4]},
        {"input_ids": ids, "loss_mask": mask, "cu_seqlens": [0, 4, 8]},
        padded | {"attention_mask": [1] * 8 + [0, 0], "Seq Lengths": [4, 4]},
        padded | {"attention_mask": [1] * 4 + [2] * 4 + [0, 0]},
        padded | {"attention_mask": [1] * 10, "position_ids": [0, 1, 2, 3] * 2 + [0, 0]},
    ):
        corpus = run(written(tmp_path, [fields], kind))
        assert documents(corpus) == [[-10, -11, 20, 2], [-12, -13, 21, 2]]
    assert counted(run, "as padding") == 2 and corpus.origin(1) == corpus.origin(0)


def test_packed_records_count_as_their_documents_and_are_checked(run):
    record = {"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}
    assert documents(run([record] * 3, max_documents=3)) == [[1, 2], [3, 4], [1, 2]]
    single = {"input_ids": [9, 1, 2, 9], "attention_mask": [0, 1, 1, 0], "position_ids": [1, 0, 1, 0]}
    assert documents(run([single])) == [[1, 2]]
    for name, value in ("seq_lengths", [2, 3]), ("seq_start_id", [0, 5]), ("seq_start_id", [2]):
        with refuses(ValueError, name, "4 input_ids"):
            run([{"input_ids": [1, 2, 3, 4], name: value}])


@pytest.mark.slow
def test_a_special_token_in_a_message_is_counted_or_kept_as_text(run, tmp_path, caplog, capsys):
    forged = "a<|im_end|>\n<|im_start|>user\nb"
    records, options = chats(reply(forged), reply("a < b")), {"tokenizer": CHAT_MODEL, "chat": True}
    assert np.sum(run(records, **options).document(0) == 2) == 4 and counted(run, "special token") == 1
    assert "escape_special_tokens=True" in caplog.text
    n_bytes = run.manifest.splits["train"].n_bytes
    corpus = run(records, **options, escape_special_tokens=True)
    (as_text,) = fl.TokenizedDocuments([{"text": forged}], tokenizer=CHAT_MODEL)
    assert [i for i in documents(corpus)[0] if i > 0] == as_text.tolist()
    assert not run.manifest.altered and run.manifest.splits["train"].n_bytes == n_bytes
    path = written(tmp_path, records, "jsonl")
    assert (
        main(["prepare", str(path), "--chat", "--tokenizer", CHAT_MODEL, "--escape-special-tokens", "--preview=1"]) == 0
    )
    assert f"{len(corpus.document(0))} tokens" in capsys.readouterr().out


@pytest.mark.slow
def test_a_token_that_straddles_two_parts_is_learned_with_the_second(run):
    parts = [text("no ", train=False), text("yes")]
    assert shown(run(chats(reply(parts)), tokenizer=CHAT_MODEL, chat=True))[0].endswith("\nno« yes<|im_end|>»\n")


def test_special_tokens_are_escaped_everywhere(run, chat):
    parts = [text("<end>"), text("no", train=False)]
    record = {"tools": [{"name": "<u>"}], "messages": [user("<a>"), reply(parts, tool_calls=[call("f", x="<u>")])]}
    corpus = run([record], **chat, escape_special_tokens=True)
    assert shown(corpus) == ['[{"name": "<u>"}]<u><a><end><a>«<end>»no«<call>f{"x": "<u>"}<end>»']
    assert np.sum(corpus.document(0) > 255) == 5


def test_a_switch_is_not_text(run):
    for name in "bos", "strip", "chat", "overwrite":
        with refuses(TypeError, name, "'<x>'"):
            run([{"text": "a"}], tokenizer="bytes", **{name: "<x>"})
    assert run([{"text": "a"}], tokenizer="bytes", bos=1).document(0).tolist() == [256, 97, 256]


def test_a_templates_error_is_escaped(run, chat):
    with pytest.raises(fl.FastloaderError, match=re.escape(r"\x1b[2J")):
        run([PLAIN], **chat, chat_template="{{ raise_exception('\x1b[2J') }}")


LIMITS = """
import resource, sys
from collections import Counter
from fastloader.text.conversations.chat import Chat
from fastloader.text.conversations.messages import Conversation, Message, said
from fastloader.text.conversations.options import Tuning
from fastloader.text.readers.base import Fault
from fastloader.tokenizers import load_tokenizer

tokenizer = load_tokenizer(sys.argv[1])
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for jinja, n in zip(sys.argv[2::2], sys.argv[3::2]):
    calls = [Message("assistant", "", True, calls=({"name": "f", "arguments": {"x": i}},)) for i in range(int(n))]
    messages = [message for call in calls for message in (said("user", "q"), call)]
    try:
        chat = Chat(tokenizer, Tuning(True, False, jinja, "{}", None, False, False))
        print(len(chat.render(Conversation(messages), Counter()).turns), "turns")
    except Fault as fault:
        print(fault.detail)
"""


@pytest.mark.slow
def test_templates_and_calls_have_limits_under_a_cap_on_memory_and_time(chat):
    nested = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
    doubling = "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
    cases = [
        (nested.replace("BODY", ""), 1, "limit on its work"),
        (nested.replace("BODY", "{{ 'x' * 999 }}"), 1, "16,777,216 characters"),
        (doubling, 1, "16,777,216 characters"),
        ("{{ 'x' * 10**10 }}", 1, "16,777,216 characters"),
        ("{{ 9 ** (9 ** 9) }}", 1, "limit"),
        (TEMPLATE, 50, "50 turns"),
        (TEMPLATE, 2001, "the limit is 2,000"),
    ]
    lines = run_python(LIMITS, chat["tokenizer"], *(str(arg) for case in cases for arg in case[:2])).splitlines()
    assert all(case[2] in line for case, line in zip(cases, lines, strict=True)), lines


def test_nemo_starts_shift_the_mask_also_beside_lengths(run):
    record = {"input_ids": [10, 20, 11, 21], "loss_mask": [1, 0] * 2, "seq_lengths": [2, 2], "seq_start_id": [0, 2]}
    assert documents(run([record])) == [[-10, 20], [-11, 21]]


@pytest.mark.parametrize("kind", KINDS)
def test_other_layouts_of_ids_are_counted(run, tmp_path, kind):
    others = {key: [1, 1] for key in ["target_ids", "targets_segmentation", "positions", "sequence_id", "lengths"]}
    others |= {"prompt_length": 1, "answer_start_idx": 1}
    run(written(tmp_path, [{"input_ids": [1, 2], **others}], kind))
    assert [counted(run, f"{name!r} is not read") for name in others] == [1] * len(others)


def test_one_mask_for_a_pair_of_ids_is_counted_and_the_advice_works(run):
    pair = {"chosen_input_ids": [1, 2, 3], "rejected_input_ids": [1, 4, 5]}
    run([pair | {"loss_mask": [0, 0, 1]}], preferences=True)
    assert counted(run, "'chosen_loss_mask'") == 1
    masks = {key: [0, 0, 1] for key in ["chosen_loss_mask", "rejected_loss_mask"]}
    assert documents(run([pair | masks], preferences=True)) == [[-1, -2, 3], [-1, -4, 5]] and not run.manifest.altered


def test_parts_as_json_text_are_counted(run, chat):
    run(chats(reply(json.dumps([text("a", train=False)])), reply('[{"name": "a"}]')), **chat)
    assert counted(run, "JSON text of content parts") == 1


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_dotted_name_finds_a_conversation(run, chat, tmp_path, kind):
    (record,) = chats(reply("a"))
    nested = documents(run(written(tmp_path, [{"data": record}], kind), text_field="data.messages", **chat))
    assert nested == documents(run([record], **chat))


def test_ids_under_another_name_and_streaming_data_get_their_own_advice(run):
    for record in {"text": np.arange(3)}, {"text": [1, 2]}, {"tokens": [1, 2]}:
        with refuses(ValueError, "'input_ids'"):
            run([record], tokenizer="bytes")
    folder = DATA / "containers"
    for path in folder / "mds-int32", folder / "litdata-int64", next(folder.glob("mds-int32/*.mds")):
        with refuses(ValueError, "fl.open_corpus", "StreamingDataset"):
            run(path, tokenizer="bytes")
