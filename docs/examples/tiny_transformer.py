"""The model that the examples share: one attention layer that keeps the segments of a row apart."""

import jax
import jax.numpy as jnp

VOCABULARY, WIDTH, HEADS, SEQ_LEN = 257, 32, 2, 64  # for tokenizer="bytes"


def init(seed=0, width=WIDTH):
    shapes = {
        "embed": (VOCABULARY, width),
        "place": (SEQ_LEN, width),
        "qkv": (width, 3 * width),
        "out": (width, VOCABULARY),
    }
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    scale = 0.2 * WIDTH / width
    return {
        name: scale * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def log_probabilities(params, batch):
    """`[batch, seq_len, VOCABULARY]`: of the token that follows each input."""
    x = params["embed"][batch["inputs"]] + params["place"][batch["positions"]]
    q, k, v = jnp.split((x @ params["qkv"]).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)
    ids = batch["segment_ids"]
    same_segment = ids[:, None, :, None] == ids[:, None, None, :]
    x += jax.nn.dot_product_attention(q, k, v, mask=same_segment, is_causal=True).reshape(x.shape)
    return jax.nn.log_softmax(x @ params["out"])


def target_scores(params, batch):
    """`[batch, seq_len]`: the log-probability of each target."""
    return jnp.take_along_axis(log_probabilities(params, batch), batch["targets"][..., None], -1)[..., 0]


def summed_loss(params, batch):
    """The sum over the targets to learn. Divide by `loss_mask.sum()` of the whole step, not of each part."""
    return -jnp.sum(target_scores(params, batch), where=batch["loss_mask"])


def descend(params, gradients, n_targets):
    return jax.tree.map(lambda p, g: p - g / n_targets, params, gradients)


@jax.jit
def train_step(params, batch):
    loss, gradients = jax.value_and_grad(summed_loss)(params, batch)
    n_targets = batch["loss_mask"].sum()
    return descend(params, gradients, n_targets), loss / n_targets
