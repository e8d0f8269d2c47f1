"""How a persistent block walks through its items: some rows of one group, times some outputs."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common.tiles import ALIGN, Tiles

BAND = 8


class Item(NamedTuple):
    group: Array
    window: Array  # The first row copied.
    start: Array
    end: Array
    column: Array


class Walk(NamedTuple):
    outputs: int
    columns: int  # Outputs of an item.
    steps: int  # Of an item.
    blocks: int

    def each_item(self, tiles: Tiles, work: Callable[[Item, Array], None]) -> None:
        """Call `work(item, steps done)` until the tiles are empty."""
        column_tiles = pl.cdiv(self.outputs, self.columns)
        last = tiles.counts.shape[0] - 1

        def place(i: Array) -> tuple[Array, Array]:
            index = lax.axis_index("block") + i * self.blocks
            return lax.div(index, column_tiles), lax.rem(index, column_tiles) * self.columns

        def one(i: Array) -> Array:
            tile, column = place(i)
            group, start, count = (field[tile] for field in tiles)
            work(Item(group, pl.multiple_of(start & -ALIGN, ALIGN), start, start + count, column), i * self.steps)
            return i + 1

        def more(i: Array) -> Array:
            tile = place(i)[0]
            return (tile <= last) & (tiles.counts[jnp.minimum(tile, last)] > 0)

        lax.while_loop(more, one, jnp.int32(0))

    def each_dense_item(self, rows: int, tile: int, work: Callable[[Item, Array], None]) -> None:
        """The same for one group. Blocks go down a band of tiles first, so that a wave reads few rows and outputs."""
        across = pl.cdiv(self.outputs, self.columns)
        tiles = pl.cdiv(rows, tile)
        band = min(BAND, tiles)
        block = lax.axis_index("block")

        @pl.loop(0, lax.div(tiles * across + self.blocks - 1 - block, self.blocks))
        def _(i: Array) -> None:
            index = block + i * self.blocks
            first = lax.div(index, band * across) * band
            height = jnp.minimum(tiles - first, band) if tiles % band else band
            within = index - first * across
            start = (first + lax.rem(within, height)) * tile
            column = lax.div(within, height) * self.columns
            work(Item(jnp.int32(0), start, start, jnp.minimum(start + tile, rows), column), i * self.steps)
