"""Every op that has weights, as `function(inputs, weights)`, for tests that put the weights in stacks.

Arrays that may hold anything are given as shapes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import hyper_connections
from pallas_kernels.common.stacks import StackSlice
from pallas_kernels.formats import FP8, Plain, QuantisedActivations
from pallas_kernels.grouped_matmul import grouped_matmul
from pallas_kernels.grouped_matmul.routed import through_experts
from pallas_kernels.matmul import matmul
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.gated import GATED
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.projections import project
from pallas_kernels.routing import Rule, route
from pallas_kernels.routing.sums import ExpertSum
from pallas_kernels.rows import Gated, Norm, Rows, SwiGlu
from pallas_kernels.sparse_attention import Source, attend
from pallas_kernels.storage import as_matrix, layout

BF16 = jnp.dtype(jnp.bfloat16)
F32 = jnp.dtype(jnp.float32)
PLAIN = {"bf16": BF16, "f32": F32}


class Op(NamedTuple):
    function: Callable
    inputs: Any
    weights: Any


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def matrices(kind, *shape):
    if kind in PLAIN:
        return spec(PLAIN[kind], *shape)
    return as_matrix(kind, *(spec(dtype, *part) for part, dtype in layout(kind, shape)))


def rounds(kind):
    return kind in ("fp8", "fp8_32", "fp4")


def activations(kind, rows, inputs):
    """What matrices of `kind` multiply."""
    if rounds(kind):
        return QuantisedActivations(spec(FP8, rows, inputs), spec(F32, -(-inputs // 128), rows))
    return spec(BF16, rows, inputs)


def stacked(weights, layers):
    return jax.tree.map(lambda x: spec(x.dtype, layers, *x.shape), weights)


def layer_of(stacks, layer):
    return jax.tree.map(lambda stack: StackSlice(stack, layer), stacks)


def over_layers(function):
    """`function` on every layer of stacks, in a loop."""

    def looped(inputs, stacks):
        layers = jnp.arange(len(jax.tree.leaves(stacks)[0]))
        return lax.map(lambda layer: function(inputs, layer_of(stacks, layer)), layers)

    return looped


def dense(kind, rows, outputs, inputs, **how):
    def function(x, weight):
        return matmul(x, weight, **how)

    return Op(function, activations(kind, rows, inputs), matrices(kind, outputs, inputs))


def projections(kinds, rows, outputs, inputs):
    def function(xs, weights):
        dtypes = [F32 if kind in PLAIN else BF16 for kind in kinds]
        return project([Product(*each) for each in zip(xs, weights, dtypes, strict=True)])

    xs = [activations(kind, rows, inputs) for kind in kinds]
    return Op(function, xs, [matrices(kind, outputs, inputs) for kind in kinds])


def grouped_projection(rows, groups, outputs, inputs, kind="fp8"):
    def function(x, weight):
        return project([Product(x, weight, BF16, groups)])

    return Op(function, spec(BF16, rows, groups * inputs), matrices(kind, outputs, inputs))


def gate_and_up(kind, rows, width, inputs):
    def function(x, weights):
        gate = Gate(10.0, True)
        return GATED.kernel(x, weights, gate, backend="gpu")(x, weights, gate)

    return Op(function, activations(kind, rows, inputs), [matrices(kind, width, inputs)] * 2)


def grouped(kind, rows, shape, **how):
    def function(inputs, weights):
        x, sizes = inputs
        return grouped_matmul(x, weights, sizes, **how)

    owners = np.random.default_rng(0).integers(0, shape[0], rows)
    sizes = np.bincount(owners, minlength=shape[0]).astype(np.int32)
    return Op(function, (activations(kind, rows, shape[-1]), sizes), matrices(kind, *shape))


def experts(kind, tokens, count, active, hidden, inner):
    def between(both):
        rows = Rows(SwiGlu(both), "auto")
        return rows.rounded(True) if rounds(kind) else rows.array()

    def function(inputs, weights):
        return through_experts(
            *inputs, weights[0], between, weights[1], gate=Gate(None, True) if rounds(kind) else None
        )

    chosen = np.random.default_rng(0).random((tokens, count)).argsort()[:, :active].astype(np.int32)
    weights = matrices(kind, count, 2, inner, hidden), matrices(kind, count, hidden, inner)
    return Op(function, (activations(kind, tokens, hidden), chosen), weights)


def norm(tokens, dim):
    def function(x, weight):
        return Rows(x, "auto").then(Norm(weight, 1e-6)).array()

    return Op(function, spec(BF16, tokens, dim), spec(F32, dim))


def gated(tokens, ratio, dim):
    def function(inputs, biases):
        values, gates, positions = inputs
        return Rows(Gated(values, gates, biases, positions), "auto").array()

    inputs = spec(F32, tokens, dim), spec(F32, tokens, dim), np.arange(tokens, dtype=np.int32)
    return Op(function, inputs, spec(F32, ratio, dim))


def hyper_connection(tokens, hidden, active=0):
    def function(residual, weights):
        mixer, norm = weights
        entry = hyper_connections.hc_pre(residual, mixer, 20, norm, True)
        return entry.x, entry.post, entry.carry, entry.streams

    mixer = hyper_connections.Mixer(spec(F32, 24, 4 * hidden), spec(F32, 24), spec(F32, 3), 1e-6, 1e-6)
    result = spec(BF16, tokens, hidden)
    if active:
        choices = spec(jnp.int32, tokens, active), spec(F32, tokens, active)
        result = ExpertSum(spec(BF16, tokens * active, hidden), *choices, result)
    shapes = spec(BF16, tokens, 4, hidden), result, spec(F32, tokens, 4), spec(F32, tokens, 4, 4)
    return Op(function, hyper_connections.Residual(*shapes), (mixer, Norm(spec(F32, hidden), 1e-6)))


def routing(tokens, count, rule=Rule(6, "sqrtsoftplus", True, 1.5)):  # noqa: B008
    def function(inputs, bias):
        return route(*inputs, rule, bias=bias)

    return Op(function, (spec(F32, tokens, count), np.ones(tokens, np.int32)), spec(F32, count))


def attention(tokens, heads, dim, k, **how):
    def function(inputs, sink):
        q, source = inputs
        return attend(q, [source], scale=dim**-0.5, value_dim=min(dim, 512), sink=sink, **how)

    indices = np.random.default_rng(0).integers(0, 256, (tokens, k), np.int32)
    source = Source(spec(BF16, 256, dim), Plain(dim, BF16), indices, np.full(tokens, k, np.int32))
    return Op(function, (spec(BF16, tokens, heads, dim), source), spec(F32, heads))
