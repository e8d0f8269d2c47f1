"""Dense products on any GPU from Ampere on."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import Quantised, QuantisedActivations, is_weight_only
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.sm80_few import ROWS, bits
from pallas_kernels.matmul.sm80_kernel import Block
from pallas_kernels.matmul.sm80_shapes import choose_tiling, in_form, is_meant

BAND = 8  # Tiles of rows that pass over the outputs together, so that both operands are found in the L2 cache.


def is_first_choice(x: Array | QuantisedActivations, weight: Quantised, *_: Any) -> bool:
    """On Hopper too, for a few rows of a four-bit format: its own kernel's blocks do not split the inputs."""
    return is_meant() or (is_weight_only(weight) and bits(weight) == 4 and x.shape[0] <= ROWS)


def own_tile(tiles: int, across: int) -> tuple[Array, Array]:
    """This block's tile of rows, and its tile of outputs."""
    block = lax.axis_index("block")
    first = lax.div(block, BAND * across) * BAND
    height = jnp.minimum(tiles - first, BAND)
    within = block - first * across
    return first + lax.rem(within, height), lax.div(within, height)


def matmul(x: Array | QuantisedActivations, weight: Quantised, all_outputs: int = 0) -> Array:
    return multiply(Product(x, weight, jnp.bfloat16))


@jax.jit
def multiply(product: Product) -> Array:
    x = in_form(product.x, product.weight)
    rows = x.shape[0]
    outputs, inputs = product.weight.shape
    tiling = choose_tiling(x, product.weight, rows, 1)
    shape = tiling.shape
    tiles = pl.cdiv(rows, shape.rows)
    across = pl.cdiv(outputs, shape.outputs)

    def portable_matmul(x: Any, weight: Any, out: Ref, scratch: Ref) -> None:
        tile, column = own_tile(tiles, across)
        start = tile * shape.rows
        first = column * shape.outputs
        first_input = lax.div(first, outputs // product.groups) * inputs if product.groups > 1 else 0
        count = jnp.minimum(rows - start, shape.rows)
        Block(tiling, x, weight, out, scratch, first, count, start, first_input=first_input).run()

    return launch(
        portable_matmul,
        x,
        product.weight,
        out_type=jax.ShapeDtypeStruct((rows, outputs), product.dtype),
        blocks=tiles * across,
        warpgroups=shape.threads // WARPGROUP,
        scratch_types=[tiling.scratch()],
    )
