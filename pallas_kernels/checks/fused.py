"""Cases for the fused ops, at the widths of V4-Flash. Only GPUs have their kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.checks.case import BFLOAT16_TOLERANCE, FP8_TOLERANCE, Case, in_stacks, normal
from pallas_kernels.checks.matmuls import Storage, activations, choices, matrices, rounds_inputs, size_in_bytes
from pallas_kernels.dispatch import Backend
from pallas_kernels.formats import Format, IndexKeys, QuantisedActivations, expand
from pallas_kernels.grouped_matmul.routed import sort_rows, through_experts
from pallas_kernels.hyper_connections import Mixer, Residual, Result, hc_pre
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.gated import GATED
from pallas_kernels.matmul.product import Normed, Product
from pallas_kernels.matmul.projections import project, project_and_round, project_in_parts
from pallas_kernels.routing import Rule, route
from pallas_kernels.routing.sums import ExpertSum
from pallas_kernels.rows import Gated, Merge, Norm, Pool, Rotate, Rows, SwiGlu

BF16 = jnp.dtype(jnp.bfloat16)
F32 = jnp.dtype(jnp.float32)
HIDDEN = 4096
EXPERT_WIDTH = 2048
HEAD_DIM = 512
STREAMS = 4
EPS = 1e-6


def _case(function: Callable, inputs: Any, weights: Any = None, tolerance: float = BFLOAT16_TOLERANCE) -> Case:
    args = jax.device_put(inputs), in_stacks(weights)
    return Case(function, args, tolerance, bytes=size_in_bytes((inputs, weights)))


def _rope(tokens: int) -> Rotate:
    angles = np.random.default_rng(0).uniform(0, 7, (tokens, 32)).astype(np.float32)
    return Rotate(jnp.asarray(np.cos(angles)), jnp.asarray(np.sin(angles)), interleaved=True, first=False)


def norm_case(tokens: int) -> Case:
    def function(x: Array, weight: Any, *, backend: Backend) -> Array:
        return Rows(x, backend).then(Norm(weight, EPS)).array()

    return _case(function, normal(0, (tokens, HIDDEN), BF16), normal(1, (HIDDEN,), F32))


def swiglu_case(tokens: int) -> Case:
    def function(both: Array, _: None, *, backend: Backend) -> Array:
        return Rows(SwiGlu(both, limit=2.0), backend).rounded(ue8m0=True).expand(F32)

    return _case(function, normal(0, (tokens, 2 * EXPERT_WIDTH), BF16), tolerance=FP8_TOLERANCE)


def rope_case(tokens: int) -> Case:
    def function(inputs: tuple, _: None, *, backend: Backend) -> Array:
        x, rope = inputs
        return Rows(x, backend).then(rope).array()

    return _case(function, (normal(0, (tokens, 8, HEAD_DIM), BF16), _rope(tokens)))


def index_queries_case(tokens: int) -> Case:
    def function(inputs: tuple, _: None, *, backend: Backend) -> Array:
        q, rope, weights = inputs
        layout = IndexKeys(128, fp8=True)
        return layout.decode(Rows(q, backend).then(rope).index_queries(layout, weights))

    inputs = normal(0, (tokens, 8, 128), BF16), _rope(tokens), normal(1, (tokens, 8), F32)
    return _case(function, inputs, tolerance=FP8_TOLERANCE)


def merge_case(tokens: int) -> Case:
    def function(merge: Merge, _: None, *, backend: Backend) -> Array:
        return Rows(merge, backend).array()

    return _case(function, Merge(normal(0, (3, tokens, 8, HEAD_DIM), BF16), normal(1, (3, tokens, 64), F32)))


def gated_case(tokens: int) -> Case:
    def function(inputs: tuple, biases: Any, *, backend: Backend) -> Array:
        values, gates, positions = inputs
        return Rows(Gated(values, gates, biases, positions), backend).array()

    values, gates = (normal(seed, (tokens, 2 * HEAD_DIM), F32) for seed in range(2))
    return _case(function, (values, gates, np.arange(tokens, dtype=np.int32)), normal(2, (4, 2 * HEAD_DIM), F32))


def cache_write_case(tokens: int, layout: Format) -> Case:
    """A compressor's: pooling, a norm and RoPE, into every other row of a pool."""

    def function(inputs: tuple, weight: Any, *, backend: Backend) -> Array:
        start, rope, pool, rows = inputs
        return layout.decode(Rows(start, backend).then(Norm(weight, EPS), rope).put(layout, pool, rows))

    rng = np.random.default_rng(0)
    groups = rng.integers(0, 200, (tokens, 8), np.int32)
    groups[0, :4] = -1
    start = Pool(normal(0, (200, 4 * layout.dim), F32), jnp.asarray(groups), spans=2, dtype=BF16)
    pool = tuple(jnp.zeros((2 * tokens, *part.shape), part.dtype) for part in layout.parts)
    rows = 1 + 2 * rng.permutation(tokens).astype(np.int32)
    return _case(function, (start, _rope(tokens), pool, rows), normal(2, (layout.dim,), F32), FP8_TOLERANCE)


