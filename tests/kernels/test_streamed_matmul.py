"""The products of a decode step, with what their kernels do before and after them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.formats import FP8, Fp8SmallBlocks, QuantisedActivations
from pallas_kernels.matmul import sm90_streamed
from pallas_kernels.matmul.product import Normed, Product
from pallas_kernels.matmul.projections import project, project_and_round, project_in_parts
from pallas_kernels.matmul.sm90_streamed_block import Family
from pallas_kernels.rows import Norm
from tests.kernels import stacked
from tests.kernels.backends import f64, lower_for_cuda, needs_gpu, only_on_hopper
from tests.kernels.fused import assert_close, normal
from tests.kernels.test_quantised_matmul import random_rows, random_weights

BF16 = jnp.bfloat16


def fp8_weights(rng, shape, small_blocks):
    if not small_blocks:
        return random_weights(rng, shape, False)
    values = (100 * rng.uniform(-1, 1, shape)).astype(FP8)
    exponents = rng.integers(114, 122, (-(-shape[0] // 32), shape[1] // 32))
    exact = f64(values) * 2.0 ** (exponents - 127).repeat(32, 0).repeat(32, 1)[: shape[0]]
    return jax.device_put(Fp8SmallBlocks(values, exponents.astype(np.uint8))), exact


@only_on_hopper
@pytest.mark.parametrize(
    ("rows", "tile", "splits", "slices", "turns"),
    [
        (1, 8, 1, 8, 1),
        (7, 8, 1, 4, 3),
        (13, 16, 1, 8, 1),
        (30, 32, 2, 4, 1),
        (64, 64, 2, 2, 1),
        (21, 24, 3, 1, 1),
        (100, 56, 7, 1, 1),
        (250, 128, 1, 1, 2),
    ],
)
def test_every_way_to_share_out_the_work(rows, tile, splits, slices, turns):
    rng = np.random.default_rng(rows)
    inputs = 5120
    rounded, exact_rounded = random_rows(rng, rows, inputs)
    plain = normal(rng, rows, inputs)
    cases = []
    for x, exact_x in (rounded, exact_rounded), (plain, f64(plain)):
        for outputs, small_blocks in (200, False), (164, True), (16, False):
            weight, exact = fp8_weights(rng, (outputs, inputs), small_blocks)
            cases.append((Product(x, weight, BF16), exact_x @ exact.T, 6e-3))
    weight = normal(rng, 132, inputs)
    cases.insert(1, (Product(plain, weight, jnp.float32), f64(plain) @ f64(weight).T, 1e-5))
    plan = sm90_streamed.Plan(tile, splits, (slices,) * 5, turns)
    found = sm90_streamed.project([product for product, _, _ in cases], plan)
    for result, (_, expected, most) in zip(found, cases, strict=True):
        assert_close(result, expected, most)


@only_on_hopper
@pytest.mark.parametrize(("rows", "inputs", "ue8m0"), [(1, 1024, True), (4, 1280, True), (3, 2048, False)])
def test_rows_are_normed_and_rounded_on_the_way_in(rows, inputs, ue8m0):
    rng = np.random.default_rng(rows)
    x = normal(rng, rows, inputs) * jnp.asarray(10.0 ** np.arange(rows)[:, None], BF16)
    gains = jnp.asarray(rng.normal(size=inputs) * 3 ** rng.normal(size=inputs // 128).repeat(128), jnp.float32)
    rounded = QuantisedActivations.of(Norm(gains, 1e-6)(x), ue8m0)
    weight, exact = fp8_weights(rng, (392, inputs), inputs == 1280)
    unread = jax.tree.map(jnp.zeros_like, rounded)
    (found,) = project([Product(unread, weight, BF16, origin=Normed(x, gains, 1e-6, ue8m0))])
    assert_close(found, f64(rounded.expand(jnp.float32)) @ exact.T)


@only_on_hopper
@pytest.mark.parametrize(("rows", "ue8m0"), [(1, True), (37, False), (200, True)])
def test_results_are_rounded_on_the_way_out(rows, ue8m0):
    rng = np.random.default_rng(rows)
    x = normal(rng, rows, 2 * 512)
    weight, exact = fp8_weights(rng, (512, 512), ue8m0)
    found, rounded = project_and_round(Product(x, weight, BF16, 2), ue8m0)
    expected = np.einsum("tgi,goi->tgo", f64(x).reshape(rows, 2, -1), exact.reshape(2, -1, 512))
    assert_close(found, expected.reshape(rows, -1))
    wanted = QuantisedActivations.of(found, ue8m0)
    np.testing.assert_allclose(rounded.scales, wanted.scales, rtol=1e-6)
    assert_close(rounded.expand(jnp.float32), f64(wanted.expand(jnp.float32)))


@needs_gpu
@pytest.mark.parametrize("rows", [2, 40])
def test_groups_in_bfloat16(rows):
    rng = np.random.default_rng(rows)
    x = normal(rng, rows, 2 * 512)
    weight = normal(rng, 256, 512)
    expected = np.einsum("tgi,goi->tgo", f64(x).reshape(rows, 2, -1), f64(weight).reshape(2, -1, 512))
    assert_close(project([Product(x, weight, BF16, 2)])[0], expected.reshape(rows, -1))


@pytest.mark.parametrize("rows", [1, 70])
def test_parts_add_up_to_the_product(backend, rows):
    rng = np.random.default_rng(rows)
    x = normal(rng, rows, 1792)
    weight = normal(rng, 96, 1792, dtype=np.float32)
    parts = project_in_parts(Product(x, weight, jnp.float32), backend)
    assert_close(f64(parts).sum(0), f64(x) @ f64(weight).T, 1e-5)


@pytest.mark.parametrize("rows", [1, 16, 40, 64, 200, 512])
@pytest.mark.parametrize(("outputs", "inputs"), [(4, 128), (576, 7168), (5120, 640), (5120, 8192), (40960, 1024)])
def test_plans_have_one_wave_and_no_idle_block(rows, outputs, inputs):
    x, weight = stacked.activations("fp8", rows, inputs), stacked.matrices("fp8", outputs, inputs)
    with dispatch.assume("h100"):
        plan = sm90_streamed.choose_plan([Family(x, [weight], BF16, 1)])
    tiles = -(-rows // plan.rows) * -(-outputs * plan.slices[0] // 128)
    assert -(-tiles // plan.turns) * plan.splits <= 132
    assert inputs % (128 * plan.slices[0]) == 0 and inputs >= 128 * plan.slices[0] * plan.splits
    assert 1 in (plan.splits, plan.turns)
    assert plan.splits != 3 or tiles < 40  # On an H200, 40 such clusters took two waves.


def test_a_norm_needs_no_launch_of_its_own():
    def step(x, gains, weight):
        rounded = QuantisedActivations.of(jnp.cos(x), True)
        return project([Product(rounded, weight, BF16, origin=Normed(x, gains, 1e-6, True))], "gpu")

    rng = np.random.default_rng(0)
    with dispatch.assume("h100"):
        text = lower_for_cuda(step, normal(rng, 1, 256), jnp.ones(256), random_weights(rng, (128, 256), False)[0])
    assert "streamed_matmul" in text and "cosine" not in text
