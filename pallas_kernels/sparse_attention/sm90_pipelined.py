"""Sparse attention on Hopper for rows of 512, with most of the queries in registers.

That leaves shared memory room for three tiles of 64 rows, and spares its bandwidth. Four warpgroups work on
different tiles at once. One fills them, one scores them and takes the online softmax, and two mix half of the values
each. The queries' norm and RoPE, and the result's RoPE, are done in registers on the way.

The large arrays are named PTX registers, which outlive each piece of PTX. In a product of 64 heads, a thread's values
4 j + 2 h and the next are columns 8 j + 2 (lane % 4) and the next, of head 16 warp + lane // 4 + 8 h.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import Ref
from pallas_kernels.common.stacks import Weight
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.rows import Merge, Norm, Rotate, Rows
from pallas_kernels.sparse_attention import sm90, sm90_fill, sm90_ring, sm90_widen
from pallas_kernels.sparse_attention.sm90 import LOG2_E, SLACK
from pallas_kernels.sparse_attention.sm90_gather import ROWS
from pallas_kernels.sparse_attention.sm90_ring import (
    COLUMN,
    DIM,
    EIGHT_ROWS,
    HEADS,
    PROBS,
    SPARE,
    SPARE_COLUMNS,
    SPARE_EIGHT_ROWS,
    Item,
    Items,
    Ring,
    arrive,
    descriptor,
    fragment_offset,
    in_any_lane,
    lane,
    vector,
    warp,
)
from pallas_kernels.sparse_attention.source import Source

REGISTERS = ".reg .b32 q<128>, pair<16>; .reg .f32 score<32>, out<128>, scale<2>, peak<2>, total<2>, cos<8>, sin<8>;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16"
HAND_OVER = 24  # Of a step's 32 products. Mixing the step before then starts just as this one's softmax does.
SCORING, MIXING, FILLING = 144, 160, 48  # Registers. The first 24 cannot hold a product's operands.


def _head() -> Array:
    """The first of the thread's two."""
    return 16 * warp() + (lane() >> 2)


def _by_head(ring: Ring, note: int) -> Array:
    return ring.note(note) + 8 * (simt.thread_id() >> 2 & 31)


def _over_quad(op: str, value: str) -> str:
    """PTX that combines a value over the four threads of a head."""
    steps = (f"shfl.sync.bfly.b32 other, {value}, {bit}, 31, -1; {op}.f32 {value}, {value}, other; " for bit in (1, 2))
    return "{ .reg .f32 other; " + "".join(steps) + "} "


def _fold(op: str, result: str, values: Sequence[str]) -> str:
    """In two chains, which overlap."""
    text = f"{{ .reg .f32 chain<2>; mov.f32 chain0, {values[0]}; mov.f32 chain1, {values[1]}; "
    text += "".join(f"{op}.f32 chain{i % 2}, chain{i % 2}, {value}; " for i, value in enumerate(values[2:]))
    return text + f"{op}.f32 {result}, chain0, chain1; }} "


def _load_angles(rope: Rotate, token: Array) -> None:
    for name, table in ("cos", rope.cos), ("sin", rope.sin):
        loads = "".join(f"ld.global.nc.f32 {name}{j}, [at+{16 * j}]; " for j in range(8))
        simt.ptx(simt.address(0) + loads, table.at[token], 4 * (lane() & 3))


def _rotate(a: str, b: str, j: int) -> str:
    text = f"{{ .reg .f32 x, y; mul.f32 x, {b}, sin{j}; neg.f32 x, x; mul.f32 y, {a}, sin{j}; "
    return text + f"fma.rn.f32 {a}, {a}, cos{j}, x; fma.rn.f32 {b}, {b}, cos{j}, y; }} "


def _unpack(word: str) -> str:
    return f"shl.b32 a, {word}, 16; and.b32 b, {word}, 0xFFFF0000; "


def _round(values: str, first: int) -> str:
    """PTX that packs a column of a product into the 16 pairs."""
    return "".join(
        f"cvt.rn.bf16x2.f32 pair{i}, {values}{first + 2 * i + 1}, {values}{first + 2 * i}; " for i in range(16)
    )


def _move_column(address: Array, offset: int, words: str, first: int = 0, *, store: bool) -> None:
    """Between 16 words and the column `offset` bytes after `address`, which includes the `fragment_offset`."""
    text = ".reg .b32 at; "
    for part in range(4):
        four = vector(words, first + 4 * part, 4)
        text += f"xor.b32 at, $0, {32 * part}; "
        text += f"{'st' if store else 'ld'}matrix.sync.aligned.m8n8.x4.shared.b16 "
        text += f"[at+{offset}], {four}; " if store else f"{four}, [at+{offset}]; "
    simt.ptx(text, address)


