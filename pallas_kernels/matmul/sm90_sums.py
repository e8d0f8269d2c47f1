"""The block-scaled matmul's inner loop, as one piece of PTX, which is far faster to trace than a loop over 128 sums.

Every step's product is scaled and added in float32, which the scales require and which also bounds the FP8 tensor
cores' rounding. Meanwhile the tensor cores work for the other warpgroup, or on the next step if there is room.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import simt
from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul.sm90_ring import Ring, wait_text
from pallas_kernels.matmul.sm90_shape import SLAB, Plan

RUN = 4  # Steps that overlap.


def add_up(plan: Plan, ring: Ring, done: Array, tiles: Array, scales: Array, slabs: Array) -> list[tuple[Array, ...]]:
    """This thread's sums for each slab, in `simt.start_product`'s order. Only the first `slabs` have rows."""
    shape = plan.shape
    count = shape.columns // 2
    thread = simt.thread_id()
    lane = thread & 31
    tiles = (tiles & 0x3FFFF) >> 4
    turn = ring.turn(done)
    sums = simt.named_ptx(
        _Loop(plan).text(),
        out=(jnp.float32,) * (shape.slabs * count),
        stage=turn.stage,
        phase=turn.phase,
        full=ring.full,
        free=ring.free,
        lane=lane,
        slabs=slabs,
        zero=slabs >> 8,
        x=tiles + simt.shuffle(thread >> 7, 0) * (SLAB * BLOCK // 16),
        weights=tiles + shape.rows * BLOCK // 16,
        x_scales=scales + 4 * ((thread >> 5) * 16 + (lane >> 2)),
        weight_scales=scales + 4 * shape.rows,
    )
    return [sums[first : first + count] for first in range(0, len(sums), count)]


@dataclass
class _Loop:
    """Products go to the registers `a` or `b`, and `stage_a` and `stage_b` say which stage they read."""

    plan: Plan

    def text(self) -> str:
        shape = self.plan.shape
        count = shape.columns // 2
        text = f".reg .f32 a<{count}>, b<{count}>, row<2>, w<4>, s<8>; .reg .b64 left, right; "
        text += ".reg .b32 stage, stage_a, stage_b, phase, free, turns, t, u; .reg .pred p, signals, ready; "
        text += "mov.b32 stage, $stage; mov.b32 phase, $phase; mov.pred ready, 0; mov.b32 s0, 0; mov.b32 s1, 0; "
        text += f"setp.lt.s32 signals, $lane, {shape.cluster}; "
        if shape.cluster > 1:
            text += f"and.b32 t, $lane, {shape.cluster - 1}; mapa.shared::cluster.u32 free, $free, t; "
        else:
            text += "mov.b32 free, $free; "
        text += "".join(f"mov.b32 $out{i}, 0; " for i in range(shape.slabs * count))
        for slabs in range(shape.slabs, 0, -1):
            body = self._overlapped() if shape.slabs == 1 else self._in_turn(slabs)
            text += f"setp.lt.s32 p, $slabs, {slabs}; @p bra.uni fewer{slabs}; {body} bra.uni end; fewer{slabs}: "
        return text + self._repeat(self.plan.steps, self._take("a") + self._release("a")) + "end: "

    def _repeat(self, turns: int, body: str) -> str:
        again = "sub.s32 turns, turns, 1; setp.gt.s32 p, turns, 0; @p bra.uni turn;"
        return f'{{ mov.b32 turns, {turns}; turn: .pragma "nounroll"; {body} {again} }} ' * (turns > 0)

    def _in_turn(self, slabs: int) -> str:
        each = (self._start("a", i) + self._add("a", i, pending=0, last=i == slabs - 1) for i in range(slabs))
        return self._repeat(self.plan.steps, self._take("a") + "".join(each))

    def _overlapped(self) -> str:
        """The assembler lets no product stay under way from one turn of a loop to the next."""

        def run(steps: int) -> str:
            text = ""
            for i in range(steps + 1):
                if i < steps:
                    text += self._take("ab"[i % 2]) + self._start("ab"[i % 2], 0)
                if i:
                    text += self._add("ba"[i % 2], 0, pending=int(i < steps), last=True)
            return text

        turns, rest = divmod(self.plan.steps, RUN)
        return self._repeat(turns, run(RUN)) + run(rest)

    def _take(self, dots: str) -> str:
        text = f"{{ @ready bra.uni there; mad.lo.s32 t, stage, 8, $full; {wait_text('t', 'phase')} there: }} "
        text += f"mov.b32 stage_{dots}, stage; add.s32 stage, stage, 1; setp.eq.s32 p, stage, {self.plan.stages[0]}; "
        return text + "@p mov.b32 stage, 0; @p xor.b32 phase, phase, 1; mov.pred ready, 0; "

    def _release(self, dots: str) -> str:
        space = "cluster" if self.plan.shape.cluster > 1 else "cta"
        text = "lop3.b32 t, s0, s1, $zero, 0x80; add.s32 t, t, free; "  # It waits for the scales.
        return text + f"mad.lo.s32 t, stage_{dots}, 8, t; @signals mbarrier.arrive.shared::{space}.b64 _, [t]; "

    def _start(self, dots: str, slab: int) -> str:
        """`simt.start_product` explains the descriptors."""
        shape = self.plan.shape
        sums = ", ".join(f"{dots}{i}" for i in range(shape.columns // 2))
        text = f"mul.lo.s32 u, stage_{dots}, {self.plan.stage_bytes // 16}; wgmma.fence.sync.aligned; "
        for i in range(4):
            for name, first, plus in ("left", "$x", slab * shape.warpgroups * SLAB * 8), ("right", "$weights", 0):
                text += f"add.s32 t, u, {first}; add.s32 t, t, {plus + 2 * i}; mov.b64 {name}, {{t, {2**30 + 64}}}; "
            text += f"wgmma.mma_async.sync.aligned.m64n{shape.columns}k32.f32.e4m3.e4m3 "
            text += f"{{{sums}}}, left, right, {min(i, 1)}, 1, 1; "
        return text + "wgmma.commit_group.sync.aligned; "

    def _add(self, dots: str, slab: int, pending: int, last: bool) -> str:
        shape = self.plan.shape
        count = shape.columns // 2
        shares = self.plan.weight_scales
        text = f"mul.lo.s32 u, stage_{dots}, {self.plan.scale_bytes}; add.s32 t, u, $x_scales; "
        for half in range(2):
            text += f"ld.shared.f32 row{half}, [t+{4 * (slab * shape.warpgroups * SLAB + 8 * half)}]; "
        text += "add.s32 t, u, $weight_scales; "
        text += "ld.shared.v4.f32 {w0, w1, w2, w3}, [t]; " if shares > 1 else "ld.shared.f32 w0, [t]; "
        text += "".join(f"mul.rn.f32 s{i}, w{i // 2}, row{i % 2}; " for i in range(2 * shares))
        if last:  # Asking for the next stage now takes the question off the critical path.
            text += "mad.lo.s32 t, stage, 8, $full; mbarrier.test_wait.parity.shared::cta.b64 ready, [t], phase; "
            text += "vote.sync.all.pred ready, ready, -1; "
        text += f"wgmma.wait_group.sync.aligned {pending}; " + self._release(dots) * last
        for i in range(count):
            total = f"$out{slab * count + i}"
            text += f"fma.rn.f32 {total}, {dots}{i}, s{i * shares // count * 2 + i % 4 // 2}, {total}; "
        return text
