"""What becomes of a warp's sums: they are stored in bfloat16, or go through SwiGLU and are rounded to FP8.

A warp has 16 rows of each slab. Four threads share a row and the one 8 below it, and each has two of every 8 columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.simt import Ref, TensorMap
from pallas_kernels.formats import BLOCK, FP8_MAX
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.sm90_ring import ELECT, wait_text
from pallas_kernels.matmul.sm90_shape import PIECE, SLAB, Shape
from pallas_kernels.matmul.sm90_walk import Item

type Sums = Sequence[Sequence[Array]]


# The four threads of a row trade x0 to x3, so that thread q has every thread's word q.
_QUAD = ".reg .b32 x<4>, t; .reg .pred bit<2>, wanted; .reg .b64 at; "
_QUAD += "".join(f"mov.b32 t, %tid.x; and.b32 t, t, {1 << i}; setp.ne.s32 bit{i}, t, 0; " for i in range(2))
_TRADE = "".join(
    f"selp.b32 t, x{a}, x{b}, bit{i}; shfl.sync.bfly.b32 t, t, {1 << i}, 31, -1; "
    f"selp.b32 x{a}, t, x{a}, bit{i}; selp.b32 x{b}, x{b}, t, bit{i}; "
    for i, a, b in [(0, 0, 1), (0, 2, 3), (1, 0, 2), (1, 1, 3)]
)


def swiglu_text(target: str, gates: str, ups: str, gate: Gate) -> str:
    """PTX for `rows.SwiGlu` of pairs of bfloat16 values."""
    text = f"{{ .reg .b32 gates, ups, limit; .reg .f32 g<2>, u<2>, e; mov.b32 gates, {gates}; mov.b32 ups, {ups}; "
    if gate.limit is not None:
        limit = int(np.asarray(gate.limit, jnp.bfloat16).view(np.uint16)) * 0x10001
        text += f"mov.b32 limit, {limit}; min.NaN.bf16x2 gates, gates, limit; min.NaN.bf16x2 ups, ups, limit; "
        text += f"mov.b32 limit, {limit ^ 0x80008000}; max.NaN.bf16x2 ups, ups, limit; "
    text += "shl.b32 g0, gates, 16; and.b32 g1, gates, 0xFFFF0000; shl.b32 u0, ups, 16; and.b32 u1, ups, 0xFFFF0000; "
    for j in range(2):
        text += f"mul.rn.f32 e, g{j}, -1.4426950408889634; ex2.approx.ftz.f32 e, e; add.rn.f32 e, e, 1.0; "
        text += f"rcp.approx.ftz.f32 e, e; mul.rn.f32 e, g{j}, e; mul.rn.f32 u{j}, e, u{j}; "
    return text + f"cvt.rn.bf16x2.f32 {target}, u1, u0; }} "


def _warp() -> Array:
    return simt.shuffle(simt.thread_id() >> 5, 0)


def _rows(item: Item, first: Array) -> tuple[Array, list[Array]]:
    """A thread's upper row, and whether each of its two is the item's."""
    row = first + ((simt.thread_id() & 31) >> 2)
    return row, [(mine >= item.start) & (mine < item.end) for mine in (row, row + 8)]


@dataclass
class Store:
    out: Ref
    shape: Shape
    pieces: Array  # In shared memory.
    slots: int  # For a warp's pieces.

    def __call__(self, sums: Sums, item: Item) -> None:
        """The copy engine stores a warp's rows while the next item is multiplied, but it cannot leave any out."""
        warp = _warp()
        if self.slots:
            simt.ptx("cp.async.bulk.wait_group.read 0; bar.warp.sync -1;")
        for slab, values in enumerate(sums):
            first = item.window + slab * self.shape.warpgroups * SLAB + 16 * warp
            direct = partial(self._direct, values, item, first)
            if self.slots:
                staged = partial(self._staged, values, item, first, 2 * slab, warp)
                lax.cond((first >= item.start) & (first + 16 <= item.end), staged, direct)
            else:
                direct()

    def _direct(self, values: Sequence[Array], item: Item, first: Array) -> None:
        outputs = self.out.shape[1]
        text = _QUAD
        for half in range(2):
            for part in range(self.shape.columns // 32):
                for j in range(4):
                    i = 16 * part + 4 * j + 2 * half
                    text += f"cvt.rn.bf16x2.f32 x{j}, $sums{i + 1}, $sums{i}; "
                text += _TRADE + f"setp.lt.and.s32 wanted, $column, {outputs - 32 * part}, $real{half}; "
                text += f"@wanted st.global.v4.b32 [$target+{16 * half * outputs + 64 * part}], {{x0, x1, x2, x3}}; "

        @pl.when(first < item.end)
        def _() -> None:
            row, real = _rows(item, first)
            target = self.out.at[row, pl.ds(item.column + 8 * (simt.thread_id() & 3), 1)]
            simt.named_ptx(text, sums=values, column=item.column, real=real, target=target)

    def _staged(self, values: Sequence[Array], item: Item, first: Array, before: int, warp: Array) -> None:
        slots = self.slots
        text = ELECT + ".reg .b32 x<4>, t; "
        for piece in range(2):
            slot = (before + piece) % slots * PIECE
            if before + piece >= slots:
                text += f"cp.async.bulk.wait_group.read {slots - 1}; bar.warp.sync -1; "
            for part in range(4):
                for j in range(4):
                    i = 32 * piece + 8 * part + 2 * j
                    text += f"cvt.rn.bf16x2.f32 x{j}, $sums{i + 1}, $sums{i}; "
                text += f"xor.b32 t, $mine, {32 * part}; "
                text += f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [t+{slot}], {{x0, x1, x2, x3}}; "
            text += f"fence.proxy.async.shared::cta; bar.warp.sync -1; add.s32 t, $column, {64 * piece}; "
            text += "@leader cp.async.bulk.tensor.2d.global.shared::cta.bulk_group "
            text += f"[$map, {{t, $row}}], [$all+{slot}]; cp.async.bulk.commit_group; "
        lane = simt.thread_id() & 31
        pieces = self.pieces + warp * (slots * PIECE)
        mine = pieces + (lane & 15) * 128 + ((lane >> 4) ^ (lane & 7)) * 16
        boxes = TensorMap(self.out, (16, 64), 128)
        simt.named_ptx(text, sums=values, mine=mine, all=pieces, column=item.column, row=first, map=boxes)


@dataclass
class GateAndRound:
    """Each block of a pair has 64 of the 128 channels under a scale, so they send each other their rows' maxima."""

    values: Ref
    scales: Ref
    shape: Shape
    gate: Gate
    maxima: Array  # In shared memory, like their barriers. Each warp has two, for odd and even items.
    barriers: Array

    def __call__(self, sums: Sums, item: Item, count: Array) -> None:
        warp = _warp()
        results = [self._activate(values) for values in sums]
        largest = self._share([words[-1] for words in results], 2 * warp + (count & 1), (count >> 1) & 1)
        for slab, words in enumerate(results):
            first = item.window + slab * self.shape.warpgroups * SLAB + 16 * warp
            self._round(words[:-1], largest[slab], item, first)

    def _activate(self, values: Sequence[Array]) -> tuple[Array, ...]:
        """Pairs of bfloat16 values, for the two rows in turn. A last pair has the rows' largest."""
        text = ".reg .b32 y<2>, t, most<2>; mov.b32 most0, 0; mov.b32 most1, 0; "
        for i in range(16):
            for j in range(2):
                text += f"cvt.rn.bf16x2.f32 y{j}, $sums{2 * i + 32 * j + 1}, $sums{2 * i + 32 * j}; "
            text += swiglu_text(f"$out{i}", "y0", "y1", self.gate)
            text += f"max.NaN.xorsign.abs.bf16x2 most{i % 2}, most{i % 2}, $out{i}; "
        text += "prmt.b32 t, most0, most1, 0x5410; prmt.b32 most0, most0, most1, 0x7632; "
        for lane in 1, 2:
            text += f"max.NaN.xorsign.abs.bf16x2 most0, most0, t; shfl.sync.bfly.b32 t, most0, {lane}, 31, -1; "
        text += "max.NaN.xorsign.abs.bf16x2 $out16, most0, t;"
        return simt.named_ptx(text, out=(jnp.int32,) * 17, sums=values)

    def _share(self, own: Sequence[Array], slot: Array, phase: Array) -> tuple[Array, ...]:
        text = ELECT + ".reg .b32 other, there, barrier, theirs<2>; "
        text += "mov.b32 other, %cluster_ctarank; xor.b32 other, other, 1; "
        text += "mapa.shared::cluster.u32 there, $mine, other; mapa.shared::cluster.u32 barrier, $barrier, other; "
        text += "@leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], 64; "
        text += "@$sends st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 "
        text += f"[there], {{$own0, $own{len(own) - 1}}}, [barrier]; "
        text += wait_text("$barrier", "$phase") + "ld.shared.v2.b32 {theirs0, theirs1}, [$mine]; "
        for i in range(len(own)):
            text += f"max.NaN.xorsign.abs.bf16x2 $out{i}, $own{i}, theirs{i}; "
        lane = simt.thread_id() & 31
        return simt.named_ptx(
            text,
            out=(jnp.int32,) * len(own),
            own=own,
            mine=self.maxima + 64 * slot + 8 * (lane >> 2),
            barrier=self.barriers + 8 * slot,
            phase=phase,
            sends=lane & 3 == 0,
        )

    def _round(self, words: Sequence[Array], largest: Array, item: Item, first: Array) -> None:
        """As `lanes.quantise` does."""
        width = self.values.shape[1]
        text = _QUAD + ".reg .b32 y<4>, scale, inverse; .reg .f32 v<2>; .reg .b16 h<8>; "
        for half in range(2):
            text += "mov.b32 t, $largest; " if half else "shl.b32 t, $largest, 16; "
            text += f"and.b32 t, t, 0x7FFF0000; max.NaN.f32 t, t, 0.0001; mul.rn.f32 scale, t, {1 / FP8_MAX}; "
            if self.gate.ue8m0:
                text += "add.s32 scale, scale, 0x7FFFFF; and.b32 scale, scale, 0x7F800000; "
                text += "sub.s32 inverse, 0x7F000000, scale; "
            divide = "mul.rn.f32 {0}, {0}, inverse; " if self.gate.ue8m0 else "div.full.f32 {0}, {0}, scale; "
            for j in range(8):
                text += f"shl.b32 v0, $words{2 * j + half}, 16; and.b32 v1, $words{2 * j + half}, 0xFFFF0000; "
                text += divide.format("v0") + divide.format("v1") + f"cvt.rn.satfinite.e4m3x2.f32 h{j}, v1, v0; "
            text += "".join(f"mov.b32 x{j}, {{h{2 * j}, h{2 * j + 1}}}; " for j in range(4)) + _TRADE
            for j in range(4):
                text += f"prmt.b32 y{j}, x{j % 2 * 2}, x{j % 2 * 2 + 1}, {0x7632 if j > 1 else 0x5410}; "
            text += f"@$real{half} st.global.v4.b32 [$values+{8 * half * width}], {{y0, y1, y2, y3}}; "
            text += f"and.pred wanted, $real{half}, $leads; @wanted st.global.b32 [$scales+{32 * half}], scale; "
        row, real = _rows(item, first)
        column = item.column + 16 * (simt.thread_id() & 3)
        simt.named_ptx(
            text,
            words=words,
            largest=largest,
            real=real,
            leads=column & (BLOCK - 1) == 0,
            values=self.values.at[row, pl.ds(column, 1)],
            scales=self.scales.at[column >> 7, pl.ds(row, 1)],
        )
