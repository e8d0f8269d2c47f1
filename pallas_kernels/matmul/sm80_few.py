"""One block's share of a matmul with few rows, where reading the weights is all the work.

The weights are the tensor cores' long operand. They go from memory to registers, in int8, FP8, bfloat16 or
float32, with no stage in shared memory. A block's warps split the inputs and add up their sums at the end.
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

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.simt import Ref
from pallas_kernels.formats import (
    BLOCK,
    SMALL_BLOCK,
    Fp8Blocks,
    Fp8SmallBlocks,
    Quantised,
    QuantisedActivations,
    is_weight_only,
)
from pallas_kernels.matmul import sm80_fragments as fragments
from pallas_kernels.weight_only import Int8Channels

OUTPUTS, ROWS = 16, 8  # Of one `mma`.
LINE = 128  # Bytes.
EARLY_TILES = 4  # Up to this many tiles of rows there are registers to load them ahead, as the weights are.

type Totals = list[Sequence[Array]]


def bits(weights: Any) -> int:
    if isinstance(weights, Quantised):
        return 8 // weights.values_per_byte
    return 8 * weights.dtype.itemsize


def step_inputs(weights: Any) -> int:
    """A step is one line of each output's weights. In FP8 those are the inputs under one scale."""
    return 8 * LINE // bits(weights)


def unsupported_reason(weights: Any) -> str | None:
    outputs, inputs = weights.shape[-2:]
    if isinstance(weights, Quantised) and weights.weight_only and bits(weights) == 4:
        return f"it takes no {type(weights).__name__}"
    if isinstance(weights, Quantised) and (problem := weights.misfit()):
        return problem
    multiple = OUTPUTS if bits(weights) == 4 else 2
    if outputs % multiple or inputs % step_inputs(weights):
        return f"matrices of {outputs} x {inputs} are not a multiple of {multiple} x {step_inputs(weights)}"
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


class _Loaded(NamedTuple):
    """One step's operands, as they are stored."""

    weights: list[list[Array]]
    scales: list[Array]  # One for FP8 in blocks of 128, or none.
    exponents: list[Array]  # For FP8 in blocks of 32, a word for each tile of outputs.
    rows: list[tuple[list[Array], list[Array]]]


