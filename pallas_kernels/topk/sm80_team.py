"""The threads that work on one row: a block, or a cluster of blocks."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common import simt

SUMS_WORDS = 34  # Of shared memory, for `sum_before`: each warp's, the block's, and the earlier blocks'.
_REMOTE = ".reg .b32 at; mapa.shared::cluster.u32 at, $1, $2;"


@dataclass(frozen=True)
class Team:
    blocks: int
    threads: int  # In each block.
    halvings: Array | int = 0  # A short row needs only the first blocks. No barrier waits for those that have left.

    @property
    def full_size(self) -> int:
        return self.blocks * self.threads

    @property
    def active(self) -> Array | int:
        return self.blocks >> self.halvings

    @property
    def size(self) -> Array | int:
        return self.full_size >> self.halvings

    def divide(self, count: Array) -> Array:
        """By the size."""
        return count >> (self.full_size.bit_length() - 1 - self.halvings)

    def block(self) -> Array:
        if self.blocks == 1:
            return jnp.int32(0)
        return simt.ptx("mov.u32 $0, %cluster_ctarank;", out=(jnp.int32,), pure=True)[0]

    def member(self) -> Array:
        return self.block() * self.threads + simt.thread_id()

    def sync(self) -> None:
        """A barrier, after which every member sees all that the others wrote."""
        self._barrier("barrier.cluster.arrive; barrier.cluster.wait;")

    def share(self) -> None:
        """A quicker one, for what each block wrote to its own shared memory."""
        fence = "fence.release.sync_restrict::shared::cta.cluster;"
        self._barrier(f"{fence} barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def stop_reading(self, where: Array) -> None:
        """Tells the other blocks that this one has read the last of their shared memory."""
        if self.blocks > 1:
            simt.ptx("@$0 barrier.cluster.arrive.relaxed;", where)

    def leave(self) -> None:
        """A block's shared memory must outlast the others' reads. This ends the barrier that `stop_reading` began."""
        if self.blocks > 1:
            simt.ptx("barrier.cluster.wait;")

    def in_one_warp(self, read: Callable[[Array], None]) -> None:
        """`read(lane)`, and then the block's barrier. Each warp that reads from many blocks costs 60 ns."""
        pl.when(simt.thread_id() < 32)(lambda: read(simt.thread_id()))
        simt.sync_block()

    def load(self, block: Array | int, address: Array, where: Array | bool = True) -> Array:
        """From the shared memory of any block of a cluster, or else zero."""
        text = f"{_REMOTE} mov.b32 $0, 0; @$3 ld.shared::cluster.b32 $0, [at];"
        return simt.ptx(text, address, block, where, out=(jnp.int32,))[0]

    def store(self, block: Array, address: Array, value: Array, where: Array | bool = True) -> None:
        if self.blocks == 1:
            simt.store_shared(address, value, where=where)
        else:
            simt.ptx(f"{_REMOTE} @$0 st.shared::cluster.b32 [at], $3;", where, address, block, value)

    def clear_sums(self, sums: Array) -> None:
        if self.blocks > 1:
            simt.store_shared(sums + 4 * 32, jnp.int32(0), where=simt.thread_id() == 0)

    def sum_before(self, count: Array, sums: Array) -> Array:
        """The sum of `count` over the earlier members. It needs `clear_sums` and a barrier first."""
        warp = simt.thread_id() >> 5
        lane = simt.thread_id() & 31
        of_block = sums + 4 * 32
        of_earlier_blocks = of_block + 4

        def add_earlier_blocks(block: Array) -> None:
            theirs = self.load(jnp.minimum(block, self.block()), of_block, where=block < self.block())
            simt.store_shared(of_earlier_blocks, simt.warp_reduce("add", theirs))

        through = simt.warp_cumsum(count)
        simt.store_shared(sums + 4 * warp, through, where=lane == 31)
        if self.blocks > 1:
            simt.ptx("@$0 red.shared.add.u32 [$1], $2;", lane == 31, of_block, through)
        self.share()
        earlier = simt.warp_reduce("add", jnp.where(lane < warp, simt.load_shared(sums + 4 * lane, jnp.int32)[0], 0))
        if self.blocks > 1:
            self.in_one_warp(add_earlier_blocks)
            earlier += simt.load_shared(of_earlier_blocks, jnp.int32)[0]
        return earlier + through - count

    def _barrier(self, in_a_cluster: str) -> None:
        if self.blocks == 1:
            simt.sync_block()
        else:
            simt.ptx(in_a_cluster)
