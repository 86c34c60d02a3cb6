"""DPO with stored reference log-probabilities, so that training never runs or holds the reference model.

fastloader prepare RECORDS... --tokenizer bytes --mask-prompt --preferences --out data
python dpo_stored.py data reference-outputs
"""

import sys

import jax
import jax.numpy as jnp
from tiny_transformer import SEQ_LEN, init, summed_loss, target_scores

import fastloader as fl

BETA, LEARNING_RATE = 0.1, 0.3


def log_probability(params, inputs, targets, loss_mask):
    """Of the answer in one side of one pair. Padding comes last, so causal attention never lets it reach a target."""
    positions = jnp.arange(SEQ_LEN)
    row = {"inputs": inputs, "targets": targets, "loss_mask": loss_mask, "positions": positions}
    return -summed_loss(params, {name: array[None] for name, array in {**row, "segment_ids": 0 * positions}.items()})


def dpo_loss(params, batch):
    of_batch = jax.vmap(jax.vmap(lambda *side: log_probability(params, *side)))  # gives [batch, 2]
    chosen, rejected = (of_batch(batch["inputs"], batch["targets"], batch["loss_mask"]) - batch["reference"]).T
    return -jax.nn.log_sigmoid(BETA * (chosen - rejected)).mean()


@jax.jit
def train_step(params, batch):
    loss, gradients = jax.value_and_grad(dpo_loss)(params, batch)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


@jax.jit
def answer_scores(params, batch):
    return {"reference": jnp.where(batch["loss_mask"], target_scores(params, batch), 0)}


corpus, out, params = fl.open_corpus(f"{sys.argv[1]}/train"), sys.argv[2], init()

# Each side of a pair is a document, so its slots add up to the log-probability of its answer.
# The long documents that are split here are the ones that Preferences drops.
options = {"name": "initial weights", "seq_len": SEQ_LEN, "batch_size": 16, "per": "document", "overflow": "split"}
fl.annotate(corpus, lambda batch: answer_scores(params, batch), out, **options)

pairs = fl.Columns(fl.Preferences(corpus.attach(out), SEQ_LEN, overflow="drop"), ["reference"])
for step, batch in enumerate(fl.Loader(pairs, batch_size=8, stop_step=41)):
    params, loss = train_step(params, batch)
    if step % 10 == 0:
        print(f"step {step} loss {loss:.4f}")
