"""Widens a quantised row to bfloat16. Each of 8 threads has a chunk of every 64 channels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import fp4, mma, simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Format, Fp8Rows, Plain
from pallas_kernels.scaled_rows import Fp4Rows, MxFp8Rows
from pallas_kernels.sparse_attention.source import Source

SHRINK_BITS = 64
SHRINK = 2.0**-SHRINK_BITS
PAIRS = [f"x{i}" for i in range(4)]


class Piece(NamedTuple):
    """The thread of chunk c needs `words` words from byte `offset + c * stride` of the row."""

    offset: int
    stride: int
    words: int


def can_widen(layout: Format) -> bool:
    match layout:
        case Fp8Rows(rope_dim=0 | 64, block=64 | 128):
            return layout.dim % 64 == 0 and layout.dim <= 576
        case MxFp8Rows() | Fp4Rows():
            return layout.dim == 512  # Narrower rows are not aligned to 16 bytes.
    return False


def is_shrunk(sources: Sequence[Source]) -> bool:
    """Whether rows are widened to their values times `SHRINK`, which is quicker."""
    return not any(isinstance(source.format, Plain) for source in sources)


def pieces(layout: Format) -> list[Piece]:
    """The values, and then all the row's scales."""
    if isinstance(layout, Fp8Rows):
        values = [Piece(start, 8, 2) for start in range(0, layout.fp8_dim, 64)]
        rope = [Piece(layout.fp8_dim + half, 16, 2) for half in (0, 8) if layout.rope_dim]
        return [*values, *rope, Piece(layout.scales_offset, 0, 2)]
    words = 1 if isinstance(layout, Fp4Rows) else 2
    scales_offset = layout.dim * words // 2
    values = [Piece(start, 4 * words, words) for start in range(0, scales_offset, 32 * words)]
    return values + [Piece(start, 0, 4) for start in range(scales_offset, layout.row_bytes, 16)]


def load(pool: Ref, layout: Format, row: Array, chunk: Array) -> tuple[Array, ...]:
    """The words of the thread's `pieces`, from global memory. A negative row is zeros."""
    strides = sorted({piece.stride for piece in pieces(layout)})
    count = sum(piece.words for piece in pieces(layout))
    text = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    first = 0
    for offset, stride, words in pieces(layout):
        start = count + 1 + strides.index(stride)
        text += f"@${count} ld.global.nc{f'.v{words}' * (words > 1)}.b32 "
        text += f"{simt.registers(first, words)}, [${start}+{offset}]; "
        first += words
    starts = (pool.at[row, pl.ds(stride * chunk, 1)] for stride in strides)
    return simt.ptx(text, row >= 0, *starts, out=(jnp.int32,) * count)


