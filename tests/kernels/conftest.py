import pytest
from backends import TPU
from jax.experimental.pallas import tpu as pltpu


@pytest.fixture
def race_detector(capsys):
    """Interprets the TPU kernels. The interpreter only prints the races that it finds."""
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True) if TPU["interpret"] else None):
        yield
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture(autouse=True)
def _detect_races_on_the_tpu_back_end(request):
    if hasattr(request.node, "callspec") and request.node.callspec.params.get("how") == TPU:
        request.getfixturevalue("race_detector")
