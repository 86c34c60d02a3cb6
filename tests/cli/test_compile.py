import os
import re

import numba
import pytest

from fastloader.cli import main
from helpers import command, files_in, run_python

TRAINING = """
    import sys, numpy as np, fastloader as fl
    tokens = np.arange(5000) % 200
    for dtype in "uint8", "uint16":
        tokens.astype(dtype).tofile(f"{dtype}.bin")
    corpora = [
        fl.open_corpus("uint8.bin", dtype="uint8", eos_id=7),
        fl.open_corpus("uint16.bin", dtype="uint16", eos_id=7, read="pread").select(range(0, 24, 2)),
    ]
    blocks = fl.BlockShuffle(block_tokens=500, width=2)
    for make in (
        lambda corpus: fl.Packed(corpus, 64),
        lambda corpus: fl.Packed(corpus, 64, shift=False),
        lambda corpus: fl.Packed(corpus, 64, shuffle=blocks),
        lambda corpus: fl.Windows(corpus, 64, segments=True),
    ):
        mix = fl.Exclude(fl.Mix({"a": make(corpora[0]), "b": make(corpora[1])}, {"a": 1, "b": 1}), {"a": [1]})
        for compact in False, True:
            loader = fl.Loader(mix, 8, output="numpy", rank=0, world_size=2, balance=True, compact=compact)
            next(iter(loader)), loader.remaining(1, source="b"), iter(loader).get_state()
"""


@pytest.mark.slow
def test_after_compile_a_run_adds_nothing_to_the_cache(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    result = command("compile", "--dtype", "uint8", "--dtype", "uint16", env={**os.environ, **env})
    (count,) = re.findall(rf"^(\d+) kernels are in {tmp_path}/kernels", result.stdout)
    cached = files_in(tmp_path / "kernels")
    assert sum(name.endswith(".nbc") for name in cached) == int(count) and result.stderr == ""
    run_python(TRAINING, env=env, cwd=tmp_path)
    assert files_in(tmp_path / "kernels") == cached


def test_compile_refuses_a_folder_that_it_cannot_write(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file"))
    assert main(["compile"]) == 1
    assert re.search(rf"{tmp_path}/file.*Set NUMBA_CACHE_DIR", capsys.readouterr().err)
