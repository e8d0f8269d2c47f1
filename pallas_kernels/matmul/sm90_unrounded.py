"""bfloat16 rows times FP8 weights in groups, for up to a few hundred rows.

The weights are the tensor cores' first operand, so FP8 is expanded in registers, to the values that `expand` gives.
One warpgroup copies 128 inputs a step. The others take 64 outputs each.
"""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import BLOCK, FP8, SMALL_BLOCK, Fp8Blocks, Fp8SmallBlocks
from pallas_kernels.matmul.product import Product

MOST_ROWS = 512
SLAB = 64


def is_faster(product: Product) -> bool:
    """Where XLA would first expand the whole matrix."""
    in_fp8 = isinstance(product.weight, Fp8Blocks | Fp8SmallBlocks)
    return in_fp8 and product.groups > 1 and 32 <= product.x.shape[0] <= MOST_ROWS


def _scales(weight: Ref, column: Array, step: Array) -> list[Array]:
    """For each half of a step's inputs, in the block whose outputs begin at `column`."""
    scales: Ref = weight.scales
    if isinstance(weight, Fp8Blocks):
        return [scales[lax.div(column, BLOCK), step]] * 2
    row = lax.div(column + 16 * (simt.thread_id() >> 5), SMALL_BLOCK)  # A warp has 16 outputs.
    (exponents,) = simt.read(scales, row * scales.shape[1] + 4 * step, 1)
    each = [lanes.as_float(((exponents >> 8 * block) & 255) << 23) for block in range(4)]
    first = plgpu.broadcasted_iota(jnp.int32, (SLAB, BLOCK // 2), 1, layout=plgpu.Layout.WGMMA) < SMALL_BLOCK
    return [jnp.where(first, each[i], each[i + 1]) for i in (0, 2)]


@jax.jit
def multiply(product: Product) -> Array:
    rows = product.x.shape[0]
    outputs, inputs = product.weight.shape
    row_tiles = pl.cdiv(rows, 128)
    steps = inputs // BLOCK
    tile = round_up(pl.cdiv(rows, row_tiles), 16)
    slabs = 2 if row_tiles > 1 else 1
    columns = slabs * SLAB
    room = 224 * 1024 - tile * columns * jnp.dtype(product.dtype).itemsize
    stages = min(8, room // (BLOCK * (2 * tile + columns)))

    def unrounded_matmul(x: Ref, weight: Ref, out: Ref, *scratch: Ref) -> None:
        x_smem, weight_smem, out_smem, ready, free = scratch
        block = lax.axis_index("block")
        slab = lax.axis_index("warpgroup")
        column = lax.div(block, row_tiles) * columns
        mine = pl.ds(lax.rem(block, row_tiles) * tile, tile)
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
                stage = lax.rem(step, stages)
                scales = _scales(weight, column, step)
                plgpu.barrier_wait(ready.at[stage])
                left = weight_smem.at[stage, pl.ds(slab * SLAB, SLAB)]
                right = x_smem.at[stage]
                codes = plgpu.load(left, layout=plgpu.Layout.WGMMA, optimized=False)
                # The second half is expanded while the first is multiplied.
                for half, scale in zip((slice(0, BLOCK // 2), slice(BLOCK // 2, BLOCK)), scales, strict=True):
                    expanded = (codes[:, half].astype(jnp.float32) * scale).astype(x.dtype)
                    plgpu.wgmma(total, expanded, right.at[:, half].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(free.at[stage])

            return total[...]

        def work() -> None:
            total = pl.run_scoped(add_up, plgpu.ACC((SLAB, tile), jnp.float32)).astype(out.dtype)
            out_smem.at[slab].transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem.at[slab], out.at[mine, pl.ds(column + slab * SLAB, SLAB)])
            plgpu.wait_smem_to_gmem(0)

        lax.cond(slab < slabs, work, lambda: pl.loop(0, steps)(copy))

    def tiles(dtype: jax.typing.DTypeLike, *shape: int) -> Ref:
        return plgpu.SMEM(shape, dtype, transforms=simt.swizzled(dtype))

    return launch(
        unrounded_matmul,
        pad_to(cast(Array, product.x), row_tiles * tile),
        product.weight,
        out_type=jax.ShapeDtypeStruct((row_tiles * tile, outputs), product.dtype),
        blocks=row_tiles * outputs // columns,
        warpgroups=slabs + 1,
        scratch_types=[
            tiles(jnp.bfloat16, stages, tile, BLOCK),
            tiles(FP8, stages, columns, BLOCK),
            tiles(product.dtype, slabs, tile, SLAB),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_arrivals=slabs, num_barriers=stages),
        ],
    )[:rows]
