"""The grouped matmul on any GPU from Ampere on."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.common.tiles import Tiles, cut
from pallas_kernels.formats import Quantised, QuantisedActivations, merge_parts
from pallas_kernels.matmul.sm80 import own_tile
from pallas_kernels.matmul.sm80_kernel import Block
from pallas_kernels.matmul.sm80_shapes import choose_tiling, in_form


@jax.jit
def grouped_matmul(x: Array | QuantisedActivations, weights: Weight | Quantised, sizes: Array) -> Array:
    weights = merge_parts(weights)
    x = in_form(x, weights)
    rows = x.shape[0]
    groups, outputs, _ = weights.shape
    tiling = choose_tiling(x, weights, rows, groups)
    shape = tiling.shape
    tiles = cut(sizes, rows, shape.rows)
    most = len(tiles.counts)
    across = pl.cdiv(outputs, shape.outputs)

    def portable_grouped_matmul(x: Any, weights: Any, tiles: Tiles, out: Ref, scratch: Ref) -> None:
        tile, column = own_tile(most, across)
        group, start, count = (field[tile] for field in tiles)

        @pl.when(count > 0)
        def _() -> None:
            matrix = jax.tree.map(lambda part: part.at[group], weights)
            Block(tiling, x, matrix, out, scratch, column * shape.outputs, count, start).run()

    return launch(
        portable_grouped_matmul,
        x,
        weights,
        tiles,
        out_type=jax.ShapeDtypeStruct((rows, outputs), jnp.bfloat16),
        blocks=most * across,
        warpgroups=shape.threads // WARPGROUP,
        scratch_types=[tiling.scratch()],
    )