def widen(layout: Format, loaded: Sequence[Array], chunk: Array, group: int, shrunk: bool = False) -> Sequence[Array]:
    """The four words of the thread's chunk of channels `64 * group` on. `loaded` is the words of the `pieces`.

    Moved into a bfloat16, a code is 2^120 or 2^126 too small, which a scale cannot always make up. So each value takes
    two products, or one if the row may be `shrunk` by `SHRINK`.
    """
    groups = layout.dim // 64
    if isinstance(layout, Fp4Rows):
        return _run(_from_e2m1(shrunk), loaded[group], loaded[groups + group], _both_halves(chunk >> 1))
    values = loaded[2 * group : 2 * group + 2]
    if not isinstance(layout, Fp8Rows):
        scale_byte = _both_halves(2 * (group % 2) + (chunk >> 2))
        return _run(_from_e4m3(shrunk), *values, loaded[2 * groups + group // 2], scale_byte)
    if 64 * group < layout.fp8_dim:
        block = 64 * group // layout.block
        return _run(_from_e4m3(shrunk), *values, loaded[block // 4 - 2], _both_halves(block % 4))
    return _from_bfloat16(loaded[2 * group : 2 * group + 4], shrunk)


def load_sixteen(pool: Ref, layout: Format, row: Array, which: Array) -> list[Array]:
    """The words of channels `16 * which` on, and then their scale if they have one. A negative row is zeros."""
    scale: Array | None
    match layout:
        case Fp8Rows():
            first = 16 * (which + jnp.maximum(which - layout.fp8_dim // 16, 0))
            loads = ["@real ld.global.nc.v2.b32"] * 2 + ["@wide ld.global.nc.v2.b32"] * (layout.rope_dim // 32)
            scale = layout.scales_offset + lax.div(which, layout.block // 16)
        case MxFp8Rows():
            first, loads, scale = 16 * which, ["@real ld.global.nc.v4.b32"], layout.dim + (which >> 1)
        case Fp4Rows():
            first, loads, scale = 8 * which, ["@real ld.global.nc.v2.b32"], layout.dim // 2 + which
        case _:
            first, loads, scale = 32 * which, ["@real ld.global.nc.v4.b32"] * 2, None
    text = ".reg .b64 at; .reg .pred real, wide; setp.ge.s32 real, $row, 0; and.pred wide, real, $is_last; "
    address = f"mad.wide.s32 at, $row, {pool.shape[1] * pool.dtype.itemsize}, at; "
    text += f"mad.wide.u32 at, $first, 1, $pool; {address}"
    count = 0
    for load in loads:
        words = 4 if "v4" in load else 2
        text += f"{load} {mma.vector(mma.names('$out', words, count))}, [at+{4 * count}]; "
        count += words
    if scale is not None:
        text += f"mad.wide.u32 at, $scale, 1, $pool; {address} @real ld.global.nc.u8 $out{count}, [at];"
        count += 1
    zeros = "".join(f"mov.b32 $out{i}, 0; " for i in range(count))
    operands = {"pool": pool, "row": row, "first": first, "scale": 0 if scale is None else scale}
    return list(simt.named_ptx(zeros + text, (jnp.int32,) * count, is_last=which >= layout.dim // 16 - 4, **operands))


def widen_sixteen(layout: Format, loaded: Sequence[Array], is_last: bool, shrunk: bool) -> list[Array]:
    """Eight words, from those of `load_sixteen`. `is_last` says whether they are among the last 64 channels."""

    def half(i: int) -> Sequence[Array]:
        if isinstance(layout, Plain) or (isinstance(layout, Fp8Rows) and layout.rope_dim and is_last):
            return _from_bfloat16(loaded[4 * i : 4 * i + 4], shrunk)
        if isinstance(layout, Fp4Rows):
            return _run(_from_e2m1(shrunk), loaded[i], loaded[-1], _both_halves(0))
        return _run(_from_e4m3(shrunk), *loaded[2 * i : 2 * i + 2], loaded[-1], _both_halves(0))

    return [*half(0), *half(1)]


def _from_bfloat16(words: Sequence[Array], shrunk: bool) -> Sequence[Array]:
    moves = "".join(f"mov.b32 {x}, ${4 + i}; " for i, x in enumerate(PAIRS))
    return _run(moves + _times(PAIRS, -SHRINK_BITS), *words) if shrunk else words


def _run(text: str, *operands: Array | int) -> Sequence[Array]:
    text = f".reg .b32 scale, unit, x<4>; {text}" + "".join(f"mov.b32 ${i}, {x}; " for i, x in enumerate(PAIRS))
    return simt.ptx(text, *operands, out=(jnp.int32,) * 4)


def _both_halves(byte: Array | int) -> Array | int:
    """For `prmt`: that byte of a word at the low end of each half, under zeros."""
    return 0x4040 + 0x0101 * byte


def _times(pairs: Sequence[str], exponent: int) -> str:
    power_of_two = (127 + exponent << 7) * 0x10001
    return f"mov.b32 unit, {power_of_two}; " + "".join(f"mul.rn.bf16x2 {x}, {x}, unit; " for x in pairs)


def _scaled() -> str:
    return "".join(f"mul.rn.bf16x2 {x}, {x}, scale; " for x in PAIRS)


def _from_e4m3(shrunk: bool) -> str:
    """From two words of values, a word of E8M0 scales, and `_both_halves` of the one to use."""
    bias = (120 - SHRINK_BITS << 7) * 0x10001 if shrunk else 0
    text = f"prmt.b32 scale, $6, 0, $7; mad.lo.u32 scale, scale, 128, {bias}; "
    # An E4M3 byte, moved to the low end of a bfloat16's exponent, is its value times 2^-120, subnormals included.
    for i, x in enumerate(PAIRS):
        text += f"prmt.b32 {x}, ${4 + i // 2}, 0, {'0xB3A2' if i % 2 else '0x9180'}; "
        text += f"shl.b32 {x}, {x}, 4; and.b32 {x}, {x}, 0x87F087F0; "
    return text + ("" if shrunk else _times(PAIRS, 120)) + _scaled()


def _from_e2m1(shrunk: bool) -> str:
    """From one word of values, a word of E4M3 scales, and `_both_halves` of the one to use."""
    text = "prmt.b32 scale, $5, 0, $6; shl.b32 scale, scale, 4; " + _times(["scale"], 120) + fp4.widened("$4", PAIRS)
    return text + (_times(["scale"], 126 - SHRINK_BITS) if shrunk else _times(PAIRS, 126)) + _scaled()
