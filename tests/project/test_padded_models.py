"""Padded rows in models that use them: the two examples, and distilgpt2 where transformers is installed."""

import random
import re
import runpy
import sys

import numpy as np
import pytest

import fastloader as fl
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the warnings of transformers are not ours

EXAMPLES, MODEL = ROOT / "docs" / "examples", "distilbert/distilgpt2"
RECORDS = [
    {"prompt": "The capital of France is", "completion": " Paris."},
    {"prompt": "One", "completion": " more"},
    {"prompt": "She opened the door of the old house, and", "completion": " went in."},
    {"prompt": "Two and", "completion": " two make four, as you know."},
    {"prompt": "My dog", "completion": " barks."},
]


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_reward_model_learns_the_score_of_every_held_out_document(tmp_path, monkeypatch, capsys):
    draw, records = random.Random(0), []
    for _ in range(300):  # the score is the share of "+", and some documents are longer than a row
        share = draw.random()
        records.append(
            {"text": "".join(draw.choices("+-", [share, 1 - share], k=draw.randint(30, 80))), "score": share}
        )
    for record in records[::7]:
        record["score"] = None
    fl.prepare(records, tmp_path, tokenizer="bytes", keep=["score"], val=0.1)
    out = run_example("reward_model.py", monkeypatch, capsys, tmp_path)
    correlation, count = re.search(r"correlation (\S+) over (\d+)", out).groups()
    assert (
        float(correlation) > 0.9 and int(count) == np.isfinite(fl.open_corpus(tmp_path / "val").column("score")).sum()
    )


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch").set_num_threads(1)
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)


def test_each_example_has_one_loss_however_it_is_laid_out(model, tmp_path):
    import torch

    fl.prepare(RECORDS, tmp_path, tokenizer=MODEL, mask_prompt=True, val=0, test=0)
    corpus, alone = fl.open_corpus(tmp_path / "train"), []
    for i in range(len(RECORDS)):
        ids, learned = corpus.document(i).astype(int), corpus.loss_mask(*corpus.document_offsets[i : i + 2])
        labels = torch.tensor(np.where(learned, ids, -100))[None]
        alone.append(model(torch.tensor(ids)[None], labels=labels).loss.item() * learned[1:].sum())

    def losses(rows, batch_size, **options):
        """Summed for each document, with the keys that the trainer would get."""
        rows, sums = fl.Layout(fl.Columns(rows, ["_document"]), "huggingface"), np.zeros(len(RECORDS) + 1)
        for batch in fl.Loader(rows, batch_size, epochs=1, output="torch", **options):
            labels, documents, _ = (batch.pop(name) for name in ("labels", "_document", "valid"))
            hidden, learned = model.transformer(**batch, use_cache=False).last_hidden_state, labels[:, 1:] >= 0
            logits = model.lm_head(hidden[:, :-1][learned])
            each = torch.nn.functional.cross_entropy(logits, labels[:, 1:][learned], reduction="none")
            np.add.at(sums, documents.reshape(len(labels), -1).expand_as(labels)[:, 1:][learned].numpy(), each.numpy())
        return sums[:-1]

    for side in "left", "right":
        padded = fl.Padded(corpus, 16, shift=False, side=side, pad_id=7)
        np.testing.assert_allclose(losses(padded, 6), alone, rtol=1e-4)
        np.testing.assert_allclose(losses(padded, 3, lengths=[4, 8, 16]), alone, rtol=1e-4)
    aligned = fl.Packed(corpus, 32, shift=False, align=4)
    assert aligned.rows_per_epoch == 2
    np.testing.assert_allclose(losses(aligned, 2), alone, rtol=1e-4)


def test_a_prompt_continues_in_a_left_padded_batch_as_it_does_alone(model, tmp_path, monkeypatch, capsys):
    import transformers

    fl.prepare(RECORDS, tmp_path, tokenizer=MODEL, prompts=True, val=0, test=0)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", {MODEL: model}.get)
    lines = run_example("generate.py", monkeypatch, capsys, MODEL, tmp_path).splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for record, line in zip(RECORDS, lines, strict=True):
        given = tokenizer(record["prompt"], return_tensors="pt")
        new = model.generate(**given, max_new_tokens=8, do_sample=False)[0, given["input_ids"].shape[1] :]
        assert line == f"{record['prompt']!r} -> {tokenizer.decode(new, skip_special_tokens=True)!r}"
