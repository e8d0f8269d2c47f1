"""The definition of the indexer's logits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def index_logits(
    q: Float[Array, "tokens heads dim"],
    keys: Float[Array, "*tokens entries dim"],
    key_scales: Float[Array, "*tokens entries"],
    weights: Float[Array, "tokens heads"],
) -> Float[Array, "tokens entries"]:
    """How much each token wants each entry. Tokens share the keys, or each has its own."""
    # Or XLA on a GPU makes this an FP8 matmul, which accumulates with fewer bits.
    q, keys = jax.lax.optimization_barrier((q.astype(jnp.float32), keys.astype(jnp.float32)))
    dots = jnp.matmul(q, keys.mT, precision="highest")
    # Weights can be negative, so they cannot move inside the ReLU.
    return (jax.nn.relu(dots) * weights[..., None]).sum(1) * key_scales
