"""Both products of FP4 experts, with the `Gate` between them, where each has up to tens of rows.

The weights are the tensor cores' first operand, so they become FP8 in registers, against their output's largest scale.
They come in two parts, which in the first product are the gate and the other factor. One warp copies the weights, one
the rows, and two take the results from shared memory, while the rest multiply.

One launch does both products, so that memory never idles between them. Blocks claim items from a counter, since their
tiles differ in rows. An item of the second product waits for its tile's items of the first. Those have all been claimed
by then, so it waits only for blocks that are running.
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
FEWEST_WAVES = 4  # Of the first product's items, with which any number of rows is enough.
MOST_ROWS = 120
NARROW = Shape(4, range(8, 65, 8), 4, 5)
WIDE = Shape(2, range(16, 129, 16), 5, 6)
SPARE = 2  # Multiprocessors that are left to the kernels beside this one, such as a shared expert's.
QUEUE = 4  # Passes that can be announced to a block's warps.
DRAINERS = 2  # Warps.


def is_faster(x: Array | QuantisedActivations, chosen: Array, first: Any, gate: Gate | None, second: Any) -> bool:
    """With little work the sort costs more than it saves. With many rows, reading each one's scales takes too long."""
    if gate is None or not (isinstance(first, MxFp4) and isinstance(second, MxFp4)):
        return False
    experts, _, width = second.shape
    items = min(chosen.size, experts) * (width // BLOCK)
    enough = chosen.size > FEWEST_ROWS * experts or items >= FEWEST_WAVES * multiprocessors()
    return enough and chosen.size <= MOST_ROWS * experts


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
    queue: T
    barriers: T


class _Pass(NamedTuple):
    """A tile of rows times two parts of weights. An item's passes fill one tile of results."""

    expert: Array
    start: Array
    rows: Array
    column: Array
    tile: Array


class _Rings(NamedTuple):
    weights: Ring
    lines: Ring
    results: Ring
    queue: Ring


class _Done(NamedTuple):
    """What a block did for the earlier product, by which its rings have turned."""

    steps: Array | int = 0
    items: Array | int = 0
    announced: Array | int = 0


@dataclass(frozen=True)
class _Plan:
    shape: Shape
    outputs: int
    steps: int
    span: int  # Steps whose exponents are fetched together, at best a sector.
    gate: Gate | None
    awaited: int  # Arrivals after which a tile's rows are there, if the first product makes them.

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
    def apart(self) -> int:
        """The two parts' outputs."""
        return self.outputs // 2 if self.gate else self.shape.part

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
            queue=32 * QUEUE,
            barriers=16 * (shape.weight_stages + shape.row_stages + 1 + QUEUE),
        )


def _start(smem: _Shared[Array], shape: Shape) -> _Rings:
    warps = 4 * shape.warpgroups
    thread = simt.thread_id()
    rings = []
    arrivals: list[int] = []
    kinds = (shape.weight_stages, 1, warps), (shape.row_stages, 1, warps), (1, warps, DRAINERS)
    for stages, fills, frees in *kinds, (QUEUE, 1, warps + 1 + DRAINERS):
        full = smem.barriers + 8 * len(arrivals)
        rings.append(Ring(full, full + 8 * stages, stages))
        arrivals += [fills] * stages + [frees] * stages
    leads = simt.shuffle(thread >> 5, 0) == warps
    pl.when(leads)(partial(ring.start_barriers, smem.barriers, dict(enumerate(arrivals))))
    table = [jnp.where(thread < WARP, word, 0) for word in sm90_fp4.table()]
    simt.store_shared(smem.table + 8 * thread, *table, where=thread < 256)
    simt.sync_block()
    return _Rings(*rings)


