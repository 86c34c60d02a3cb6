"""From JSON Lines to a token file. Each run is a fresh process, and its time includes loading the tokenizer."""

import hashlib
import importlib.util
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, in_new_process, interleave, memory, once
from fastloader.tokenizers import hub

END = 50256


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


def threads(source, out):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        _write(pool.map(_tiktoken().encode_to_numpy, _texts(source)), out)


def giga(source, out):
    import gigatoken

    definition = json.loads(hub.fetch("openai-community/gpt2", "tokenizer.json").read_text())
    tokenizer = gigatoken.Tokenizer.from_json(json.dumps({**definition, "added_tokens": []}))
    _write(map(tokenizer.encode, _texts(source)), out)


def ours(source, out):
    fl.prepare(source, out.parent, val=0, test=0)


def timed(name, source, folder):
    """Seconds, the digest of the tokens, and the peak of memory in MB."""
    (out := Path(folder, "train.bin")).parent.mkdir()
    seconds = once(lambda: globals()[name](source, out))
    with out.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    shutil.rmtree(folder)
    return seconds, digest, memory("VmHWM")


def run(data):
    names = {
        "fastloader prepare": "ours",
        "json.loads, tiktoken and tofile": "loop",
        "tiktoken on all threads": "threads",
    }
    if importlib.util.find_spec("gigatoken"):
        names["gigatoken"] = "giga"
    out, digests, size = data.folder / "prepared", set(), sum(len(text.encode()) for text in _texts(data.text))
    shutil.rmtree(out, ignore_errors=True)

    def measure(name):
        seconds, digest, _ = in_new_process(timed, name, data.text, out)
        digests.add(digest)
        assert len(digests) == 1, f"{name} gives other tokens"
        return seconds

    timings = interleave(names, measure)
    rows = [[name, str(timing), f"{size / timing.median / 1e6:.1f}"] for name, timing in timings.items()]
    yield Table(f"Preparing {size / 1e6:.0f} MB of real text with GPT-2's tokenizer", ["", "time", "MB a second"], rows)
    mine, theirs, *_ = timings.values()
    yield at_least("prepare, against a tiktoken loop", 8, theirs.median / mine.median)

    table, peaks = Table("Peak memory of prepare", ["input", "once", "ten times"]), []
    for label, suffix in ("many JSON Lines files", "jsonl"), ("one text file", "txt"):
        (folder := data.folder / "copies").mkdir(exist_ok=True)
        for copy in range(10):
            with (folder / f"{copy if suffix == 'jsonl' else 0}.{suffix}").open("a", encoding="utf-8") as file:
                # Numbered, so that no part is one already done.
                file.writelines(
                    json.dumps(f"{copy} {t}") + "\n" if suffix == "jsonl" else f"{copy} {t}\n"
                    for t in _texts(data.text)
                )
            if copy in (0, 9):
                peaks.append(in_new_process(timed, "ours", folder, out)[2])
        shutil.rmtree(folder)
        table.rows.append([label, *(f"{peak:.0f} MB" for peak in peaks[-2:])])
    yield table
    yield at_most("prepare, peak memory", 1000, max(peaks), " MB")
