"""The experts' matmul for few rows, which need no sorting: each block looks through them for its own expert's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, Quantised, QuantisedActivations, is_weight_only, merge_parts, product_dtype
from pallas_kernels.grouped_matmul import sm90_fp4
from pallas_kernels.grouped_matmul.sm80_routed import list_rows
from pallas_kernels.matmul import sm80_few
from pallas_kernels.matmul.sm80_few import ROWS, Shape, Tile

MOST_ROWS = 2048
SHARED_BYTES = 217 * 1024  # What the list of rows and Mosaic leave.


def is_faster(x: Array | QuantisedActivations, both: Sequence[Weight | Quantised], chosen: Array) -> bool:
    """The sorted kernel is ahead once experts have several rows each, and later if it must convert FP4."""
    if any(is_weight_only(weights) and sm80_few.bits(weights) == 4 for weights in both):
        return False
    experts = both[0].shape[0]
    rows_each = 32 if sm80_few.bits(both[0]) == 4 else 1
    return len(chosen) <= min(MOST_ROWS, experts * rows_each)


def unsupported_reason(x: Array | QuantisedActivations, both: Sequence[Weight | Quantised], _: Array) -> str | None:
    if product_dtype(x) != jnp.bfloat16:
        return "the rows are not bfloat16"
    if isinstance(x, QuantisedActivations) and x.block != BLOCK:
        return f"the rows have a scale for each {x.block} inputs"
    return _unsupported_weights(both[0]) or _unsupported_weights(both[1])


def _unsupported_weights(weights: Weight | Quantised) -> str | None:
    if len(weights.shape) == 4 and weights.shape[2] % BLOCK:
        return f"parts of {weights.shape[2]} outputs are not a multiple of {BLOCK}"
    if sm80_few.bits(weights) == 4 and weights.shape[-1] > 16384:
        return f"rows of {weights.shape[-1]} inputs are longer than 16384"
    return sm80_few.unsupported_reason(weights)


def choose_shape(rows: int, experts: int, weights: Weight | Quantised) -> Shape | sm90_fp4.Shape:
    if sm80_few.bits(weights) > 4:  # Warps split the inputs only if there are too few experts to fill the GPU.
        return Shape(2, 1 if rows <= ROWS else 2, 1, 4, teams=2 if rows <= 2 * ROWS else 4)
    _, outputs, inputs = weights.shape
    tile = 8 if rows <= 2 * experts else 16 if rows <= 12 * experts else 32
    # Warps, passes and stages: the largest blocks that fit, and of which there are still about two waves.
    sizes = [(16, 2, 3), (16, 2, 2), (8, 1, 4), (4, 1, 4)]
    sizes = sizes[2:] if tile == 8 else sizes  # Two of those share a multiprocessor.
    shapes = [sm90_fp4.Shape(rows, *size) for rows in range(tile, 0, -8) for size in sizes]
    fitting = [shape for shape in shapes if shape.shared_bytes(inputs) <= SHARED_BYTES]
    fitting = [shape for shape in fitting if shape.rows == fitting[0].rows]
    enough = (s for s in fitting if min(rows, experts) * pl.cdiv(outputs, s.outputs) >= 2 * multiprocessors())
    return next(enough, fitting[-1])


@partial(jax.jit, static_argnames="shape")
def multiply(x: Array | QuantisedActivations, weights: Weight | Quantised, chosen: Array, shape: Any = None) -> Array:
    """Row r of the result is `x[r // n] @ weights[chosen[r]].T`, where `chosen` is n times as long as `x`."""
    weights = merge_parts(weights)
    experts, outputs, inputs = weights.shape
    rows = len(chosen)
    shape = shape or choose_shape(rows, experts, weights)
    column_tiles = pl.cdiv(outputs, shape.outputs)
    threads = 32 * shape.warps

    def routed_matmul_kernel(x: Ref, weights: Ref, chosen: Ref, out: Ref, scratch: Ref, listed: Ref) -> None:
        block = lax.axis_index("block")
        counter = simt.shared_address(listed)
        slot = lax.div(block, column_tiles)
        first = lax.rem(block, column_tiles) * shape.outputs
        expert, count = list_rows(chosen, slot, experts, threads, counter)

        @pl.loop(0, lax.div(count + shape.rows - 1, shape.rows))
        def _(turn: Array) -> None:
            done = turn * shape.rows

            def place(i: Array) -> tuple[Array, Array, Array]:
                (row,) = simt.load_shared(counter + 4 + 4 * jnp.minimum(done + i, count - 1), jnp.int32)
                return lax.div(row, rows // x.shape[0]), row, done + i < count

            matrix = jax.tree.map(lambda part: part.at[expert], weights)
            if isinstance(shape, Shape):
                Tile(x, matrix, out, scratch, shape, first, place, inputs // sm80_few.step_inputs(matrix)).run()
            else:
                sm90_fp4.Tile(x, matrix, out, scratch, shape, first, place, jnp.minimum(count - done, shape.rows)).run()
            simt.sync_block()

    scratch = sm80_few.scratch([shape]) if isinstance(shape, Shape) else sm90_fp4.scratch(shape, inputs)
    return launch(
        routed_matmul_kernel,
        x,
        weights,
        chosen,
        out_type=jax.ShapeDtypeStruct((rows, outputs), jnp.bfloat16),
        blocks=min(rows, experts) * column_tiles,
        warpgroups=shape.warps // 4,
        scratch_types=[scratch, plgpu.SMEM((rows + 2,), jnp.int32)],
    )
