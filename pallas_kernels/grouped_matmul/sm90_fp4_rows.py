"""Experts' rows as `sm90_fp4_streamed` wants them in shared memory, and the sort that puts them so.

Each expert's rows start on a multiple of 16, within which the four scales that a thread needs lie together. A line is
128 inputs of a row, swizzled, with its 32 words transposed from 4 x 8 to 8 x 4: a thread then finds its share of four
products in 16 bytes of weights, which have one scale.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import BLOCK, QuantisedActivations
from pallas_kernels.grouped_matmul.sm80_sort import find_places

ALIGN = 16
FEW_CHOICES = 4096  # Up to here each token's block counts them all for itself, which saves a launch.


class Lines(NamedTuple):
    values: Any  # [blocks of inputs, rows, BLOCK]
    scales: Any  # [blocks of inputs, rows]

    @staticmethod
    def spec(rows: int, inputs: int) -> "Lines":
        shape = inputs // BLOCK, rows
        return Lines(ShapeDtypeStruct((*shape, BLOCK), jnp.uint8), ShapeDtypeStruct(shape, jnp.float32))

    def write(self, row: Array, block: Array, chunk: Array, word: Array | int, words: list[Array], where: Any) -> None:
        """Words of a chunk, which holds words `chunk`, `chunk + 8` and so on of the block's inputs."""
        simt.write(self.values.at[block], BLOCK * row + 16 * (chunk ^ (row & 7)) + 4 * word, words, where)

    def write_scale(self, row: Array, block: Array, scale: Array, where: Array) -> None:
        place = (row & ~14) + 2 * (row & 6) + ((row >> 2) & 2)
        simt.write(self.scales, 4 * (block * self.scales.shape[1] + place), [scale], where)


