"""Which device the kernels are traced for, and a record of the back ends that ops chose."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
from jax._src.config import pallas_tpu_interpret_mode_context_manager as _forced_interpreter
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import gpus
from pallas_kernels.gpus import GPUS, Gpu

type Backend = Literal["auto", "gpu", "tpu", "xla", "reference"]


class Choice(NamedTuple):
    op: str
    backend: Backend
    reason: str


# Each generation's `device_kind`, and the MiB of VMEM in one of its cores.
TPUS = {"v5e": ("TPU v5 lite", 128), "v5p": ("TPU v5", 64), "v6e": ("TPU v6 lite", 128), "tpu7x": ("TPU7x", 64)}
NO_TPU_KERNEL = "it has no TPU kernel"
PROVEN = "H100", "H200"  # The words in the `device_kind` of each device on which the kernels have run.
REJECTED: dict[str, str] = {}  # The ops whose kernels failed a check on this process's device, and how.

_recording: ContextVar[list[Choice] | None] = ContextVar("recording", default=None)
_only: ContextVar[str | None] = ContextVar("only", default=None)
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


def note(choice: Choice) -> None:
    choices = _recording.get()
    if choices is not None and choice not in choices:
        choices.append(choice)


@contextmanager
def only(op: str) -> Iterator[None]:
    """While a new function is traced, every other op takes the XLA path, so that a wrong result names its op."""
    token = _only.set(op)
    try:
        yield
    finally:
        _only.reset(token)


def withheld_reason(op: str) -> str | None:
    """Why an op may not use its kernels, whatever its arguments are."""
    if _only.get() not in (None, op):
        return f"only {_only.get()} is being checked"
    return REJECTED.get(op)


def check_backend(backend: str, option: str = "backend") -> None:
    if backend not in get_args(Backend.__value__):
        raise ValueError(f"{option}={backend!r} is unknown; use 'auto', 'gpu', 'tpu', 'xla' or 'reference'")


def assume(device: str) -> AbstractContextManager:
    """While this thread traces, choose back ends and tiles as on `device`, such as "v6e" or "h100"."""
    known = [*TPUS, *GPUS]
    if device not in known:
        raise ValueError(f"device={device!r} is unknown; use one of {', '.join(known)}")
    return _assumed(device)


def _default_device() -> jax.Device:
    device = jax.config.values["jax_default_device"]
    if isinstance(device, jax.Device):
        return device
    return jax.devices(device)[0]


def visible_gpu() -> Gpu | None:
    """The assumed device, or else the default one, if it is a GPU. `DSA_JAX_GPU` makes the latter seem older."""
    if _assumed.value:
        return GPUS.get(_assumed.value)
    device = _default_device()
    if device.platform != "gpu":
        return None
    return gpus.describe(device)


def gpu() -> Gpu:
    """The GPU that kernels are traced for. With none in sight, it is an H100."""
    return visible_gpu() or GPUS["h100"]


def gpu_targets() -> list[str]:
    """The sets of GPU kernels that the device runs."""
    found = visible_gpu()
    return found.targets if found else []


def multiprocessors() -> int:
    """Only speed depends on it."""
    return gpu().multiprocessors


def gpu_unsupported_reason() -> str | None:
    """Why the GPU kernels cannot run on the device, if they cannot."""
    if gpu_targets():
        return None
    if _assumed.value:
        return f"the device is {_assumed.value}"
    device = _default_device()
    if device.platform == "tpu":
        return tpu_unsupported_reason() or f"the device is {device.device_kind}"
    return f"the Pallas kernels need an NVIDIA GPU from Ampere on, and the device is {device.device_kind}"


def tpu_generation() -> str | None:
    """Of the assumed device, or else the abstract mesh's, or else the default one. None if it is not in `TPUS`."""
    if _assumed.value:
        return _assumed.value if _assumed.value in TPUS else None
    device = jax.sharding.get_abstract_mesh().abstract_device or _default_device()
    for name, (kind, _) in TPUS.items():
        if device.device_kind in (kind, f"TPU {name}"):
            return name
    return None


def on_tpu() -> bool:
    """Of any generation, with kernels or without."""
    if tpu_generation():
        return True
    if _assumed.value:
        return False
    device = jax.sharding.get_abstract_mesh().abstract_device or _default_device()
    return device.platform == "tpu"


def is_proven() -> bool:
    """Whether every kernel that "auto" can choose has run on this kind of device. A GH200 is not an H200."""
    if tpu_generation():
        return False
    words = re.split(r"\W", _assumed.value or _default_device().device_kind)
    return not gpu_targets() or any(word.upper() in PROVEN for word in words)


def tpu_vmem_bytes() -> int:
    """With no TPU in sight, what every generation has."""
    generation = tpu_generation()
    if generation:
        return 2**20 * TPUS[generation][1]
    return 2**20 * min(size for _, size in TPUS.values())


def tpu_unsupported_reason() -> str | None:
    """Why the TPU kernels can be neither compiled nor interpreted here, if they cannot."""
    if tpu_generation() or _forced_interpreter.value:
        return None
    return f"the TPU kernels need one of {', '.join(TPUS)}, and the device is {_default_device().device_kind}"


def same_interpreter() -> Callable[[], AbstractContextManager]:
    """Makes contexts that bring this thread's `pltpu.force_tpu_interpret_mode`, if any, to another thread."""
    return partial(pltpu.force_tpu_interpret_mode, _forced_interpreter.value)
