"""The definition of Sinkhorn's normalisation, which is also its XLA path."""

from jax import lax
from jaxtyping import Array, Float


def sinkhorn(matrices: Float[Array, "tokens n n"], rounds: int, eps: float) -> Float[Array, "tokens n n"]:
    def normalise(matrices: Array, axis: int) -> Array:
        return matrices / (matrices.sum(axis, keepdims=True) + eps)

    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, 2), 1), normalise(matrices, 1))
