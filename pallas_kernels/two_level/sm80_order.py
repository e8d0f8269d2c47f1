"""Puts each token's chosen blocks in rising order: in a bitmap of them, a block's place is the count of bits below."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from pallas_kernels.common import simt
from pallas_kernels.common.launch import launch
from pallas_kernels.common.simt import WARPGROUP, Ref
from pallas_kernels.topk.sm80_team import SUMS_WORDS, Team
from pallas_kernels.two_level.query import Candidates

MOST_BLOCKS = 2**18  # Their bits and counts take 64 KiB of shared memory.
THREADS = 256


def _count_bits(word: Array) -> Array:
    return simt.ptx("popc.b32 $0, $1;", word, out=(jnp.int32,), pure=True)[0]


@partial(jax.jit, static_argnames="most")
def list_blocks(older: Int[Array, "tokens kept-1"], counts: Int[Array, " tokens"], most: int) -> Candidates:
    """Those in `older`, and then the last of `counts[t]`, which is at most `most`."""
    tokens = len(older)
    kept = older.shape[1] + 1

    def order_blocks(older: Ref, counts: Ref, out: Ref, *smem: Ref) -> None:
        pairs, ordered, sums = map(simt.shared_address, smem)  # A pair is a word of bits, and the count of those below.
        token = lax.axis_index("block")
        thread = simt.thread_id()
        places = [first + thread for first in range(0, kept, THREADS)]
        blocks = [jnp.where(place < kept - 1, older[token, jnp.minimum(place, kept - 2)], -1) for place in places]
        count = counts[token]
        each = lax.div(count + 32 * THREADS - 1, 32 * THREADS)
        own = pairs + 8 * each * thread

        pl.loop(0, each)(lambda i: simt.store_shared(own + 8 * i, jnp.int32(0)))
        simt.sync_block()
        for block in blocks:
            simt.ptx("@$0 red.shared.or.b32 [$1], $2;", block >= 0, pairs + 8 * (block >> 5), 1 << (block & 31))
        simt.sync_block()

        def add(i: Array, total: Array) -> Array:
            return total + _count_bits(simt.load_shared(own + 8 * i, jnp.int32)[0])

        def number(i: Array, below: Array) -> Array:
            simt.store_shared(own + 8 * i + 4, below)
            return add(i, below)

        lax.fori_loop(0, each, number, Team(1, THREADS).sum_before(lax.fori_loop(0, each, add, jnp.int32(0)), sums))
        simt.sync_block()
        for block in blocks:
            bits, below = simt.load_shared(pairs + 8 * (jnp.maximum(block, 0) >> 5), jnp.int32, jnp.int32)
            place = below + _count_bits(bits & ~(-1 << (block & 31)))
            simt.store_shared(ordered + 4 * place, block, where=block >= 0)
        simt.sync_block()

        last = jnp.minimum(count, kept) - 1
        for place in places:
            (block,) = simt.load_shared(ordered + 4 * place, jnp.int32)
            block = jnp.where(place < last, block, jnp.where(place == last, count - 1, -1))
            simt.write(out.at[token], 4 * place, [block], place < kept)

    words = 2 * THREADS * pl.cdiv(most, 32 * THREADS), THREADS * pl.cdiv(kept, THREADS), SUMS_WORDS
    return launch(
        order_blocks,
        older,
        counts,
        out_type=jax.ShapeDtypeStruct((tokens, kept), jnp.int32),
        blocks=tokens,
        warpgroups=THREADS // WARPGROUP,
        scratch_types=[plgpu.SMEM((size,), jnp.int32) for size in words],
    )