class _Loop(NamedTuple):
    goes_on: Array
    last_slot: Array  # -1 before the item's first step.
    ring: Ring


def _each_step(step: Callable[[_Loop], _Loop], ring: Ring) -> tuple[Ring, Ring]:
    """From an item's queries. Returns the ring at its last step, and after it."""
    first = _Loop(jnp.bool_(True), jnp.int32(-1), ring.after_queries())
    done = lax.while_loop(lambda state: state.goes_on, step, first)
    return done.ring._replace(slot=done.last_slot), done.ring


@dataclass
class _Scorer:
    items: Items
    scale: float
    unit: float  # What a 1 in a tile stands for.
    sink: Ref | None
    norm_eps: float | None
    rope: Rotate | None
    log_totals: Ref | None

    def load_queries(self, ring: Ring) -> None:
        ring.wait(sm90_ring.FILLED)
        for column in range(DIM // 64):
            _move_column(ring.tile + fragment_offset(), column * COLUMN, "q", 16 * column, store=False)
            if column < SPARE_COLUMNS:
                spare = ring.base + fragment_offset(SPARE_EIGHT_ROWS)
                _move_column(spare, SPARE + column * COLUMN, "q", 16 * column, store=True)
                self.add_squares(range(column, column + 1))
        arrive(ring.note(sm90_ring.FREE), count=2)
        self.add_squares(range(SPARE_COLUMNS, DIM // 64))
        simt.ptx("fence.proxy.async.shared::cta;")

    def add_squares(self, columns: range) -> None:
        """They are summed in bfloat16 four at a time, and then in float32."""
        if self.norm_eps is None:
            return
        text = ".reg .b32 squares, a, b; "
        for first in range(16 * columns.start, 16 * columns.stop, 8):
            for h in range(2):
                word, *others = (f"q{first + h + i}" for i in range(0, 8, 2))
                text += f"mul.rn.bf16x2 squares, {word}, {word}; "
                text += "".join(f"fma.rn.bf16x2 squares, {other}, {other}, squares; " for other in others)
                text += _unpack("squares") + f"add.f32 a, a, b; add.f32 total{h}, total{h}, a; "
        simt.ptx(text)

    def normalise(self) -> None:
        """The norm joins the head's scale."""
        for h in range(2):
            text = _over_quad("add", f"total{h}") + f"fma.rn.f32 total{h}, total{h}, $0, $1; "
            text += f"rsqrt.approx.f32 total{h}, total{h}; mul.f32 scale{h}, scale{h}, total{h};"
            simt.ptx(text, 1 / DIM, float(self.norm_eps))

    def rotate(self) -> None:
        text = ".reg .b32 a, b; "
        for i in range(16):
            word = f"q{112 + i}"
            text += _unpack(word) + _rotate("a", "b", i // 2) + f"cvt.rn.bf16x2.f32 {word}, b, a; "
        simt.ptx(text)

    def begin(self, item: Item, ring: Ring) -> None:
        if self.rope:
            _load_angles(self.rope, item.token)
        simt.ptx("".join(f"mov.f32 total{h}, 0.0; mov.f32 scale{h}, $0; " for h in range(2)), self.scale * LOG2_E)
        self.load_queries(ring)
        # The sink is a first key, with no value. Each of a head's four threads has a share of the total.
        sinks = [jnp.float32(-jnp.inf)] * 2
        if self.sink is not None:
            heads = (jnp.minimum(item.first_head + _head() + 8 * h, self.items.heads - 1) for h in range(2))
            sinks = [self.sink[head].astype(jnp.float32) for head in heads]
        if self.norm_eps is not None:
            self.normalise()
        if self.rope:
            self.rotate()
        for h, sink in enumerate(sinks):
            peak = jnp.maximum(jnp.where(item.split == 0, sink * LOG2_E, -jnp.inf), -1e30)
            simt.ptx(f"mov.f32 peak{h}, $0; mov.f32 total{h}, 0.25;", peak)

    def multiply(self, ring: Ring, depths: range) -> None:
        text = ".reg .b32 low; .reg .b64 a, b; "
        for k in depths:
            offset = k // 4 * COLUMN + k % 4 * 32
            text += descriptor("b", 0, offset)
            product = f"{WGMMA.format(ROWS)} {vector('score', 0, 32)}"
            if k < 4 * SPARE_COLUMNS:
                text += descriptor("a", 1, SPARE + offset, SPARE_EIGHT_ROWS)
                text += f"{product}, a, b, {min(k, 1)}, 1, 1, 0, 0; "
            else:
                text += f"{product}, {vector('q', 4 * k, 4)}, b, 1, 1, 1, 0; "
        simt.ptx(text, ring.tile >> 4, ring.base >> 4)

    def store_probs(self, ring: Ring) -> None:
        ring.wait_for_probs(sm90_ring.PROBS_FREE)
        _move_column(ring.base + fragment_offset(SPARE_EIGHT_ROWS), PROBS, "pair", store=True)
        simt.ptx("fence.proxy.async.shared::cta;")

    def mask(self, words: Sequence[Array]) -> None:
        text = ".reg .b32 bit; .reg .pred padding; "
        for j in range(8):
            for i in range(2):
                text += f"and.b32 bit, ${j // 4}, {1 << 8 * (j % 4) + i}; setp.eq.b32 padding, bit, 0; "
                text += "".join(f"@padding mov.f32 score{4 * j + 2 * h + i}, 0fFF800000; " for h in range(2))
        simt.ptx(text, *(word >> 2 * (lane() & 3) for word in words))

    def raise_peaks(self, tops: Sequence[Array]) -> tuple[Array, ...]:
        """Returns what each head's sums are to be multiplied by."""
        text = ".reg .f32 top; "
        for h in range(2):
            text += f"mov.f32 top, ${2 + h}; " + _over_quad("max", "top") + f"max.f32 top, top, peak{h}; "
            text += f"sub.f32 ${h}, peak{h}, top; ex2.approx.ftz.f32 ${h}, ${h}; mov.f32 peak{h}, top; "
            text += f"mul.f32 total{h}, total{h}, ${h}; "
        return simt.ptx(text, *tops, out=(jnp.float32,) * 2)

    def softmax(self, ring: Ring) -> None:
        scores = [[f"score{4 * j + 2 * h + i}" for j in range(8) for i in range(2)] for h in range(2)]
        text = ".reg .f32 top, rise<2>; "
        for h in range(2):
            text += _fold("max", "top", scores[h]) + f"mul.f32 ${h}, top, scale{h}; sub.f32 rise{h}, ${h}, peak{h}; "
        *tops, rise = simt.ptx(text + "max.f32 $2, rise0, rise1;", out=(jnp.float32,) * 3)
        decays = lax.cond(in_any_lane(rise > SLACK), self.raise_peaks, lambda _: (jnp.float32(1),) * 2, tops)
        simt.store_shared(_by_head(ring, sm90_ring.DECAY), *decays)

        text = ".reg .f32 less<2>, sum; neg.f32 less0, peak0; neg.f32 less1, peak1; "
        for i in range(32):
            h = i // 2 % 2
            text += f"fma.rn.f32 score{i}, score{i}, scale{h}, less{h}; ex2.approx.ftz.f32 score{i}, score{i}; "
        text += _round("score", 0)
        for h in range(2):
            text += _fold("add", "sum", scores[h]) + f"add.f32 total{h}, total{h}, sum; "
        simt.ptx(text)

    def end(self, item: Item, last: Ring) -> None:
        text = "".join(_over_quad("add", f"total{h}") for h in range(2))
        text += "mov.f32 $0, total0; mov.f32 $1, total1; mov.f32 $2, peak0; mov.f32 $3, peak1;"
        *totals, peak0, peak1 = simt.ptx(text, out=(jnp.float32,) * 4)
        simt.store_shared(_by_head(last, sm90_ring.FINAL), *(self.unit * lanes.reciprocal(x) for x in totals))
        arrive(last.base + sm90_ring.PROBS_FILLED)
        if self.log_totals is not None:
            for h, (peak, total) in enumerate(zip((peak0, peak1), totals, strict=True)):
                offset = 4 * (item.first_head + _head() + 8 * h)
                logarithm = peak * (1 / LOG2_E) + jnp.log(total)
                simt.write(self.log_totals.at[item.split, item.token], offset, [logarithm], lane() & 3 == 0)

    def step(self, state: _Loop) -> _Loop:
        ring = state.ring
        hand_over = partial(arrive, ring.base + sm90_ring.PROBS_FILLED)
        is_late = ~in_any_lane(ring.has_passed(sm90_ring.FILLED))
        pl.when((state.last_slot >= 0) & is_late)(hand_over)
        ring.wait(sm90_ring.FILLED)
        simt.ptx("wgmma.fence.sync.aligned;")
        self.multiply(ring, range(HAND_OVER))
        pl.when((state.last_slot >= 0) & ~is_late)(hand_over)
        self.multiply(ring, range(HAND_OVER, DIM // 16))
        simt.ptx("wgmma.commit_group.sync.aligned;")
        *real, is_last, _ = simt.load_shared(ring.note(sm90_ring.MASK), *[jnp.int32] * 4)
        simt.ptx("wgmma.wait_group.sync.aligned 0;")

        pl.when(in_any_lane(real[0] & real[1] != -1))(partial(self.mask, real))
        self.softmax(ring)
        ring = ring.after_probs()
        self.store_probs(ring)
        return _Loop(~in_any_lane(is_last != 0), ring.slot, ring.next())

    def work(self, index: Array, ring: Ring) -> Ring:
        self.begin(self.items[index], ring)
        last, ring = _each_step(self.step, ring)
        self.end(self.items[index], last)
        return ring


@dataclass
class _Mixer:
    items: Items
    half: Array
    rope: Rotate | None
    out: Ref  # [splits, tokens, heads, DIM]

    def rescale(self, factors: Sequence[Array]) -> None:
        simt.ptx("".join(f"mul.f32 out{i}, out{i}, ${i // 2 % 2}; " for i in range(128)), *factors)

    def multiply(self, ring: Ring) -> None:
        text = ".reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned; "
        for k in range(ROWS // 16):
            text += descriptor("a", 0, PROBS + 32 * k, SPARE_EIGHT_ROWS)
            for part in range(2):
                text += descriptor("b", 1, 2 * k * EIGHT_ROWS + 2 * part * COLUMN)
                text += f"{WGMMA.format(128)} {vector('out', 64 * part, 64)}, a, b, 1, 1, 1, 0, 1; "
        text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        simt.ptx(text, ring.base >> 4, self.values(ring) >> 4)

    def rotate(self) -> None:
        simt.ptx("".join(_rotate(f"out{96 + 2 * i}", f"out{97 + 2 * i}", i // 2) for i in range(16)))

    def values(self, ring: Ring) -> Array:
        return ring.tile + 4 * COLUMN * self.half

    def write(self, item: Item, last: Ring) -> None:
        """By way of the values that it read last, so that each store is whole lines."""
        self.rescale(simt.load_shared(_by_head(last, sm90_ring.FINAL), jnp.float32, jnp.float32))
        simt.sync_warpgroup()
        for column in range(4):
            if self.rope and column == 1:
                _load_angles(self.rope, item.token)
            if self.rope and column == 3:
                pl.when(self.half == 1)(self.rotate)
            simt.ptx(_round("out", 32 * column))
            _move_column(self.values(last) + fragment_offset(), column * COLUMN, "pair", store=True)

        text = "bar.warp.sync -1; .reg .b32 at; "
        for row in range(16):
            text += f"xor.b32 at, $0, {16 * (row % 8)}; "
            text += f"ld.shared.v4.b32 {vector('out', 4 * row, 4)}, [at+{row // 8 * EIGHT_ROWS + row % 8 * 128}]; "
        simt.ptx(text, self.values(last) + 2 * EIGHT_ROWS * warp() + COLUMN * (lane() >> 3) + 16 * (lane() & 7))
        arrive(last.note(sm90_ring.FREE))

        head = item.first_head + 16 * warp()
        text = simt.address(0) + ".reg .pred real; "
        for row in range(16):
            if self.items.heads % HEADS:
                text += f"setp.lt.s32 real, $2, {self.items.heads - row}; @real "
            text += f"st.global.cs.v4.b32 [at+{2 * DIM * row}], {vector('out', 4 * row, 4)}; "
        offset = 2 * DIM * head + DIM * self.half + 16 * lane()
        simt.ptx(text, self.out.at[item.split, item.token], offset, head)

    def step(self, state: _Loop) -> _Loop:
        ring = state.ring
        ring.wait_for_probs(sm90_ring.PROBS_FILLED)
        decays = simt.load_shared(_by_head(ring, sm90_ring.DECAY), jnp.float32, jnp.float32)
        goes_on = in_any_lane(simt.load_shared(ring.note(sm90_ring.IS_LAST), jnp.int32)[0] == 0)
        pl.when(in_any_lane(decays[0] * decays[1] != 1))(partial(self.rescale, decays))
        self.multiply(ring)
        arrive(ring.base + sm90_ring.PROBS_FREE)
        arrive(ring.note(sm90_ring.FREE), goes_on)
        return _Loop(goes_on, ring.slot, ring.after_probs().next())

    def work(self, index: Array, ring: Ring) -> Ring:
        simt.ptx("".join(f"mov.f32 out{i}, 0.0; " for i in range(128)))
        last, ring = _each_step(self.step, ring)
        self.write(self.items[index], last)
        return ring


def suits(q: Any, sources: Sequence[Source], sink: Weight | None, scale: float, value_dim: int) -> bool:
    """It takes each head's largest score before scaling it."""
    fits = q.shape[2] == value_dim == DIM and scale > 0
    return fits and sm90.unsupported_reason(q, sources, sink, scale, value_dim) is None


def attend(q: Array, sources: Sequence[Source], sink: Weight | None, scale: float, _: int) -> Array | Merge:
    return launch_kernel(q, sources, sink, scale)


def _is_last_column(step: Any) -> bool:
    return isinstance(step, Rotate) and step.interleaved and not step.first and step.cos.shape[1] == 32


def suits_rotated(q: Rows, out_rope: Rotate | None, *others: Any) -> bool:
    match q.steps:
        case [rope] | [Norm(weight=None), rope] if not callable(q.start):
            return _is_last_column(rope) and _is_last_column(out_rope) and suits(q.start, *others)
    return False


def attend_rotated(
    q: Rows, out_rope: Rotate, sources: Sequence[Source], sink: Weight | None, scale: float, _: int
) -> Array | Merge:
    first = q.steps[0]
    return launch_kernel(
        q.start, sources, sink, scale, first.eps if isinstance(first, Norm) else None, q.steps[-1], out_rope
    )


@partial(jax.jit, static_argnames=("scale", "norm_eps"))
def launch_kernel(
    q: Array,
    sources: Sequence[Source],
    sink: Weight | None,
    scale: float,
    norm_eps: float | None = None,
    q_rope: Rotate | None = None,
    out_rope: Rotate | None = None,
) -> Array | Merge:
    tokens, heads, _ = q.shape
    whole = tokens * pl.cdiv(heads, HEADS)
    splits = max(1, min(multiprocessors() // whole, sum(pl.cdiv(source.slots, ROWS) for source in sources), 32))
    items = Items(tokens, heads, splits, min(whole * splits, multiprocessors()))

    def sparse_attention_pipelined(q: Ref, sources: Any, sink: Ref, q_rope: Any, out_rope: Any, *refs: Ref) -> None:
        out, *log_totals, smem = refs
        unit = 1 / sm90_widen.SHRINK if sm90_fill.is_shrunk(sources) else 1.0
        simt.ptx(f"}} {REGISTERS} {{")  # Outside the braces that would end their scope.
        base = simt.shared_address(smem)
        sm90_ring.init_barriers(base)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == 0)
        def _() -> None:
            plgpu.set_max_registers(SCORING, action="increase")
            scorer = _Scorer(items, scale * unit, unit, sink, norm_eps, q_rope, log_totals[0] if log_totals else None)
            items.each(scorer.work, Ring.start(base))

        @pl.when((warpgroup == 1) | (warpgroup == 2))
        def _() -> None:
            plgpu.set_max_registers(MIXING, action="increase")
            items.each(_Mixer(items, warpgroup - 1, out_rope, out).work, Ring.start(base))

        @pl.when(warpgroup == 3)
        def _() -> None:
            plgpu.set_max_registers(FILLING, action="decrease")
            filler = sm90_fill.Filler(items, q, sources, jax.tree.leaves((q_rope, out_rope)))
            items.each(filler.work, Ring.start(base, phases=0b111))  # Every tile starts free.
            simt.ptx("cp.async.wait_all;")

    out_types = [jax.ShapeDtypeStruct((splits, tokens, heads, DIM), q.dtype)]
    if splits > 1:
        out_types.append(jax.ShapeDtypeStruct((splits, tokens, items.head_blocks * HEADS), jnp.float32))
    out, *log_totals = launch(
        sparse_attention_pipelined,
        q,
        list(sources),
        sink,
        q_rope,
        out_rope,
        out_type=out_types,
        blocks=items.blocks,
        warpgroups=4,
        scratch_types=[sm90_ring.scratch()],
        approx_math=True,
    )
    return Merge(out, *log_totals) if log_totals else out[0]
