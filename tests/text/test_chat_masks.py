"""The rule for masks, on small templates that each have one habit of a real model's."""

import json
import logging

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from chat_helpers import CONTROLS, TEMPLATE, call, reply, shown, user, write_tokenizer
from fastloader.cli import main
from fastloader.text.conversations.template import Template
from helpers import refuses, small_tasks, write_jsonl

PROMPT = "{% if add_generation_prompt %}<a>{% endif %}"
CALLING = [user("q"), reply("", tool_calls=[call("f", x=1)]), {"role": "tool", "content": "result"}, reply("done")]
TWO_TURNS = [user("q"), reply("one"), user("r"), reply("two")]
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def template(for_reply, others="<u>{{ m.content }}<end>", prompt=PROMPT):
    branches = f"{{% if m.role == 'assistant' %}}{for_reply}{{% else %}}{others}{{% endif %}}"
    return f"{{% for m in messages %}}{branches}{{% endfor %}}{prompt}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), CONTROLS, eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture
def run(tmp_path, tokenizer):
    def run(*records, **options):
        records = [{"messages": record} if isinstance(record, list) else record for record in records]
        options = {"tokenizer": tokenizer, "chat": True, "val": 0, "test": 0, "overwrite": True} | options
        run.manifest = fl.prepare(records, tmp_path / "out", **options)
        return shown(fl.open_corpus(tmp_path / "out"))

    return run


@pytest.mark.parametrize(
    "jinja, messages, expected",
    [
        pytest.param(
            template("<a>final<call>{{ m.content }}{{ '</s>' if loop.last else '<end>' }}"),
            TWO_TURNS,
            "<u>q<end><a>«final<call>one<end>»<u>r<end><a>«final<call>two</s>»",
            id="a header after the generation prompt, and another stop token at the end",
        ),
        pytest.param(
            template("<a>{{ m.content }}<end></s>\n\n"),
            TWO_TURNS,
            "<u>q<end><a>«one<end></s>»\n\n<u>r<end><a>«two<end></s>»\n\n",
            id="two control tokens",
        ),
        pytest.param(
            template("<a>{{ m.content }}<end>---"),
            TWO_TURNS,
            "<u>q<end><a>«one<end>»---<u>r<end><a>«two<end>»---",
            id="a separator after the stop token",
        ),
        pytest.param(
            template(
                "{{ '<a>' if loop.previtem.role == 'user' }}" + CALLS + "{{ m.content }}"
                "{{ '<result>' if m.tool_calls else '<end>' }}",
                "{% if m.role == 'tool' %}{{ m.content }}.{% else %}<u>{{ m.content }}<end>{% endif %}",
                "{% if add_generation_prompt and messages[-1].role == 'user' %}<a>{% endif %}",
            ),
            CALLING,
            '<u>q<end><a>«<call>f{"x": 1}<result>»result.«done<end>»',
            id="a result inside the model's turn",
        ),
        pytest.param(
            template(
                "<a>" + CALLS + "{{ m.content }}{{ '<result>' if m.tool_calls else '</s>' }}",
                "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
                "<u>{{ m.content }}<end>",
            ),
            CALLING,
            '<u>q<end><a>«<call>f{"x": 1}<result>»<u>result<end><a>«done</s>»',
            id="a result must follow a call, which has its own stop token",
        ),
        pytest.param(
            template("<a>{{ m.content }}<end>", prompt="{% if add_generation_prompt %}<a><think>{% endif %}"),
            [user("q"), reply("<think>hm</think>one"), user("r"), reply("two")],
            "<u>q<end><a><think>«hm</think>one<end>»<u>r<end><a>«two<end>»",
            id="the generation prompt opens the reasoning",
        ),
        pytest.param(
            template("<a>{{ m.content | trim }}<end>", "<u>{{ m.content }}{{ '!' if m.content.endswith('/x') }}<end>"),
            [user("q /x"), reply(" one\n"), user(""), reply(""), user("r")],
            "<u>q /x!<end><a>«one<end>»<u><end><a>«<end>»<u>r<end>",
            id="trimmed, empty and inspected content",
        ),
        pytest.param(
            template("<a>{{ m.content[0].text }}<end>", "<u>{{ m.content[0].text }}<end>"),
            TWO_TURNS[:2],
            "<u>q<end><a>«one<end>»",
            id="content in parts",
        ),
        pytest.param(
            template("<a>{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}<end>"),
            CALLING[:2],
            '<u>q<end><a>«f{"x": 1}<end>»',
            id="arguments as text",
        ),
    ],
)
def test_what_is_learned(run, jinja, messages, expected):
    assert run(messages, chat_template=jinja) == [expected]


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
def test_a_reply_of_weight_0_is_not_learned(run, key):
    messages = [user("q"), reply("wrong", **{key: 0}), user("no"), reply("right", **{key: 1.0})]
    assert run(messages) == ["<u>q<end><a>wrong<end><u>no<end><a>«right<end>»"]


