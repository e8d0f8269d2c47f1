"""Products with one matrix."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.collectives import total
from dsa_jax.layers.matrix import Matrix
from dsa_jax.sharding import Axes
from pallas_kernels.arrays import contract
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Quantised
from pallas_kernels.matmul import matmul


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, axes: Axes = ()) -> None:
        super().__init__((outputs, inputs), dtype, axes)

    def __call__(
        self, x: Float[Array, "tokens inputs"], backend: Backend, *, summed: bool = True
    ) -> Float[Array, "tokens outputs"]:
        """Where the inputs are cut over devices, their products are added up, unless the caller will do it."""
        weight = self.stored()
        if isinstance(weight, Quantised):
            out = self.result(matmul(self.operand(x), weight, backend=backend))
        else:
            out = contract("ti,oi->to", x, weight, x.dtype)
        return total(out, self.axes[-1]) if summed else out


class Float32Linear(Matrix):
    """A product that is neither given rounded inputs nor rounded itself. No published model quantises these."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, axes: Axes = ()) -> None:
        super().__init__((outputs, inputs), dtype, axes)

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        weight = self.stored()
        if isinstance(weight, Quantised):
            return self.result(matmul(x.astype(jnp.float32), weight, backend="xla"))  # The kernels take no float32.
        if weight.dtype == x.dtype:
            return contract("ti,oi->to", x, weight)
        # Three bfloat16 terms add up to a float32 weight exactly, and keep the product on the tensor cores.
        terms = []
        for _ in range(3):
            terms.append(lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7))
            weight = weight - terms[-1]
        return contract("ti,noi->tno", x, jnp.stack(terms).astype(x.dtype)).sum(1)
