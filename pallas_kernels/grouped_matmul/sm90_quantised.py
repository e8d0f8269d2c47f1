"""The grouped matmul on Hopper, with FP8 or FP4 weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tiles import ALIGN, Tiles
from pallas_kernels.formats import Quantised, QuantisedActivations, merge_parts
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_kernel import is_meant, multiply
from pallas_kernels.matmul.sm90_shape import SLAB, choose_shape


def cut_evenly(sizes: Array, rows: int, tile: int) -> Tiles:
    """As `tiles.cut`, but a group's tiles share its slabs evenly, so that no block gets only the full ones."""
    ends = jnp.minimum(jnp.cumsum(sizes), rows)
    begins = jnp.pad(ends, (1, 0))[:-1]
    aligned = begins & -ALIGN
    slabs = jnp.where(ends > begins, (ends - aligned + SLAB - 1) // SLAB, 0)
    tiles = -(-slabs // (tile // SLAB))
    tile_ends = jnp.cumsum(tiles)
    index = jnp.arange(min(rows, (rows + len(sizes) * (tile + ALIGN - 2)) // tile))
    groups = jnp.minimum((index[:, None] >= tile_ends).sum(1), len(sizes) - 1)

    def edge(i: Array) -> Array:
        row = aligned[groups] + SLAB * (i * slabs[groups] // jnp.maximum(tiles[groups], 1))
        return jnp.clip(row, begins[groups], ends[groups])

    within = index - (tile_ends - tiles)[groups]
    return Tiles(groups, edge(within), edge(within + 1) - edge(within))


@jax.jit
def grouped_matmul(x: QuantisedActivations, weights: Quantised, sizes: Array) -> Array:
    weights = merge_parts(weights)
    shape = choose_shape(x.shape[0], len(sizes), weights.shape[1], x.shape[1], type(weights), gated=False)
    return multiply(x, [weights], cut_evenly(sizes, x.shape[0], shape.rows), shape)[0]


def takes_gate(x: Array | QuantisedActivations, matrices: Sequence[Any], gate: Gate | None) -> bool:
    return gate is not None and is_meant(x, matrices[0]) and matrices[0].shape[1:-2] == (2,)


@jax.jit(static_argnames="gate")
def gated_matmul(x: QuantisedActivations, weights: Quantised, sizes: Array, gate: Gate) -> QuantisedActivations:
    weights = merge_parts(weights)
    shape = choose_shape(x.shape[0], len(sizes), weights.shape[1], x.shape[1], type(weights), gated=True)
    return QuantisedActivations(*multiply(x, [weights], cut_evenly(sizes, x.shape[0], shape.rows), shape, gate))
