"""Training from what `annotate` stored, with the models of the examples."""

import importlib
import re
import runpy
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import fastloader as fl
from fastloader.loader import annotating
from helpers import DATA, ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def losses_of(name, capsys, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]


def test_stored_outputs_give_the_loss_of_the_live_teacher(tmp_path):
    distill, random, sources = importlib.import_module("distill"), np.random.default_rng(0), {}
    teacher, student, loss = distill.init(), distill.init(seed=1, width=16), jax.jit(distill.distillation_loss)

    @jax.jit
    def top_k(batch):  # in float32, where a last bit that depends on the slot does not become a step of bfloat16
        scores, ids = jax.lax.top_k(distill.log_probabilities(teacher, batch), 4)
        return {"top_ids": ids, "top_scores": scores}

    for name, longest in ("fits", 65), ("is cut alike", 200):
        offsets = np.cumsum([0, *random.integers(1, longest + 1, 60)])
        corpus = fl.Corpus.from_arrays(random.integers(257, size=offsets[-1]), offsets)
        with mock.patch.multiple(annotating, RUN_TOKENS=500, RUN_ROWS=0):
            fl.annotate(corpus, top_k, tmp_path / name, name="teacher", seq_len=64, batch_size=8)
        sources[name] = fl.Packed(corpus.attach(tmp_path / name).select(random.permutation(60)[:40]), 64, seed=5)
    rows = fl.Columns(fl.Mix(sources, {"fits": 2, "is cut alike": 1}), ["top_ids", "top_scores"])
    for batch in fl.Loader(rows, 8, stop_step=6):
        stored = float(loss(student, batch))
        assert stored == pytest.approx(float(loss(student, batch | top_k(batch))), rel=1e-6)
        assert stored != pytest.approx(float(loss(student, batch | {"top_ids": batch["top_ids"][::-1]})), rel=1e-5)


def test_the_distillation_example_learns(tmp_path, capsys):
    texts = DATA / "v1/text.jsonl"
    fl.prepare(texts, tmp_path / "data", tokenizer="bytes", val=0, test=0)
    first, *_, last = losses_of("distill.py", capsys, tmp_path / "data", tmp_path / "teacher")
    assert last < 0.7 * first


def test_dpo_from_stored_references_has_the_losses_of_dpo_with_a_live_one(tmp_path, capsys):
    texts = [(f"{i * i}?", answer) for i in range(12) for answer in (" yes", " no" + "!" * (i % 3 + 70 * (i == 5)))]
    documents = [([*(ask + say).encode(), 256], [0] * len(ask) + [1] * (len(say) + 1)) for ask, say in texts]
    fl.write_corpus(tmp_path / "data", documents)
    stored = losses_of("dpo_stored.py", capsys, tmp_path / "data", tmp_path / "reference")
    assert stored == pytest.approx(losses_of("dpo.py", capsys, tmp_path / "data"), abs=5e-4)
    assert stored[0] == pytest.approx(np.log(2), abs=1e-4) and stored[-1] < 0.3 * stored[0]
