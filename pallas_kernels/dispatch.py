"""Picks a back end for an op and a shape, and can say why."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
from jax._src.config import pallas_tpu_interpret_mode_context_manager as _forced_interpreter
from jax.experimental.pallas import tpu as pltpu

type Backend = Literal["auto", "gpu", "tpu", "xla", "reference"]

# Each generation's `device_kind`, and the MiB of VMEM in one of its cores.
TPUS = {"v5e": ("TPU v5 lite", 128), "v5p": ("TPU v5", 64), "v6e": ("TPU v6 lite", 128), "tpu7x": ("TPU7x", 64)}
HOPPERS = ("h100", "h200")
NO_TPU_KERNEL = "it has no TPU kernel"


class Choice(NamedTuple):
    op: str
    backend: Backend
    reason: str


_recording: ContextVar[list[Choice] | None] = ContextVar("recording", default=None)
_assumed = jax.make_user_context(None)  # Part of the key of JAX's caches, unlike a ContextVar.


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
        raise ValueError(f"{option}={backend!r} is unknown; use 'auto', 'gpu', 'tpu', 'xla' or 'reference'")


def assume(device: str) -> AbstractContextManager:
    """While this thread traces, choose back ends and tiles as on `device`, such as "v6e" or "h100"."""
    if device not in (*TPUS, *HOPPERS):
        raise ValueError(f"device={device!r} is unknown; use one of {', '.join((*TPUS, *HOPPERS))}")
    return _assumed(device)


def _default_device() -> jax.Device:
    device = jax.config.values["jax_default_device"]
    return device if isinstance(device, jax.Device) else jax.devices(device)[0]


def tpu_generation() -> str | None:
    """Of the assumed device, or else the abstract mesh's, or else the default one. None if it is not in `TPUS`."""
    if _assumed.value:
        return _assumed.value if _assumed.value in TPUS else None
    device = jax.sharding.get_abstract_mesh().abstract_device or _default_device()
    return next((name for name, (kind, _) in TPUS.items() if device.device_kind in (kind, f"TPU {name}")), None)


def tpu_vmem_bytes() -> int:
    """With no TPU in sight, what every generation has."""
    generation = tpu_generation()
    return 2**20 * (TPUS[generation][1] if generation else min(size for _, size in TPUS.values()))


def tpu_obstacle() -> str | None:
    """Why the TPU kernels can be neither compiled nor interpreted here, if they cannot."""
    if tpu_generation() or _forced_interpreter.value:
        return None
    return f"the TPU kernels need one of {', '.join(TPUS)}, and the device is {_default_device().device_kind}"


def same_interpreter() -> Callable[[], AbstractContextManager]:
    """Makes contexts that bring this thread's `pltpu.force_tpu_interpret_mode`, if any, to another thread."""
    return partial(pltpu.force_tpu_interpret_mode, _forced_interpreter.value)


def device_obstacle() -> str | None:
    """Why the GPU kernels cannot run on the default device, if they cannot."""
    if _assumed.value:
        return None if _assumed.value in HOPPERS else f"the device is {_assumed.value}"
    device = _default_device()
    if device.platform == "gpu" and str(getattr(device, "compute_capability", "")) == "9.0":
        return None
    if device.platform == "tpu":
        return tpu_obstacle() or f"the device is {device.device_kind}"
    return f"the Pallas kernels need a Hopper GPU, and the device is {device.device_kind}"


def choose(op: str, backend: Backend, shape_obstacle: str | None, on_tpu: str | None = NO_TPU_KERNEL) -> Backend:
    """Resolve "auto". `shape_obstacle` is why the GPU kernel cannot take these arguments, if it cannot.

    `on_tpu` is the same for the TPU kernel. An explicit "gpu" or "tpu" does not look at the device, so that a kernel
    can be lowered or interpreted anywhere.
    """
    check_backend(backend)
    if backend == "gpu" and shape_obstacle:
        raise ValueError(f"{op} cannot use the 'gpu' back end: {shape_obstacle}; use 'xla' or 'auto'")
    choice = Choice(op, backend, "asked for")
    if backend == "tpu" and on_tpu:
        if on_tpu != NO_TPU_KERNEL:
            raise ValueError(f"{op} cannot use the 'tpu' back end: {on_tpu}; use 'xla' or 'auto'")
        choice = Choice(op, "xla", on_tpu)
    elif backend == "auto" and (generation := tpu_generation()):
        choice = Choice(op, "xla", on_tpu) if on_tpu else Choice(op, "tpu", f"{generation} and a supported shape")
    elif backend == "auto":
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
