import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.formats import QuantisedActivations
from pallas_kernels.hyper_connections import Mixer, Residual, hc_pre
from pallas_kernels.routing.sums import ExpertSum
from pallas_kernels.rows import Norm
from tests.kernels.backends import f64
from tests.kernels.fused import assert_close, normal, rms_norm, sigmoid


def expert_sum(rng, shared, active, shuffled):
    """With its total. One choice has no weight, and NaN for a row."""
    tokens, hidden = shared.shape
    places = rng.permutation(tokens * active + 5)[5:] if shuffled else np.arange(tokens * active)
    places = places.reshape(tokens, active).astype(np.int32)
    rows = np.array(normal(rng, places.size + 5 * shuffled, hidden))
    weights = (rng.integers(1, 16, places.shape) / 8).astype(np.float32)  # Sums are all but exact, and round alike.
    weights[-1, 0] = 0
    total = np.einsum("tn,tnh->th", weights, f64(rows)[places]) + f64(shared)
    rows[places[-1, 0]] = np.nan
    places[-1, 0] = 2**30
    return ExpertSum(jnp.asarray(rows), places if shuffled else None, weights, shared), total.astype(shared.dtype)


@pytest.mark.parametrize(
    ("tokens", "hidden", "rounds", "active", "shuffled"),
    [
        (1, 4096, 20, 6, False),
        (11, 1024, 1, 0, False),
        (200, 1024, 20, 3, False),
        (523, 3072, 20, 2, True),
        (2, 7168, 3, 8, True),
    ],
)
def test_hc_pre(backend, tokens, hidden, rounds, active, shuffled):
    rng, eps = np.random.default_rng(tokens), 1e-3
    before, result = normal(rng, tokens, 4, hidden, std=1.5), normal(rng, tokens, hidden)
    added, carried = normal(rng, tokens, 4, dtype=np.float32), normal(rng, tokens, 4, 4, dtype=np.float32)
    given, result = expert_sum(rng, result, active, shuffled) if active else (result, result)
    residual, gains = Residual(before, given, added, carried), normal(rng, hidden, dtype=np.float32)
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
