"""The PTX of one warp's step in `sm80_kernel`.

A thread takes 8 neighbouring inputs of every 32 from both operands. That is not the order in which `mma` numbers them,
but a sum has no order, and so a thread's weights lie under one scale in every format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pallas_kernels.common import mma
from pallas_kernels.formats import FP8
from pallas_kernels.matmul.sm80_block_decoders import BlockDecoder
from pallas_kernels.matmul.sm80_few import ROWS
from pallas_kernels.matmul.sm80_tiling import OUTPUT_TILES, OWN_OUTPUTS, UNIT, Tiling
from pallas_kernels.weight_only import NvFp4

UNITS_AT_ONCE = 4  # Of a tile of rows, in the FP8 form.
OPERANDS = "weights", "rows", "row_scales", "factors", "half", "tiles"  # They follow the totals.


def _names(letter: str, group: int, count: int) -> list[str]:
    return mma.names(letter, count, group * count)


def _load(names: Sequence[str], address: str, plus: int) -> str:
    return f"ld.shared.v{len(names)}.b32 {mma.vector(names)}, [{address}+{plus}]; "


@dataclass
class Step:
    """A thread has two outputs of each tile, which are numbered `j`, and four totals for each tile and tile of rows.

    Of the `OPERANDS`, `half` selects the thread's one of two factors, and `tiles` counts those that have rows.
    """

    tiling: Tiling

    def __post_init__(self) -> None:
        self.shape = self.tiling.shape
        self.decoder = self.tiling.decoder
        self.units = self.shape.share // UNIT
        self.loaded = -1  # The last word of factors that the text has loaded.
        self.totals = 4 * OUTPUT_TILES * self.shape.row_tiles[-1]

    def text(self) -> str:
        text = (
            f".reg .b32 {', '.join(OPERANDS)}, at, selector, t, u, v, f, w<16>, s<16>, a<32>, b<8>, d<4>, e<4>, x<2>; "
        )
        text += ".reg .b16 h<2>; .reg .pred p; "
        text += "".join(f"mov.b32 ${i}, ${self.totals + i}; " for i in range(self.totals))
        text += "".join(f"mov.b32 {name}, ${2 * self.totals + i}; " for i, name in enumerate(OPERANDS))
        return text + (self._in_fp8() if self.tiling.fp8_form else self._widened()) + "done:"

    def _sums(self, m: int, n: int) -> list[str]:
        return _names("$", n * OUTPUT_TILES + m, 4)

    def _words(self, j: int) -> list[str]:
        return _names("w", j, self.tiling.weights.bits // 4)

    def _load_weights(self, unit: int) -> str:
        weights = self.tiling.weights
        prepare, plus = weights.at("weights", 0, unit)
        if weights.bits == 4:
            return prepare + mma.load_matrices(_names("w", 0, OWN_OUTPUTS), "at", plus)
        return prepare + "".join(_load(self._words(j), "at", plus + 8 * j * weights.width) for j in range(OWN_OUTPUTS))

    def _load_rows(self, names: Sequence[str], n: int, unit: int) -> str:
        prepare, plus = self.tiling.rows.at("rows", ROWS * n, unit)
        return prepare + _load(names, "at", plus)

    def _load_factors(self, word: int) -> str:
        return _load(_names("s", word, OWN_OUTPUTS), "factors", 4 * word * self.shape.outputs)

    def _factor(self, j: int, index: int) -> str:
        text = ""
        if self.loaded != index // 2:
            self.loaded = index // 2
            text = self._load_factors(self.loaded)
        word = _names("s", index // 2, OWN_OUTPUTS)[j]
        if isinstance(self.tiling.matrices, NvFp4):  # A unit has two scales.
            return text + f"prmt.b32 f, {word}, 0, half; "
        return text + f"mov.b32 {{h0, h1}}, {word}; mov.b32 f, {{h{index % 2}, h{index % 2}}}; "

    def _decode(self, j: int, unit: int) -> str:
        words = self._words(j)
        text = ""
        for i, target in enumerate(_names("a", j, 4)):
            if self.tiling.is_plain:
                text += f"mov.b32 {target}, {words[i]}; "
            else:
                text += f"mov.b32 selector, {self.decoder.selector(i)}; "
                text += self.decoder.pair(target, ", ".join([*words, "0"][:2]), UNIT * unit, partial(self._factor, j))
        return text

    def _widened(self) -> str:
        """Each count of tiles has its own code, in which the assembler can put the decoding between the products."""
        *fewer, most = self.shape.row_tiles
        text = ""
        for tiles in fewer:
            text += f"setp.gt.s32 p, tiles, {tiles}; @p bra.uni over{tiles}; "
            text += f"{self._widened_tiles(tiles)} bra.uni done; over{tiles}: "
        return text + self._widened_tiles(most)

    def _widened_tiles(self, tiles: int) -> str:
        self.loaded = -1
        text = ""
        for unit in range(self.units):
            text += self._load_weights(unit) + "".join(self._decode(j, unit) for j in range(OWN_OUTPUTS))
            for n in range(tiles):
                text += self._load_rows(_names("b", 0, 4), n, unit)
                for i in range(2):
                    for m in range(OUTPUT_TILES):
                        text += mma.multiply(self._sums(m, n), _left(m, i, 2), _names("b", i, 2))
        return text

    def _in_fp8(self) -> str:
        """The tests of `tiles` also keep the assembler from starting more products than it has registers for."""
        decoder = self.decoder
        assert isinstance(decoder, BlockDecoder)
        text = "mov.u32 t, %nctaid.y; mul.lo.s32 tiles, tiles, t; "  # By one, or a constant's tests would be dropped.
        text += "".join(map(self._load_factors, range(decoder.factor_words)))
        for unit in range(self.units):
            text += self._load_weights(unit)
            for j in range(OWN_OUTPUTS):
                text += decoder.as_fp8(_names("a", j * self.units + unit, 2), self._words(j))
        for n in range(self.shape.row_tiles[-1]):
            if n and n * self.units % UNITS_AT_ONCE == 0:
                text += f"setp.le.s32 p, tiles, {n}; @p bra.uni done; "
            text += "".join(self._load_rows(_names("b", unit, 2), n, unit) for unit in range(self.units))
            text += _load(["x0", "x1"], "row_scales", 4 * ROWS * n)
            for m in range(OUTPUT_TILES):
                text += self._scaled_products(m)
                for i, total in enumerate(self._sums(m, n)):
                    text += f"fma.rn.f32 {total}, e{i}, x{i % 2}, {total}; "
        return text

    def _scaled_products(self, m: int) -> str:
        """Into `e`. Products under one of the weights' scales start from zero, which also bounds their rounding."""
        dots = _names("d", 0, 4)
        each = self.units // self.decoder.factor_words
        text = "".join(f"mov.b32 e{i}, 0; " for i in range(4))
        for word in range(self.decoder.factor_words):
            for i in range(each):
                unit = word * each + i
                text += mma.multiply(dots, _left(m, unit, self.units), _names("b", unit, 2), dots if i else [], FP8)
            factors = _names("s", word, OWN_OUTPUTS)
            text += "".join(f"fma.rn.f32 e{i}, d{i}, {factors[2 * m + i // 2]}, e{i}; " for i in range(4))
        return text


def _left(m: int, i: int, count: int) -> list[str]:
    """Tile m's weights for the i-th of `count` products. Each output's registers follow one another."""
    return [f"a{2 * ((2 * m + j) * count + i) + word}" for word in (0, 1) for j in (0, 1)]
