"""Decoders for the formats whose rows are rounded to FP8: FP8 in blocks of 128 or of 32, and MXFP4.

Each serves both forms of `sm80_kernel`. In the widening form its factors are bfloat16, and go into the weights. In the
FP8 form they are float32, and go into the sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jax import Array, lax

from pallas_kernels.common import lanes
from pallas_kernels.common.instructions import mul_bf16x2
from pallas_kernels.formats import BLOCK, SMALL_BLOCK, Fp8Blocks, Fp8SmallBlocks, MxFp4, Quantised
from pallas_kernels.matmul.sm80_decoders import Decoder, Factor, Fp8Decoder, NvFp4Decoder, fp4_bits, read_bytes

HEADROOM = 32  # Widened weights are 2^32 too small, or the factor for a scale over 2 would overflow.


@dataclass(frozen=True)
class BlockDecoder(Decoder):
    fp8_form: bool

    bias: ClassVar[int] = 120  # A value's bits, at the low end of a bfloat16's exponent, are 2^bias too small.
    fp8_bias: ClassVar[int] = 0  # The same, for an E4M3's.

    @property
    def span(self) -> int:
        """The inputs of a step that are under one scale."""
        return min(self.weights.block[1], self.depth)

    @property
    def factor_words(self) -> int:
        count = self.depth // self.span
        return count if self.fp8_form else -(-count // 2)

    def read(self, matrix: Any, output: Array, step: Array) -> list[Array]:
        count = self.depth // SMALL_BLOCK
        row = lax.div(output, self.weights.block[0])
        return read_bytes(matrix.scales, row * matrix.scales.shape[1] + step * count, count)

    def _scales(self, stored: Sequence[Array]) -> list[Array]:
        exponents = ((stored[i // 4] >> 8 * (i % 4)) & 255 for i in range(self.depth // SMALL_BLOCK))
        return [lanes.as_float(exponent << 23) for exponent in exponents]

    def factors(self, stored: Sequence[Array], output: Array) -> list[Array]:
        scales = self._scales(stored)
        if self.fp8_form:
            return scales
        return self._in_bfloat16([scale * 2.0 ** (self.bias - HEADROOM) for scale in scales])

    def _in_bfloat16(self, factors: list[Array]) -> list[Array]:
        return lanes.pack(factors * 2 if len(factors) == 1 else factors)

    selector = Fp8Decoder.selector

    def _bits(self, words: str) -> str:
        return f"prmt.b32 t, {words}, selector; shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0; "

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        return self._bits(words) + factor(first_input // self.span) + mul_bf16x2(target, "t", "f")

    def as_fp8(self, targets: Sequence[str], words: Sequence[str]) -> str:
        """Sets two registers to 8 inputs in E4M3."""
        return "".join(f"mov.b32 {target}, {word}; " for target, word in zip(targets, words, strict=True))

    def output_scale(self, matrix: Any, output: Array) -> float:
        return 2.0 ** (self.fp8_bias if self.fp8_form else HEADROOM)


class MxFp4Decoder(BlockDecoder):
    bias = 126
    fp8_bias = 6

    selector = NvFp4Decoder.selector

    def _bits(self, words: str) -> str:
        return fp4_bits(words)

    def as_fp8(self, targets: Sequence[str], words: Sequence[str]) -> str:
        (word,) = words
        text = f"shl.b32 u, {word}, 2; and.b32 u, u, 0x1C1C1C1C; "
        text += f"shl.b32 t, {word}, 4; lop3.b32 u, t, 0x80808080, u, 0xEA; "
        text += f"shr.b32 v, {word}, 2; and.b32 v, v, 0x1C1C1C1C; lop3.b32 v, {word}, 0x80808080, v, 0xEA; "
        return text + f"prmt.b32 {targets[0]}, u, v, 0x5140; prmt.b32 {targets[1]}, u, v, 0x7362; "


class Fp8BlocksDecoder(BlockDecoder):
    """A float32 scale becomes two factors that add up to it, so that a widened weight is rounded only once."""

    @property
    def factor_words(self) -> int:
        return self.depth // self.span

    def read(self, matrix: Any, output: Array, step: Array) -> list[Array]:
        first = lax.div(output, BLOCK) * matrix.scales.shape[1] + lax.div(step * self.depth, BLOCK)
        return read_bytes(matrix.scales, 4 * first, 4 * self.factor_words)

    def _scales(self, stored: Sequence[Array]) -> list[Array]:
        return list(map(lanes.as_float, stored))

    def _in_bfloat16(self, factors: list[Array]) -> list[Array]:
        highs = [lanes.as_float(lanes.as_bits(factor) & -0x10000) for factor in factors]
        return lanes.pack([part for factor, high in zip(factors, highs, strict=True) for part in (high, factor - high)])

    def pair(self, target: str, words: str, first_input: int, factor: Factor) -> str:
        block = first_input // self.span
        text = self._bits(words) + factor(2 * block + 1) + mul_bf16x2("u", "t", "f")
        return text + factor(2 * block) + f"fma.rn.bf16x2 {target}, t, f, u; "


BLOCK_DECODERS: dict[type[Quantised], type[BlockDecoder]] = {
    Fp8Blocks: Fp8BlocksDecoder,
    Fp8SmallBlocks: BlockDecoder,
    MxFp4: MxFp4Decoder,
}
