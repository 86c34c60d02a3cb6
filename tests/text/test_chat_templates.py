"""Every chat template that `trl` ships, against `transformers` and the template's `_training` twin.

The models' own tokenizers are not at hand. Each template gets one of single bytes and its own control tokens.
"""

import datetime
import importlib.metadata
import importlib.util
import re
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from chat_helpers import call, write_tokenizer
from fastloader.text.conversations.options import Tuning
from fastloader.text.documents import BadRecord, DocumentReader, ReadOptions
from fastloader.text.encoding import Encoder
from helpers import ROOT

if not (TRL := importlib.util.find_spec("trl")) or not importlib.util.find_spec("transformers"):
    pytest.skip("needs trl and transformers", allow_module_level=True)

FOLDER = Path(TRL.origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
CONTROL = (
    r"<[|\uff5c][^<>\s'{}]+[|\uff5c]>|<\|[a-z_]+>|<[a-z_]+\|>|</s>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
)
DATE = datetime.date(2025, 1, 1)
ENDS = ["<|return|>", "<|END_OF_TURN_TOKEN|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|eot_id|>", "<|im_end|>"]


def message(role, content, **others):
    return {"role": role, "content": content, **others}


def thinking(content, thought):
    return message("assistant", content, **dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought))


# What the model is given says GIVEN, and what it generates says OWN.
ASK, AGAIN = message("user", "GIVEN question"), message("user", "GIVEN next")
REPLY, LAST = message("assistant", "OWN reply"), message("assistant", "OWN last")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "GIVEN"}},
    "required": ["city"],
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "GIVEN tool", "parameters": PARAMETERS}}
CALL = message("assistant", "", tool_calls=[call("weather", city="OWN city") | {"id": "abcde1234"}])
RESULT = message("tool", "GIVEN result", name="weather", tool_call_id="abcde1234")
CASES = {
    "plain": {"messages": [ASK, REPLY]},
    "system": {"messages": [message("system", "GIVEN rules"), ASK, REPLY]},
    "multi-turn": {"messages": [ASK, REPLY, AGAIN, LAST]},
    "reasoning": {"messages": [ASK, thinking("OWN reply", "OWN early"), AGAIN, thinking("OWN last", "OWN thought")]},
    "tool call": {"messages": [ASK, CALL, RESULT, LAST]},
    "tool call and list": {"messages": [ASK, CALL, RESULT, REPLY, AGAIN, LAST], "tools": [TOOL]},
}


def forms(messages):
    """The forms in which a user of `transformers` may have to give these messages."""
    yield messages
    yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    as_text = [CALL["tool_calls"][0] | {"function": {"name": "weather", "arguments": '{"city": "OWN city"}'}}]
    for changes in {"tool_calls": as_text}, {"content": None}, {"tool_calls": as_text, "content": None}:
        if CALL in messages:
            yield [m | changes if m is CALL else m for m in messages]


