"""bfloat16 rows times FP8 weights, for too many rows to stream and too few to repay expanding the matrix.

The weights are the tensor cores' first operand, so they are expanded in registers, to the values that `expand` gives.
One warpgroup copies 128 inputs a step. The others take 64 outputs each, and one expands while the other multiplies.
"""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.formats import BLOCK, FP8, Quantised
from pallas_kernels.launch import launch
from pallas_kernels.matmul.product import Product
from pallas_kernels.simt import Ref

LEAST_ROWS, MOST_ROWS = 32, 512
SLAB = 64


def suits(product: Product) -> bool:
    fp8 = isinstance(product.weight, Quantised) and not product.weight.fp4
    return fp8 and product.groups > 1 and LEAST_ROWS <= product.x.shape[0] <= MOST_ROWS


@jax.jit
def multiply(product: Product) -> Array:
    rows, (outputs, inputs) = product.x.shape[0], product.weight.shape
    row_tiles, steps = pl.cdiv(rows, 128), inputs // BLOCK
    tile, slabs = round_up(pl.cdiv(rows, row_tiles), 16), min(row_tiles, 2)
    columns = slabs * SLAB
    stages = min(8, (222 * 1024 - 2 * tile * columns) // (BLOCK * (2 * tile + columns)))

    def unrounded_matmul(x: Ref, weight: Ref, out: Ref, *scratch: Ref) -> None:
        x_smem, weight_smem, out_smem, ready, free = scratch
        block, slab = lax.axis_index("block"), lax.axis_index("warpgroup")
        column, mine = lax.div(block, row_tiles) * columns, pl.ds(lax.rem(block, row_tiles) * tile, tile)
        first_input = lax.div(column, outputs // product.groups) * inputs

        def copy(step: Array) -> None:
            stage = lax.rem(step, stages)
            pl.when(step >= stages)(lambda: plgpu.barrier_wait(free.at[stage]))
            start = partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            start(weight.values.at[pl.ds(column, columns), pl.ds(step * BLOCK, BLOCK)], weight_smem.at[stage])
            start(x.at[mine, pl.ds(first_input + step * BLOCK, BLOCK)], x_smem.at[stage])

        def add_up(total: Ref) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, scale = lax.rem(step, stages), weight.scales[lax.div(column, BLOCK), step]
                plgpu.barrier_wait(ready.at[stage])
                stored = weight_smem.at[stage, pl.ds(slab * SLAB, SLAB)]
                values = plgpu.load(stored, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.float32)
                plgpu.wgmma(total, (values * scale).astype(x.dtype), x_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                simt.sync_warpgroup()
                plgpu.barrier_arrive(free.at[stage])

            return total[...]

        def work() -> None:
            total = pl.run_scoped(add_up, plgpu.ACC((SLAB, tile), jnp.float32)).astype(out.dtype)
            out_smem.at[slab].transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem.at[slab], out.at[mine, pl.ds(column + slab * SLAB, SLAB)])
            plgpu.wait_smem_to_gmem(0)

        lax.cond(slab < slabs, work, lambda: pl.loop(0, steps)(copy))

    return launch(
        unrounded_matmul,
        pad_to(cast(Array, product.x), row_tiles * tile),
        product.weight,
        out_type=jax.ShapeDtypeStruct((row_tiles * tile, outputs), jnp.bfloat16),
        blocks=row_tiles * outputs // columns,
        warpgroups=slabs + 1,
        scratch_types=[
            plgpu.SMEM((stages, tile, BLOCK), jnp.bfloat16, transforms=simt.swizzled(jnp.bfloat16)),
            plgpu.SMEM((stages, columns, BLOCK), FP8, transforms=simt.swizzled(FP8)),
            plgpu.SMEM((slabs, tile, SLAB), jnp.bfloat16, transforms=simt.swizzled(jnp.bfloat16)),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_arrivals=slabs, num_barriers=stages),
        ],
    )[:rows]
