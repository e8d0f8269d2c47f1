"""What `project` is asked for, and the products that XLA does well."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.arrays import contract
from pallas_kernels.common.stacks import StackSlice, Weight, read
from pallas_kernels.formats import Quantised, QuantisedActivations

LARGE_MATRIX = 2**16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normed:
    """Rows before an RMS norm and their rounding to FP8."""

    x: Float[Array, "rows inputs"]
    weight: Float[Array, " inputs"] | StackSlice
    eps: float = field(metadata={"static": True})
    ue8m0: bool = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Product:
    """`x @ weight.T` in `dtype`. With groups, each share of the outputs reads its own share of the columns of `x`."""

    x: Float[Array, "rows groups*inputs"] | QuantisedActivations
    weight: Float[Array, "outputs inputs"] | StackSlice | Quantised
    dtype: DTypeLike = field(metadata={"static": True})
    groups: int = field(default=1, metadata={"static": True})
    origin: Normed | None = None  # Of `x`. If every kernel starts from there, `x` is never computed.


def unrounded_product(x: Array, weight: Weight, dtype: DTypeLike = jnp.float32) -> Array:
    weight = read(weight)
    if weight.dtype == x.dtype == jnp.bfloat16 and weight.size >= LARGE_MATRIX:
        # On a CPU, `contract` would first copy the matrix to float32, which takes longer than a few rows' products.
        def on_cpu(x: Array, weight: Array) -> Array:
            return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=jnp.float32).astype(dtype)

        return lax.platform_dependent(x, weight, cpu=on_cpu, default=partial(contract, "ti,oi->to", dtype=dtype))
    if weight.dtype == x.dtype or weight.dtype != jnp.float32:
        return contract("ti,oi->to", x, weight, dtype)
    # Three bfloat16 terms add up to a float32 weight exactly, and keep the product on the tensor cores.
    terms = []
    for _ in range(3):
        terms.append(lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7))
        weight = weight - terms[-1]
    return contract("ti,noi->tno", x, jnp.stack(terms).astype(x.dtype)).sum(1).astype(dtype)