def hyper_connections_case(tokens: int, late: bool = False, hidden: int = HIDDEN, active: int = 0) -> Case:
    """If `late`, the streams are collapsed by gates that are given. The result is a sum of `active` experts, if any."""

    def function(inputs: tuple, weights: tuple, *, backend: Backend) -> tuple:
        residual, gates = inputs
        mixer, norm = weights
        entry = hc_pre(residual, mixer, 20, norm, True, gates=gates, backend=backend)
        return entry.x, entry.post, entry.carry, entry.gates, entry.streams

    logits = STREAMS * (STREAMS + 2)
    scales = jnp.asarray([0.5, 0.7, 1.1], F32) * (STREAMS * hidden) ** -0.5
    mixer = Mixer(normal(2, (logits, STREAMS * hidden), F32), normal(3, (logits,), F32), scales, EPS, EPS)
    gates = normal(5, (tokens, STREAMS), F32) if late else None
    shares = normal(6, (tokens, STREAMS), F32), jax.nn.softmax(normal(7, (tokens, STREAMS, STREAMS), F32))
    shared = normal(1, (tokens, hidden), BF16)
    result: Result = shared
    if active:  # Only many tokens' rows are sorted by expert.
        order = np.random.default_rng(0).permutation(tokens * active).astype(np.int32)
        places = jnp.asarray(order.reshape(tokens, active)) if tokens > 64 else None
        rows = normal(8, (tokens * active, hidden), BF16)
        result = ExpertSum(rows, places, normal(9, (tokens, active), F32), shared)
    inputs = Residual(normal(0, (tokens, STREAMS, hidden), BF16), result, *shares), gates
    return _case(function, inputs, (mixer, Norm(normal(4, (hidden,), F32), EPS)))


def routing_case(tokens: int, experts: int, rule: Rule) -> Case:
    def function(inputs: tuple, bias: Any, *, backend: Backend) -> Array:
        logits, real = inputs
        chosen, weights = route(logits, real, rule, bias=bias, backend=backend)
        return (jax.nn.one_hot(chosen, experts + 1) * weights[..., None]).sum(1)

    real = (np.arange(tokens) != 1).astype(np.int32)
    return _case(function, (normal(0, (tokens, experts), F32), real), normal(1, (experts,), F32))


def projections_case(rows: int, outputs: int, quantised: Storage = "fp8") -> Case:
    """A product with a matrix of each type."""
    kinds: list[tuple[Storage, Any]] = [(quantised, BF16), (None, BF16), (None, F32)]

    def function(inputs: list, weights: list, *, backend: Backend) -> list[Array]:
        return project(list(map(Product, inputs, weights, (BF16, F32, F32))), backend)

    inputs = [activations(storage, BF16, rows, HIDDEN) for storage, _ in kinds]
    return _case(function, inputs, [matrices(*kind, (outputs, HIDDEN)) for kind in kinds])


