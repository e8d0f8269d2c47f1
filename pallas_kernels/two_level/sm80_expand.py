"""Copies a plan's pages of FP4 keys into one buffer of FP8 keys, for the kernel that scores a chunk.

E4M3 with one scale a key holds them exactly, unless a key's own scales differ by more than 2^14.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import fp4, simt
from pallas_kernels.common.instructions import mul_bf16x2, to_e4m3x2
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import Stored
from pallas_kernels.indexer.gather import Gathered, GatherPlan
from pallas_kernels.indexer.gpu import DIM

KEYS = WARPGROUP // 4  # Of a block at once. A thread has the channels under one scale.
SHIFT = 6  # The largest value, 6, becomes 384.


def _to_fp8_text() -> str:
    """Eight outputs, four words, and their factor."""
    pairs = [f"x{i}" for i in range(4)]
    text = f".reg .b32 x<4>, unit, low, high; .reg .b16 half<2>; mov.b32 unit, {fp4.TO_VALUES}; "
    for word in range(4):
        text += fp4.widened(f"${8 + word}", pairs)
        for i, x in enumerate(pairs):
            text += mul_bf16x2(x, x, "unit") + mul_bf16x2(x, x, "$12")
            text += f"shl.b32 low, {x}, 16; and.b32 high, {x}, 0xFFFF0000; "
            text += to_e4m3x2(f"half{i % 2}", "high", "low")
            text += f"mov.b32 ${2 * word + i // 2}, {{half0, half1}}; " * (i % 2)
    return text


@jax.jit(static_argnames=("page_size", "spare"))
def expand(keys: Stored, plan: GatherPlan, page_size: int, spare: int) -> Gathered:
    """`spare` rows follow the buffer, for reads past its end."""
    rows = len(plan.pages) * page_size
    blocks = min(rows // KEYS, 16 * multiprocessors())

    def expand_keys(keys: list[Ref], plan: GatherPlan, values: Ref, scales: Ref) -> None:
        block = lax.axis_index("block")
        thread = simt.thread_id()
        quarter = thread & 3

        @pl.loop(0, lax.div(plan.used[0] * (page_size // KEYS) - block + blocks - 1, blocks))
        def _(i: Array) -> None:
            place = (block + i * blocks) * KEYS + (thread >> 2)
            row = plan.pages[lax.div(place, page_size)] * page_size + lax.rem(place, page_size)
            words = simt.read(keys[0].at[row], 16 * quarter, 4)
            (exponents,) = simt.read(keys[1].at[pl.ds(row, 1)], 0, 1)
            largest = reduce(lax.max, (exponents >> bit & 255 for bit in range(0, 32, 8)))
            factor = jnp.maximum((exponents >> 8 * quarter & 255) - largest + SHIFT + 127, 0) * 0x00800080
            codes = simt.ptx(_to_fp8_text(), *words, factor, out=(jnp.int32,) * 8, pure=True)
            simt.write(values.at[place], 32 * quarter, codes, True)
            simt.write(scales, 4 * place, [jnp.maximum(largest - SHIFT, 0) << 23], quarter == 0)

    out_type = [
        jax.ShapeDtypeStruct((rows + spare, DIM), jnp.uint8),
        jax.ShapeDtypeStruct((rows + spare,), jnp.float32),
    ]
    values, scales = launch(expand_keys, list(keys), plan, out_type=out_type, blocks=blocks)
    return Gathered(values, scales, plan.starts)
