"""From text to token files, against other tools. Each run is a new process, and includes loading the tokenizer."""

import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, duration, in_new_process, interleave, once
from fastloader.prepare.processes import usable_cores
from fastloader.tokenizers import hub

END = 50256
DATATROVE_BATCH = 1000


def _texts(source):
    with open(source, encoding="utf-8") as lines:
        for line in lines:
            yield json.loads(line)["text"].strip()


def _tiktoken():
    import tiktoken.load
    from tiktoken_ext.openai_public import r50k_pat_str

    files = (str(hub.fetch("openai-community/gpt2", name)) for name in ("merges.txt", "vocab.json"))
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(*files)
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def _write(documents, out):
    np.concatenate([part for ids in documents for part in (ids, [END])], dtype=np.uint16, casting="unsafe").tofile(out)


def loop(source, out):
    encoding = _tiktoken()
    with open(out, "wb") as file:
        for text in _texts(source):
            np.array([*encoding.encode_ordinary(text), END], np.uint16).tofile(file)


def giga(source, out):
    import gigatoken

    definition = json.loads(hub.fetch("openai-community/gpt2", "tokenizer.json").read_text())
    tokenizer = gigatoken.Tokenizer.from_json(json.dumps({**definition, "added_tokens": []}))
    _write(map(tokenizer.encode, _texts(source)), out)


def datatrove(source, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    definition = str(hub.fetch("openai-community/gpt2", "tokenizer.json"))
    writer = DocumentTokenizer(
        str(out.parent), definition, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=DATATROVE_BATCH
    )
    logs, cores = str(out.parent / "logs"), usable_cores()
    LocalPipelineExecutor([JsonlReader(source), writer], 8, cores, logs, start_method="fork").run()


def ours(source, out):
    fl.prepare(source, out.parent, val=0, test=0)


def sharded(source, out):
    fl.prepare(source, out.parent, val=0, test=0, sharded=True)


def command(source, out):
    arguments = "prepare", source, "--out", out.parent, "--val", "0", "--test", "0", "--sharded"
    subprocess.run([sys.executable, "-m", "fastloader", *arguments], check=True, capture_output=True)


def timed(name, source, folder):
    """Seconds, and the digest of the tokens."""
    (out := Path(folder, "train.bin")).parent.mkdir()
    seconds, digest = once(lambda: globals()[name](source, out)), hashlib.sha256()
    corpus = fl.open_corpus(folder, dtype="uint16")
    for at in range(0, corpus.n_tokens, 1 << 24):
        digest.update(corpus.tokens(at, min(at + (1 << 24), corpus.n_tokens)))
    shutil.rmtree(folder)
    return seconds, digest.hexdigest()


def run(data):
    inputs, one, many = data.large_inputs, "one JSON Lines file", "8 JSON Lines files"
    contenders = {
        ("json.loads, tiktoken and tofile", one): "loop",
        ("fl.prepare", one): "ours",
        ("fastloader prepare --sharded, from its start", one): "command",
        **{("fl.prepare, sharded", kind): "sharded" for kind in inputs if kind != many},
    }
    if importlib.util.find_spec("gigatoken"):
        contenders["gigatoken", one] = "giga"
    out, digests, size = data.folder / "prepared", set(), sum(len(text.encode()) for text in _texts(inputs[one]))
    shutil.rmtree(out, ignore_errors=True)

    def measure(key, env=None):
        seconds, digest = in_new_process(timed, contenders.get(key, key[0]), inputs[key[1]], out, env=env)
        digests.add(digest)
        assert len(digests) == 1, f"{key} gives other tokens"
        return seconds

    timings = interleave({key: key for key in contenders}, measure, rounds=3)
    rows = [[*key, str(timing), f"{size / timing.median / 1e6:.1f}"] for key, timing in timings.items()]
    # It gives each file to one worker, and takes so long that it runs once.
    peer_time = measure(("datatrove", many), data.transformers_env | {"TOKENIZERS_PARALLELISM": "false"})
    rows.insert(1, ["datatrove", many, duration(peer_time), f"{size / peer_time / 1e6:.1f}"])
    title = f"Preparing {size / 1e6:.0f} MB of real text with GPT-2's tokenizer"
    yield Table(title, ["", "input", "time", "MB a second"], rows)
    loop_time = next(iter(timings.values())).median
    for name in "fl.prepare", "fl.prepare, sharded":
        yield at_least(f"{name}, against a tiktoken loop", 12, loop_time / timings[name, one].median)
        yield at_least(f"{name}, against datatrove", 4, peer_time / timings[name, one].median)
