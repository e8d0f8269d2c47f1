"""Turns a tile of FP4 weights into FP8 in shared memory, since Hopper's tensor cores have no FP4.

A thread converts blocks of one row, which has 128 values under four scales. A warp's 32 rows are expressed against
their largest scale. That is exact for scales down to 2^-14 of it. Smaller ones are rounded, by less than the tensor
cores' own error.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul.sm90_ring import Turn, wait_text

HEADROOM = 6  # 6 * 2^6 is the largest multiple that E4M3 holds.
MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
PACKED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(64)  # type: ignore[abstract]


def table() -> tuple[Array, ...]:
    """Lane d has the E4M3 bytes of FP4's eight magnitudes, under a scale 2^d below the largest."""
    text = ".reg .f32 v<8>; .reg .b16 h<4>; "
    text += "".join(f"mul.rn.f32 v{i}, $2, {magnitude}; " for i, magnitude in enumerate(MAGNITUDES))
    text += "".join(f"cvt.rn.satfinite.e4m3x2.f32 h{i}, v{2 * i + 1}, v{2 * i}; " for i in range(4))
    text += "mov.b32 $0, {h0, h1}; mov.b32 $1, {h2, h3};"
    return simt.ptx(text, (127 + HEADROOM - (simt.thread_id() & 31)) << 23, out=(jnp.int32,) * 2)


def look_up(word: str, table: str, first: str, second: str) -> str:
    """PTX for the E4M3 bytes of a word's eight values, by two registers with a row of the table.

    `prmt` looks up four magnitudes by their codes. A second one brings the four signs to the tops of the bytes.
    """
    text = f"and.b32 codes, {word}, 0x77777777; shl.b32 shifted, {word}, 4; "
    for four, order in (first, "0x5140"), (second, "0x7362"):
        text += f"prmt.b32 {four}, {table}, codes; prmt.b32 signs, shifted, {word}, {order}; "
        text += f"lop3.b32 {four}, signs, 0x80808080, {four}, 0xEA; shr.u32 codes, codes, 16; "
    return text


def largest_exponent(target: str) -> str:
    """PTX for the largest byte of `exponents`."""
    text = "".join(f"prmt.b32 y{i}, exponents, 0, {0x4440 + i}; " for i in range(4))
    return text + f"max.s32 y0, y0, y1; max.s32 y2, y2, y3; max.s32 {target}, y0, y2; "


def convert(
    row: Array,
    first: Array | int,
    blocks: int,
    exponents: Array,
    packed: Array,
    tile: Array,
    scales: Array,
    turn: Turn,
    table: tuple[Array, ...],
) -> None:
    """Converts `blocks` from `first` on, once the stage is free. `exponents` to `scales` are shared addresses."""
    text = ".reg .b32 exponents, largest, low, high, codes, shifted, signs, t, w<16>, y<8>; "
    text += "ld.shared.b32 exponents, [$exponents]; "
    for block in range(blocks):
        words = ", ".join(f"w{4 * block + i}" for i in range(4))
        text += f"xor.b32 t, $packed, {16 * block}; ld.shared.v4.b32 {{{words}}}, [t]; "
    text += largest_exponent("t") + "redux.sync.max.s32 largest, t, -1; shr.u32 exponents, exponents, $shift; "
    text += wait_text("$free", "$phase")
    text += f"sub.s32 t, largest, {HEADROOM}; max.s32 t, t, 0; shl.b32 t, t, 23; st.shared.b32 [$scale], t; "
    for block in range(blocks):
        text += f"prmt.b32 t, exponents, 0, {0x4440 + block}; sub.s32 t, largest, t; min.s32 t, t, 31; "
        text += "shfl.sync.idx.b32 low, $table0, t, 31, -1; shfl.sync.idx.b32 high, $table1, t, 31, -1; "
        text += "".join(look_up(f"w{4 * block + i}", "low, high", f"y{2 * i}", f"y{2 * i + 1}") for i in range(4))
        text += f"xor.b32 t, $tile, {32 * block}; st.shared.v4.b32 [t], {{y0, y1, y2, y3}}; "
        text += f"xor.b32 t, $tile, {32 * block + 16}; st.shared.v4.b32 [t], {{y4, y5, y6, y7}}; "
    simt.named_ptx(
        text + "fence.proxy.async.shared::cta;",
        exponents=exponents,
        shift=8 * first,
        packed=packed + (64 * row + 16 * (first ^ ((row >> 1) & 3))),
        tile=tile + simt.swizzled_offset(row, 2 * first, BLOCK),
        scale=scales + 4 * (row >> 5),
        free=turn.free,
        phase=turn.phase ^ 1,
        table=table,
    )
