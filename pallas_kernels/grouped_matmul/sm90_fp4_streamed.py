"""Both products of FP4 experts, with the `Gate` between them, where each has tens of rows.

The weights are the tensor cores' first operand, so they become FP8 in registers, against their output's largest scale.
They come in two parts, which in the first product are the gate and the other factor. One warp copies the weights, one
the rows, and two take the results from shared memory, while the rest multiply.
"""

import math
from collections.abc import Callable, Sequence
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
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import BLOCK, MxFp4, Quantised, QuantisedActivations, merge_parts
from pallas_kernels.grouped_matmul import sm80_sort
from pallas_kernels.grouped_matmul.sm90_fp4_rows import ALIGN, Lines, sort
from pallas_kernels.grouped_matmul.sm90_fp4_steps import SLOTS, STEP, Loop, Shape, ending
from pallas_kernels.matmul import sm90_fp4
from pallas_kernels.matmul import sm90_ring as ring
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_ring import Matrices, Ring

FEWEST_ROWS = 8  # Of an expert, on average.
MOST_ROWS = 120
NARROW = Shape(4, range(8, 65, 8), 4, 5)
WIDE = Shape(2, range(16, 129, 16), 5, 6)


def is_faster(x: Array | QuantisedActivations, chosen: Array, first: Any, gate: Gate | None, second: Any) -> bool:
    """With fewer rows the sort costs more than it saves. With more, reading each row's scales takes too long."""
    both_fp4 = isinstance(first, MxFp4) and isinstance(second, MxFp4)
    return gate is not None and both_fp4 and FEWEST_ROWS < chosen.size / first.shape[0] <= MOST_ROWS


def unsupported_reason(x: QuantisedActivations, chosen: Array, first: MxFp4, _: Gate, second: MxFp4) -> str | None:
    experts, hidden, width = second.shape
    if x.block != BLOCK:
        return f"the rows have a scale for each {x.block} inputs"
    if hidden % STEP or width % STEP or first.shape != (experts, 2, width, hidden):
        return f"matrices of {hidden} x {width} are not a multiple of {STEP} x {STEP}"
    if chosen.shape[1] > WARP:
        return f"{chosen.shape[1]} experts a token are more than {WARP}"
    return sm80_sort.unsupported_reason(x, chosen, experts) or first.misfit() or second.misfit()


class _Shared[T](NamedTuple):
    weights: T
    lines: T
    scales: T  # The rows'.
    exponents: T
    results: T
    table: T
    barriers: T


class _Pass(NamedTuple):
    """A tile of rows times two parts of weights. An item's passes fill one tile of results."""

    expert: Array
    start: Array
    rows: Array
    column: Array


@dataclass(frozen=True)
class _Plan:
    shape: Shape
    outputs: int
    steps: int
    tiles: int
    gate: Gate | None

    @property
    def columns(self) -> int:
        """Of an item's results."""
        return BLOCK if self.gate else 2 * self.shape.part

    @property
    def passes(self) -> int:
        return BLOCK // self.shape.part if self.gate else 1

    @property
    def across(self) -> int:
        return self.outputs // (2 * self.shape.part * self.passes)

    @property
    def blocks(self) -> int:
        return min(multiprocessors(), self.tiles * self.across)

    @property
    def apart(self) -> int:
        """The two parts' outputs."""
        return self.outputs // 2 if self.gate else self.shape.part

    @property
    def span(self) -> int:
        """Steps whose exponents are fetched together, at best a sector."""
        return math.gcd(self.steps, 4)

    @property
    def result_bytes(self) -> int:
        """Of a row. The padding spreads a warp's writes over the banks."""
        return 2 * self.columns + 16

    @property
    def sizes(self) -> _Shared[int]:
        shape = self.shape
        return _Shared(
            weights=shape.weight_stages * 2 * shape.part * BLOCK,
            lines=shape.row_stages * shape.rows * BLOCK,
            scales=shape.row_stages * shape.rows * 4,
            exponents=SLOTS * 2 * shape.part * 8,
            results=shape.rows * self.result_bytes,
            table=8 * 256,
            barriers=16 * (shape.weight_stages + shape.row_stages + 1),
        )


