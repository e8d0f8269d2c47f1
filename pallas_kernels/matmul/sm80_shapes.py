"""What `sm80_kernel` takes, and the choice of its form and tiles."""

import itertools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import dispatch
from pallas_kernels.common.stacks import Weight
from pallas_kernels.formats import BLOCK, Quantised, QuantisedActivations, product_dtype
from pallas_kernels.gpus import PORTABLE_SHARED_BYTES
from pallas_kernels.matmul.sm80_block_decoders import BLOCK_DECODERS
from pallas_kernels.matmul.sm80_few import OUTPUTS, ROWS
from pallas_kernels.matmul.sm80_tiling import UNIT, Shape, Tiling
from pallas_kernels.weight_only import Int4Groups

type Rows = Array | QuantisedActivations

WARPS = 8
HEIGHTS = 8, 16, 32, 64, 128  # A block's rows.
WIDTHS = 32, 64, 128, 256  # Its outputs.
_START = 2**19  # The bits that a block could have read in the time it takes to start and to end.


def is_meant(*_: Any) -> bool:
    """Hopper has kernels of its own."""
    return not dispatch.gpu().is_hopper


def unsupported_reason(x: Rows, weights: Weight | Quantised, *_: Any) -> str | None:
    if product_dtype(x) != jnp.bfloat16:
        return "the rows are not bfloat16"
    high, wide = OUTPUTS, UNIT
    if isinstance(weights, Quantised):
        if problem := weights.misfit():
            return problem
        if len(weights.shape) > 3:  # No block of scales may span two parts.
            high = max(high, weights.block[0])
    elif weights.dtype != jnp.bfloat16:
        return "the weights are not bfloat16"
    if isinstance(weights, Int4Groups) and weights.block[1] % UNIT:
        return f"groups of {weights.block[1]} inputs are not a multiple of {UNIT}"
    outputs, inputs = weights.shape[-2:]
    if outputs % high or inputs % wide:
        return f"matrices of {outputs} x {inputs} are not a multiple of {high} x {wide}"
    return None


def in_form(x: Rows, weights: Weight | Quantised) -> Rows:
    """Rows that the tensor cores cannot take in FP8 are widened here, once, and not in every block that reads them."""
    if not isinstance(x, QuantisedActivations):
        return x
    if dispatch.gpu().has_fp8 and type(weights) in BLOCK_DECODERS and x.block == BLOCK:
        return x
    return x.expand(jnp.bfloat16)


def _tile_rows(rows: int, groups: int) -> list[int]:
    """A tile holds most groups' rows whole, since each tile decodes its weights anew."""
    each = rows / groups
    likely = min(rows, each + 2 * each**0.5 + 1)
    enough = next((height for height in HEIGHTS if height >= likely), HEIGHTS[-1])
    return [height for height in HEIGHTS if height == enough or (height < enough and groups == 1)]


def _divide(height: int, outputs: int) -> Shape:
    """Warps have the largest tiles that their registers hold, and those left over split the inputs."""
    row_warps = pl.cdiv(height, 8 * ROWS)
    tiles = height // ROWS // row_warps
    output_tiles = 4 if outputs * row_warps > 2 * OUTPUTS * WARPS else 2
    output_warps = outputs // (OUTPUTS * output_tiles)
    return Shape(output_tiles, (tiles,), output_warps, row_warps, WARPS // (output_warps * row_warps), UNIT, 2)


def _deepest(tiling: Tiling, room: int) -> Tiling | None:
    """The longest steps of which three fit, or else two. A step lies within one group of scales, or has whole ones."""
    matrices = tiling.matrices
    whole = matrices.shape[-1]
    if isinstance(matrices, Int4Groups):
        whole = matrices.block[1] if matrices.block[1] & (matrices.block[1] - 1) else whole
    for stages, share in itertools.product((3, 2), (BLOCK, BLOCK // 2, UNIT)):
        found = replace(tiling, shape=tiling.shape._replace(share=share, stages=stages))
        if matrices.shape[-1] % found.shape.depth == 0 and whole % share == 0 and found.shared_bytes <= room:
            return found
    return None


def choose_tiling(
    x: Rows, weights: Weight | Quantised, rows: int, groups: int, *, reserved: int = 0, widest: int = WIDTHS[-1]
) -> Tiling:
    """`x` is in its form, and `rows` of it meet `groups` matrices. The kernel has other uses for `reserved` bytes."""
    outputs, inputs = weights.shape[-2:]
    found = []
    for height, width in itertools.product(_tile_rows(rows, groups), WIDTHS[: WIDTHS.index(widest) + 1]):
        shape = _divide(height, width)
        if groups > 1 and shape.row_tiles[0] > 1:
            shape = shape._replace(row_tiles=(pl.cdiv(shape.row_tiles[0], 4), *shape.row_tiles))
        tiling = Tiling(shape, weights, isinstance(x, QuantisedActivations))
        found.append(_deepest(tiling, PORTABLE_SHARED_BYTES - reserved))

    def time(tiling: Tiling) -> float:
        """In the bits that a block could read meanwhile. A weight times a row is about a quarter of one."""
        shape = tiling.shape
        blocks = max(pl.cdiv(rows, shape.rows), min(groups, rows)) * pl.cdiv(outputs, shape.outputs)
        each = shape.outputs * (tiling.weights.bits + shape.rows / 4) + shape.rows * tiling.rows.bits
        return pl.cdiv(blocks, dispatch.multiprocessors()) * (inputs * each + _START)

    return min(filter(None, found), key=time)
