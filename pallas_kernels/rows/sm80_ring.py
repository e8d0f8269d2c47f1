"""`ring.slide` in one launch, which touches only the rings in use. A block moves one of their rows."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.formats import Format, Stored

KEPT = -1
UNUSED = -2
UNIT = 8  # Bytes, to which FP8 rows are aligned.


def moves_whole_words(layout: Format) -> bool:
    return len(layout.parts) == 1 and layout.row_bytes % UNIT == 0


def _copy(source: Ref, target: Ref) -> None:
    row_bytes = source.shape[0] * source.dtype.itemsize
    offsets = [start + UNIT * simt.thread_id() for start in range(0, row_bytes, UNIT * WARPGROUP)]
    text = simt.address(2) + "ld.global.v2.b32 {$0, $1}, [at];"
    loaded = [simt.ptx(text, source, jnp.minimum(at, row_bytes - UNIT), out=(jnp.int32,) * 2) for at in offsets]
    for at, words in zip(offsets, loaded, strict=True):
        simt.write(target, at, words, at < row_bytes)


@jax.jit
def slide(joined: Stored, pool: Stored, first: Array, tokens: Array) -> tuple[Stored, Stored]:
    """`joined` has the chunk's rows, after room for the rings. Those of this layer begin at row `first` of the pool."""

    def rows_slide(first: Ref, tokens: Ref, joined: Ref, pool: Ref) -> None:
        row = lax.axis_index("block")
        token = tokens[row]
        in_pool = pool.at[first[...] + row]
        pl.when(token != UNUSED)(lambda: _copy(in_pool, joined.at[row]))
        pl.when(token >= 0)(lambda: _copy(joined.at[tokens.shape[0] + token], in_pool))

    rows, rings = launch(rows_slide, first, tokens, out_type=[], blocks=len(tokens), in_place=[*joined, *pool])
    return (rows,), (rings,)
