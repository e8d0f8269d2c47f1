"""The Hopper kernels that end a product with SwiGLU and the rounding to FP8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.formats import FP8, Fp8SmallBlocks, MxFp4, QuantisedActivations
from pallas_kernels.grouped_matmul.routed import through_experts
from pallas_kernels.matmul.gate import Gate
from pallas_kernels.matmul.gated import GATED
from tests.kernels import stacked
from tests.kernels.backends import f64, lower_for_cuda, only_on_hopper
from tests.kernels.fused import assert_close, sigmoid
from tests.kernels.test_quantised_matmul import random_rows, random_weights


def swiglu(gate, up, limit):
    gate = np.minimum(gate, limit or np.inf)
    return gate * sigmoid(gate) * np.clip(up, -(limit or np.inf), limit or np.inf)


def scales_of(x, ue8m0):
    scales = np.maximum(np.abs(x.reshape(len(x), -1, 128)).max(-1), 1e-4) / 448
    return 2 ** np.ceil(np.log2(scales)) if ue8m0 else scales


def not_called(_):
    raise AssertionError("the kernel should have done it")


@only_on_hopper
@pytest.mark.parametrize(
    ("rows", "width", "inputs", "fp4", "gate"),
    [
        (65, 128, 128, False, Gate(None, True)),
        (701, 1408, 640, False, Gate(0.7, False)),
        (4500, 2048, 256, False, Gate(0.7, True)),
        (1100, 2048, 384, True, Gate(0.7, True)),
    ],
)
def test_dense(rows, width, inputs, fp4, gate):
    rng = np.random.default_rng(rows)
    x, exact_x = random_rows(rng, rows, inputs)
    matrices, exact = zip(*(random_weights(rng, (width, inputs), fp4) for _ in range(2)), strict=True)
    found = GATED.kernel(x, matrices, gate, backend="gpu")(x, matrices, gate)

    expected = swiglu(exact_x @ exact[0].T, exact_x @ exact[1].T, gate.limit)
    scales = f64(found.scales).T
    assert_close(f64(found.values) * scales.repeat(128, 1), expected, 6e-2)
    # A largest value next to a power of two may be rounded across it.
    assert np.isclose(scales, scales_of(expected, gate.ue8m0), rtol=3e-2).mean() > 0.98


@only_on_hopper
@pytest.mark.parametrize(("rows", "inputs"), [(100, 576), (2500, 512)])
def test_blocks_of_32(rows, inputs):
    rng = np.random.default_rng(rows)
    x, exact_x = random_rows(rng, rows, inputs)
    values = (100 * rng.uniform(-1, 1, (2, 1152, inputs))).astype(FP8)
    exponents = rng.integers(113, 118, (2, 1152 // 32, inputs // 32), np.uint8)
    exact = f64(values) * 2.0 ** (exponents - 127.0).repeat(32, 1).repeat(32, 2)
    matrices = jax.device_put(list(map(Fp8SmallBlocks, values, exponents)))
    gate = Gate(0.7, True)
    found = GATED.kernel(x, matrices, gate, backend="gpu")(x, matrices, gate)
    expected = swiglu(exact_x @ exact[0].T, exact_x @ exact[1].T, gate.limit)
    assert_close(f64(found.values) * f64(found.scales).T.repeat(128, 1), expected, 6e-2)


@only_on_hopper
@pytest.mark.parametrize(
    ("tokens", "active", "experts", "hidden", "width", "fp4", "op"),
    [
        (90, 1, 5, 3072, 256, True, "routed_matmul"),
        (256, 6, 64, 1024, 512, True, "routed_matmul"),
        (1300, 2, 300, 256, 256, True, "routed_matmul"),
        (150, 1, 2, 768, 2304, True, "routed_matmul"),
        (900, 6, 50, 512, 256, True, "routed_matmul"),
        (1500, 3, 6, 640, 384, True, "grouped_matmul"),
        (1500, 3, 6, 512, 1024, False, "grouped_matmul"),
        (40, 2, 8, 256, 128, False, "grouped_matmul"),
    ],
)
def test_experts(tokens, active, experts, hidden, width, fp4, op):
    """Some experts have no rows and some many tiles. A row's scales are far apart, and some rows are padding."""
    rng = np.random.default_rng(tokens)
    x, exact_x = random_rows(rng, tokens, hidden)
    spread = 2.0 ** rng.integers(-12, 1, x.scales.shape)
    spread[0] = 1  # Or a row's results could be under the least scale.
    x, exact_x = QuantisedActivations(x.values, x.scales * spread), exact_x * spread.T.repeat(128, 1)
    first, exact_first = random_weights(rng, (experts, 2, width, hidden), fp4)
    second, exact_second = random_weights(rng, (experts, hidden, width), fp4)
    odds = np.exp(2 * rng.normal(size=experts + 1))
    chosen = rng.choice(experts + 1, (tokens, active), p=odds / odds.sum())
    gate = Gate(0.7, True)

    @jax.jit
    def run(x, chosen, first, second):
        return through_experts(x, chosen, first, not_called, second, "gpu", gate)

    with dispatch.record() as choices:
        found = f64(run(x, chosen, first, second))
    assert choices[-1][:2] == (op, "gpu")
    for expert in np.unique(chosen[chosen < experts]):
        token, slot = np.nonzero(chosen == expert)
        inner = swiglu(*(exact_x[token] @ matrix.T for matrix in exact_first[expert]), gate.limit)
        assert_close(found[token, slot], inner @ exact_second[expert].T, 7e-2)
    run(x, np.full_like(chosen, experts), first, second).block_until_ready()  # An idle rank.


@only_on_hopper
@pytest.mark.parametrize("tokens", [40, 100, 256])
def test_every_fp4_code_under_scales_far_apart(tokens):
    """The first product makes each token's own channel 32, so the second gives a column of its matrix, exactly."""
    rng = np.random.default_rng(0)
    ones = np.stack([np.eye(256, dtype=np.uint8) * 2] * 2)[None]
    exponents = np.broadcast_to(np.array([127 + 5, 127], np.uint8)[:, None, None], (1, 2, 256, 8))
    first = MxFp4(ones[..., 0::2] | ones[..., 1::2] << 4, exponents)
    codes = rng.integers(0, 16, (1, 256, 256), np.uint8)
    second = MxFp4(codes[..., 0::2] | codes[..., 1::2] << 4, rng.integers(120 - 14, 121, (1, 256, 8), np.uint8))
    channels = rng.permutation(256)[:tokens]
    x = QuantisedActivations(jnp.eye(256, dtype=FP8)[channels], jnp.ones((2, tokens)))
    matrices = jax.device_put((first, second))
    found = through_experts(
        x, jnp.zeros((tokens, 1), int), matrices[0], not_called, matrices[1], "gpu", Gate(None, True)
    )
    np.testing.assert_array_equal(f64(found[:, 0]), 32 * f64(second.expand(jnp.float32))[0].T[channels])


@pytest.mark.parametrize(
    ("kind", "tokens", "kernel"), [("fp4", 40, "routed_matmul_streamed"), ("fp8", 400, "grouped_scaled_matmul")]
)
def test_experts_lower_with_no_kernel_for_swiglu(kind, tokens, kernel):
    op = stacked.experts(kind, tokens, 4, 2, 256, 256)
    with dispatch.assume("h100"):
        text = lower_for_cuda(op.function, op.inputs, op.weights)
    assert kernel in text and "SwiGlu" not in text