def test_a_template_with_no_stop_token(run):
    jinja = template("<a>{{ m.content }}", "<u>{{ m.content }}")
    with refuses(ValueError, "message 3", "eos_token="):
        run(TWO_TURNS, chat_template=jinja)
    assert run(TWO_TURNS, chat_template=jinja, eos_token="</s>") == ["<u>q<a>«one</s>»<u>r<a>«two</s>»"]
    assert run(TWO_TURNS, chat_template=jinja, eos_token="<u>") == ["<u>q<a>«one<u>»r<a>«two<u>»"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_earlier_reasoning_may_be_dropped_and_is_counted(run, key):
    messages = [user("q"), reply("one", **{key: "early"}), user("r"), reply("two", **{key: "late"})]
    jinja = template("<a>{{ m.thinking + ':' if loop.last }}{{ m.content }}<end>")
    assert run(messages, chat_template=jinja) == ["<u>q<end><a>«one<end>»<u>r<end><a>«late:two<end>»"]
    assert run.manifest.altered == {"earlier replies whose reasoning the chat template drops": 1}


@pytest.mark.parametrize(
    "record, words",
    [
        (CALLING, "the tool call of message 1, 'f'"),
        ([user("q"), reply("a", reasoning="why")], "the reasoning of message 1, 'why'"),
        ([user("q"), reply("<think>why</think>a")], "the <think> block of message 1"),
        ({"system": "Be brief", "messages": TWO_TURNS}, "the content of message 0, 'Be brief'"),
        ({"tools": [{"name": "f"}], "messages": TWO_TURNS}, "a tool, 'f'"),
        ([user("q"), reply("a", function_calls="f()")], "'function_calls' of message 1"),
    ],
)
def test_what_the_template_leaves_out_is_an_error(run, record, words):
    jinja = template("<a>{{ m.content.split('</think>')[-1] }}<end>", "{{ m.content if m.role != 'system' }}")
    with refuses(ValueError, "record 1", words, "chat_template="):
        run(record, chat_template=jinja)


def test_the_tool_use_template_is_used_for_tools_and_calls(run, tmp_path):
    named = [
        {"name": "default", "template": template("{{ m.content }}</s>")},
        {"name": "tool_use", "template": TEMPLATE},
    ]
    tokenizer = write_tokenizer(tmp_path / "named", CONTROLS, chat_template=named)
    records = CALLING, {"tools": [{"name": "f"}], "messages": TWO_TURNS}
    assert run(*records, TWO_TURNS[:2], tokenizer=tokenizer) == [*run(*records), "<u>q<end>«one</s>»"]


def test_tokens_named_only_in_special_tokens_map(run, tmp_path):
    folder = write_tokenizer(tmp_path / "mapped", CONTROLS)
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<call>"}, "eos_token": "<end>"}')
    jinja = "{{ bos_token }}" + template("<a>{{ m.content + eos_token }}")
    assert run(TWO_TURNS[:2], tokenizer=folder, chat_template=jinja) == ["<call><u>q<end><a>«one<end>»"]
    assert run.manifest.eos_id == 256 + CONTROLS.index("<end>")
    with refuses(ValueError, "has none", "chat_template="):
        run(TWO_TURNS, tokenizer=folder)


def test_a_template_file_and_options(run, tmp_path, tokenizer, capsys, caplog):
    (path := tmp_path / "mine.jinja").write_text("{{ tone }}" + TEMPLATE)
    records = {"messages": TWO_TURNS[:2]}, {"messages": TWO_TURNS[:2], "chat_template_kwargs": {"tone": "own"}}
    with caplog.at_level(logging.WARNING):
        texts = run(*records, chat_template=path, template_options={"tone": "dry", "typo": 1})
    assert texts == ["dry<u>q<end><a>«one<end>»", "own<u>q<end><a>«one<end>»"] and "['typo']" in caplog.text
    assert run.manifest.settings["template_options"] == {"tone": "dry", "typo": 1}
    assert run.manifest.settings["chat_template"].startswith("sha256:")
    write_jsonl(tmp_path / "a.jsonl", records)
    flags = ["--tokenizer", tokenizer, "--chat", "--chat-template", path, "--template-options", '{"tone": "dry"}']
    assert main(["prepare", *map(str, [tmp_path / "a.jsonl", *flags, "--preview", 1])]) == 0
    assert "[[dry<u>q<end><a>]]one<end>" in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"template_options": {"tone": "new"}}, {"chat_template": "new" + TEMPLATE}])
