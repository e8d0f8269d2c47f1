"""The lightning indexer: logits, and the selection that they lead to."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import topk
from pallas_kernels.arrays import as_int32, check_shapes, map_tiles
from pallas_kernels.dispatch import Backend, choose
from pallas_kernels.formats import as_values
from pallas_kernels.indexer import gpu, reference, xla
from pallas_kernels.indexer.gather import GatherPlan
from pallas_kernels.paging import Pages

SCORE_BYTES = 2**30  # The most that `select` holds of scores at once.


def index_logits(
    q: Float[Array, "tokens heads dim"],
    keys: Float[Array, "entries dim"],
    key_scales: Float[Array, " entries"],
    weights: Float[Array, "tokens heads"],
    lengths: Int[Array, " tokens"],
    *,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Float[Array, "tokens entries"]:
    """`key_scales[s] * sum_h weights[t, h] * relu(q[t, h] . keys[s])`, undefined from column `lengths[t]` on."""
    lengths = as_int32("index_logits", "lengths", lengths)
    check_shapes(
        "index_logits",
        q=(q, "tokens heads dim"),
        keys=(keys, "entries dim"),
        key_scales=(key_scales, "entries"),
        weights=(weights, "tokens heads"),
        lengths=(lengths, "tokens"),
    )
    key_scales, weights = jnp.asarray(key_scales, jnp.float32), jnp.asarray(weights, jnp.float32)
    lengths = jnp.clip(lengths, 0, len(keys))
    match choose("indexer", backend, gpu.obstacle(q, keys)):
        case "gpu":
            return gpu.index_logits(q, keys, key_scales, weights, lengths, interpret=interpret)
        case "xla":
            return xla.index_logits(q, keys, key_scales, weights, lengths)
    return reference.index_logits(as_values(q), as_values(keys), key_scales, weights)


def select(
    q: Float[Array, "tokens heads dim"],
    keys: Float[Array, "rows dim"],
    key_scales: Float[Array, " rows"],
    weights: Float[Array, "tokens heads"],
    lengths: Int[Array, " tokens"],
    k: int,
    *,
    pages: Pages,
    plan: GatherPlan | None = None,
    backend: Backend = "auto",
) -> Int[Array, "tokens k"]:
    """`top_k` of `index_logits`, where each token scores the first `lengths[t]` entries of its own request.

    The requests that `plan` serves are scored in contiguous memory and the others in their pages, with equal results.
    """
    chosen = choose("indexer", backend, gpu.obstacle(q, keys, pages))
    if chosen == "xla":
        choose("topk", backend, "it is merged into the XLA indexer")
        # XLA gains nothing from the copy, and would make it at the page table's full width.
        return xla.select(q, keys, key_scales, weights, lengths, k, pages, plan if plan and plan.forced else None)
    if chosen == "reference":
        rows = pages.rows(jnp.arange(pages.capacity)[None])
        scores = reference.index_logits(as_values(q), as_values(keys[rows]), key_scales[rows], weights)
        return topk.top_k(scores, lengths, k, backend=backend)

    gathered = gpu.gather(keys, key_scales, plan, pages)

    def tile(per_token: tuple[Array, Array, Array, Array]) -> Array:
        q, weights, lengths, requests = per_token
        scores = gpu.index_logits(q, keys, key_scales, weights, lengths, replace(pages, requests=requests), gathered)
        return topk.top_k(scores, lengths, k, backend=backend)

    return map_tiles(tile, (q, weights, lengths, pages.requests), SCORE_BYTES // (4 * pages.capacity))
