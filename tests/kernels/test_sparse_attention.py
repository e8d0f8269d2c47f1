import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import dispatch
from pallas_kernels.common.paging import Pages
from pallas_kernels.formats import Fp8Rows, Plain
from pallas_kernels.sparse_attention import Source, attend
from tests.kernels.backends import (
    GPU,
    PLAIN,
    TPU,
    at_most,
    compiled_backends,
    every_backend,
    f64,
    layout_for,
    lower_for_cuda,
    needs_gpu,
    relative_error,
)
from tests.support.marks import slow

BF16 = jnp.dtype(jnp.bfloat16)
FORMATS = {
    "v32": Plain(576, BF16),
    "v4": Plain(512, BF16),
    "v32-fp8": Fp8Rows(576, 64, 128),
    "v4-fp8": Fp8Rows(512, 64, 64),
}


def attention_of(q, rows, scale, value_dim, sink):
    weights = np.exp(f64(q) @ f64(rows).T * scale)
    total = weights.sum(1) + (0 if sink is None else np.exp(f64(sink)))
    return weights @ f64(rows)[:, :value_dim] / np.maximum(total, 1e-300)[:, None]


def assert_close(found, expected, tolerance=5e-3):
    for token, wanted in zip(np.asarray(found), expected, strict=True):
        if wanted.any():
            assert relative_error(token, wanted) < tolerance
        else:
            assert not f64(token).any()


def check_indexed(how, tokens, heads, dim, k, with_sink, dtype=BF16, tolerance=5e-3):
    rng = np.random.default_rng(k)
    q, kv = (rng.normal(size=shape).astype(dtype) for shape in [(tokens, heads, dim), (500, dim)])
    kv[0] = kv[400:] = np.nan  # Padding must not reach the output, whichever row it reads.
    indices = rng.integers(1, 400, (tokens, k))
    indices[rng.random(indices.shape) < 0.2] = -1
    indices[0, k // 3 :] = -1
    indices[1] = -1
    indices[-1, : k // 2] = 500
    sink = rng.normal(3, 2, heads).astype(np.float32) if with_sink else None
    found = pk.sparse_attention(q, kv, indices, scale=0.1, value_dim=512, sink=sink, **how)
    assert found.shape == (tokens, heads, 512) and found.dtype == dtype
    mine = [row[(row >= 0) & (row < 500)] for row in indices]
    assert_close(found, [attention_of(q[t], kv[row], 0.1, 512, sink) for t, row in enumerate(mine)], tolerance)


@every_backend
@pytest.mark.parametrize(("heads", "dim", "k", "with_sink"), [(64, 512, 70, True), (20, 576, 40, True)])
def test_rows_by_index(how, heads, dim, k, with_sink):
    check_indexed(how, 3, heads, dim, k, with_sink)


@compiled_backends
@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "k", "with_sink"),
    [
        (150, 128, 576, 200, False),
        (300, 16, 512, 130, True),
        (4, 128, 576, 2048, True),
        (70, 8, 576, 700, False),
        (140, 4, 576, 130, False),
        (5, 72, 512, 130, True),
    ],
)
def test_many_tokens_and_long_lists(how, tokens, heads, dim, k, with_sink):
    check_indexed(how, at_most(how, tokens, 3), heads, dim, at_most(how, k, 520), with_sink)


@needs_gpu
@pytest.mark.parametrize(("tokens", "heads", "k"), [(134, 8, 7000), (134, 24, 2500), (3, 40, 1)])
def test_a_gpus_block_reads_any_number_of_rows(tokens, heads, k):
    check_indexed(GPU, tokens, heads, 576, k, with_sink=True)


@needs_gpu
@pytest.mark.parametrize(("tokens", "heads", "dim", "value_dim"), [(3, 8, 192, 128), (300, 40, 448, 384)])
def test_a_gpus_log_sum_exp_and_narrow_rows(tokens, heads, dim, value_dim):
    rng = np.random.default_rng(0)
    q, kv = (rng.normal(size=shape).astype(BF16) for shape in [(tokens, heads, dim), (100, dim)])
    indices = rng.integers(0, 100, (tokens, 150))
    indices[1] = -1
    found, lse = pk.sparse_attention(q, kv, indices, scale=0.1, value_dim=value_dim, return_lse=True, **GPU)
    rows = [kv[row[row >= 0]] for row in indices]
    assert_close(found, [attention_of(x, mine, 0.1, value_dim, None) for x, mine in zip(q, rows, strict=True)])
    totals = [np.exp(0.1 * f64(x) @ f64(mine).T).sum(1) for x, mine in zip(q, rows, strict=True)]
    np.testing.assert_allclose(np.exp(lse), totals, rtol=1e-3)


@needs_gpu
@pytest.mark.parametrize(("tokens", "heads"), [(2, 16), (300, 64)])
def test_scores_that_keep_rising_or_falling(tokens, heads):
    """Over far more than float32's exponents span, and at another rate for each head."""
    rng = np.random.default_rng(0)
    q, kv = np.zeros((heads, 512), BF16), rng.normal(size=(256, 512)).astype(BF16)
    q[:, 0] = np.linspace(-1, 1, heads)
    kv[:, 0] = np.arange(256)
    indices = np.tile(np.arange(256), (tokens, 1))
    found = pk.sparse_attention(np.tile(q, (tokens, 1, 1)), kv, indices, scale=1.0, value_dim=512, **GPU)
    assert_close(found, [attention_of(q, kv, 1.0, 512, None)] * tokens)


