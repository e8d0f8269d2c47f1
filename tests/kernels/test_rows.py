import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.formats import Fp8Rows, IndexKeys, Plain, QuantisedActivations
from pallas_kernels.rows import Gated, Merge, Norm, Pool, Rotate, Rows, SwiGlu
from tests.kernels.backends import f64, needs_gpu
from tests.kernels.fused import assert_close, normal, rms_norm, sigmoid

BF16 = jnp.dtype("bfloat16")


def rotation(rng, tokens, first=False):
    angles = rng.uniform(0, 7, (tokens, 32))

    def exact(x):
        turned, part = x.copy(), slice(0, 64) if first else slice(-64, None)
        pairs = x[..., part].copy().view(np.complex128) * np.exp(1j * angles).reshape(tokens, *[1] * (x.ndim - 2), 32)
        turned[..., part] = pairs.view(np.float64)
        return turned

    return Rotate(*(jnp.asarray(f(angles), jnp.float32) for f in (np.cos, np.sin)), True, first), exact


@pytest.mark.parametrize("shape", [(3, 5, 512), (1, 128), (2, 1536), (3, 4096)])
@pytest.mark.parametrize("first", [False, True])
def test_norm_then_rotate(backend, shape, first):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, *shape, std=3), normal(rng, shape[-1], dtype=np.float32)
    rotate, exact = rotation(rng, shape[0], first)
    found = Rows(x, backend).then(Norm(None if first else weight, 0.5), rotate).array()
    assert_close(found, exact(rms_norm(f64(x), 1 if first else f64(weight), 0.5)))


@pytest.mark.parametrize(("shape", "first"), [((3, 5, 512), False), ((70, 3, 128), True)])
def test_rotating_alone_leaves_its_input_as_it_was(backend, shape, first):
    rng = np.random.default_rng(0)
    x, (rotate, exact) = normal(rng, *shape), rotation(rng, shape[0], first)
    before = f64(x)
    assert_close(Rows(x, backend).then(rotate).array(), exact(before))
    np.testing.assert_array_equal(f64(x + 0), before)


def test_rotating_a_slice_keeps_its_other_channels(backend):
    """One token's heads are contiguous, so XLA would hand the kernel a pointer into all of them."""
    rng = np.random.default_rng(0)
    x, (rotate, exact) = normal(rng, 1, 8, 256), rotation(rng, 1)
    found = jax.jit(lambda x: Rows(x[:, :4], backend).then(rotate).array())(x)
    assert_close(found, exact(f64(x)[:, :4]))


@pytest.mark.parametrize("dim", [32, 64])
def test_rows_narrower_than_a_block_are_rounded_without_the_kernel(dim):
    rows = Rows(normal(np.random.default_rng(0), 2, dim), "gpu").then(Norm(None, 1e-6))
    assert_close(rows.rounded(True).expand(BF16), rms_norm(f64(rows.start), 1, 1e-6), 6e-2)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_rounding_is_that_of_the_format(backend, ue8m0):
    x = normal(np.random.default_rng(1), 5, 384) * jnp.asarray([0, 1e-6, 1, 30, 1e4], BF16)[:, None]
    found, expected = Rows(x, backend).rounded(ue8m0), QuantisedActivations.of(x, ue8m0)
    np.testing.assert_allclose(found.scales, expected.scales, rtol=0 if ue8m0 else 2e-7)
    # A scale that differs in its last bit can tip a value that lies halfway.
    assert (f64(found.values) != f64(expected.values)).mean() <= (0 if ue8m0 else 0.01)


def test_norm_then_rounding(backend):
    rng = np.random.default_rng(2)
    x, weight = normal(rng, 3, 1024), normal(rng, 1024, dtype=np.float32)
    found = Rows(x, backend).then(Norm(weight, 1e-6)).rounded(True)
    assert_close(found.expand(jnp.float32), rms_norm(f64(x), f64(weight), 1e-6), 4e-2)


@pytest.mark.parametrize(("joined", "limit"), [(True, 10.0), (False, None)])
def test_swiglu(backend, joined, limit):
    both = normal(np.random.default_rng(3), 3, 512, std=20)
    rows = Rows(SwiGlu(both, None, limit) if joined else SwiGlu(*jnp.split(both, 2, 1), limit), backend)
    gate, up = np.split(f64(both), 2, 1)
    if limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    assert_close(rows.array(), gate * sigmoid(gate) * up)
    assert_close(rows.rounded(True).expand(jnp.float32), gate * sigmoid(gate) * up, 5e-2)


