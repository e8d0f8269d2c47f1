"""`scaled_rows`' FP4 encodings, for threads that each hold 16 channels."""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.instructions import e4m3x2_to_f16x2, to_e4m3x2
from pallas_kernels.common.lanes import Values
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import FP8_MAX
from pallas_kernels.scaled_rows import FP4_MAX, LEAST_KEY_SCALE, LEAST_ROW_SCALE, TIES_DOWN, TIES_UP

WIDTH = 16


def _word(values: Values, scale: Array) -> Array:
    """The codes of eight values. A code's size is the number of ties that its value has passed."""
    ties = [("gt", tie) for tie in TIES_DOWN] + [("ge", tie) for tie in TIES_UP]
    text = ".reg .b32 word; .reg .f32 size; .reg .pred p; mov.b32 word, 0; "
    for i in range(8):
        unit = 1 << 4 * (i // 2) + 16 * (i % 2)
        text += f"abs.f32 size, ${1 + i}; setp.lt.f32 p, ${1 + i}, 0f00000000; @p add.u32 word, word, {8 * unit}; "
        for j, (test, _) in enumerate(ties):
            text += f"setp.{test}.f32 p, size, ${9 + j}; @p add.u32 word, word, {unit}; "
    bars = (tie * scale for _, tie in ties)
    return simt.ptx(text + "mov.b32 $0, word;", *values, *bars, out=(jnp.int32,), pure=True)[0]


def _write_codes(row: Ref, channel: Array, values: Values, scale: Array, real: Array) -> None:
    simt.write(row, channel >> 1, [_word(values[:8], scale), _word(values[8:], scale)], real)


def write_row(out: Ref, dim: int, channel: Array, values: Values, real: Array) -> None:
    scale = jnp.clip(reduce(lax.max, map(lax.abs, values)) / FP4_MAX, LEAST_ROW_SCALE, FP8_MAX)
    text = ".reg .b16 code, low, high; .reg .b32 both; " + to_e4m3x2("code", "$2", "$2")
    text += e4m3x2_to_f16x2("both", "code") + "mov.b32 {low, high}, both; cvt.u32.u16 $0, code; cvt.f32.f16 $1, low;"
    code, scale = simt.ptx(text, scale, out=(jnp.int32, jnp.float32), pure=True)
    _write_codes(out, channel, values, scale, real)
    simt.write_byte(out, dim // 2 + (channel >> 4), code, real)


def write_key(out: Sequence[Ref], row: Array, channel: Array, values: Values, real: Array) -> None:
    largest = lanes.across(lax.max, reduce(lax.max, map(lax.abs, values)), 2)
    bits = (lanes.as_bits(jnp.maximum(largest * (1 / FP4_MAX), LEAST_KEY_SCALE)) + 0x7FFFFF) & 0x7F800000
    _write_codes(out[0].at[row], channel, values, lanes.as_float(bits), real)
    simt.write_byte(out[1].at[pl.ds(row, 1)], channel >> 5, bits >> 23, real & (channel & WIDTH == 0))
