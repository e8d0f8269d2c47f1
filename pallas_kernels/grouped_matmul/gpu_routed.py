"""The experts' matmul for few rows, which need no sorting: each block looks through them for its own expert's."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.formats import BLOCK, Quantised, Rounded
from pallas_kernels.launch import launch
from pallas_kernels.matmul import gpu_few
from pallas_kernels.matmul.gpu_few import ROWS, Shape, Tile
from pallas_kernels.simt import Ref

MOST_ROWS = 2048
_EARLIER = 1 << 16  # Counts a row that comes before the block's own.


def suits(rows: int, weights: Array | Quantised) -> bool:
    """The sorted kernel is ahead once experts have several rows each, and later if it must convert FP4."""
    return rows <= min(MOST_ROWS, weights.shape[0] * (32 if gpu_few.bits(weights) == 4 else 1))


def obstacle(weights: Array | Quantised) -> str | None:
    if len(weights.shape) == 4 and weights.shape[2] % BLOCK:
        return f"parts of {weights.shape[2]} outputs are not a multiple of {BLOCK}"
    return gpu_few.obstacle(weights)


def choose_shape(rows: int, experts: int, weights: Array | Quantised) -> Shape:
    """Warps split the inputs only if there are too few experts to fill the card otherwise."""
    row_tiles = 1 if rows <= ROWS else 2 if rows <= ROWS * experts else 4
    return Shape(2, row_tiles, 2 if gpu_few.bits(weights) == 4 else 1, 4, teams=1 if rows <= 2 * ROWS else 4)


@partial(jax.jit, static_argnames="shape")
def routed_matmul(x: Array | Rounded, weights: Array | Quantised, chosen: Array, shape: Shape | None = None) -> Array:
    """Row r of the result is `x[r // n] @ weights[chosen[r]].T`, where `chosen` is n times as long as `x`."""
    experts, outputs, rows = weights.shape[0], math.prod(weights.shape[1:-1]), len(chosen)
    weights = jax.tree.map(lambda part: part.reshape(experts, -1, part.shape[-1]), weights)
    shape = shape or choose_shape(rows, experts, weights)
    column_tiles, threads = pl.cdiv(outputs, shape.outputs), 32 * shape.warps
    steps = weights.shape[2] // gpu_few.step_inputs(weights)

    def routed_matmul_kernel(x: Ref, weights: Ref, chosen: Ref, out: Ref, listed: Ref, scratch: Ref) -> None:
        block, thread, counter = lax.axis_index("block"), simt.thread_id(), simt.shared_address(listed)
        slot, first = lax.div(block, column_tiles), lax.rem(block, column_tiles) * shape.outputs
        # With fewer rows than experts, a slot is a row, and serves its expert unless an earlier row has the same.
        expert, own = (chosen[slot], slot) if rows < experts else (slot, 0)
        theirs = [chosen[jnp.minimum(thread + i, rows - 1)] for i in range(0, rows, threads)]
        simt.store_shared(counter, jnp.int32(0), where=thread == 0)
        simt.sync_block()
        for i, choice in enumerate(theirs):
            row = thread + i * threads

            @pl.when((choice == expert) & (row < rows))
            def _(row: Array = row) -> None:
                added = jnp.where(row < own, _EARLIER, 1)
                (before,) = simt.ptx("atom.shared.add.s32 $0, [$1], $2;", counter, added, out=(jnp.int32,))
                simt.store_shared(counter + 4 + 4 * (before & (_EARLIER - 1)), row)

        simt.sync_block()
        (count,) = simt.load_shared(counter, jnp.int32)
        count = jnp.where((count < _EARLIER) & (expert >= 0) & (expert < experts), count, 0)

        def multiply(shape: Shape, done: Array) -> None:
            def place(i: Array) -> tuple[Array, Array, Array]:
                (row,) = simt.load_shared(counter + 4 + 4 * jnp.minimum(done + i, count - 1), jnp.int32)
                return lax.div(row, rows // x.shape[0]), row, done + i < count

            matrix = (
                Quantised(weights.values.at[expert], weights.scales.at[expert]) if quantised else weights.at[expert]
            )
            Tile(x, matrix, out, scratch, shape, first, place, steps).run()
            simt.sync_block()

        @pl.loop(0, lax.div(count + shape.rows - 1, shape.rows))
        def _(i: Array) -> None:
            done, half = i * shape.rows, shape._replace(row_tiles=shape.row_tiles // 2)
            if half.rows:
                lax.cond(count - done > half.rows, partial(multiply, shape), partial(multiply, half), done)
            else:
                multiply(shape, done)

    quantised = isinstance(weights, Quantised)
    return launch(
        routed_matmul_kernel,
        x,
        weights,
        chosen,
        out_type=jax.ShapeDtypeStruct((rows, outputs), jnp.bfloat16),
        blocks=min(rows, experts) * column_tiles,
        warpgroups=shape.warps // 4,
        scratch_types=[plgpu.SMEM((rows + 2,), jnp.int32), gpu_few.scratch([shape])],
    )
