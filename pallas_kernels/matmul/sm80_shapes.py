"""What `sm80_kernel` takes, and the choice of its form and tiles."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import dispatch
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.stacks import Weight
from pallas_kernels.formats import BLOCK, WHOLE, Quantised, QuantisedActivations, product_dtype
from pallas_kernels.gpus import KIB, PORTABLE_SCRATCH_BYTES
from pallas_kernels.matmul.sm80_block_decoders import BLOCK_DECODERS
from pallas_kernels.matmul.sm80_few import OUTPUTS, ROWS
from pallas_kernels.matmul.sm80_tiling import UNIT, WARP_OUTPUTS, Shape, Tiling
from pallas_kernels.weight_only import Int4Groups

type Rows = Array | QuantisedActivations

HEIGHTS = 8, 16, 32, 64, 128  # A block's rows.
WIDTHS = 32, 64, 128  # Its outputs.
# Stages and a warp's share of their inputs, in order of preference. Longer steps have fewer barriers.
RINGS = (3, 128), (4, 64), (3, 64), (2, 64), (4, 32), (3, 32), (2, 32)
_START = 2**18  # The bits that a block could have read in the time it takes to start and to end.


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
    if dispatch.gpu().multiplies_fp8 and type(weights) in BLOCK_DECODERS and x.block == BLOCK:
        return x
    return x.expand(jnp.bfloat16)


def _heights(rows: int, groups: int) -> list[int]:
    """A tile holds most groups' rows whole, since each tile decodes its weights anew."""
    each = rows / groups
    likely = min(rows, each + each**0.5 + 1)
    enough = next((height for height in HEIGHTS if height >= likely), HEIGHTS[-1])
    return [height for height in HEIGHTS if height == enough or (height < enough and groups == 1)]


def _row_tiles(height: int, groups: int) -> tuple[int, ...]:
    """Groups differ in their rows, so they get a choice of quarters."""
    most = height // ROWS
    quarter = pl.cdiv(most, 4)
    return tuple(range(quarter, most + 1, quarter)) if groups > 1 else (most,)


def _divides(shape: Shape, weights: Weight | Quantised) -> bool:
    """A warp's share lies within one group of scales, or has whole ones."""
    group = weights.block[1] if isinstance(weights, Quantised) else WHOLE
    return weights.shape[-1] % shape.depth == 0 and (group % shape.share == 0 or shape.share % group == 0)


def choose_tiling(x: Rows, weights: Weight | Quantised, rows: int, groups: int, reserved: int = 0) -> Tiling:
    """`x` is in its form, and `rows` of it meet `groups` matrices. The kernel has other uses for `reserved` bytes."""
    gpu = dispatch.gpu()
    outputs, inputs = weights.shape[-2:]
    fp8_form = isinstance(x, QuantisedActivations)
    reserved = round_up(reserved, KIB)  # Pallas gives each array whole KiB.
    times = []
    for height, width in itertools.product(_heights(rows, groups), WIDTHS):
        blocks = max(pl.cdiv(rows, height), min(groups, rows)) * pl.cdiv(outputs, width)
        turns = pl.cdiv(blocks, gpu.multiprocessors)
        # Small blocks that share a multiprocessor fill each other's pauses. One that has it alone takes more of it.
        room = min((gpu.shared_bytes - KIB) // 2, PORTABLE_SCRATCH_BYTES) if turns > 1 else PORTABLE_SCRATCH_BYTES
        output_warps = width // WARP_OUTPUTS
        shapes = (
            Shape(_row_tiles(height, groups), output_warps, warps // output_warps, share, stages)
            for warps in ((4,) if turns > 1 else (8, 4))
            for stages, share in RINGS
        )
        tilings = (Tiling(shape, weights, fp8_form) for shape in shapes if _divides(shape, weights))
        if tiling := next((tiling for tiling in tilings if tiling.shared_bytes + reserved <= room), None):
            # In the bits that a block could read meanwhile. A weight times a row is about a quarter of one.
            each = width * (tiling.weights.bits + height / 4) + height * tiling.rows.bits
            times.append((turns * (inputs * each + _START), tiling))
    return min(times, key=lambda pair: pair[0])[1]
