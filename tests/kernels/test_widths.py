"""Tiles of tokens that are sized by the step's longest request."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.indexer.widths import map_tiles_by_width

TOKENS = 37
WIDEST = 2**14
MOST_SCORES = 10 * WIDEST


@jax.jit
def tiled(lengths):
    def describe(width, numbers):
        return numbers, jnp.full_like(numbers, width), jnp.full_like(numbers, len(numbers))

    return map_tiles_by_width(describe, jnp.arange(TOKENS), lengths, WIDEST, MOST_SCORES)


@pytest.mark.parametrize(("longest", "width", "tile"), [(0, 4352, 37), (4352, 4352, 37), (4353, WIDEST, 10)])
def test_a_step_takes_the_narrowest_width_that_holds_it(longest, width, tile):
    numbers, widths, tiles = tiled(np.where(np.arange(TOKENS) == 5, longest, 0))
    assert numbers.tolist() == list(range(TOKENS))
    assert set(widths.tolist()) == {width} and set(tiles.tolist()) == {tile}


def test_no_width_has_a_loop_for_the_host_to_test():
    assert "while" not in tiled.lower(np.zeros(TOKENS, np.int32)).as_text()
