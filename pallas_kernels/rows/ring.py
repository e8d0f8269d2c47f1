"""A chunk's sliding windows. It can be longer than a ring, so it reads the old rings joined with its own rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.common.implementations import FusedOp, Implementation
from pallas_kernels.formats import Format, Stored, put
from pallas_kernels.rows import Rows, sm80_ring
from pallas_kernels.rows.sm80_ring import KEPT, UNUSED

SLIDE = FusedOp("rows", Implementation("sm80", sm80_ring.slide, when=sm80_ring.moves_whole_words))


class Slide(NamedTuple):
    """In rows of one layer's rings."""

    write: Int[Array, " tokens"]  # Where each token's row stays. Row 0 is the spare one.
    tokens: Int[Array, " rows"]  # The reverse: the token whose row replaces this one, or `KEPT` or `UNUSED`.

    @staticmethod
    def of(write: Int[Array, " tokens"], used: Bool[Array, " rows"]) -> "Slide":
        """`used` marks the rings of the chunk's requests."""
        tokens = jnp.where(used, KEPT, UNUSED)
        return Slide(write, tokens.at[jnp.where(write == 0, len(used), write)].set(jnp.arange(len(write)), mode="drop"))

    def joined_rows(self) -> Int[Array, " rows+tokens"]:
        """The numbers of the rows that `slide` joins, with -1 for those that it leaves undefined."""
        defined = jnp.concatenate([self.tokens != UNUSED, jnp.ones(len(self.write), bool)])
        return jnp.where(defined, jnp.arange(len(defined)), -1)


def slide(rows: Rows, layout: Format, pool: Stored, layer: Array | int, plan: Slide) -> tuple[Stored, Stored]:
    """Returns the layer's used rings as they were, joined with a row for each token; and the updated pool."""
    size = len(plan.tokens)
    first = layer * size
    if kernel := SLIDE.kernel(layout, backend=rows.backend):
        return kernel(rows.encode(layout, after=size), pool, jnp.int32(first), plan.tokens)

    old = [lax.dynamic_slice_in_dim(part, first, size) for part in pool]
    joined = tuple(jnp.concatenate(pair) for pair in zip(old, rows.encode(layout), strict=True))
    # Unless the reading plainly comes before the writing, XLA copies the pool.
    joined, pool = lax.optimization_barrier((joined, pool))
    write = jnp.where(plan.write == 0, 0, plan.write + first)
    return joined, put(pool, write, tuple(part[size:] for part in joined))
