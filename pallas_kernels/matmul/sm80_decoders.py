"""How the values of weight-only formats become bfloat16 in registers, for `sm80_kernel` and `sm90_decoded`.

A decoder has two halves. One thread turns a step's scales into bfloat16 factors, once for each output. Those that
multiply run `pair`, which makes two neighbouring weights from stored words and those factors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.instructions import mul_bf16x2, sub_bf16x2
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import Quantised
from pallas_kernels.matmul import sm80_fragments as fragments
from pallas_kernels.weight_only import NVFP4_BLOCK, SYMMETRIC_ZERO, Fp8Channels, Int4Groups, Int8Channels, NvFp4

type Factor = Callable[[int], str]  # Sets the register `f` to two copies of an output's i-th factor in this step.


def fp4_bits(words: str) -> str:
    """Sets `t` to two E2M1 values times 2^-126. The shift places the low sign, and the product the rest."""
    text = f"prmt.b32 t, {words}, selector; shl.b32 u, t, 12; mul.lo.u32 t, t, 0x40040; "
    return text + "lop3.b32 t, t, u, 0x81C081C0, 0xA8; "


def read_bytes(ref: Ref, offset: Array, count: int) -> list[Array]:
    """`count` bytes, in words. The following steps' scales come to the L2 cache with them."""
    words = max(count // 4, 1)
    at_once = min(words, 4)
    kind = f"u{8 * count}" if count < 4 else f"v{at_once}.b32" if words > 1 else "b32"
    text = simt.address(words)
    for i in range(0, words, at_once):
        text += f"ld.global.nc.L2::128B.{kind} {simt.registers(i, at_once)}, [at+{4 * i}]; "
    return list(simt.ptx(text, ref, offset, out=(jnp.int32,) * words))


@dataclass(frozen=True)
class Decoder:
    """Methods take `matrix` as refs to one group's arrays."""

    weights: Any
    depth: int  # Inputs of a step.

    @property
    def factor_words(self) -> int:
        """For each output and step."""
        return 0

    def read(self, matrix: Any, output: Array, step: Array) -> list[Array]:
        """An output's scales for a step, as they are stored."""
        return []

    def factors(self, stored: Sequence[Array], output: Array) -> list[Array]:
        return []

    def selector(self, quad: Any) -> Any:
        """For `prmt`. A thread's pair is the `quad`-th of each four."""
        raise NotImplementedError

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        """`words` hold 8 inputs from `first_input`, as the two operands of a `prmt`."""
        raise NotImplementedError

    def output_scale(self, matrix: Any, output: Array) -> Array | float:
        """What is left to multiply the sums by."""
        return matrix.scales[output, 0]


class Int8Decoder(Decoder):
    def selector(self, quad: Any) -> Any:
        return 0x0100 + 0x0202 * quad

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        return f"prmt.b32 t, {words}, selector; " + fragments.int8_pair(target)


class Fp8Decoder(Decoder):
    def selector(self, quad: Any) -> Any:
        return 0x9180 + 0x2222 * quad

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        return f"prmt.b32 t, {words}, selector; " + fragments.fp8_pair(target)


class NvFp4Decoder(Decoder):
    """A value's bits, at the low end of a bfloat16's exponent, are the value times 2^-126.

    A factor is its scale times 2^118, the most that fits, and the sums get the rest. The product of a value and its
    scale has 6 bits, so the weights are exact.
    """

    @property
    def factor_words(self) -> int:
        return self.depth // NVFP4_BLOCK // 2

    def read(self, matrix: Any, output: Array, step: Array) -> list[Array]:
        count = self.depth // NVFP4_BLOCK
        return read_bytes(matrix.scales, output * matrix.scales.shape[1] + step * count, count)

    def factors(self, stored: Sequence[Array], output: Array) -> list[Array]:
        return list(fragments.times_power(fragments.from_fp8(stored), jnp.int32(127 + 118)))[: self.factor_words]

    def selector(self, quad: Any) -> Any:
        return 0x8440 + 0x1001 * quad  # The byte, two zeros, and its high value's sign.

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        return fp4_bits(words) + factor(first_input // NVFP4_BLOCK) + mul_bf16x2(target, "t", "f")

    def output_scale(self, matrix: Any, output: Array) -> Array:
        outputs_each = matrix.shape[0] // matrix.global_scales.shape[0]  # Gate and up have their own.
        return matrix.global_scales[lax.div(output, outputs_each), 0] * 2.0**8


class Int4Decoder(Decoder):
    """A code in the last bits of 128.0 is the code plus 128. A group's factors are its scale, and its zero as that."""

    @property
    def group(self) -> int:
        return self.weights.block[1] or self.weights.shape[-1]

    @property
    def factor_words(self) -> int:
        return max(self.depth // self.group, 1)

    def read(self, matrix: Any, output: Array, step: Array) -> list[Array]:
        count = self.factor_words
        groups = matrix.scales.shape[1]
        first = step * count if self.group <= self.depth else lax.div(step, self.group // self.depth)
        size = matrix.scales.dtype.itemsize
        scales = read_bytes(matrix.scales, (output * groups + first) * size, count * size)
        if matrix.zero_points is None:
            return scales
        return scales + read_bytes(matrix.zero_points, (output >> 1) * groups + first, count)

    def factors(self, stored: Sequence[Array], output: Array) -> list[Array]:
        count = self.factor_words
        dtype = self.weights.scales.dtype
        scales = [_as_float32(stored[i * dtype.itemsize // 4], i % 2, dtype) for i in range(count)]
        zeros: list[Any] = [jnp.int32(SYMMETRIC_ZERO)] * count
        if self.weights.zero_points is not None:
            words = stored[-max(count // 4, 1) :]
            zeros = [(words[i // 4] >> (8 * (i % 4) + 4 * (output & 1))) & 15 for i in range(count)]
        biased = [lanes.as_float((0x4300 | zero) << 16) for zero in zeros]
        return lanes.pack([half for both in zip(scales, biased, strict=True) for half in both])

    def selector(self, quad: Any) -> Any:
        return 0x4440 + quad

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        group = first_input // self.group
        text = f"prmt.b32 t, {words}, selector; mul.lo.u32 t, t, 0x1001; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; "
        text += factor(2 * group + 1) + sub_bf16x2("t", "t", "f")
        return text + factor(2 * group) + mul_bf16x2(target, "t", "f")

    def output_scale(self, matrix: Any, output: Array) -> float:
        return 1.0


def _as_float32(word: Array, half: int, dtype: Any) -> Array:
    if dtype == jnp.float32:
        return lanes.as_float(word)
    if dtype == jnp.bfloat16:
        return lanes.as_float(word & -0x10000 if half else word << 16)
    text = f".reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{half};"
    return simt.ptx(text, word, out=(jnp.float32,), pure=True)[0]


DECODERS: dict[type[Quantised], type[Decoder]] = {
    Int8Channels: Int8Decoder,
    Fp8Channels: Fp8Decoder,
    Int4Groups: Int4Decoder,
    NvFp4: NvFp4Decoder,
}
