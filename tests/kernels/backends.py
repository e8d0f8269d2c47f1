"""The back ends that every op's tests run on."""

import jax
import numpy as np
import pytest

from pallas_kernels.dispatch import gpu_unsupported_reason, tpu_generation
from pallas_kernels.formats import for_tpu
from tests.support.marks import slow

ON_GPU = gpu_unsupported_reason() is None
needs_gpu = pytest.mark.gpu
only_on_hopper = pytest.mark.gpu(hopper=True)

GPU = {"backend": "gpu", "interpret": not ON_GPU}
TPU = {"backend": "tpu", "interpret": not tpu_generation()}
PLAIN = [pytest.param({"backend": name}, id=name) for name in ("reference", "xla")]
every_backend = pytest.mark.parametrize("how", [*PLAIN, pytest.param(GPU, id="gpu"), pytest.param(TPU, id="tpu")])
# For GPU kernels that cannot be interpreted.
_COMPILED = [*PLAIN, pytest.param(GPU, id="gpu", marks=needs_gpu)]
compiled_gpu = pytest.mark.parametrize("how", [*_COMPILED, pytest.param(TPU, id="tpu")])
# For large cases, over which the reference and the TPU interpreter take long.
_LARGE = [slow({"backend": "reference"}, id="reference"), *_COMPILED[1:], slow(TPU, id="tpu")]
compiled_backends = pytest.mark.parametrize("how", _LARGE)


def layout_for(how, layout):
    return for_tpu(layout) if how["backend"] == "tpu" else layout


def at_most(how, size, interpreted):
    """The race detector's time grows with the square of a kernel's copies, so it gets smaller cases."""
    return min(size, interpreted) if how == {"backend": "tpu", "interpret": True} else size


def f64(x):
    return np.asarray(x).astype(np.float64)


def relative_error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
