"""What the checks on token files cost: opening and throughput, side by side with an earlier commit.

Each version runs in a process of its own, and they take turns.
"""

import contextlib
import functools
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fastloader as fl
from benchmarks.harness import Table, at_least, at_most, interleave, per_call

ROOT = Path(__file__).parent.parent
UNCHECKED = "e1d09df"  # the last commit without the checks
N_TOKENS, FORMATS, SHARDS = 1 << 24, ("bare", "llm.c", "Megatron"), (1, 100, 1000)
BATCHES = (12, 1024), (256, 2048)


def write_shards(folder, kind, n_shards):
    folder.mkdir()
    random, size = np.random.default_rng(0), N_TOKENS // n_shards
    for i in range(n_shards):
        tokens, header = random.integers(0, 50_256, size, np.uint16), np.zeros(256 * (kind == "llm.c"), np.int32)
        if kind == "llm.c":
            header[:3] = 20240520, 1, size
        elif kind == "Megatron":
            edges = np.unique([0, *random.integers(0, size, size // 700), size])
            n = len(edges) - 1
            columns = np.diff(edges).astype(np.int32), 2 * edges[:-1], np.arange(n + 1)
            start = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, n, n + 1)
            (folder / f"s{i}.idx").write_bytes(start + b"".join(column.tobytes() for column in columns))
        (folder / f"s{i}.bin").write_bytes(header.tobytes() + tokens.tobytes())


def serve():
    """Answers each line of input, which describes a measurement, with seconds a call."""

    @functools.lru_cache(maxsize=1)
    def batches(folder, sampler, batch_size, seq_len):
        return iter(fl.Loader(getattr(fl, sampler)(fl.open_corpus(folder), seq_len), batch_size, output="numpy"))

    for line in sys.stdin:
        seconds, folder, *loader = json.loads(line)
        if loader:
            print(per_call(batches(folder, *loader).__next__, seconds), flush=True)
        else:
            print(per_call(functools.partial(fl.open_corpus, folder), seconds / 4, 1), flush=True)


@contextlib.contextmanager
def version(tree, cache):
    """A function that has the code in `tree` take a measurement."""
    paths = os.pathsep.join(map(str, [tree, tree / "kernels", ROOT]))
    env = {**os.environ, "PYTHONPATH": paths, "FASTLOADER_CACHE_DIR": str(cache), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-P", "-c", "from benchmarks.checks import serve; serve()"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def measure(*case):
            print(json.dumps(case, default=str), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield measure


def _files(n):
    return "one file" if n == 1 else f"{n:,} files"


def _compare(folder):
    (old := folder / "old").mkdir()
    archive = subprocess.check_output(["git", "archive", UNCHECKED, "fastloader", "kernels"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    corpora = {(kind, n): folder / f"{kind}-{n}" for kind in FORMATS for n in SHARDS}
    for (kind, n), path in corpora.items():
        write_shards(path, kind, n)

    with version(old, folder / "old-cache") as before, version(ROOT, folder / "cache") as now:

        def compare(title, cases):
            table, ratios = Table(title, ["case", "without", "with", "ratio"]), []
            for name, case in cases.items():
                before(0, *case), now(0, *case)  # compiles the kernels, and fills the caches
                then, ours = interleave({0: before, 1: now}, lambda f, case=case: f(0.15, *case), 21).values()
                ratios.append(ours.median / then.median)
                table.rows.append([name, str(then), str(ours), f"{ratios[-1]:.2f}"])
            return table, max(ratios)

        table, worst = compare(
            "The checks on token files: time to open",
            {f"{kind}, {_files(n)}": [path] for (kind, n), path in corpora.items()},
        )
        yield table
        yield at_most("The checks on token files, added opening time at worst", 0.2, worst - 1, "%")
        cases = {
            f"{sampler} {size} x {length:,}, {_files(n)}": [corpora["Megatron", n], sampler, size, length]
            for n in (1, 1000)
            for sampler in ("Windows", "Packed")
            for size, length in BATCHES
        }
        table, worst = compare("The checks on token files: time a batch", cases)
        yield table
        yield at_least("The checks on token files, throughput kept at worst", 0.95, 1 / worst, "%")


def run(data):
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        yield from _compare(Path(folder))
