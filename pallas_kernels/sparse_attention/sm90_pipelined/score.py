"""The warpgroup that holds an item's queries, scores each tile, and keeps the online softmax."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.rows import Rotate
from pallas_kernels.sparse_attention.sm90 import LOG2_E, SLACK, in_any_lane
from pallas_kernels.sparse_attention.sm90_gather import ROWS
from pallas_kernels.sparse_attention.sm90_pipelined import ring as smem
from pallas_kernels.sparse_attention.sm90_pipelined.items import Item, Items
from pallas_kernels.sparse_attention.sm90_pipelined.registers import (
    WGMMA,
    descriptor,
    fragment_offset,
    load_angles,
    matrix,
    move_column,
    rotate,
    to_pairs,
    unpack,
    vector,
)
from pallas_kernels.sparse_attention.sm90_pipelined.ring import (
    COLUMN,
    DIM,
    PROBS,
    SPARE,
    SPARE_COLUMNS,
    SPARE_EIGHT_ROWS,
    Loop,
    Ring,
    arrive,
    each_step,
    lane,
    warp,
)

HAND_OVER = 24  # Of a step's 32 products. Mixing the step before then starts just as this one's softmax does.


def _head() -> Array:
    """The first of the thread's two."""
    return 16 * warp() + (lane() >> 2)


def _over_quad(op: str, value: str) -> str:
    """PTX that combines a value over the four threads of a head."""
    steps = (f"shfl.sync.bfly.b32 other, {value}, {bit}, 31, -1; {op}.f32 {value}, {value}, other; " for bit in (1, 2))
    return "{ .reg .f32 other; " + "".join(steps) + "} "


def _fold(op: str, result: str, values: Sequence[str]) -> str:
    """In two chains, which overlap."""
    text = f"{{ .reg .f32 chain<2>; mov.f32 chain0, {values[0]}; mov.f32 chain1, {values[1]}; "
    text += "".join(f"{op}.f32 chain{i % 2}, chain{i % 2}, {value}; " for i, value in enumerate(values[2:]))
    return text + f"{op}.f32 {result}, chain0, chain1; }} "


