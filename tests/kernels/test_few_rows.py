"""Dense products and experts, at the sizes of a decode step."""

import jax.numpy as jnp
import numpy as np
import pytest
from backends import f64
from fused import assert_close, normal
from test_quantised_matmul import random_rows, random_weights

from pallas_kernels.formats import Rounded
from pallas_kernels.grouped_matmul.routed import through_experts
from pallas_kernels.matmul.product import Product
from pallas_kernels.matmul.projections import project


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


@pytest.mark.parametrize(("rows", "outputs"), [(2, 512), (40, 512), (1, 16384), (64, 8192), (70, 512), (300, 1024)])
def test_groups(backend, rows, outputs):
    rng, inputs = np.random.default_rng(rows), 512 if rows <= 64 else 1408
    x, (weight, exact) = normal(rng, rows, 4 * inputs), random_weights(rng, (outputs, inputs), False)
    expected = np.einsum("tgi,goi->tgo", f64(x).reshape(rows, 4, -1), exact.reshape(4, -1, inputs))
    assert_close(project([Product(x, weight, jnp.bfloat16, 4)], backend)[0], expected.reshape(rows, -1))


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
        return jnp.sign(rows) if stored == "bf16" else Rounded.of(jnp.sign(rows), True)

    found = f64(through_experts(x, jnp.asarray(chosen), matrices[0], between, matrices[1], backend))
    for token, slot in zip(*np.nonzero(chosen < experts), strict=True):
        expert = chosen[token, slot]
        inner = exact[0][expert].reshape(256, -1) @ exact_x[token]
        nearest = seen[0][np.nanargmin(np.linalg.norm(seen[0] - inner, axis=1))]
        assert_close(nearest, inner)
        assert_close(found[token, slot], exact[1][expert] @ np.sign(nearest))