def peer(jinja, record, eos):
    """Returns the text and generation ranges from `transformers`, for each form that the template takes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from transformers.utils import chat_template_utils as utils
    for messages in forms(record["messages"]):
        try:
            with mock.patch.object(utils, "datetime", SimpleNamespace(now=lambda: DATE)):
                (text,), ranges = utils.render_jinja_template(
                    [messages],
                    record.get("tools"),
                    None,
                    jinja,
                    "endgeneration" in jinja,
                    bos_token="<s>",
                    eos_token=eos,
                )
        except Exception:
            continue
        yield text, ranges and ranges[0]


def prepared(name, folder, cases=CASES):
    """The template, its end token, and for each case a refusal or the runs of text: masked and learned, in turn."""
    jinja = (FOLDER / f"{name}.jinja").read_text()
    controls = sorted({*re.findall(CONTROL, jinja), "<s>", "</s>"})
    given = "<|user|>" if name.startswith("glm") else None
    eos = next((token for token in ENDS if token in controls), "</s>")
    options = {"chat": True, "mask_prompt": False, "preferences": False, "template_options": None}
    tuning = Tuning.checked(**options, chat_template=jinja, eos_token=given)
    encoder = Encoder.for_tokenizer(write_tokenizer(folder / name, controls, eos_token=eos), tuning=tuning)
    reader, found = DocumentReader(ReadOptions(), encoder), {}
    for case, record in cases.items():
        try:
            tokens, _, mask, _ = encoder.encode(reader.read_record(record, None, "record", 1)[0].fragments)
        except BadRecord as error:
            found[case] = str(error)
            continue
        cuts, decode = np.flatnonzero(np.diff(mask)) + 1, encoder.load().decode
        found[case] = [decode(run.tolist()) for run in np.split(tokens, cuts)]
    return jinja, eos, found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return {name: prepared(name, folder) for name in NAMES}


def learned_by(text, ranges):
    mask = np.zeros(len(text) + 1, bool)
    for start, end in ranges:
        mask[start:end] = True
    edges = np.flatnonzero(np.diff(mask, prepend=False))
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


# The differences that conversations.md lists: by family, the text that one side may have at the start of a turn.
STARTS = {
    "deepseekv4": "</think>",
    "diffusion_gemma": r"<\|turn>model\n",
    "gemma4_v10": r"<\|channel>thought\n",
    "laguna": r"<think>\nOWN \w+\n</think>",
    "nemotron": "<think>",
    "qwen3": r"\n",
}


def without_listed_start(name, turns):
    pattern = "|".join(start for family, start in STARTS.items() if name.startswith(family))
    return [re.sub(f"^(?:{pattern})", "", turn) for turn in turns]


def shows_all(text, record):
    """Earlier reasoning may be dropped. A list of tools counts as shown if its description is."""
    wanted = set(re.findall(r"(?:GIVEN|OWN) \w+", str(record))) - {"OWN early"}
    return all(words in text for words in wanted)


@pytest.mark.parametrize("name", NAMES)
def test_text_and_mask(results, name):
    jinja, eos, found = results[name]
    twin = FOLDER / f"{name}_training.jinja"
    for case, runs in found.items():
        texts = [text for text, _ in peer(jinja, CASES[case], eos)]
        if isinstance(runs, str):  # refused, which is right only if transformers fails too, or loses something
            assert not any(shows_all(text, CASES[case]) for text in texts), runs
            continue
        text, learned = "".join(runs), runs[1::2]
        assert text.removesuffix("<|user|>" if name.startswith("glm") else "") in texts, case
        assert shows_all(text, CASES[case]), case
        assert "GIVEN" not in "".join(learned) and "OWN" not in "".join(runs[::2]), case
        if not twin.exists():
            continue
        twins = list(peer(twin.read_text(), CASES[case], eos))
        theirs = learned_by(*next((found for found in twins if found[0] == text), twins[0]))
        ours, theirs = (without_listed_start(name, turns) for turns in (learned, map(str.rstrip, theirs)))
        if text not in dict(twins):  # these twins change the text, so that it does not depend on later turns
            assert name.startswith(("qwen3", "olmo3_instruct", "gemma4_v", "deepseekv4")), case
            ours, theirs = (
                [turn.rpartition("</think>\n\n")[2].replace("</s>", "<|im_end|>") for turn in turns]
                for turns in (ours, theirs)
            )
        assert ours == theirs, case


def test_a_conversation_may_open_with_a_reply(tmp_path):
    cases = {"greeting": {"messages": [REPLY, AGAIN, LAST]}, "multi-turn": CASES["multi-turn"]}
    n_accepted = 0
    for name in NAMES:
        greeting, usual = prepared(name, tmp_path, cases)[2].values()
        if isinstance(greeting, list) and isinstance(usual, list):
            ours, expected = (without_listed_start(name, map(str.strip, runs[1::2])) for runs in (greeting, usual))
            assert ours == expected, name
            n_accepted += 1
    assert n_accepted > len(NAMES) // 2


def test_the_published_counts(results):
    page = (ROOT / "docs" / "reference" / "conversations.md").read_text()
    if f"`trl` {importlib.metadata.version('trl')} " not in page:
        pytest.skip("the counts are for another version of trl")
    accepted = Counter(case for *_, found in results.values() for case in found if isinstance(found[case], list))
    rows = [f"| {case} | {accepted[case]} | {len(NAMES) - accepted[case]} |" for case in CASES]
    assert "\n".join(rows) in page, "\n".join(rows)