@dataclass
class _Block:
    """A warp's view of one product. Each role returns how many passes the block made."""

    x: Lines
    matrices: Matrices
    out: Any
    plan: _Plan
    tiles: Ref
    smem: _Shared[Array]
    rings: _Rings
    done: _Done

    def __post_init__(self) -> None:
        self.shape = self.plan.shape
        self.lane = simt.thread_id() & (WARP - 1)
        self.warp = simt.shuffle(simt.thread_id() >> 5, 0)
        self.weights, self.lines, self.results, self.queue = self.rings

    def lead(self) -> Array:
        """Claims items until there are none, and announces their passes to the other warps."""
        plan = self.plan
        last = self.tiles.shape[0] - 1
        counter = self.tiles.at[last - bool(plan.gate)]

        def claim() -> _Pass:
            text = "mov.b32 $0, 0; @$2 atom.global.add.s32 $0, [$1+12], 1;"
            (index,) = simt.ptx(text, counter, self.lane == 0, out=(jnp.int32,))
            index = simt.shuffle(index, 0)
            tile = jnp.minimum(lax.div(index, plan.across), last)
            expert, start, rows = (simt.shuffle(field, 0) for field in simt.read(self.tiles, 16 * tile, 4)[:3])
            return _Pass(expert, start, rows, lax.rem(index, plan.across) * plan.columns, tile)

        def one(work: _Pass, count: Array) -> tuple[_Pass, Array]:
            self._announce(work, count)
            self.copy_weights(work, count)
            if plan.passes == 1:
                return claim(), count + 1
            further = partial(work._replace, column=work.column + plan.shape.part)
            return lax.cond(lax.rem(count + 1, plan.passes) == 0, claim, further), count + 1

        first = claim(), jnp.int32(0)
        none, count = lax.while_loop(lambda state: state[0].rows > 0, lambda state: one(*state), first)
        self._announce(none, count)
        return count

    def _announce(self, work: _Pass, count: Array) -> None:
        turn = self.queue.turn(self.done.announced + count)
        turn.wait_until_free()
        simt.store_shared(self.smem.queue + 32 * turn.stage, *work[:4])
        simt.store_shared(self.smem.queue + 32 * turn.stage + 16, work.tile)
        ring.arrive(turn.full)

    def _pass(self, count: Array) -> _Pass:
        turn = self.queue.turn(self.done.announced + count)
        turn.wait_until_full()
        entry = self.smem.queue + 32 * turn.stage
        fields = *simt.load_shared(entry, *[jnp.int32] * 4), *simt.load_shared(entry + 16, jnp.int32)
        work = _Pass(*(simt.shuffle(field, 0) for field in fields))
        ring.arrive(turn.free + ((work.rows | work.tile) >> 31))  # Zero, but only once the loads have come.
        return work

    def follow(self, work: Callable[[_Pass, Array], None]) -> Array:
        def one(state: tuple[_Pass, Array]) -> tuple[_Pass, Array]:
            work(*state)
            return self._pass(state[1] + 1), state[1] + 1

        return lax.while_loop(lambda state: state[0].rows > 0, one, (self._pass(jnp.int32(0)), jnp.int32(0)))[1]

    def multiply_all(self) -> Array:
        first = self._pass(jnp.int32(0))
        state = first, jnp.int32(0), self._largest(self._read_exponents(first))
        return lax.while_loop(lambda state: state[0].rows > 0, lambda state: self.multiply(*state), state)[1]

    def _steps(self, count: Array) -> Array:
        """Those that the block took before a pass."""
        return self.done.steps + count * self.plan.steps

    def _results(self, count: Array) -> ring.Turn:
        return self.results.turn(self.done.items + lax.div(count, self.plan.passes))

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
            done = self._steps(count) + step
            turn = self.weights.turn(done)
            turn.wait_until_free()
            for i in range(2):
                ring.prefetch_burst(boxes, first_row + i * plan.apart, step * BLOCK)
            for i in range(2):
                tile = self.smem.weights + (2 * turn.stage + i) * part * BLOCK
                ring.copy_box(boxes, first_row + i * plan.apart, step * BLOCK, tile, turn.full, once=True)

            @pl.when(step & (plan.span - 1) == 0)
            def _() -> None:
                target = self.smem.exponents + (done & (SLOTS - 1)) * (16 * part) + size * self.lane
                simt.ptx(text, self.matrices.scales.at[work.expert], mine + 8 * step, target, turn.full)

            ring.expect(turn.full, 2 * part * BLOCK)

    def copy_rows(self, work: _Pass, count: Array) -> None:
        rows = (work.rows + ALIGN - 1) & -ALIGN
        blocks = 2 * self.plan.steps
        if self.plan.awaited:
            text = ".reg .b32 n; .reg .pred p; again: ld.acquire.gpu.global.b32 n, [$0+12]; "
            text += f"setp.lt.s32 p, n, {self.plan.awaited}; @p bra again; fence.proxy.async.global;"
            simt.ptx(text, self.tiles.at[work.tile])

        @pl.loop(0, blocks)
        def _(block: Array) -> None:
            turn = self.lines.turn(2 * self._steps(count) + block)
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
        weights = self.weights.turn(self._steps(count))
        lines = self.lines.turn(2 * self._steps(count))
        tables = [smem.table + 8 * exponent for exponent in largest]
        sums = simt.named_ptx(
            Loop(shape, plan.steps, plan.span).text(),
            out=(jnp.float32,) * (shape.rows // 2),
            done=self._steps(count),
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
        turn = self._results(count)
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
            turn = self._results(count)
            turn.wait_until_full()
            pl.loop(0, work.rows, step=2 * WARP // threads)(some)
            ring.arrive(turn.free)
            if plan.gate:
                text = "fence.acq_rel.gpu; bar.warp.sync -1; @$1 red.global.add.s32 [$0+12], 1;"
                simt.ptx(text, self.tiles.at[work.tile], self.lane == 0)


def _plans(shape: Shape, hidden: int, width: int, gate: Gate) -> tuple[_Plan, _Plan]:
    first = _Plan(shape, 2 * width, hidden // STEP, math.gcd(hidden // STEP, 4), gate, 0)
    span = math.gcd(width // STEP, first.span)  # Its steps are counted on from the first's.
    return first, _Plan(shape, hidden, width // STEP, span, None, DRAINERS * first.across)


def _multiply(x: Lines, weights: Sequence[Quantised], tiles: Array, plans: Sequence[_Plan]) -> Array:
    shape = plans[0].shape
    rows = x.scales.shape[1]
    *offsets, size = accumulate(map(max, zip(*(plan.sizes for plan in plans), strict=True)), initial=0)

    def routed_matmul_streamed(x: Lines, matrices: Sequence[Matrices], tiles: Ref, outs: Any, scratch: Ref) -> None:
        start = simt.shared_address(scratch)
        smem = _Shared(*(start + offset for offset in offsets))
        rings = _start(smem, shape)
        helper = simt.shuffle(simt.thread_id() >> 5, 0) - 4 * shape.warpgroups

        def both(role: Callable[[_Block], Array]) -> None:
            done = _Done()
            for product in zip((x, outs[0]), matrices, outs, plans, strict=True):
                block = _Block(*product, tiles, smem, rings, done)
                passes = role(block)
                done = _Done(passes * block.plan.steps, lax.div(passes, block.plan.passes), passes + 1)

        def multiply() -> None:
            plgpu.set_max_registers(112 if shape.warpgroups == 4 else 232, action="increase")
            both(_Block.multiply_all)

        def serve() -> None:
            plgpu.set_max_registers(32 if shape.warpgroups == 4 else 40, action="decrease")
            roles = _Block.lead, lambda block: block.follow(block.copy_rows), lambda block: block.follow(block.drain)
            lax.switch(helper, [partial(both, role) for role in roles])

        lax.cond(helper < 0, multiply, serve)

    inner = Lines.spec(rows, plans[0].outputs // 2)
    _, (_, out) = launch(
        routed_matmul_streamed,
        x,
        [Matrices.of(merge_parts(one)) for one in weights],
        in_place=[tiles],
        out_type=[(inner, jax.ShapeDtypeStruct((rows, plans[1].outputs), jnp.bfloat16))],
        blocks=min(multiprocessors() - SPARE, len(tiles) * max(plan.across for plan in plans)),
        warpgroups=shape.warpgroups + 1,
        scratch_types=[plgpu.SMEM((size,), jnp.uint8)],
    )
    return out


@jax.jit(static_argnames="gate")
def expert_rows(
    x: QuantisedActivations, chosen: Array, first: Quantised, gate: Gate, second: Quantised
) -> tuple[Array, Array]:
    experts, hidden, width = second.shape
    shape = NARROW if chosen.size <= (NARROW.rows - 8) * experts else WIDE  # Most experts should need one tile.
    lines, tiles, places = sort(x, chosen, experts, shape.rows)
    return _multiply(lines, [first, second], tiles, _plans(shape, hidden, width, gate)), places
