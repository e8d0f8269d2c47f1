"""The two warpgroups that each mix half of the values, and write their half of the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.simt import Ref
from pallas_kernels.rows import Rotate
from pallas_kernels.sparse_attention.sm90 import HEADS, in_any_lane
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
    EIGHT_ROWS,
    PROBS,
    SPARE_EIGHT_ROWS,
    Loop,
    Ring,
    arrive,
    each_step,
    lane,
    warp,
)


@dataclass
class Mixer:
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
        simt.ptx(text, matrix(ring.base), matrix(self.values(ring)))

    def apply_rope(self) -> None:
        simt.ptx("".join(rotate(f"out{96 + 2 * i}", f"out{97 + 2 * i}", i // 2) for i in range(16)))

    def values(self, ring: Ring) -> Array:
        return ring.tile + 4 * COLUMN * self.half

    def stage(self, item: Item, last: Ring) -> None:
        """The result goes by way of the values that it read last, so that each store is whole lines."""
        self.rescale(simt.load_shared(last.by_head(smem.FINAL), jnp.float32, jnp.float32))
        simt.sync_warpgroup()
        for column in range(4):
            if self.rope and column == 1:
                load_angles(self.rope, item.token)
            if self.rope and column == 3:
                pl.when(self.half == 1)(self.apply_rope)
            simt.ptx(to_pairs("out", 32 * column))
            move_column(self.values(last) + fragment_offset(), column * COLUMN, "pair", store=True)

    def load(self, tile: Array, rows: range, space: str = "shared") -> None:
        """The warp's staged rows, from the first, into four words each."""
        text = "bar.warp.sync -1; .reg .b32 at; "
        for i, row in enumerate(rows):
            text += f"xor.b32 at, $0, {16 * (i % 8)}; "
            text += f"ld.{space}.v4.b32 {vector('out', 4 * row, 4)}, [at+{i // 8 * EIGHT_ROWS + i % 8 * 128}]; "
        own = 4 * COLUMN * self.half + 2 * EIGHT_ROWS * warp() + COLUMN * (lane() >> 3) + 16 * (lane() & 7)
        simt.ptx(text, tile + own)

    def write(self, item: Item, last: Ring) -> None:
        self.load(last.tile, range(16))
        arrive(last.note(smem.FREE))
        self.store(item, 0, 16)

    def merge(self, item: Item, last: Ring) -> None:
        """With the pair's other block. Each writes half of a warp's heads."""
        other = 1 - item.split
        simt.ptx("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;")
        self.load(last.tile + EIGHT_ROWS * item.split, range(8))
        own = simt.load_shared(last.log_totals, jnp.float32, jnp.float32)
        text = ".reg .b32 at; barrier.cluster.wait; "
        text += "mapa.shared::cluster.u32 at, $logs, $other; ld.shared::cluster.v2.b32 {$out0, $out1}, [at]; "
        text += "mapa.shared::cluster.u32 at, $tile, $other; ld.shared::cluster.b32 at, [at]; "
        text += "mapa.shared::cluster.u32 $out2, at, $other;"
        places = {"logs": last.log_totals, "tile": last.base + smem.LAST_TILE}
        *theirs, tile = simt.named_ptx(text, (jnp.float32, jnp.float32, jnp.int32), other=other, **places)
        self.load(tile + EIGHT_ROWS * item.split, range(8, 16), "shared::cluster")
        excess = jnp.where(other == 1, theirs[0] - own[0], theirs[1] - own[1])
        shares = [lanes.reciprocal(1 + jnp.exp2(x)) for x in (excess, -excess)]

        text = ".reg .b32 a, b, x, y, share<2>; "
        for row in range(8):
            text += "".join(f"shfl.sync.idx.b32 share{i}, ${i}, {4 * row}, 31, -1; " for i in range(2))
            for word in range(4 * row, 4 * row + 4):
                text += unpack(f"out{word}") + "mul.f32 x, a, share0; mul.f32 y, b, share0; "
                text += unpack(f"out{32 + word}") + "fma.rn.f32 x, a, share1, x; fma.rn.f32 y, b, share1, y; "
                text += f"cvt.rn.bf16x2.f32 a, y, x; mov.b32 out{word}, a; "
        simt.ptx(text, *shares)
        self.store(item, 8 * item.split, 8)
        simt.ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")  # Shared memory must outlast those loads.

    def store(self, item: Item, first: Array | int, count: int) -> None:
        """Some of the warp's heads."""
        head = item.first_head + 16 * warp() + first
        text = simt.address(0) + ".reg .pred real; "
        for row in range(count):
            if self.items.heads % HEADS:
                text += f"setp.lt.s32 real, $2, {self.items.heads - row}; @real "
            text += f"st.global.cs.v4.b32 [at+{2 * DIM * row}], {vector('out', 4 * row, 4)}; "
        offset = 2 * DIM * head + DIM * self.half + 16 * lane()
        simt.ptx(text, self.out.at[0 if self.items.paired else item.split, item.token], offset, head)

    def step(self, state: Loop) -> Loop:
        ring = state.ring
        ring.wait_for_probs(smem.PROBS_FILLED)
        decays = simt.load_shared(ring.by_head(smem.DECAY), jnp.float32, jnp.float32)
        goes_on = in_any_lane(simt.load_shared(ring.note(smem.IS_LAST), jnp.int32)[0] == 0)
        pl.when(in_any_lane(decays[0] * decays[1] != 1))(partial(self.rescale, decays))
        self.multiply(ring)
        arrive(ring.base + smem.PROBS_FREE)
        arrive(ring.note(smem.FREE), goes_on)
        return Loop(goes_on, ring.slot, ring.after_probs().next())

    def work(self, index: Array, ring: Ring) -> Ring:
        simt.ptx("".join(f"mov.f32 out{i}, 0.0; " for i in range(128)))
        last, ring = each_step(self.step, ring)
        item = self.items[index]
        self.stage(item, last)
        is_paired = self.items.paired > 0 and self.items.is_paired(index)
        pl.when(is_paired)(partial(self.merge, item, last))
        pl.when(is_paired ^ True)(partial(self.write, item, last))
        return ring
