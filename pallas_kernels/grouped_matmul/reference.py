"""The definition of the grouped matmul."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def grouped_matmul(
    x: Float[Array, "rows inputs"], weights: Float[Array, "groups outputs inputs"], sizes: Int[Array, " groups"]
) -> Float[Array, "rows outputs"]:
    group = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(x))
    every = jnp.einsum("ri,goi->rgo", x.astype(jnp.float32), weights.astype(jnp.float32), precision="highest")
    return every[jnp.arange(len(x)), group].astype(x.dtype)
