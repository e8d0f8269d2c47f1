"""The block-scaled matmul on Hopper, for FP8 and FP4 weights, dense or in groups.

Each block works through items: some rows of one group, times up to 128 outputs. One warp copies the rows, 128 inputs a
step, and another the weights. Warpgroups convert those if they are FP4 or have smaller blocks, and the rest multiply
slabs of 64 rows. A pair of blocks may share its rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import pad_to, round_up
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref, TensorMap
from pallas_kernels.common.tiles import Tiles
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import (
    BLOCK,
    FP8,
    SMALL_BLOCK,
    Fp8Blocks,
    Fp8SmallBlocks,
    MxFp4,
    Quantised,
    QuantisedActivations,
)
from pallas_kernels.matmul import sm90_fp4, sm90_rescale, sm90_sums
from pallas_kernels.matmul import sm90_ring as ring
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_endings import GateAndRound, Store
from pallas_kernels.matmul.sm90_ring import Matrices, Ring
from pallas_kernels.matmul.sm90_shape import SLAB, Plan, Regions, Shape
from pallas_kernels.matmul.sm90_walk import Item, Walk

OUTPUTS_OF_A_SCALE: dict[type, int] = {Fp8Blocks: BLOCK, Fp8SmallBlocks: SMALL_BLOCK, MxFp4: 1}
FULL, FREE, STORED_FULL, STORED_FREE, MAXIMA = range(5)  # The kinds of barrier, with room for 16 of each.


def is_meant(x: Array | QuantisedActivations, weights: Any, *_: Any) -> bool:
    return isinstance(weights, Quantised) and not weights.weight_only


def unsupported_reason(x: Array | QuantisedActivations, weights: Quantised, *_: Any) -> str | None:
    if not isinstance(x, QuantisedActivations):
        return "the rows are not rounded to FP8"
    if x.block != BLOCK:
        return f"the rows have a scale for each {x.block} inputs"
    if problem := weights.misfit():
        return problem
    outputs, inputs = weights.shape[-2:]
    has_parts = len(weights.shape) > 3
    multiple = BLOCK if weights.fp4 or has_parts else 32
    depth = SMALL_BLOCK if isinstance(weights, Fp8SmallBlocks) else BLOCK  # Copies fill a short last step with zeros.
    if outputs % multiple or inputs % depth or min(outputs, inputs) < BLOCK:
        return f"matrices of {outputs} x {inputs} are not a multiple of {multiple} x {depth}, from {BLOCK} x {BLOCK} up"
    return None


def gate_unsupported_reason(x: QuantisedActivations, matrices: Sequence[Quantised], *_: Any) -> str | None:
    """The gate's matrix and the other factor's may be the two parts of one."""
    if len({(type(matrix), matrix.shape) for matrix in matrices}) > 1:
        return "the two matrices differ in format"
    if (width := matrices[0].shape[-2]) % BLOCK:
        return f"{width} channels are not whole blocks of {BLOCK}"
    return next(filter(None, (unsupported_reason(x, matrix) for matrix in matrices)), None)


@dataclass
class _Block:
    x: Any  # A `QuantisedActivations` of refs.
    matrices: Sequence[Matrices]
    tiles: Tiles | None
    out: Sequence[Ref]
    smem: Regions[Array]
    plan: Plan
    walk: Walk
    gate: Gate | None

    def __post_init__(self) -> None:
        self.shape = self.plan.shape
        self.lane = simt.thread_id() & (WARP - 1)
        self.member = lax.axis_index("member") if self.shape.cluster > 1 else 0
        # Of a tile, for the gate and for the rest, or else all of them.
        self.columns = self.shape.columns // (1 + self.plan.gated)
        self.ring = self.stored = Ring(self._barriers(FULL), self._barriers(FREE), self.plan.stages[0])
        if self.plan.converts:
            free = self._barriers(STORED_FREE if self.plan.kind is MxFp4 else FREE)
            self.stored = Ring(self._barriers(STORED_FULL), free, self.plan.stages[1])

    def _barriers(self, kind: int) -> Array:
        return self.smem.barriers + 8 * 16 * kind

    def _start_barriers(self) -> None:
        plan = self.plan
        stages, stored = plan.stages
        warps = 4 * self.shape.warpgroups
        converters = 4 * plan.converters
        counts = [stages, stages, stored * plan.converts, stored * (plan.kind is MxFp4), 2 * warps * plan.gated]
        arrivals = [1 + (converters or 1), warps * self.shape.cluster, 1, converters, 1]
        each = {16 * kind + i: arrivals[kind] for kind, count in enumerate(counts) for i in range(count)}
        pl.when(simt.shuffle(simt.thread_id() >> 5, 0) == 0)(partial(ring.start_barriers, self.smem.barriers, each))
        (ring.sync_cluster if self.shape.cluster > 1 else simt.sync_block)()

    def _weight_tile(self, stage: Array) -> Array:
        return self.smem.tiles + stage * self.plan.stage_bytes + self.shape.rows * BLOCK

    def _weight_scales(self, stage: Array) -> Array:
        return self.smem.scales + stage * self.plan.scale_bytes + 4 * self.shape.rows

    def _exponents(self, count: Array) -> Array:
        """Where the first row's are, for the block's step `count`."""
        plan = self.plan
        slot = lax.rem(count, plan.spans(plan.stages[1]) * plan.span)
        return self.smem.exponents + 4 * ((slot & -plan.span) * plan.exponent_rows + (slot & (plan.span - 1)))

    def copy_rows(self, item: Item, done: Array) -> None:
        shape = self.shape
        share = shape.warpgroups * SLAB // shape.cluster  # Rows of one copy.
        values = TensorMap(self.x.values, (share, BLOCK), 128)
        scales = TensorMap(self.x.scales, (1, shape.rows))
        rows = (item.end - item.window + share - 1) & -share

        @pl.loop(0, self.plan.steps)
        def _(step: Array) -> None:
            turn = self.ring.turn(done + step)

            def copy(first: Array | int) -> None:
                target = self.smem.tiles + turn.stage * self.plan.stage_bytes + first * BLOCK
                ring.copy_box(values, item.window + first, step * BLOCK, target, turn.full, shape.cluster)

            turn.wait_until_free()
            ring.expect(turn.full, rows * BLOCK + 4 * shape.rows)
            for slab in range(shape.slabs):
                first = (slab * shape.cluster + self.member) * share
                pl.when(first < rows)(partial(copy, first))
            ring.copy_box(scales, step, item.window, self.smem.scales + turn.stage * self.plan.scale_bytes, turn.full)

    def copy_weights(self, item: Item, done: Array) -> None:
        plan = self.plan
        outputs = self.matrices[0].outputs
        width = BLOCK // 2 if plan.kind is MxFp4 else BLOCK
        parts = [(matrix, item.column) for matrix in self.matrices]
        if plan.gated and len(parts) == 1:
            parts.append((self.matrices[0], item.column + outputs // 2))
        sources = [
            (TensorMap(matrix.values, (self.columns, width), width), matrix.first_row(item.group) + column)
            for matrix, column in parts
        ]

        @pl.loop(0, plan.steps)
        def _(step: Array) -> None:
            turn = self.stored.turn(done + step)
            tile = self.smem.packed + turn.stage * plan.packed_bytes if width < BLOCK else self._weight_tile(turn.stage)
            scales = self._exponents(done + step) if plan.converts else self._weight_scales(turn.stage)
            turn.wait_until_free()
            for i, (boxes, first) in enumerate(sources):
                ring.copy_box(boxes, first, step * width, tile + i * self.columns * width, turn.full)

            @pl.when(step & (plan.span - 1) == 0)
            def _() -> None:
                count = (plan.exponent_rows or plan.weight_scales) // len(parts)
                for i, (matrix, column) in enumerate(parts):
                    target = scales + 4 * i * count * plan.span
                    self._copy_scales(matrix.scales.at[item.group], column, step, count, target)
                simt.ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", turn.full)

            ring.expect(turn.full, self.shape.columns * width)

    def _copy_scales(self, scales: Ref, column: Array, step: Array, count: int, target: Array) -> None:
        """A word a step, for each of `count` equal shares of the columns: a float32, or four exponents."""
        size = 4 * self.plan.span
        row_bytes = scales.shape[1] * scales.dtype.itemsize

        def some(i: Array) -> None:
            share = WARP * i + self.lane
            output = jnp.minimum(column + share * (self.columns // count), self.matrices[0].outputs - 1)
            row = lax.div(output, OUTPUTS_OF_A_SCALE[self.plan.kind])
            text = f"@$3 cp.async.ca.shared.global [$2], [at], {size};"
            if row_bytes % 4:  # The last step is short, and its last exponent is repeated.
                text = ".reg .b32 t; .reg .b64 from; "
                for byte in range(4):
                    text += f"min.s32 t, $4, {byte}; cvt.u64.u32 from, t; add.s64 from, from, at; "
                    text += f"ld.global.nc.u8 t, [from]; @$3 st.shared.u8 [$2+{byte}], t; "
            at = row * row_bytes + 4 * step
            simt.ptx(simt.address(0) + text, scales, at, target + size * share, share < count, row_bytes - 1 - 4 * step)

        pl.loop(0, pl.cdiv(count, WARP))(some)

    def convert(self, table: tuple[Array, ...], item: Item, done: Array) -> None:
        plan = self.plan
        thread = simt.thread_id() - (self.shape.warpgroups + 1) * WARPGROUP
        row = thread & (self.shape.columns - 1)
        blocks = self.shape.columns // SMALL_BLOCK // plan.converters  # Of a thread.
        first = lax.div(thread, self.shape.columns) * blocks if blocks < 4 else 0
        mine = 4 * plan.span * (row if plan.kind is MxFp4 else row >> 5)

        @pl.loop(done, done + plan.steps)
        def _(count: Array) -> None:
            stored = self.stored.turn(count)
            turn = self.ring.turn(count)
            exponents = self._exponents(count) + mine
            converted = self._weight_tile(turn.stage), self._weight_scales(turn.stage)
            stored.wait_until_full()
            if plan.kind is MxFp4:
                packed = self.smem.packed + stored.stage * plan.packed_bytes
                sm90_fp4.convert(row, first, blocks, exponents, packed, *converted, turn, table)
                ring.arrive(turn.full, stored.free)
            else:
                sm90_rescale.rescale(row, first, blocks, exponents, *converted)
                ring.arrive(turn.full)

    def multiply(self, item: Item, done: Array) -> None:
        shape = self.shape
        rows = item.end - item.window - lax.axis_index("warpgroup") * SLAB
        slabs = simt.shuffle(lax.div(rows + shape.warpgroups * SLAB - 1, shape.warpgroups * SLAB), 0)
        sums = sm90_sums.add_up(self.plan, self.ring, done, self.smem.tiles, self.smem.scales, slabs)
        if self.gate:
            ending = GateAndRound(self.out[0], self.out[1], shape, self.gate, self.smem.maxima, self._barriers(MAXIMA))
            ending(sums, item, lax.div(done, self.plan.steps))
        else:
            Store(self.out[0], shape, self.smem.pieces, self.plan.pieces)(sums, item)

    def _each_item(self, work: Callable[[Item, Array], None]) -> None:
        def own(item: Item, done: Array) -> None:
            work(item._replace(column=item.column + self.member * self.columns), done)

        if self.tiles is None:
            self.walk.each_dense_item(self.x.shape[0], self.shape.rows, own)
        else:
            self.walk.each_item(self.tiles, own)

    def run(self) -> None:
        converts = self.plan.converts

        def role(mine: Array, registers: int, work: Callable[[], None]) -> None:
            @pl.when(mine)
            def _() -> None:
                if self.shape.warpgroups > 1 or converts:
                    plgpu.set_max_registers(registers, action="increase" if registers > 128 else "decrease")
                work()

        def multiply() -> None:
            self._each_item(self.multiply)
            simt.ptx("cp.async.bulk.wait_group.read 0;")

        def copy() -> None:
            warp = simt.shuffle((simt.thread_id() >> 5) & 3, 0)
            pl.when(warp == 0)(partial(self._each_item, self.copy_rows))
            pl.when(warp == 1)(partial(self._each_item, self.copy_weights))

        self._start_barriers()
        helper = lax.axis_index("warpgroup") - self.shape.warpgroups
        role(helper < 0, 216 if converts else 232, multiply)
        role(helper == 0, 24 if converts else 40, copy)
        if converts:
            role(helper > 0, 56, lambda: self._each_item(partial(self.convert, sm90_fp4.table())))
        if self.shape.cluster > 1:
            ring.sync_cluster()  # A block must outlive the other's signals to it.


def multiply(
    x: QuantisedActivations, matrices: Sequence[Quantised], tiles: Tiles | None, shape: Shape, gate: Gate | None = None
) -> list[Array]:
    """Matrices are [groups, outputs, inputs]. `tiles` have up to `shape.rows` rows from a multiple of `ALIGN`.

    With a `gate`, there are two matrices or two halves of one, and the results are those of `QuantisedActivations`.
    """
    rows, inputs = x.shape
    groups, outputs, _ = matrices[0].shape
    plan = Plan(shape, type(matrices[0]), pl.cdiv(inputs, BLOCK), gate is not None)
    width = outputs * len(matrices) // (1 + plan.gated)
    columns = shape.cluster * shape.columns // (1 + plan.gated)
    items = (pl.cdiv(rows, shape.rows) if tiles is None else len(tiles.counts)) * pl.cdiv(width, columns)
    walk = Walk(width, columns, plan.steps, min(multiprocessors() // shape.cluster, items))

    def scaled_matmul_kernel(x: Any, matrices: Any, tiles: Any, *refs: Ref) -> None:
        start = simt.shared_address(refs[-1])
        smem = Regions(*(start + offset for offset in plan.offsets[:-1]))
        _Block(x, matrices, tiles, refs[:-1], smem, plan, walk, gate).run()

    out_type = [ShapeDtypeStruct((rows, width), FP8 if gate else jnp.bfloat16)]
    if gate:
        out_type.append(ShapeDtypeStruct((width // BLOCK, rows), jnp.float32))
    return launch(
        scaled_matmul_kernel,
        QuantisedActivations(x.values, pad_to(x.scales, round_up(rows, 4), axis=1)),  # The copy engine's least stride.
        [Matrices.of(matrix) for matrix in matrices],
        tiles,
        out_type=out_type,
        blocks=walk.blocks,
        cluster=shape.cluster,
        warpgroups=shape.warpgroups + 1 + plan.converters,
        scratch_types=[plgpu.SMEM((plan.offsets[-1],), jnp.uint8)],
        name="grouped_scaled_matmul" if groups > 1 else None,
    )