@pytest.mark.parametrize("how", [*PLAIN, pytest.param(TPU, id="tpu", marks=pytest.mark.slow)])
def test_float32_rounds_nothing(how):
    check_indexed(how, at_most(how, 5, 3), 4, 520, at_most(how, 600, 270), True, np.float32, 1e-5)


def check_two_sources(how, layout, tokens, selected):
    rng, layout = np.random.default_rng(tokens), layout_for(how, layout)
    q = rng.normal(size=(tokens, 16, layout.dim)).astype(BF16)
    # Channels of very different sizes, so that blocks have their own scales and some values are subnormal.
    sizes = np.repeat(2.0 ** rng.integers(-3, 2, 9), 64)[: layout.dim] * rng.choice([1, 1, 1e-5], layout.dim)
    (window,), (pool,) = (layout.encode(jnp.asarray(rng.normal(size=(n, layout.dim)) * sizes)) for n in (90, 202))
    table, requests = 1 + rng.permutation(100).reshape(2, 50), rng.integers(0, 2, tokens)
    recent, recent_lengths = rng.integers(-1, 90, (tokens, 20)), rng.integers(0, 21, tokens)
    lengths = rng.integers(0, 101, tokens)
    lengths[0], lengths[1], recent_lengths[2] = 100, 0, 0
    indices = rng.integers(0, 100, (tokens, 70)) if selected else None
    sink = rng.normal(size=16).astype(np.float32)

    sources = [
        Source(window, layout, recent, recent_lengths),
        Source(pool, layout, indices, lengths, Pages(table, requests, 2)),
    ]
    found = attend(q, jax.tree.map(jnp.asarray, sources), scale=0.05, value_dim=512, sink=sink, **how)
    window, pool = (np.asarray(layout.decode((rows,))) for rows in (window, pool))
    expected = []
    for t in range(tokens):
        entries = (indices[t] if selected else np.arange(100))[: lengths[t]]
        near = recent[t, : recent_lengths[t]]
        rows = np.concatenate([window[near[near >= 0]], pool[table[requests[t], entries // 2] * 2 + entries % 2]])
        expected.append(attention_of(q[t], rows, 0.05, 512, sink))
    assert_close(found, expected)


@every_backend
@pytest.mark.parametrize(("layout", "selected"), [slow("v4", False), ("v4-fp8", True)])
def test_window_and_pages_under_one_softmax(how, layout, selected):
    check_two_sources(how, FORMATS[layout], 3, selected)


@compiled_backends
@pytest.mark.parametrize("layout", FORMATS)
def test_every_row_format(how, layout):
    check_two_sources(how, FORMATS[layout], at_most(how, 280, 9), selected=layout.startswith("v32"))


@needs_gpu
@pytest.mark.parametrize("backend", ["xla", "gpu"])
def test_last_rows_of_a_pool_of_over_2_to_the_31_values(backend):
    rng = np.random.default_rng(0)
    q, kv = (jnp.asarray(rng.normal(size=shape), BF16) for shape in [(2, 64, 512), (100, 512)])
    indices, rows = rng.integers(0, 100, (2, 64)), 2**32 // 512
    options = {"scale": 0.1, "value_dim": 512, "backend": backend}
    far = pk.sparse_attention(q, jnp.pad(kv, ((rows, 0), (0, 0))), indices + rows, **options)
    np.testing.assert_array_equal(far, pk.sparse_attention(q, kv, indices, **options))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("tokens", "heads", "kernel"), [(1, 64, "Ampere"), (64, 16, "Ampere"), (64, 64, "Hopper"), (4096, 8, "Hopper")]
)
def test_hopper_takes_the_portable_kernel_for_small_decode_steps(tokens, heads, kernel):
    q, kv = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(tokens, heads, 576), (500, 576)])
    indices = jax.ShapeDtypeStruct((tokens, 640), jnp.int32)
    with dispatch.assume("h100"), dispatch.record() as choices:
        jax.eval_shape(lambda *args: pk.sparse_attention(*args, scale=0.1, value_dim=512), q, kv, indices)
    assert kernel in choices[0].reason


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize(("tokens", "heads"), [(8192, 128), (8192, 4), (1, 64)])
def test_lowers_for_cuda(layout, tokens, heads):
    shape, row = jax.ShapeDtypeStruct, FORMATS[layout]
    rows, per_token = shape((2**20, *row.parts[0].shape), row.parts[0].dtype), shape((tokens,), jnp.int32)
    pages = Pages(shape((64, 4096), jnp.int32), per_token, 64)
    sources = [Source(rows, row, shape((tokens, 2048), jnp.int32), per_token, pages)]
    if layout.startswith("v4"):
        sources.insert(0, Source(rows, row, shape((tokens, 128), jnp.int32), per_token))

    def function(q, sources):
        return attend(q, sources, scale=0.1, value_dim=512, backend="gpu")

    assert "mosaic_gpu" in lower_for_cuda(function, shape((tokens, heads, row.dim), BF16), sources)
