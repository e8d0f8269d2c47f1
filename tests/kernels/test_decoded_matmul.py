"""The dense and the grouped matmul with int8, int4, NVFP4, and FP8 by output or in blocks of 32, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.formats import FP8, Fp8SmallBlocks, QuantisedActivations
from pallas_kernels.grouped_matmul import grouped_matmul
from pallas_kernels.matmul import matmul, xla
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.projections import project
from pallas_kernels.weight_only import Fp8Channels, Int4, Int4Groups, Int8Channels, NvFp4
from tests.kernels import stacked
from tests.kernels.backends import f64, lower_for_cuda, needs_gpu, relative_error
from tests.kernels.test_quantised_matmul import E2M1, random_rows
from tests.support.marks import slow

AWQ = Int4(128, "float16", zero_points=True)
KINDS = ["int8", "fp8_channel", "nvfp4", "fp8_32", AWQ, Int4(32), Int4(0, "float32", zero_points=True)]
kinds = pytest.mark.parametrize("kind", KINDS, ids=[*KINDS[:4], "awq", "w4a16", "int4_channel"])
on_gpu = pytest.param({"backend": "gpu"}, id="gpu", marks=needs_gpu)
large = pytest.mark.parametrize("how", [slow({"backend": "xla"}, id="xla"), on_gpu])


def paired(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def random_weights(rng, shape, kind):
    """As stored, and their values."""
    *lead, outputs, inputs = shape
    codes = rng.integers(0, 16, shape)
    by_output = rng.uniform(1e-4, 1e-3, (*lead, outputs, 1)).astype(np.float32)
    fp8 = (100 * rng.uniform(-1, 1, shape)).astype(FP8)
    if kind == "int8":
        values = rng.integers(-128, 128, shape, np.int8)
        return Int8Channels(values, by_output), values * f64(by_output)
    if kind == "fp8_channel":
        return Fp8Channels(fp8, by_output), f64(fp8) * by_output
    if kind == "fp8_32":
        exponents = rng.integers(115, 121, (*lead, -(-outputs // 32), inputs // 32), np.uint8)
        scales = 2.0 ** (exponents - 127.0).repeat(32, -1).repeat(32, -2)[..., :outputs, :]
        return Fp8SmallBlocks(fp8, exponents), f64(fp8) * scales
    if kind == "nvfp4":
        scales = rng.integers(0, 127, (*lead, outputs, inputs // 16), np.uint8)  # Subnormals too.
        factors = rng.uniform(1e-4, 1e-3, (*lead, 1, 1)).astype(np.float32)
        return NvFp4(paired(codes), scales, factors), E2M1[codes] * f64(scales.view(FP8)).repeat(16, -1) * factors
    group = kind.group or inputs
    scales = rng.uniform(1e-3, 1e-2, (*lead, outputs, inputs // group)).astype(jnp.dtype(kind.scale_dtype))
    zeros = rng.integers(0, 16, scales.shape) if kind.zero_points else np.full(scales.shape, 8)
    stored = Int4Groups(paired(codes), scales, paired(zeros.mT).mT if kind.zero_points else None, kind)
    return stored, (codes - zeros.repeat(group, -1)) * f64(scales).repeat(group, -1)


def rows_for(rng, kind, rows, inputs):
    if kind == "fp8_32":
        return random_rows(rng, rows, inputs)
    x = rng.normal(size=(rows, inputs)).astype(jnp.bfloat16)
    return jnp.asarray(x), f64(x)


def assert_rows_close(found, expected):
    """The weights and the result are each rounded to bfloat16, and so are int4's scales."""
    assert found.dtype == jnp.bfloat16
    errors = np.linalg.norm(f64(found)[: len(expected)] - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 5e-3


@kinds
def test_float32_rows_round_nothing(kind, monkeypatch):
    monkeypatch.setattr(xla, "TILE_VALUES", 2**15)  # Two whole tiles and a short one.
    rng = np.random.default_rng(0)
    x, (weight, exact) = rng.normal(size=(5, 256)).astype(np.float32), random_weights(rng, (304, 256), kind)
    assert relative_error(matmul(x, weight, backend="xla"), x @ exact.T) < 1e-6


@large
@kinds
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 576, 1664), (40, 256, 512), (1100, 4160, 256)])
def test_dense(how, kind, rows, outputs, inputs):
    rng = np.random.default_rng(rows)
    (x, exact_x), (weight, exact) = rows_for(rng, kind, rows, inputs), random_weights(rng, (outputs, inputs), kind)
    weight = jax.device_put(weight)
    assert_rows_close(matmul(x, weight, **how), exact_x @ exact.T)
    if rows <= 64:  # With another kernel, for formats of a byte.
        assert_rows_close(project([Product(x, weight, jnp.bfloat16)], **how)[0], exact_x @ exact.T)