def sort(x: QuantisedActivations, chosen: Array, experts: int, tile: int) -> tuple[Lines, Array, Array]:
    """The rows; each tile's expert, first row and rows, until one has none; and each choice's place, or -1.

    An expert's tiles are about equal, of up to `tile` rows. The last two tiles are always empty. Each has a fourth
    word, which is zero, for the matmul to count in.
    """
    tokens, active = chosen.shape
    rows = chosen.size
    most_tiles = min(rows, experts + rows // tile) + 2
    threads = round_up(experts, WARPGROUP * (2 if rows <= FEW_CHOICES else 1))
    blocks = x.shape[1] // BLOCK

    def expert_lines(x: Any, chosen: Ref, counted: Any, lines: Lines, tiles: Ref, places: Ref, scratch: Ref) -> None:
        token = lax.axis_index("block")
        thread = simt.thread_id()
        lane = thread & (WARP - 1)
        table = simt.shared_address(scratch)
        mine = [jnp.minimum((first + thread) >> 3, blocks - 1) for first in range(0, 8 * blocks, threads)]
        text = simt.address(4) + "".join(f"ld.global.nc.b32 ${i}, [at+{32 * i}]; " for i in range(4))
        row = x.values.at[token]
        chunks = [simt.ptx(text, row, BLOCK * block + 4 * (thread & 7), out=(jnp.int32,) * 4) for block in mine]
        scales = [x.scales[block, token] for block in mine]
        choice = token * active + jnp.minimum(lane, active - 1)
        own = chosen[choice]

        # Thread e finds where expert e's rows start, and what to add to `rank` for a place among them.
        if counted:
            rank = counted[1][choice]
            size = jnp.where(thread < experts, counted[0][jnp.minimum(thread, experts - 1)], 0)
            earlier = jnp.int32(0)
        else:
            text = ".reg .b32 same, lower; match.any.sync.b32 same, $1, -1; mov.b32 lower, %lanemask_lt; "
            (rank,) = simt.ptx(text + "and.b32 same, same, lower; popc.b32 $0, same;", own, out=(jnp.int32,))
            size, earlier = _count(chosen, table, experts, threads, token * active)
        padding = -size & (ALIGN - 1)
        before = _scan(padding if counted else size + padding, table + 4 * threads, threads)[0]
        simt.store_shared(table + 4 * thread, before + earlier)
        simt.sync_block()
        real = (own >= 0) & (own < experts)
        place = jnp.where(real, simt.load_shared(table + 4 * jnp.where(real, own, 0), jnp.int32)[0] + rank, -1)
        simt.write(places.at[token], 4 * thread, [place], thread < active)

        @pl.loop(0, active)
        def _(i: Array) -> None:
            row = simt.shuffle(place, i)
            for block, words, scale in zip(mine, chunks, scales, strict=True):
                lines.write(row, block, thread & 7, 0, list(words), row >= 0)
                lines.write_scale(row, block, scale, (row >= 0) & (thread & 7 == 0))

        @pl.when(token == 0)
        def _() -> None:
            start = _scan(size + padding, table + 4 * (threads + WARP), threads)[0] if counted else before
            cuts = lax.div(size + tile - 1, tile)
            first, used = _scan(cuts, table + 4 * (threads + 2 * WARP), threads)
            each = (lax.div(size - 1, jnp.maximum(cuts, 1)) + ALIGN) & -ALIGN

            @pl.loop(0, cuts)
            def _(i: Array) -> None:
                fields = [thread, start + i * each, jnp.minimum(size - i * each, each), jnp.int32(0)]
                simt.write(tiles, 16 * (first + i), fields, True)

            @pl.loop(used + thread, most_tiles, step=threads)
            def _(spare: Array) -> None:
                simt.write(tiles, 16 * spare, [jnp.int32(0)] * 4, True)

    lines = Lines.spec(round_up(rows + (ALIGN - 1) * min(rows, experts), ALIGN), x.shape[1])
    return launch(
        expert_lines,
        x,
        chosen.ravel(),
        find_places(chosen.ravel(), experts) if rows > FEW_CHOICES else (),
        out_type=(lines, ShapeDtypeStruct((most_tiles, 4), jnp.int32), ShapeDtypeStruct(chosen.shape, jnp.int32)),
        blocks=tokens,
        warpgroups=threads // WARPGROUP,
        scratch_types=[plgpu.SMEM((threads + 3 * WARP,), jnp.int32)],
    )


def _scan(value: Array, scratch: Array, threads: int) -> tuple[Array, Array]:
    """The sum over the block's earlier threads, and over all."""
    lane = simt.thread_id() & (WARP - 1)
    warp = simt.thread_id() >> 5
    through = simt.warp_cumsum(value)
    simt.store_shared(scratch + 4 * warp, through, where=lane == WARP - 1)
    simt.sync_block()
    (total,) = simt.load_shared(scratch + 4 * lane, jnp.int32)
    earlier, every = (simt.warp_reduce("add", jnp.where(lane < warps, total, 0)) for warps in (warp, threads // WARP))
    return earlier + through - value, every


def _count(chosen: Ref, counts: Array, experts: int, threads: int, first: Array) -> tuple[Array, ...]:
    """The choices of this thread's expert, and those before `first`. They are counted in the halves of a word."""
    loads = pl.cdiv(chosen.shape[0], threads)
    text = f".reg .pred real, earlier; .reg .b32 t, one, mine, e<{loads}>; .reg .b64 at; "
    text += "cvt.u64.u32 at, $thread; shl.b64 at, at, 2; add.s64 at, at, $chosen; "
    for i in range(loads):
        text += f"mov.b32 e{i}, -1; setp.lt.s32 real, $thread, {chosen.shape[0] - i * threads}; "
        text += f"@real ld.global.nc.b32 e{i}, [at+{4 * i * threads}]; "
    text += "mad.lo.s32 mine, $thread, 4, $counts; st.shared.b32 [mine], 0; barrier.sync 0; "
    for i in range(loads):
        text += f"add.s32 t, $thread, {i * threads}; setp.lt.s32 earlier, t, $first; "
        text += f"selp.b32 one, 0x10001, 1, earlier; setp.lt.u32 real, e{i}, {experts}; "
        text += f"mad.lo.s32 t, e{i}, 4, $counts; @real red.shared.add.s32 [t], one; "
    text += "barrier.sync 0; ld.shared.b32 t, [mine]; and.b32 $out0, t, 0xFFFF; shr.u32 $out1, t, 16;"
    return simt.named_ptx(text, (jnp.int32,) * 2, thread=simt.thread_id(), chosen=chosen, counts=counts, first=first)
