"""What the tests of fine-tuning data share."""

import csv
import json

import numpy as np
import pyarrow.feather
import pyarrow.parquet

from helpers import write_jsonl

CONTROLS = ["<s>", "</s>", "<u>", "<a>", "<end>", "<call>", "<result>"]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{{ {'assistant': '<a>', 'user': '<u>', 'tool': '<result>'}.get(m.role, m.role + ':') }}"
    "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]  # bytes that stand for themselves in a vocabulary
_ALPHABET = [*map(chr, _SHOWN), *(chr(256 + i) for i in range(256 - len(_SHOWN)))]


def write_tokenizer(folder, controls, **config):
    """A tokenizer of single bytes and these special tokens, so that a mask can be read character by character."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": token, **flags} for i, token in enumerate(controls, 256)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(_ALPHABET)}, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", **config}))
    return folder


def user(content):
    return {"role": "user", "content": content}


def reply(content, **others):
    return {"role": "assistant", "content": content, **others}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def shown(corpus):
    """The text of each document, with « » around what is learned."""
    texts = []
    for start, stop in zip(corpus.document_offsets[:-1], corpus.document_offsets[1:], strict=True):
        ids, mask = corpus.tokens(start, stop), corpus.loss_mask(start, stop)
        cuts = np.flatnonzero(np.diff(mask)) + 1
        runs = zip(np.split(ids, cuts), np.split(mask, cuts), strict=True)
        texts.append("".join(f"«{corpus.decode(run)}»" if flags[0] else corpus.decode(run) for run, flags in runs))
    return texts


def written(folder, records, kind):
    path = folder / f"records.{kind}"
    if kind == "jsonl":
        write_jsonl(path, records)
    elif kind == "csv":
        with path.open("w", newline="") as file:
            (writer := csv.DictWriter(file, records[0])).writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records)
    else:
        write = pyarrow.parquet.write_table if kind == "parquet" else pyarrow.feather.write_feather
        write(records if isinstance(records, pyarrow.Table) else pyarrow.Table.from_pylist(records), path)
    return path
