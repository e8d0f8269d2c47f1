"""Matrix products. Weights are [out, in], as checkpoints have them."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.layers.params import param
from dsa_jax.sharding import Axes
from pallas_kernels.arrays import contract


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, axes: Axes = ()) -> None:
        self.weight = param((outputs, inputs), dtype, axes, std=inputs**-0.5)

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return contract("ti,oi->to", x, self.weight[...], x.dtype)

    def float32(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        """The product before it is rounded to `x`'s type."""
        weight = self.weight[...]
        if weight.dtype == x.dtype:
            return contract("ti,oi->to", x, weight)
        # Three bfloat16 terms add up to a float32 weight exactly, and keep the product on the tensor cores.
        terms = []
        for _ in range(3):
            terms.append(lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7))
            weight = weight - terms[-1]
        return contract("ti,noi->tno", x, jnp.stack(terms).astype(x.dtype)).sum(1)
