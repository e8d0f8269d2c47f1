"""Exact top-k of each row's first columns."""

import operator

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.arrays import as_int32, check_shapes
from pallas_kernels.common.implementations import Implementation, Op
from pallas_kernels.common.transforms import opaque
from pallas_kernels.dispatch import Backend
from pallas_kernels.topk import reference, sm80, tpu, xla

TOP_K = Op(
    "topk",
    Implementation("sm80", sm80.top_k, sm80.unsupported_reason),
    Implementation("tpu", tpu.top_k, tpu.unsupported_reason, interpretable=True),
    Implementation("xla", xla.top_k),
    Implementation("reference", reference.top_k),
)


def top_k(
    scores: Float[Array, "tokens entries"],
    lengths: Int[Array, " tokens"],
    k: int,
    *,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Int[Array, "tokens k"]:
    """The columns of the best `k` of each row's first `lengths[t]` scores, then -1 as padding.

    The lowest column wins a tie, -0.0 equals 0.0 and NaN counts as -inf. The order is free, but the same on every run.
    """
    lengths = as_int32("top_k", "lengths", lengths)
    k = operator.index(k)
    check_shapes("top_k", scores=(scores, "tokens entries"), lengths=(lengths, "tokens"))
    if k < 1:
        raise ValueError(f"top_k: k must be at least 1, not {k}")
    scores = lax.stop_gradient(jnp.asarray(scores, jnp.float32))  # Indices carry none, and no kernel has a rule.
    return opaque(lambda *args: TOP_K(*args, k, backend=backend, interpret=interpret), scores, lengths)
