"""From conversations in JSON Lines to tokens with a loss mask, with SmolLM2's tokenizer and chat template.

Each run is a fresh process. Our time includes reading the file, loading the tokenizer and starting the workers. The
peer's is that of `map` alone, on a data set and a tokenizer that are already loaded.
"""

import itertools
import json
import shutil
import tempfile

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, in_new_process, interleave, once
from fastloader.prepare.processes import ProcessPool, usable_cores
from fastloader.tokenizers import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS = 24_000_000
QUESTION, ANSWER = 200, 800  # characters, on average


def write_conversations(path, text, turns, n_characters):
    """Consecutive stretches of `text` become the messages. A turn is a question and its answer."""
    rng, at = np.random.default_rng(0), 0
    with path.open("w", encoding="utf-8") as file:
        for n in itertools.cycle(turns):
            messages = []
            for role, mean in [("user", QUESTION), ("assistant", ANSWER)] * n:
                start, at = at, at + int(rng.integers(mean // 4, mean * 7 // 4))
                messages.append({"role": role, "content": text[start:at].strip() or "Yes."})
            if at > min(n_characters, len(text)):
                return path
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def ours(source, out, processes):
    """Seconds, and the numbers of tokens and of learned tokens."""
    model = hub.fetch(MODEL, "tokenizer.json").parent  # from the disk, as the peer's is
    hub.fetch(MODEL, "tokenizer_config.json")
    with ProcessPool(usable_cores()) as pool:
        options = {"executor": pool, "workers": usable_cores()} if processes else {}
        seconds = once(lambda: fl.prepare(source, out, tokenizer=model, chat=True, val=0, test=0, **options))
    corpus = fl.open_corpus(out)
    counts = corpus.n_tokens, int(corpus.loss_mask(0, corpus.n_tokens).sum())
    shutil.rmtree(out)
    return seconds, *counts


def peer(source, cache, num_proc, batch_size):
    import datasets
    import transformers

    datasets.disable_progress_bars()
    template = json.loads(hub.fetch(MODEL, "tokenizer_config.json").read_text())["chat_template"]
    # The peer finds replies only by generation tags, which this template lacks.
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    reply = "{{ '<|im_start|>assistant\n' }}{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    assert turn in template
    tagged = template.replace(
        turn, "{% if message['role'] == 'assistant' %}" + reply + "{{ '\n' }}{% else %}" + turn + "{% endif %}"
    )
    definition = str(hub.fetch(MODEL, "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=definition, chat_template=tagged)

    def encode(batch):
        return tokenizer.apply_chat_template(
            batch["messages"], return_assistant_tokens_mask=True, tokenizer_kwargs={"return_attention_mask": False}
        )

    with tempfile.TemporaryDirectory(dir=cache) as folder:
        rows, results = datasets.Dataset.from_json(source, cache_dir=folder), []
        options = {"batched": True, "batch_size": batch_size, "num_proc": num_proc, "remove_columns": ["messages"]}
        seconds = once(lambda: results.append(rows.map(encode, **options)))
        masks = results[0].data["assistant_masks"].combine_chunks().flatten().to_numpy()
    return seconds, len(masks), int(masks.sum())


def run(data):
    with open(data.text, encoding="utf-8") as lines:
        text = "\n\n".join(json.loads(line)["text"] for line in lines)
    (folder := data.folder / "conversations").mkdir(exist_ok=True)
    shutil.rmtree(out := folder / "out", ignore_errors=True)
    source = write_conversations(folder / "chats.jsonl", text, (1, 2, 3, 4, 5), CHARACTERS)
    sample = write_conversations(folder / "sample.jsonl", text, (1, 2, 3, 4, 5), CHARACTERS // 4)
    environment, size = data.transformers_env, source.stat().st_size

    def peer_on(path, setting):
        return lambda: in_new_process(peer, path, folder, *setting, env=environment)

    # With one process, the tokenizer uses all cores itself.
    settings = [(None, 1000), (usable_cores(), 100), (usable_cores(), 1000)]
    best = min(settings, key=lambda setting: peer_on(sample, setting)()[0])
    contenders = {
        "fastloader prepare, the command's processes": lambda: in_new_process(ours, source, out, True),
        "fl.prepare, on its default threads": lambda: in_new_process(ours, source, out, False),
        "datasets.map, num_proc={}, batch_size={}".format(*best): peer_on(source, best),
    }
    counts = set()

    def measure(contender):
        seconds, *own = contender()
        counts.add(tuple(own))
        assert len(counts) == 1, f"the numbers of tokens, and of learned tokens, differ: {counts}"
        return seconds

    timings = interleave(contenders, measure, 3)
    rows = [[name, str(timing), f"{size / timing.median / 1e6:.1f}"] for name, timing in timings.items()]
    yield Table(f"Preparing {size / 1e6:.0f} MB of conversations of 1 to 5 turns", ["", "time", "MB a second"], rows)
    mine, _, theirs = timings.values()
    yield at_least("conversations, against datasets.map", 7, theirs.median / mine.median)

    def preparing(n):
        path = write_conversations(folder / f"turns-{n}.jsonl", text, [n], len(text) // 4)
        records = [json.loads(line) for line in path.read_bytes().splitlines()[:40]]
        return lambda: fl.prepare(records, out, tokenizer=MODEL, chat=True, val=0, test=0, workers=1, overwrite=True)

    timings = interleave({n: preparing(n) for n in (20, 200)}, once)
    rows = [[str(n), str(timing)] for n, timing in timings.items()]
    yield Table("Preparing 40 long conversations on one worker", ["turns in each", "time"], rows)
    yield at_most("200 turns, against 20", 20, timings[200].median / timings[20].median, "x")
    shutil.rmtree(folder)