def grouped_projection_case(rows: int, groups: int, storage: Storage = "fp8") -> Case:
    def function(x: Array, weight: Any, *, backend: Backend) -> list[Array]:
        return project([Product(x, weight, BF16, groups)], backend)

    return _case(function, normal(0, (rows, groups * HIDDEN), BF16), matrices(storage, BF16, (groups * 1024, HIDDEN)))


def projection_chain_case(rows: int) -> Case:
    """A product that starts with a norm and ends by rounding, and a router's in parts."""

    def function(x: Array, weights: tuple, *, backend: Backend) -> tuple:
        gains, matrix, router = weights
        normed = Rows(x, "xla").then(Norm(gains, EPS)).rounded(ue8m0=True)
        out, rounded = project_and_round(
            Product(normed, matrix, BF16, origin=Normed(x, gains, EPS, True)), True, backend
        )
        rounded = rounded or QuantisedActivations.of(out, ue8m0=True)
        return rounded.expand(F32), project_in_parts(Product(x, router, F32), backend).sum(0)

    weights = normal(1, (1024,), F32), matrices("fp8", BF16, (HIDDEN, 1024)), matrices(None, F32, (256, 1024))
    return _case(function, normal(0, (rows, 1024), BF16), weights, FP8_TOLERANCE)


def gated_matmul_case(storage: Storage, rows: int) -> Case:
    def function(x: QuantisedActivations, weights: list, *, backend: Backend) -> Array:
        gate = Gate(limit=10.0, ue8m0=True)
        if kernel := GATED.kernel(x, weights, gate, backend=backend):
            return kernel(x, weights, gate).expand(F32)
        gates, ups = project([Product(x, weight, BF16) for weight in weights], backend)
        return Rows(SwiGlu(gates, ups, gate.limit), backend).rounded(gate.ue8m0).expand(F32)

    both = matrices(storage, BF16, (2 * EXPERT_WIDTH, HIDDEN))
    weights = [jax.tree.map(lambda part, i=i: jnp.split(part, 2)[i], both) for i in range(2)]
    return _case(function, activations(storage, BF16, rows, HIDDEN), weights, FP8_TOLERANCE)


def routed_case(storage: Storage, tokens: int, active: int, experts: int) -> Case:
    def between(both: Array) -> Array | QuantisedActivations:
        rows = Rows(SwiGlu(both), "xla")
        return rows.rounded(ue8m0=True) if rounds_inputs(storage) else rows.array()

    def function(inputs: tuple, weights: tuple, *, backend: Backend) -> Array:
        x, chosen = inputs
        gate = Gate(None, ue8m0=True) if rounds_inputs(storage) else None
        return through_experts(x, chosen, weights[0], between, weights[1], backend, gate)

    inputs = activations(storage, BF16, tokens, HIDDEN), choices(tokens, active, experts)
    shapes = (experts, 2, EXPERT_WIDTH, HIDDEN), (experts, HIDDEN, EXPERT_WIDTH)
    weights = tuple(matrices(storage, BF16, shape) for shape in shapes)
    args = jax.device_put(inputs), in_stacks(weights)
    moved = size_in_bytes(weights) * len(np.unique(inputs[1])) / experts
    return Case(function, args, FP8_TOLERANCE if rounds_inputs(storage) else 2 * BFLOAT16_TOLERANCE, bytes=moved)


def sort_case(storage: Storage, tokens: int, active: int, experts: int) -> Case:
    """The order of one expert's rows is free, so it compares each choice's row, and whose that row is."""

    def function(inputs: tuple, _: None, *, backend: Backend) -> tuple:
        x, chosen = inputs
        rows, sizes, places = sort_rows(x, chosen, experts, backend)
        owners = (places[..., None] >= jnp.cumsum(sizes)).sum(-1)
        return expand(rows[places.ravel()], F32), sizes, owners

    inputs = activations(storage, BF16, tokens, HIDDEN), choices(tokens, active, experts)
    return _case(function, inputs, tolerance=0)
