"""Sparse attention over plain rows, with gradients. The backward pass needs only its inputs and results."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.transforms import alike, opaque
from pallas_kernels.dispatch import Backend, gpu
from pallas_kernels.rows import Rows
from pallas_kernels.sparse_attention.implementations import ATTEND, ATTEND_WITH_LSE, BACKWARD
from pallas_kernels.sparse_attention.source import Source

type Results = tuple[Array, Any]  # The output, and the log-sum-exp if it is asked for.


class Options(NamedTuple):
    scale: float
    value_dim: int
    with_lse: bool
    backend: Backend
    interpret: bool = False


def attend(options: Options, q: Array, source: Source, sink: Array | None) -> Results:
    """`source` has indices and no pages. The log-sum-exp of nothing is about -1e30."""
    if options.backend == "reference":
        return _run(options, q, source, sink)
    return _attend(options, *alike((q, source, sink)))


def _run(options: Options, q: Array, source: Source, sink: Array | None) -> Results:
    op = ATTEND_WITH_LSE if options.with_lse else ATTEND
    found = op(
        q, [source], sink, options.scale, options.value_dim, backend=options.backend, interpret=options.interpret
    )
    if options.with_lse:
        return found
    return Rows(found, "xla" if options.interpret else options.backend).array(), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, q: Array, source: Source, sink: Array | None) -> Results:
    return opaque(partial(_run, options), q, source, sink)


def _forward(options: Options, q: Array, source: Source, sink: Array | None) -> tuple[Results, tuple]:
    out, lse = _attend(options._replace(with_lse=True), q, source, sink)
    return (out, lse if options.with_lse else None), (q, source, sink, out, lse)


def _backward(options: Options, saved: tuple, cotangents: Results) -> tuple:
    q, source, sink, out, lse = saved
    d_out, d_lse = cotangents
    # A score's gradient is its probability times: that probability's gradient, less `delta`.
    delta = (out.astype(jnp.float32) * d_out).sum(2)
    if d_lse is not None:
        delta -= d_lse
    has_no_kernel = options.backend == "gpu" and not gpu().is_hopper
    kernel = partial(BACKWARD, backend="xla" if has_no_kernel else options.backend, interpret=options.interpret)
    d_q, d_rows = opaque(lambda *arrays: kernel(*arrays, options.scale), q, source, lse, d_out, delta)
    d_sink = None if sink is None else -(jnp.exp(sink - lse) * delta).sum(0)
    return d_q, replace(source, rows=d_rows.astype(source.rows.dtype), indices=None, lengths=None), d_sink


_attend.defvjp(_forward, _backward)
