"""DeepSeek-V4.1's indexer. One layer keeps the best blocks of entries, and later layers score only those."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.common.paging import Pages
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Format, Stored
from pallas_kernels.indexer import sm80, sm90
from pallas_kernels.two_level import gpu, reference, xla
from pallas_kernels.two_level.query import Blocks, Candidates, Query

__all__ = ["Blocks", "Candidates", "select_two_level"]

SELECT = Op(
    "two_level_indexer",
    Implementation("sm90", partial(gpu.select, sm90.index_logits), gpu.unsupported_reason),
    Implementation("sm80", partial(gpu.select, sm80.index_logits), gpu.unsupported_reason),
    Implementation("xla", xla.select),
    Implementation("reference", reference.select),
)


def select_two_level(
    q: Float[Array, "tokens heads dim"],
    keys: Stored,
    format: Format,
    weights: Float[Array, "tokens heads"],
    lengths: Int[Array, " tokens"],
    k: int,
    *,
    pages: Pages,
    blocks: Blocks | None = None,
    candidates: Candidates | None = None,
    backend: Backend = "auto",
) -> tuple[Int[Array, "tokens k"], Candidates | None]:
    """`indexer.select` on keys in `format`, and the candidates for later layers. `q` is rounded as keys are.

    With `blocks` alone it chooses from all entries, and finds the candidates. With both, it reads only those.
    """
    if blocks and (pages.size % blocks.size or (blocks.kept - 1) * blocks.size + 1 < k):
        raise ValueError(f"select_two_level: {blocks} must divide pages of {pages.size} and hold k={k} entries")
    q, keys, weights = lax.stop_gradient((q, keys, weights.astype(jnp.float32)))
    query = Query(q, weights, lengths, keys, pages, candidates, format, k, blocks)
    return SELECT(query, backend, backend=backend)
