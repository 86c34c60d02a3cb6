"""What `sample` reads, and what filling in the middle costs `prepare`."""

import json
import os
import shutil
from pathlib import Path

import tokenizers

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, duration, interleave, once
from fastloader.prepare.tasks import task_bytes
from fastloader.tokenizers import hub

TOKENS = "<fim_prefix>", "<fim_middle>", "<fim_suffix>"
FILE_BYTES, N_FILES, SHORT = 1 << 26, 52, 400


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def _sample(text, folder):
    """The files are hard links to one, so that they take no more disk than it."""
    (inputs := folder / "inputs").mkdir()
    data = text * -(-FILE_BYTES // len(text))
    (inputs / "0.jsonl").write_bytes(data[: data.rindex(b"\n", 0, FILE_BYTES) + 1])
    for i in range(1, N_FILES):
        os.link(inputs / "0.jsonl", inputs / f"{i}.jsonl")
    total = N_FILES * (inputs / "0.jsonl").stat().st_size
    n_tasks, options = round(total / task_bytes(total)), {"split_by": "hash", "sharded": True, "overwrite": True}
    assert n_tasks >= 200
    fl.prepare(inputs, folder / "out", max_documents=9, val=0, test=0)  # imports, and loads the tokenizer
    before, manifests = _bytes_read(), []
    seconds = once(lambda: manifests.append(fl.prepare(inputs, folder / "out", sample=0.01, **options)))
    read, share = (_bytes_read() - before) / total, manifests[0].settings["sampled_share"]
    yield Table(
        f"sample=0.01 of {total / 1e9:.1f} GB of JSON Lines, in {n_tasks} tasks",
        ["share taken", "all that the process read, as a share of the input", "time"],
        [[f"{share:.2%}", f"{read:.2%}", duration(seconds)]],
    )
    yield at_most("the share of the input that sample=0.01 reads", 0.02, read, "%")


def _fill_in_middle(sources, folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(hub.fetch("openai-community/gpt2", "tokenizer.json")))
    tokenizer.add_special_tokens(list(TOKENS))
    tokenizer.save(str(path := folder / "tokenizer.json"))  # so that it is loaded once
    choices = {"without": None, "rate=0.5": fl.FillInMiddle(*TOKENS), "rate=1": fl.FillInMiddle(*TOKENS, rate=1)}
    table, targets = Table("Preparing with fill in the middle, and GPT-2's tokenizer", ["input", *choices]), []
    for name, source in sources.items():

        def measure(fim, source=source):
            seconds = once(lambda: fl.prepare(source, folder / "cut", tokenizer=path, fim=fim, val=0, test=0))
            shutil.rmtree(folder / "cut")
            return seconds

        measure(None)
        plain, half, _ = timings = interleave(choices, measure, 5).values()
        table.rows.append([f"{source.stat().st_size / 1e6:.0f} MB of {name}", *map(str, timings)])
        targets.append(at_least(f"the rate with fill in the middle, on {name}", 0.7, plain.median / half.median, "%"))
    yield from (table, *targets)


def run(data):
    shutil.rmtree(folder := data.folder / "recipes", ignore_errors=True)
    folder.mkdir()
    yield from _sample(lines := data.text.read_bytes(), folder)
    text = "\n\n".join(json.loads(line)["text"] for line in lines.splitlines())[:20_000_000]
    records = (json.dumps({"text": text[at : at + SHORT]}) + "\n" for at in range(0, len(text), SHORT))
    (short := folder / "short.jsonl").write_text("".join(records))
    yield from _fill_in_middle({"real documents": data.text, f"texts of {SHORT} characters": short}, folder)
    shutil.rmtree(folder)
