"""An op gives the same result on a layer of a stack as on that layer's own arrays, and copies no stack."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dispatch
from pallas_kernels.common.stacks import StackSlice, read
from tests.kernels import stacked
from tests.kernels.backends import GPU, TPU, f64, needs_gpu
from tests.kernels.stacked import layer_of, over_layers
from tests.support.marks import slow

LAYERS = 3


def fill(tree):
    rng = np.random.default_rng(0)

    def random(path, x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        is_scale = jax.tree_util.keystr(path).endswith(".scales")
        if x.dtype == jnp.uint8:
            low, high = (118, 123) if is_scale else (0, 256)
            return rng.integers(low, high, x.shape, np.uint8)
        values = rng.uniform(0.05, 0.1, x.shape) if is_scale else rng.normal(size=x.shape)
        return values.astype(x.dtype)

    return jax.tree.map_with_path(random, tree)


def assert_same(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(f64(y)).all() and f64(y).any()
        np.testing.assert_array_equal(f64(x), f64(y))


def check_last_layer(op):
    inputs, stacks = fill((op.inputs, stacked.stacked(op.weights, LAYERS)))
    found = jax.jit(over_layers(op.function))(inputs, stacks)
    expected = jax.jit(op.function)(inputs, jax.tree.map(lambda x: x[-1], stacks))
    assert_same(jax.tree.map(lambda x: x[-1], found), expected)


XLA_OPS = {
    "projections": stacked.projections(("fp8", "bf16", "f32"), 2, 128, 256),
    "grouped projection": stacked.grouped_projection(2, 2, 256, 128),
    "experts": stacked.experts("fp4", 3, 4, 2, 128, 128),
    "gated": stacked.gated(5, 4, 128),
    "hyper-connection": stacked.hyper_connection(2, 32),
    "routing": stacked.routing(3, 32),
    "attention": stacked.attention(2, 4, 64, 8),
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere these ops take kernels")
@pytest.mark.parametrize("name", XLA_OPS)
def test_xla_paths(name):
    check_last_layer(XLA_OPS[name])


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(stacked.grouped("fp4", 16, (2, 2, 128, 256), **TPU), id="tpu-fp4"),
        pytest.param(stacked.dense("fp8", 16, 256, 128, **TPU), id="tpu-fp8"),
        slow(stacked.grouped("bf16", 16, (2, 96, 160), **TPU), id="tpu-padded"),
        slow(stacked.grouped("bf16", 16, (2, 128, 128), **GPU), id="gpu-bf16"),
        slow(stacked.attention(1, 8, 128, 64, **GPU), id="gpu-attention"),
    ],
)
def test_kernels_that_can_be_interpreted(op):
    check_last_layer(op)


@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4"])
def test_the_tpu_kernel_is_given_the_stack_itself(kind):
    op = stacked.grouped(kind, 384, (256, 2, 2048, 4096))
    device = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(over_layers(op.function)).trace(op.inputs, stacked.stacked(op.weights, LAYERS))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    matrices = f"{LAYERS * 256 * 2}x2048x"
    uses = re.findall(rf"= stablehlo\.(\w+).*tensor<(?:{LAYERS}x256x2x2048x|{matrices})", text)
    assert set(uses) - {"while"} == {"reshape", "custom_call"}


GPU_OPS = {
    "few rows": stacked.projections(("fp8", "bf16", "f32"), 2, 256, 1024),
    "many rows": stacked.dense("fp8", 200, 288, 512),
    "unrounded": stacked.grouped_projection(80, 2, 256, 512),
    "sorted bf16": stacked.grouped("bf16", 200, (4, 2, 128, 256)),
    "sorted fp8": stacked.grouped("fp8", 200, (4, 2, 128, 256)),
    "sorted fp4": stacked.grouped("fp4", 200, (4, 2, 128, 256)),
    "routed fp8": stacked.experts("fp8", 2, 8, 2, 256, 256),
    "routed fp4": stacked.experts("fp4", 2, 8, 2, 256, 256),
    "streamed fp4": stacked.experts("fp4", 24, 4, 2, 1024, 256),
    "norm": stacked.norm(3, 512),
    "gated": stacked.gated(5, 4, 256),
    "hyper-connection": stacked.hyper_connection(2, 1024),
    "routing": stacked.routing(3, 64),
    "attention, 24 heads": stacked.attention(2, 24, 512, 128),
    "attention, 128 heads": stacked.attention(2, 128, 512, 64),
}


@needs_gpu
@pytest.mark.parametrize("name", GPU_OPS)
def test_gpu_kernels(name):
    with dispatch.record() as choices:
        check_last_layer(GPU_OPS[name])
    assert {choice.backend for choice in choices} == {"gpu"}


@needs_gpu
@pytest.mark.parametrize("name", ["sorted fp4", "routed fp4", "streamed fp4"])
def test_a_layer_that_starts_past_4_gib(name):
    op = GPU_OPS[name]
    inputs, weights = fill((op.inputs, op.weights))
    layer = 2**32 // jax.tree.leaves(weights)[0].nbytes + 1

    @jax.jit
    def after_zeros(x):
        return jnp.pad(x[None], [(layer, 0)] + [(0, 0)] * x.ndim)

    on_stacks = jax.jit(lambda inputs, stacks, layer: op.function(inputs, layer_of(stacks, layer)))
    found = on_stacks(inputs, jax.tree.map(after_zeros, weights), np.int32(layer))
    assert_same(found, jax.jit(op.function)(inputs, weights))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is XLA's CPU back end that widens whole arrays")
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(stacked.projections(("fp8", "bf16"), 2, 256, 512), id="dense"),
        pytest.param(stacked.grouped("fp8", 2, (128, 256, 512)), id="fp8 experts"),
        pytest.param(stacked.grouped("bf16", 2, (128, 256, 512)), id="bf16 experts"),
    ],
)
def test_a_loop_holds_a_few_matrices_at_most(op):
    compiled = jax.jit(over_layers(op.function)).lower(op.inputs, stacked.stacked(op.weights, 128)).compile()
    matrix_in_float32 = 4 * 256 * 512
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * matrix_in_float32


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_gradient_reaches_only_the_layer_that_was_read(dtype):
    stack = jnp.arange(6, dtype=dtype).reshape(3, 2)
    gradient = jax.jit(jax.grad(lambda stack, layer: (read(StackSlice(stack, layer)) ** 2).sum()))(stack, 1)
    np.testing.assert_array_equal(f64(gradient), [[0, 0], [4, 6], [0, 0]])
