"""Cuts groups of rows into tiles that each belong to one group."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Tiles(NamedTuple):
    """Tiles in order of group, then empty ones up to the most that the rows could need."""

    groups: Int[Array, " tiles"]
    starts: Int[Array, " tiles"]
    counts: Int[Array, " tiles"]


def cut(sizes: Int[Array, " groups"], rows: int, tile: int) -> Tiles:
    tiles = -(-sizes // tile)
    tile_ends, row_ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    index = jnp.arange(min(rows, rows // tile + len(sizes)))
    groups = jnp.minimum((index[:, None] >= tile_ends).sum(1), len(sizes) - 1)
    starts = (row_ends - sizes)[groups] + (index - (tile_ends - tiles)[groups]) * tile
    return Tiles(groups, starts, jnp.clip(jnp.minimum(row_ends[groups], rows) - starts, 0, tile))
