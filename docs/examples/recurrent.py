"""Trains a recurrent model that carries its state from step to step.

fastloader prepare TEXT... --tokenizer bytes --out data
python recurrent.py data
"""

import sys

import jax
import jax.numpy as jnp

import fastloader as fl

VOCABULARY, WIDTH, LANES = 257, 64, 16


def loss_and_state(params, state, batch):
    def cell(state, token_and_reset):
        token, reset = token_and_reset
        state = jnp.tanh(params["embed"][token] + jnp.where(reset[:, None], 0, state) @ params["carry"])
        return state, state

    state, states = jax.lax.scan(cell, state, (batch["inputs"].T, batch["reset"].T))
    scores = jnp.take_along_axis(jax.nn.log_softmax(states @ params["out"]), batch["targets"].T[..., None], -1)[..., 0]
    return -jnp.sum(scores, where=batch["loss_mask"].T) / jnp.maximum(1, batch["loss_mask"].sum()), state


@jax.jit
def train_step(params, state, batch):
    # The state enters as a constant, which truncates backpropagation at the start of the row.
    (loss, state), gradients = jax.value_and_grad(loss_and_state, has_aux=True)(params, state, batch)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, gradients), state, loss


embed = jax.random.normal(jax.random.key(0), (VOCABULARY, WIDTH))
params = {"embed": embed, "carry": 0.5 * jnp.eye(WIDTH), "out": jnp.zeros((WIDTH, VOCABULARY))}
state = jnp.zeros((LANES, WIDTH))  # a checkpoint must hold this beside the loader's state

streams = fl.Streams(fl.open_corpus(f"{sys.argv[1]}/train"), 32, LANES, stream_len=1000, reset_at_documents=True)
for step, batch in enumerate(fl.Loader(streams, LANES, stop_step=101)):
    params, state, loss = train_step(params, state, batch)
    if step % 20 == 0:
        print(f"step {step} loss {loss:.4f}")
