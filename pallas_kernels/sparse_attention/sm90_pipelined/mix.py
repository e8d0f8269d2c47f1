"""The two warpgroups that each mix half of the values, and write their half of the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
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
    move_column,
    rotate,
    to_pairs,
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
        simt.ptx(text, ring.base >> 4, self.values(ring) >> 4)

    def apply_rope(self) -> None:
        simt.ptx("".join(rotate(f"out{96 + 2 * i}", f"out{97 + 2 * i}", i // 2) for i in range(16)))

    def values(self, ring: Ring) -> Array:
        return ring.tile + 4 * COLUMN * self.half

    def write(self, item: Item, last: Ring) -> None:
        """By way of the values that it read last, so that each store is whole lines."""
        self.rescale(simt.load_shared(last.by_head(smem.FINAL), jnp.float32, jnp.float32))
        simt.sync_warpgroup()
        for column in range(4):
            if self.rope and column == 1:
                load_angles(self.rope, item.token)
            if self.rope and column == 3:
                pl.when(self.half == 1)(self.apply_rope)
            simt.ptx(to_pairs("out", 32 * column))
            move_column(self.values(last) + fragment_offset(), column * COLUMN, "pair", store=True)

        text = "bar.warp.sync -1; .reg .b32 at; "
        for row in range(16):
            text += f"xor.b32 at, $0, {16 * (row % 8)}; "
            text += f"ld.shared.v4.b32 {vector('out', 4 * row, 4)}, [at+{row // 8 * EIGHT_ROWS + row % 8 * 128}]; "
        simt.ptx(text, self.values(last) + 2 * EIGHT_ROWS * warp() + COLUMN * (lane() >> 3) + 16 * (lane() & 7))
        arrive(last.note(smem.FREE))

        head = item.first_head + 16 * warp()
        text = simt.address(0) + ".reg .pred real; "
        for row in range(16):
            if self.items.heads % HEADS:
                text += f"setp.lt.s32 real, $2, {self.items.heads - row}; @real "
            text += f"st.global.cs.v4.b32 [at+{2 * DIM * row}], {vector('out', 4 * row, 4)}; "
        offset = 2 * DIM * head + DIM * self.half + 16 * lane()
        simt.ptx(text, self.out.at[item.split, item.token], offset, head)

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
        self.write(self.items[index], last)
        return ring
