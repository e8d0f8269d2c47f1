"""Normalisation, in float32 whatever the activations' type."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from dsa_jax.layers.params import param


def inverse_rms(x: Float[Array, "... dim"], eps: float) -> Float[Array, "... 1"]:
    return lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + eps)


class RmsNorm(nnx.Module):
    def __init__(self, dim: int, eps: float) -> None:
        self.weight = param((dim,), jnp.float32, mean=1.0)
        self.eps = eps

    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        return (x * inverse_rms(x, self.eps) * self.weight[...]).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, dim: int, eps: float) -> None:
        self.weight = param((dim,), jnp.float32, mean=1.0)
        self.bias = param((dim,), jnp.float32)
        self.eps = eps

    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32)
        return (centred * inverse_rms(centred, self.eps) * self.weight[...] + self.bias[...]).astype(x.dtype)
