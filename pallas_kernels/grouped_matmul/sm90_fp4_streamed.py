"""FP4 experts with tens of rows each, as in a step with drafts, where the time should go on reading the weights.

The weights are the tensor cores' first operand, so they become FP8 in registers, against the largest scale among 256
inputs of their output. Sixteen warps multiply, and a thread has an output in each half of an item's 256. In the first
product these are a channel's gate and its other factor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref, TensorMap
from pallas_kernels.common.tiles import ALIGN, Tiles
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, MxFp4, Quantised, QuantisedActivations, merge_parts
from pallas_kernels.grouped_matmul.sm90_fp4_rows import MOST_EXPERTS, MOST_ROWS, STEP, TILE, Lines, sort
from pallas_kernels.matmul import sm90_fp4
from pallas_kernels.matmul import sm90_ring as ring
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_ring import Matrices, Ring
from pallas_kernels.matmul.sm90_walk import Item, Walk

WARPS = 16
STAGES = 4
SLOTS = 8  # Steps whose exponents have room.
HALF = 128 * STEP // 2  # Bytes of a step's weights, for half of the outputs.
STAGE = 2 * HALF + TILE * STEP
PASS = 32  # Rows whose sums go through shared memory together.
SUMS = 2 * 256 + 16  # Bytes of one. The padding spreads a warp's writes over the banks.


class _Shared[T](NamedTuple):
    tiles: T  # For each stage, the weights and then the rows.
    exponents: T
    scales: T  # The rows'.
    sums: T
    table: T
    barriers: T


_SIZES = _Shared(STAGES * STAGE, SLOTS * 256 * 8, STAGES * TILE * 8, PASS * SUMS, 8 * WARP, 16 * STAGES)


def is_faster(x: Array | QuantisedActivations, chosen: Array, first: Any, gate: Gate | None, second: Any) -> bool:
    """With fewer rows the sort costs more than it saves, and with more the arithmetic counts."""
    experts = first.shape[0]
    both_fp4 = isinstance(first, MxFp4) and isinstance(second, MxFp4)
    return gate is not None and both_fp4 and 8 * experts < chosen.size <= min(80 * experts, MOST_ROWS)


def unsupported_reason(x: QuantisedActivations, chosen: Array, first: MxFp4, _: Gate, second: MxFp4) -> str | None:
    experts, hidden, width = second.shape
    if x.block != BLOCK:
        return f"the rows have a scale for each {x.block} inputs"
    if hidden % STEP or width % STEP or first.shape != (experts, 2, width, hidden):
        return f"matrices of {hidden} x {width} are not a multiple of {STEP} x {STEP}"
    if experts > MOST_EXPERTS or chosen.shape[1] > WARP:
        return f"{chosen.shape[1]} of {experts} experts are more than {WARP} of {MOST_EXPERTS}"
    return first.misfit() or second.misfit()


def _loop(steps: int, span: int) -> str:
    """PTX for an item's steps, by products that are just wide enough for its rows."""
    text = ".reg .f32 x<2>, s, scale<2>; .reg .b64 b; .reg .pred p; "
    text += ".reg .b32 count, end, stage, tile, t, u, v, e<4>, largest<2>, w<4>, a<16>; "
    text += ".reg .b32 low, high, codes, shifted, signs; "
    text += f"mov.b32 count, $done; add.s32 end, count, {steps}; "
    text += "".join(f"mov.b32 $out{i}, 0; " for i in range(TILE // 2))
    for width in range(ALIGN, TILE + 1, ALIGN):
        text += f"{{ .reg .f32 d<{width // 2}>; "
        text += f'setp.gt.s32 p, $rows, {width}; @p bra.uni wider; step: .pragma "nounroll"; {_step(width, span)}'
        text += "add.s32 count, count, 1; setp.lt.s32 p, count, end; @p bra.uni step; bra.uni over; wider: } "
    return text + "over: "


def _step(width: int, span: int) -> str:
    text = f"and.b32 stage, count, {STAGES - 1}; mad.lo.s32 t, stage, 8, $full; bfe.u32 u, count, 2, 1; "
    text += ring.wait_text("t", "u") + f"mul.lo.s32 tile, stage, {STAGE}; "
    release = f"mad.lo.s32 t, stage, 8, $full; @$leads mbarrier.arrive.shared::cta.b64 _, [t+{8 * STAGES}]; "
    text += f"and.b32 t, count, {SLOTS - span}; and.b32 u, count, {span - 1}; mad.lo.s32 t, t, 256, u; "
    text += "mad.lo.s32 v, t, 8, $exponents; "
    for i in range(2):
        text += f"ld.shared.v2.b32 {{e{2 * i}, e{2 * i + 1}}}, [v+{i * 128 * 8 * span}]; "
        text += f"shl.b32 t, e{2 * i}, 8; shl.b32 u, e{2 * i + 1}, 8; max.u16x2 t, t, u; max.u16x2 t, t, e{2 * i}; "
        text += f"max.u16x2 t, t, e{2 * i + 1}; shl.b32 u, t, 16; max.u32 t, t, u; shr.u32 largest{i}, t, 24; "
        text += f"sub.s32 t, largest{i}, {sm90_fp4.HEADROOM}; max.s32 t, t, 0; shl.b32 t, t, 23; mov.b32 scale{i}, t; "
    for block in range(2):
        for i in range(2):
            text += f"prmt.b32 t, e{2 * i + block}, 0, $own; sub.s32 t, largest{i}, t; min.s32 t, t, 31; "
            text += "mad.lo.s32 t, t, 8, $table; ld.shared.v2.b32 {low, high}, [t]; "
            text += f"add.s32 t, tile, $weights{block}; ld.shared.v4.b32 {{w0, w1, w2, w3}}, [t+{i * HALF}]; "
            text += "".join(sm90_fp4.look_up(f"w{j}", f"a{4 * j + i}", f"a{4 * j + 2 + i}") for j in range(4))
        text += f"mad.lo.s32 u, stage, {STAGE // 16}, $lines; wgmma.fence.sync.aligned; "
        for j in range(4):  # `simt.start_product` explains the descriptor.
            text += f"add.s32 t, u, {64 * block + 2 * j}; mov.b64 b, {{t, {2**30 + STEP // 2}}}; "
            operands = f"{_names('d', 0, width // 2)}, {_names('a', 4 * j, 4)}, b"
            text += f"wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 {operands}, {min(j, 1)}, 1, 1; "
        text += f"wgmma.commit_group.sync.aligned; mad.lo.s32 v, stage, {8 * TILE}, $scales; "
        text += "wgmma.wait_group.sync.aligned 0; "
        for i in range(width // 2):
            text += f"ld.shared.v2.f32 {{x0, x1}}, [v+{16 * i + 32 * block}]; " * (i % 4 == 0)
            text += f"mul.rn.f32 s, x{i % 2}, scale{i // 2 % 2}; fma.rn.f32 $out{i}, d{i}, s, $out{i}; "
    return text + release


def _names(letter: str, first: int, count: int) -> str:
    return "{" + ", ".join(f"{letter}{first + i}" for i in range(count)) + "}"


@dataclass
class _Block:
    x: Lines
    matrices: Matrices
    tiles: Tiles
    out: Any
    smem: _Shared[Array]
    walk: Walk
    gate: Gate | None

    def run(self) -> None:
        self.lane = simt.thread_id() & (WARP - 1)
        self.warp = simt.shuffle(simt.thread_id() >> 5, 0)
        self.ring = Ring(self.smem.barriers, self.smem.barriers + 8 * STAGES, STAGES)
        self.span = math.gcd(self.walk.steps, 4)  # Steps whose exponents are fetched together, at best a sector.
        self.groups, self.outputs, _ = self.matrices.scales.shape
        self.apart = self.outputs // 2 if self.gate else 128  # The two halves' outputs.

        @pl.when(self.warp == 0)
        def _() -> None:
            ring.start_barriers(self.smem.barriers, dict(enumerate([2] * STAGES + [WARPS] * STAGES)))
            simt.store_shared(self.smem.table + 8 * self.lane, *sm90_fp4.table())

        simt.sync_block()

        def multiply() -> None:
            plgpu.set_max_registers(112, action="increase")
            self.walk.each_item(self.tiles, self.multiply)

        def copy() -> None:
            plgpu.set_max_registers(32, action="decrease")
            pl.when(self.warp == WARPS)(partial(self.walk.each_item, self.tiles, self.copy_tiles))
            pl.when(self.warp == WARPS + 1)(partial(self.walk.each_item, self.tiles, self.copy_exponents))

        lax.cond(lax.axis_index("warpgroup") < WARPS // 4, multiply, copy)

    def copy_tiles(self, item: Item, done: Array) -> None:
        boxes = TensorMap(self.matrices.values, (128, STEP // 2), 128)
        first = self.matrices.first_row(item.group) + item.column
        rows = (item.end - item.start + ALIGN - 1) & -ALIGN

        @pl.loop(0, self.walk.steps)
        def _(step: Array) -> None:
            turn = self.ring.turn(done + step)
            tile = self.smem.tiles + turn.stage * STAGE
            turn.wait_until_free()
            ring.expect(turn.full, 2 * HALF + rows * (STEP + 8))
            for i in range(2):
                ring.copy_box(boxes, first + i * self.apart, step * (STEP // 2), tile + i * HALF, turn.full)
            lines = step, item.start >> 3
            ring.copy_bytes(self.x.values.at[lines], rows * STEP, tile + 2 * HALF, turn.full)
            ring.copy_bytes(self.x.scales.at[lines], rows * 8, self.smem.scales + turn.stage * (8 * TILE), turn.full)

    def copy_exponents(self, item: Item, done: Array) -> None:
        row_bytes = self.matrices.scales.shape[2]
        size = min(16, 8 * self.span)
        pieces = 8 * self.span // size  # Of an output.
        text = simt.address(0)
        for first in range(0, 256, WARP // pieces):
            source = (first // 128 * self.apart + first % 128) * row_bytes
            text += f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B "
            text += f"[$2+{first * 8 * self.span}], [at+{source}], {size}; "
        text += "cp.async.mbarrier.arrive.shared::cta.b64 [$3];"
        mine = (item.column + (self.lane >> pieces - 1)) * row_bytes + size * (self.lane & (pieces - 1))

        @pl.loop(0, self.walk.steps)
        def _(step: Array) -> None:
            turn = self.ring.turn(done + step)
            target = self.smem.exponents + ((done + step) & (SLOTS - 1)) * (256 * 8) + size * self.lane
            turn.wait_until_free()

            @pl.when(step & (self.span - 1) == 0)
            def _() -> None:
                simt.ptx(text, self.matrices.scales.at[item.group], mine + 8 * step, target, turn.full)

            ring.arrive(turn.full)

    def multiply(self, item: Item, done: Array) -> None:
        smem = self.smem
        quad = self.lane & 3
        # Neighbouring quads take outputs 4 apart, whose swizzled weights are in different banks.
        output = 8 * self.warp + (self.lane >> 3) + (self.lane & 4)
        rows = simt.shuffle(item.end - item.start, 0)
        sums = simt.named_ptx(
            _loop(self.walk.steps, self.span),
            out=(jnp.float32,) * (TILE // 2),
            done=done,
            rows=rows,
            full=self.ring.full,
            leads=self.lane == 0,
            exponents=smem.exponents + 8 * self.span * output,
            own=0x4440 + quad,
            table=smem.table,
            weights=[smem.tiles + simt.swizzled_offset(output, 4 * block + quad, BLOCK) for block in range(2)],
            lines=(smem.tiles + 2 * HALF) >> 4,
            scales=smem.scales + 8 * quad,
        )
        for first in range(0, TILE, PASS):
            some = sums[first // 2 : (first + PASS) // 2]
            where = smem.sums + 2 * quad * SUMS + 2 * output
            pl.when(first < rows)(partial(self._transpose, some, where, item._replace(start=item.start + first)))

    def _transpose(self, sums: Sequence[Array], where: Array, item: Item) -> None:
        """The sums go to shared memory in bfloat16, where each warp takes whole rows of them."""
        meet = f"barrier.sync 1, {WARPS * WARP}; "
        text = ".reg .b16 h; " + meet
        for i in range(len(sums)):
            place = (i // 4 * 8 + i % 2) * SUMS + i // 2 % 2 * 256
            text += f"cvt.rn.bf16.f32 h, ${i + 1}; st.shared.b16 [$0+{place}], h; "
        simt.ptx(text + meet, where, *sums)

        @pl.loop(self.warp, jnp.minimum(item.end - item.start, PASS), step=WARPS)
        def _(i: Array) -> None:
            row = self.smem.sums + i * SUMS
            if self.gate:
                self._activate(row, item.start + i, item.column >> 7, self.gate)
            else:
                words = simt.load_shared(row + 16 * self.lane, *[jnp.int32] * 4)
                simt.write(self.out.at[item.start + i], 2 * item.column + 16 * self.lane, words, True)

    def _activate(self, sums: Array, row: Array, block: Array, gate: Gate) -> None:
        both = (simt.load_shared(sums + 256 * i + 8 * self.lane, jnp.int32, jnp.int32) for i in range(2))
        gates, ups = map(lanes.unpack, both)
        if gate.limit is not None:
            limit = float(jnp.bfloat16.dtype.type(gate.limit))
            gates = [jnp.minimum(x, limit) for x in gates]
            ups = [jnp.clip(x, -limit, limit) for x in ups]
        values = lanes.to_bfloat16([x * lanes.sigmoid(x) * y for x, y in zip(gates, ups, strict=True)])
        words, scale = lanes.quantise(values, BLOCK, gate.ue8m0)
        self.out.write(row, block, self.lane & 7, self.lane >> 3, words, True)
        self.out.write_scale(row, block, scale, self.lane == 0)


def _multiply(x: Lines, weights: Quantised, tiles: Tiles, gate: Gate | None) -> Any:
    weights = merge_parts(weights)
    _, outputs, inputs = weights.shape
    rows = ALIGN * x.scales.shape[1]
    width, columns = (outputs // 2, 128) if gate else (outputs, 256)
    walk = Walk(width, columns, inputs // STEP, min(multiprocessors(), len(tiles.counts) * width // columns))
    *offsets, size = accumulate(_SIZES, initial=0)

    def routed_matmul_streamed(x: Lines, matrices: Matrices, tiles: Tiles, out: Any, scratch: Ref) -> None:
        start = simt.shared_address(scratch)
        _Block(x, matrices, tiles, out, _Shared(*(start + offset for offset in offsets)), walk, gate).run()

    return launch(
        routed_matmul_streamed,
        x,
        Matrices.of(weights),
        tiles,
        out_type=[Lines.spec(rows, width) if gate else jax.ShapeDtypeStruct((rows, width), jnp.bfloat16)],
        blocks=walk.blocks,
        warpgroups=WARPS // 4 + 1,
        scratch_types=[plgpu.SMEM((size,), jnp.uint8)],
    )[0]


@jax.jit(static_argnames="gate")
def through_experts(x: QuantisedActivations, chosen: Array, first: Quantised, gate: Gate, second: Quantised) -> Array:
    lines, tiles, places = sort(x, chosen, first.shape[0])
    return _multiply(_multiply(lines, first, tiles, gate), second, tiles, None)[places]
