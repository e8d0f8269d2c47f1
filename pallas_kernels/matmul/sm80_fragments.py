"""Operands of the warp-level `mma`, made in registers from values as they are stored.

A thread's share of either operand is a list of pairs of bfloat16 values, which hold FP8 values exactly. The order
of the inputs is free, as long as both operands have the same one.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import simt
from pallas_kernels.common.instructions import mul_bf16x2, sub_bf16x2

type Pairs = Sequence[Array]


def _pairs(text: str, *args: Array, count: int) -> Pairs:
    return simt.ptx(".reg .b32 t, u, v; " + text, *args, out=(jnp.int32,) * count, pure=True)


def fp8_pair(target: str) -> str:
    """From `t`, whose halves each hold a byte and then its sign.

    A value's bits go to the low end of a bfloat16's exponent, where they are the value times 2^-120.
    """
    return "shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0; mov.b32 v, 0x7B807B80; " + mul_bf16x2(target, "t", "v")


def int8_pair(target: str) -> str:
    """From the low bytes of the halves of `t`: 128 plus the low seven bits, less 128 or, for a negative value, 256."""
    text = "lop3.b32 u, t, 0x00800080, 0x43004300, 0xEA; lop3.b32 t, t, 0x007F007F, 0x43004300, 0xEA; "
    return text + sub_bf16x2(target, "t", "u")


def _from_bytes(words: Sequence[Array], pair: Callable[[str], str]) -> Pairs:
    n = 2 * len(words)
    extended = "0x9180", "0xB3A2"  # Each byte, then its sign.
    text = "".join(f"prmt.b32 t, ${n + i // 2}, 0, {extended[i % 2]}; " + pair(f"${i}") for i in range(n))
    return _pairs(text, *words, count=n)


def from_fp8(words: Sequence[Array]) -> Pairs:
    return _from_bytes(words, fp8_pair)


def from_int8(words: Sequence[Array]) -> Pairs:
    return _from_bytes(words, int8_pair)


def times_power(pairs: Pairs, exponent: Array) -> Pairs:
    """`exponent` is an E8M0 byte."""
    n = len(pairs)
    text = f"mul.lo.u32 v, ${2 * n}, 0x00800080; " + "".join(mul_bf16x2(f"${i}", f"${n + i}", "v") for i in range(n))
    return _pairs(text, *pairs, exponent, count=n)


def from_float32(words: Sequence[Array]) -> Pairs:
    """The pairs of three terms, one term after another, that add up to the values exactly."""
    n = len(words) // 2
    text = ""
    for i in range(n):
        text += f"mov.b32 u, ${3 * n + 2 * i}; mov.b32 v, ${3 * n + 2 * i + 1}; "
        for term in range(3):
            text += f"prmt.b32 ${term * n + i}, u, v, 0x7632; "
            text += "".join(f"and.b32 t, {x}, 0xFFFF0000; sub.rn.f32 {x}, {x}, t; " for x in "uv") * (term < 2)
    return _pairs(text, *words, count=3 * n)


def add_product(totals: Sequence[Array], even: Pairs, odd: Pairs, x: Pairs, scales: Sequence[Array]) -> Pairs:
    """Add two outputs' products with two rows, as (even, first row), (even, second), (odd, first) and (odd, second).

    Lane l gives outputs `l // 4` and row `l // 4`, and gets rows `2 * (l % 4)` and the next. `scales` are theirs.
    """
    n = len(even)
    sums = "{d0, d1, d2, d3}"
    a = 8
    b = 8 + n
    c = 8 + 2 * n
    text = ".reg .f32 d<4>; " + "".join(f"mov.b32 d{i}, {0 if scales else f'${4 + i}'}; " for i in range(4))
    for i in range(0, n, 2):
        left = f"{{${a + i}, ${b + i}, ${a + i + 1}, ${b + i + 1}}}"
        right = simt.registers(c + i % len(x), 2)
        text += f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {left}, {right}, {sums}; "
    for i in range(4):
        text += f"fma.rn.f32 ${i}, d{i}, ${c + len(x) + i % 2}, ${4 + i}; " if scales else f"mov.b32 ${i}, d{i}; "
    return simt.ptx(text, *totals, *even, *odd, *x, *scales, out=(jnp.float32,) * 4)
