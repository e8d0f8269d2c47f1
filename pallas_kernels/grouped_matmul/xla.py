"""The grouped matmul as a loop over tiles, which reads only the weights of groups that have rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.arrays import contract, round_up
from pallas_kernels.grouped_matmul.tiles import cut


@jax.jit
def grouped_matmul(
    x: Float[Array, "rows inputs"], weights: Float[Array, "groups outputs inputs"], sizes: Int[Array, " groups"]
) -> Float[Array, "rows outputs"]:
    rows = len(x)
    tile = min(round_up(-(-rows // len(sizes)), 16), 512, rows)
    tiles = cut(sizes, rows, tile)

    def multiply(i: Array, out: Array) -> Array:
        # A tile runs on into later groups, whose own tiles then overwrite those rows.
        start = jnp.minimum(tiles.starts[i], rows - tile)
        product = contract("ri,oi->ro", lax.dynamic_slice_in_dim(x, start, tile), weights[tiles.groups[i]])
        earlier = start + jnp.arange(tile)[:, None] < tiles.starts[i]
        product = jnp.where(earlier, lax.dynamic_slice_in_dim(out, start, tile), product.astype(x.dtype))
        return lax.dynamic_update_slice_in_dim(out, product, start, 0)

    return lax.fori_loop(0, (tiles.counts > 0).sum(), multiply, jnp.zeros((rows, weights.shape[1]), x.dtype))
