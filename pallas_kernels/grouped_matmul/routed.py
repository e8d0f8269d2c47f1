"""The experts' matmuls, from each token's choices. Rows are sorted by expert only where that pays."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Quantised, Rounded, product_dtype
from pallas_kernels.fusion import fuses
from pallas_kernels.grouped_matmul import gpu_fp4_dealt, gpu_routed, grouped_matmul

type Weights = Float[Array, "experts *parts outputs inputs"] | Quantised


def through_experts(
    x: Float[Array, "tokens inputs"] | Rounded,
    chosen: Int[Array, "tokens n"],
    first: Weights,
    between: Callable[[Array], Array | Rounded],
    second: Weights,
    backend: Backend = "auto",
) -> Float[Array, "tokens n outputs"]:
    """`between(x @ first[e].T) @ second[e].T` for each chosen e. One past the last gives an undefined row."""
    flat, obstacle = chosen.ravel(), gpu_routed.obstacle(first) or gpu_routed.obstacle(second)
    obstacle = obstacle if product_dtype(x) == jnp.bfloat16 else "the rows are not bfloat16"
    if gpu_routed.suits(len(flat), first) and fuses("routed_matmul", backend, obstacle):
        return _unsorted(between(_unsorted(x, first, flat)), second, flat).reshape(*chosen.shape, -1)
    order, sizes = jnp.argsort(flat), jnp.bincount(flat, length=first.shape[0])
    inner = between(grouped_matmul(x[order // chosen.shape[1]], first, sizes, backend=backend))
    return grouped_matmul(inner, second, sizes, backend=backend)[inverse(order).reshape(chosen.shape)]


def _unsorted(x: Array | Rounded, weights: Weights, chosen: Array) -> Array:
    dealt = isinstance(weights, Quantised) and weights.fp4 and gpu_fp4_dealt.suits(len(chosen), weights)
    return (gpu_fp4_dealt if dealt else gpu_routed).routed_matmul(x, weights, chosen)


def inverse(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
