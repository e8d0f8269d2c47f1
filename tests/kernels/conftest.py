import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import dispatch
from tests.kernels.backends import TPU, needs_gpu


@pytest.fixture
def race_detector(capsys):
    """Interprets the TPU kernels. JAX 0.11 only prints the races that it finds, and 0.12 raises."""
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True) if TPU["interpret"] else None):
        yield
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture(autouse=True)
def _detect_races_on_the_tpu_back_end(request):
    if hasattr(request.node, "callspec") and request.node.callspec.params.get("how") == TPU:
        request.getfixturevalue("race_detector")


@pytest.fixture(params=["xla", pytest.param("gpu", marks=needs_gpu)])
def backend(request):
    """For the fused ops. Fails a test whose op quietly took XLA in place of its kernel."""
    with dispatch.record() as choices:
        yield request.param
    assert request.param == "xla" or (choices and all(choice.backend == "gpu" for choice in choices))
