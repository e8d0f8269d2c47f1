"""The back end of a drafter that guesses a block of tokens at once."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from dsa_jax.attention.paged import PagedAttention
from dsa_jax.kv_cache.specs import Cache, SlidingWindow
from pallas_kernels.rows import Rotate, Rows
from pallas_kernels.sparse_attention import Source


class BlockAttention(PagedAttention):
    """Each request has `batch.width` tokens. All read the window before the first, and each other. Nothing is kept."""

    def attend(  # type: ignore[override]
        self,
        q: Rows,
        *,
        scale: float,
        value_dim: int,
        window: tuple[Cache[SlidingWindow], Rows],
        sink: Any = None,
        out_rope: Rotate | None = None,
        **no_entries: None,
    ) -> Rows:
        cache, rows = window
        kind = cache.kind
        (ring,) = self.caches[cache]
        (block,) = rows.encode(kind.format)
        context_plan = self.per_step(("context", kind.lookback, kind.block_rows), lambda: self._context(kind))
        block_plan = self.per_step("block", self._block)
        sources = [Source(ring, kind.format, *context_plan), Source(block, kind.format, *block_plan)]
        return self._attend(q, sources, out_rope, sink, scale=scale, value_dim=value_dim)

    def _context(self, kind: SlidingWindow) -> tuple[Int[Array, "tokens lookback"], Int[Array, " tokens"]]:
        batch = self.batch
        positions = batch.starts[:, None] + jnp.arange(-kind.lookback, 0)
        rows = batch.slots[:, None] * kind.block_rows + positions % kind.block_rows
        return jnp.where(positions >= 0, rows, -1)[batch.requests], jnp.where(self.real, kind.lookback, 0)

    def _block(self) -> tuple[Int[Array, "tokens width"], Int[Array, " tokens"]]:
        width = self.batch.width
        return self.batch.requests[:, None] * width + jnp.arange(width), jnp.where(self.real, width, 0)
