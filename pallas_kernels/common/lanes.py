"""Vectors that are spread over threads. Each thread holds a few consecutive values, as a list of float32 scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.instructions import to_e4m3x2
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import BLOCK, FP8_MAX

type Values = list[Array]

WARP = 32


def scratch() -> Any:
    """Shared memory for `Lanes.total`."""
    return plgpu.SMEM((WARP,), jnp.float32)


def as_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def load(ref: Ref, first: Array | int, count: int) -> Values:
    """Values of a bfloat16 or float32 array, counted from the start of `ref`."""
    size = ref.dtype.itemsize
    words = simt.read(ref, first * size, count * size // 4)
    return list(map(as_float, words)) if size == 4 else unpack(words)


def store(ref: Ref, first: Array | int, values: Values, where: Array | bool) -> None:
    size = ref.dtype.itemsize
    simt.write(ref, first * size, values if size == 4 else pack(values), where)


def pack(values: Values) -> list[Array]:
    """Words of two bfloat16 values."""
    n = len(values) // 2
    text = "".join(f"cvt.rn.bf16x2.f32 ${i}, ${n + 2 * i + 1}, ${n + 2 * i}; " for i in range(n))
    return list(simt.ptx(text, *values, out=(jnp.int32,) * n, pure=True))


def unpack(words: Sequence[Array]) -> Values:
    n = 2 * len(words)
    text = "".join(
        f"shl.b32 ${i}, ${n + i // 2}, 16; and.b32 ${i + 1}, ${n + i // 2}, 0xFFFF0000; " for i in range(0, n, 2)
    )
    return list(simt.ptx(text, *words, out=(jnp.float32,) * n, pure=True))


def to_bfloat16(values: Values) -> Values:
    return unpack(pack(values))


def reciprocal(x: Array) -> Array:
    """Within one unit in the last place."""
    return simt.ptx("rcp.approx.ftz.f32 $0, $1;", x, out=(jnp.float32,), pure=True)[0]


def exp(x: Array) -> Array:
    return simt.ptx("ex2.approx.ftz.f32 $0, $1;", x * 1.4426950408889634, out=(jnp.float32,), pure=True)[0]


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + exp(-x))


def across(op: Callable[[Array, Array], Array], x: Array, span: int, stride: int = 1) -> Array:
    """Combine `span` lanes of a warp that lie `stride` apart. All of them get the result."""
    for bit in range(span.bit_length() - 1):
        x = op(x, simt.shuffle(x, stride << bit, "bfly"))
    return x


def quantise(values: Values, block: int, ue8m0: bool) -> tuple[list[Array], Array]:
    """`formats.quantise` of each `block` values: words of four E4M3 values, and the scale."""
    largest = across(lax.max, reduce(lax.max, map(lax.abs, values)), block // len(values))
    scale = jnp.maximum(largest, 1e-4) * (1 / FP8_MAX)
    if ue8m0:
        bits = (as_bits(scale) + 0x7FFFFF) & 0x7F800000
        scale = as_float(bits)
        inverse = as_float(0x7F000000 - bits)
        values = [x * inverse for x in values]
    else:
        values = [x / scale for x in values]
    n = len(values) // 4
    text = ".reg .b16 low, high; "
    for i in range(n):
        for half, first in ("low", n + 4 * i), ("high", n + 4 * i + 2):
            text += to_e4m3x2(half, f"${first + 1}", f"${first}")
        text += f"mov.b32 ${i}, {{low, high}}; "
    return list(simt.ptx(text, *values, out=(jnp.int32,) * n, pure=True)), scale


def store_rounded(out: Sequence[Ref], row: Array, first: Array, values: Values, pow2: bool, where: Any) -> None:
    """`out` is the values and the scales of a `QuantisedActivations`."""
    words, scale = quantise(values, BLOCK, pow2)
    simt.write(out[0].at[row], first, words, where)
    simt.write(out[1].at[lax.div(first, BLOCK)], 4 * row, [scale], where & (first & (BLOCK - 1) == 0))


@dataclass
class Lanes:
    """The `count` threads that share a vector: a power of two up to a warp, or the whole block."""

    count: int
    lane: Array
    scratch: Ref

    def total(self, x: Array) -> Array:
        x = across(lax.add, x, min(self.count, WARP))
        if self.count <= WARP:
            return x
        address = simt.shared_address(self.scratch)
        lane = self.lane & (WARP - 1)
        simt.store_shared(address + 4 * (self.lane >> 5), x, where=lane == 0)
        simt.sync_block()
        (x,) = simt.load_shared(address + 4 * lane, jnp.float32)
        simt.sync_block()
        return across(lax.add, jnp.where(lane < self.count // WARP, x, 0.0), WARP)

    def inverse_rms(self, values: Values, eps: float) -> Array:
        squares = reduce(lax.add, (x * x for x in values))
        return lax.rsqrt(self.total(squares) * (1 / (self.count * len(values))) + eps)

    def hadamard(self, values: Values) -> Values:
        """`formats.hadamard`, for a vector within a warp."""
        for bit in range(len(values).bit_length() - 1):
            values = [values[i ^ 1 << bit] + (-x if i >> bit & 1 else x) for i, x in enumerate(values)]
        for bit in range(self.count.bit_length() - 1):
            sign = jnp.where(self.lane >> bit & 1 == 1, -1.0, 1.0)
            values = [simt.shuffle(x, 1 << bit, "bfly") + sign * x for x in values]
        return [x * (self.count * len(values)) ** -0.5 for x in values]