@dataclass
class Scorer:
    items: Items
    scale: float
    unit: float  # What a 1 in a tile stands for.
    sink: Ref | None
    norm_eps: float | None
    rope: Rotate | None
    log_totals: Ref | None

    def load_queries(self, ring: Ring) -> None:
        ring.wait(smem.FILLED)
        for column in range(DIM // 64):
            move_column(ring.tile + fragment_offset(), column * COLUMN, "q", 16 * column, store=False)
            if column < SPARE_COLUMNS:
                spare = ring.base + fragment_offset(SPARE_EIGHT_ROWS)
                move_column(spare, SPARE + column * COLUMN, "q", 16 * column, store=True)
                self.add_squares(range(column, column + 1))
        arrive(ring.note(smem.FREE), count=2)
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
                text += unpack("squares") + f"add.f32 a, a, b; add.f32 total{h}, total{h}, a; "
        simt.ptx(text)

    def normalise(self, eps: float) -> None:
        """The norm joins the head's scale."""
        for h in range(2):
            text = _over_quad("add", f"total{h}") + f"fma.rn.f32 total{h}, total{h}, $0, $1; "
            text += f"rsqrt.approx.f32 total{h}, total{h}; mul.f32 scale{h}, scale{h}, total{h};"
            simt.ptx(text, 1 / DIM, float(eps))

    def apply_rope(self) -> None:
        text = ".reg .b32 a, b; "
        for i in range(16):
            word = f"q{112 + i}"
            text += unpack(word) + rotate("a", "b", i // 2) + f"cvt.rn.bf16x2.f32 {word}, b, a; "
        simt.ptx(text)

    def begin(self, item: Item, ring: Ring) -> None:
        if self.rope:
            load_angles(self.rope, item.token)
        simt.ptx("".join(f"mov.f32 total{h}, 0.0; mov.f32 scale{h}, $0; " for h in range(2)), self.scale * LOG2_E)
        self.load_queries(ring)
        # The sink is a first key, with no value. Each of a head's four threads has a share of the total.
        sinks = [jnp.float32(-jnp.inf)] * 2
        if self.sink is not None:
            heads = (jnp.minimum(item.first_head + _head() + 8 * h, self.items.heads - 1) for h in range(2))
            sinks = [self.sink[head].astype(jnp.float32) for head in heads]
        if self.norm_eps is not None:
            self.normalise(self.norm_eps)
        if self.rope:
            self.apply_rope()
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
        simt.ptx(text, matrix(ring.tile), matrix(ring.base))

    def store_probs(self, ring: Ring) -> None:
        ring.wait_for_probs(smem.PROBS_FREE)
        move_column(ring.base + fragment_offset(SPARE_EIGHT_ROWS), PROBS, "pair", store=True)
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
        simt.store_shared(ring.by_head(smem.DECAY), *decays)

        text = ".reg .f32 less<2>, sum; neg.f32 less0, peak0; neg.f32 less1, peak1; "
        for i in range(32):
            h = i // 2 % 2
            text += f"fma.rn.f32 score{i}, score{i}, scale{h}, less{h}; ex2.approx.ftz.f32 score{i}, score{i}; "
        text += to_pairs("score", 0)
        for h in range(2):
            text += _fold("add", "sum", scores[h]) + f"add.f32 total{h}, total{h}, sum; "
        simt.ptx(text)

    def end(self, item: Item, last: Ring) -> None:
        text = "".join(_over_quad("add", f"total{h}") for h in range(2))
        text += "mov.f32 $0, total0; mov.f32 $1, total1; mov.f32 $2, peak0; mov.f32 $3, peak1;"
        *totals, peak0, peak1 = simt.ptx(text, out=(jnp.float32,) * 4)
        simt.store_shared(last.by_head(smem.FINAL), *(self.unit * lanes.reciprocal(x) for x in totals))
        if self.items.paired:
            logs = [peak + jnp.log2(total) for peak, total in zip((peak0, peak1), totals, strict=True)]
            simt.store_shared(last.log_totals, *logs)
            simt.store_shared(last.base + smem.LAST_TILE, last.tile)
        arrive(last.base + smem.PROBS_FILLED)
        if self.log_totals is not None:
            for h, (peak, total) in enumerate(zip((peak0, peak1), totals, strict=True)):
                offset = 4 * (item.first_head + _head() + 8 * h)
                logarithm = peak * (1 / LOG2_E) + jnp.log(total)
                simt.write(self.log_totals.at[item.split, item.token], offset, [logarithm], lane() & 3 == 0)

    def step(self, state: Loop) -> Loop:
        ring = state.ring
        hand_over = partial(arrive, ring.base + smem.PROBS_FILLED)
        is_late = ~in_any_lane(ring.has_passed(smem.FILLED))
        pl.when((state.last_slot >= 0) & is_late)(hand_over)
        ring.wait(smem.FILLED)
        simt.ptx("wgmma.fence.sync.aligned;")
        self.multiply(ring, range(HAND_OVER))
        pl.when((state.last_slot >= 0) & ~is_late)(hand_over)
        self.multiply(ring, range(HAND_OVER, DIM // 16))
        simt.ptx("wgmma.commit_group.sync.aligned;")
        *real, is_last, _ = simt.load_shared(ring.note(smem.MASK), *[jnp.int32] * 4)
        simt.ptx("wgmma.wait_group.sync.aligned 0;")

        pl.when(in_any_lane(real[0] & real[1] != -1))(partial(self.mask, real))
        self.softmax(ring)
        ring = ring.after_probs()
        self.store_probs(ring)
        return Loop(~in_any_lane(is_last != 0), ring.slot, ring.next())

    def work(self, index: Array, ring: Ring) -> Ring:
        self.begin(self.items[index], ring)
        last, ring = each_step(self.step, ring)
        self.end(self.items[index], last)
        return ring
