import importlib.util
import json
import re
import subprocess
import sys
import time

import numpy as np
import pytest

import fastloader as fl
from fastloader.cli import benchmark, main, peers
from helpers import ROOT, take

MINE = """
import time
import numpy as np

calls = []

def slow(batch_size, seq_len):
    calls.append((batch_size, seq_len))
    for _ in range(20):
        time.sleep(0.002)
        yield {"lengths": np.ones(batch_size), "ids": np.zeros((batch_size, 2 * seq_len), np.uint8)}

def listed():
    calls.append("listed")
    return ["a", "b"]

used = iter([1])
once, number, empty, demanding = lambda: used, lambda: 3, lambda: [], lambda folder: []
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    np.arange(300, 2300, dtype=np.uint16).tofile(tmp_path / "train.bin")
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def call(*args, path="train.bin", status=0):
        small = "--batch-size", 4, "--seq-len", 8, "--rounds", 2, "--seconds", 0.001
        assert main(["benchmark", path, *map(str, (*small, *args))]) == status
        return capsys.readouterr()[status]

    yield call
    sys.modules.pop("mine", None)


def test_it_times_the_users_loaders(run):
    options = "--against", "mine:slow", "--against", "mine:listed", "--no-peers", "--output", "numpy"
    started = time.perf_counter()
    ours, slow, listed = json.loads(run(*options, "--json"))["results"]
    assert len(slow["seconds"]) == 2 and 0.002 < min(slow["seconds"]) < (time.perf_counter() - started) / 48
    assert slow["tokens_per_second"] == pytest.approx(64 / np.mean(slow["seconds"]))
    assert [own["gives"] for own in (ours, slow, listed)] == ["numpy int32[4, 8]", "numpy uint8[4, 16]", "no array"]
    calls = sys.modules["mine"].calls
    assert calls.count("listed") == 1 and calls.count((4, 8)) == 4  # 65 batches, 20 at a time


def test_the_table_says_what_was_left_out_and_has_no_target(run, remote, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find_spec(name))
    monkeypatch.setattr(benchmark, "_MAX_WORKERS", 0)
    np.arange(300, 2300, dtype=np.uint16).tofile(remote.folder / "train.bin")
    remote.upload()
    options = [f"--storage-option={name}={value}" for name, value in remote.options.items() if isinstance(value, str)]
    text = run(*options, path=f"{remote.url}/train.bin")
    assert re.search(r"\nfastloader +jax int32\[4, 8\] +[\d.]+ .s ±\d+% +[\d,]+ +1.00x\n", text)
    assert re.search(r"\nfastloader, from that copy +jax int32.*\nGrain +jax int32\[4, 8\] +0 ", text)
    assert "BlockShuffle" in text and "torch is not installed" in text and "target" not in text


def test_bad_arguments_are_refused(run):
    for arguments, words in [
        (["--against", "mine"], "module:function"),
        (["--against", "absent.inner:f"], "no module absent"),
        (["--against", "mine:absent"], "no function absent"),
        (["--against", "mine:demanding"], "'folder'"),
        (["--against", "mine:number"], "returned a int"),
        (["--against", "mine:empty"], "gave no batch"),
        (["--against", "mine:once", "--no-peers"], "a new iterable"),
        (["--seq-len", 500], "needs 2,001"),
        (["--rounds", 1], "--rounds"),
        (["--seconds", "nan"], "--seconds"),
    ]:
        assert words in run(*arguments, "--output", "numpy", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["jax", "numpy", "torch"])
@pytest.mark.parametrize("peer", [peers.pytorch, peers.tuned_pytorch, peers.grain_pipeline])
def test_peers_give_the_rows_that_the_loader_does(peer, output):
    pytest.importorskip("torch")
    for tokens in np.arange(40_000, 40_161, dtype=np.uint16), np.arange(100_000, 100_161, dtype=np.uint32):
        loader = fl.Loader(fl.Windows(fl.Corpus.from_arrays(tokens), 8), 4, output=output)
        both = take(loader, 10), take(peer(tokens, 4, 8, 0, output), 10)  # two epochs
        for name in "inputs", "targets":
            assert (
                len({(type(batch[name]), batch[name].dtype, batch[name].shape) for own in both for batch in own}) == 1
            )
            ours, theirs = (np.concatenate([np.asarray(batch[name]) for batch in own]).tolist() for own in both)
            assert sorted(ours) == sorted(theirs) and theirs[:20] != sorted(theirs[:20])


@pytest.mark.slow
def test_it_runs_beside_pytorch_and_the_manuals_loader(run, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "mine.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/benchmarking.md").read_text(), re.S)[1]
    )
    results = json.loads(run("--output", "torch", "--against", "mine:batches", "--json"))["results"]
    assert {own["loader"]: own["gives"] for own in results} == {
        "mine:batches": "numpy int32[4, 8]",
        **dict.fromkeys(
            ["fastloader", "PyTorch DataLoader", "DataLoader, tuned collate_fn", "Grain"], "torch int64[4, 8]"
        ),
    }


def test_the_projects_benchmarks_share_the_timing_without_importing_the_package():
    code = "import sys, benchmarks.harness as h; print(h.Timing([1, 3]), 'fastloader' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], cwd=ROOT).decode() == "2 s ±25% False\n"
