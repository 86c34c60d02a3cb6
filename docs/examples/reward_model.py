"""A reward model in plain JAX, trained on one score for each document.

fastloader prepare RECORDS... --tokenizer bytes --keep score --val 0.1 --out data
python reward_model.py data
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from tiny_transformer import HEADS, SEQ_LEN, init

import fastloader as fl

LEARNING_RATE = 0.1


def rewards(params, batch):
    """Each is read at the row's last token, which attends to the whole document."""
    x = params["embed"][batch["tokens"]] + params["place"][batch["positions"]]
    q, k, v = jnp.split((x @ params["qkv"]).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    return x[jnp.arange(len(x)), batch["length"] - 1] @ params["out"][:, 0]


def squared_error(params, batch):
    real = batch["length"] > 0  # false for empty and excluded documents, and the rows that fill the last batch
    return jnp.sum((rewards(params, batch) - batch["score"]) ** 2, where=real) / jnp.maximum(real.sum(), 1)


@jax.jit
def train_step(params, batch):
    loss, gradients = jax.value_and_grad(squared_error)(params, batch)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


def scored(split):
    corpus = fl.open_corpus(f"{sys.argv[1]}/{split}")
    known = ~np.isnan(corpus.column("score").astype(float))  # a null score is NaN
    print(f"{split}: leaving out {np.sum(~known)} documents with no score")
    return corpus.select(known)


def labelled_rows(corpus):
    rows = fl.Padded(corpus, SEQ_LEN, shift=False, overflow="truncate_start")
    print(rows.stats)
    return fl.Columns(rows, ["score", "_document"])


params = init()
for step, batch in enumerate(fl.Loader(labelled_rows(scored("train")), batch_size=16, stop_step=121)):
    params, loss = train_step(params, batch)
    if step % 40 == 0:
        print(f"step {step} loss {loss:.4f}")

# One reward for each held-out document, in the corpus's order.
held_out = scored("val")
found = np.full(held_out.n_documents, np.nan)
for batch in fl.Loader(labelled_rows(held_out), batch_size=16, epochs=1):
    real = np.asarray(batch["length"]) > 0
    found[np.asarray(batch["_document"])[real]] = np.asarray(jax.jit(rewards)(params, batch))[real]
known = ~np.isnan(found)
print(
    f"correlation {np.corrcoef(found[known], held_out.column('score')[known])[0, 1]:.3f} over {known.sum()} documents"
)
