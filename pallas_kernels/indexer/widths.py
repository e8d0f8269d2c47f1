"""Bounds a selection's scores on a GPU, in tiles of tokens that are sized by the step's longest request.

A page table is as wide as the longest context, and tiles for that width would be needlessly small. So a step chooses
among a few widths. It does so on the device: with a loop among the choices, the host would wait to make them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.arrays import round_up

GROWTH = 8  # From one width to the next. Each compiles its own kernels.
LEAST_WIDTH = 256  # And a multiple of every page's size.


def _widths(tokens: int, widest: int, most_scores: int) -> list[int]:
    """The first takes all tokens at once."""
    narrowest = max(most_scores // tokens // LEAST_WIDTH, 1) * LEAST_WIDTH
    widths = [widest]
    while widths[0] > narrowest:
        widths.insert(0, max(round_up(widths[0] // GROWTH, LEAST_WIDTH), narrowest))
    return widths


def map_tiles_by_width(
    function: Callable[[int, Any], Any], per_token: Any, lengths: Array, widest: int, most_scores: int
) -> Any:
    """`map_tiles` of `function(width, tile)`, with a width that holds all `lengths`. It gives indices, or -1."""
    widths = _widths(len(lengths), widest, most_scores)
    branches = [partial(_unrolled, partial(function, width), most_scores // width) for width in widths]
    if len(branches) == 1:
        return branches[0](per_token)
    longest = lengths.max()
    return lax.switch(sum(jnp.int32(longest > width) for width in widths[:-1]), branches, per_token)


def _unrolled(function: Callable[[Any], Any], most: int, per_token: Any) -> Any:
    tokens = len(jax.tree.leaves(per_token)[0])
    tiles = -(-tokens // max(most, 1))
    if tiles == 1:
        return function(per_token)
    size = -(-tokens // tiles)

    @jax.jit
    def tile(start: Array, per_token: Any) -> tuple[Array, Any]:
        part = function(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), per_token))
        # XLA cannot know that this is false, so the next tile waits for this one and takes over its scores' memory.
        never = jax.tree.leaves(part)[0].ravel()[0] < -1
        return lax.optimization_barrier((jnp.minimum(start + size + never, tokens - size), part))

    def join(*parts: Array) -> Array:
        return jnp.concatenate([*parts[:-1], parts[-1][tiles * size - tokens :]])  # The last overlaps the one before.

    start = jnp.int32(0)
    parts = []
    for _ in range(tiles):
        start, part = tile(start, per_token)
        parts.append(part)
    return jax.tree.map(join, *parts)
