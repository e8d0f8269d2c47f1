"""The public ops under `grad`, `vmap` and `shard_map`. Expected values are JAX's derivatives of dense definitions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from pallas_kernels import dispatch, indexer
from pallas_kernels.formats import FP8
from pallas_kernels.sparse_attention import xla
from tests.kernels.backends import GPU, PLAIN, TPU, f64, only_on_hopper, relative_error
from tests.support.marks import slow

SCALE = 0.1
KERNELS = [pytest.param(GPU, id="gpu", marks=pytest.mark.ci), pytest.param(TPU, id="tpu", marks=pytest.mark.ci)]


def dense_attention(q, kv, sink, indices, value_dim):
    counts = (indices[..., None] == np.arange(len(kv))).sum(1)  # A row that is listed twice counts twice.
    weights = jnp.exp(jnp.einsum("thd,sd->ths", q, kv, precision="highest") * SCALE) * counts[:, None]
    total = weights.sum(2) + jnp.exp(sink)
    return jnp.einsum("ths,sd->thd", weights, kv[:, :value_dim], precision="highest") / total[..., None], jnp.log(total)


def attention_inputs(tokens, heads, dim, k, dtype, rows=50):
    rng = np.random.default_rng(k)
    q, kv = (rng.normal(size=shape).astype(dtype) for shape in [(tokens, heads, dim), (rows, dim)])
    indices = rng.integers(-5, rows + 5, (tokens, k))
    indices[indices == 0] = -1  # Row 0, which padding may point at, is never read.
    indices[1] = -1
    return q, kv, rng.normal(1, 1, heads).astype(np.float32), indices


def with_gradients(function, *args):
    results, pull_back = jax.vjp(function, *args)
    rng = np.random.default_rng(0)
    return results, pull_back(
        jax.tree.map(lambda x: rng.normal(size=x.shape).astype("bfloat16").astype(x.dtype), results)
    )


def assert_close(found, expected, tolerance):
    for ours, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert relative_error(ours, f64(wanted)) < tolerance


def check_attention(how, tokens, heads, dim, value_dim, k, dtype="bfloat16", tolerance=1e-2, rows=50):
    q, kv, sink, indices = attention_inputs(tokens, heads, dim, k, dtype, rows)
    dense = partial(dense_attention, indices=indices, value_dim=value_dim)
    expected = jax.jit(partial(with_gradients, dense))(q.astype(np.float32), kv.astype(np.float32), sink)

    def ours(q, kv, sink):
        return pk.sparse_attention(q, kv, indices, scale=SCALE, value_dim=value_dim, sink=sink, return_lse=True, **how)

    kv[0] = np.nan
    assert_close(jax.jit(partial(with_gradients, ours))(q, kv, sink), expected, tolerance)


@pytest.mark.parametrize("how", [*PLAIN, *KERNELS])
def test_attention_has_the_definitions_gradients(how):
    check_attention(how, tokens=3, heads=8, dim=192, value_dim=128, k=70)


def test_tiles_of_attention_count_each_token_and_row_once(monkeypatch):
    monkeypatch.setattr(xla, "BLOCK", 4)
    monkeypatch.setattr(xla, "TILE_VALUES", 4 * (3 + 10) * 3)
    check_attention({"backend": "xla"}, 7, 3, 10, 6, k=9, dtype="float32", tolerance=1e-5)


@only_on_hopper
@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "value_dim", "k"),
    [(300, 128, 576, 512, 500), (700, 64, 512, 512, 130), (3, 20, 576, 512, 2048), (150, 72, 256, 128, 1)],
)
def test_hoppers_backward_kernel(tokens, heads, dim, value_dim, k):
    check_attention(GPU, tokens, heads, dim, value_dim, k, rows=1000)


@pytest.mark.parametrize("how", PLAIN)
def test_a_token_that_reads_nothing_passes_no_gradient(how):
    q, kv, _, indices = attention_inputs(3, 2, 8, 5, "float32")
    attend = partial(pk.sparse_attention, indices=indices, scale=SCALE, value_dim=8, **how)
    assert np.isneginf(jax.jit(partial(attend, return_lse=True))(q, kv)[1][1]).all()
    d_q, d_kv = jax.jit(jax.grad(lambda q, kv: attend(q, kv).sum(), (0, 1)))(q, kv)
    assert d_q[0].all() and not d_q[1].any() and np.isfinite(d_kv).all()


def logits_inputs(tokens, heads, dim, entries, dtype):
    rng = np.random.default_rng(0)
    q, keys = (rng.normal(size=shape).astype(dtype) for shape in [(tokens, heads, dim), (entries, dim)])
    scales, weights = (rng.normal(size=shape).astype(np.float32) for shape in [entries, (tokens, heads)])
    return (q, keys, scales, weights), np.linspace(0, entries - 2, tokens).astype(int)


def dense_logits(q, keys, scales, weights):
    dots = jnp.einsum("thd,sd->ths", q, keys, precision="highest")
    return (jnp.maximum(dots, 0) * weights[..., None]).sum(1) * scales


def check_logits(how, tokens, heads, dim, entries, dtype, tolerance):
    args, lengths = logits_inputs(tokens, heads, dim, entries, dtype)
    seen = np.arange(entries) < lengths[:, None]
    wide = [x.astype(np.float32) for x in args]
    _, expected = jax.jit(partial(with_gradients, lambda *args: jnp.where(seen, dense_logits(*args), 0)))(*wide)
    _, found = jax.jit(partial(with_gradients, partial(pk.index_logits, lengths=lengths, **how)))(*args)
    assert_close(found[2:], expected[2:], 1e-5)
    assert_close(found[:2], expected[:2], tolerance)


@pytest.mark.parametrize("how", [*PLAIN, *KERNELS])
def test_logits_have_the_definitions_gradients(how):
    check_logits(how, 3, 8, 128, 70, FP8, tolerance=4e-2)  # One rounding to E4M3.


def test_tiles_of_logits_count_each_token_and_key_once(monkeypatch):
    monkeypatch.setattr(indexer.xla, "TILE_VALUES", 1024 * 2 * 3)
    check_logits({"backend": "xla"}, 7, 2, 4, 1100, "float32", tolerance=1e-5)


def dsa_loss(params, q, index_q, how):
    """All three ops, with parameters that every example shares."""
    kv, keys, weights = params
    lengths = jnp.arange(len(q)) + 20
    scores = pk.index_logits(index_q, keys, jnp.ones(len(keys)), weights, lengths, **how)
    indices = pk.top_k(scores, lengths, 5, **how)
    out = pk.sparse_attention(q, kv, indices, scale=SCALE, value_dim=4, **how)
    return jnp.square(out).sum() + jnp.sin(jnp.take_along_axis(scores, indices, 1)).sum()


def over_devices(loss):
    def total(params, q, index_q):
        return jax.lax.psum(jax.vmap(jax.checkpoint(loss), (None, 0, 0))(params, q, index_q).sum(), "data")

    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    return jax.shard_map(total, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())


@pytest.mark.parametrize("how", [{"backend": "auto"}, slow({"backend": "reference"})])
def test_they_work_under_vmap_and_shard_map(how):
    rng = np.random.default_rng(0)
    *params, q, index_q = (
        rng.normal(size=shape).astype(np.float32) for shape in [(30, 8), (30, 4), (3, 2), (4, 3, 2, 8), (4, 3, 2, 4)]
    )
    one = jax.jit(jax.value_and_grad(partial(dsa_loss, how={"backend": "reference"})))
    expected = jax.tree.map(lambda *parts: sum(parts), *(one(params, *pair) for pair in zip(q, index_q, strict=True)))
    found = jax.jit(jax.value_and_grad(over_devices(partial(dsa_loss, how=how))))(params, q, index_q)
    assert_close(found, expected, 1e-5)


def kernel_sized_loss(params, q, index_q, how):
    kv, keys, weights = params
    lengths = jnp.arange(len(q)) + 100
    scores = pk.index_logits(index_q, keys.astype(FP8), jnp.ones(len(keys)), weights, lengths, **how)
    out = pk.sparse_attention(q, kv, pk.top_k(scores, lengths, 64, **how), scale=SCALE, value_dim=128, **how)
    return jnp.square(out.astype(jnp.float32)).sum() + scores[:, :100].sum()


@pytest.mark.parametrize("kernels", [pytest.param(GPU, id="gpu"), pytest.param(TPU, id="tpu")])
@pytest.mark.ci
def test_so_do_the_kernels(kernels):
    """With no such device they are only lowered."""
    rng = np.random.default_rng(0)
    kv, keys, q, index_q = (rng.normal(size=(*shape, 128)) for shape in [(256,), (256,), (2, 3, 8), (2, 3, 8)])
    params = kv.astype("bfloat16"), keys.astype(np.float32), rng.normal(size=(3, 8)).astype(np.float32)
    args = params, q.astype("bfloat16"), index_q.astype(FP8)

    def gradients(backend):
        return jax.jit(jax.grad(over_devices(partial(kernel_sized_loss, how={"backend": backend}))))

    if kernels["interpret"]:
        platform = "cuda" if kernels == GPU else "tpu"
        with dispatch.assume("h100" if kernels == GPU else "v6e"):
            lowered = gradients(kernels["backend"]).trace(*args).lower(lowering_platforms=(platform,))
        assert ("mosaic_gpu" if kernels == GPU else "tpu_custom_call") in lowered.as_text()
    else:
        assert_close(gradients(kernels["backend"])(*args), gradients("xla")(*args), 2e-2)


def test_the_backward_passes_hold_no_product_of_tokens_rows_and_heads():
    """At 8,192 tokens of V3.2, the gathered rows would take 18 GiB, and the indexer's dot products 16."""
    spec = jax.ShapeDtypeStruct
    q, kv, indices = spec((8192, 16, 576), "float32"), spec((8192, 576), "float32"), spec((8192, 2048), "int32")
    index = spec((8192, 64, 128), "float32"), spec((8192, 128), "float32"), spec((8192, 64), "float32")

    def loss(q, kv, index, indices):
        scores = pk.index_logits(*index[:2], jnp.ones(8192), index[2], jnp.arange(8192), backend="xla")
        return pk.sparse_attention(q, kv, indices, scale=SCALE, value_dim=512, backend="xla").sum() + scores.sum()

    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, kv, index, indices).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30
