"""Pre-trains on a recipe from a JSON file: a bucket, filters, upsampling, caps, an annealing phase and exclusions.

    python recipe.py recipe.json CHECKPOINT

The corpora were prepared with `--tokenizer bytes`, and those that are filtered with `--keep score`. After a kill, run
it again on any number of processes, and it carries on. For several hosts, call `jax.distributed.initialize()` first.

Each phase's "max_epochs" bounds that phase alone. To extend a run, add a phase: another "steps" may change a phase's
weights, which a state refuses. To drop documents from step 10 on, add `"10": {"web": [7, 8]}` to "exclude".
"""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tiny_transformer import SEQ_LEN, init, train_step

import fastloader as fl


def make_source(config, path, seed=0, copies_from_score=None):
    corpus = fl.open_corpus(path, storage_options=config["storage_options"])
    if copies_from_score:  # a document gets the copies of the highest threshold that it reaches, or none
        scores, copies = corpus.column("score"), np.zeros(corpus.n_documents, int)
        for threshold in sorted(copies_from_score, key=float):
            copies[scores >= float(threshold)] = copies_from_score[threshold]
        corpus = corpus.select(np.repeat(np.arange(len(copies)), copies))  # in stored order, so few requests
    return fl.Packed(corpus, SEQ_LEN, seed=seed, shuffle=fl.BlockShuffle(**config["shuffle"]))


def make_rows(config):
    sources = {name: make_source(config, **own) for name, own in config["sources"].items()}
    weights, row = {}, 0
    for phase in config["phases"]:
        n_rows = phase["steps"] * config["batch_size"]  # they learn at most SEQ_LEN tokens each, so the caps hold
        weights[row] = fl.cap_weights(sources, phase["weights"], n_rows * SEQ_LEN, max_epochs=phase["max_epochs"])
        row += n_rows
    rows = fl.Mix(sources, weights, by="tokens")
    for step, documents in config["exclude"].items():
        rows = fl.Exclude(rows, documents, from_row=fl.first_row(int(step), config["batch_size"]), everywhere=True)
    return rows


def train(config, checkpoint):
    mesh, stop_step = Mesh(np.array(jax.devices()), ("data",)), sum(phase["steps"] for phase in config["phases"])
    sharding = NamedSharding(mesh, P("data"))
    loader = fl.Loader(make_rows(config), config["batch_size"], sharding=sharding, stop_step=stop_step)
    loader.check_hosts()
    print(loader.usage(stop_step), f"most repeats of a document: {loader.repeats(stop_step)}", sep="\n")

    with iter(loader) as batches:
        params = dict(np.load(checkpoint)) if checkpoint.exists() else init()
        if "loader" in params:
            batches.set_state(json.loads(params.pop("loader").item()))
        params = jax.device_put(jax.device_get(params), NamedSharding(mesh, P()))
        for batch in batches:
            params, loss = train_step(params, batch)
            print(f"step {batches.step - 1} loss {loss:.5f}", flush=True)
            if batches.step % config["save_every"] == 0 and jax.process_index() == 0:
                np.savez(
                    partial := checkpoint.with_suffix(".tmp.npz"), loader=json.dumps(batches.get_state()), **params
                )
                os.replace(partial, checkpoint)  # so that a kill leaves a whole checkpoint


if __name__ == "__main__":
    train(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
