"""Averages latents over frames on the device, from the frames' boundaries."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fastloader.errors import BadValueError


def mean_pool(features: ArrayLike, bounds: ArrayLike) -> jax.Array:
    """Returns `[..., frames, dim]`: the mean of `features[..., bounds[j]:bounds[j + 1], :]` for each frame `j`.

    `features` is `[..., latents, dim]` and `bounds` is `[..., frames + 1]`. It equals `pool @ features`, works
    under `jit` and `grad`, and gives zeros for an empty frame.
    """
    values, edges = jnp.asarray(features), jnp.asarray(bounds)
    if values.ndim < 2 or edges.ndim < 1 or not jnp.issubdtype(edges.dtype, jnp.integer):
        raise BadValueError(
            f"mean_pool takes features [..., latents, dim] and integer bounds [..., frames + 1], but got "
            f"{values.shape} and {edges.dtype}{list(edges.shape)}."
        )
    starts, stops, latents = edges[..., :-1, None], edges[..., 1:, None], jnp.arange(values.shape[-2])
    dtype = jnp.result_type(values, float)
    members = ((starts <= latents) & (latents < stops)).astype(dtype)
    sums = jnp.matmul(members, values, precision="highest", preferred_element_type=jnp.promote_types(dtype, "float32"))
    return (sums / jnp.maximum(stops - starts, 1)).astype(dtype)