@large
@kinds
@pytest.mark.parametrize(("rows", "inputs"), [(21, 1792), (300, 384), (2900, 640)])
def test_grouped(how, kind, rows, inputs):
    rng = np.random.default_rng(rows)
    sizes = rng.multinomial(rows - 2, rng.dirichlet(np.full(12, 0.5)))
    (x, exact_x), (weights, exact) = rows_for(rng, kind, rows, inputs), random_weights(rng, (12, 2, 512, inputs), kind)
    groups = np.split(exact_x, np.cumsum(sizes))[:-1]
    expected = [some @ matrix.reshape(-1, inputs).T for some, matrix in zip(groups, exact, strict=True)]
    assert_rows_close(grouped_matmul(x, jax.device_put(weights), sizes, **how), np.concatenate(expected))


@large
def test_blocks_of_32_may_end_in_the_middle_of_a_step(how):
    rng = np.random.default_rng(0)
    (x, exact_x), (weight, exact) = random_rows(rng, 3, 576), random_weights(rng, (160, 576), "fp8_32")
    assert_rows_close(project([Product(x, jax.device_put(weight), jnp.bfloat16)], **how)[0], exact_x @ exact.T)


@large
def test_every_nvfp4_code_under_every_scale_is_exact(how):
    stored, exact = random_weights(np.random.default_rng(0), (512, 128), "nvfp4")
    weight = jax.device_put(NvFp4(stored.values, stored.scales, np.ones((1, 1), np.float32)))
    found = matmul(jnp.eye(128, dtype=jnp.bfloat16), weight, **how)
    np.testing.assert_allclose(f64(found).T, exact / stored.global_scales, rtol=1e-12)


@large
def test_blocks_of_32_lose_only_what_is_far_below_their_neighbours(how):
    stored, exact = random_weights(np.random.default_rng(0), (128, 128), "fp8_32")
    found = matmul(QuantisedActivations(jnp.eye(128, dtype=FP8), jnp.ones((1, 128))), jax.device_put(stored), **how)
    largest = 2.0 ** (stored.scales.max(1) - 127.0).repeat(32)[:, None]
    assert (np.abs(f64(found).T - exact) <= 2**-10 * largest * (np.abs(exact) < 2**-6 * largest)).all()


@pytest.mark.parametrize("kind", ["nvfp4", pytest.param(AWQ, marks=pytest.mark.ci, id="awq")])
def test_grouped_lowers_for_cuda(kind):
    op = stacked.grouped(kind, 512, (256, 2, 2048, 6144))
    assert "mosaic_gpu" in lower_for_cuda(
        partial(grouped_matmul, backend="gpu"), op.inputs[0], op.weights, op.inputs[1]
    )


@kinds
def test_a_tpu_takes_the_xla_path(kind):
    op = stacked.experts(kind, 4, 4, 2, 256, 128)
    with dispatch.assume("v6e"), dispatch.record() as choices:
        jax.eval_shape(op.function, op.inputs, op.weights)
    assert {(choice.op, choice.backend) for choice in choices} == {("grouped_matmul", "xla")}
