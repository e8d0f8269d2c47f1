"""One block's share of a matmul with few rows, where reading the weights is all the work.

The weights are the tensor cores' long operand. They go from memory to registers, in any stored type, with no stage in
shared memory. A block's warps split the inputs between them, and add up their sums at the end.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import lanes, simt
from pallas_kernels.formats import BLOCK, Quantised, Rounded
from pallas_kernels.lanes import WARP
from pallas_kernels.matmul import gpu_fragments as fragments
from pallas_kernels.simt import Ref

OUTPUTS, ROWS = 16, 8  # Of one `mma`.
LINE = 128  # Bytes.


def bits(weights: Any) -> int:
    return (4 if weights.fp4 else 8) if isinstance(weights, Quantised) else 8 * weights.dtype.itemsize


def step_inputs(weights: Any) -> int:
    """The inputs of a step: those under one scale, or one line of a plain matrix."""
    return min(BLOCK, 8 * LINE // bits(weights))


def obstacle(weights: Any) -> str | None:
    """Rows are bfloat16, or rounded for a quantised matrix. FP4 takes only rounded ones."""
    outputs, inputs = weights.shape[-2:]
    if isinstance(weights, Quantised) and (problem := weights.misfit()):
        return problem
    if outputs % 2 or inputs * bits(weights) % (8 * LINE):
        return f"matrices of {outputs} x {inputs} are not a multiple of 2 x {8 * LINE // bits(weights)}"
    return None


class Shape(NamedTuple):
    output_tiles: int  # Of a warp.
    row_tiles: int
    steps: int  # That a warp reads at once.
    warps: int
    teams: int = 1  # Of warps with their own outputs. They share the rows through the L1 cache.

    @property
    def outputs(self) -> int:
        return OUTPUTS * self.output_tiles * self.teams

    @property
    def rows(self) -> int:
        return ROWS * self.row_tiles


def scratch(shapes: Sequence[Shape]) -> Any:
    return plgpu.SMEM((max(s.warps * s.output_tiles * s.row_tiles for s in shapes) * WARP * 4,), jnp.float32)


@dataclass
class Tile:
    """`shape.outputs` outputs from `first_output`, summed over `steps` steps from `first_step`."""

    x: Any  # Refs, alone or in a `Rounded` and a `Quantised`.
    weights: Any
    out: Ref
    scratch: Ref
    shape: Shape
    first_output: Array
    place: Callable[[Array], tuple[Array, Array, Array]]  # For a row of the tile: its row in x and out, and if real.
    steps: int
    first_step: Array | int = 0
    first_input: Array | int = 0  # Where the matrix's inputs begin in a row of x.

    def run(self) -> None:
        shape, thread = self.shape, simt.thread_id()
        self.members = shape.warps // shape.teams
        warp, self.lane = thread >> 5, thread & (WARP - 1)
        self.output = self.first_output + lax.div(warp, self.members) * OUTPUTS * shape.output_tiles
        # A thread reads one row of each tile, and gets the sums of two others.
        self.reads = [self.place(ROWS * n + (self.lane >> 2))[0] for n in range(shape.row_tiles)]
        self.sums = [
            [self.place(ROWS * n + 2 * (self.lane & 3) + i)[0] for i in range(2)] for n in range(shape.row_tiles)
        ]
        member = lax.rem(warp, self.members)
        totals = lax.fori_loop(
            0,
            lax.div(self.steps // shape.steps - member + self.members - 1, self.members),
            lambda i, totals: self._add(self.first_step + (member + i * self.members) * shape.steps, totals),
            [(jnp.float32(0),) * 4] * (shape.output_tiles * shape.row_tiles),
        )
        address = simt.shared_address(self.scratch) + 16 * self.lane
        for i, total in enumerate(totals):
            simt.store_shared(address + (warp * len(totals) + i) * 16 * WARP, *total)
        simt.sync_block()
        turns = lax.div(shape.teams * len(totals) - warp + shape.warps - 1, shape.warps)
        pl.loop(0, turns)(lambda i: self._finish(address, warp + i * shape.warps))

    def _add(self, first: Array, totals: list[Sequence[Array]]) -> list[Sequence[Array]]:
        """All loads come first, so that they are in flight together."""
        shape, quad, width = self.shape, self.lane & 3, bits(self.weights)
        quantised, rounded = isinstance(self.weights, Quantised), isinstance(self.x, Rounded)
        values, x = (self.weights.values if quantised else self.weights), (self.x.values if rounded else self.x)
        inputs, last = step_inputs(self.weights), self.weights.shape[0] - 1
        row_bytes, step_bytes, x_size = self.weights.shape[1] * width // 8, inputs * width // 8, x.dtype.itemsize
        per_load = LINE // width  # Inputs in a thread's 16 bytes. Four threads read 64 bytes side by side.
        loads = range(step_bytes // 64)

        outputs = [
            jnp.minimum(self.output + 2 * (self.lane >> 2) + OUTPUTS * (i // 2) + i % 2, last)
            for i in range(2 * shape.output_tiles)
        ]
        offsets = [output * row_bytes + first * step_bytes + 16 * quad for output in outputs]
        stored = [
            [
                [w for j in loads for w in simt.read(values, at, 4, plus=step * step_bytes + 64 * j, once=True)]
                for at in offsets
            ]
            for step in range(shape.steps)
        ]
        if width == 4:
            scale_bytes = self.weights.scales.shape[1]
            exponents = [simt.read(self.weights.scales, o * scale_bytes + 4 * first, shape.steps) for o in outputs]
        self._prefetch(values, first + self.members * shape.steps, row_bytes, step_bytes)
        x_offsets = [
            (row * x.shape[1] + self.first_input + first * inputs + quad * per_load) * x_size for row in self.reads
        ]

        @cache
        def weight_pairs(step: int, i: int) -> Sequence[Array]:
            words = stored[step][i]
            if width == 4:
                return fragments.from_fp4(words, exponents[i][step] >> 8 * quad & 255)
            return {8: fragments.from_fp8, 16: list, 32: fragments.from_float32}[width](words)  # type: ignore[operator]

        @cache
        def row_pairs(step: int, n: int) -> Sequence[Array]:
            pluses = [(step * inputs + 4 * per_load * j) * x_size for j in loads]
            words = [w for plus in pluses for w in simt.read(x, x_offsets[n], per_load * x_size // 4, plus=plus)]
            return fragments.from_fp8(words, like_fp4=width == 4) if rounded else words

        @cache
        def scales(step: int, n: int) -> list[Array]:
            if not quantised:
                return []
            scale = jnp.float32(2.0**fragments.FP4_SHIFT)
            if width == 8:
                scale = self.weights.scales[lax.div(self.first_output, BLOCK), first + step]
            block = self.first_input // BLOCK + first + step
            return [scale * self.x.scales[block, row] if rounded else scale for row in self.sums[n]]

        # The operand with fewer tiles stays in registers while the other passes.
        pairs = list(itertools.product(range(shape.output_tiles), range(shape.row_tiles)))
        pairs.sort(key=lambda pair: pair[shape.row_tiles > shape.output_tiles])
        totals = list(totals)
        for step, (m, n) in itertools.product(range(shape.steps), pairs):
            x_pairs, factors, i = row_pairs(step, n), scales(step, n), m * shape.row_tiles + n
            even, odd = weight_pairs(step, 2 * m), weight_pairs(step, 2 * m + 1)
            totals[i] = fragments.add_product(totals[i], even, odd, x_pairs, factors)
        return totals

    def _prefetch(self, values: Ref, step: Array, row_bytes: int, step_bytes: int) -> None:
        """The warp's next weights leave memory while it multiplies these."""
        if self.steps <= self.members * self.shape.steps:
            return
        per_output = self.shape.steps * step_bytes // LINE
        lines = OUTPUTS * self.shape.output_tiles * per_output
        for first in range(0, lines, WARP):
            line = first + self.lane
            output = self.output + lax.div(line, per_output)
            wanted = (line < lines) & (output < values.shape[0]) & (step < self.first_step + self.steps)
            simt.prefetch(values, output * row_bytes + step * step_bytes + lax.rem(line, per_output) * LINE, wanted)

    def _finish(self, address: Array, index: Array) -> None:
        """Add up the members' sums for one `mma`'s outputs and rows, and write them."""
        shape, tiles = self.shape, self.shape.output_tiles * self.shape.row_tiles
        address += (lax.div(index, tiles) * self.members * tiles + lax.rem(index, tiles)) * 16 * WARP
        parts = [simt.load_shared(address + i * tiles * 16 * WARP, *[jnp.float32] * 4) for i in range(self.members)]
        sums = [reduce(lax.add, same) for same in zip(*parts, strict=True)]
        output = self.first_output + OUTPUTS * lax.div(index, shape.row_tiles) + 2 * (self.lane >> 2)
        for i in range(2):
            _, row, real = self.place(ROWS * lax.rem(index, shape.row_tiles) + 2 * (self.lane & 3) + i)
            lanes.store(self.out, row * self.out.shape[1] + output, sums[i::2], real & (output < self.out.shape[1]))
