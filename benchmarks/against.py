"""Times `prepare` side by side with another checkout of the project, on each kind of record.

    python -m benchmarks.against CHECKOUT --scratch DIR

Each checkout runs in a process of its own, with its own cache of kernels. Both must write the same tokens.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.conversations import MODEL, write_conversations
from benchmarks.data import Data
from benchmarks.harness import Table, Timing, at_least

CHARACTERS, SHORT, N_IDS = 24_000_000, 400, 300
KINDS = {"long text": {}, "short text": {}, "conversations": {"tokenizer": MODEL, "chat": True}, "ids": {}}
# It uses only the public interface, since the other checkout may be of any version.
SERVER = """
import json, sys, tempfile, time
import fastloader as fl

for line in sys.stdin:
    source, scratch, options = json.loads(line)
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        started = time.perf_counter()
        manifest = fl.prepare(source, out, val=0, test=0, **options)
        seconds = time.perf_counter() - started
    print(json.dumps([seconds, manifest.splits["train"].checksums["train.bin"], fl.__file__]), flush=True)
"""


def inputs(data):
    (folder := data.folder / "against").mkdir(exist_ok=True)
    text = "\n\n".join(json.loads(line)["text"] for line in data.text.read_bytes().splitlines())[:CHARACTERS]
    ids = data.real.tokens(0, min(data.real.n_tokens, CHARACTERS // 8) // N_IDS * N_IDS).reshape(-1, N_IDS).tolist()
    records = {
        "short text": ({"id": at, "text": text[at : at + SHORT]} for at in range(0, len(text), SHORT)),
        "ids": ({"input_ids": row, "labels": [-100] * 100 + row[100:], "attention_mask": [1] * N_IDS} for row in ids),
    }
    for kind, own in records.items():
        (folder / f"{kind}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in own))
    write_conversations(folder / "conversations.jsonl", text, (1, 2, 3, 4, 5), CHARACTERS // 2)
    return {kind: folder / f"{kind}.jsonl" for kind in KINDS} | {"long text": data.text}


@contextlib.contextmanager
def serving(checkout, scratch, cache):
    """Yields a function that prepares a file with this checkout, and returns the seconds and the tokens' checksum."""
    paths = os.pathsep.join(map(str, (checkout, checkout / "kernels")))
    env = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(scratch / "against" / cache)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", SERVER], env=env, **pipes) as process:

        def prepare(source, options):
            print(json.dumps([str(source), str(scratch), options]), file=process.stdin, flush=True)
            seconds, checksum, module = json.loads(process.stdout.readline())
            assert Path(module).is_relative_to(checkout), f"{module} was imported in place of {checkout}"
            return seconds, checksum

        yield prepare


def compare(data, checkout, kinds, rounds):
    sources, here, rows, targets = inputs(data), Path(__file__).resolve().parents[1], [], []
    with serving(checkout, data.folder, "theirs") as other, serving(here, data.folder, "ours") as this:
        for kind in kinds:
            timings = {other: Timing(), this: Timing()}
            assert len({prepare(sources[kind], KINDS[kind])[1] for prepare in timings}) == 1, f"{kind}: other tokens"
            for i in range(rounds):
                for prepare in (other, this) if i % 2 else (this, other):
                    timings[prepare].append(prepare(sources[kind], KINDS[kind])[0])
            rate = Timing(theirs / ours for theirs, ours in zip(*timings.values(), strict=True)).median
            rows.append([kind, f"{sources[kind].stat().st_size / 1e6:.0f}", *map(str, timings.values())])
            targets.append(at_least(f"the rate of prepare on {kind}, against the other checkout", 0.95, rate, "%"))
    return [Table(f"prepare, against {checkout}", ["input", "MB", "other checkout", "this checkout"], rows), *targets]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="the root of another copy of the project")
    parser.add_argument("--scratch", metavar="DIR", type=Path, required=True, help="as for python -m benchmarks")
    parser.add_argument("--text", metavar="FILE", help="your own JSON Lines with a 'text' field")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    results = compare(Data(given.scratch, text=given.text), given.checkout.resolve(), given.kinds, given.rounds)
    items = [dataclasses.asdict(result) for result in results]
    print(report.tables(items), report.targets(items), sep="\n\n")
