"""Experts' rows as `sm90_fp4_streamed` wants them in shared memory, and the sort that puts them so, in one launch.

Each expert's rows start on a multiple of 8. A line is 128 inputs of a row, swizzled, with its 32 words transposed from
4 x 8 to 8 x 4: a thread then finds its share of four products in 16 bytes of weights, which have one scale.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import simt
from pallas_kernels.common.arrays import round_up
from pallas_kernels.common.lanes import WARP
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.common.tiles import ALIGN, Tiles
from pallas_kernels.formats import BLOCK, QuantisedActivations

STEP = 2 * BLOCK  # Inputs.
TILE = 56  # The most rows that meet the weights together.
MOST_EXPERTS = 1024
MOST_ROWS = 8192  # Every block reads all the choices.


class Lines(NamedTuple):
    values: Any  # [steps, eights of rows, 2, 8, BLOCK]
    scales: Any  # [steps, eights of rows, 2, 8]

    @staticmethod
    def spec(rows: int, inputs: int) -> "Lines":
        shape = inputs // STEP, rows // ALIGN, 2, ALIGN
        return Lines(ShapeDtypeStruct((*shape, BLOCK), jnp.uint8), ShapeDtypeStruct(shape, jnp.float32))

    def write(self, row: Array, block: Array, chunk: Array, word: Array | int, words: list[Array], where: Any) -> None:
        """Words of a chunk, which holds words `chunk`, `chunk + 8` and so on of the block's inputs."""
        simt.write(self.values, BLOCK * self._line(row, block) + 16 * (chunk ^ (row & 7)) + 4 * word, words, where)

    def write_scale(self, row: Array, block: Array, scale: Array, where: Array) -> None:
        simt.write(self.scales, 4 * self._line(row, block), [scale], where)

    def _line(self, row: Array, block: Array) -> Array:
        return ((block >> 1) * self.scales.shape[1] + (row >> 3)) * 16 + (block & 1) * 8 + (row & 7)


