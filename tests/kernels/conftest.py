import pytest


@pytest.fixture(autouse=True)
def no_races(capsys):
    """The TPU interpreter only prints the races that it finds."""
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out