@dataclass
class Tile:
    """`shape.outputs` outputs from `first_output`, summed over `steps` steps from `first_step`."""

    x: Any  # Refs, alone or in a `QuantisedActivations` and a `Quantised`.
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
        shape = self.shape
        thread = simt.thread_id()
        self.members = shape.warps // shape.teams
        self.values = self.weights.values if isinstance(self.weights, Quantised) else self.weights
        self.row_bytes = self.values.shape[1] * self.values.dtype.itemsize
        warp = thread >> 5
        self.lane = thread & (WARP - 1)
        self.output = self.first_output + lax.div(warp, self.members) * OUTPUTS * shape.output_tiles
        totals = self._sum(lax.rem(warp, self.members))
        address = simt.shared_address(self.scratch) + 16 * self.lane
        for i, total in enumerate(totals):
            simt.store_shared(address + (warp * len(totals) + i) * 16 * WARP, *total)
        simt.sync_block()
        turns = lax.div(shape.teams * len(totals) - warp + shape.warps - 1, shape.warps)
        pl.loop(0, turns)(lambda i: self._finish(address, warp + i * shape.warps))

    def _sum(self, member: Array) -> Totals:
        """Members take turns of `shape.steps` steps. Each step's registers are refilled as soon as they are used."""
        shape = self.shape
        turns = self.steps // self.shape.steps
        # A thread reads one row of each tile and two outputs of each, and gets the sums of two other rows.
        tiles = range(shape.row_tiles)
        mine = self.lane >> 2
        quad = self.lane & 3
        self.reads = [self.place(ROWS * n + mine)[0] for n in tiles]
        self.sums = [[self.place(ROWS * n + 2 * quad + i)[0] for i in range(2)] for n in tiles]
        outputs = (self.output + 2 * mine + OUTPUTS * (i // 2) + i % 2 for i in range(2 * shape.output_tiles))
        self.outputs = [jnp.minimum(output, self.weights.shape[0] - 1) for output in outputs]

        def first_of(turn: Array) -> Array:
            return self.first_step + jnp.minimum(turn, turns - 1) * shape.steps

        def load(turn: Array) -> list[_Loaded]:
            return [self._load(first_of(turn), step) for step in range(shape.steps)]

        def one(i: Array, carry: tuple[Totals, list[_Loaded]]) -> tuple[Totals, list[_Loaded]]:
            totals, loaded = carry
            turn = member + i * self.members
            refilled = []
            self._prefetch(first_of(turn + 2 * self.members), turn + 2 * self.members < turns)
            for step, data in enumerate(loaded or load(turn)):
                totals = self._add(data, first_of(turn), step, totals)
                refilled += [self._load(first_of(turn + self.members), step)] if loaded else []
            return totals, refilled

        loaded = load(member) if turns > self.members and shape.row_tiles <= EARLY_TILES else []
        self._prefetch(first_of(member + self.members), member + self.members < turns)
        zeros = [(jnp.float32(0),) * 4] * (shape.output_tiles * shape.row_tiles)
        return lax.fori_loop(0, lax.div(turns - member + self.members - 1, self.members), one, (zeros, loaded))[0]

    def _load(self, first: Array, step: int) -> _Loaded:
        stored = []
        for output in self.outputs:  # Four threads read 64 bytes side by side.
            at = output * self.row_bytes + first * LINE + 16 * (self.lane & 3)
            halves = (simt.read(self.values, at, 4, plus=step * LINE + half, once=True) for half in (0, 64))
            stored.append([word for half in halves for word in half])
        scales = []
        exponents = []
        if isinstance(self.weights, Fp8Blocks):
            stored_scales: Ref = self.weights.scales
            scales = [stored_scales[lax.div(self.first_output, BLOCK), first + step]]
        elif isinstance(self.weights, Fp8SmallBlocks):
            for output in self.outputs[::2]:
                at = lax.div(output, SMALL_BLOCK) * self.weights.scales.shape[1] + 4 * first
                exponents += simt.read(self.weights.scales, at, 1, plus=4 * step)
        early = range(self.shape.row_tiles if self.shape.row_tiles <= EARLY_TILES else 0)
        return _Loaded(stored, scales, exponents, [self._load_rows(first, step, n) for n in early])

    def _load_rows(self, first: Array, step: int, tile: int) -> tuple[list[Array], list[Array]]:
        rounded = isinstance(self.x, QuantisedActivations)
        inputs = step_inputs(self.weights)
        per_load = LINE // bits(self.weights)
        x, size = (self.x.values, 1) if rounded else (self.x, 2)
        at = (self.reads[tile] * x.shape[1] + self.first_input + first * inputs + (self.lane & 3) * per_load) * size
        pluses = range(step * inputs * size, (step + 1) * inputs * size, 4 * per_load * size)
        words = [word for plus in pluses for word in simt.read(x, at, per_load * size // 4, plus=plus)]
        return words, [self.x.scales[first + step, row] for row in self.sums[tile]] if rounded else []

    def _add(self, data: _Loaded, first: Array, step: int, totals: Totals) -> Totals:
        shape = self.shape
        width = bits(self.weights)
        totals = list(totals)

        @cache
        def weight_pairs(i: int) -> Sequence[Array]:
            from_bytes = fragments.from_int8 if isinstance(self.weights, Int8Channels) else fragments.from_fp8
            convert: Any = {8: from_bytes, 16: list, 32: fragments.from_float32}[width]
            pairs = convert(data.weights[i])
            if not data.exponents:
                return pairs
            # Each half of a thread's weights lies in one block, which it shares with its neighbour.
            own = data.exponents[i // 2] >> 4 * (self.lane & 2)
            return [*fragments.times_power(pairs[:8], own & 255), *fragments.times_power(pairs[8:], own >> 16 & 255)]

        @cache
        def row_pairs(tile: int) -> tuple[Sequence[Array], list[Array]]:
            words, scales = data.rows[tile] if data.rows else self._load_rows(first, step, tile)
            if not scales:
                return words, data.scales * 2
            return fragments.from_fp8(words), [scale * data.scales[0] for scale in scales] if data.scales else scales

        # The operand with fewer tiles stays in registers while the other passes.
        pairs = itertools.product(range(shape.output_tiles), range(shape.row_tiles))
        for m, n in sorted(pairs, key=lambda pair: pair[shape.row_tiles > shape.output_tiles]):
            i = m * shape.row_tiles + n
            rows = row_pairs(n)
            totals[i] = fragments.add_product(totals[i], weight_pairs(2 * m), weight_pairs(2 * m + 1), *rows)
        return totals

    def _prefetch(self, first: Array, wanted: Array) -> None:
        """Weights for which there are no registers yet go as far as the L2 cache."""
        if self.steps <= self.members * self.shape.steps:
            return
        lines = OUTPUTS * self.shape.output_tiles * self.shape.steps
        for done in range(0, lines, WARP):
            line = done + self.lane
            output = self.output + lax.div(line, self.shape.steps)
            step = first + lax.rem(line, self.shape.steps)
            within = (line < lines) & (output < self.values.shape[0])
            simt.prefetch(self.values, output * self.row_bytes + step * LINE, wanted & within)

    def _finish(self, address: Array, index: Array) -> None:
        """Add up the members' sums for one `mma`'s outputs and rows, and write them."""
        shape = self.shape
        tiles = self.shape.output_tiles * self.shape.row_tiles
        address += (lax.div(index, tiles) * self.members * tiles + lax.rem(index, tiles)) * 16 * WARP
        parts = [simt.load_shared(address + i * tiles * 16 * WARP, *[jnp.float32] * 4) for i in range(self.members)]
        sums = [reduce(lax.add, same) for same in zip(*parts, strict=True)]
        output = self.first_output + OUTPUTS * lax.div(index, shape.row_tiles) + 2 * (self.lane >> 2)
        if is_weight_only(self.weights):
            even = jnp.minimum(output, self.out.shape[1] - 2)
            sums = [total * self.weights.scales[even + i // 2, 0] for i, total in enumerate(sums)]
        for i in range(2):
            _, row, real = self.place(ROWS * lax.rem(index, shape.row_tiles) + 2 * (self.lane & 3) + i)
            lanes.store(self.out, row * self.out.shape[1] + output, sums[i::2], real & (output < self.out.shape[1]))
