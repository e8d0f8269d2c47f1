"""How `sm80_kernel` divides a block's work among its warps, and lays it out in shared memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.lanes import WARP
from pallas_kernels.formats import Quantised
from pallas_kernels.matmul.sm80_block_decoders import BLOCK_DECODERS
from pallas_kernels.matmul.sm80_decoders import DECODERS, Decoder
from pallas_kernels.matmul.sm80_few import LINE, OUTPUTS, ROWS, bits

OUTPUT_TILES = 2  # Of a warp, which takes all the block's rows, so that no weight is decoded twice.
WARP_OUTPUTS = OUTPUT_TILES * OUTPUTS
OWN_OUTPUTS = 2 * OUTPUT_TILES  # Of a thread.
UNIT = 32  # Inputs that a quad of threads reads at once, 8 neighbours each.
CHUNK = 16  # Bytes of one `cp.async`.


class Shape(NamedTuple):
    row_tiles: tuple[int, ...]  # Rising. A block multiplies the least that hold its rows.
    output_warps: int
    splits: int  # Warps that share a step's inputs, and add up their sums at the end.
    share: int  # The inputs of each.
    stages: int

    @property
    def threads(self) -> int:
        return WARP * self.output_warps * self.splits

    @property
    def outputs(self) -> int:
        return WARP_OUTPUTS * self.output_warps

    @property
    def rows(self) -> int:
        return ROWS * self.row_tiles[-1]

    @property
    def depth(self) -> int:
        return self.splits * self.share


class Panels(NamedTuple):
    """One step of an operand, cut into panels of up to a line's width. Units are XORed by row, to spread the banks."""

    rows: int
    depth: int
    bits: int

    @property
    def unit(self) -> int:
        return UNIT * self.bits // 8

    @property
    def row_bytes(self) -> int:
        return self.depth * self.bits // 8

    @property
    def width(self) -> int:
        return min(self.row_bytes, LINE)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def offset(self, row: Array, byte: Array) -> Array:
        within = byte & (self.width - 1)
        at = row * self.width + within
        key = (at >> 7) & (self.width // self.unit - 1)
        return (at ^ key * self.unit) + (byte - within) * self.rows

    def at(self, address: str, row: int, unit: int) -> tuple[str, int]:
        """What lies a multiple of 8 rows and some units on from `address`: PTX that sets `at`, and bytes to add."""
        panel, within = divmod(unit * self.unit, self.width)
        return f"xor.b32 at, {address}, {within}; ", (panel * self.rows + row) * self.width


@dataclass(frozen=True)
class Tiling:
    """A stage holds a step's weights, its rows, and in the FP8 form the rows' scales. Factors follow the stages."""

    shape: Shape
    matrices: Any  # Only their format and shape matter.
    fp8_form: bool

    @cached_property
    def decoder(self) -> Decoder:
        """Its step is one warp's share of a block's."""
        kind = type(self.matrices)
        if kind in BLOCK_DECODERS:
            return BLOCK_DECODERS[kind](self.matrices, self.shape.share, self.fp8_form)
        return DECODERS.get(kind, Decoder)(self.matrices, self.shape.share)

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.matrices, Quantised)

    @property
    def weights(self) -> Panels:
        return Panels(self.shape.outputs, self.shape.depth, bits(self.matrices))

    @property
    def rows(self) -> Panels:
        return Panels(self.shape.rows, self.shape.depth, 8 if self.fp8_form else 16)

    @property
    def stage_bytes(self) -> int:
        scales = 4 * self.shape.rows * self.shape.splits if self.fp8_form else 0
        return self.weights.size + self.rows.size + -(-scales // LINE) * LINE

    @property
    def factor_bytes(self) -> int:
        """Of a step. They lie as [splits, words, outputs]."""
        return 4 * self.shape.splits * self.decoder.factor_words * self.shape.outputs

    @property
    def shared_bytes(self) -> int:
        shape = self.shape
        sums = 4 * shape.splits * shape.outputs * shape.rows if shape.splits > 1 else 0
        return max(shape.stages * self.stage_bytes + 2 * self.factor_bytes, sums)

    def scratch(self) -> Any:
        return plgpu.SMEM((self.shared_bytes // 4,), jnp.int32)