@dataclass
class _Block:
    x: Lines
    matrices: Matrices
    tiles: Ref
    out: Any
    smem: _Shared[Array]
    plan: _Plan

    def run(self) -> None:
        shape = self.shape = self.plan.shape
        warps = 4 * shape.warpgroups
        thread = simt.thread_id()
        self.lane = thread & (WARP - 1)
        self.warp = simt.shuffle(thread >> 5, 0)
        rings = []
        arrivals: list[int] = []
        for stages, fills, frees in (shape.weight_stages, 1, warps), (shape.row_stages, 1, warps), (1, warps, 2):
            full = self.smem.barriers + 8 * len(arrivals)
            rings.append(Ring(full, full + 8 * stages, stages))
            arrivals += [fills] * stages + [frees] * stages
        self.weights, self.lines, self.results = rings
        first = self._pass(jnp.int32(0))
        pl.when(self.warp == warps)(partial(ring.start_barriers, self.smem.barriers, dict(enumerate(arrivals))))
        table = [jnp.where(thread < WARP, word, 0) for word in sm90_fp4.table()]
        simt.store_shared(self.smem.table + 8 * thread, *table, where=thread < 256)
        simt.sync_block()

        def each_pass(work: Callable[[_Pass, Array], None]) -> None:
            def one(state: tuple[_Pass, Array]) -> tuple[_Pass, Array]:
                work(*state)
                return self._pass(state[1] + 1), state[1] + 1

            lax.while_loop(lambda state: state[0].rows > 0, one, (first, jnp.int32(0)))

        def multiply() -> None:
            plgpu.set_max_registers(112 if shape.warpgroups == 4 else 232, action="increase")
            state = first, jnp.int32(0), self._largest(self._read_exponents(first))
            lax.while_loop(lambda state: state[0].rows > 0, lambda state: self.multiply(*state), state)

        def serve() -> None:
            plgpu.set_max_registers(32 if shape.warpgroups == 4 else 40, action="decrease")
            roles = [partial(each_pass, work) for work in (self.copy_weights, self.copy_rows, self.drain)]
            lax.switch(self.warp - warps, roles)

        lax.cond(self.warp < warps, multiply, serve)

    def _pass(self, count: Array) -> _Pass:
        plan = self.plan
        index = lax.axis_index("block") + lax.div(count, plan.passes) * plan.blocks
        tile = jnp.minimum(lax.div(index, plan.across), plan.tiles - 1)
        expert, start, rows = (simt.shuffle(field, 0) for field in simt.read(self.tiles, 16 * tile, 4)[:3])
        column = lax.rem(index, plan.across) * plan.columns + lax.rem(count, plan.passes) * plan.shape.part
        return _Pass(expert, start, rows, column)

    def copy_weights(self, work: _Pass, count: Array) -> None:
        plan = self.plan
        part = self.shape.part
        boxes = TensorMap(self.matrices.values, (part, BLOCK), 128)
        first_row = self.matrices.first_row(work.expert) + work.column
        row_bytes = 8 * plan.steps  # Of the exponents.
        size = min(16, 8 * plan.span)
        pieces = 8 * plan.span // size  # Of an output.
        text = simt.address(0)
        for first in range(0, 2 * part, WARP // pieces):
            source = (first // part * plan.apart + first % part) * row_bytes
            text += f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B "
            text += f"[$2+{first * 8 * plan.span}], [at+{source}], {size}; "
        text += "cp.async.mbarrier.arrive.shared::cta.b64 [$3];"
        mine = (work.column + (self.lane >> pieces - 1)) * row_bytes + size * (self.lane & (pieces - 1))

        @pl.loop(0, plan.steps)
        def _(step: Array) -> None:
            done = count * plan.steps + step
            turn = self.weights.turn(done)
            turn.wait_until_free()
            for i in range(2):
                tile = self.smem.weights + (2 * turn.stage + i) * part * BLOCK
                ring.copy_box(boxes, first_row + i * plan.apart, step * BLOCK, tile, turn.full)

            @pl.when(step & (plan.span - 1) == 0)
            def _() -> None:
                target = self.smem.exponents + (done & (SLOTS - 1)) * (16 * part) + size * self.lane
                simt.ptx(text, self.matrices.scales.at[work.expert], mine + 8 * step, target, turn.full)

            ring.expect(turn.full, 2 * part * BLOCK)

    def copy_rows(self, work: _Pass, count: Array) -> None:
        rows = (work.rows + ALIGN - 1) & -ALIGN
        blocks = 2 * self.plan.steps

        @pl.loop(0, blocks)
        def _(block: Array) -> None:
            turn = self.lines.turn(count * blocks + block)
            first = turn.stage * self.shape.rows
            turn.wait_until_free()
            ring.expect(turn.full, rows * (BLOCK + 4))
            ring.copy_bytes(
                self.x.values.at[block, work.start], rows * BLOCK, self.smem.lines + first * BLOCK, turn.full
            )
            ring.copy_bytes(
                self.x.scales.at[block, pl.ds(work.start, 1)], rows * 4, self.smem.scales + first * 4, turn.full
            )

    def _own_output(self) -> Array:
        """Neighbouring quads take outputs 4 apart, whose swizzled weights are in different banks."""
        return 8 * self.warp + (self.lane >> 3) + (self.lane & 4)

    def _read_exponents(self, work: _Pass) -> list[tuple[Array, ...]]:
        """All those of each of the thread's outputs, shared among its quad."""
        plan = self.plan
        loads = pl.cdiv(plan.steps, 4)
        first = (work.column + self._own_output()) * plan.steps
        last = jnp.minimum(self.lane & 3, (plan.steps - 1) % 4) + 4 * (loads - 1)
        text = ".reg .b64 at; "
        for i in range(loads):
            text += f"cvt.u64.u32 at, ${'last' if i == loads - 1 else 'first'}; add.s64 at, at, $scales; "
            for part in range(2):
                place = 8 * plan.steps * plan.apart * part + 32 * i * (i < loads - 1)
                out = 2 * (part * loads + i)
                text += f"ld.global.nc.v2.b32 {{$out{out}, $out{out + 1}}}, [at+{place}]; "
        words = simt.named_ptx(
            text,
            out=(jnp.int32,) * (4 * loads),
            scales=self.matrices.scales.at[work.expert],
            first=8 * (first + (self.lane & 3)),
            last=8 * (first + last),
        )
        return [words[: 2 * loads], words[2 * loads :]]

    def _largest(self, exponents: Sequence[Sequence[Array]]) -> list[Array]:
        text = ".reg .b32 most, t; mov.b32 most, 0; "
        for i in range(len(exponents[0])):
            text += f"shl.b32 t, $words{i}, 8; max.u16x2 most, most, t; max.u16x2 most, most, $words{i}; "
        text += "shl.b32 t, most, 16; max.u32 most, most, t; "
        text += "".join(f"shfl.sync.bfly.b32 t, most, {lane}, 31, -1; max.u32 most, most, t; " for lane in (1, 2))
        return [simt.named_ptx(text + "shr.u32 $out, most, 24;", (jnp.int32,), words=words)[0] for words in exponents]

    def multiply(self, work: _Pass, count: Array, largest: list[Array]) -> tuple[_Pass, Array, list[Array]]:
        smem = self.smem
        plan = self.plan
        shape = self.shape
        quad = self.lane & 3
        output = self._own_output()
        weights = self.weights.turn(count * plan.steps)
        lines = self.lines.turn(count * plan.steps * 2)
        tables = [smem.table + 8 * exponent for exponent in largest]
        sums = simt.named_ptx(
            Loop(shape, plan.steps, plan.span).text(),
            out=(jnp.float32,) * (shape.rows // 2),
            done=count * plan.steps,
            rows=work.rows,
            weight_stage=weights.stage,
            weight_phase=weights.phase,
            weight_full=self.weights.full,
            weight_free=self.weights.free,
            row_stage=lines.stage,
            row_phase=lines.phase,
            row_full=self.lines.full,
            row_free=self.lines.free,
            leads=self.lane == 0,
            zero=work.rows >> 16,
            exponents=smem.exponents + 8 * plan.span * output + quad,
            tables=tables,
            weights=smem.weights + simt.swizzled_offset(output, quad, BLOCK),
            lines=smem.lines >> 4,
            scales=smem.scales + 16 * quad,
        )
        following = self._pass(count + 1)
        exponents = self._read_exponents(following)

        factors = [lanes.as_float(jnp.maximum(exponent - sm90_fp4.HEADROOM, 0) << 23) for exponent in largest]
        turn = self.results.turn(lax.div(count, plan.passes))
        turn.wait_until_free()
        target = smem.results + (self.lane & 15) * plan.result_bytes + 16 * self.warp
        target += 2 * shape.part * lax.rem(count, plan.passes)
        text = ending(shape, plan.result_bytes, plan.gate)
        simt.named_ptx(text, sums=sums, factors=factors, rows=work.rows, target=target)
        pl.when(lax.rem(count + 1, plan.passes) == 0)(partial(ring.arrive, turn.full))
        return following, count + 1, self._largest(exponents)

    def drain(self, work: _Pass, count: Array) -> None:
        """A thread takes eight results of a row, which lie in the order of `_own_output`."""
        plan = self.plan
        threads = plan.columns // 8  # Of a row.
        thread = simt.thread_id() & (2 * WARP - 1)
        mine = thread & (threads - 1)
        text = ".reg .b32 w<4>; ld.shared.v4.b32 {w0, w1, w2, w3}, [$4]; "
        text += "".join(
            f"prmt.b32 ${i}, w{i % 2 * 2}, w{i % 2 * 2 + 1}, {0x7632 if i > 1 else 0x5410}; " for i in range(4)
        )

        def some(first: Array) -> None:
            index = first + lax.div(thread, threads)
            row = work.start + index
            real = index < work.rows
            words = simt.ptx(text, self.smem.results + index * plan.result_bytes + 16 * mine, out=(jnp.int32,) * 4)
            if plan.gate is None:
                simt.write(self.out.at[row], 2 * work.column + 16 * mine, words, real)
                return
            rounded, scale = lanes.quantise(lanes.unpack(words), BLOCK, plan.gate.ue8m0)
            for i, word in enumerate(rounded):
                self.out.write(row, work.column >> 7, (2 * mine + i) & 7, mine >> 2, [word], real)
            self.out.write_scale(row, work.column >> 7, scale, real & (mine == 0))

        @pl.when(lax.rem(count + 1, plan.passes) == 0)
        def _() -> None:
            turn = self.results.turn(lax.div(count, plan.passes))
            turn.wait_until_full()
            pl.loop(0, work.rows, step=2 * WARP // threads)(some)
            ring.arrive(turn.free)


def _multiply(x: Lines, weights: Quantised, tiles: Array, shape: Shape, gate: Gate | None) -> Any:
    weights = merge_parts(weights)
    _, outputs, inputs = weights.shape
    rows = x.scales.shape[1]
    plan = _Plan(shape, outputs, inputs // STEP, len(tiles), gate)
    *offsets, size = accumulate(plan.sizes, initial=0)

    def routed_matmul_streamed(x: Lines, matrices: Matrices, tiles: Ref, out: Any, scratch: Ref) -> None:
        start = simt.shared_address(scratch)
        _Block(x, matrices, tiles, out, _Shared(*(start + offset for offset in offsets)), plan).run()

    return launch(
        routed_matmul_streamed,
        x,
        Matrices.of(weights),
        tiles,
        out_type=[Lines.spec(rows, outputs // 2) if gate else jax.ShapeDtypeStruct((rows, outputs), jnp.bfloat16)],
        blocks=plan.blocks,
        warpgroups=shape.warpgroups + 1,
        scratch_types=[plgpu.SMEM((size,), jnp.uint8)],
    )[0]


@jax.jit(static_argnames="gate")
def expert_rows(
    x: QuantisedActivations, chosen: Array, first: Quantised, gate: Gate, second: Quantised
) -> tuple[Array, Array]:
    experts = first.shape[0]
    shape = NARROW if chosen.size <= (NARROW.rows - 8) * experts else WIDE  # Most experts should need one tile.
    lines, tiles, places = sort(x, chosen, experts, shape.rows)
    return _multiply(_multiply(lines, first, tiles, shape, gate), second, tiles, shape, None), places
