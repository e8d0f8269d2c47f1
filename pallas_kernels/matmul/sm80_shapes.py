"""What `sm80_kernel` takes, and the choice of its form and tiles."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import dispatch
from pallas_kernels.common.stacks import Weight
from pallas_kernels.formats import BLOCK, Fp8SmallBlocks, Quantised, QuantisedActivations, product_dtype
from pallas_kernels.gpus import PORTABLE_SHARED_BYTES
from pallas_kernels.matmul.sm80_block_decoders import BLOCK_DECODERS
from pallas_kernels.matmul.sm80_few import OUTPUTS, ROWS
from pallas_kernels.matmul.sm80_tiling import UNIT, Shape, Tiling
from pallas_kernels.weight_only import Int4Groups

type Rows = Array | QuantisedActivations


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


def choose_tiling(x: Rows, weights: Weight | Quantised, rows: int, groups: int, reserved: int = 0) -> Tiling:
    fp8_form = isinstance(x, QuantisedActivations)
    each = rows / min(groups, rows)
    if each > 64:
        return Tiling(Shape(4, (2, 8), 4, 2, 1, 64, 3), weights, fp8_form)
    return Tiling(Shape(2, (1, 2), 4, 1, 1, 128, 3), weights, fp8_form)
