"""The dense and the grouped matmul, with FP8 and FP4 weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.formats import FP8, Fp8Blocks, MxFp4, QuantisedActivations
from pallas_kernels.grouped_matmul import grouped_matmul
from pallas_kernels.grouped_matmul.sm90_quantised import cut_evenly
from pallas_kernels.matmul import matmul, xla
from tests.kernels.backends import PLAIN, TPU, compiled_backends, compiled_gpu, f64, lower_for_cuda, relative_error

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
formats = pytest.mark.parametrize("fp4", [False, True], ids=["fp8", "fp4"])


def random_weights(rng, shape, fp4):
    """As stored, and their values."""
    *lead, outputs, inputs = shape
    if fp4:
        codes, exponents = rng.integers(0, 16, shape, np.uint8), rng.integers(116, 123, (*shape[:-1], inputs // 32))
        stored = MxFp4(codes[..., 0::2] | codes[..., 1::2] << 4, exponents.astype(np.uint8))
        return jax.device_put(stored), E2M1[codes] * 2.0 ** (exponents - 127).repeat(32, -1)
    values = (100 * rng.uniform(-1, 1, shape)).astype(FP8)
    scales = rng.uniform(1e-4, 1e-3, (*lead, -(-outputs // 128), -(-inputs // 128))).astype(np.float32)
    exact = f64(values) * scales.repeat(128, -1).repeat(128, -2)[..., :outputs, :inputs]
    return jax.device_put(Fp8Blocks(values, scales)), exact


def random_rows(rng, rows, inputs):
    values = (100 * rng.uniform(-1, 1, (rows, inputs))).astype(FP8)
    scales = (2 ** rng.uniform(-9, -5, (-(-inputs // 128), rows))).astype(np.float32)
    return jax.device_put(QuantisedActivations(values, scales)), f64(values) * scales.T.repeat(128, 1)[:, :inputs]


def assert_rows_close(found, expected):
    assert found.dtype == jnp.bfloat16
    errors = np.linalg.norm(f64(found)[: len(expected)] - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 5e-3


@compiled_backends
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "fp4"),
    [
        (3, 576, 1664, False),
        (70, 4160, 256, False),
        (1100, 6208, 128, False),
        (300, 4096, 384, False),
        (1000, 1440, 640, False),
        (1100, 4096, 640, True),
    ],
)
def test_dense(how, rows, outputs, inputs, fp4):
    rng = np.random.default_rng(rows)
    (x, exact_x), (weight, exact) = random_rows(rng, rows, inputs), random_weights(rng, (outputs, inputs), fp4)
    found = matmul(x, weight, **how)
    assert found.shape == (rows, outputs)
    assert_rows_close(found, exact_x @ exact.T)


@compiled_backends
@formats
@pytest.mark.parametrize(("rows", "inputs"), [(21, 1792), (1300, 256), (2900, 640)])
def test_grouped(how, fp4, rows, inputs):
    rng = np.random.default_rng(rows)
    sizes = rng.multinomial(rows - 2, rng.dirichlet(np.full(12, 0.5)))
    (x, exact_x), (weights, exact) = random_rows(rng, rows, inputs), random_weights(rng, (12, 2, 512, inputs), fp4)
    groups = np.split(exact_x, np.cumsum(sizes))[:-1]
    expected = [some @ matrix.reshape(-1, inputs).T for some, matrix in zip(groups, exact, strict=True)]
    assert_rows_close(grouped_matmul(x, weights, sizes, **how), np.concatenate(expected))


@compiled_gpu
def test_every_fp4_code_under_scales_far_apart(how):
    rng = np.random.default_rng(0)
    codes, exponents = rng.integers(0, 16, (128, 128), np.uint8), rng.integers(120 - 14, 121, (128, 4), np.uint8)
    weight = MxFp4(jnp.asarray(codes[:, 0::2] | codes[:, 1::2] << 4), jnp.asarray(exponents))
    found = matmul(QuantisedActivations(jnp.eye(128, dtype=FP8), jnp.ones((1, 128))), weight, **how)
    np.testing.assert_array_equal(f64(found).T, E2M1[codes] * 2.0 ** (exponents - 127.0).repeat(32, 1))


@compiled_gpu
def test_rounding_survives_compilation(how):
    x, weight = jnp.full((2, 128), 1.0546875, jnp.bfloat16), Fp8Blocks(jnp.eye(128, dtype=FP8), jnp.ones((1, 1)))
    assert (jax.jit(lambda x, weight: matmul(QuantisedActivations.of(x, True), weight, **how))(x, weight) == 1).all()


@formats
@pytest.mark.parametrize("how", [*PLAIN, pytest.param(TPU, id="tpu")])
def test_float32_rows_round_nothing(how, fp4, monkeypatch):
    monkeypatch.setattr(xla, "TILE_VALUES", 2**16)  # Two whole tiles and a short one.
    rng = np.random.default_rng(0)
    x, (weight, exact) = rng.normal(size=(5, 224)).astype(np.float32), random_weights(rng, (576, 224), fp4)
    assert relative_error(matmul(x, weight, **how), x @ exact.T) < 1e-6


def test_a_groups_tiles_share_its_slabs():
    """The last group starts at row 303, so its first slab does at 296."""
    tiles = jax.jit(cut_evenly, static_argnums=(1, 2))(np.array([3, 0, 300, 600]), 910, 256)
    found = [tuple(tile) for tile in np.transpose(tiles).tolist() if tile[2]]
    assert found == [(0, 0, 3), (2, 3, 125), (2, 128, 175), (3, 303, 185), (3, 488, 192), (3, 680, 223)]
    assert not tiles.counts[len(found) :].any()


def abstract(rows, shape, fp4):
    *lead, outputs, inputs = shape
    array = jax.ShapeDtypeStruct
    x = QuantisedActivations(array((rows, inputs), FP8), array((inputs // 128, rows), jnp.float32))
    if fp4:
        return x, MxFp4(*(array((*lead, outputs, inputs // n), jnp.uint8) for n in (2, 32)))
    return x, Fp8Blocks(array(shape, FP8), array((*lead, -(-outputs // 128), inputs // 128), jnp.float32))


@pytest.mark.parametrize("rows", [1, 64, 8192])
@pytest.mark.parametrize("shape", [(576, 7168), (32768, 1024), (7168, 16384)])
def test_dense_lowers_for_cuda(rows, shape):
    assert "mosaic_gpu" in lower_for_cuda(partial(matmul, backend="gpu"), *abstract(rows, shape, False))


@formats
@pytest.mark.parametrize("rows", [6, 49152])
@pytest.mark.parametrize("shape", [(256, 2, 2048, 4096), (384, 7168, 3072)])
def test_grouped_lowers_for_cuda(rows, shape, fp4):
    sizes = jax.ShapeDtypeStruct(shape[:1], jnp.int32)
    assert "mosaic_gpu" in lower_for_cuda(partial(grouped_matmul, backend="gpu"), *abstract(rows, shape, fp4), sizes)