def test_finished_work_is_not_reused_with_another_template(tmp_path, tokenizer, change):
    def interrupted():
        yield tmp_path / "a.jsonl"
        raise OSError("interrupted")

    write_jsonl(tmp_path / "a.jsonl", [{"messages": TWO_TURNS, "id": "x" * 30_000}])
    options = {"tokenizer": tokenizer, "chat": True, "chat_template": "{{ tone }}" + TEMPLATE, "val": 0, "test": 0}
    with small_tasks(), pytest.raises(OSError, match="interrupted"):
        fl.prepare(interrupted(), tmp_path / "out", **options)
    assert list((tmp_path / "out" / ".unfinished" / "finished").iterdir())
    with small_tasks():
        fl.prepare(iter([tmp_path / "a.jsonl"]), tmp_path / "out", **options | change)
    assert shown(fl.open_corpus(tmp_path / "out"))[0].startswith("new")


@pytest.mark.parametrize(
    "options, words",
    [
        ({"mask_prompt": True}, "already masks"),
        ({"chat": False, "preferences": True}, "needs chat=True"),
        ({"chat": False, "chat_template": TEMPLATE}, "only used with chat=True"),
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
        ({"template_options": ["a"]}, "must be a dict"),
        ({"template_options": {"messages": []}}, "sets 'messages'"),
    ],
)
def test_bad_options(run, options, words):
    with refuses(Exception, words):
        run(TWO_TURNS, **options)


@pytest.mark.parametrize("extra", [{}, {"thinking": "hm"}])
def test_a_long_conversation_needs_no_more_renderings(run, monkeypatch, extra):
    calls, render, counts = [], Template.render, []
    monkeypatch.setattr(Template, "render", lambda *args, **options: calls.append(1) or render(*args, **options))
    for n in 1, 10, 100:
        calls.clear()
        assert run([user("q"), reply("a", **extra)] * n)[0].count("«") == n
        counts.append(len(calls))
    assert counts[1] == counts[2]


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "é", "<", "<end>", "<a>", "</think>"]), max_size=4).map("".join)
CALLED = st.lists(st.builds(call, st.just("f"), x=TEXTS), max_size=2)
MESSAGES = st.builds(user, TEXTS) | st.builds(reply, TEXTS, weight=st.integers(0, 1), tool_calls=CALLED)
PLAIN_JINJA = jinja2.Environment()
PLAIN_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
REFERENCE = PLAIN_JINJA.from_string(TEMPLATE)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.lists(MESSAGES, max_size=6), min_size=1, max_size=12))
def test_masks_equal_those_from_rendering_each_message_alone(tokenizer, tmp_path_factory, middles):
    def alone(message):
        text = REFERENCE.render(messages=[message])
        return f"<a>«{text[3:]}»" if message["role"] == "assistant" and message.get("weight", 1) else text

    conversations, out = [[user("q"), *middle, reply("z")] for middle in middles], tmp_path_factory.mktemp("out")
    fl.prepare([{"messages": c} for c in conversations], out, tokenizer=tokenizer, chat=True, val=0, test=0)
    assert shown(fl.open_corpus(out)) == ["".join(map(alone, messages)) for messages in conversations]


@pytest.mark.parametrize("before", ["{% if loop.first %}<s>Be kind.<end>{% endif %}", "{{ messages[0].role[:0] }}"])
def test_a_conversation_that_opens_with_a_reply_learns_only_that(run, before):
    jinja = template("<a>bot:{{ m.content }}<end>", prompt="{% if add_generation_prompt %}<a>bot:{% endif %}")
    jinja = jinja.replace("{% for m in messages %}", "{% for m in messages %}" + before)
    for first in reply("one"), reply("one", weight=1):  # the quick way to the mask, and the general one
        (text,) = run([first, user("r"), reply("two")], chat_template=jinja)
        assert text.removeprefix("<s>Be kind.<end>") == "<a>bot:«one<end>»<u>r<end><a>bot:«two<end>»"
