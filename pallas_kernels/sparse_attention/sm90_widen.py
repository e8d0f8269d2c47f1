"""Widens a quantised row to bfloat16 in swizzled shared memory. Each of 8 threads has a chunk of every 64 channels."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from pallas_kernels.common import fp4, simt
from pallas_kernels.formats import Format, Fp8Rows
from pallas_kernels.scaled_rows import Fp4Rows

SCALED_DIM = 512  # Of V4.1's rows. Narrower ones are not aligned to 16 bytes.
PAIRS = [f"x{i}" for i in range(4)]


class Piece(NamedTuple):
    """The thread of chunk c needs `words` words from byte `offset + c * stride` of the row."""

    offset: int
    stride: int
    words: int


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


def store_row(layout: Format, loaded: Sequence[Array], target: Array, chunk: Array) -> None:
    """`loaded` is the words of the `pieces`, and `target` the address of the thread's first chunk."""
    if isinstance(layout, Fp8Rows):
        simt.ptx(_widen_fp8(layout, len(loaded) - 1), target, *loaded)
    elif isinstance(layout, Fp4Rows):
        simt.ptx(_widen_fp4(layout.dim // 64), target, _both_halves(chunk >> 1), *loaded)
    else:
        scale_bytes = _both_halves(chunk >> 2), _both_halves(2 + (chunk >> 2))
        simt.ptx(_widen_mxfp8(layout.dim // 64), target, *scale_bytes, *loaded)


def _both_halves[T: Array | int](byte: T) -> T:
    """For `prmt`: that byte of a word at the low end of each half, under zeros."""
    return 0x4040 + 0x0101 * byte  # type: ignore[return-value]


def _scale_and_store(group: int, unit: str) -> str:
    text = "".join(f"mul.rn.bf16x2 {x}, {x}, {unit}; mul.rn.bf16x2 {x}, {x}, scale; " for x in PAIRS)
    return text + f"st.shared.v4.b32 [$0+{1024 * group}], {{x0, x1, x2, x3}}; "


def _e4m3_group(group: int, values: int, scales: int, scale_byte: int | str) -> str:
    """`values` is the first of two operands. The E8M0 scale is in operand `scales`."""
    # An E4M3 byte, moved to the low end of a bfloat16's exponent, is its value times 2^-120, subnormals included.
    text = "{ .reg .b32 x<4>, scale, unit; mov.b32 unit, 0x7B807B80; "
    text += f"prmt.b32 scale, ${scales}, 0, {scale_byte}; shl.b32 scale, scale, 7; "
    for i, x in enumerate(PAIRS):
        text += f"prmt.b32 {x}, ${values + i // 2}, 0, {'0xB3A2' if i % 2 else '0x9180'}; "
        text += f"shl.b32 {x}, {x}, 4; and.b32 {x}, {x}, 0x87F087F0; "
    return text + _scale_and_store(group, "unit") + "} "


def _widen_fp8(layout: Fp8Rows, scales: int) -> str:
    groups = layout.fp8_dim // 64
    text = ""
    if layout.rope_dim:
        text += f"st.shared.v4.b32 [$0+{1024 * groups}], {simt.registers(1 + 2 * groups, 4)}; "
    for g in range(groups):
        block = 64 * g // layout.block
        text += _e4m3_group(g, 1 + 2 * g, scales + block // 4, _both_halves(block % 4))
    return text


def _widen_mxfp8(groups: int) -> str:
    return "".join(_e4m3_group(g, 3 + 2 * g, 3 + 2 * groups + g // 2, f"${1 + g % 2}") for g in range(groups))


def _widen_fp4(groups: int) -> str:
    text = f".reg .b32 x<4>, scale, e4m3, e2m1; mov.b32 e4m3, 0x7B807B80; mov.b32 e2m1, {fp4.TO_VALUES}; "
    for g in range(groups):
        text += f"prmt.b32 scale, ${2 + groups + g}, 0, $1; shl.b32 scale, scale, 4; mul.rn.bf16x2 scale, scale, e4m3; "
        text += fp4.widened(f"${2 + g}", PAIRS) + _scale_and_store(g, "e2m1")
    return text
