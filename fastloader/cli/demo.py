"""Prepare text, train a small model on it, stop, and resume. Works offline."""

import argparse
import json
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import fastloader as fl
from fastloader.cli.prepare import table

_BATCH_SIZE, _SEQ_LEN, _STEPS, _REPORT_EVERY = 16, 128, 400, 50
_MAX_DOCUMENTS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="text to train on (default: the source of Python's standard library)"
    )


def _train(batches: Any, model: Any, stop_step: int) -> tuple[Any, list[float]]:
    from fastloader.cli.model import train_step

    losses = []
    while (step := batches.step) < stop_step:
        model, loss = train_step(model, next(batches))
        losses.append(float(loss))
        if step == 0 or (step + 1) % _REPORT_EVERY == 0:
            print(f"step {step + 1:4}  loss {losses[-1]:.3f}", flush=True)
    return model, losses


def _tokens_per_second(loader: Any) -> float:
    with iter(loader) as batches:
        next(batches)
        started, before = time.perf_counter(), batches.stats.tokens
        while (elapsed := time.perf_counter() - started) < 0.5:
            next(batches)["targets"].block_until_ready()
        return float((batches.stats.tokens - before) / elapsed)


def run(files: list[str]) -> None:
    from fastloader.cli.model import new_model

    inputs = files or [str(Path(sysconfig.get_path("stdlib")) / "*.py")]
    with tempfile.TemporaryDirectory(prefix="fastloader-demo-") as folder:
        print(f"Preparing {', '.join(inputs)}", flush=True)
        manifest = fl.prepare(inputs, folder, tokenizer="bytes", max_documents=_MAX_DOCUMENTS)
        print(table(manifest), end="\n\n", flush=True)

        def new_loader() -> Any:
            return fl.Loader(fl.RandomWindows(fl.open_corpus(Path(folder, "train")), _SEQ_LEN), _BATCH_SIZE)

        with iter(new_loader()) as batches:
            model, first = _train(batches, new_model(), _STEPS // 2)
            saved = json.dumps(batches.get_state())
        print(f"Stopped. The loader's state is {len(saved)} bytes of JSON.")

        with iter(new_loader()) as batches:
            batches.set_state(json.loads(saved))
            print(f"Resumed in a new loader at step {batches.step}.")
            started = time.perf_counter()
            _, second = _train(batches, model, _STEPS)
            waited = batches.stats.wait_seconds / (time.perf_counter() - started)

        print(f"\nThe loss fell from {first[0]:.2f} to {sum(second[-20:]) / 20:.2f}.")
        print(f"Training waited for data {waited:.2%} of the time.")
        print(f"On its own, the loader yields {_tokens_per_second(new_loader()):,.0f} tokens a second.")
