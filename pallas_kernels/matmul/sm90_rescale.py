"""Brings a tile of FP8 weights with a scale for each 32 x 32 under one scale for each 32 x 128, in shared memory.

Scaling every 32 inputs' sums would take as long as the products. Scales are powers of two, so only values that fall
out of E4M3's normal range change, by at most 2^-18 of the most that the common scale can stand for.
"""

from jax import Array

from pallas_kernels.common import simt
from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul.sm90_fp4 import largest_exponent


def rescale(row: Array, first: Array | int, blocks: int, exponents: Array, tile: Array, scales: Array) -> None:
    """Rescales `blocks` of a row from `first` on. The last three arguments are shared addresses."""
    text = ".reg .b32 exponents, largest, t, factor, by<4>, x<32>, y<4>; .reg .b16 h<2>; .reg .pred lower<4>; "
    text += "ld.shared.b32 exponents, [$exponents]; " + largest_exponent("largest")
    text += "shl.b32 t, largest, 23; st.shared.b32 [$scale], t; shr.u32 exponents, exponents, $shift; "

    def chunks(block: int, access: str) -> str:
        text = ""
        for chunk in 2 * block, 2 * block + 1:
            words = "{" + ", ".join(f"x{4 * chunk + i}" for i in range(4)) + "}"
            text += f"xor.b32 t, $tile, {16 * chunk}; @lower{block} {access.format(words)}; "
        return text

    text += "".join(f"mov.b32 x{i}, 0; " for i in range(8 * blocks))
    for block in range(blocks):
        text += f"prmt.b32 t, exponents, 0, {0x4440 + block}; sub.s32 by{block}, largest, t; "
        text += f"setp.gt.s32 lower{block}, by{block}, 0; " + chunks(block, "ld.shared.v4.b32 {}, [t]")
    for block in range(blocks):
        text += f"{{ @!lower{block} bra.uni same; "
        text += f"sub.s32 t, 127, by{block}; max.s32 t, t, 0; shl.b32 t, t, 23; cvt.rn.f16x2.f32 factor, t, t; "
        for i in range(8 * block, 8 * block + 8):
            text += f"mov.b32 {{h0, h1}}, x{i}; "
            for half in "h0", "h1":
                text += f"cvt.rn.f16x2.e4m3x2 y0, {half}; mul.rn.f16x2 y0, y0, factor; "
                text += f"cvt.rn.satfinite.e4m3x2.f16x2 {half}, y0; "
            text += f"mov.b32 x{i}, {{h0, h1}}; "
        text += chunks(block, "st.shared.v4.b32 [t], {}") + "same: } "
    simt.named_ptx(
        text + "fence.proxy.async.shared::cta;",
        exponents=exponents,
        shift=8 * first,
        tile=tile + simt.swizzled_offset(row, 2 * first, BLOCK),
        scale=scales + 4 * (row >> 5),
    )
