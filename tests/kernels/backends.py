"""The back ends that every op's tests run on."""

import jax
import numpy as np
import pytest

from pallas_kernels.dispatch import device_obstacle

ON_HOPPER = device_obstacle() is None
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")

GPU = {"backend": "gpu", "interpret": not ON_HOPPER}
PLAIN = [pytest.param({"backend": name}, id=name) for name in ("reference", "xla")]
every_backend = pytest.mark.parametrize("how", [*PLAIN, pytest.param(GPU, id="gpu")])
# For kernels that cannot be interpreted, and cases too large for the interpreter.
compiled_backends = pytest.mark.parametrize("how", [*PLAIN, pytest.param(GPU, id="gpu", marks=needs_hopper)])


def f64(x):
    return np.asarray(x).astype(np.float64)


def relative_error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
