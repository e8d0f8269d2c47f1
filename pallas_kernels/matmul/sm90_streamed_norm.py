"""With very few rows, each block of the streamed matmul normalises and rounds them while its first weights arrive.

A thread takes the same inputs of every row. The results stay in shared memory: a swizzled tile for each line of the
weights, and then those lines' scales.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import lanes, simt
from pallas_kernels.common.lanes import WARP
from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul.product import Normed

MOST_ROWS = 4
WARPS = 8
WIDTH = 8  # Inputs of a thread.
TILE_BYTES = 8 * BLOCK
SCALE_BYTES = 8 * 4  # Of a line.
MEET = f"barrier.sync 8, {WARPS * WARP};"  # For the warps that multiply.


def fits(normed: Normed) -> bool:
    return normed.shape[1] <= WARPS * WARP * WIDTH


def shared_bytes(normed: Normed) -> int:
    """One more tile holds the scales, and then each warp's sums of squares."""
    return (normed.shape[1] // BLOCK + 1) * TILE_BYTES


@dataclass
class NormedRows:
    normed: Any  # Of refs.
    shared: Array

    def line(self, line: Array) -> tuple[Array, Array]:
        """The addresses of its tile and of its scales."""
        scales = self.shared + self.normed.shape[1] // BLOCK * TILE_BYTES
        return self.shared + line * TILE_BYTES, scales + line * SCALE_BYTES

    def load(self) -> None:
        rows, inputs = self.normed.shape
        first = lax.min(simt.thread_id() * WIDTH, inputs - WIDTH)
        self.gains = lanes.load(self.normed.weight, first, WIDTH)
        self.values = [lanes.load(self.normed.x, row * inputs + first, WIDTH) for row in range(rows)]

    def store(self) -> None:
        inputs = self.normed.shape[1]
        thread = simt.thread_id()
        busy = thread < inputs // WIDTH
        sums = self.shared + shared_bytes(self.normed) - 4 * WARPS * MOST_ROWS
        for row, values in enumerate(self.values):
            squares = jnp.where(busy, reduce(lax.add, map(lax.square, values)), 0.0)
            place = sums + 4 * (WARPS * row + (thread >> 5))
            simt.store_shared(place, lanes.across(lax.add, squares, WARP), where=thread & WARP - 1 == 0)
        simt.ptx(MEET)
        tile, scales = self.line(thread >> 4)
        for row, values in enumerate(self.values):
            parts = (x for half in (0, 16) for x in simt.load_shared(sums + 4 * WARPS * row + half, *[jnp.float32] * 4))
            factor = lax.rsqrt(reduce(lax.add, parts) * (1 / inputs) + self.normed.eps)
            values = lanes.to_bfloat16([x * factor * gain for x, gain in zip(values, self.gains, strict=True)])
            words, scale = lanes.quantise(values, BLOCK, self.normed.ue8m0)
            simt.store_shared(tile + row * BLOCK + (WIDTH * (thread & 15) ^ 16 * row), *words, where=busy)
            simt.store_shared(scales + 4 * row, scale, where=busy & (thread & 15 == 0))
        simt.ptx("fence.proxy.async.shared::cta; " + MEET)
