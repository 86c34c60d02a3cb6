"""The demo's language model: an MLP that predicts the next byte from the last few, trained with Adam."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_VOCABULARY, _CONTEXT, _EMBEDDING, _HIDDEN, _LEARNING_RATE = 257, 8, 16, 256, 6e-3


class Model(NamedTuple):
    """The weights and Adam's state: the running means of the gradients and of their squares, and the step count."""

    weights: Any
    mean: Any
    variance: Any
    steps: Any


def new_model() -> Model:
    keys = jax.random.split(jax.random.key(0), 2)
    weights = {
        "embed": jax.random.normal(keys[0], (_VOCABULARY, _EMBEDDING)),
        "hidden": jax.random.normal(keys[1], (_CONTEXT * _EMBEDDING, _HIDDEN)) / (_CONTEXT * _EMBEDDING) ** 0.5,
        "out": jnp.zeros((_HIDDEN, _VOCABULARY)),
    }
    zeros = jax.tree.map(jnp.zeros_like, weights)
    return Model(weights, zeros, zeros, jnp.zeros(()))


def _loss(weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
    seq_len = batch["inputs"].shape[1]
    embedded = jnp.pad(weights["embed"][batch["inputs"]], ((0, 0), (_CONTEXT - 1, 0), (0, 0)))
    context = jnp.concatenate([embedded[:, i : i + seq_len] for i in range(_CONTEXT)], -1)
    logits = jax.nn.relu(context @ weights["hidden"]) @ weights["out"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["targets"][..., None], -1).mean()


@jax.jit
def train_step(model: Model, batch: dict[str, jax.Array]) -> tuple[Model, jax.Array]:
    loss, gradients = jax.value_and_grad(_loss)(model.weights, batch)
    steps = model.steps + 1
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, model.mean, gradients)
    variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, model.variance, gradients)
    rate = _LEARNING_RATE * jnp.sqrt(1 - 0.99**steps) / (1 - 0.9**steps)
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), model.weights, mean, variance)
    return Model(weights, mean, variance, steps), loss
