"""Widens listed pages of quantised rows to bfloat16. Eight threads take a row."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.dispatch import multiprocessors
from pallas_kernels.formats import Format
from pallas_kernels.sparse_attention import sm90_widen

ROWS = WARPGROUP // 8
RESIDENT = 12  # Blocks on a multiprocessor.


@partial(jax.jit, static_argnames=("layout", "page_size"))
def unpack(pool: Array, layout: Format, page_size: int, pages: Array, used: Array) -> Array:
    """The rows of the first `used[0]` of `pages`, except negative ones. The rest of the result is undefined."""
    rows = len(pages) * page_size
    blocks = min(pl.cdiv(rows, ROWS), RESIDENT * multiprocessors())

    def unpack_entries(pool: Ref, pages: Ref, used: Ref, out: Ref) -> None:
        chunk = simt.thread_id() & 7

        @pl.loop(ROWS * lax.axis_index("block") + (simt.thread_id() >> 3), used[0] * page_size, step=ROWS * blocks)
        def _(row: Array) -> None:
            in_pool = pages[lax.div(row, page_size)] * page_size + lax.rem(row, page_size)
            loaded = sm90_widen.load(pool, layout, in_pool, chunk)
            for group in range(layout.dim // 64):
                simt.write(
                    out.at[row], 128 * group + 16 * chunk, sm90_widen.widen(layout, loaded, chunk, group), in_pool >= 0
                )

    out_type = jax.ShapeDtypeStruct((rows, layout.dim), jnp.bfloat16)
    return launch(unpack_entries, pool, pages, used, out_type=out_type, blocks=blocks)
