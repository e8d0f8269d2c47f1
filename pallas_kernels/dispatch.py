"""Picks a back end for an op and a shape, and can say why."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, get_args

import jax

type Backend = Literal["auto", "gpu", "tpu", "xla", "reference"]


class Choice(NamedTuple):
    op: str
    backend: Backend
    reason: str


_recording: ContextVar[list[Choice] | None] = ContextVar("recording", default=None)


@contextmanager
def record() -> Iterator[list[Choice]]:
    """Collect the distinct choices made while a function is traced."""
    choices: list[Choice] = []
    token = _recording.set(choices)
    try:
        yield choices
    finally:
        _recording.reset(token)


def check_backend(backend: str, option: str = "backend") -> None:
    if backend not in get_args(Backend.__value__):
        raise ValueError(f"{option}={backend!r} is unknown; use 'auto', 'gpu', 'xla' or 'reference'")
    if backend == "tpu":
        raise ValueError(f"{option}='tpu': there are no Pallas TPU kernels yet; use 'xla'")


def device_obstacle() -> str | None:
    """Why the GPU kernels cannot run on the default device, if they cannot."""
    device = jax.config.values["jax_default_device"]
    if not isinstance(device, jax.Device):
        device = jax.devices(device)[0]
    if device.platform == "gpu" and str(getattr(device, "compute_capability", "")) == "9.0":
        return None
    return f"the Pallas kernels need a Hopper GPU, and the device is {device.device_kind}"


def choose(op: str, backend: Backend, shape_obstacle: str | None) -> Backend:
    """Resolve "auto". `shape_obstacle` is why the GPU kernel cannot take these arguments, if it cannot.

    An explicit "gpu" does not look at the device, so that a kernel can be lowered or interpreted anywhere.
    """
    check_backend(backend)
    if backend == "gpu" and shape_obstacle:
        raise ValueError(f"{op} cannot use the 'gpu' back end: {shape_obstacle}; use 'xla' or 'auto'")
    choice = Choice(op, backend, "asked for")
    if backend == "auto":
        obstacle = device_obstacle() or shape_obstacle
        choice = Choice(op, "xla", obstacle) if obstacle else Choice(op, "gpu", "Hopper GPU and a supported shape")
    note(choice)
    return choice.backend


def note(choice: Choice) -> None:
    choices = _recording.get()
    if choices is not None and choice not in choices:
        choices.append(choice)


def uninterpretable(interpret: bool) -> str | None:
    """The obstacle of a kernel that is written for single threads."""
    return "it has inline PTX, which Pallas cannot interpret" if interpret else None
