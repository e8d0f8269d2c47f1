"""Dense products and experts, at the sizes of a decode step."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.formats import QuantisedActivations
from pallas_kernels.grouped_matmul.routed import sort_rows, through_experts
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.projections import project
from tests.kernels.backends import f64, lower_for_cuda
from tests.kernels.fused import assert_close, normal
from tests.kernels.test_quantised_matmul import random_rows, random_weights


@pytest.mark.parametrize("rows", [1, 13, 64])
def test_products_of_every_type_together(backend, rows):
    rng = np.random.default_rng(rows)
    (rounded, exact_x), x = random_rows(rng, rows, 1536), normal(rng, rows, 1536)
    (fp8, exact_fp8), (small, exact_small) = (random_weights(rng, (size, 1536), False) for size in (200, 16))
    bf16, f32 = normal(rng, 70, 1536), normal(rng, 24, 1536, dtype=np.float32)
    products = [Product(rounded, weight, jnp.bfloat16) for weight in (fp8, small)]
    found = project(products + [Product(x, weight, jnp.float32) for weight in (bf16, f32)], backend)
    assert_close(found[0], exact_x @ exact_fp8.T)
    assert_close(found[1], exact_x @ exact_small.T)
    assert_close(found[2], f64(x) @ f64(bf16).T, 1e-5)
    assert_close(found[3], f64(x) @ f64(f32).T, 1e-5)


@pytest.mark.parametrize(
    ("rows", "outputs"), [(2, 512), (40, 512), (1, 16384), (64, 8192), (70, 512), (300, 1024), (20, 512)]
)
def test_groups(backend, rows, outputs):
    rng, inputs = np.random.default_rng(rows), 512 if rows <= 64 else 1408
    x, (weight, exact) = normal(rng, rows, 4 * inputs), random_weights(rng, (outputs, inputs), False)
    expected = np.einsum("tgi,goi->tgo", f64(x).reshape(rows, 4, -1), exact.reshape(4, -1, inputs))
    assert_close(project([Product(x, weight, jnp.bfloat16, 4)], backend)[0], expected.reshape(rows, -1))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(65, 64, 128), (300, 192, 1408), (512, 1024, 256)])
def test_narrow_float32_products(backend, rows, outputs, inputs):
    rng = np.random.default_rng(rows)
    x, weight = normal(rng, rows, inputs), normal(rng, outputs, inputs)
    assert_close(project([Product(x, weight, jnp.float32)], backend)[0], f64(x) @ f64(weight).T, 1e-5)


@pytest.mark.parametrize(
    ("tokens", "experts", "stored"), [(1, 8, "fp4"), (3, 8, "fp8"), (2, 8, "bf16"), (14, 4, "fp4"), (60, 4, "fp4")]
)
def test_experts(backend, tokens, experts, stored):
    rng, shapes = np.random.default_rng(tokens), [(experts, 2, 128, 2304), (experts, 128, 256)]
    chosen = rng.choice(experts, (tokens, 2), p=(odds := 0.5 ** np.arange(experts)) / odds.sum())
    chosen[1:2] = experts
    if stored == "bf16":
        x, matrices = normal(rng, tokens, 2304), [normal(rng, *shape) for shape in shapes]
        exact_x, exact = f64(x), [f64(matrix) for matrix in matrices]
    else:
        x, exact_x = random_rows(rng, tokens, 2304)
        matrices, exact = zip(*(random_weights(rng, shape, stored == "fp4") for shape in shapes), strict=True)
    # Signs round to themselves, so the second product is checked as closely as the first.
    seen = []

    def between(rows):
        seen.append(f64(rows))
        return jnp.sign(rows) if stored == "bf16" else QuantisedActivations.of(jnp.sign(rows), True)

    found = f64(through_experts(x, jnp.asarray(chosen), matrices[0], between, matrices[1], backend))
    for token, slot in zip(*np.nonzero(chosen < experts), strict=True):
        expert = chosen[token, slot]
        inner = exact[0][expert].reshape(256, -1) @ exact_x[token]
        nearest = seen[0][np.nanargmin(np.linalg.norm(seen[0] - inner, axis=1))]
        assert_close(nearest, inner)
        assert_close(found[token, slot], exact[1][expert] @ np.sign(nearest))


@pytest.mark.parametrize(
    ("tokens", "active", "experts", "inputs", "quantised"),
    [(1, 1, 1, 8, False), (37, 3, 1024, 2312, False), (1500, 6, 70, 384, True), (5, 8, 33, 16640, True)],
)
def test_sorting_gives_each_choice_a_row_among_its_experts(backend, tokens, active, experts, inputs, quantised):
    rng = np.random.default_rng(tokens)
    chosen = rng.integers(0, experts, (tokens, active))
    chosen[1::7] = experts
    x = random_rows(rng, tokens, inputs)[0] if quantised else normal(rng, tokens, inputs)
    rows, sizes, places = sort_rows(x, jnp.asarray(chosen), experts, backend)

    token, slot = np.nonzero(chosen < experts)
    places = np.asarray(places)[token, slot]
    assert sizes.tolist() == np.bincount(chosen[token, slot], minlength=experts).tolist()
    assert sorted(places) == list(range(len(token)))
    assert (np.diff(chosen[token, slot][places.argsort()]) >= 0).all()
    if quantised:
        np.testing.assert_array_equal(f64(rows.scales)[:, places], f64(x.scales)[:, token])
        rows, x = rows.values, x.values
    np.testing.assert_array_equal(f64(rows)[places], f64(x)[token])


def test_the_grouped_product_of_a_step_with_drafts_lowers():
    def step(x, weight):
        return project([Product(x, weight, x.dtype, 2)], "gpu")

    rng = np.random.default_rng(0)
    assert "streamed_matmul" in lower_for_cuda(step, normal(rng, 80, 256), random_weights(rng, (256, 128), False)[0])
