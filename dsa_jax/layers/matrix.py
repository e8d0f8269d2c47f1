"""Stored matrices: plain, FP8 or FP4. They are [out, in], as checkpoints have them."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from checkpoints_convert.quantisation import Storage, layout
from dsa_jax.layers.params import param
from dsa_jax.sharding import Axes
from pallas_kernels.formats import Quantised, Rounded, expand


class Matrix(nnx.Module):
    """One matrix, or a stack of them. It is plain until `quantise` gives it a `scale` beside its `weight`."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, axes: Axes = ()) -> None:
        self.shape, self.quantised, self.power_of_two = shape, False, False
        self.weight = param(shape, dtype, axes, std=shape[-1] ** -0.5)

    def quantise(self, storage: Storage, power_of_two: bool) -> None:
        """Change how a matrix that is still abstract is stored. `power_of_two` is for its inputs' scales."""
        values, scales = layout(storage, self.shape)
        self.quantised, self.power_of_two = True, power_of_two
        self.weight = param(*values, self.weight.axes, std=self.weight.std)
        self.scale = param(*scales, self.weight.axes)

    def stored(self) -> Array | Quantised:
        return Quantised(self.weight[...], self.scale[...]) if self.quantised else self.weight[...]

    def expanded(self, dtype: DTypeLike) -> Array:
        return expand(self.stored(), dtype)

    def operand(self, x: Float[Array, "rows inputs"]) -> Array | Rounded:
        """`x` as it enters a product: in E4M3 if the matrix is quantised, except that float32 rounds nothing."""
        return Rounded.of(x, self.power_of_two) if self.quantised and x.dtype != jnp.float32 else x
