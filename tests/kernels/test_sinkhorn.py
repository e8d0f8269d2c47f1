import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import every_backend, lower_for_cuda

from pallas_kernels.sinkhorn import sinkhorn


@every_backend
@pytest.mark.parametrize(("tokens", "n", "rounds"), [(130, 4, 20), (3, 3, 1)])
def test_rounds(how, tokens, n, rounds):
    matrices = expected = np.exp(2 * np.random.default_rng(n).normal(size=(tokens, n, n)))
    for axis in [1] + [2, 1] * (rounds - 1):
        expected = expected / (expected.sum(axis, keepdims=True) + 1e-3)
    np.testing.assert_allclose(sinkhorn(jnp.asarray(matrices), rounds, 1e-3, **how), expected, rtol=2e-5)


@pytest.mark.parametrize("tokens", [1, 8192])
def test_lowers_for_cuda(tokens):
    matrices = jax.ShapeDtypeStruct((tokens, 4, 4), jnp.float32)
    assert "mosaic_gpu" in lower_for_cuda(lambda x: sinkhorn(x, 20, 1e-6, backend="gpu"), matrices)
