"""The model that the examples share: one attention layer that keeps the segments of a row apart."""

import jax
import jax.numpy as jnp

VOCABULARY, WIDTH, HEADS, SEQ_LEN = 257, 32, 2, 64  # for tokenizer="bytes"


def init(seed=0):
    shapes = {
        "embed": (VOCABULARY, WIDTH),
        "place": (SEQ_LEN, WIDTH),
        "qkv": (WIDTH, 3 * WIDTH),
        "out": (WIDTH, VOCABULARY),
    }
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return {name: 0.2 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=True)}


def summed_loss(params, batch):
    """The sum over the targets to learn. Divide by `loss_mask.sum()` of the whole step, not of each part."""
    x = params["embed"][batch["inputs"]] + params["place"][batch["positions"]]
    q, k, v = jnp.split((x @ params["qkv"]).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)
    ids = batch["segment_ids"]
    same_segment = ids[:, None, :, None] == ids[:, None, None, :]
    x += jax.nn.dot_product_attention(q, k, v, mask=same_segment, is_causal=True).reshape(x.shape)
    scores = jnp.take_along_axis(jax.nn.log_softmax(x @ params["out"]), batch["targets"][..., None], -1)[..., 0]
    return -jnp.sum(scores, where=batch["loss_mask"])


def descend(params, gradients, n_targets):
    return jax.tree.map(lambda p, g: p - g / n_targets, params, gradients)


@jax.jit
def train_step(params, batch):
    loss, gradients = jax.value_and_grad(summed_loss)(params, batch)
    n_targets = batch["loss_mask"].sum()
    return descend(params, gradients, n_targets), loss / n_targets
