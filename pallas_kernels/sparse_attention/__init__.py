"""Attention over rows chosen for each token, with one key-value head."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from pallas_kernels.common.arrays import as_int32, check_shapes
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Plain
from pallas_kernels.rows import Rotate, Rows
from pallas_kernels.sparse_attention import gradients
from pallas_kernels.sparse_attention.implementations import ATTEND, ATTEND_ROTATED
from pallas_kernels.sparse_attention.source import Source


def sparse_attention(
    q: Float[Array, "tokens heads dim"],
    kv: Float[Array, "rows dim"],
    indices: Int[Array, "tokens k"],
    *,
    scale: float,
    value_dim: int,
    sink: Float[Array, " heads"] | None = None,
    return_lse: bool = False,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Any:
    """Each token attends to the rows `indices[t]` of `kv`, whose first `value_dim` channels are the values.

    An index outside `kv`, like -1, is padding. `sink` is a logit that joins the softmax's denominator. A token that
    reads nothing gets zeros. The result is [tokens, heads, value_dim]. With `return_lse` the logarithm of that
    denominator follows it, as float32 [tokens, heads]. Both have gradients for `q`, `kv` and `sink`.
    """
    indices = as_int32("sparse_attention", "indices", indices)
    check_shapes(
        "sparse_attention",
        q=(q, "tokens heads dim"),
        kv=(kv, "rows dim"),
        indices=(indices, "tokens k"),
        sink=(sink, "heads"),
    )
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, kv)):
        raise ValueError(f"sparse_attention: q and kv must hold floats, not {q.dtype} and {kv.dtype}")
    if isinstance(scale, Tracer):
        raise ValueError("sparse_attention: scale must be known when the call is traced; pass a Python float")
    if not 0 < value_dim <= kv.shape[1]:
        raise ValueError(f"sparse_attention: value_dim must be from 1 to dim={kv.shape[1]}, not {value_dim}")
    lengths = jnp.full(len(q), indices.shape[1], jnp.int32)
    source = Source(jnp.asarray(kv), Plain(kv.shape[1], kv.dtype), indices, lengths)
    if sink is not None:
        sink = jnp.asarray(sink, jnp.float32)
    options = gradients.Options(float(scale), value_dim, return_lse, backend, interpret)
    out, lse = gradients.attend(options, jnp.asarray(q), source, sink)
    return (out, jnp.where(lse < -1e29, -jnp.inf, lse)) if return_lse else out


def attend(q: Float[Array, "tokens heads dim"] | Rows, sources: Sequence[Source], **options: Any) -> Array:
    return attend_rows(q, sources, **options).array()


def attend_rows(
    q: Float[Array, "tokens heads dim"] | Rows,
    sources: Sequence[Source],
    *,
    scale: float,
    value_dim: int,
    sink: Float[Array, " heads"] | StackSlice | None = None,
    out_rope: Rotate | None = None,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Rows:
    """`sparse_attention` over several sources, paged or not and in any row format, under one softmax; then `out_rope`.

    The GPU kernel may leave partial results, which are merged along with whatever is done to them next.
    """
    if sink is not None and not isinstance(sink, StackSlice):
        sink = jnp.asarray(sink, jnp.float32)
    others = sources, sink, float(scale), value_dim
    if isinstance(q, Rows):
        if not interpret and (kernel := ATTEND_ROTATED.kernel(q, out_rope, *others, backend=backend)):
            return Rows(kernel(q, out_rope, *others), backend)
        q = q.array()
    found = ATTEND(q, *others, backend=backend, interpret=interpret)
    return Rows(found, "xla" if interpret else backend).then(out_rope)
