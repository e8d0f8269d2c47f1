"""What only the portable matmul takes. The other matmul tests reach it under `DSA_JAX_GPU`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.gpus import PORTABLE_SCRATCH_BYTES
from pallas_kernels.grouped_matmul import sm80_routed
from pallas_kernels.matmul import matmul, sm80
from pallas_kernels.matmul.sm80_shapes import choose_tiling
from pallas_kernels.weight_only import Int4
from tests.kernels import stacked, test_quantised_matmul
from tests.kernels.backends import f64, needs_gpu
from tests.kernels.test_decoded_matmul import AWQ, assert_rows_close, random_weights, rows_for
from tests.kernels.test_quantised_matmul import random_rows


def operands(rng, kind, rows, shape):
    """The rows and the matrices, each as stored and as values."""
    if kind in ("fp8", "fp4"):
        return *random_rows(rng, rows, shape[-1]), *test_quantised_matmul.random_weights(rng, shape, kind == "fp4")
    return *rows_for(rng, kind, rows, shape[-1]), *random_weights(rng, shape, kind)


@needs_gpu
@pytest.mark.parametrize("kind", ["fp8", "fp4", "fp8_32", "nvfp4", Int4(96, "float16", zero_points=True)], ids=repr)
def test_matrices_that_end_within_a_block(kind):
    x, exact_x, weight, exact = operands(np.random.default_rng(0), kind, 11, (144, 288))
    assert_rows_close(sm80.matmul(x, weight), exact_x @ exact.T)


@needs_gpu
@pytest.mark.parametrize(("kind", "experts"), [("nvfp4", 8), (AWQ, 100), ("fp8_32", 100), ("fp4", 8)], ids=repr)
def test_one_expert_with_many_tiles_among_idle_ones(kind, experts):
    rng = np.random.default_rng(0)
    x, exact_x, weights, exact = operands(rng, kind, 30, (experts, 160, 512))
    chosen = rng.choice([1, 4, experts - 1, experts], 90, p=[0.7, 0.1, 0.1, 0.1])
    found = sm80_routed.multiply(x, weights, jnp.asarray(chosen))
    rows = np.flatnonzero(chosen < experts)
    assert_rows_close(found[rows], np.array([exact[chosen[row]] @ exact_x[row // 3] for row in rows]))


@needs_gpu
@pytest.mark.parametrize("kind", ["fp8", "fp4"])
@pytest.mark.parametrize("power", [-60, 30])
def test_scales_far_from_one(kind, power):
    x, exact_x, weight, exact = operands(np.random.default_rng(0), kind, 8, (128, 256))
    scales = f64(weight.scales) + power if kind == "fp4" else f64(weight.scales) * 2.0**power
    weight = type(weight)(weight.values, scales.astype(weight.scales.dtype))
    assert_rows_close(sm80.matmul(x, weight), exact_x @ exact.T * 2.0**power)


@pytest.mark.parametrize("card", ["a100", "rtx4090"])
def test_every_shape_has_a_tiling_that_fits(card):
    reserved = 4 * (sm80_routed.MOST_ROWS + 2)
    kinds = "bf16", "fp8", "fp4", "nvfp4", Int4(32)
    with dispatch.assume(card):
        for kind, inputs, rows, groups in itertools.product(kinds, (288, 7168), (1, 50, 2048), (1, 16)):
            x = stacked.activations(kind if card == "rtx4090" else "bf16", rows, inputs)
            tiling = choose_tiling(x, stacked.matrices(kind, 4096, inputs), rows, groups, reserved)
            assert tiling.shared_bytes + reserved <= PORTABLE_SCRATCH_BYTES
            assert inputs % tiling.shape.depth == 0


@pytest.mark.parametrize(
    ("card", "operand"),
    [("a100", "bf16"), ("rtx4090", "f8E4M3FN"), pytest.param("b200", "bf16", marks=pytest.mark.ci)],
)
def test_rows_stay_in_fp8_only_for_fp8_tensor_cores(card, operand):
    op = stacked.dense("fp8", 8, 64, 128)
    with dispatch.assume(card):
        text = jax.jit(matmul).trace(op.inputs, op.weights).lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "@mosaic_gpu" in line)
    assert f"tensor<8x128x{operand}>" in call
