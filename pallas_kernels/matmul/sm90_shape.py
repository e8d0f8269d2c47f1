"""The block-scaled matmul's tiles, and how they fill shared memory."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, SMALL_BLOCK, Fp8Blocks, MxFp4, Quantised

SLAB = 64
SHARED_BYTES = 226 * 1024
PIECE = 16 * 128  # Bytes of a warp's outputs that leave in one copy.


class Shape(NamedTuple):
    warpgroups: int  # That multiply.
    slabs: int  # For each of them.
    columns: int
    cluster: int = 1  # Blocks with neighbouring columns, which each fetch a share of the rows for all.

    @property
    def rows(self) -> int:
        return self.warpgroups * self.slabs * SLAB

    @property
    def converters(self) -> int:
        """Warpgroups, for weights that need any. With few rows, converting is most of the work."""
        return min(3 - self.warpgroups, self.columns // SMALL_BLOCK)


def choose_shape(rows: int, groups: int, outputs: int, inputs: int, kind: type[Quantised], gated: bool) -> Shape:
    widths = [128] if gated or kind is MxFp4 else [128, 96, 64, 32] if kind is Fp8Blocks else [128, 64, 32]
    shapes = [Shape(2, 2, 128), *(Shape(warpgroups, 1, columns) for columns in widths for warpgroups in (2, 1))]
    # Most groups should fill half of a tile.
    shapes = [shape for shape in shapes if shape.rows == SLAB or 2 * rows > groups * shape.rows]

    def waves(shape: Shape) -> int:
        tiles = max(pl.cdiv(rows, shape.rows), min(groups, rows))
        return pl.cdiv(tiles * pl.cdiv(outputs, shape.columns), multiprocessors())

    def cycles(shape: Shape) -> float:
        """As measured, a step waits for shared memory, for the L2 cache or for a converting thread."""
        copied = (shape.rows + shape.columns) * BLOCK
        read = shape.rows // SLAB * (SLAB + shape.columns) * BLOCK
        step = max((copied + read) / 128, copied / 55)
        if kind is not Fp8Blocks:
            step = max(step + 1.5 * shape.columns, 300 + 8 * shape.columns / shape.converters)
        return waves(shape) * (step * inputs / BLOCK + shape.rows * shape.columns / 32 + 500)

    # Groups' tiles are seldom full, and a large one skips its empty slabs.
    best = shapes[0] if groups > 1 and waves(shapes[0]) > 2 else min(shapes, key=cycles)
    # A pair of blocks saves the L2 cache a third of its work, but is slower over a few items.
    pairs = best.slabs > 1 and waves(best) > 2 and pl.cdiv(outputs, best.columns) % 2 == 0
    return best._replace(cluster=2) if gated or pairs else best


class Regions[T](NamedTuple):
    tiles: T  # For each stage, the rows and then the weights in FP8.
    packed: T  # FP4 weights, in stages of their own.
    pieces: T
    scales: T  # For each stage, the rows' and then the weights'.
    exponents: T
    maxima: T  # What the other block of a cluster found in each row.
    barriers: T


@dataclass(frozen=True)
class Plan:
    shape: Shape
    kind: type[Quantised]
    steps: int
    gated: bool  # Then half of a tile's columns are the gate's.

    @property
    def converts(self) -> bool:
        return self.kind is not Fp8Blocks

    @property
    def converters(self) -> int:
        return self.shape.converters * self.converts

    @property
    def pieces(self) -> int:
        """That a warp has room for. FP8 would lose a stage to a second, and FP4 has lost it anyway."""
        if self.gated or self.shape.warpgroups == 1 or self.shape.columns < BLOCK:
            return 0
        return 3 if self.kind is MxFp4 and self.shape.slabs > 1 else 1

    @property
    def weight_scales(self) -> int:
        """Of a tile in FP8, for equal shares of its columns."""
        if self.converts or BLOCK % self.shape.columns:
            return self.shape.columns // SMALL_BLOCK
        return 1 + self.gated

    @property
    def stage_bytes(self) -> int:
        return (self.shape.rows + self.shape.columns) * BLOCK

    @property
    def scale_bytes(self) -> int:
        return 4 * self.shape.rows + 128

    @property
    def packed_bytes(self) -> int:
        return self.shape.columns * BLOCK // 2 * (self.kind is MxFp4)

    @property
    def span(self) -> int:
        """Steps whose exponents are fetched together."""
        return math.gcd(self.steps, 4) if self.kind is MxFp4 else 1

    @property
    def exponent_rows(self) -> int:
        return self.shape.columns // (1 if self.kind is MxFp4 else SMALL_BLOCK) * self.converts

    def spans(self, stored_stages: int) -> int:
        return pl.cdiv(stored_stages + self.span - 1, self.span)

    def sizes(self, stages: int, stored_stages: int) -> Regions[int]:
        warps = 4 * self.shape.warpgroups
        return Regions(
            tiles=stages * self.stage_bytes,
            packed=stored_stages * self.packed_bytes,
            pieces=warps * self.pieces * PIECE,
            scales=stages * self.scale_bytes,
            exponents=pl.cdiv(self.spans(stored_stages) * self.span * self.exponent_rows, 4) * 16,
            maxima=2 * warps * 64 * self.gated,
            barriers=8 * 5 * 16,
        )

    @cached_property
    def stages(self) -> tuple[int, int]:
        """Of FP8 tiles, and of the weights as they are stored. Only FP4 has room of its own for those."""
        counts = range(2, 13)
        options = [(n, stored) for n in counts for stored in (counts if self.kind is MxFp4 else [n])]
        fitting = (option for option in options if sum(self.sizes(*option)) <= SHARED_BYTES)
        return max(fitting, key=lambda option: (min(option), option))

    @property
    def offsets(self) -> list[int]:
        """Of the regions, and then their end."""
        return list(accumulate(self.sizes(*self.stages), initial=0))
