"""What the order costs: held-out loss of the example model, trained for one epoch on documents sorted by source."""

import gzip
import shutil
import statistics

import jax
import numpy as np

import fastloader as fl
from benchmarks.data import DOCUMENTATION
from benchmarks.harness import Table
from docs.examples import tiny_transformer as model

BATCH_SIZE, SEEDS, TOKENS_A_SOURCE = 64, (0, 1, 2), 1 << 21
# The defaults are for billions of tokens. A block here is 64 rows, so that there are still 2,000 of them.
ORDERS = {
    "global shuffle": True,
    "BlockShuffle, width 256": fl.BlockShuffle(block_tokens=1 << 12, width=256),
    "BlockShuffle, width 16": fl.BlockShuffle(block_tokens=1 << 12, width=16),
    "BlockShuffle, width 2": fl.BlockShuffle(block_tokens=1 << 12, width=2),
    "no shuffle": False,
}
SOURCES = {
    "kernel manual": "usr/share/doc/linux-doc*/Documentation/admin-guide/**/*.rst.gz",
    "device trees": "usr/share/doc/linux-doc*/Documentation/devicetree/**/*.yaml.gz",
    "Python manual": "usr/share/doc/python3*/html/_sources/library/*.txt",
    "translations": "usr/share/doc/linux-doc*/Documentation/translations/**/*.rst.gz",
}


def sorted_by_source(data):
    """Training and held-out corpora of bytes. Every 20th document of each source is held out."""
    if not (folder := data.folder / "by-source").exists():
        documents, root = [], data.debian_packages(*DOCUMENTATION)
        for pattern in SOURCES.values():
            files = sorted(root.glob(pattern))
            texts = [gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files]
            ends = np.cumsum([len(text) + 1 for text in texts])
            documents += [[*text, 256] for text in texts[: np.searchsorted(ends, TOKENS_A_SOURCE)]]
        fl.write_corpus(folder, documents, eos_id=256)
        shutil.rmtree(root)
    corpus = fl.open_corpus(folder)
    held_out = np.arange(corpus.n_documents) % 20 == 0
    return corpus.select(~held_out), corpus.select(held_out)


def held_out_loss(train, val, shuffle, seed):
    params = model.init(seed)
    windows = fl.Windows(train, model.SEQ_LEN, seed=seed, shuffle=shuffle, segments=True)
    for batch in fl.Loader(windows, BATCH_SIZE, epochs=1, drop_remainder=True):
        params, _ = model.train_step(params, batch)
    summed_loss, total, n_targets = jax.jit(model.summed_loss), 0, 0
    for batch in fl.Loader(fl.Windows(val, model.SEQ_LEN, pad=True, segments=True), 256, epochs=1):
        total, n_targets = total + float(summed_loss(params, batch)), n_targets + int(batch["loss_mask"].sum())
    return total / n_targets


def run(data):
    train, val = sorted_by_source(data)
    losses = {name: [held_out_loss(train, val, shuffle, seed) for seed in SEEDS] for name, shuffle in ORDERS.items()}
    best = statistics.mean(losses["global shuffle"])
    yield Table(
        f"Held-out loss after one epoch of {train.n_tokens / 1e6:.1f} M bytes sorted by source",
        ["order", *(f"seed {seed}" for seed in SEEDS), "mean, against the global shuffle"],
        [
            [name, *(f"{loss:.4f}" for loss in own), f"{statistics.mean(own) / best - 1:+.1%}"]
            for name, own in losses.items()
        ],
    )
