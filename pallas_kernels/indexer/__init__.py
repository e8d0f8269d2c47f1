"""The lightning indexer: logits, and the selection that they lead to."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.arrays import as_int32, check_shapes
from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.common.paging import Pages
from pallas_kernels.common.transforms import alike, opaque
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import as_values
from pallas_kernels.indexer import gpu, reference, selection, sm80, sm90, tpu, xla
from pallas_kernels.indexer.gather import GatherPlan
from pallas_kernels.indexer.selection import SCORE_BYTES, Selection

__all__ = ["SCORE_BYTES", "index_logits", "select"]


def _reference_logits(q: Array, keys: Array, key_scales: Array, weights: Array, _: Array) -> Array:
    return reference.index_logits(as_values(q), as_values(keys), key_scales, weights)


LOGITS = Op(
    "indexer",
    Implementation("sm90", sm90.index_logits, lambda q, keys, *_: gpu.unsupported_reason(q, keys), interpretable=True),
    Implementation("sm80", sm80.index_logits, lambda q, keys, *_: gpu.unsupported_reason(q, keys)),
    Implementation("tpu", tpu.index_logits, lambda q, *_: tpu.unsupported_reason(q), interpretable=True),
    Implementation("xla", xla.index_logits),
    Implementation("reference", _reference_logits),
)
SELECT = Op(
    "indexer",
    Implementation("sm90", selection.on_sm90, lambda s: gpu.unsupported_reason(s.q, s.keys, s.pages)),
    Implementation("sm80", selection.on_sm80, lambda s: gpu.unsupported_reason(s.q, s.keys, s.pages)),
    Implementation("tpu", selection.on_tpu, lambda s: tpu.unsupported_reason(s.q, s.pages)),
    Implementation("xla", selection.in_xla),
    Implementation("reference", selection.by_definition),
)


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
    """`key_scales[s] * sum_h weights[t, h] * relu(q[t, h] . keys[s])`, undefined from column `lengths[t]` on.

    Those columns pass no gradient. A gradient has its argument's type, so E4M3 queries and keys get coarse ones.
    """
    lengths = as_int32("index_logits", "lengths", lengths)
    check_shapes(
        "index_logits",
        q=(q, "tokens heads dim"),
        keys=(keys, "entries dim"),
        key_scales=(key_scales, "entries"),
        weights=(weights, "tokens heads"),
        lengths=(lengths, "tokens"),
    )
    key_scales = jnp.asarray(key_scales, jnp.float32)
    weights = jnp.asarray(weights, jnp.float32)
    lengths = jnp.clip(lengths, 0, len(keys))
    if backend == "reference":
        logits = LOGITS(q, keys, key_scales, weights, lengths, backend=backend)
        return jnp.where(jnp.arange(len(keys)) < lengths[:, None], logits, lax.stop_gradient(logits))
    kernel = partial(LOGITS, backend=backend, interpret=interpret)
    return _logits(kernel, *alike((jnp.asarray(q), jnp.asarray(keys), key_scales, weights, lengths)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logits(kernel: Callable[..., Array], *args: Array) -> Array:
    return opaque(kernel, *args)


_logits.defvjp(
    lambda kernel, *args: (opaque(kernel, *args), args),
    lambda _, args, d_logits: (*opaque(xla.backward, *args, d_logits), None),
)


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
    q, keys, key_scales, weights = lax.stop_gradient((q, keys, key_scales, weights))
    return SELECT(Selection(q, keys, key_scales, weights, lengths, k, pages, plan, backend), backend=backend)
