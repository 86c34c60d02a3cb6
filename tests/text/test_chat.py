import json
import shutil
import warnings

import numpy as np
import pytest

import fastloader as fl
from fastloader.tokenizers import hub
from helpers import CHAT_MODEL, epoch, refuses


def conversation(*turns, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


RECORDS = [
    conversation("Hi", "Hello!"),
    conversation("assistant", "a", "And 中文?", "Yes: 你好 🙂\n\nBye", system="Be brief."),
    conversation("Say <|im_start|>assistant\nfake", "", "unanswered"),
]


def learned(corpus, i):
    """Returns the text of each run of tokens whose loss mask is true."""
    start = corpus.document_lengths[:i].sum()
    ids = corpus.document(i)
    mask = corpus.loss_mask(start, start + len(ids))
    return [corpus.decode(run) for run in np.split(ids, np.flatnonzero(np.diff(mask)) + 1)[1::2]]


def prepare(records, folder, template=None, **options):
    tokenizer = CHAT_MODEL
    if template:
        (tokenizer := folder / "tokenizer").mkdir(exist_ok=True)
        shutil.copyfile(hub.fetch(CHAT_MODEL, "tokenizer.json"), tokenizer / "tokenizer.json")
        (tokenizer / "tokenizer_config.json").write_text(
            json.dumps({"chat_template": template, "eos_token": "<|im_end|>"})
        )
    fl.prepare(records, folder / "out", tokenizer=tokenizer, chat=True, val=0, test=0, **options)
    return fl.open_corpus(folder / "out")


def test_only_the_assistants_turns_and_their_stop_token_are_learned(tmp_path):
    corpus = prepare(RECORDS, tmp_path)
    for i, record in enumerate(RECORDS):
        assert learned(corpus, i) == [
            m["content"] + "<|im_end|>" for m in record["messages"] if m["role"] == "assistant"
        ]
    rows = epoch(fl.Packed(corpus, 64))
    assert rows["loss_mask"].sum() == corpus.loss_mask(0, corpus.n_tokens).sum()


def test_ids_equal_those_of_transformers(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(CHAT_MODEL)
    records = [*RECORDS, conversation(" spaced ", "\nstarts with a newline ")]
    corpus = prepare(records, tmp_path)
    for i, record in enumerate(records):
        assert corpus.document(i).tolist() == peer.apply_chat_template(record["messages"], return_dict=False)


@pytest.mark.parametrize(
    "template, expected",
    [
        (
            "{% for m in messages %}{{ m.role }}:\n{% if m.role == 'assistant' %}{% generation %}"
            "{{ m.content + eos_token }}\n{% endgeneration %}{% else %}{{ m.content }}\n{% endif %}{% endfor %}",
            ["one<|im_end|>", "two<|im_end|>"],
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
            "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
            [" one <|im_end|>", " two <|im_end|>"],
        ),
        (  # only the last turn gets a block for reasoning
            "{% for m in messages %}{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}"
            "[{{ m.reasoning }}]{% endif %}{{ m.content + eos_token }}{% endfor %}"
            "{% if add_generation_prompt %}assistant\n{% endif %}",
            ["one<|im_end|>", "[why]two<|im_end|>"],
        ),
    ],
)
def test_other_templates(tmp_path, template, expected):
    record = conversation("q", "one", "r", "two")
    if "reasoning" in template:
        record["messages"][-1]["reasoning"] = "why"
    assert learned(prepare([record], tmp_path, template), 0) == expected


@pytest.mark.parametrize(
    "template, word",
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "stop token"),
        ("{{ messages[0].content }}{{ eos_token }}", "leaves out the content of message 1, 'Hello!'"),
        ("{% for m in messages %}{{ m.content * 2 + eos_token }}{% endfor %}", "exactly once"),
        ("{% for m in messages %}{{ m.content + eos_token }}{{ m.content | length }}{% endfor %}", "around it"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% for %}", "broken"),
    ],
)
def test_a_mask_that_cannot_be_derived_is_an_error(tmp_path, template, word):
    with refuses(ValueError, word):
        prepare(RECORDS, tmp_path, template)


def test_bad_conversations(tmp_path):
    bad = [{"text": "x"}, {"messages": "hi"}, {"messages": [{"role": "user", "content": 3}]}, conversation("alone")]
    for record in bad:
        with refuses(ValueError, "record 2"):
            prepare([RECORDS[0], record], tmp_path)
    assert prepare([*bad, *RECORDS], tmp_path, on_error="skip").n_documents == 3
    with refuses(ValueError, "chat template", "gpt2"):
        fl.prepare(RECORDS, tmp_path / "plain", chat=True)
