"""Direct preference optimization in plain JAX.

fastloader prepare RECORDS... --tokenizer bytes --mask-prompt --preferences --out data
python dpo.py data
"""

import sys

import jax
from tiny_transformer import SEQ_LEN, init, summed_loss

import fastloader as fl

BETA, LEARNING_RATE = 0.1, 0.3


def log_probability(params, side):
    """Of the answer in one side of one pair. Padding comes last, so causal attention never lets it reach a target."""
    positions = jax.numpy.arange(SEQ_LEN)
    row = {**side, "positions": positions, "segment_ids": 0 * positions}
    return -summed_loss(params, {name: array[None] for name, array in row.items()})


def dpo_loss(params, reference, batch):
    of_batch = jax.vmap(jax.vmap(log_probability, (None, 0)), (None, 0))  # gives [batch, 2]
    chosen, rejected = (of_batch(params, batch) - of_batch(reference, batch)).T
    return -jax.nn.log_sigmoid(BETA * (chosen - rejected)).mean()


@jax.jit
def train_step(params, reference, batch):
    loss, gradients = jax.value_and_grad(dpo_loss)(params, reference, batch)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), loss


pairs = fl.Preferences(fl.open_corpus(f"{sys.argv[1]}/train"), SEQ_LEN, overflow="drop")
print(pairs.stats)

params = reference = init()
for step, batch in enumerate(fl.Loader(pairs, batch_size=8, stop_step=41)):
    params, loss = train_step(params, reference, batch)
    if step % 10 == 0:
        print(f"step {step} loss {loss:.4f}")