def test_merge_then_rotate(backend):
    rng = np.random.default_rng(4)
    parts, logs = normal(rng, 3, 2, 8, 512), normal(rng, 3, 2, 64, dtype=np.float32, std=2).at[1, 0].set(-jnp.inf)
    shares, (rotate, exact) = np.exp(f64(logs))[..., :8, None], rotation(rng, 2)
    expected = exact((f64(parts) * shares).sum(0) / shares.sum(0))
    assert_close(Rows(Merge(parts, logs), backend).then(rotate).array(), expected)


def test_gated_rows_are_stored_exactly(backend):
    rng, format = np.random.default_rng(7), Plain(512, jnp.dtype("float32"))
    values, gates, biases = (normal(rng, rows, 256, dtype=np.float32) for rows in (2, 2, 4))
    rows = Rows(Gated(values, gates, biases, jnp.asarray([9, 3])), backend)
    expected = np.ones((4, 512), np.float32)
    expected[[3, 1]] = np.concatenate([values, np.asarray(gates) + np.asarray(biases)[[1, 3]]], axis=1)
    np.testing.assert_array_equal(rows.put(format, (jnp.ones((4, 512)),), jnp.asarray([3, 1]))[0], expected)


@needs_gpu
def test_the_last_rows_of_a_pool_of_over_4_gib():
    rng, format = np.random.default_rng(8), Plain(1024, jnp.dtype("float32"))
    values, gates, biases = (normal(rng, 4, 512, dtype=np.float32) for _ in range(3))
    gated = Rows(Gated(values, gates, biases, jnp.arange(4)), "gpu")

    def write_then_pool(first):
        rows = first + jnp.arange(4)
        (pool,) = gated.put(format, (jnp.zeros((first + 4, 1024)),), rows)
        return f64(pool[rows]), f64(Rows(Pool(pool, rows[None], 1, BF16), "gpu").array())

    np.testing.assert_equal(write_then_pool(2**32 // format.row_bytes + 1), write_then_pool(1))


def test_index_queries(backend):
    rng = np.random.default_rng(5)
    q, (rotate, exact), format = normal(rng, 3, 5, 128), rotation(rng, 3), IndexKeys(128, True)
    assert_close(format.decode(Rows(q, backend).then(rotate).encode(format)), exact(f64(q)), 4e-2)
    weights = normal(rng, 3, 5, dtype=np.float32)
    weighted = Rows(q, backend).then(rotate).index_queries(format, weights)
    assert_close(format.decode(weighted), exact(f64(q)) * f64(weights)[..., None], 4e-2)


@pytest.mark.parametrize(
    ("format", "spans", "lookback", "most"),
    [
        (Fp8Rows(512, 64, 64), 2, 8, 4e-2),
        (Plain(512, BF16), 1, 128, 6e-3),
        (IndexKeys(128, True), 2, 8, 4e-2),
        (Fp8Rows(512, 64, 64), 0, 0, 4e-2),
    ],
)
def test_put_changes_only_its_rows(backend, format, spans, lookback, most):
    rng, dim = np.random.default_rng(6), format.dim
    start = normal(rng, 4, dim)
    expected = f64(start)
    if spans:
        source = normal(rng, 200, 2 * spans * dim, dtype=np.float32, std=2).at[0].set(jnp.nan)
        indices = rng.integers(1, 200, (4, lookback), np.int32)
        indices[0, : lookback // 2] = -1
        start = Pool(source, jnp.asarray(indices), spans, BF16)
        picked = f64(source).reshape(200, 2, spans, dim)[indices, :, np.arange(lookback) * spans // lookback]
        weights = np.where(indices[..., None] >= 0, np.exp(picked[:, :, 1]), 0)
        expected = (np.nan_to_num(picked[:, :, 0]) * weights).sum(1) / weights.sum(1)
    weight, (rotate, exact), old = normal(rng, dim, dtype=np.float32), rotation(rng, 4), normal(rng, 9, dim)
    rows = Rows(start, backend).then(Norm(weight, 1e-6), rotate)
    found = f64(format.decode(rows.put(format, format.encode(old), jnp.asarray([7, 0, 2, 3]))))
    assert_close(found[[7, 2, 3]], exact(rms_norm(expected, f64(weight), 1e-6))[[0, 2, 3]], most)
    np.testing.assert_array_equal(found[[1, 4, 5, 6, 8]], f64(format.decode(format.encode(old)))[[1, 4, 5, 6, 8]])