@partial(jax.jit, static_argnames="experts")
def sort(x: QuantisedActivations, chosen: Array, experts: int) -> tuple[Lines, Tiles, Array]:
    """Also gives each choice's place, or -1 if it is no expert. Each token's block counts all choices for itself."""
    tokens, active = chosen.shape
    rows = chosen.size
    most_tiles = min(rows, experts + rows // TILE)
    threads = max(2 * WARPGROUP, round_up(experts, WARPGROUP))
    blocks = x.shape[1] // BLOCK

    def expert_lines(x: Any, chosen: Ref, lines: Lines, tiles: Tiles, places: Ref, scratch: Ref) -> None:
        token = lax.axis_index("block")
        thread = simt.thread_id()
        lane = thread & (WARP - 1)
        counts = simt.shared_address(scratch)
        warp_totals = counts + 4 * threads
        mine = [jnp.minimum((first + thread) >> 3, blocks - 1) for first in range(0, 8 * blocks, threads)]
        text = simt.address(4) + "".join(f"ld.global.nc.b32 ${i}, [at+{32 * i}]; " for i in range(4))
        row = x.values.at[token]
        chunks = [simt.ptx(text, row, BLOCK * block + 4 * (thread & 7), out=(jnp.int32,) * 4) for block in mine]
        scales = [x.scales[block, token] for block in mine]
        own = chosen[token * active + jnp.minimum(lane, active - 1)]

        _count(chosen, counts, experts, threads, token * active)
        (found,) = simt.load_shared(counts + 4 * thread, jnp.int32)
        size = found & 0xFFFF
        cuts = lax.div(size + TILE - 1, TILE)
        both = (cuts << 16) + ((size + ALIGN - 1) & -ALIGN)
        through = simt.warp_cumsum(both)
        simt.store_shared(warp_totals + 4 * (thread >> 5), through, where=lane == WARP - 1)
        simt.sync_block()
        (total,) = simt.load_shared(warp_totals + 4 * lane, jnp.int32)
        before = simt.warp_reduce("add", jnp.where(lane < thread >> 5, total, 0)) + through - both
        simt.store_shared(counts + 4 * thread, (before & 0xFFFF) + (found >> 16))
        simt.sync_block()

        real = (own >= 0) & (own < experts)
        (place,) = simt.load_shared(counts + 4 * jnp.where(real, own, 0), jnp.int32)
        text = ".reg .b32 same, lower; match.any.sync.b32 same, $1, -1; mov.b32 lower, %lanemask_lt; "
        (repeats,) = simt.ptx(text + "and.b32 same, same, lower; popc.b32 $0, same;", own, out=(jnp.int32,))
        place = jnp.where(real, place + repeats, -1)
        simt.write(places.at[token], 4 * thread, [place], thread < active)

        @pl.loop(0, active)
        def _(i: Array) -> None:
            row = simt.shuffle(place, i)
            for block, words, scale in zip(mine, chunks, scales, strict=True):
                lines.write(row, block, thread & 7, 0, list(words), row >= 0)
                lines.write_scale(row, block, scale, (row >= 0) & (thread & 7 == 0))

        @pl.when(token == 0)
        def _() -> None:
            used = simt.warp_reduce("add", jnp.where(lane < threads // WARP, total, 0)) >> 16
            for first in range(0, most_tiles, threads):
                spare = used + first + thread
                simt.write(tiles.counts, 4 * spare, [jnp.int32(0)], spare < most_tiles)
            each = (lax.div(size - 1, jnp.maximum(cuts, 1)) + ALIGN) & -ALIGN

            @pl.loop(0, cuts)
            def _(i: Array) -> None:
                fields = thread, (before & 0xFFFF) + i * each, jnp.minimum(size - i * each, each)
                for ref, value in zip(tiles, fields, strict=True):
                    simt.write(ref, 4 * ((before >> 16) + i), [value], True)

    lines = Lines.spec(round_up(rows + (ALIGN - 1) * min(rows, experts), ALIGN), x.shape[1])
    tiles = Tiles(*[ShapeDtypeStruct((most_tiles,), jnp.int32)] * 3)  # type: ignore[list-item]
    return launch(
        expert_lines,
        x,
        chosen.ravel(),
        out_type=(lines, tiles, ShapeDtypeStruct(chosen.shape, jnp.int32)),
        blocks=tokens,
        warpgroups=threads // WARPGROUP,
        scratch_types=[plgpu.SMEM((threads + WARP,), jnp.int32)],
    )


def _count(chosen: Ref, counts: Array, experts: int, threads: int, first: Array) -> None:
    """Each expert's choices, and in the upper half of the word those before `first`."""
    thread = simt.thread_id()
    loads = pl.cdiv(chosen.shape[0], threads)
    text = ".reg .pred real, earlier; .reg .b32 t, one; .reg .b64 at; "
    text += f".reg .b32 e<{loads}>; cvt.u64.u32 at, $thread; shl.b64 at, at, 2; add.s64 at, at, $chosen; "
    for i in range(loads):
        text += f"mov.b32 e{i}, -1; setp.lt.s32 real, $thread, {chosen.shape[0] - i * threads}; "
        text += f"@real ld.global.nc.b32 e{i}, [at+{4 * i * threads}]; "
    text += "mad.lo.s32 t, $thread, 4, $counts; st.shared.b32 [t], 0; barrier.sync 0; "
    for i in range(loads):
        text += (
            f"add.s32 t, $thread, {i * threads}; setp.lt.s32 earlier, t, $first; selp.b32 one, 0x10001, 1, earlier; "
        )
        text += (
            f"setp.lt.u32 real, e{i}, {experts}; mad.lo.s32 t, e{i}, 4, $counts; @real red.shared.add.s32 [t], one; "
        )
    simt.named_ptx(text + "barrier.sync 0;", thread=thread, chosen=chosen, counts=counts, first=first)
