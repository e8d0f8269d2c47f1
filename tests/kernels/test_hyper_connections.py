import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.formats import QuantisedActivations
from pallas_kernels.hyper_connections import Mixer, Residual, hc_pre
from pallas_kernels.rows import Norm
from tests.kernels.backends import f64
from tests.kernels.fused import assert_close, normal, rms_norm, sigmoid


@pytest.mark.parametrize(
    ("tokens", "hidden", "rounds"), [(1, 4096, 20), (11, 1024, 1), (200, 1024, 20), (523, 3072, 20), (2, 7168, 3)]
)
def test_hc_pre(backend, tokens, hidden, rounds):
    rng, eps = np.random.default_rng(tokens), 1e-3
    before, result = normal(rng, tokens, 4, hidden, std=1.5), normal(rng, tokens, hidden)
    added, carried = normal(rng, tokens, 4, dtype=np.float32), normal(rng, tokens, 4, 4, dtype=np.float32)
    residual, gains = Residual(before, result, added, carried), normal(rng, hidden, dtype=np.float32)
    weight = normal(rng, 24, 4 * hidden, dtype=np.float32, std=hidden**-0.5)
    base, scales = normal(rng, 24, dtype=np.float32), jnp.asarray([0.5, 0.7, 1.1])
    found = hc_pre(residual, Mixer(weight, base, scales, 0.3, eps), rounds, Norm(gains, 0.1), True, backend=backend)

    streams = found.streams
    mixed = np.einsum("tij,tih->tjh", f64(carried), f64(before))
    assert_close(streams, mixed + f64(added)[..., None] * f64(result)[:, None])
    logits = rms_norm(f64(streams).reshape(tokens, -1), 1, 0.3) @ f64(weight).T
    pre, post, carry = np.split(logits * f64(scales).repeat([4, 4, 16]) + f64(base), [4, 8], axis=1)
    carry = np.exp(carry).reshape(-1, 4, 4)
    carry = carry / carry.sum(2, keepdims=True) + eps
    for axis in [1] + [2, 1] * (rounds - 1):
        carry = carry / (carry.sum(axis, keepdims=True) + eps)
    assert_close(found.x, rms_norm(((sigmoid(pre) + eps)[..., None] * f64(streams)).sum(1), f64(gains), 0.1))
    np.testing.assert_allclose(found.gates, sigmoid(pre) + eps, rtol=1e-4)
    np.testing.assert_allclose(found.post, 2 * sigmoid(post), rtol=1e-4)
    np.testing.assert_allclose(found.carry, carry, rtol=1e-4)
    if backend == "gpu":
        np.testing.assert_array_equal(
            found.rounded.expand(jnp.float32), QuantisedActivations.of(found.x, True).expand(jnp.float32)
        )
